//! Lines that hold much, reserve much, or allocate and free much.

use super::Ruling;
use crate::analysis::evidence::ProcessEvidence;
use crate::analysis::evidence::holders::HolderEvidence;
use crate::analysis::evidence::site::SiteEvidence;
use crate::analysis::findings::*;
use crate::analysis::thresholds::*;
use crate::analysis::{Amount, Selection};
use crate::recording::FrameKind;

/// A note about what a line holds, with the variable that keeps it, where one is known.
pub fn finding_about(
    evidence: &ProcessEvidence,
    site: &SiteEvidence,
    kind: FindingKind,
    amount: Amount,
    detail: Detail,
) -> Finding {
    let mut finding = note(evidence, site, kind, amount, detail);
    if let (Some(account), Some(id)) = (&evidence.process.account, site.holder)
        && account.holders[id as usize].origin.is_named()
    {
        let holder = HolderEvidence::new(account, id);
        finding.cause = Cause::of_holder(&holder);
        finding.holder = Some(holder);
    }
    finding
}

fn note(evidence: &ProcessEvidence, site: &SiteEvidence, kind: FindingKind, amount: Amount, detail: Detail) -> Finding {
    let note = Finding::note(kind, evidence.number, amount, detail);
    Finding { site: Some(site.index), is_from_faults: site.is_from_faults(), ..note }
}

pub fn holding(evidence: &ProcessEvidence, site: &SiteEvidence) -> Option<Ruling> {
    let least = SMALLEST_HOLDING.max(HOLDING_SHARE * evidence.process.rss_end() as f64);
    // PyTorch's snapshot may have blocks without any stack.
    if site.held.at_least() < least || matches!(site.obtained_by, Some(FrameKind::CopyOnWrite | FrameKind::Missing)) {
        return None;
    }
    let detail =
        Detail::LineHolding { blocks: site.blocks, is_import: site.is_import, mapped_by: site.mapped_by.clone() };
    let finding = if site.is_import {
        note(evidence, site, FindingKind::Held, site.held, detail)
    } else {
        finding_about(evidence, site, FindingKind::Held, site.held, detail)
    };
    Some(finding.into())
}

pub fn reservation(evidence: &ProcessEvidence, site: &SiteEvidence) -> Option<Ruling> {
    let untouched = Amount { bytes: site.requested.bytes - site.held.bytes, ..site.requested };
    if untouched.at_least() < SMALLEST_RESERVATION || untouched.bytes < UNTOUCHED_SHARE * site.requested.bytes {
        return None;
    }
    let detail = Detail::LineReservation { requested: site.requested, resident: site.held.bytes };
    let mut finding = note(evidence, site, FindingKind::Reserved, untouched, detail);
    finding.selection = Selection::LIVE_REQUESTED;
    if site.most_held >= FILLED_SHARE * site.requested.bytes {
        return Some(finding.dismissed(DismissalReason::GetsFilled).into());
    }
    Some(finding.into())
}

pub fn churn(evidence: &ProcessEvidence, site: &SiteEvidence) -> Option<Ruling> {
    let freed = Amount { bytes: site.allocated.bytes - site.requested.bytes, ..site.allocated };
    let seconds = evidence.elapsed_ms().max(1) as f64 / 1000.0;
    if freed.at_least() < SLOWEST_CHURN * seconds.max(1.0) || freed.bytes < CHURN_FACTOR * site.requested.bytes {
        return None;
    }
    // A few large results are steps of the job, and PyTorch's allocator makes churn on a GPU cheap.
    if site.allocated_blocks < FEWEST_BLOCKS || evidence.process.viewed_device.is_some() {
        return None;
    }
    let detail = Detail::Churn { blocks: site.allocated_blocks, per_second: freed.bytes / seconds };
    let mut finding = note(evidence, site, FindingKind::Churn, freed, detail);
    finding.selection = Selection::ALLOCATED;
    if site.allocates_in_import {
        return Some(finding.dismissed(DismissalReason::Import).into());
    }
    Some(finding.into())
}
