//! Turns what the rules said into the findings of a report: drops those that another one covers, merges those of
//! processes that run the same code, and ranks the rest.

use super::findings::*;
use super::rules::Ruling;
use super::thresholds::{MOST_KEPT_FOR_A_TEST, MOST_NOTES, MOST_PROBLEMS};
use super::{Label, Role, Site};
use crate::recording::Recording;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

pub struct Resolution {
    /// The most important first.
    pub findings: Vec<Finding>,
    /// The largest first.
    pub dismissals: Vec<Dismissal>,
}

/// `rulings` has one list for each memory: a process's own, or what it has on one GPU.
pub fn resolve(rulings: Vec<Vec<Ruling>>, recording: &Recording, sites: &[Site], labels: &[Label]) -> Resolution {
    let mut dismissals = Vec::new();
    let mut findings = Vec::new();
    for of_one_memory in rulings {
        let mut candidates = Vec::new();
        for ruling in of_one_memory {
            match ruling {
                Ruling::Found(finding) => candidates.push(*finding),
                Ruling::Dismissed(dismissal) => dismissals.push(dismissal),
            }
        }
        findings.extend(drop_covered(&candidates, &mut dismissals));
    }
    let of_pytest = findings.extract_if(.., |finding| is_pytests_own(finding, recording, sites, labels));
    dismissals.extend(of_pytest.map(|finding| finding.dismissed(DismissalReason::TestResults)));
    findings.sort_by(by_importance);
    let mut findings = merge_across_processes(findings, |site| &labels[sites[site].frame as usize]);
    // Merging has made some of them larger.
    findings.sort_by(by_importance);
    let findings = keep_the_first_few(findings, &mut dismissals);
    dismissals.sort_by(|a, b| b.amount.bytes.total_cmp(&a.amount.bytes));
    Resolution { findings, dismissals }
}

/// pytest keeps a little for each test until its run ends. What a test or a fixture has allocated is the user's.
fn is_pytests_own(finding: &Finding, recording: &Recording, sites: &[Site], labels: &[Label]) -> bool {
    let frame = finding.site.map(|site| sites[site].frame as usize);
    let package = finding.package.as_ref().or_else(|| recording.frames[frame?].package.as_ref());
    let count_tests = || {
        let sections = &recording.processes[finding.process].sections;
        sections.list.iter().filter(|section| section.is_test()).count() as f64 + sections.omitted as f64
    };
    finding.is_getting_worse()
        && package.is_some_and(|package| package.name == "pytest")
        && frame.is_none_or(|frame| labels[frame].role != Role::User)
        && finding.amount.bytes <= count_tests() * MOST_KEPT_FOR_A_TEST
}

/// Whether `better` says all that `other` does. Both are about the same memory.
fn covers(better: &Finding, other: &Finding) -> bool {
    let same_site = better.site.is_some() && better.site == other.site;
    let same_holder = better.holder.as_ref().zip(other.holder.as_ref()).is_some_and(|(a, b)| a.overlaps(b));
    match (&better.detail, &other.detail) {
        // A cause says more than the lines and holders that it explains.
        (Detail::Leak(leak), Detail::LineGrowth(_) | Detail::LineHolding { .. } | Detail::LineReservation { .. }) => {
            same_holder
                || (same_site && better.is_getting_worse())
                || other.site.is_some_and(|it| leak.sites.contains(&it))
        }
        (Detail::Leak(_), Detail::LargeHolder { .. }) => same_holder && other.kind == FindingKind::Held,
        (Detail::Leak(_), Detail::Garbage(garbage)) => better.holder.as_ref().is_some_and(|it| it.overlaps(garbage)),
        (Detail::Leak(_), Detail::Retained(kept)) => {
            better.cause == Cause::Fragmentation && kept.keeper == Keeper::Glibc
        }
        (Detail::Leak(leak), Detail::Leak(_)) if better.cause != other.cause => {
            let is_behind_others = matches!(better.cause, Cause::Threads | Cause::Fragmentation);
            let is_explained = other.site.is_some_and(|site| leak.sites.contains(&site));
            is_behind_others && is_explained && !matches!(other.cause, Cause::Threads | Cause::Fragmentation)
        }
        // What grows is large too.
        (Detail::LineGrowth(_), Detail::LineHolding { .. }) => same_site,
        (Detail::LineGrowth(_), Detail::LargeHolder { .. }) => same_holder && better.is_getting_worse(),
        (Detail::LineGrowth(_), Detail::Garbage(_)) => better.kind == FindingKind::Garbage,
        (Detail::LineGrowth(_), Detail::HolderReservation) => better.kind == FindingKind::FirstTouch,
        // The copies of a block that is being enlarged are part of its growth.
        (Detail::LineGrowth(growth), Detail::Churn { .. }) => same_site && growth.enlargement.is_some(),
        // A holder says more than one of the lines that have filled it.
        (Detail::LargeHolder { .. }, Detail::LineHolding { .. }) => same_holder,
        // Reserving and releasing address space moves no memory.
        (Detail::LineReservation { .. }, Detail::Churn { .. }) => same_site,
        (Detail::LineReservation { .. }, Detail::HolderReservation) => true,
        // The kernel's figure is exact, and the line's is an estimate.
        (Detail::Mapped { .. }, Detail::LineGrowth(_)) => same_site && other.is_getting_worse(),
        (Detail::Mapped { .. }, Detail::Mapped { .. }) => better.amount.bytes > other.amount.bytes,
        // An allocator without probes is seen only by its mappings, which outlast the blocks in them.
        (Detail::Retained(Retained { keeper: Keeper::Other(heap), .. }), Detail::LineHolding { mapped_by, .. }) => {
            mapped_by.as_ref() == Some(&heap.library) && heap.free > heap.live
        }
        (Detail::Pool, Detail::LineHolding { .. }) => same_site,
        (Detail::Killed(_), Detail::FailedAllocation { .. }) => true,
        (Detail::DeviceOom(_), Detail::Fragmented { .. }) => true,
        _ => false,
    }
}

fn drop_covered(candidates: &[Finding], dismissals: &mut Vec<Dismissal>) -> Vec<Finding> {
    let mut kept = Vec::new();
    for candidate in candidates {
        let mut finding = candidate.clone();
        if let Some(better) = candidates.iter().find(|better| covers(better, candidate)) {
            dismissals.push(finding.dismissed(DismissalReason::CoveredBy(better.kind)));
            continue;
        }
        // Only the line's finding knew who holds a growing mapping.
        if matches!(finding.detail, Detail::Mapped { .. })
            && let Some(line) = candidates.iter().find(|line| line.holder.is_some() && covers(candidate, line))
        {
            finding.holder = line.holder.clone();
            finding.cause = line.cause;
        }
        kept.push(finding);
    }
    kept
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    OutOfMemory,
    GettingWorse,
    OtherProblem,
    PeakOfBatch,
    LargeNote,
    /// Notes whose size says little about the process's own. They are ordered by kind.
    OtherNote(FindingKind),
}

fn rank(finding: &Finding) -> Rank {
    use FindingKind::{Churn, Growth, Oom, Reserved};
    match (finding.severity, finding.kind) {
        (Severity::Problem, Oom) => Rank::OutOfMemory,
        (Severity::Problem, _) if finding.is_getting_worse() => Rank::GettingWorse,
        (Severity::Problem, _) => Rank::OtherProblem,
        (Severity::Note, Reserved | Churn | Growth | Oom) => Rank::OtherNote(finding.kind),
        _ if matches!(finding.detail, Detail::Spike(Spike { lines_at_peak: Some(_), .. })) => Rank::PeakOfBatch,
        (Severity::Note, _) => Rank::LargeNote,
    }
}

fn by_importance(a: &Finding, b: &Finding) -> Ordering {
    rank(a).cmp(&rank(b)).then(b.amount.bytes.total_cmp(&a.amount.bytes))
}

/// Workers and ranks run the same code, so the first one's finding speaks for the others.
fn merge_across_processes<'a>(findings: Vec<Finding>, label_of: impl Fn(usize) -> &'a Label) -> Vec<Finding> {
    let subject = |finding: &Finding| match finding.site.map(&label_of) {
        Some(label) if label.place.is_empty() => Some(label.name.clone()),
        Some(label) => Some(label.place.clone()),
        None => finding.holder.as_ref().map(|holder| holder.path.clone()),
    };
    let mut merged: Vec<Finding> = Vec::new();
    let mut first_by_key = BTreeMap::<_, usize>::new();
    for finding in findings {
        let key = (finding.kind, finding.severity, finding.device.is_some(), subject(&finding));
        let index = *first_by_key.entry(key).or_insert(merged.len());
        match merged.get_mut(index) {
            Some(first) if (first.process, first.device) != (finding.process, finding.device) => {
                absorb(first, &finding)
            }
            _ => merged.push(finding),
        }
    }
    merged
}

fn absorb(first: &mut Finding, other: &Finding) {
    // What a worker has inherited or mapped is the same memory as its parent's.
    let adds_up = first.is_getting_worse() && first.kind != FindingKind::Mapped;
    let elsewhere = first.elsewhere.get_or_insert_default();
    elsewhere.processes += 1;
    if adds_up {
        *elsewhere.amount.get_or_insert_default() += other.amount;
        first.amount += other.amount;
        first.rises_elsewhere.extend(other.rise.map(|rise| (other.process, rise)));
    }
}

/// Keeps the first few of each rank, and the first of every kind, which a budget may ask for.
fn keep_the_first_few(findings: Vec<Finding>, dismissals: &mut Vec<Dismissal>) -> Vec<Finding> {
    let mut counts = BTreeMap::<Rank, usize>::new();
    let mut kinds = BTreeSet::new();
    let mut kept = Vec::new();
    for finding in findings {
        let count = counts.entry(rank(&finding)).or_default();
        *count += 1;
        let is_first_of_its_kind = kinds.insert((finding.kind, finding.severity));
        let most = if finding.is_problem() { MOST_PROBLEMS } else { MOST_NOTES };
        if is_first_of_its_kind || *count <= most {
            kept.push(finding);
        } else {
            dismissals.push(finding.dismissed(DismissalReason::Outranked));
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn larger_notes_do_not_crowd_out_another_kind() {
        use FindingKind::{Held, Spike};
        let kinds = [[Held; 5], [Spike; 5]].concat();
        let rulings = kinds.into_iter().map(|kind| Finding::note(kind, 0, 1.0, Detail::Copies).into()).collect();
        let resolution = resolve(vec![rulings], &Recording::default(), &[], &[]);
        let kept: Vec<FindingKind> = resolution.findings.iter().map(|finding| finding.kind).collect();
        assert_eq!(kept, [Held, Held, Held, Spike]);
        assert_eq!(resolution.dismissals.len(), 6);
        assert!(resolution.dismissals.iter().all(|dismissal| dismissal.reason == DismissalReason::Outranked));
    }
}
