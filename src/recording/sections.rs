//! Named stretches of a process's life: the tests of pytest, and those that the program marks itself.

use super::consistency::{Inconsistent, MOST_MS, require};
use super::stacks::StackId;
use super::usage::{Estimate, Held, Usage};

/// Beyond either of these, the smaller half of a process's sections is left out, but for the newest.
const MOST_SECTIONS: usize = 20_000;
const MOST_STACKS: usize = 200_000;
const NEWEST_KEPT: usize = 256;

/// Its bytes are those that any thread allocated during it, less what is sure to have been freed of older ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Section {
    /// What the program knows it by.
    pub number: u32,
    pub name: String,
    /// How many other sections of its thread it lies in.
    pub depth: u32,
    pub start_us: u64,
    pub end_us: u64,
    /// False if samples were lost during it, or the recording ended first.
    pub is_whole: bool,
    pub peak: Estimate,
    /// What was allocated during it and is still held at its end, and what it has surely freed of older blocks.
    pub kept: Estimate,
    pub released: u64,
    /// The widest interval between samples that it asked for. So much may have been held without any sample.
    pub resolution: u64,
    pub rss_start: u64,
    pub rss_high: u64,
    pub rss_end: u64,
    /// How far the part of RSS that belongs to no file rose above its start: at most, and at the end.
    pub highest_rise: u64,
    pub last_rise: u64,
    pub stacks: Vec<SectionStack>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SectionStack {
    pub stack: StackId,
    pub at_peak: Held,
    pub usage: Usage,
}

/// In the order of their ends.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sections {
    pub list: Vec<Section>,
    /// How many were left out, because there were too many.
    pub omitted: u64,
}

impl Sections {
    pub(super) fn extend(&mut self, more: Self, stack_count: usize) -> Result<(), Inconsistent> {
        let is_sound = |section: &Section| {
            section.start_us <= section.end_us
                && section.end_us / 1000 < MOST_MS
                && section.stacks.iter().all(|it| (it.stack as usize) < stack_count)
        };
        require(more.list.iter().all(is_sound))?;
        self.list.extend(more.list);
        self.omitted = self.omitted.saturating_add(more.omitted);
        while self.is_too_large() {
            self.leave_out_smaller_half();
        }
        Ok(())
    }

    fn is_too_large(&self) -> bool {
        let stacks: usize = self.list.iter().map(|section| section.stacks.len()).sum();
        self.list.len() > 2 * NEWEST_KEPT && (self.list.len() > MOST_SECTIONS || stacks > MOST_STACKS)
    }

    fn leave_out_smaller_half(&mut self) {
        let older = self.list.len() - NEWEST_KEPT;
        let size = |section: &Section| section.peak.bytes.max(section.kept.bytes).max(section.highest_rise);
        let mut ranked: Vec<usize> = (0..older).collect();
        ranked.sort_by_key(|&index| size(&self.list[index]));
        let mut is_kept = vec![true; self.list.len()];
        for &index in &ranked[..older / 2] {
            is_kept[index] = false;
        }
        let mut is_kept = is_kept.into_iter();
        self.list.retain(|_| is_kept.next().unwrap_or(true));
        self.omitted = self.omitted.saturating_add(older as u64 / 2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_too_many_sections_the_largest_and_the_newest_stay() {
        let mut sections = Sections::default();
        for batch in 0..100 {
            let section = |number| {
                let peak = Estimate { bytes: if number == 7 { 1 << 30 } else { 1000 }, variance: 0.0 };
                Section { number, peak, ..Section::default() }
            };
            let list = (1000 * batch..1000 * (batch + 1)).map(section).collect();
            sections.extend(Sections { list, omitted: 0 }, 0).unwrap();
        }
        assert!(sections.list.len() <= MOST_SECTIONS);
        assert_eq!(sections.list.len() as u64 + sections.omitted, 100_000);
        assert_eq!([sections.list[0].number, sections.list.last().unwrap().number], [7, 99_999]);
    }
}
