//! What a section took, which lines took it, and whether that is within a budget.

use super::{Amount, Analysis, Site};
use crate::recording::{Section, SectionStack, WarningKind};
use rustc_hash::{FxHashMap, FxHashSet};

/// Headers, rounding and fragments: RSS may rise so many times as far as the samples, and by this much more.
const EXPLAINED_FACTOR: f64 = 1.5;
const EXPLAINED_BYTES: f64 = 8.0 * 1024.0 * 1024.0;
/// An estimate whose range includes the limit decides only if that range is within this share of the limit.
const WIDEST_DECIDING_RANGE: f64 = 0.15;
/// An inner section stands for an outer one if it has this share of its bytes.
const INNER_SHARE: f64 = 0.9;
/// Sections are named for a line if they have this share of the line's bytes.
const LEAST_SHARE_OF_LINE: f64 = 0.8;
/// A section in which the process was at its peak is named if it has added this share of that peak.
const LEAST_SHARE_OF_PEAK: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    Peak,
    Growth,
}

/// Why a section cannot be held to a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    Incomplete,
    TooCoarse,
    /// RSS stayed higher, through memory whose frees are not seen.
    Unsampled,
}

impl Figure {
    fn of_stack(self, stack: &SectionStack) -> Amount {
        match self {
            Self::Peak => stack.at_peak.resident.into(),
            Self::Growth => stack.usage.held.resident.into(),
        }
    }
}

impl Section {
    /// Whether RSS rose far beyond the samples, as through an allocator that has no probes.
    pub fn is_unsampled(&self) -> bool {
        let sampled = Amount::from(self.peak);
        self.highest_rise as f64 > EXPLAINED_FACTOR * (sampled.bytes + sampled.error()) + EXPLAINED_BYTES
    }

    /// Growth is negative if more was freed than kept.
    pub fn amount(&self, figure: Figure) -> Amount {
        match figure {
            Figure::Peak if self.is_unsampled() => (self.highest_rise as f64).into(),
            Figure::Peak => self.peak.into(),
            Figure::Growth => Amount { bytes: self.kept.bytes as f64 - self.released as f64, ..self.kept.into() },
        }
    }

    pub fn is_within(&self, figure: Figure, limit: u64) -> Result<bool, Doubt> {
        let (amount, limit) = (self.amount(figure), limit as f64);
        let range = amount.error() + 2.0 * self.resolution as f64;
        // Samples that were lost could only have added to it.
        if amount.at_least() > limit {
            Ok(false)
        } else if !self.is_whole {
            Err(Doubt::Incomplete)
        } else if amount.bytes + range > limit && range > WIDEST_DECIDING_RANGE * limit {
            Err(Doubt::TooCoarse)
        } else if figure == Figure::Growth && self.is_unsampled() && self.last_rise as f64 > limit {
            Err(Doubt::Unsampled)
        } else {
            Ok(amount.bytes <= limit)
        }
    }

    /// Whether its peak is at most the share `allowed` above that of `baseline`.
    pub fn is_near(&self, baseline: &Self, allowed: f64) -> Result<bool, Doubt> {
        let [before, after] = [baseline, self].map(|section| section.amount(Figure::Peak));
        let excess = after.bytes - before.bytes * (1.0 + allowed);
        if baseline.is_whole && excess > [before, after].into_iter().sum::<Amount>().error() {
            Ok(false)
        } else if !self.is_whole || (!baseline.is_whole && excess > 0.0) {
            Err(Doubt::Incomplete)
        } else if excess > 0.0 {
            Err(Doubt::TooCoarse)
        } else {
            Ok(true)
        }
    }

    pub fn is_test(&self) -> bool {
        self.name.contains(".py::")
    }

    fn contains(&self, inner: &Self) -> bool {
        self.start_us <= inner.start_us && inner.end_us <= self.end_us
    }
}

/// The section with most, or the innermost one inside it that has nearly as much.
fn telling<'a>(sized: &[(&'a Section, f64)]) -> Option<(&'a Section, f64)> {
    let &(outer, most) = sized.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let alike = sized.iter().filter(|(section, size)| outer.contains(section) && *size >= INNER_SHARE * most);
    alike.max_by_key(|(section, _)| section.depth).copied()
}

/// Finds the lines of one process's sections.
pub struct SectionLines<'a> {
    analysis: &'a Analysis<'a>,
    /// By stack.
    sites: Vec<usize>,
}

impl<'a> SectionLines<'a> {
    pub fn new(analysis: &'a Analysis<'a>, process: usize) -> Self {
        let mut sites = vec![0; analysis.recording.processes[process].stacks.len()];
        for (index, site) in analysis.sites.iter().enumerate().filter(|(_, site)| site.process == process) {
            for &stack in &site.stacks {
                sites[stack as usize] = index;
            }
        }
        Self { analysis, sites }
    }

    /// `None` where the samples do not explain the figure.
    pub fn largest(&self, section: &Section, figure: Figure) -> Option<(&'a Site, Amount)> {
        let mut amounts = FxHashMap::<usize, Amount>::default();
        for stack in &section.stacks {
            *amounts.entry(self.sites[stack.stack as usize]).or_default() += figure.of_stack(stack);
        }
        let (site, amount) = amounts.into_iter().max_by_key(|&(site, amount)| (amount.bytes as u64, site))?;
        let is_telling = amount.bytes >= 1.0 && !(figure == Figure::Peak && section.is_unsampled());
        is_telling.then(|| (&self.analysis.sites[site], amount))
    }
}

impl Analysis<'_> {
    /// Each with the number of its process, largest first. The highest of thousands of estimates would mostly be those
    /// with the largest errors, so they go by the low end of their ranges.
    pub fn ranked_sections(&self, figure: Figure) -> Vec<(usize, &Section)> {
        let processes = self.recording.processes.iter().enumerate();
        let mut all: Vec<_> =
            processes.flat_map(|(number, process)| process.sections.list.iter().map(move |it| (number, it))).collect();
        all.sort_by(|a, b| b.1.amount(figure).at_least().total_cmp(&a.1.amount(figure).at_least()));
        all
    }

    /// In a report of one section, that section.
    pub fn only_section(&self) -> Option<&Section> {
        // It has ended after those inside it.
        let own = self.recording.processes.iter().filter_map(|process| process.sections.list.last());
        own.max_by_key(|section| section.peak.bytes)
            .filter(|_| self.recording.warnings.has(WarningKind::SectionExcerpt))
    }

    /// The section in which a line allocated most of these `bytes`, and how many others have a part too.
    pub fn section_of_line(&self, site: &Site, figure: Figure, bytes: f64) -> Option<(&Section, usize)> {
        let sections = &self.recording.processes[site.process].sections.list;
        let stacks: FxHashSet<_> = site.stacks.iter().collect();
        let own = |section: &Section| -> f64 {
            section.stacks.iter().filter(|it| stacks.contains(&it.stack)).map(|it| figure.of_stack(it).bytes).sum()
        };
        let sized: Vec<_> = sections.iter().map(|section| (section, own(section))).filter(|it| it.1 >= 1.0).collect();
        let (section, size) = telling(&sized)?;
        let is_apart = |other: &Section| !other.contains(section) && !section.contains(other);
        let others = sized
            .iter()
            .filter(|(other, _)| figure == Figure::Growth && other.depth == section.depth && is_apart(other));
        let (count, sum) = others.fold((0, size), |(count, sum), (_, size)| (count + 1, sum + size));
        (sum >= LEAST_SHARE_OF_LINE * bytes).then_some((section, count))
    }

    /// The section that has raised a process to its peak.
    pub fn section_at_peak(&self, process: usize) -> Option<&Section> {
        let process = &self.recording.processes[process];
        let rise = |section: &Section| section.amount(Figure::Peak).bytes;
        let height = |section: &Section| (section.rss_high as f64).max(section.rss_start as f64 + rise(section));
        let peak = process.peak() as f64;
        let high = process.sections.list.iter().filter(|section| height(section) >= INNER_SHARE * peak);
        let (section, size) = telling(&high.map(|section| (section, rise(section))).collect::<Vec<_>>())?;
        (size >= LEAST_SHARE_OF_PEAK * peak).then_some(section)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::Estimate;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_budget_that_the_samples_cannot_decide_is_never_kept() {
        let exact = Estimate { bytes: 10 * MIB, variance: 0.0 };
        let section = Section { is_whole: true, peak: exact, kept: exact, ..Section::default() };
        let judge = |section: &Section, limit| section.is_within(Figure::Growth, limit * MIB);
        assert_eq!([judge(&section, 9), judge(&section, 11)], [Ok(false), Ok(true)]);
        let cut = Section { is_whole: false, ..section.clone() };
        assert_eq!([judge(&cut, 9), judge(&cut, 11)], [Ok(false), Err(Doubt::Incomplete)]);
        let coarse = Section { resolution: 2 * MIB, ..section.clone() };
        assert_eq!([judge(&coarse, 11), judge(&coarse, 20)], [Err(Doubt::TooCoarse), Ok(true)]);
        let unseen = Section { highest_rise: 90 * MIB, last_rise: 90 * MIB, ..section };
        assert_eq!([judge(&unseen, 11), unseen.is_within(Figure::Peak, 80 * MIB)], [Err(Doubt::Unsampled), Ok(false)]);
    }

    #[test]
    fn a_comparison_that_the_samples_cannot_decide_is_never_kept() {
        let section = |size: u64, is_whole| {
            let peak = Estimate { bytes: size * MIB, variance: (5.0 * MIB as f32).powi(2) };
            Section { is_whole, peak, ..Section::default() }
        };
        let judge = |size, is_whole| section(size, is_whole).is_near(&section(100, true), 0.1);
        assert_eq!([105, 115, 140].map(|size| judge(size, true)), [Ok(true), Err(Doubt::TooCoarse), Ok(false)]);
        assert_eq!([105, 140].map(|size| judge(size, false)), [Err(Doubt::Incomplete), Ok(false)]);
        assert_eq!(section(140, true).is_near(&section(100, false), 0.1), Err(Doubt::Incomplete));
    }
}
