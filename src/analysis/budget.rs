//! Budgets for CI. One on something that was not captured is an error, never a pass.

use super::blind_spots::Limitation;
use super::diff::{Change, Comparison};
use super::{Amount, Analysis, Doubt, Figure, Finding, FindingKind, Selection, Site};
use crate::recording::{Process, Recording, Section, Unseen, WarningKind};

/// A holder is blamed for a peak in place of a line that has less than this share of its size.
const OLD_HOLDER_SHARE: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    Peak,
    Growth,
    CudaPeak,
    FailOn(FindingKind),
    Baseline,
    CudaBaseline,
}

#[derive(Default)]
pub struct Budgets<'a> {
    pub peak: Option<u64>,
    pub growth: Option<u64>,
    pub cuda_peak: Option<u64>,
    pub kinds: &'a [FindingKind],
    /// With the share by which a peak may be above its own.
    pub baseline: Option<(&'a Analyses<'a>, f64)>,
    /// The peak, the growth and the baseline are then those of the sections with this name.
    pub section: Option<&'a str>,
}

/// A capture's host memory, and its GPUs if it has any.
pub struct Analyses<'a> {
    host: Analysis<'a>,
    devices: Option<Analysis<'a>>,
}

impl<'a> Analyses<'a> {
    pub fn new(host: &'a Recording, devices: Option<&'a Recording>) -> Self {
        Self { host: Analysis::new(host), devices: devices.map(Analysis::new) }
    }
}

pub struct Outcome<'a> {
    pub budget: Budget,
    /// The one that its processes, sites and findings belong to.
    pub analysis: &'a Analysis<'a>,
    pub result: BudgetResult<'a>,
}

pub enum BudgetResult<'a> {
    /// The highest figure of any process, against the most that is allowed.
    Size {
        process: usize,
        size: u64,
        most: u64,
        culprit: Option<Culprit<'a>>,
    },
    /// The peak against the baseline's, with the share by which it may be higher.
    Compared {
        before: f64,
        after: f64,
        allowed: f64,
        culprit: Option<Change>,
    },
    /// The one that fares worst of the sections with the name.
    OfSection {
        process: usize,
        section: &'a Section,
        figure: Figure,
        most: u64,
    },
    Found(&'a Finding),
    NotFound(Vec<Limitation>),
    Unknown(Missing),
}

pub enum Culprit<'a> {
    Line(&'a Site, Amount),
    Holder { path: String, bytes: u64 },
}

/// What a capture lacks for a budget to be checked.
pub enum Missing {
    /// It is an inspection or a core.
    Recording,
    /// One of the capture and its baseline is a recording, and the other is not.
    RecordingOnOneSide,
    Ending,
    Account,
    PythonObjects,
    Gpu,
    CudaAllocator,
    Allocations(Limitation),
    Section(String),
    WholeSection,
    /// A rise is above what is allowed, but by less than the samples can tell.
    Precision,
    /// PyTorch's snapshot knows nothing of the host, and of the peak only what its trace shows.
    Host,
    WholeTrace,
    Times,
}

impl Outcome<'_> {
    /// `None` if it cannot be told.
    pub fn is_kept(&self) -> Option<bool> {
        match self.result {
            BudgetResult::Size { size, most, .. } => Some(size <= most),
            BudgetResult::Compared { before, after, allowed, .. } => Some(after <= before * (1.0 + allowed)),
            BudgetResult::OfSection { section, figure, most, .. } => section.is_within(figure, most).ok(),
            BudgetResult::Found(_) => Some(false),
            BudgetResult::NotFound(_) => Some(true),
            BudgetResult::Unknown(_) => None,
        }
    }
}

impl<'a> Budgets<'a> {
    pub fn check(&self, capture: &'a Analyses) -> Vec<Outcome<'a>> {
        let host = &capture.host;
        let on_host = |budget, result| Outcome { budget, analysis: host, result };
        let on_devices = |budget, check: &dyn Fn(&'a Analysis) -> BudgetResult<'a>| match &capture.devices {
            Some(analysis) => Outcome { budget, analysis, result: check(analysis) },
            None => on_host(budget, BudgetResult::Unknown(Missing::Gpu)),
        };
        let mut outcomes = Vec::new();
        if let Some(most) = self.peak {
            let result = match self.section {
                Some(name) => check_section(host, name, Figure::Peak, most),
                None if host.is_imported() => BudgetResult::Unknown(Missing::Host),
                None => check_size(host, most, Process::peak, Selection::PEAK),
            };
            outcomes.push(on_host(Budget::Peak, result));
        }
        if let Some(most) = self.growth {
            let result = match self.section {
                Some(name) => check_section(host, name, Figure::Growth, most),
                None if host.is_imported() => BudgetResult::Unknown(Missing::Host),
                None if host.recording.was_recorded() => check_size(host, most, growth, Selection::LIVE),
                None => BudgetResult::Unknown(Missing::Recording),
            };
            outcomes.push(on_host(Budget::Growth, result));
        }
        if let Some(most) = self.cuda_peak {
            outcomes.push(on_devices(Budget::CudaPeak, &|gpu| check_size(gpu, most, Process::peak, Selection::PEAK)));
        }
        for &kind in self.kinds {
            outcomes.push(on_host(Budget::FailOn(kind), look_for(host, kind)));
        }
        if let Some((baseline, allowed)) = self.baseline {
            let lacks_host = host.is_imported() || baseline.host.is_imported();
            match self.section {
                Some(name) => {
                    outcomes.push(on_host(Budget::Baseline, compare_sections(&baseline.host, host, name, allowed)))
                }
                None if !lacks_host => outcomes.push(on_host(Budget::Baseline, compare(&baseline.host, host, allowed))),
                None if baseline.devices.is_none() => {
                    outcomes.push(on_host(Budget::Baseline, BudgetResult::Unknown(Missing::Host)))
                }
                None => {}
            }
            if let Some(before) = baseline.devices.as_ref().filter(|_| self.section.is_none()) {
                let mut outcome = on_devices(Budget::CudaBaseline, &|after| compare(before, after, allowed));
                if outcome.is_kept() == Some(false) && lacks_whole_trace(baseline.host.recording) {
                    outcome.result = BudgetResult::Unknown(Missing::WholeTrace);
                }
                outcomes.push(outcome);
            }
        }
        if host.recording.processes.iter().any(|process| process.ending.is_none()) {
            for outcome in outcomes.iter_mut().filter(|outcome| outcome.is_kept() == Some(true)) {
                outcome.result = BudgetResult::Unknown(Missing::Ending);
            }
        }
        if lacks_whole_trace(host.recording) {
            let is_of_peak = |outcome: &Outcome| matches!(outcome.budget, Budget::CudaPeak | Budget::CudaBaseline);
            for outcome in outcomes.iter_mut().filter(|outcome| is_of_peak(outcome) && outcome.is_kept() == Some(true))
            {
                outcome.result = BudgetResult::Unknown(Missing::WholeTrace);
            }
        }
        outcomes
    }
}

fn sections_named<'a>(analysis: &'a Analysis, name: &str, figure: Figure) -> Vec<(usize, &'a Section)> {
    analysis.ranked_sections(figure).into_iter().filter(|(_, section)| section.name == name).collect()
}

fn check_section<'a>(analysis: &'a Analysis, name: &str, figure: Figure, most: u64) -> BudgetResult<'a> {
    let severity = |(_, section): &(usize, &Section)| match section.is_within(figure, most) {
        Ok(false) => 0,
        Err(_) => 1,
        Ok(true) => 2,
    };
    match sections_named(analysis, name, figure).into_iter().min_by_key(severity) {
        Some((process, section)) => BudgetResult::OfSection { process, section, figure, most },
        None => BudgetResult::Unknown(Missing::Section(name.into())),
    }
}

fn compare_sections<'a>(before: &Analysis, after: &Analysis, name: &str, allowed: f64) -> BudgetResult<'a> {
    let highest = |side| Some(sections_named(side, name, Figure::Peak).first()?.1);
    let Some((before, after)) = highest(before).zip(highest(after)) else {
        return BudgetResult::Unknown(Missing::Section(name.into()));
    };
    match after.is_near(before, allowed) {
        Ok(_) => {
            let [before, after] = [before, after].map(|section| section.amount(Figure::Peak).bytes);
            BudgetResult::Compared { before, after, allowed, culprit: None }
        }
        Err(Doubt::Incomplete) => BudgetResult::Unknown(Missing::WholeSection),
        Err(_) => BudgetResult::Unknown(Missing::Precision),
    }
}

/// Whether it is PyTorch's snapshot, and its peak may have been higher than its trace shows.
fn lacks_whole_trace(recording: &Recording) -> bool {
    [WarningKind::NoTrace, WarningKind::WrappedTrace].iter().any(|&kind| recording.warnings.has(kind))
}

/// In a process that was recorded from its first instruction, start-up is no growth, so only the second half counts.
fn growth(process: &Process) -> u64 {
    let halfway = process.history.timeline.spans().find(|(span, _)| 2 * span.start >= process.progress.elapsed_ms);
    let start = match halfway {
        Some((_, interval)) if process.identity.missed_ms == 0 => interval.rss.high,
        _ => process.progress.rss_start,
    };
    process.progress.rss_end.saturating_sub(start)
}

fn check_size<'a>(analysis: &'a Analysis, most: u64, figure: fn(&Process) -> u64, view: Selection) -> BudgetResult<'a> {
    let sizes = analysis.recording.processes.iter().map(figure).enumerate();
    let (process, size) = sizes.max_by_key(|&(_, size)| size).unwrap_or_default();
    let culprit = if size > most { culprit(analysis, process, view) } else { None };
    BudgetResult::Size { process, size, most, culprit }
}

/// The process's largest line, or else its largest holder.
fn culprit<'a>(analysis: &'a Analysis, process: usize, view: Selection) -> Option<Culprit<'a>> {
    let line = analysis.ranked_among(&view, |site| site.process == process).into_iter().next();
    if let Some(account) = &analysis.recording.processes[process].account {
        let variables = (0..).zip(&account.holders).filter(|(_, holder)| holder.parent.is_some());
        if let Some((id, holder)) = variables.min_by_key(|(_, holder)| std::cmp::Reverse(holder.bytes)) {
            // What was there before the recording may dwarf what it has seen, but has not grown.
            let dwarfs = |seen: Amount| view == Selection::PEAK && seen.bytes < OLD_HOLDER_SHARE * holder.bytes as f64;
            if line.is_none_or(|(_, seen)| dwarfs(seen)) {
                return Some(Culprit::Holder { path: account.path(id), bytes: holder.bytes });
            }
        }
    }
    line.map(|(site, amount)| Culprit::Line(site, amount))
}

fn compare<'a>(before: &Analysis, after: &Analysis, allowed: f64) -> BudgetResult<'a> {
    if before.recording.was_recorded() != after.recording.was_recorded() {
        return BudgetResult::Unknown(Missing::RecordingOnOneSide);
    }
    let comparison = Comparison::new([before, after], &Selection::PEAK);
    let [before, after] = comparison.peak.sides.map(|side| side.bytes);
    BudgetResult::Compared { before, after, allowed, culprit: comparison.culprit().cloned() }
}

fn look_for<'a>(analysis: &'a Analysis, kind: FindingKind) -> BudgetResult<'a> {
    use FindingKind::*;
    let notes_count = matches!(kind, Retained | Held | Spike | Reserved | Churn | CudaFragmentation);
    let counts = |finding: &&Finding| {
        let is_of_kind = finding.kind == kind && (finding.is_problem() || notes_count);
        is_of_kind || (kind == Growth && finding.is_getting_worse())
    };
    if let Some(finding) = analysis.findings.iter().find(counts) {
        return BudgetResult::Found(finding);
    }
    if analysis.is_imported() && !matches!(kind, Oom | Growth | Spike | CudaFragmentation) {
        return BudgetResult::Unknown(Missing::Host);
    }
    if analysis.recording.warnings.has(WarningKind::NoTrace) && kind != CudaFragmentation {
        return BudgetResult::Unknown(Missing::WholeTrace);
    }
    if matches!(kind, Growth | Spike) && analysis.recording.processes.iter().any(Process::lacks_times) {
        return BudgetResult::Unknown(Missing::Times);
    }
    let mut accounts = analysis.recording.processes.iter().flat_map(|process| &process.account);
    let (is_captured, needed) = match kind {
        Garbage | AutogradGraph | Held => (accounts.any(|account| account.objects.is_some()), Missing::PythonObjects),
        Retained | Reserved => (accounts.next().is_some(), Missing::Account),
        CudaFragmentation => {
            let mut devices = accounts.flat_map(|account| &account.devices);
            (devices.any(|device| device.segments.is_some()), Missing::CudaAllocator)
        }
        _ => (analysis.recording.was_recorded(), Missing::Recording),
    };
    if !is_captured {
        return BudgetResult::Unknown(needed);
    }
    let limitations = analysis.limitations();
    match limitations.iter().find(|limitation| limitation.unseen() == Unseen::Allocations) {
        Some(limitation) if kind == Growth => BudgetResult::Unknown(Missing::Allocations(limitation.clone())),
        _ => BudgetResult::NotFound(limitations),
    }
}
