//! What a recording says, in sentences.

use super::trend::Trend;
use super::units::{bytes, count, time};
use super::{Amount, Analysis, Selection, Site};
use crate::recording::{FrameKind, Process, Recording, StackId};

const MIB: f64 = 1048576.0;
const SMALLEST_GROWTH: f64 = MIB;
/// RSS wanders by about this much anyway, and the probes' own tables count towards it.
const SMALLEST_PROBLEM: f64 = 2.0 * MIB;
const SMALLEST_HOLDING: f64 = 16.0 * MIB;
const SMALLEST_RESERVATION: f64 = 64.0 * MIB;
const SLOWEST_CHURN_PER_SECOND: f64 = 50.0 * MIB;
/// For each kind. The sites beyond are still in the tables.
const MOST_PROBLEMS: usize = 10;
const MOST_NOTES: usize = 3;

/// In the order in which notes are listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Growth,
    FirstTouch,
    Held,
    Reserved,
    Churn,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Growth => "growth",
            Self::FirstTouch => "first-touch",
            Self::Held => "held",
            Self::Reserved => "reserved",
            Self::Churn => "churn",
        }
    }

    /// The view in which the finding's bytes can be seen.
    pub fn evidence(self) -> Selection {
        match self {
            Self::Growth | Self::FirstTouch | Self::Held => Selection::LIVE,
            Self::Reserved => Selection::LIVE_REQUESTED,
            Self::Churn => Selection::ALLOCATED,
        }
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
    /// An index into the analysis's sites.
    pub site: usize,
    pub amount: Amount,
    pub is_from_faults: bool,
    pub message: String,
    pub advice: &'static str,
}

/// One site, with what is needed to judge it.
struct Case<'a> {
    recording: &'a Recording,
    process: &'a Process,
    index: usize,
    site: &'a Site,
    trend: Trend,
    rss: &'a Trend,
}

pub fn of(recording: &Recording, sites: &[Site]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (number, process) in recording.processes.iter().enumerate() {
        let own: Vec<_> = sites.iter().enumerate().filter(|(_, site)| site.process == number).collect();
        let groups: Vec<&[StackId]> = own.iter().map(|(_, site)| site.stacks.as_slice()).collect();
        let rss = &Trend::of_rss(process);
        for ((index, site), trend) in own.into_iter().zip(Trend::of_groups(process, &groups)) {
            let case = Case { recording, process, index, site, trend, rss };
            // Reserving and releasing address space moves no memory, so it is no churn.
            findings.extend(
                [case.growth().or_else(|| case.holding()), case.reservation().or_else(|| case.churn())]
                    .into_iter()
                    .flatten(),
            );
        }
    }
    // Problems go by size alone.
    let rank = |finding: &Finding| (finding.severity, (finding.severity == Severity::Note).then_some(finding.kind));
    findings.sort_by(|a, b| rank(a).cmp(&rank(b)).then(b.amount.bytes.total_cmp(&a.amount.bytes)));
    let mut previous = (None, 0);
    findings.retain(|finding| {
        let group = Some(rank(finding));
        previous = (group, if previous.0 == group { previous.1 + 1 } else { 1 });
        previous.1 <= if finding.severity == Severity::Problem { MOST_PROBLEMS } else { MOST_NOTES }
    });
    findings
}

impl Case<'_> {
    fn amount(&self, selection: Selection) -> Amount {
        self.site.amount(self.recording, &selection)
    }

    fn blocks(&self, selection: Selection) -> String {
        match self.site.blocks(self.recording, &selection) {
            ..=1 => "one block".into(),
            blocks => format!("about {} blocks", count(blocks)),
        }
    }

    fn is_from_faults(&self) -> bool {
        self.site.held_through(self.recording, FrameKind::Allocator) < 0.5 * self.amount(Selection::LIVE).bytes
    }

    /// Such as `12 MiB in about 300 blocks`.
    fn holding_in_words(&self) -> String {
        let held = self.amount(Selection::LIVE);
        if self.is_from_faults() {
            format!("{held} (estimated from page faults)")
        } else {
            format!("{held} in {}", self.blocks(Selection::LIVE))
        }
    }

    fn seconds(&self) -> f64 {
        self.process.progress.elapsed_ms.max(1) as f64 / 1000.0
    }

    fn note(&self, kind: Kind, amount: Amount, message: String, advice: &'static str) -> Finding {
        Finding {
            kind,
            severity: Severity::Note,
            site: self.index,
            amount,
            is_from_faults: self.is_from_faults(),
            message,
            advice,
        }
    }

    fn growth(&self) -> Option<Finding> {
        let held = self.amount(Selection::LIVE);
        if held.bytes < SMALLEST_GROWTH || held.at_least() < 0.25 * held.bytes || !self.trend.is_growing() {
            return None;
        }
        let per_second =
            (held.bytes - self.trend.high(0.0, 0.5)).max(0.5 * self.trend.lasting_rise()) / (0.5 * self.seconds());
        let facts = format!("holds {} and keeps adding {} a second", self.holding_in_words(), bytes(per_second));
        // We never see blocks from before the recording being freed, so a full cache that turns over looks like a
        // leak. Only RSS tells them apart.
        if self.rss.lasting_rise() < (0.3 * self.trend.lasting_rise()).max(SMALLEST_PROBLEM) {
            let message = format!(
                "This line {facts}, but the process has not grown to match: its blocks take the place of older ones."
            );
            let advice = "That is how a full cache looks. If it is no cache, record for longer and see whether RSS starts to rise.";
            return Some(self.note(Kind::Growth, held, message, advice));
        }
        if self.site.held_through(self.recording, FrameKind::FirstTouch) > 0.5 * held.bytes {
            let message =
                format!("This line {facts}, by writing to address space that was reserved earlier and never used.");
            let advice = "If it fills a buffer of fixed size, growth ends when that is full: check that the whole buffer fits in memory. \
                          If a library manages this memory itself, look for what keeps the line's results.";
            return Some(Finding { severity: Severity::Problem, ..self.note(Kind::FirstTouch, held, message, advice) });
        }
        let advice = "Find what keeps these blocks: a list, dictionary or cache that only grows, a stored tensor that needs \
                      .detach() or .item(), or a missing free(). Release them, or give the container a limit.";
        Some(Finding {
            severity: Severity::Problem,
            ..self.note(Kind::Growth, held, format!("This line {facts}."), advice)
        })
    }

    fn holding(&self) -> Option<Finding> {
        let held = self.amount(Selection::LIVE);
        let is_large = held.at_least() >= SMALLEST_HOLDING.max(0.05 * self.process.progress.rss_end as f64);
        let message = || format!("This line held {} at the end, but is not growing steadily.", self.holding_in_words());
        let advice = "No leak shows here. To use less memory, make this data smaller or release it sooner.";
        is_large.then(|| self.note(Kind::Held, held, message(), advice))
    }

    fn reservation(&self) -> Option<Finding> {
        let (requested, resident) = (self.amount(Selection::LIVE_REQUESTED), self.amount(Selection::LIVE));
        let untouched = Amount { bytes: requested.bytes - resident.bytes, ..requested };
        let message = || {
            format!(
                "This line reserved {requested} of address space, of which only {} takes memory.",
                bytes(resident.bytes)
            )
        };
        let advice =
            "Nothing to do: untouched pages are free. They become real memory only when the program writes to them.";
        let is_large = untouched.at_least() >= SMALLEST_RESERVATION && untouched.bytes >= 0.25 * requested.bytes;
        // If the line has filled that much before, this is a temporary that was caught half-way.
        let gets_filled = self.trend.high(0.0, 1.0) >= 0.75 * requested.bytes;
        (is_large && !gets_filled).then(|| self.note(Kind::Reserved, untouched, message(), advice))
    }

    fn churn(&self) -> Option<Finding> {
        let (allocated, held) = (self.amount(Selection::ALLOCATED), self.amount(Selection::LIVE_REQUESTED));
        let freed = Amount { bytes: allocated.bytes - held.bytes, ..allocated };
        let message = || {
            let rate = bytes(freed.bytes / self.seconds());
            format!(
                "This line requested and freed again {freed} in {}, which is {rate} a second.",
                self.blocks(Selection::ALLOCATED)
            )
        };
        let advice = "This is no leak, but it costs time. If speed matters here, reuse a buffer or work in place.";
        let is_heavy =
            freed.at_least() >= SLOWEST_CHURN_PER_SECOND * self.seconds().max(1.0) && freed.bytes >= 4.0 * held.bytes;
        is_heavy.then(|| self.note(Kind::Churn, freed, message(), advice))
    }
}

pub fn verdict(analysis: &Analysis) -> String {
    let processes = &analysis.recording.processes;
    let length = time(analysis.quality.elapsed_ms);
    let rise: f64 = processes.iter().map(|process| Trend::of_rss(process).lasting_rise()).sum();
    let held: f64 = analysis.ranked_sites(&Selection::LIVE).iter().map(|(_, amount)| amount.bytes).sum();
    match analysis.findings.first().filter(|finding| finding.severity == Severity::Problem) {
        Some(problem) => {
            let label = &analysis.labels[analysis.sites[problem.site].frame as usize];
            let place = if label.place.is_empty() { &label.name } else { &label.place };
            format!("Memory is growing: {place} gained {} in {length}.", problem.amount)
        }
        None if rise > SMALLEST_HOLDING && held < 0.5 * rise => format!(
            "Memory rose by {} in {length}, but allocations explain only {} of that. The rest is older blocks being \
             filled, or memory that the allocator keeps.",
            bytes(rise),
            bytes(held)
        ),
        None if analysis.quality.samples == 0 => analysis.why_empty(),
        None if rise > SMALLEST_HOLDING => {
            format!("Memory rose by {} in {length}, but no line is growing steadily.", bytes(rise))
        }
        None => format!("No leak was seen in {length}."),
    }
}
