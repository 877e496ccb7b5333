//! The sampler's part for GPUs. Every event is kept; only stacks are thinned out, to hold the overhead.

use super::events::{Event, Origin};
use super::journal::{Journal, Standstill};
use super::stage::Stage;
use crate::probe::channel::{Call, Deed, DeviceEvents, Hold, Mailbox};
use crate::recording::Action;
use std::time::{Duration, Instant};

/// Stacks may take this share of the time, and this many seconds at once.
const BUDGET: f64 = 0.01;
const BURST: f64 = 0.25;
/// A thread waits longer than the copying takes.
const WAIT_FACTOR: f64 = 1.5;
const NARROWEST_GAP: f64 = 65536.0;
const WIDEST_GAP: f64 = 1e13;
/// A program that fails in a loop is held up no more often.
const SHORTAGE_REST: Duration = Duration::from_secs(1);

pub struct DeviceSampler<'a> {
    stage: &'a Stage,
    events: DeviceEvents<'a>,
    /// In bytes, or 0 while every stack is taken.
    gap: f64,
    credit: f64,
    /// During this tick.
    spent: f64,
    last_hold: Option<Instant>,
}

impl<'a> DeviceSampler<'a> {
    pub fn new(stage: &'a Stage) -> Self {
        Self { stage, events: DeviceEvents::new(&stage.channel), gap: 0.0, credit: BURST, spent: 0.0, last_hold: None }
    }

    pub fn event_count(&self) -> u64 {
        self.events.begun()
    }

    fn countdown(&self) -> u64 {
        (-self.gap * (1.0 - fastrand::f64()).ln()) as u64
    }

    pub fn serve(&mut self, journal: &mut Journal, mailbox: Mailbox, call: &Call, deed: Deed, thread: Standstill) {
        let (channel, began) = (&self.stage.channel, Instant::now());
        // The thread's earlier events must come before this stack.
        self.collect(journal);
        let chance =
            if deed.is_thinned() && self.gap > 0.0 { -(-(call.size.max(1) as f64) / self.gap).exp_m1() } else { 1.0 };
        let origin = Origin::Device { kind: call.kind, thread_pointer: call.thread_pointer };
        let sample = journal.take_sample(thread, origin, 0..call.size, 1.0 / chance);
        let holds = deed == Deed::Torch(Action::Oom)
            && !channel.is_holding(Hold::Shortage)
            && self.last_hold.is_none_or(|last| last.elapsed() > SHORTAGE_REST);
        if holds {
            channel.hold(Hold::Shortage, true);
        }
        match channel.answer(mailbox, self.countdown()) {
            true => journal.allocated(sample),
            false if holds => channel.hold(Hold::Shortage, false),
            false => {}
        }
        self.spent += WAIT_FACTOR * began.elapsed().as_secs_f64();
    }

    pub fn collect(&mut self, journal: &mut Journal) {
        match self.events.take() {
            Ok(events) if events.is_empty() => {}
            Ok(events) => journal.note(Event::Device(events)),
            Err(lost) => journal.note(Event::DeviceOverrun(lost)),
        }
    }

    /// Returns how many of the last `seconds` threads have waited for this.
    pub fn end_tick(&mut self, journal: &mut Journal, seconds: f64) -> f64 {
        self.collect(journal);
        if self.stage.channel.is_holding(Hold::Shortage) {
            self.last_hold = Some(Instant::now());
        }
        let (spent, earned) = (std::mem::take(&mut self.spent), BUDGET * seconds);
        self.credit = (self.credit + earned - spent).clamp(-BURST, BURST);
        if self.credit < 0.0 && spent > earned {
            self.gap = (self.gap * (spent / earned).clamp(1.2, 16.0)).clamp(16.0 * NARROWEST_GAP, WIDEST_GAP);
        } else if self.credit > 0.0 && spent < earned {
            self.gap = Some(0.8 * self.gap).filter(|&gap| gap >= NARROWEST_GAP).unwrap_or(0.0);
        }
        self.stage.channel.thin_device_stacks(self.gap as u64, self.countdown());
        spent
    }
}
