//! What the account shows: large holders, garbage, and memory that an allocator keeps.

use super::{Finding, Kind, MIB, Patient, SMALLEST_HOLDING, SMALLEST_RESERVATION};
use crate::analysis::units::{bytes, count};
use crate::analysis::{Selection, Site};
use crate::recording::{Account, Ending, Holder, HolderId, Origin, Part, StackId};

pub const HELD_ADVICE: &str = "To use less memory, make this data smaller or release it sooner.";
pub const RESERVED_ADVICE: &str =
    "Nothing to do: untouched pages are free. They become real memory only when the program writes to them.";
pub const GARBAGE_ADVICE: &str = "gc.collect() frees them. Turn the collector back on if it is off (gc.enable()), or break the \
    cycle, such as with a weakref for the link back.";
pub const GRAPH_ADVICE: &str =
    "Store loss.item() or loss.detach() instead of the tensor, and evaluate under torch.no_grad().";
pub const PINNED_ADVICE: &str =
    "Store a copy of the part that you need: .copy() in NumPy and pandas, .clone() in PyTorch.";
const TRIM_ADVICE: &str = "Call ctypes.CDLL(None).malloc_trim(0) after such a phase, or start the job with \
    MALLOC_MMAP_THRESHOLD_=1048576, or preload jemalloc.";
const SCATTERED_ADVICE: &str = "It lies scattered between live blocks, so it cannot be given back, but new blocks will reuse it. \
    To avoid it, build temporary data in pieces or in a process of its own.";

/// A holder stands for its one part that has this much of it.
const DOMINANT: f64 = 0.8;
/// Their parts are nothing that a user would know.
const INDIVISIBLE: [&str; 2] = ["DataFrame", "Series"];
const SMALLEST_RETAINED: f64 = 32.0 * MIB;

fn children(account: &Account, parent: Option<HolderId>) -> impl Iterator<Item = (HolderId, &Holder)> {
    (0..).zip(&account.holders).filter(move |(_, holder)| holder.parent == parent)
}

/// Down from `start` for as long as one part has most of `weight`.
fn narrowed(account: &Account, start: HolderId, share: f64, weight: impl Fn(HolderId) -> u64) -> HolderId {
    let whole = weight(start) as f64;
    let next = |&id: &HolderId| {
        let parts = children(account, Some(id))
            .filter(|_| !INDIVISIBLE.contains(&account.holders[id as usize].type_name.as_str()));
        parts.map(|(child, _)| child).find(|&child| weight(child) as f64 >= share * whole)
    };
    std::iter::successors(Some(start), next).last().unwrap_or(start)
}

/// The holder of most of what these stacks allocated.
pub fn holder_of(account: &Account, stacks: &[StackId]) -> Option<HolderId> {
    let (stacks, mut weights): (rustc_hash::FxHashSet<_>, _) =
        (stacks.iter().collect(), vec![0u64; account.holders.len()]);
    for (_, holder, bytes) in account.links.iter().filter(|(stack, ..)| stacks.contains(stack)) {
        account.ancestry(*holder).for_each(|id| weights[id as usize] = weights[id as usize].saturating_add(*bytes));
    }
    let weight = |id: HolderId| weights[id as usize];
    let heaviest =
        |parent| children(account, parent).map(|(id, _)| id).filter(|&id| weight(id) > 0).max_by_key(|&id| weight(id));
    let top = heaviest(None)?;
    // A module is no answer if one of its variables will do.
    let variable = heaviest(Some(top)).filter(|&id| weight(id) >= weight(top) / 4);
    Some(variable.map_or(top, |id| narrowed(account, id, 0.7, weight)))
}

pub fn named_holder_of(account: &Account, stacks: &[StackId]) -> Option<HolderId> {
    holder_of(account, stacks).filter(|&id| account.holders[id as usize].origin.is_named())
}

/// The variables that are large by `weight`, each narrowed down to its part that matters.
fn large(account: &Account, least: f64, weight: fn(&Holder) -> u64) -> impl Iterator<Item = HolderId> {
    let tops = children(account, None).filter(|(_, top)| top.origin.is_named());
    let variables = tops
        .flat_map(|(top, _)| children(account, Some(top)))
        .filter(move |(_, holder)| weight(holder) as f64 >= least);
    variables.map(move |(id, _)| narrowed(account, id, DOMINANT, |id| weight(&account.holders[id as usize])))
}

pub fn largest_reservation(account: &Account) -> Option<HolderId> {
    large(account, SMALLEST_HOLDING, |holder| holder.reserved).max_by_key(|&id| account.holders[id as usize].reserved)
}

/// Described, largest first.
pub fn largest_variables(account: &Account) -> Vec<String> {
    let mut ids: Vec<HolderId> =
        large(account, (0.05 * account.total() as f64).max(1.0), |holder| holder.bytes).collect();
    ids.sort_by_key(|&id| std::cmp::Reverse(account.holders[id as usize].bytes));
    ids.into_iter().take(3).map(|id| describe(account, id)).collect()
}

/// Such as `app.CACHE (dict, 120 MiB)`.
pub fn describe(account: &Account, id: HolderId) -> String {
    let holder = &account.holders[id as usize];
    let kind = if holder.type_name.is_empty() { String::new() } else { format!("{}, ", holder.type_name) };
    format!("{} ({kind}{})", account.path(id), bytes(holder.bytes as f64))
}

/// What a holder consists of, largest first.
fn makeup(account: &Account, id: HolderId) -> String {
    let contents = account.holders[id as usize].contents.iter();
    let own = contents.map(|(name, tally)| (tally.bytes, format!("{} × {name}", count(tally.count))));
    let mut parts: Vec<_> =
        children(account, Some(id)).map(|(_, part)| (part.bytes, part.step.clone())).chain(own).collect();
    parts.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
    let worth_a_word = parts.iter().take(4).filter(|(size, _)| *size >= account.holders[id as usize].bytes / 50);
    worth_a_word.map(|(size, name)| format!("{} in {name}", bytes(*size as f64))).collect::<Vec<_>>().join(", ")
}

pub fn facts(account: &Account, id: HolderId) -> Vec<String> {
    let (holder, path) = (&account.holders[id as usize], account.path(id));
    let shared =
        format!("Dropping it would free {}; the rest is reachable in other ways too.", bytes(holder.exclusive as f64));
    let freed = if holder.exclusive as f64 >= 0.95 * holder.bytes as f64 {
        "Nothing else keeps that alive.".into()
    } else {
        shared
    };
    vec![format!("{path} holds {}.", makeup(account, id)), freed]
}

pub(super) fn add(patient: &Patient, findings: &mut Vec<Finding>) {
    let Some(account) = &patient.process.account else { return };
    let least = SMALLEST_HOLDING.max(0.05 * account.total() as f64);
    let are_related =
        |a: HolderId, b: HolderId| account.ancestry(a).any(|id| id == b) || account.ancestry(b).any(|id| id == a);
    for id in large(account, least, |holder| holder.bytes) {
        let is_same = |other: &Finding| other.holder.is_some_and(|other| are_related(other, id));
        // The holder says more than one of the lines that have filled it.
        findings.retain(|other| other.kind != Kind::Held || other.site.is_none() || !is_same(other));
        if !findings.iter().any(|other| other.is_rising && is_same(other)) {
            findings.push(held(patient, account, id));
        }
    }
    let is_new = |findings: &[Finding], kind| !findings.iter().any(|other| other.kind == kind);
    if let Some(id) =
        largest_reservation(account).filter(|_| is_new(findings, Kind::Reserved) && is_new(findings, Kind::FirstTouch))
    {
        let reserved = account.holders[id as usize].reserved as f64;
        let state =
            if patient.process.ending == Some(Ending::Dumped) { "is empty in the core" } else { "takes no memory" };
        let message = format!("{} has {} more of address space that {state}.", describe(account, id), bytes(reserved));
        let finding = Finding::note(Kind::Reserved, patient.number, reserved, message, RESERVED_ADVICE);
        findings.extend((reserved >= SMALLEST_RESERVATION).then_some(Finding {
            holder: Some(id),
            selection: Selection::LIVE_REQUESTED,
            ..finding
        }));
    }
    findings.extend(garbage(patient, account, least).filter(|_| is_new(findings, Kind::Garbage)));
    findings.extend(retained(patient, account));
}

/// The line that allocated most of what the holder has, if the recording saw that.
fn site_of(patient: &Patient, account: &Account, id: HolderId) -> Option<usize> {
    let links = account.links.iter().filter(|(_, holder, _)| account.ancestry(*holder).any(|above| above == id));
    largest_among(patient, links.map(|&(stack, _, bytes)| (stack, bytes)), account.holders[id as usize].bytes / 4)
}

fn largest_among(patient: &Patient, stacks: impl Iterator<Item = (StackId, u64)>, least: u64) -> Option<usize> {
    let mut by_stack = rustc_hash::FxHashMap::<StackId, f64>::default();
    stacks.for_each(|(stack, bytes)| *by_stack.entry(stack).or_default() += bytes as f64);
    let sum = |site: &Site| site.stacks.iter().filter_map(|stack| by_stack.get(stack)).sum();
    patient.largest_site(sum).filter(|&(_, bytes)| bytes >= least as f64).map(|(site, _)| site)
}

fn held(patient: &Patient, account: &Account, id: HolderId) -> Finding {
    let (holder, path) = (&account.holders[id as usize], account.path(id));
    let (size, share) = (bytes(holder.bytes as f64), 100.0 * holder.bytes as f64 / account.total().max(1) as f64);
    let (kind, remark, advice) = match () {
        _ if 2 * holder.saved_for_backward > holder.bytes => {
            (Kind::AutogradGraph, " Most of that is saved for a backward pass.", GRAPH_ADVICE)
        }
        _ if 2 * holder.pinned > holder.bytes => {
            (Kind::Held, " Most of that is the bases of small views, which keep them alive whole.", PINNED_ADVICE)
        }
        _ => (Kind::Held, "", HELD_ADVICE),
    };
    let place = patient.process.viewed_device.map_or(String::new(), |index| format!(" on cuda:{index}"));
    // One graph is a step in progress. A container of them is a mistake.
    let is_store = ["list", "dict", "deque", "tuple", "Dict"].iter().any(|name| holder.type_name.ends_with(name));
    let is_stored = is_store && children(account, Some(id)).count() != 1 && kind == Kind::AutogradGraph;
    let message = format!(
        "{path} ({}) holds {size}, {share:.0}% of the process{place}: {}.{remark}",
        holder.type_name,
        makeup(account, id)
    );
    let headline = Some(if is_stored {
        format!("Stored autograd graphs in {path} keep {size} alive{place}.")
    } else {
        format!("The largest holder{place} is {path}, with {size}.")
    });
    let (kind, advice) =
        if kind == Kind::AutogradGraph && !is_stored { (Kind::Held, HELD_ADVICE) } else { (kind, advice) };
    let finding = Finding::note(kind, patient.number, holder.bytes as f64, message, advice).problem_if(is_stored);
    Finding {
        holder: Some(id),
        site: site_of(patient, account, id),
        headline,
        facts: facts(account, id).split_off(1),
        ..finding
    }
}

fn garbage(patient: &Patient, account: &Account, least: f64) -> Option<Finding> {
    let (id, holder) =
        children(account, None).find(|(_, top)| top.origin == Origin::Garbage && top.bytes as f64 >= least)?;
    let size = bytes(holder.bytes as f64);
    let message =
        format!("{size} are in objects that nothing can reach, but that refer to each other: {}.", makeup(account, id));
    let headline = Some(format!("{size} of unreachable objects are waiting for the cycle collector."));
    let is_problem = holder.bytes as f64 >= SMALLEST_RESERVATION.max(0.2 * account.total() as f64);
    let finding = Finding::note(Kind::Garbage, patient.number, holder.bytes as f64, message, GARBAGE_ADVICE)
        .problem_if(is_problem);
    Some(Finding { site: site_of(patient, account, id), headline, ..finding })
}

fn retained(patient: &Patient, account: &Account) -> Option<Finding> {
    let (in_glibc, in_python) = (account.part(Part::MallocFree), account.part(Part::PymallocFree));
    let (kept, keeper) =
        if in_glibc >= in_python { (in_glibc as f64, "glibc") } else { (in_python as f64, "Python's allocator") };
    let (total, size) = (account.total() as f64, bytes(kept));
    if kept < SMALLEST_RETAINED.max(0.1 * total) {
        return None;
    }
    let trimmable = account.heap.as_ref().filter(|_| in_glibc >= in_python).map(|heap| heap.trimmable as f64);
    let gain = trimmable.map_or(String::new(), |gain| format!(" malloc_trim(0) would give back {}.", bytes(gain)));
    let site = largest_among(patient, account.freed_by.iter().copied(), kept as u64 / 50);
    let whose = if site.is_some() { " The blocks that were there came mostly from this line." } else { "" };
    let message =
        format!("The program has freed {size}, but {keeper} keeps it for reuse. That is no leak.{gain}{whose}");
    let advice = if trimmable.is_some_and(|gain| gain >= 0.3 * kept) { TRIM_ADVICE } else { SCATTERED_ADVICE };
    let lead = if kept >= 0.4 * total { "Nothing leaks: " } else { "" };
    let headline = Some(format!("{lead}{keeper} keeps {size} that the program has freed.{gain}"));
    Some(Finding {
        site,
        selection: Selection::ALLOCATED,
        headline,
        ..Finding::note(Kind::Retained, patient.number, kept, message, advice)
    })
}
