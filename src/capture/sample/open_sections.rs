//! Begins and ends sections as the program marks them, and has their streams sampled more densely meanwhile.

use super::batch_builder::BatchBuilder;
use super::events::{BlockId, CopiedStack, Event, Level, Origin, Sample, SectionEvent};
use super::filling_blocks::{FillingBlocks, SMALLEST_LARGE};
use super::intervals::IntervalController;
use super::marks::Mark;
use crate::capture::state::SessionState;
use std::ops::Range;

/// Each sample is added to all of them.
const MOST_OPEN: usize = 256;
/// The package gets a section's number as a C `int`.
const HIGHEST_NUMBER: u32 = i32::MAX as u32;

struct OpenSection {
    number: u32,
    name: String,
    thread_pointer: u64,
    /// As of its start.
    last_id: BlockId,
    lost: u64,
}

/// What a mark works with.
pub struct Marking<'s, 'a> {
    pub batches: &'s mut BatchBuilder<'a>,
    pub intervals: &'s mut IntervalController,
    pub thread_pointer: u64,
    /// How many samples have been lost so far.
    pub lost: u64,
}

pub struct OpenSections<'a> {
    state: &'a SessionState,
    open: Vec<OpenSection>,
    last_number: u32,
    /// The one that pytest's variable has begun.
    test: Option<u32>,
    filling: FillingBlocks,
}

impl<'a> OpenSections<'a> {
    pub fn new(state: &'a SessionState) -> Self {
        // A section that an earlier recording has begun must not end one of ours.
        let last_number = fastrand::u32(..HIGHEST_NUMBER);
        Self { state, open: Vec::new(), last_number, test: None, filling: FillingBlocks::default() }
    }

    /// Returns the number of the section that has begun, if any.
    pub fn take(&mut self, mark: Mark, marking: &mut Marking) -> Option<u32> {
        match mark {
            Mark::Begin { name, limit } => {
                // The plug-in begins a test just before pytest ends its setup.
                if self.open.iter().any(|section| section.name.strip_suffix(" (setup)") == Some(&name)) {
                    self.end_test(marking);
                }
                return self.begin(name, limit, false, marking);
            }
            Mark::End(number) => self.end(number, marking),
            Mark::Question => {}
            Mark::Test(phase) => {
                self.end_test(marking);
                // The plug-in has begun the same test already.
                let phase = phase.filter(|phase| self.open.iter().all(|section| section.name != phase.name))?;
                self.test = self.begin(phase.name, None, !phase.is_call, marking);
                return self.test;
            }
        }
        None
    }

    fn end_test(&mut self, marking: &mut Marking) {
        if let Some(number) = self.test.take() {
            self.end(number, marking);
        }
    }

    fn level(&self) -> Level {
        let (rss, anonymous) = self.state.target.process.rss_and_anonymous();
        Level { time_us: self.state.began.elapsed().as_micros() as u64, rss, anonymous }
    }

    fn begin(&mut self, name: String, limit: Option<u64>, is_minor: bool, marking: &mut Marking) -> Option<u32> {
        let Marking { batches, intervals, thread_pointer, lost } = marking;
        if self.open.len() >= MOST_OPEN {
            batches.note(Event::Section(SectionEvent::Omitted));
            return None;
        }
        self.last_number = self.last_number % HIGHEST_NUMBER + 1;
        let (number, thread_pointer) = (self.last_number, *thread_pointer);
        let depth = self.open.iter().filter(|section| section.thread_pointer == thread_pointer).count() as u32;
        let began = SectionEvent::Began { number, name: name.clone(), depth, is_minor, at: self.level() };
        batches.note(Event::Section(began));
        intervals.sections.begin(number, limit);
        self.open.push(OpenSection { number, name, thread_pointer, last_id: batches.new_id(), lost: *lost });
        Some(number)
    }

    fn end(&mut self, number: u32, marking: &mut Marking) {
        let Some(index) = self.open.iter().position(|section| section.number == number) else { return };
        let section = self.open.remove(index);
        self.filling.weigh_newer_than(&self.state.target.process, marking.batches, section.last_id);
        let (is_whole, resolution) = (marking.lost == section.lost, marking.intervals.sections.end(number));
        marking.batches.note(Event::Section(SectionEvent::Ended { number, is_whole, resolution, at: self.level() }));
        if self.open.is_empty() {
            self.filling.clear();
            self.state.channel.weigh_unmaps(false);
        }
    }

    /// For a sample whose thread waits, right before it counts.
    pub fn note_sample(&mut self, batches: &mut BatchBuilder, sample: &Sample<CopiedStack>) {
        if let Origin::Call { kind, .. } = sample.origin
            && !self.open.is_empty()
            && sample.range.end - sample.range.start >= SMALLEST_LARGE
        {
            self.filling.add(&self.state.target.process, batches, sample.id, sample.range.clone(), kind.is_mapping());
            self.state.channel.weigh_unmaps(true);
        }
    }

    /// For a thread that waits before it unmaps this range.
    pub fn note_unmap(&mut self, batches: &mut BatchBuilder, range: Range<u64>) {
        self.filling.weigh_for_good(&self.state.target.process, batches, range);
        self.state.channel.weigh_unmaps(!self.filling.is_empty());
        batches.note(Event::Section(SectionEvent::Level(self.level())));
    }

    /// Blocks that were freed at about the same time must all come here before the first of them counts as freed.
    pub fn note_free(&mut self, batches: &mut BatchBuilder, id: BlockId) {
        self.filling.note_free(&self.state.target.process, batches, id);
    }

    pub fn end_tick(&mut self, batches: &mut BatchBuilder) {
        if !self.open.is_empty() {
            self.filling.end_tick(&self.state.target.process, batches);
            self.state.channel.weigh_unmaps(!self.filling.is_empty());
            batches.note(Event::Section(SectionEvent::Level(self.level())));
        }
    }
}
