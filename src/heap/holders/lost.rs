//! Sorts out what no root leads to: lost references, lost blocks, and cycles that the collector cannot see.
//!
//! A heap that changes while it is read leaves blocks without a holder too. So nothing is called lost unless there are
//! many of its kind, and `pointer_search.rs` has found no pointer to them.

use super::pointer_search;
use super::tree::HolderTree;
use crate::heap::blocks::BlockId;
use crate::heap::graph::{BlockKind, Graph, U24};
use crate::heap::objects::Shape;
use crate::pyframes::layout::fixed::body;
use crate::recording::Origin;
use crate::remote::Memory;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// A leak loses many roots, while a container that has moved leaves one.
const FEWEST_ROOTS: usize = 16;
const SMALLEST_LOSS: u64 = 64 << 10;
const MOST_KINDS: usize = 8;
/// Where fewer than one root in this many has a pointer, those pointers are taken to be stale.
const MOST_STALE: usize = 20;

/// Puts the blocks that none of the remaining ones points to, with all that they lead to, into `group`.
/// `garbage` is reserved for later, and so is what only it points to.
pub fn claim_unreferenced(tree: &mut HolderTree, group: usize, garbage: &[BlockId]) {
    let graph = tree.graph;
    let remaining: Vec<BlockId> = graph.ids().filter(|&id| tree.is_unclaimed(id)).collect();
    let mut is_referenced = vec![false; graph.kinds.len()];
    for &from in graph.cancellation.cut(remaining.iter().chain(garbage)) {
        for to in graph.edges(from).iter().copied().chain(graph.interior_edges(from)) {
            is_referenced[to as usize] |= to != from;
        }
    }
    // Objects come first, because a word in a native block may be stale.
    for wants_objects in [true, false] {
        for &id in graph.cancellation.cut(&remaining) {
            if !is_referenced[id as usize] && graph.type_of(id).is_some() == wants_objects {
                tree.add_root(group, "", id);
                tree.spread_new(|_, _, _| true);
            }
        }
    }
}

/// Claims the cycles that pass through an object which the collector cannot look into, in a group for each such type.
/// `garbage` are the reserved objects whose counts are wholly explained by each other.
pub fn claim_hidden_cycles(tree: &mut HolderTree, garbage: &[BlockId]) {
    let graph = tree.graph;
    let is_left = |tree: &HolderTree, id: BlockId| tree.parent(id).is_none() && graph.kind(id) != BlockKind::Free;
    let is_opaque = |id: BlockId| graph.type_of(id).is_some_and(|class| !class.has_gc());
    let unclaimed = graph.ids().filter(|&id| tree.is_unclaimed(id));
    let suspects = garbage.iter().copied().chain(unclaimed).filter(|&id| is_opaque(id) && !graph.edges(id).is_empty());

    let mut reached = DiGraph::<BlockId, ()>::default();
    let mut nodes: FxHashMap<BlockId, NodeIndex> = suspects.map(|id| (id, reached.add_node(id))).collect();
    let mut next = 0;
    while next < reached.node_count() && !graph.cancellation.is_set() {
        let from = NodeIndex::new(next);
        for &id in graph.edges(reached[from]).iter().filter(|&&id| is_left(tree, id)) {
            let to = *nodes.entry(id).or_insert_with(|| reached.add_node(id));
            reached.add_edge(from, to, ());
        }
        next += 1;
    }

    let mut groups = FxHashMap::<U24, usize>::default();
    // Outer cycles come first, so that they hold those inside them.
    for cycle in kosaraju_scc(&reached).into_iter().rev() {
        let objects: Vec<BlockId> =
            cycle.into_iter().map(|node| reached[node]).filter(|&id| graph.type_of(id).is_some()).collect();
        // An object and a native block that points back to it are no cycle of counted references.
        let Some(&hider) = objects.iter().find(|&&id| objects.len() > 1 && is_opaque(id) && is_left(tree, id)) else {
            continue;
        };
        let BlockKind::Object(class) = graph.kind(hider) else { continue };
        let group = *groups.entry(class).or_insert_with(|| add_group(tree, Origin::HiddenCycles, Some(class)));
        tree.release(hider);
        tree.add_root(group, "", hider);
        claim_with_garbage(tree, hider);
    }
}

/// The commonest type of an extension's that has references within the garbage. If its `tp_traverse` leaves one of
/// them out, the collector cannot see the cycle.
pub fn extension_type_among(graph: &Graph, garbage: &[BlockId]) -> Option<U24> {
    let mut counts = FxHashMap::<U24, usize>::default();
    for &id in graph.cancellation.cut(garbage) {
        if let (BlockKind::Object(class), Some(Shape::Other)) = (graph.kind(id), graph.shape_of(id))
            && graph.edges(id).iter().any(|to| garbage.binary_search(to).is_ok())
        {
            *counts.entry(class).or_default() += 1;
        }
    }
    let is_of_extension = |class: U24| {
        let offset = graph.layout().header() + body::TYPE_DEALLOCATOR;
        let library = graph.reader().modules.find(graph.memory.peek(graph.types[class.get()].address, offset));
        library
            .is_some_and(|it| it.id != graph.runtime.module.id && !it.path.to_string_lossy().contains("/lib-dynload/"))
    };
    counts
        .into_iter()
        .filter(|&(class, _)| is_of_extension(class))
        .max_by_key(|&(_, count)| count)
        .map(|(class, _)| class)
}

/// Claims all that a root leads to, whether or not it was reserved.
fn claim_with_garbage(tree: &mut HolderTree, root: BlockId) {
    let graph = tree.graph;
    let mut pending = vec![root];
    while let Some(from) = pending.pop() {
        for &to in graph.edges(from) {
            tree.release(to);
            if tree.is_unclaimed(to) {
                tree.adopt(from, to);
                pending.push(to);
            }
        }
    }
}

fn add_group(tree: &mut HolderTree, origin: Origin, class: Option<U24>) -> usize {
    let type_name = class.map_or("", |class| &tree.graph.types[class.get()].name);
    let name = match origin {
        Origin::HiddenCycles => format!("[cycles hidden by {type_name}]"),
        Origin::LostReferences => format!("[lost references to {type_name}]"),
        _ => "[lost native blocks]".into(),
    };
    let group = tree.add_group(name, origin, true);
    tree.groups[group].class = class;
    group
}

/// Roots of one type, or native ones.
struct Suspects {
    class: Option<U24>,
    roots: Vec<BlockId>,
    bytes: u64,
}

/// Moves those roots of `group` that are really lost into groups of their own. They are in the tree from `start` on.
pub fn separate(tree: &mut HolderTree, group: usize, start: usize) {
    let suspects = suspects(tree, group, start);
    if suspects.is_empty() {
        return;
    }
    let kinds: Vec<&[BlockId]> = suspects.iter().map(|it| it.roots.as_slice()).collect();
    let Some(outcome) = pointer_search::run(tree, &kinds) else { return };
    for (Suspects { class, mut roots, .. }, are_lost) in suspects.into_iter().zip(outcome.are_lost) {
        // An object's count tells that it was freed, and a native block has none.
        if are_lost && class.is_none() {
            roots = tree.graph.cancellation.cut(roots).filter(|&id| !tree.graph.is_free_now(id)).collect();
        }
        let unreferenced: Vec<BlockId> = roots.iter().copied().filter(|id| !outcome.referenced.contains(id)).collect();
        if !are_lost || unreferenced.len() < FEWEST_ROOTS {
            continue;
        }
        let are_stale = roots.len() - unreferenced.len() < roots.len() / MOST_STALE;
        let origin = if class.is_some() { Origin::LostReferences } else { Origin::LostBlocks };
        let group = add_group(tree, origin, class);
        tree.move_roots(if are_stale { &roots } else { &unreferenced }, group);
    }
}

fn suspects(tree: &HolderTree, group: usize, start: usize) -> Vec<Suspects> {
    let graph: &Graph = tree.graph;
    let mut weights = vec![0u32; graph.kinds.len()];
    let mut by_class = FxHashMap::<Option<U24>, Vec<BlockId>>::default();
    for &id in graph.cancellation.cut(tree.order[start..].iter().rev()) {
        let own = graph.resident(graph.blocks.run_of(id), id).try_into().unwrap_or(u32::MAX);
        weights[id as usize] = weights[id as usize].saturating_add(own);
        if let Some(parent) = tree.parent_block(id) {
            weights[parent as usize] = weights[parent as usize].saturating_add(weights[id as usize]);
        } else if tree.group_of_root(id).is_some_and(|own| own.name == tree.groups[group].name) {
            match graph.kind(id) {
                BlockKind::Object(class) => by_class.entry(Some(class)).or_default().push(id),
                BlockKind::Raw if graph.is_from_malloc(id) => by_class.entry(None).or_default().push(id),
                _ => {}
            }
        }
    }

    let weight = |id: &BlockId| u64::from(weights[*id as usize]);
    let mut all = Vec::new();
    for (class, mut roots) in by_class {
        // One that outweighs the others together is something else, such as a table whose owner was missed.
        let total: u64 = roots.iter().map(weight).sum();
        roots.retain(|id| weight(id) <= total / 2);
        let bytes = roots.iter().map(weight).sum();
        if roots.len() >= FEWEST_ROOTS && bytes >= SMALLEST_LOSS {
            all.push(Suspects { class, roots, bytes });
        }
    }
    all.sort_by_key(|it| Reverse(it.bytes));
    all.truncate(MOST_KINDS);
    all
}
