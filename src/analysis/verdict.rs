//! The overall conclusion of an analysis.

use super::Analysis;
use super::blind_spots::Limitation;
use super::evidence::curve::Curve;
use super::findings::Finding;
use super::thresholds::{MOST_UNOWNED_SHARE, SMALLEST_HOLDING, SMALLEST_UNEXPLAINED_RISE};
use crate::recording::{Account, Origin, Part, Process, Unseen};

pub struct Verdict<'a> {
    /// `None` where the leading finding says it all.
    pub conclusion: Option<Conclusion>,
    pub leading_finding: Option<&'a Finding>,
    pub limitations: Vec<Limitation>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Conclusion {
    /// One look at the process found nothing large.
    NothingStandsOut,
    /// The same, but that look did not see everything.
    ExplainedInPart,
    /// The same, but nobody is known to own this many bytes.
    MuchIsUnowned(f64),
    LeakNotRuledOut,
    /// RSS rose by this much, but no line is growing.
    RoseWithoutLine(f64),
    NothingSampled,
    NoLeakSeen,
    /// PyTorch's own snapshot, with its figures.
    Snapshot,
    /// The same for a report of one section.
    Section,
}

impl Analysis<'_> {
    pub fn verdict(&self) -> Verdict<'_> {
        let limitations = self.limitations();
        let leading_finding = self.findings.first().filter(|finding| finding.can_lead());
        Verdict { conclusion: self.conclusion(leading_finding, &limitations), leading_finding, limitations }
    }

    fn conclusion(&self, leading_finding: Option<&Finding>, limitations: &[Limitation]) -> Option<Conclusion> {
        let was_recorded = self.recording.was_recorded();
        if leading_finding.is_some_and(|finding| finding.is_problem() || finding.is_in_doubt() || !was_recorded) {
            return None;
        }
        if self.is_imported() {
            return Some(Conclusion::Snapshot);
        }
        if self.only_section().is_some() {
            return Some(Conclusion::Section);
        }
        if !was_recorded {
            let accounts = self.recording.processes.iter().flat_map(|process| &process.account);
            let unowned = accounts.map(unowned_bytes).sum::<u64>() as f64;
            return Some(if !limitations.is_empty() {
                Conclusion::ExplainedInPart
            } else if unowned >= SMALLEST_HOLDING.max(MOST_UNOWNED_SHARE * self.footprint() as f64) {
                Conclusion::MuchIsUnowned(unowned)
            } else {
                Conclusion::NothingStandsOut
            });
        }
        // Without an account, holders or the limit, the samples still show what grows.
        let hides_growth = |limitation: &Limitation| {
            matches!(limitation.unseen(), Unseen::Processes | Unseen::Allocations | Unseen::Memory)
        };
        let processes = &self.recording.processes;
        let rss_rise = |process: &Process| {
            let rss = Curve::of_rss(process);
            rss.lasting_rise(&rss.span())
        };
        let rise: f64 = processes.iter().map(rss_rise).sum();
        let includes_start_up = processes.iter().any(|process| process.identity.missed_ms == 0);
        Some(if limitations.iter().any(hides_growth) {
            Conclusion::LeakNotRuledOut
        } else if rise > SMALLEST_UNEXPLAINED_RISE && !includes_start_up {
            Conclusion::RoseWithoutLine(rise)
        } else if self.quality.samples == 0 && leading_finding.is_none() {
            Conclusion::NothingSampled
        } else {
            Conclusion::NoLeakSeen
        })
    }
}

/// Memory in use that no Python name leads to.
fn unowned_bytes(account: &Account) -> u64 {
    let nameless = account
        .holders
        .iter()
        .filter(|it| it.parent.is_none() && matches!(it.origin, Origin::Native | Origin::Unknown));
    let in_heaps =
        if account.objects.is_some() { nameless.map(|it| it.bytes).sum() } else { account.part(Part::MallocLive) };
    let elsewhere = [Part::OtherAllocator, Part::LibraryMappings, Part::Unexplained].map(|part| account.part(part));
    elsewhere.into_iter().fold(in_heaps, u64::saturating_add)
}
