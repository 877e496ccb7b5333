//! Cuts a session into ticks. At the end of each, it obeys its commands and sends a batch to the aggregator.

use super::events::Event;
use super::pool::SamplerPool;
use super::sampler::Sampler;
use crate::capture::context::RecorderContext;
use crate::capture::messages::{Command, FaultHint, Notice, Pace};
use crate::capture::write::sender::{Key, Message};
use crate::probe::channel::Doorbell;
use crate::recording::{Ending, Progress};
use nix::sys::epoll::Epoll;
use rustc_hash::FxHashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender};
use std::thread::Scope;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(20);
/// Each tick takes a processor from the job for a moment, which a long recording or watch cannot afford as often.
const LONG_RECORDING: Duration = Duration::from_secs(10);
const LONG_TICK: Duration = Duration::from_millis(60);
pub const CALM_TICK: Duration = Duration::from_millis(200);
const IDLE_TICK: Duration = Duration::from_millis(200);
/// A process other than the root is idle after this many ticks without a sample or a change in RSS.
const TICKS_UNTIL_IDLE: u32 = 25;
const REPORT_PERIOD: Duration = Duration::from_millis(230);
const MOST_WORKERS: usize = 128;
/// What is short-lived and held at the end was allocated in the last moments, so those are sampled densely.
const CLOSING: Duration = Duration::from_millis(240);
/// Those samples may take this share of the whole recording's time, and at most this share of the closing's own.
const CLOSING_BUDGET: f64 = 0.0015;
const MOST_CLOSING_SHARE: f64 = 0.3;

pub struct Clock<'a> {
    pub context: &'a RecorderContext<'a>,
    pub key: Key,
    pub commands: Receiver<Command>,
    pub reports: Sender<Progress>,
    pub faults: Sender<FaultHint>,
}

/// Why and when sampling has stopped.
#[derive(Clone, Copy)]
pub struct Stopped {
    pub ending: Ending,
    pub was_shed: bool,
    pub last_tick_began: Instant,
}

/// What the commands so far have asked for.
struct Orders {
    pace: Pace,
    is_shed: bool,
}

impl Clock<'_> {
    /// Returns when the recording is over.
    pub fn run(self, pool: &SamplerPool) -> Stopped {
        crate::sys::prefer_prompt_scheduling();
        std::thread::scope(|scope| {
            let mut workers =
                Workers { pool, processors: FxHashSet::default(), faults: &self.faults, reads_hits: false };
            self.tick(pool, |processors, hits_arrived| workers.start(scope, processors, hits_arrived))
        })
    }

    fn tick(&self, pool: &SamplerPool, mut start_workers: impl FnMut(FxHashSet<usize>, Option<Arc<Epoll>>)) -> Stopped {
        let state = pool.state;
        let may_idle = state.target.process.pid != self.context.root.pid;
        let mut orders = Orders { pace: Pace { budget_part: 1.0, is_calm: false }, is_shed: false };
        let mut activity = Activity::default();
        let mut was_idle = false;
        let mut length = TICK;
        let mut end = Duration::MAX;
        let mut ending = Ending::TimeUp;
        let mut is_closing = false;
        let mut next_report = Instant::now();
        loop {
            let began = Instant::now();
            pool.serve_until(Doorbell::COMMON, || began + if pool.is_idle.load(SeqCst) { IDLE_TICK } else { length });
            let mut sampler = pool.sampler();
            let process_ending = sampler.end_tick();
            for command in self.commands.try_iter() {
                self.obey(command, &mut sampler, &mut orders);
            }
            let stopped = |ending| Stopped { ending, was_shed: orders.is_shed, last_tick_began: began };
            if let Some(ending) = process_ending {
                return stopped(ending);
            }
            if let Some(deadline) = self.context.deadline.get() {
                end = end.min(deadline.saturating_duration_since(state.began));
            }
            let elapsed = state.began.elapsed();
            if elapsed >= end {
                return stopped(ending);
            }
            if orders.is_shed {
                return stopped(Ending::Interrupted);
            }
            if !is_closing && self.context.is_closing() {
                end = end.min(elapsed + CLOSING);
                ending = Ending::Interrupted;
            }
            if !is_closing && elapsed + CLOSING >= end {
                is_closing = true;
                sampler.spend((CLOSING_BUDGET * elapsed.div_duration_f64(CLOSING)).min(MOST_CLOSING_SHARE));
            }
            let is_idle = activity.quiet_ticks(&sampler) > TICKS_UNTIL_IDLE && may_idle;
            pool.is_idle.store(is_idle, SeqCst);
            // A GPU's events would pile up in their ring during a long tick.
            length =
                if is_closing || sampler.devices.event_count() > 0 { TICK } else { self.usual_tick(elapsed, &orders) };
            let processors = sampler.take_processors();
            let hits_arrived = sampler.watchpoints.hits_arrived.clone();
            if let Some(error) = sampler.watchpoints.refusal.take() {
                let mut text =
                    format!("No watchpoint could be set ({error}), so whoever loses references can only be suspected.");
                if error.kind() != std::io::ErrorKind::Unsupported {
                    text += " `memattach doctor` says how to allow perf events.";
                }
                let _ = self.context.writer.send(Message::Warning(text));
            }
            let batch = sampler.batches.take_batch();
            drop(sampler);

            if is_idle != was_idle {
                self.context.notify(Notice::Idle(self.key, is_idle));
                was_idle = is_idle;
            }
            if Instant::now() >= next_report {
                next_report = Instant::now() + REPORT_PERIOD;
                let _ = self.reports.send(batch.progress());
            }
            batch.send();
            start_workers(processors, hits_arrived);
        }
    }

    fn usual_tick(&self, elapsed: Duration, orders: &Orders) -> Duration {
        if orders.pace.is_calm {
            CALM_TICK
        } else if elapsed > LONG_RECORDING && self.context.options.triggers.is_none() {
            LONG_TICK
        } else {
            TICK
        }
    }

    fn obey(&self, command: Command, sampler: &mut Sampler, orders: &mut Orders) {
        match command {
            Command::Shed => orders.is_shed = true,
            Command::SetPace(pace) => {
                sampler.share_budget(pace.budget_part);
                orders.pace = pace;
            }
            Command::AskForSamples(asker) => sampler.batches.add_asker(asker),
            Command::SetCopied(copied) => {
                sampler.batches.note(Event::Copied(copied));
                let _ = self.faults.send(FaultHint::Copied(copied.bytes));
            }
            Command::SetSharedPages(pages) => {
                if pages.is_some() {
                    let _ = self.faults.send(FaultHint::CopiesMatter);
                }
                sampler.shared_pages = pages;
            }
            Command::LookForLost(suspects) => sampler.look_for_lost(suspects),
            Command::SetResidentPages(pages) => sampler.resident_pages = Some(pages),
        }
    }
}

#[derive(Default)]
struct Activity {
    /// The numbers of samples, of resident bytes and of GPU events.
    last: [u64; 3],
    quiet_ticks: u32,
}

impl Activity {
    /// Counts one more tick, and returns for how many nothing has changed.
    fn quiet_ticks(&mut self, sampler: &Sampler) -> u32 {
        let progress = &sampler.batches.progress;
        let now = [progress.samples, progress.rss_end, sampler.devices.event_count()];
        self.quiet_ticks = if now == self.last { self.quiet_ticks.saturating_add(1) } else { 0 };
        self.last = now;
        self.quiet_ticks
    }
}

/// Ends the pool's threads however the clock's loop ends, by a panic too.
struct Workers<'env, 'a> {
    pool: &'env SamplerPool<'a>,
    processors: FxHashSet<usize>,
    faults: &'env Sender<FaultHint>,
    reads_hits: bool,
}

impl<'env> Workers<'env, '_> {
    fn start<'scope>(
        &mut self,
        scope: &'scope Scope<'scope, 'env>,
        processors: FxHashSet<usize>,
        hits_arrived: Option<Arc<Epoll>>,
    ) {
        let pool = self.pool;
        for processor in processors {
            if self.processors.len() < MOST_WORKERS && self.processors.insert(processor) {
                // Without a worker, the clock's own thread still serves that processor.
                let _ = std::thread::Builder::new().spawn_scoped(scope, move || pool.work_on(processor));
            }
        }
        if let Some(hits_arrived) = hits_arrived.filter(|_| !self.reads_hits) {
            self.reads_hits = true;
            let _ = std::thread::Builder::new().spawn_scoped(scope, move || pool.read_hits(&hits_arrived));
        }
    }
}

impl Drop for Workers<'_, '_> {
    fn drop(&mut self) {
        let _ = self.faults.send(FaultHint::Stop);
        self.pool.close(self.processors.iter().copied());
    }
}
