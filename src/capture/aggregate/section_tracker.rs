//! Adds up the sampled blocks of each open section, by stack.

use super::sums::{Block, Holding, Sum};
use crate::capture::sample::events::{BlockId, Level, SectionEvent};
use crate::recording::{Estimate, Held, Section, SectionStack, Sections, StackId, Usage};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// A test's setup or teardown is kept from this size on.
const SMALLEST_MINOR: u64 = 1 << 20;

#[derive(Default)]
struct StackTotals {
    holding: Holding,
    at_peak: Held,
    allocated: Sum,
    allocated_blocks: f64,
}

#[derive(Default)]
struct OpenSection {
    section: Section,
    is_minor: bool,
    /// How many sections had begun with it.
    generation: u64,
    anonymous_start: u64,
    total: Holding,
    released: Sum,
    by_stack: FxHashMap<StackId, StackTotals>,
    changed_since_peak: FxHashSet<StackId>,
    peak_floor: f64,
}

impl OpenSection {
    fn add(&mut self, sign: i64, block: &Block) {
        self.total.add(sign, block);
        self.by_stack.entry(block.stack).or_default().holding.add(sign, block);
        self.changed_since_peak.insert(block.stack);
    }

    /// The highest of many estimates is mostly the one with the largest error, so peaks go by the low end of the range.
    fn observe(&mut self) {
        let released = self.released.at_least();
        let floor = self.total.resident.at_least() - released;
        let held = self.total.resident.estimate();
        let bytes = held.bytes.saturating_sub(released as u64);
        if floor > self.peak_floor || (self.peak_floor == 0.0 && bytes > self.section.peak.bytes) {
            self.peak_floor = floor.max(0.0);
            self.section.peak = Estimate { bytes, ..held };
            for stack in self.changed_since_peak.drain() {
                self.by_stack.entry(stack).and_modify(|totals| totals.at_peak = totals.holding.held());
            }
        }
    }

    fn note_level(&mut self, level: Level) {
        let section = &mut self.section;
        section.end_us = level.time_us.max(section.start_us);
        section.rss_end = level.rss;
        section.rss_high = section.rss_high.max(level.rss);
        section.last_rise = level.anonymous.saturating_sub(self.anonymous_start);
        section.highest_rise = section.highest_rise.max(section.last_rise);
    }

    fn close(self) -> Option<Section> {
        let describe = |(stack, totals): (StackId, StackTotals)| {
            let (allocated, allocated_blocks) = (totals.allocated.estimate(), totals.allocated_blocks.round() as u64);
            let usage = Usage { held: totals.holding.held(), allocated, allocated_blocks };
            SectionStack { stack, at_peak: totals.at_peak, usage }
        };
        let mut stacks: Vec<SectionStack> = self.by_stack.into_iter().map(describe).collect();
        stacks.sort_by_key(|it| it.stack);
        let (kept, released) = (self.total.resident.estimate(), self.released.at_least() as u64);
        let section = Section { kept, released, stacks, ..self.section };
        let is_large = (self.peak_floor as u64).max(section.highest_rise) >= SMALLEST_MINOR;
        (!self.is_minor || is_large).then_some(section)
    }
}

#[derive(Default)]
pub struct SectionTracker {
    open: Vec<OpenSection>,
    /// Those that were allocated while any section was open, each with the generation then.
    blocks: FxHashMap<BlockId, (u64, Block)>,
    generation: u64,
    /// The block that comes next, if it starts out empty.
    empty: Option<BlockId>,
    ended: Sections,
}

impl SectionTracker {
    pub fn replay(&mut self, event: SectionEvent) {
        match event {
            SectionEvent::Began { number, name, depth, is_minor, at } => {
                self.generation += 1;
                let section =
                    Section { number, name, depth, start_us: at.time_us, rss_start: at.rss, ..Section::default() };
                let (generation, anonymous_start) = (self.generation, at.anonymous);
                let mut open = OpenSection { section, is_minor, generation, anonymous_start, ..OpenSection::default() };
                open.note_level(at);
                self.open.push(open);
            }
            SectionEvent::Ended { number, is_whole, resolution, at } => {
                self.note_level(at);
                let Some(index) = self.open.iter().position(|open| open.section.number == number) else { return };
                let ended = self.open.remove(index).close();
                self.ended.list.extend(ended.map(|section| Section { is_whole, resolution, ..section }));
                if self.open.is_empty() {
                    self.blocks.clear();
                }
            }
            SectionEvent::Omitted => self.ended.omitted += 1,
            SectionEvent::Level(level) => self.note_level(level),
            SectionEvent::Weighed(id, share) => match self.remove(id) {
                Some((generation, block)) => self.insert(id, generation, Block { share, ..block }),
                None => self.empty = Some(id),
            },
        }
    }

    fn note_level(&mut self, level: Level) {
        for open in &mut self.open {
            open.note_level(level);
        }
    }

    pub fn allocate(&mut self, id: BlockId, block: &Block) {
        if self.open.is_empty() {
            return;
        }
        for open in &mut self.open {
            let totals = open.by_stack.entry(block.stack).or_default();
            totals.allocated.add(1.0, block.size() as f64, block.scale);
            totals.allocated_blocks += block.scale;
        }
        let share = if self.empty == Some(id) { 0.0 } else { 1.0 };
        self.insert(id, self.generation, Block { share, ..block.clone() });
    }

    /// `block` is as the whole recording knows it, and `remains` are the parts of a mapping that stay.
    pub fn free(&mut self, id: BlockId, block: &Block, remains: &[(BlockId, Range<u64>)]) {
        let own = self.remove(id);
        let (generation, block) = own.as_ref().map_or((0, block), |(generation, block)| (*generation, block));
        let staying: u64 = remains.iter().map(|(_, range)| range.end - range.start).sum();
        for open in self.open.iter_mut().filter(|open| open.generation > generation) {
            open.released.add(1.0, block.size().saturating_sub(staying) as f64 * block.share, block.scale);
        }
        for (id, range) in remains.iter().filter(|_| own.is_some()) {
            self.insert(*id, generation, Block { range: range.clone(), ..block.clone() });
        }
    }

    fn insert(&mut self, id: BlockId, generation: u64, block: Block) {
        for open in self.open.iter_mut().filter(|open| open.generation <= generation) {
            open.add(1, &block);
            open.observe();
        }
        self.blocks.insert(id, (generation, block));
    }

    fn remove(&mut self, id: BlockId) -> Option<(u64, Block)> {
        let (generation, block) = self.blocks.remove(&id)?;
        for open in self.open.iter_mut().filter(|open| open.generation <= generation) {
            open.add(-1, &block);
        }
        Some((generation, block))
    }

    /// Those that are still open end with the recording.
    pub fn finish(&mut self) {
        self.ended.list.extend(self.open.drain(..).rev().filter_map(OpenSection::close));
    }

    pub fn take_ended(&mut self) -> Option<Sections> {
        Some(std::mem::take(&mut self.ended)).filter(|ended| *ended != Sections::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn begin(tracker: &mut SectionTracker, number: u32) {
        tracker.replay(SectionEvent::Began {
            number,
            name: String::new(),
            depth: 0,
            is_minor: false,
            at: Level::default(),
        });
    }

    /// Its peak, what it has kept, and what it has released.
    fn end(tracker: &mut SectionTracker, number: u32) -> [u64; 3] {
        tracker.replay(SectionEvent::Ended { number, is_whole: true, resolution: 0, at: Level::default() });
        let section = tracker.take_ended().unwrap().list.remove(0);
        [section.peak.bytes, section.kept.bytes, section.released]
    }

    #[test]
    fn an_inner_section_counts_from_its_own_start() {
        let (mut tracker, block) = (SectionTracker::default(), |size| Block::whole(0, 0..size, 1.0));
        begin(&mut tracker, 1);
        tracker.allocate(1, &block(100));
        begin(&mut tracker, 2);
        tracker.allocate(2, &block(30));
        tracker.free(1, &block(100), &[]);
        tracker.allocate(3, &block(50));
        assert_eq!(end(&mut tracker, 2), [30, 80, 100]);
        assert_eq!(end(&mut tracker, 1), [130, 80, 0]);
    }

    #[test]
    fn one_coarse_sample_of_older_memory_does_not_hide_what_a_section_takes() {
        let mut tracker = SectionTracker::default();
        begin(&mut tracker, 1);
        tracker.free(1, &Block::whole(0, 0..64, 1e5), &[]);
        tracker.replay(SectionEvent::Weighed(2, 0.0));
        tracker.allocate(2, &Block::whole(0, 0..4000, 1.0));
        tracker.replay(SectionEvent::Weighed(2, 0.25));
        assert_eq!(end(&mut tracker, 1), [1000, 1000, 0]);
    }
}
