//! Kills for memory, and allocations that failed.

use super::Ruling;
use crate::analysis::evidence::ProcessEvidence;
use crate::analysis::evidence::holders::{self, HolderEvidence};
use crate::analysis::findings::*;
use crate::analysis::thresholds::*;
use crate::analysis::{Selection, Site};
use crate::recording::{Event, FrameKind, Limit, Process, StackId};
use rustc_hash::FxHashSet;

/// About half a second.
const LAST_INTERVALS: usize = 25;

pub fn kill(evidence: &ProcessEvidence) -> Option<Ruling> {
    let process = evidence.process;
    for (_, event) in process.events.iter().rev() {
        if let Event::OomKill(limit) = event {
            return Some(killed(evidence, limit).into());
        }
    }
    // A recording without an end means that memattach itself was killed, perhaps together with the job.
    let limit = process.limit.as_ref().filter(|_| process.ending.is_none())?;
    let active = last_active_stacks(process);
    let asked = evidence.largest_site(|site| unfilled(evidence, site, &active)).map_or(0.0, |largest| largest.bytes);
    let expected = limit.used.max(process.progress.rss_end) as f64 + asked + last_rise(process) as f64;
    if expected < NEARLY_FULL_SHARE * limit.bytes as f64 {
        return None;
    }
    Some(Finding { certainty: Certainty::Likely, ..killed(evidence, limit) }.into())
}

/// How far RSS rose in the last moments that were recorded.
fn last_rise(process: &Process) -> u64 {
    let earlier = process.tail.iter().rev().nth(LAST_INTERVALS).or(process.tail.front());
    match (process.tail.back(), earlier) {
        (Some((_, last)), Some((_, earlier))) => last.rss.high.saturating_sub(earlier.rss.low),
        _ => 0,
    }
}

/// The stacks that allocated or filled memory in the last moments. At its limit, a process may stall for seconds
/// before it is killed, so those moments end with the last change.
fn last_active_stacks(process: &Process) -> FxHashSet<StackId> {
    let epochs = &process.history.epochs;
    let end_ms = epochs.spans().rfind(|(_, epoch)| !epoch.changes.is_empty()).map_or(0, |(span, _)| span.start);
    let last = epochs.spans().filter(|(span, _)| span.end + LAST_MOMENTS_MS > end_ms);
    let changes = last.flat_map(|(_, epoch)| &epoch.changes);
    changes.filter(|(_, change)| change.allocated > 0 || change.resident > 0).map(|(&stack, _)| stack).collect()
}

/// What the site's `active` stacks have asked for and not yet filled.
fn unfilled(evidence: &ProcessEvidence, site: &Site, active: &FxHashSet<StackId>) -> f64 {
    let stacks = site.stacks_through(evidence.recording, FrameKind::Allocator).filter(|stack| active.contains(stack));
    let bytes = |selection: Selection, stack| selection.amount(evidence.process, stack).bytes;
    stacks.map(|stack| bytes(Selection::LIVE_REQUESTED, stack) - bytes(Selection::LIVE, stack)).sum()
}

fn killed(evidence: &ProcessEvidence, limit: &Limit) -> Finding {
    let process = evidence.process;
    let active = last_active_stacks(process);
    let held = |site: &Site| site.amount(evidence.recording, &Selection::LIVE);
    // What RSS has beyond the recording's last weighing went into the blocks that were being filled.
    let before = process.progress.rss_start;
    let seen: f64 = evidence.sites.iter().map(|(_, site)| held(site).bytes).sum();
    let unseen = (limit.bytes as f64 - before as f64 - seen).max(0.0);
    let culprit = evidence.largest_site(|site| held(site).bytes + unfilled(evidence, site, &active).min(unseen));

    // A process that fills a large block at once outgrows the last reading.
    let asked = culprit.as_ref().map_or(0.0, |culprit| culprit.bytes);
    let outside = evidence
        .recording
        .outside_the_job(process, false)
        .filter(|&(_, bytes)| bytes as f64 > asked.max(OUTSIDE_SHARE * limit.bytes as f64));
    let culprit = culprit.filter(|_| outside.is_none());

    let mut kill = Killed { limit: limit.clone(), filling: None, unrecorded: None, outside };
    if before as f64 > seen {
        kill.unrecorded = Some(before);
    }
    if let Some(culprit) = &culprit {
        let least = MIB.max(FILLING_SHARE * culprit.bytes);
        kill.filling = Some(unfilled(evidence, culprit.site, &active)).filter(|&bytes| bytes >= least);
    }
    let mut finding = Finding::note(FindingKind::Oom, evidence.number, process.rss_end() as f64, Detail::Killed(kill));
    finding.severity = Severity::Problem;
    if let Some(culprit) = culprit {
        finding.site = Some(culprit.index);
        finding.amount = held(culprit.site);
        finding.selection = if finding.amount.bytes >= 1.0 { Selection::LIVE } else { Selection::LIVE_REQUESTED };
        if let Some(account) = &process.account
            && let Some(id) = holders::holder_of(account, &culprit.site.stacks)
            && account.holders[id as usize].origin.is_named()
        {
            finding.holder = Some(HolderEvidence::new(account, id));
        }
    }
    finding
}

/// The last one.
pub fn failed_allocation(evidence: &ProcessEvidence) -> Option<Ruling> {
    let (at_ms, stack, bytes) = evidence.process.events.iter().rev().find_map(|(at_ms, event)| match *event {
        Event::Failure { stack, bytes } => Some((*at_ms, stack, bytes)),
        _ => None,
    })?;
    let detail = Detail::FailedAllocation { at_ms, limit: evidence.process.limit.clone() };
    let mut finding = Finding::note(FindingKind::Oom, evidence.number, bytes as f64, detail);
    finding.severity = Severity::Problem;
    finding.site = Some(evidence.site_with(stack)?);
    finding.frames = Some(evidence.frames_of(stack));
    Some(finding.into())
}
