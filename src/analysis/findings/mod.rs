//! What a recording says, in sentences.

mod deaths;
mod gain;
mod gpu;
mod holdings;
mod lines;
mod verdict;
mod whole;

pub use verdict::verdict;

use super::trend::Trend;
use super::{Amount, Analysis, Selection, Site};
use crate::recording::{DeviceIndex, Ending, FrameId, HolderId, Process, StackId};
use std::collections::{BTreeMap, BTreeSet};

const MIB: f64 = 1048576.0;
const SMALLEST_HOLDING: f64 = 16.0 * MIB;
const SMALLEST_RESERVATION: f64 = 64.0 * MIB;
/// For each rank. The rest is still in the tables.
const MOST_PROBLEMS: usize = 10;
const MOST_NOTES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Kind {
    Oom,
    Growth,
    FirstTouch,
    CopyOnWrite,
    Mapped,
    Garbage,
    AutogradGraph,
    CudaFragmentation,
    Retained,
    Held,
    Spike,
    Reserved,
    Churn,
}

impl Kind {
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).map_or(String::new(), |value| value.get_name().into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Problem,
    Note,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Problem => "problem",
            Self::Note => "note",
        }
    }
}

pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    pub process: usize,
    /// An index into the analysis's sites.
    pub site: Option<usize>,
    /// In the process's account.
    pub holder: Option<HolderId>,
    /// Where it is not about the host's memory.
    pub device: Option<DeviceIndex>,
    /// The stack that it is about, where that is not its site's largest.
    frames: Option<Vec<FrameId>>,
    pub amount: Amount,
    /// The view in which its site's bytes can be seen.
    pub selection: Selection,
    pub is_rising: bool,
    pub is_from_faults: bool,
    /// The verdict, should it come first.
    pub headline: Option<String>,
    /// It may be a leak and may not, so the verdict must not rule one out.
    is_in_doubt: bool,
    pub message: String,
    pub advice: String,
    pub facts: Vec<String>,
}

impl Finding {
    fn note(kind: Kind, process: usize, amount: impl Into<Amount>, message: String, advice: &str) -> Self {
        let (site, holder, selection, is_rising, is_from_faults, headline, facts) = Default::default();
        let (severity, amount, advice) = (Severity::Note, amount.into(), advice.into());
        Self {
            kind,
            severity,
            process,
            site,
            holder,
            device: None,
            frames: None,
            amount,
            selection,
            is_rising,
            is_from_faults,
            headline,
            is_in_doubt: false,
            message,
            advice,
            facts,
        }
    }

    fn problem_if(self, is_problem: bool) -> Self {
        Self { severity: if is_problem { Severity::Problem } else { Severity::Note }, ..self }
    }

    /// A death comes first, then what is getting worse, then what is large, then the rest by kind.
    fn rank(&self) -> (Severity, u8, Option<Kind>) {
        match (self.severity, self.kind) {
            (Severity::Problem, Kind::Oom) => (self.severity, 0, None),
            (Severity::Problem, _) => (self.severity, if self.is_rising { 1 } else { 2 }, None),
            (_, Kind::Reserved | Kind::Churn | Kind::Growth | Kind::Oom) => (self.severity, 4, Some(self.kind)),
            _ => (self.severity, 3, None),
        }
    }

    /// Outermost first.
    pub fn frames(&self, analysis: &Analysis) -> Vec<FrameId> {
        let largest = || Some(analysis.sites[self.site?].main_stack(analysis.recording, &self.selection));
        self.frames.clone().or_else(largest).unwrap_or_default()
    }

    pub fn calls(&self, analysis: &Analysis) -> Option<Vec<String>> {
        Some(analysis.sites[self.site?].calls(analysis, &self.frames(analysis)))
    }

    /// Such as `growth` or `growth on cuda:0`.
    pub fn subject(&self) -> String {
        self.kind.name() + &self.device.map_or(String::new(), |index| format!(" on cuda:{index}"))
    }

    pub fn holder_path(&self, analysis: &Analysis) -> Option<String> {
        Some(analysis.recording.processes[self.process].account.as_ref()?.path(self.holder?))
    }

    /// Its line, or else its holder, or else its process.
    pub fn title(&self, analysis: &Analysis) -> (String, String) {
        let label = self.site.map(|site| &analysis.labels[analysis.sites[site].frame as usize]);
        let otherwise =
            || (self.holder_path(analysis).unwrap_or_else(|| analysis.process_name(self.process)), String::new());
        label.map_or_else(otherwise, |label| (label.name.clone(), label.place.clone()))
    }
}

impl Analysis<'_> {
    /// What kind of bytes a finding's amount is.
    pub fn measure_of(&self, finding: &Finding) -> &'static str {
        match finding.kind {
            Kind::Reserved | Kind::Churn => "requested",
            Kind::Oom if finding.frames.is_some() => "requested",
            _ if finding.device.is_some() => "on the GPU",

            _ if self.recording.processes[finding.process].ending == Some(Ending::Dumped) => "in the core",
            _ => "resident",
        }
    }
}

/// One process, with what is needed to judge it.
struct Patient<'a> {
    analysis: &'a Analysis<'a>,
    number: usize,
    process: &'a Process,
    sites: Vec<(usize, &'a Site)>,
    rss: Trend,
}

impl Patient<'_> {
    fn seconds(&self) -> f64 {
        self.process.progress.elapsed_ms.max(1) as f64 / 1000.0
    }

    fn size(&self) -> f64 {
        self.process.rss_end() as f64
    }

    fn place(&self, site: usize) -> &str {
        let label = &self.analysis.labels[self.analysis.sites[site].frame as usize];
        if label.place.is_empty() { &label.name } else { &label.place }
    }

    fn site_with(&self, stack: StackId) -> Option<usize> {
        self.sites.iter().find(|(_, site)| site.stacks.contains(&stack)).map(|(index, _)| *index)
    }

    /// The site with the most, if it has any.
    fn largest_site(&self, bytes: impl Fn(&Site) -> f64) -> Option<(usize, f64)> {
        let sizes = self.sites.iter().map(|(index, site)| (*index, bytes(site)));
        sizes.filter(|(_, bytes)| *bytes > 0.0).max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

pub fn of(analysis: &Analysis) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (number, process) in analysis.recording.processes.iter().enumerate() {
        let first = analysis.sites.partition_point(|site| site.process < number);
        let sites = (first..).zip(&analysis.sites[first..]).take_while(|(_, site)| site.process == number).collect();
        let patient = Patient { analysis, number, process, sites, rss: Trend::of_rss(process) };
        let mut own = lines::of(&patient);
        whole::add(&patient, &mut own);
        holdings::add(&patient, &mut own);
        deaths::add(&patient, &mut own);
        process.viewed_device.into_iter().for_each(|index| gpu::add(&patient, index, &mut own));
        findings.extend(own);
    }
    let order = |a: &Finding, b: &Finding| a.rank().cmp(&b.rank()).then(b.amount.bytes.total_cmp(&a.amount.bytes));
    findings.sort_by(order);
    let mut findings = merge_alike(analysis, findings);
    findings.extend(gpu::borrowed(analysis));
    findings.sort_by(order);
    thin_out(findings)
}

/// Keeps the first few of each rank, and the first of every kind, which a budget may ask for.
fn thin_out(mut findings: Vec<Finding>) -> Vec<Finding> {
    let (mut counts, mut kinds) = (BTreeMap::new(), BTreeSet::new());
    findings.retain(|finding| {
        let count = counts.entry(finding.rank()).and_modify(|count| *count += 1).or_insert(1);
        let is_first_of_its_kind = kinds.insert((finding.kind, finding.severity));
        is_first_of_its_kind || *count <= if finding.severity == Severity::Problem { MOST_PROBLEMS } else { MOST_NOTES }
    });
    findings
}

/// Workers and ranks run the same code, so the largest one's finding speaks for the others.
fn merge_alike(analysis: &Analysis, findings: Vec<Finding>) -> Vec<Finding> {
    let mut groups = Vec::<(_, Finding, Vec<Amount>)>::new();
    for finding in findings {
        let (name, place) = finding.title(analysis);
        let subject =
            (finding.site.is_some() || finding.holder.is_some()).then_some(if place.is_empty() { name } else { place });
        let key = (finding.kind, finding.severity, subject);
        match groups.iter_mut().find(|(other, first, _)| *other == key && first.process != finding.process) {
            Some((_, _, others)) => others.push(finding.amount),
            None => groups.push((key, finding, Vec::new())),
        }
    }
    let merge = |(_, mut first, others): (_, Finding, Vec<Amount>)| {
        if !others.is_empty() {
            let sum: Amount = others.iter().copied().sum();
            // What a worker has inherited is the same memory as its parent's.
            let adds_up = first.is_rising && first.kind != Kind::Mapped;
            let together = if adds_up { format!(", with {sum} more") } else { String::new() };
            let more =
                if others.len() == 1 { "1 other process".into() } else { format!("{} other processes", others.len()) };
            first.message +=
                &format!(" That is in {}; the same goes for {more}{together}.", analysis.process_name(first.process));
            first.amount += if adds_up { sum } else { Amount::default() };
        }
        first
    };
    groups.into_iter().map(merge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn larger_notes_do_not_crowd_out_another_kind() {
        let kinds = [[Kind::Held; 5], [Kind::Spike; 5]].concat();
        let findings = kinds.into_iter().map(|kind| Finding::note(kind, 0, MIB, String::new(), "")).collect();
        let kept: Vec<Kind> = thin_out(findings).iter().map(|finding| finding.kind).collect();
        assert_eq!(kept, [Kind::Held, Kind::Held, Kind::Held, Kind::Spike]);
    }
}
