//! Questions about an account's holders: who keeps a line's blocks, and which variables are large.

use crate::analysis::thresholds::*;
use crate::recording::{Account, Holder, HolderId, Origin, Package, StackId};
use rustc_hash::FxHashSet;
use std::cmp::Reverse;

/// Types whose parts are nothing that a user would know.
const INDIVISIBLE_TYPES: [&str; 2] = ["DataFrame", "Series"];
/// The ends of the names of types that collect other objects.
const CONTAINER_TYPES: [&str; 7] = ["list", "dict", "deque", "tuple", "Dict", "set", "_lru_cache_wrapper"];
/// What an account stores in place of a type for blocks that are no Python object.
pub const NATIVE_BLOCKS: &str = "[native blocks]";
const PARTS_LISTED: usize = 4;

/// All that a finding says about a holder. A GPU's holders have other sizes than the host's, so findings carry a copy.
#[derive(Clone, Debug, PartialEq)]
pub struct HolderEvidence {
    /// From the holder itself up to the start of its path.
    ancestry: Vec<HolderId>,
    pub path: String,
    /// The references that lead to it, from the start of its path. It is the last of them.
    pub chain: Vec<ChainLink>,
    pub type_name: String,
    pub origin: Origin,
    pub bytes: u64,
    /// What nothing else keeps alive.
    pub exclusive: u64,
    /// Its largest parts, largest first.
    pub parts: Vec<HolderPart>,
    pub second_path: Option<String>,
    /// How many more piles like it the same variable has.
    pub others_alike: usize,
    /// If it starts a long chain, the step from each link to the next.
    pub chain_step: Option<String>,
    /// The package that its entries pile up in, and that package's type which has them, unless a module does.
    pub inside: Option<(Package, Option<String>)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ChainLink {
    pub step: String,
    pub type_name: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HolderPart {
    /// A further step of the path, or else a type.
    pub name: String,
    /// How many objects of that type.
    pub count: Option<u64>,
    pub bytes: u64,
}

impl HolderEvidence {
    pub fn new(account: &Account, id: HolderId) -> Self {
        let holder = &account.holders[id as usize];
        let mut parts = Vec::new();
        for (_, child) in children(account, Some(id)) {
            parts.push(HolderPart { name: child.step.clone(), count: None, bytes: child.bytes });
        }
        for (name, tally) in &holder.contents {
            parts.push(HolderPart { name: name.clone(), count: Some(tally.count), bytes: tally.bytes });
        }
        parts.sort_by_key(|part| Reverse(part.bytes));
        parts.truncate(PARTS_LISTED);
        parts.retain(|part| part.bytes >= holder.bytes / 50);
        let ancestry: Vec<HolderId> = account.ancestry(id).collect();
        let link = |&id: &HolderId| {
            let Holder { step, type_name, bytes, .. } = &account.holders[id as usize];
            ChainLink { step: step.clone(), type_name: type_name.clone(), bytes: *bytes }
        };
        Self {
            chain: ancestry.iter().rev().map(link).collect(),
            ancestry,
            path: account.path(id),
            type_name: holder.type_name.clone(),
            origin: holder.origin,
            bytes: holder.bytes,
            exclusive: holder.exclusive,
            parts,
            second_path: holder.second_path.clone(),
            others_alike: alike(account, id).count() - 1,
            chain_step: holder.chain_step.clone(),
            inside: package_around(account, id),
        }
    }

    /// Whether one of two holders in the same account is, or contains, the other.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.ancestry.ends_with(&other.ancestry) || other.ancestry.ends_with(&self.ancestry)
    }

    pub fn is_sole_keeper(&self) -> bool {
        self.exclusive >= self.bytes - self.bytes / 20
    }

    pub fn is_container(&self) -> bool {
        CONTAINER_TYPES.iter().any(|name| self.type_name.ends_with(name))
    }
}

fn package_around(account: &Account, id: HolderId) -> Option<(Package, Option<String>)> {
    let holder = &account.holders[id as usize];
    if holder.origin == Origin::User && !is_pile(holder) {
        return None;
    }
    let mut ancestry = account.ancestry(id).map(|above| &account.holders[above as usize]);
    // A library's variable is that library's affair, whatever types it is made of.
    let owner = if holder.origin == Origin::User { ancestry.find(|it| it.package.is_some()) } else { ancestry.last() }?;
    Some((owner.package.clone()?, owner.parent.map(|_| owner.type_name.clone())))
}

/// Whether it is a collection of many objects, and not a table or an array that has objects in its cells.
pub fn is_pile(holder: &Holder) -> bool {
    let has_many = holder.entries.as_ref().is_some_and(|(_, count)| *count >= FEWEST_PILED_ENTRIES);
    (has_many && !holder.type_name.ends_with("ndarray")) || holder.chain_step.is_some()
}

/// A holder that a user would not know is named by the table that it is a part of.
pub fn as_users_know_it(account: &Account, id: HolderId) -> HolderId {
    if is_pile(&account.holders[id as usize]) {
        return id;
    }
    let is_table = |&above: &HolderId| INDIVISIBLE_TYPES.contains(&account.holders[above as usize].type_name.as_str());
    account.ancestry(id).filter(is_table).last().unwrap_or(id)
}

pub fn is_mostly_saved_for_backward(holder: &Holder) -> bool {
    holder.saved_for_backward > holder.bytes / 2
}

pub fn is_mostly_kept_by_views(holder: &Holder) -> bool {
    holder.kept_by_views > holder.bytes / 2
}

pub fn is_mostly_native(holder: &Holder) -> bool {
    holder.contents.first().is_some_and(|(name, _)| name == NATIVE_BLOCKS)
}

pub fn children(account: &Account, parent: Option<HolderId>) -> impl Iterator<Item = (HolderId, &Holder)> {
    (0..).zip(&account.holders).filter(move |(_, holder)| holder.parent == parent)
}

/// Goes down from `start` for as long as one part has `share` of its `weight`.
fn narrowed(account: &Account, start: HolderId, share: f64, weight: impl Fn(HolderId) -> u64) -> HolderId {
    let least = share * weight(start) as f64;
    let mut current = start;
    while let Some((child, _)) = children(account, Some(current)).find(|&(child, _)| weight(child) as f64 >= least) {
        current = child;
    }
    as_users_know_it(account, spread_pile(account, current, share, weight))
}

/// A holder, and if it is a pile, the others below the same variable that have the same last step and entries.
pub fn alike(account: &Account, id: HolderId) -> impl Iterator<Item = HolderId> {
    let kind = |id: HolderId| {
        let holder = &account.holders[id as usize];
        (&holder.step, &holder.type_name, holder.entries.as_ref().map(|(name, _)| name))
    };
    let variable = |id: HolderId| account.ancestry(id).find(|&above| account.ancestry(above).count() <= 2);
    let is_pile = is_pile(&account.holders[id as usize]);
    let is_alike = move |other| is_pile && kind(other) == kind(id) && variable(other) == variable(id);
    (0..account.holders.len() as HolderId).filter(move |&other| other == id || is_alike(other))
}

/// A few piles of one kind may share most of the `weight` of `start`. This gives the largest, or else `start`.
pub fn spread_pile(account: &Account, start: HolderId, share: f64, weight: impl Fn(HolderId) -> u64) -> HolderId {
    if is_pile(&account.holders[start as usize]) {
        return start;
    }
    let is_below = |id: &HolderId| account.ancestry(*id).any(|above| above == start);
    let piles = (start..account.holders.len() as HolderId).filter(|&id| is_pile(&account.holders[id as usize]));
    // Of equal ones, the first by its path, so that every run names the same.
    let largest = piles.filter(is_below).max_by_key(|&id| (weight(id) >> 16, Reverse(account.path(id))));
    let together = |id: HolderId| alike(account, id).filter(is_below).map(&weight).sum::<u64>() as f64;
    largest.filter(|&id| together(id) >= share * weight(start) as f64).unwrap_or(start)
}

/// The holder of most of what these stacks allocated.
pub fn holder_of(account: &Account, stacks: &[StackId]) -> Option<HolderId> {
    let stacks: FxHashSet<_> = stacks.iter().collect();
    let mut weights = vec![0u64; account.holders.len()];
    for (_, holder, bytes) in account.links.iter().filter(|(stack, ..)| stacks.contains(stack)) {
        for id in account.ancestry(*holder) {
            weights[id as usize] = weights[id as usize].saturating_add(*bytes);
        }
    }
    let weight = |id: HolderId| weights[id as usize];
    let heaviest_below =
        |parent| children(account, parent).map(|(id, _)| id).filter(|&id| weight(id) > 0).max_by_key(|&id| weight(id));
    let top = heaviest_below(None)?;
    // A module is no answer if one of its variables will do.
    match heaviest_below(Some(top)) {
        Some(variable) if weight(variable) as f64 >= LINK_SHARE * weight(top) as f64 => {
            Some(narrowed(account, variable, DOMINANT_LINK_SHARE, weight))
        }
        _ => Some(top),
    }
}

/// The variables whose `weight` is at least `least`, each narrowed down to the part that has most of it.
pub fn large_variables(account: &Account, least: f64, weight: fn(&Holder) -> u64) -> Vec<HolderId> {
    let mut large = Vec::new();
    for (top, _) in children(account, None).filter(|(_, top)| top.origin.is_named()) {
        for (id, _) in children(account, Some(top)).filter(|(_, variable)| weight(variable) as f64 >= least) {
            large.push(narrowed(account, id, DOMINANT_PART_SHARE, |id| weight(&account.holders[id as usize])));
        }
    }
    large
}

pub fn largest_reservation(account: &Account) -> Option<HolderId> {
    let reservations = large_variables(account, SMALLEST_HOLDING, |holder| holder.reserved);
    reservations.into_iter().max_by_key(|&id| account.holders[id as usize].reserved)
}

/// Up to three, largest first.
pub fn largest_variables(account: &Account) -> Vec<HolderEvidence> {
    let mut ids = large_variables(account, (HOLDING_SHARE * account.total() as f64).max(1.0), |holder| holder.bytes);
    ids.sort_by_key(|&id| Reverse(account.holders[id as usize].bytes));
    ids.into_iter().take(3).map(|id| HolderEvidence::new(account, id)).collect()
}

/// The paths and bytes of the largest variables, and of what has none. They are not narrowed down, so that each keeps
/// its name from one account to the next, and none lies inside another.
pub fn largest_holders(account: &Account, count: usize) -> Vec<(String, u64)> {
    let is_module = |holder: &Holder| holder.parent.is_none() && holder.origin.is_named();
    let is_listed =
        |holder: &Holder| holder.parent.map_or(!is_module(holder), |id| is_module(&account.holders[id as usize]));
    let mut listed: Vec<_> = (0..).zip(&account.holders).filter(|(_, it)| it.bytes > 0 && is_listed(it)).collect();
    listed.sort_by_key(|(_, holder)| Reverse(holder.bytes));
    listed.into_iter().take(count).map(|(id, holder)| (account.path(id), holder.bytes)).collect()
}
