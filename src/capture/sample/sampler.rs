//! Answers the probes, and takes in page faults. Target threads wait for this, so it only copies, and opens no file of theirs.

use super::address_classifier::{AddressClassifier, RegionKind};
use super::batch_builder::{BatchBuilder, ThreadContext};
use super::burst::Burst;
use super::device_sampler::DeviceSampler;
use super::events::{BlockId, CopiedStack, Event, Origin, Sample, TensorSource};
use super::intervals::IntervalController;
use super::loss_search::LossSearch;
use super::mappings::{Mappings, SampledBlock};
use super::marks::Mark;
use super::open_sections::{Marking, OpenSections};
use super::queueing::Queueing;
use super::step_sampler::StepSampler;
use super::training_calls::TrainingCalls;
use super::watchpoints::Watchpoints;
use crate::arch::ThreadState;
use crate::capture::state::SessionState;
use crate::probe::ProbeKind;
use crate::probe::channel::{
    FreedList, Mailbox, MappingChange, MappingChanges, Purpose, QueuedSample, SampleStream, SampledCall, Watched,
};
use crate::recording::{Ending, RootLayout};
use crate::remote::memory::ranges::Ranges;
use crate::remote::perf::event::PerfSample;
use crate::remote::perf::page_faults::FaultKind;
use crate::remote::procfs::maps;
use crate::remote::ptrace::stop::Thread;
use rustc_hash::FxHashSet;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const TICKS_PER_SWEEP: u64 = 10;

pub struct Sampler<'a> {
    state: &'a SessionState,
    pub batches: BatchBuilder<'a>,
    pub devices: DeviceSampler<'a>,
    pub watchpoints: Watchpoints<'a>,
    losses: LossSearch<'a>,
    steps: StepSampler<'a>,
    intervals: IntervalController,
    queueing: Queueing<'a>,
    sections: OpenSections<'a>,
    watched: Watched<'a, SampledBlock>,
    mappings: Mappings,
    changes: MappingChanges<'a>,
    classifier: AddressClassifier,
    /// The pages that another process has too, so that a fault there makes a copy. Known once copies matter.
    pub shared_pages: Option<Ranges>,
    /// The pages that it had at about its last fork. A fault there makes it no larger. Known once faults are sampled.
    pub resident_pages: Option<Ranges>,
    processors: FxHashSet<usize>,
    /// Lost on our side; the probes count their own.
    dropped: u64,
    waited_in_probes: Duration,
    spent_on_queueing: Duration,
    began: Instant,
    last_tick: Instant,
    ticks: u64,
    high_water_before: u64,
}

/// The kernel's high-water mark of RSS, which catches a spike between two ticks.
fn high_water(state: &SessionState) -> u64 {
    state.target.process.status().map_or(0, |status| status.bytes("VmHWM"))
}

impl<'a> Sampler<'a> {
    pub fn new(
        state: &'a SessionState,
        batches: BatchBuilder<'a>,
        intervals: IntervalController,
        classifier: AddressClassifier,
    ) -> Self {
        let began = state.began;
        Self {
            state,
            batches,
            intervals,
            devices: DeviceSampler::new(state),
            losses: LossSearch::new(state),
            steps: StepSampler::new(state),
            watchpoints: Watchpoints::new(state),
            queueing: Queueing::new(state),
            sections: OpenSections::new(state),
            watched: Watched::new(&state.channel),
            mappings: Mappings::new(state.page_size()),
            changes: MappingChanges::new(&state.channel),
            classifier,
            shared_pages: None,
            resident_pages: None,
            processors: FxHashSet::default(),
            dropped: 0,
            waited_in_probes: Duration::ZERO,
            spent_on_queueing: Duration::ZERO,
            began,
            last_tick: began,
            ticks: 0,
            high_water_before: high_water(state),
        }
    }

    /// Lets samples take this share of the time from now on.
    pub fn spend(&mut self, share: f64) {
        self.intervals.spend(share);
        self.renew_countdowns(false);
    }

    /// Lets samples take this part of their usual share of the time.
    pub fn share_budget(&mut self, part: f64) {
        self.intervals.share_budget(part);
    }

    pub fn look_for_lost(&mut self, suspects: Vec<RootLayout>) {
        self.queueing.close();
        self.losses.begin(suspects, &mut self.watchpoints);
    }

    pub fn read_hits(&mut self) {
        // Hits in a block that has been freed are another object's.
        self.catch_up();
        self.watchpoints.read_hits(&mut self.batches);
    }

    /// The processors that samples have come from since the last call.
    pub fn take_processors(&mut self) -> FxHashSet<usize> {
        std::mem::take(&mut self.processors)
    }

    pub fn serve(&mut self, mailbox: Mailbox) {
        let channel = &self.state.channel;
        // Another worker may have been quicker.
        if !channel.is_waiting(mailbox) {
            return;
        }
        let call = channel.read(mailbox);
        // Before the block counts as freed.
        if let Some(SampledCall { purpose: Purpose::Unmap, address: Some(start), size, .. }) = call {
            self.sections.note_unmap(&mut self.batches, start..start + size);
        }
        self.catch_up();
        let Some(call) = call else {
            self.dropped += 1;
            channel.answer(mailbox, u64::MAX);
            return;
        };
        let thread =
            ThreadContext { tid: call.tid, thread_pointer: call.thread_pointer, registers: call.caller, stack: None };
        let stream = match call.purpose {
            Purpose::Sample(stream) => stream,
            Purpose::Device(operation) => {
                self.processors.insert(call.processor);
                return self.devices.serve(&mut self.batches, &mut self.steps, mailbox, &call, operation, thread);
            }
            Purpose::Unmap => {
                self.intervals.note_unmap();
                channel.answer(mailbox, 0);
                return;
            }
            Purpose::Mark { stream, value } => return self.serve_mark(mailbox, &call, stream, value),
        };
        let Some(address) = call.address else {
            self.intervals.failed(stream, call.size);
            // Programs try mappings that they know may fail.
            if call.size > 0 && !call.kind.is_mapping() {
                let sample = self.batches.take_sample(thread, Origin::Failure(call.kind), 0..call.size, 1.0);
                self.batches.allocated(sample);
            }
            channel.answer(mailbox, self.next_countdown(stream));
            return;
        };
        self.processors.insert(call.processor);
        let is_mapping = call.kind.is_mapping();
        let size = if is_mapping { call.size.next_multiple_of(self.state.page_size().bytes()) } else { call.size };
        let is_ordinary = self.burst_with(stream).is_none() || self.intervals.would_sample(stream, call.size);
        self.watchpoints.note_allocation(&mut self.batches);
        if !is_ordinary && (self.steps.burst.includes(stream) || !self.losses.is_suspect(size)) {
            if self.is_traced(&call, stream) {
                let (id, frames) = (self.batches.new_id(), self.batches.python_frames(call.thread_pointer));
                if self.watch_block(address, SampledBlock { id, stream, scale: 0.0, size }) {
                    let source = TensorSource::Host { id, address };
                    self.steps.note_tensor(&mut self.batches, source, size, &TrainingCalls::of(&frames));
                }
            }
            channel.answer(mailbox, self.next_countdown(stream));
            return;
        }
        // A suspect that is no ordinary sample is followed like one, but stands for nothing.
        if self.queueing.includes(stream) {
            self.intervals.note_not_queued(stream);
        }
        let scale = if is_ordinary { self.intervals.sampled(stream, call.size) } else { 0.0 };
        let origin = Origin::Call { kind: call.kind, maps_a_file: call.maps_a_file };
        let sample = self.batches.take_sample(thread, origin, address..address + size, scale);
        let note = SampledBlock { id: sample.id, stream, scale, size };
        let is_watched = if is_mapping { self.watch_mapping(address, note) } else { self.watch_block(address, note) };
        if is_watched && !is_mapping {
            let thread = (call.tid, call.thread_pointer);
            self.watchpoints.offer(sample.id, sample.range.clone(), thread, call.processor);
            if self.watchpoints.is_satisfied() {
                self.losses.burst.end();
            }
        }
        if is_watched && self.is_traced(&call, stream) {
            let source = TensorSource::Host { id: sample.id, address };
            self.steps.note_tensor(&mut self.batches, source, size, &TrainingCalls::of(&sample.stack.python));
        }
        self.steps.consider(&mut self.batches, call.thread_pointer, &sample.stack.python, Some(stream));
        if self.needs_waiting_threads() {
            self.queueing.close();
        }
        let countdown = self.next_countdown(stream);
        self.offer_queue(&call, stream, &sample.stack);
        if is_watched {
            self.sections.note_sample(&mut self.batches, &sample);
        }

        if !channel.answer(mailbox, countdown) {
            // The thread has moved on, and may have freed the block before we began to watch it.
            if !is_mapping && self.watched.remove(address).is_some() {
                self.intervals.freed(stream, scale * size as f64);
            }
        } else if is_watched {
            self.batches.allocated(sample);
        } else {
            self.intervals.freed(stream, scale * size as f64);
            self.dropped += 1;
        }
    }

    fn serve_mark(&mut self, mailbox: Mailbox, call: &SampledCall, own: SampleStream, value: u64) {
        let (channel, process) = (&self.state.channel, &self.state.target.process);
        self.processors.insert(call.processor);
        self.intervals.note_mark();
        let mark = call.address.and_then(|text| Mark::read(process, call.kind, text, value));
        let is_begin = matches!(mark, Some(Mark::Begin { .. }));
        let (thread_pointer, lost) = (call.thread_pointer, self.dropped.saturating_add(channel.missed()));
        let marking = &mut Marking { batches: &mut self.batches, intervals: &mut self.intervals, thread_pointer, lost };
        let Some(number) = mark.and_then(|mark| self.sections.take(mark, marking)) else {
            channel.answer(mailbox, u64::from(!is_begin));
            return;
        };
        for stream in self.intervals.too_wide_for_section(own) {
            if self.burst_with(stream).is_none() && channel.is_counting_down(process, stream) {
                channel.set_countdown(process, stream, self.intervals.next_countdown(stream));
                if self.queueing.includes(stream) {
                    self.queueing.set_mean(stream, self.intervals.mean_for_queue(stream));
                }
            }
        }
        if !channel.answer(mailbox, number.into()) && is_begin {
            // The thread has gone on without the number, so it will never end this section.
            let (batches, intervals) = (&mut self.batches, &mut self.intervals);
            self.sections.take(
                Mark::End(number),
                &mut Marking { batches, intervals, thread_pointer, lost: lost.wrapping_add(1) },
            );
        }
    }

    /// Lets a thread that waits queue this stream's next samples, if it can.
    fn offer_queue(&mut self, call: &SampledCall, stream: SampleStream, stack: &CopiedStack) {
        let is_plain = !call.kind.is_mapping() && call.kind != ProbeKind::PosixMemalign;
        let mean = self.intervals.mean_for_queue(stream).filter(|_| is_plain && !self.needs_waiting_threads());
        let BatchBuilder { frames, loader_events, .. } = &self.batches;
        let mean = mean.filter(|_| self.queueing.permit(call, stream, stack, frames, *loader_events));
        self.queueing.set_mean(stream, mean);
    }

    /// Bursts and watchpoints look at each block before its thread goes on.
    fn needs_waiting_threads(&self) -> bool {
        !self.state.may_queue.load(Relaxed)
            || !self.losses.burst.has_ended()
            || !self.steps.burst.has_ended()
            || self.watchpoints.has_objects()
    }

    /// PyTorch takes the data of its tensors with `posix_memalign`.
    fn is_traced(&self, call: &SampledCall, stream: SampleStream) -> bool {
        call.kind == ProbeKind::PosixMemalign
            && self.steps.burst.includes(stream)
            && self.steps.thread_pointer() == Some(call.thread_pointer)
    }

    fn burst_with(&mut self, stream: SampleStream) -> Option<&mut Burst> {
        [&mut self.losses.burst, &mut self.steps.burst].into_iter().find(|burst| burst.includes(stream))
    }

    fn next_countdown(&mut self, stream: SampleStream) -> u64 {
        if self.burst_with(stream).is_some_and(|burst| burst.goes_on(stream)) {
            return SampleStream::NEXT_BLOCK;
        }
        self.intervals.next_countdown(stream)
    }

    /// `count` is how many faults this one stands for.
    pub fn note_fault(&mut self, fault: PerfSample, kind: FaultKind, count: u64) {
        let began = Instant::now();
        let process = &self.state.target.process;
        self.catch_up();
        let is_copy = self.shared_pages.as_ref().is_some_and(|shared| shared.contains(fault.address));
        let is_repeated =
            !is_copy && self.resident_pages.as_ref().is_some_and(|resident| resident.contains(fault.address));
        let region_kind =
            if is_copy { RegionKind::Shared } else { self.classifier.region_kind(process, fault.address) };
        // Old memory that has to be read from a disk was touched before: it comes back from swap.
        let is_swapped_in = kind == FaultKind::Major && region_kind == RegionKind::Old;
        if region_kind != RegionKind::Probed && !is_repeated && !is_swapped_in {
            let thread = ThreadContext {
                thread_pointer: process.thread_pointer(fault.tid).unwrap_or(0),
                tid: fault.tid as u32,
                registers: fault.registers,
                stack: Some(fault.stack),
            };
            let page = fault.address - fault.address % fault.page_size;
            let sample = self.batches.take_sample(
                thread,
                Origin::Fault(region_kind),
                page..page.saturating_add(fault.page_size),
                count as f64,
            );
            self.batches.allocated(sample);
        }
        self.batches.progress.waited_ns += began.elapsed().as_nanos() as u64;
    }

    pub fn note_faulting_thread(&mut self, thread: &Thread, bytes: u64, region_kind: RegionKind) {
        let began = Instant::now();
        let page = self.state.page_size().bytes();
        let ThreadState { registers, thread_pointer } = thread.state();
        let thread = ThreadContext { tid: thread.tid.as_raw() as u32, thread_pointer, registers, stack: None };
        let sample =
            self.batches.take_sample(thread, Origin::Polled(region_kind), 0..page, (bytes / page).max(1) as f64);
        self.batches.allocated(sample);
        self.batches.progress.waited_ns += began.elapsed().as_nanos() as u64;
    }

    fn watch_block(&mut self, address: u64, note: SampledBlock) -> bool {
        // An allocator inside this one has reported the same block.
        if let Some(inner) = self.watched.remove(address) {
            self.note_free(inner, Vec::new());
        }
        self.watched.insert(address, note)
    }

    fn watch_mapping(&mut self, address: u64, note: SampledBlock) -> bool {
        // What we still list there was unmapped behind our back, or the news is still on its way.
        self.unmap(address..address + note.size, u64::MAX);
        self.mappings.insert(address, note, self.changes.begun());
        true
    }

    /// Takes in all that the probes have left without waiting: changes to the mappings, samples and frees.
    pub fn catch_up(&mut self) {
        for change in self.changes.take() {
            match change {
                MappingChange::Mapped(range) => self.classifier.map(range),
                MappingChange::Unmapped { number, range } => {
                    self.classifier.unmap(range.clone());
                    self.unmap(range, number);
                }
                MappingChange::Overrun => self.forget_vanished_mappings(),
            }
        }
        for (freed_before, sample) in self.queueing.take() {
            self.note_frees(freed_before);
            match sample {
                Some(sample) => self.note_queued(sample),
                None => self.dropped += 1,
            }
        }
        self.note_frees(self.watched.newly_freed());
    }

    fn note_queued(&mut self, queued: QueuedSample) {
        let QueuedSample { stream, address, entry, next_mean, call: SampledCall { kind, size, .. }, .. } = queued;
        let (id, scale) = (self.batches.new_id(), self.intervals.queued(stream, size, next_mean));
        if self.queueing.includes(stream) {
            self.queueing.set_mean(stream, self.intervals.mean_for_queue(stream));
        }
        if !self.watched.adopt(entry, address, SampledBlock { id, stream, scale, size }) {
            self.intervals.freed(stream, scale * size as f64);
            self.dropped += 1;
            return;
        }
        let stack = self.queueing.stack_of(queued, &mut self.batches.frames);
        let origin = Origin::Call { kind, maps_a_file: false };
        self.batches.allocated(Box::new(Sample { id, range: address..address + size, scale, origin, stack }));
        if let Some(note) = self.watched.take_if_freed(entry) {
            self.note_free(note, Vec::new());
        }
    }

    fn note_frees(&mut self, list: FreedList) {
        let notes = self.watched.take_freed(list);
        for note in &notes {
            self.sections.note_free(&mut self.batches, note.id);
        }
        for note in notes {
            self.note_free(note, Vec::new());
        }
    }

    fn unmap(&mut self, range: Range<u64>, number: u64) {
        for cut in self.mappings.unmap(range, number, || self.batches.new_id()) {
            self.sections.note_free(&mut self.batches, cut.note.id);
            self.note_free(cut.note, cut.remains);
        }
    }

    fn forget_vanished_mappings(&mut self) {
        let ranges = self.mappings.ranges();
        if ranges.is_empty() {
            return;
        }
        let Ok(current) = self.state.target.process.mappings() else { return };
        for range in ranges.into_iter().filter(|range| maps::find(&current, range.start).is_none()) {
            self.unmap(range, u64::MAX);
        }
    }

    fn note_free(&mut self, note: SampledBlock, remains: Vec<(BlockId, Range<u64>)>) {
        let kept: u64 = remains.iter().map(|(_, range)| range.end - range.start).sum();
        self.intervals.freed(note.stream, note.scale * (note.size - kept) as f64);
        self.watchpoints.note_free(note.id);
        self.batches.note(Event::Freed { id: note.id, remains });
    }

    /// Returns the target's end, if that has come.
    pub fn end_tick(&mut self) -> Option<Ending> {
        let channel = &self.state.channel;
        self.catch_up();
        // In this order, an RSS that is already shrinking for the exit is never taken.
        let rss = self.state.target.process.rss();
        let ending = self.state.ending();
        if let (Some(rss), None) = (rss, ending) {
            self.batches.progress.rss_end = rss;
            self.sections.end_tick(&mut self.batches);
        }

        if ending.is_some() || self.ticks.is_multiple_of(TICKS_PER_SWEEP) {
            let high = high_water(self.state);
            if high > self.high_water_before && self.state.is_intact() {
                self.batches.progress.rss_high = high;
            }
        }
        let now = Instant::now();
        let waited = channel.waited().saturating_sub(self.waited_in_probes);
        self.waited_in_probes += waited;
        let seconds = (now - self.last_tick).as_secs_f64();
        let for_devices = self.devices.end_tick(&mut self.batches, &self.steps, seconds);
        let had_burst =
            self.losses.end_tick(waited, &mut self.watchpoints) | self.steps.end_tick(&mut self.batches, waited);
        let for_queue = channel.spent_on_queueing().saturating_sub(self.spent_on_queueing);
        self.spent_on_queueing += for_queue;
        let for_samples = if had_burst { 0.0 } else { waited.saturating_sub(for_queue).as_secs_f64() - for_devices };
        self.intervals.note_queueing_time(for_queue.as_secs_f64());
        self.intervals.advance(seconds, for_samples.max(0.0));
        if self.needs_waiting_threads() {
            self.queueing.close()
        } else {
            self.queueing.review()
        }
        let lost_before = self.batches.progress.lost;
        let last_ms = self.batches.progress.elapsed_ms;
        self.batches.progress.elapsed_ms = (now - self.began).as_millis() as u64;
        self.last_tick = now;
        self.ticks += 1;

        // A thread gave up on us. Frees were still followed, so the gap makes no false leak.
        let had_gap = !channel.set_sampling(true);
        self.dropped += channel.collect_abandoned();
        self.batches.progress.lost = self.dropped.saturating_add(channel.missed());
        let has_unanswered = had_gap || self.batches.progress.lost != lost_before;
        if has_unanswered {
            self.steps.end(&mut self.batches);
        }
        if has_unanswered || self.ticks.is_multiple_of(TICKS_PER_SWEEP) {
            self.renew_countdowns(has_unanswered);
        }
        self.batches.gap = had_gap.then_some((last_ms, self.batches.progress.elapsed_ms));
        self.batches.progress.waited_ns += waited.as_nanos() as u64;
        self.batches.progress.longest_wait_ns = channel.longest_wait().as_nanos() as u64;
        self.batches.progress.wait_histogram = channel.wait_histogram();
        ending
    }

    /// Narrows the intervals of streams that have gone quiet, and restarts countdowns that got no answer.
    fn renew_countdowns(&mut self, restart: bool) {
        let channel = &self.state.channel;
        let process = &self.state.target.process;
        // A queued sample that is still in its slot must be weighed by the old interval.
        self.catch_up();
        let stale = self.intervals.stale_streams();
        if stale.is_empty() && !restart && !self.ticks.is_multiple_of(5 * TICKS_PER_SWEEP) {
            return;
        }
        let countdowns = channel.countdowns(process);
        for (stream, countdown) in SampleStream::all().filter_map(|s| Some((s, *countdowns.get(usize::from(s.0))?))) {
            // A countdown that has run out may have a sample on its way, which is weighted by the old interval.
            match (self.burst_with(stream), countdown) {
                (Some(_), _) if !restart => {}
                (Some(burst), _) => {
                    burst.leave(stream);
                    channel.set_countdown(process, stream, self.intervals.redraw(stream));
                }
                (None, None) => channel.set_countdown(process, stream, self.intervals.redraw(stream)),
                (None, Some(_)) if stale.contains(&stream) => {
                    self.queueing.set_mean(stream, None);
                    channel.set_countdown(process, stream, self.intervals.next_countdown(stream));
                }
                (None, Some(_)) => {}
            }
        }
    }
}
