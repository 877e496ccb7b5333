//! What the account shows: large holders, reservations, garbage, and memory that an allocator keeps.

use super::Ruling;
use crate::analysis::evidence::ProcessEvidence;
use crate::analysis::evidence::holders::{self, HolderEvidence};
use crate::analysis::evidence::snapshots::piled_up;
use crate::analysis::findings::*;
use crate::analysis::thresholds::*;
use crate::analysis::{Selection, Site};
use crate::recording::{Account, Holder, HolderId, ONNX_ARENA, Origin, Part, StackId};
use rustc_hash::FxHashMap;

fn smallest_large_holder(account: &Account) -> f64 {
    SMALLEST_HOLDING.max(HOLDING_SHARE * account.total() as f64)
}

pub fn large_holders(evidence: &ProcessEvidence, account: &Account) -> Vec<Ruling> {
    let large = holders::large_variables(account, smallest_large_holder(account), |holder| holder.bytes);
    large.into_iter().map(|id| large_holder(evidence, account, id).into()).collect()
}

fn large_holder(evidence: &ProcessEvidence, account: &Account, id: HolderId) -> Finding {
    let stored = &account.holders[id as usize];
    let holder = HolderEvidence::new(account, id);
    let contents = if holders::is_mostly_saved_for_backward(stored) {
        // One graph is a step in progress. A container of them is a mistake.
        let has_several = holder.is_container() && holders::children(account, Some(id)).count() != 1;
        if has_several { HolderContents::StoredAutogradGraphs } else { HolderContents::OneAutogradGraph }
    } else if holders::is_mostly_kept_by_views(stored) {
        HolderContents::BasesOfViews
    } else {
        HolderContents::Data
    };
    let detail = Detail::LargeHolder { share: holder.bytes as f64 / account.total().max(1) as f64, contents };
    let mut finding = Finding::note(FindingKind::Held, evidence.number, holder.bytes as f64, detail);
    if contents == HolderContents::StoredAutogradGraphs {
        finding.kind = FindingKind::AutogradGraph;
        finding.severity = Severity::Problem;
    }
    finding.site = site_that_filled(evidence, account, id);
    finding.cause = Cause::of_holder(&holder);
    finding.package = holder.inside.as_ref().map(|(package, _)| package.clone());
    if let Some((name, count)) = piled_up(stored).filter(|_| holders::is_pile(stored)) {
        finding.type_name = Some(name.into());
        finding.count = Some(count);
    }
    if stored.origin == Origin::User && holders::is_mostly_native(stored) && finding.package.is_none() {
        finding.cause = Cause::NativeOwner;
        finding.package = stored.package.clone().or(stored.packaged_type.clone().map(|(_, package)| package));
    }
    finding.holder = Some(holder);
    finding
}

pub fn reservation(evidence: &ProcessEvidence, account: &Account) -> Option<Ruling> {
    let id = holders::largest_reservation(account)?;
    let reserved = account.holders[id as usize].reserved as f64;
    if reserved < SMALLEST_RESERVATION {
        return None;
    }
    let mut finding = Finding::note(FindingKind::Reserved, evidence.number, reserved, Detail::HolderReservation);
    finding.holder = Some(HolderEvidence::new(account, id));
    finding.selection = Selection::LIVE_REQUESTED;
    Some(finding.into())
}

pub fn garbage(evidence: &ProcessEvidence, account: &Account) -> Option<Ruling> {
    let least = smallest_large_holder(account);
    let (id, garbage) =
        holders::children(account, None).find(|(_, top)| top.origin == Origin::Garbage && top.bytes as f64 >= least)?;
    let detail = Detail::Garbage(HolderEvidence::new(account, id));
    let mut finding = Finding::note(FindingKind::Garbage, evidence.number, garbage.bytes as f64, detail);
    if garbage.bytes as f64 >= SMALLEST_GARBAGE_PROBLEM.max(GARBAGE_PROBLEM_SHARE * account.total() as f64) {
        finding.severity = Severity::Problem;
    }
    finding.site = site_that_filled(evidence, account, id);
    Some(finding.into())
}

pub fn pool(evidence: &ProcessEvidence, account: &Account) -> Option<Ruling> {
    let is_large_pool = |top: &Holder| top.step == ONNX_ARENA && top.bytes as f64 >= smallest_large_holder(account);
    let (id, pool) = holders::children(account, None).find(|(_, top)| is_large_pool(top))?;
    let mut finding = Finding::note(FindingKind::Retained, evidence.number, pool.bytes as f64, Detail::Pool);
    finding.certainty = Certainty::Likely;
    finding.site = site_that_filled(evidence, account, id);
    finding.holder = Some(HolderEvidence::new(account, id));
    Some(finding.into())
}

/// For each allocator that keeps much.
pub fn retained(evidence: &ProcessEvidence, account: &Account) -> Vec<Ruling> {
    let trimmable = account.heap.as_ref().map(|heap| heap.trimmable);
    let of_glibc =
        kept_by(evidence, account, Keeper::Glibc, account.part(Part::MallocFree), trimmable, &account.freed_by);
    let of_python = kept_by(evidence, account, Keeper::Python, account.part(Part::PymallocFree), None, &[]);
    let of_others = account.allocators.iter().filter_map(|it| {
        kept_by(evidence, account, Keeper::Other(it.clone()), it.free, Some(it.releasable), &it.freed_by)
    });
    let has_pymalloc = !account.allocators.iter().any(|it| it.is_pythons);
    of_glibc.into_iter().chain(of_python.filter(|_| has_pymalloc)).chain(of_others).collect()
}

fn kept_by(
    evidence: &ProcessEvidence,
    account: &Account,
    keeper: Keeper,
    kept: u64,
    trimmable: Option<u64>,
    freed_by: &[(StackId, u64)],
) -> Option<Ruling> {
    let (kept, total) = (kept as f64, account.total() as f64);
    if kept < SMALLEST_RETAINED.max(RETAINED_SHARE * total) {
        return None;
    }
    let is_worth_trimming = trimmable.is_some_and(|bytes| bytes as f64 >= TRIMMABLE_SHARE * kept);
    let in_free_spans = if let Keeper::Other(figures) = &keeper { figures.in_free_spans } else { 0 };
    let is_scattered = !is_worth_trimming && (in_free_spans as f64) < TRIMMABLE_SHARE * kept;
    let is_large = |stack: StackId| {
        let blocks = Selection::ALLOCATED.blocks(evidence.process, stack).max(1);
        Selection::ALLOCATED.amount(evidence.process, stack).bytes / blocks as f64 >= SMALLEST_MAPPED_BLOCK
    };
    let (large, small): (Vec<_>, Vec<_>) = freed_by.iter().partition(|(stack, _)| is_large(*stack));
    let sum = |freed: Vec<&(StackId, u64)>| freed.iter().map(|(_, bytes)| bytes).sum::<u64>();
    let (large, small) = (sum(large), sum(small));
    let had_large_blocks = large > small;
    let detail = Detail::Retained(Retained { keeper, trimmable, is_worth_trimming, had_large_blocks });
    let mut finding = Finding::note(FindingKind::Retained, evidence.number, kept, detail);
    if is_scattered {
        finding.cause = Cause::Fragmentation;
    }
    let least = (FREED_BY_SHARE * kept).max((large + small) as f64 / 2.0);
    finding.site = largest_site_among(evidence, freed_by.iter().copied(), least);
    finding.frames = finding.site.map(|_| evidence.blame_among(freed_by).frames);
    finding.selection = Selection::ALLOCATED;
    Some(finding.into())
}

/// The line that allocated most of what the holder has, if the recording saw that.
fn site_that_filled(evidence: &ProcessEvidence, account: &Account, id: HolderId) -> Option<usize> {
    let links = account.links.iter().filter(|(_, holder, _)| account.ancestry(*holder).any(|above| above == id));
    let least = LINK_SHARE * account.holders[id as usize].bytes as f64;
    largest_site_among(evidence, links.map(|&(stack, _, bytes)| (stack, bytes)), least)
}

fn largest_site_among(
    evidence: &ProcessEvidence,
    bytes_of_stacks: impl Iterator<Item = (StackId, u64)>,
    least: f64,
) -> Option<usize> {
    let mut by_stack = FxHashMap::<StackId, f64>::default();
    for (stack, bytes) in bytes_of_stacks {
        *by_stack.entry(stack).or_default() += bytes as f64;
    }
    let sum = |site: &Site| site.stacks.iter().filter_map(|stack| by_stack.get(stack)).sum();
    evidence.largest_site(sum).filter(|largest| largest.bytes >= least).map(|largest| largest.index)
}
