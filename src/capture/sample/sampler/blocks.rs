//! Follows sampled blocks and mappings until they are freed.

use super::Sampler;
use crate::capture::sample::events::{BlockId, Event, Origin, Sample};
use crate::capture::sample::mappings::SampledBlock;
use crate::probe::channel::{FreedList, MappingChange, QueuedSample, SampledCall};
use crate::remote::procfs::maps;
use std::ops::Range;

impl Sampler<'_> {
    pub(super) fn watch_block(&mut self, address: u64, note: SampledBlock) -> bool {
        // An allocator inside this one has reported the same block.
        if let Some(inner) = self.watched.remove(address) {
            self.note_free(inner, Vec::new());
        }
        self.watched.insert(address, note)
    }

    pub(super) fn watch_mapping(&mut self, address: u64, note: SampledBlock) -> bool {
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

    pub(super) fn note_free(&mut self, note: SampledBlock, remains: Vec<(BlockId, Range<u64>)>) {
        let kept: u64 = remains.iter().map(|(_, range)| range.end - range.start).sum();
        self.intervals.freed(note.stream, note.scale * (note.size - kept) as f64);
        self.watchpoints.note_free(&mut self.batches, note.id);
        self.batches.note(Event::Freed { id: note.id, remains });
    }
}
