//! Replays the sampler's events into totals by stack, and turns those into updates for the recording.

use super::device_tracker::{DeviceTracker, FailedRequest};
use super::heap_tracker::HeapTracker;
use super::pending_stack::PendingStack;
use super::process_view::ProcessView;
use super::reference_tracker::ReferenceTracker;
use super::residency::{ResidencyTracker, SMALLEST_WEIGHED};
use super::section_tracker::SectionTracker;
use super::step_tracker::StepTracker;
use super::sums::Block;
use crate::capture::messages::Copied;
use crate::capture::sample::address_classifier::RegionKind;
use crate::capture::sample::events::{Batch, BlockId, Event, Origin, Sample};
use crate::heap::{Samples, WatchedObject};
use crate::probe::ProbeKind;
use crate::probe::channel::DeviceOp;
use crate::recording::{self, BlindSpot, Progress, Step, Unseen, Update};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

const EPOCH_MS: u64 = 100;
const DELIVERY_MS: u64 = 1000;
/// A new high is delivered at once if it is this much, and a twentieth, above the last.
const SMALLEST_NEW_HIGH: u64 = 4 << 20;
/// Above this size glibc takes every block fresh from the kernel, so it starts out untouched.
const LARGEST_RECYCLED: u64 = 32 << 20;
/// Headers, rounding and sampling error: RSS may rise by this share more than the blocks, and still be theirs.
const ALLOCATOR_OVERHEAD: f64 = 0.5;
/// A smaller change in the unexplained bytes is not worth waking a thread.
const UNEXPLAINED_STEP: u64 = 64 << 10;

const POLLING_WARNING: &str = "Page faults were found by polling, so the line blamed for them may be a neighbour or a caller \
    of the true one, and its size may be too low. `memattach doctor` says how to get exact lines.";

const STOPPED_WARNING: &str = "The process was stopped for some or all of the recording, as by Ctrl-Z or SIGSTOP, and \
    allocated nothing meanwhile. `kill -CONT PID` or `fg` continues it.";

const MANAGED_WARNING: &str = "The job takes managed memory, which the driver moves between host and GPU. Its lines and \
    the GPU's peak count all that was asked for, so they may be more than the GPU ever had.";

#[derive(Debug)]
pub enum Output {
    Updates(Vec<Update>),
    Warning(&'static str),
    BlindSpot(BlindSpot),
    AllocationFailed,
    CudaOom(FailedRequest),
    /// RSS has risen this much further than allocations explain.
    Unexplained(u64),
}

pub struct Aggregator<P> {
    pub process: P,
    rss_start: u64,
    heap: HeapTracker,
    devices: DeviceTracker,
    steps: StepTracker,
    sections: SectionTracker,
    pub references: ReferenceTracker,
    residency: ResidencyTracker,
    /// Samples of faults that were found by polling, oldest first.
    polled: Vec<BlockId>,
    /// Samples of copied pages with their times, oldest first.
    copies: VecDeque<(u64, BlockId)>,
    progress: Progress,
    updates: Vec<Update>,
    outputs: Vec<Output>,
    warned: Vec<&'static str>,
    /// The most that was resident or requested at the last delivery.
    delivered_high: u64,
    reported_unexplained: u64,
    last_failure_ms: Option<u64>,
    /// The start of the last tick after which blocks could still be weighed.
    last_look_ms: u64,
    was_always_stopped: bool,
}

impl<P: ProcessView> Aggregator<P> {
    pub fn new(process: P, rss_start: u64, trace_length: usize) -> Self {
        let mut aggregator = Self {
            process,
            rss_start,
            heap: HeapTracker::default(),
            devices: DeviceTracker::new(trace_length),
            steps: StepTracker::default(),
            sections: SectionTracker::default(),
            references: ReferenceTracker::default(),
            residency: ResidencyTracker::new(),
            polled: Vec::new(),
            copies: VecDeque::new(),
            progress: Progress::default(),
            updates: Vec::new(),
            outputs: Vec::new(),
            warned: Vec::new(),
            delivered_high: rss_start,
            reported_unexplained: 0,
            last_failure_ms: None,
            last_look_ms: 0,
            was_always_stopped: true,
        };
        aggregator.notice_stop();
        aggregator
    }

    /// Takes all the batches that have come, oldest first. Only after the last is the process as they describe it.
    pub fn replay(&mut self, batches: Vec<Batch<P::Stack>>) {
        let shares = self.weigh_survivors(&batches);
        let count = batches.len();
        for (index, batch) in batches.into_iter().enumerate() {
            self.replay_batch(batch, &shares, index + 1 == count);
        }
        self.updates.extend(self.steps.take_training(&mut self.process).map(Update::Training));
    }

    /// Weighs every live block once more, and delivers the last totals.
    pub fn finish(&mut self) {
        let end_ms = self.progress.elapsed_ms;
        let shares = self.residency.weigh_all(&mut self.process, &self.heap);
        if !self.set_shares(shares) {
            for id in self.residency.possibly_filled(&self.heap, self.last_look_ms, end_ms) {
                self.heap.presume_resident(id);
            }
        }
        self.heap.observe(end_ms);
        self.close_epoch(end_ms);
        self.sections.finish();
        self.updates.extend(self.devices.refusals.take_final(u64::MAX));
        self.deliver();
        if self.was_always_stopped && self.progress.samples == 0 {
            let sentence = format!("Process {} was stopped all the time.", self.process.pid());
            self.outputs.push(Output::BlindSpot(BlindSpot::new(Unseen::Allocations, sentence)));
        }
    }

    /// Puts all updates so far among the outputs.
    pub fn deliver(&mut self) {
        self.notice_stop();
        let mut updates = std::mem::take(&mut self.updates);
        updates.extend(self.heap.take_totals().map(Update::Step));
        updates.extend(self.devices.take_totals());
        updates.extend(self.sections.take_ended().map(Update::Sections));
        updates.push(Update::Progress(self.progress.clone()));
        self.outputs.push(Output::Updates(updates));
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    pub fn samples(&self) -> Samples {
        let watched = self
            .references
            .unreleased()
            .filter_map(|(id, object)| Some(WatchedObject { address: self.heap.block(id)?.range.start, ..object }));
        self.devices.add_to(Samples { watched: watched.collect(), ..self.heap.samples() })
    }

    fn warn(&mut self, warning: &'static str) {
        if !self.warned.contains(&warning) {
            self.warned.push(warning);
            self.outputs.push(Output::Warning(warning));
        }
    }

    fn notice_stop(&mut self) {
        self.was_always_stopped = self.was_always_stopped && self.process.has_stayed_stopped();
        if self.was_always_stopped || self.process.is_stopped() {
            self.warn(STOPPED_WARNING);
        }
    }

    /// Weighs new blocks before they are counted, so that an untouched one never adds to the peak.
    fn weigh_survivors(&mut self, batches: &[Batch<P::Stack>]) -> FxHashMap<BlockId, f64> {
        let mut survivors = FxHashMap::default();
        for event in batches.iter().flat_map(|batch| &batch.events) {
            match event {
                Event::Allocated(sample) if needs_weighing(sample) => {
                    survivors.insert(sample.id, sample.range.clone());
                }
                Event::Freed { id, .. } => {
                    survivors.remove(id);
                }
                _ => {}
            }
        }
        let mut shares = FxHashMap::default();
        for (id, range) in survivors {
            if let Some(share) = self.residency.weigh_new(&mut self.process, range) {
                shares.insert(id, share);
            }
        }
        if !shares.is_empty() && !self.process.is_intact() {
            shares.clear();
        }
        shares
    }

    /// False if they cannot be believed: pages that an exiting process has given back say nothing about what it held.
    fn set_shares(&mut self, shares: Vec<(BlockId, f64)>) -> bool {
        if !self.process.is_intact() {
            return false;
        }
        for (id, share) in shares {
            self.heap.set_share(id, share);
        }
        true
    }

    fn replay_batch(&mut self, batch: Batch<P::Stack>, shares: &FxHashMap<BlockId, f64>, is_current: bool) {
        let before = self.progress.elapsed_ms;
        let now = batch.progress.elapsed_ms;
        let rss = batch.progress.rss_end;
        for event in batch.events {
            self.replay_event(event, shares, &batch.progress);
            self.heap.observe(now);
        }
        if is_current {
            let shares = self.residency.weigh_due(&mut self.process, &self.heap, now, rss);
            if self.set_shares(shares) {
                self.last_look_ms = before;
            }
        }
        self.follow_rss(rss);
        self.heap.observe(now);

        self.updates.push(Update::Step(Step::Interval(before, self.heap.take_interval(rss, now - before))));
        self.updates.extend(self.devices.close_interval(&self.process, before, now, is_current));
        if let Some((from, to)) = batch.gap {
            self.updates.push(Update::Gap(from, to));
        }
        self.progress = batch.progress;
        if before / EPOCH_MS != now / EPOCH_MS {
            self.close_epoch(before);
        }
        // Growth that will end in a kill may not leave a second until the next delivery.
        let high = rss.max(self.heap.requested().saturating_add(self.rss_start));
        let twentieth = self.delivered_high / 20;
        if high > self.delivered_high.saturating_add(twentieth.max(SMALLEST_NEW_HIGH)) {
            self.delivered_high = high;
            self.deliver();
        } else if before / DELIVERY_MS != now / DELIVERY_MS {
            self.delivered_high = high.max(self.delivered_high - twentieth);
            self.deliver();
        }
    }

    fn replay_event(&mut self, event: Event<P::Stack>, shares: &FxHashMap<BlockId, f64>, progress: &Progress) {
        let now = progress.elapsed_ms;
        match event {
            Event::Allocated(sample) => {
                let weighed = shares.get(&sample.id).copied();
                match sample.origin {
                    Origin::Call { kind, .. } => self.add_block(&sample, kind, weighed, now),
                    Origin::Fault(_) | Origin::Polled(_) => self.add_pages(&sample, weighed, progress),
                    Origin::Failure(_) => self.add_failure(&sample, now),
                    Origin::Device { thread_pointer, .. } => self.add_device_stack(&sample, thread_pointer),
                    Origin::CountChange { object, store } => {
                        let stack = self.process.unwind(&sample.stack, sample.origin);
                        log::debug!("block {object}: {store:?}, by {:?}", stack.as_ref().and_then(|stack| stack.actor));
                        self.references.note(object, store, stack);
                    }
                }
            }
            Event::WatchpointReleased(id) => self.references.note_release(id),
            Event::Freed { id, remains } => {
                self.references.forget(id);
                self.steps.note_free(id);
                let Some(block) = self.heap.free(id) else { return };
                self.sections.free(id, &block, &remains);
                for (id, range) in remains {
                    self.residency.follow(id, range.end - range.start, now);
                    self.heap.insert(id, Block { range, ..block.clone() });
                }
            }
            Event::Copied(copied) => self.follow_copies(copied),
            Event::Device(events) => {
                for event in events {
                    self.steps.note_device_event(&event);
                    if event.operation == DeviceOp::TakeManaged {
                        self.warn(MANAGED_WARNING);
                    }
                    self.outputs
                        .extend(self.devices.replay(&self.process, event, now, &mut self.heap).map(Output::CudaOom));
                }
            }
            Event::DeviceOverrun(lost) => {
                self.steps.end();
                self.devices.lose(&self.process, lost, &mut self.heap);
            }
            Event::DeviceTotals { thread_pointer, totals } => self.devices.note_totals(thread_pointer, totals),
            Event::Step(event) => self.steps.replay(&self.process, event),
            Event::Section(event) => self.sections.replay(event),
        }
    }

    fn add_block(&mut self, sample: &Sample<P::Stack>, kind: ProbeKind, weighed: Option<f64>, now_ms: u64) {
        let Some(stack) = self.process.unwind(&sample.stack, sample.origin) else { return };
        let size = sample.range.end - sample.range.start;
        let weighed = if needs_weighing(sample) { weighed } else { Some(1.0) };
        let share = match weighed {
            Some(share) => share,
            None if kind.is_mapping() || size > LARGEST_RECYCLED => 0.0,
            None => self.heap.last_weighed_share(stack.id).unwrap_or(1.0),
        };
        let whole = Block::whole(stack.id, sample.range.clone(), sample.scale);
        // The kernel can take a file's pages back at any time.
        if !matches!(sample.origin, Origin::Call { maps_a_file: true, .. }) {
            self.sections.allocate(sample.id, &whole);
        }
        self.heap.allocate(sample.id, Block { share, is_weighed: weighed.is_some(), ..whole });
        if needs_weighing(sample) {
            self.residency.follow(sample.id, size, now_ms);
        }
    }

    fn add_pages(&mut self, sample: &Sample<P::Stack>, weighed: Option<f64>, progress: &Progress) {
        let is_copy = matches!(sample.origin, Origin::Fault(RegionKind::Shared) | Origin::Polled(RegionKind::Shared));
        let has_address = matches!(sample.origin, Origin::Fault(_));
        // Beside probes, a fault that has not made the process any larger is an allocator reusing its memory.
        let is_explained =
            self.process.has_probes() && self.unexplained(progress.rss_end, 0.0) < self.heap.resident_from_faults();
        if has_address && !is_copy && (is_explained || weighed == Some(0.0)) {
            return;
        }
        let Some(stack) = self.process.unwind(&sample.stack, sample.origin) else { return };
        let whole = Block::whole(stack.id, sample.range.clone(), sample.scale);
        self.heap.insert(sample.id, Block { share: weighed.unwrap_or(1.0), is_page: !is_copy, is_copy, ..whole });
        if is_copy {
            self.copies.push_back((progress.elapsed_ms, sample.id));
        }
        if has_address {
            self.residency.follow(sample.id, 0, progress.elapsed_ms);
            return;
        }
        if !is_copy {
            self.polled.push(sample.id);
        }
        self.warn(POLLING_WARNING);
    }

    /// One a second at most, since a program may fail in a loop.
    fn add_failure(&mut self, sample: &Sample<P::Stack>, now_ms: u64) {
        if self.last_failure_ms.is_some_and(|last| now_ms < last + DELIVERY_MS) {
            return;
        }
        let Some(stack) = self.process.unwind(&sample.stack, sample.origin) else { return };
        let failure = recording::Event::Failure { stack: stack.id, bytes: sample.range.end };
        self.updates.push(Update::Event(now_ms, failure));
        self.last_failure_ms = Some(now_ms);
        self.outputs.push(Output::AllocationFailed);
    }

    fn add_device_stack(&mut self, sample: &Sample<P::Stack>, thread_pointer: u64) {
        let Some(stack) = self.process.unwind(&sample.stack, sample.origin) else { return };
        let pending = PendingStack {
            stack: stack.id,
            size: sample.range.end,
            scale: sample.scale,
            is_segment: stack.is_in_tensor_allocator,
            is_plan_search: stack.is_plan_search,
        };
        self.devices.expect(thread_pointer, pending);
    }

    /// How far RSS has risen beyond the blocks that calls have allocated, with `margin` times their size to spare.
    fn unexplained(&self, rss: u64, margin: f64) -> f64 {
        rss as f64 - self.rss_start as f64 - (1.0 + margin) * self.heap.resident_from_calls()
    }

    /// Polled faults have no pages to look at, so when RSS falls the newest are taken to have gone.
    fn follow_rss(&mut self, rss: u64) {
        let unexplained = self.unexplained(rss, ALLOCATOR_OVERHEAD) as u64;
        if unexplained.abs_diff(self.reported_unexplained) >= UNEXPLAINED_STEP {
            self.reported_unexplained = unexplained;
            self.outputs.push(Output::Unexplained(unexplained));
        }
        while let Some(&id) = self.polled.last()
            && let Some(newest) = self.heap.block(id)
            && self.heap.resident_from_faults() - 0.5 * newest.resident() > self.unexplained(rss, 0.0)
        {
            self.polled.pop();
            self.heap.remove(id);
        }
    }

    /// After another fork the same pages are copied again, so the oldest samples beyond the exact figure have gone.
    fn follow_copies(&mut self, copied: Copied) {
        let earlier = self.copies.iter().take_while(|(time_ms, _)| *time_ms < copied.time_ms);
        let sampled: f64 = earlier.filter_map(|(_, id)| self.heap.block(*id)).map(Block::resident).sum();
        let mut excess = sampled - (1.0 + ALLOCATOR_OVERHEAD) * copied.bytes as f64;
        while excess >= 1.0
            && let Some((_, id)) = self.copies.pop_front()
        {
            excess -= self.heap.remove(id).map_or(0.0, |block| block.resident());
        }
    }

    fn close_epoch(&mut self, time_ms: u64) {
        self.updates.push(Update::Step(Step::Epoch(time_ms, self.heap.take_epoch(time_ms))));
        self.updates.extend(self.devices.close_epoch(time_ms));
    }
}

fn needs_weighing<S>(sample: &Sample<S>) -> bool {
    match sample.origin {
        Origin::Call { kind, .. } => kind.is_mapping() || sample.range.end - sample.range.start >= SMALLEST_WEIGHED,
        Origin::Fault(_) => true,
        Origin::Polled(_) | Origin::Failure(_) | Origin::Device { .. } | Origin::CountChange { .. } => false,
    }
}
