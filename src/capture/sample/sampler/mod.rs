//! Answers the probes, and takes in page faults. Target threads wait for this, so it only copies, and opens no file of theirs.

mod blocks;
mod faults;
mod ticks;

use super::address_classifier::AddressClassifier;
use super::batch_builder::{BatchBuilder, ThreadContext};
use super::burst::Burst;
use super::device_sampler::DeviceSampler;
use super::events::{CopiedStack, Origin, TensorSource};
use super::intervals::IntervalController;
use super::loss_search::LossSearch;
use super::mappings::{Mappings, SampledBlock};
use super::marks::Mark;
use super::open_sections::{Marking, OpenSections};
use super::queueing::Queueing;
use super::step_sampler::StepSampler;
use super::training_calls::TrainingCalls;
use super::watchpoints::Watchpoints;
use crate::capture::state::SessionState;
use crate::probe::ProbeKind;
use crate::probe::channel::{Mailbox, MappingChanges, Purpose, SampleStream, SampledCall, Watched};
use crate::recording::RootLayout;
use crate::remote::memory::ranges::Ranges;
use rustc_hash::FxHashSet;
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
        self.losses.begin(&mut self.batches, suspects, &mut self.watchpoints);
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
}
