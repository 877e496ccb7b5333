//! The threads that answer the probes, one for each processor that samples come from.
//!
//! Waking a thread on another processor, and being woken from there, takes several times as long as a sample
//! itself, and may displace another of the target's threads. So a worker on the waiting thread's own processor
//! answers it.

use super::sampler::Sampler;
use crate::capture::context::RecorderContext;
use crate::capture::messages::Notice;
use crate::capture::state::SessionState;
use crate::common::locked;
use crate::probe::channel::Doorbell;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::epoll::{Epoll, EpollEvent};
use nix::unistd::Pid;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// For threads that were on their way to a mailbox when sampling stopped.
const LAST_CALLERS: Duration = Duration::from_millis(20);
const LOOK_FOR_CLOSING_MS: u8 = 50;

pub struct SamplerPool<'a> {
    pub state: &'a Arc<SessionState>,
    pub context: &'a RecorderContext<'a>,
    sampler: Mutex<Sampler<'a>>,
    /// Nothing has happened for a while, so ticks are long. Any worker clears this at the next sample.
    pub is_idle: AtomicBool,
    is_closed: AtomicBool,
}

impl<'a> SamplerPool<'a> {
    pub fn new(state: &'a Arc<SessionState>, sampler: Sampler<'a>, context: &'a RecorderContext<'a>) -> Self {
        Self {
            state,
            context,
            sampler: Mutex::new(sampler),
            is_idle: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        }
    }

    pub fn sampler(&self) -> MutexGuard<'_, Sampler<'a>> {
        locked(&self.sampler)
    }

    fn serve(&self) {
        let channel = &self.state.channel;
        if let Some((tid, path)) = channel.take_exec() {
            self.context.notify(Notice::Exec { state: self.state.clone(), tid, path });
        }
        for mailbox in channel.waiting() {
            self.sampler().serve(mailbox);
            // Only now: the woken thread may take our processor, and we must not hold the sampler then.
            channel.wake(mailbox);
            // A process that wakes may be gone again before a long tick is over.
            if self.is_idle.swap(false, SeqCst) {
                channel.ring(Doorbell::COMMON);
            }
        }
        if channel.is_queue_filling() {
            self.sampler().catch_up();
        }
    }

    /// The deadline is asked for again after each sample, since that may bring it forward.
    pub fn serve_until(&self, doorbell: Doorbell, deadline: impl Fn() -> Instant) {
        let channel = &self.state.channel;
        loop {
            let rings = channel.rings(doorbell);
            self.serve();
            match deadline().checked_duration_since(Instant::now()) {
                Some(left) if !self.is_closed.load(SeqCst) => channel.wait(doorbell, rings, left),
                _ => return,
            }
        }
    }

    /// Returns when the pool is closed.
    pub fn work_on(&self, processor: usize) {
        if !pin_to(processor) {
            return;
        }
        // The first ring tells the probes that this doorbell is answered.
        self.state.channel.ring(Doorbell::of(processor));
        while !self.is_closed.load(SeqCst) {
            self.serve_until(Doorbell::of(processor), || Instant::now() + Duration::from_secs(1));
        }
    }

    /// Reads the hits of watchpoints until the pool is closed. On the watched thread's processor, it wakes before that
    /// has left its Python line.
    pub fn read_hits(&self, hits_arrived: &Epoll) {
        let mut pinned_to = None;
        while !self.is_closed.load(SeqCst) {
            let _ = hits_arrived.wait(&mut [EpollEvent::empty()], LOOK_FOR_CLOSING_MS);
            let sampler = &mut *self.sampler();
            sampler.read_hits();
            let processor = sampler.watchpoints.processor;
            if let Some(processor) = processor.filter(|_| processor != pinned_to) {
                pinned_to = Some(processor);
                pin_to(processor);
            }
        }
    }

    /// Stops sampling, ends the workers on these processors, and sends the last batch.
    pub fn close(&self, processors: impl Iterator<Item = usize>) {
        let channel = &self.state.channel;
        channel.set_sampling(false);
        let deadline = Instant::now() + LAST_CALLERS;
        while channel.has_callers() && Instant::now() < deadline {
            self.serve();
            crate::sys::pause_briefly();
        }
        self.is_closed.store(true, SeqCst);
        for processor in processors {
            channel.ring(Doorbell::of(processor));
        }
        let sampler = &mut *self.sampler();
        sampler.read_hits();
        sampler.devices.collect(&mut sampler.batches);
        sampler.batches.take_batch().send();
        let (pid, all) = (self.state.target.process.pid, sampler.batches.progress.samples);
        log::info!("process {pid}: {} of {all} samples were queued", channel.queued_count());
    }
}

/// Makes the calling thread run on this processor, and at once when woken. False if it may not run there.
pub fn pin_to(processor: usize) -> bool {
    crate::sys::prefer_prompt_scheduling();
    let mut only = CpuSet::new();
    only.set(processor).and_then(|()| sched_setaffinity(Pid::from_raw(0), &only)).is_ok()
}
