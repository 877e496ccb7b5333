//! What the tree knows beyond the graph: where paths start, and which references count. A saved heap takes this
//! along, so that its reader finds the sizes that we find.

use super::outline::Outline;
use super::tree::{EdgeRank, HolderTree, Parent, Root};
use crate::heap::blocks::BlockId;
use crate::heap::graph::BlockKind;
use crate::heap::objects::Shape;
use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;

/// A module, a function's frames, or a name in brackets.
#[derive(Default)]
pub struct RootGroup {
    pub name: String,
    pub variables: Vec<(String, BlockId)>,
    pub nameless: Vec<BlockId>,
}

/// Edges are numbered as in the graph, block by block.
pub struct Retention {
    pub groups: Vec<RootGroup>,
    /// The blocks that have a holder.
    pub held: FixedBitSet,
    /// The edges from a block to one whose path leads through it.
    pub on_paths: FixedBitSet,
    /// The edges that are not taken to keep their targets alive.
    pub uncounted: FixedBitSet,
    /// Sorted pairs of a parent and a child between which the graph has no edge.
    pub adoptions: Vec<(BlockId, BlockId)>,
    pub former_buffers: FxHashMap<BlockId, BlockKind>,
}

impl Retention {
    pub(super) fn of(mut tree: HolderTree, outline: &Outline) -> Self {
        // This makes room for all that follows.
        tree.order = Vec::new();
        let graph = tree.graph;
        let per_block = || FixedBitSet::with_capacity(graph.kinds.len());
        let per_edge = || FixedBitSet::with_capacity(graph.edge_count());
        let (mut on_paths, mut uncounted, mut linked) = (per_edge(), per_edge(), per_block());
        let edges = graph.ids().flat_map(|from| graph.edges(from).iter().map(move |&to| (from, to)));
        for (edge, (from, to)) in edges.enumerate() {
            if tree.parent_block(to) == Some(from) {
                on_paths.insert(edge);
                linked.insert(to as usize);
            } else if !counts(&tree, outline, from, to) {
                uncounted.insert(edge);
            }
        }

        let named = |name: &str| RootGroup { name: name.into(), ..RootGroup::default() };
        let mut groups: Vec<_> = tree.groups.iter().map(|group| named(&group.name)).collect();
        let mut add_root = |root: &Root, id| match root.step.trim_start_matches('.') {
            "" => groups[root.group].nameless.push(id),
            name => groups[root.group].variables.push((name.into(), id)),
        };
        let (mut held, mut adoptions) = (per_block(), Vec::new());
        for id in graph.ids() {
            match tree.parent(id) {
                None => continue,
                Some(Parent::Root(root)) => add_root(root, id),
                Some(Parent::Block(parent)) if !linked[id as usize] => adoptions.push((parent, id)),
                Some(Parent::Block(_)) => {}
            }
            held.insert(id as usize);
        }
        for root in tree.shared.iter().filter(|root| held[root.first as usize] && !is_module(&tree, root.first)) {
            add_root(root, root.first);
        }
        groups.retain(|group| !group.variables.is_empty() || !group.nameless.is_empty());
        adoptions.sort_unstable();
        Self { groups, held, on_paths, uncounted, adoptions, former_buffers: tree.former_buffers }
    }
}

/// As in `dominators.rs`. Beyond that, a local variable's object shows its other holders, and garbage its cycles.
fn counts(tree: &HolderTree, outline: &Outline, from: BlockId, to: BlockId) -> bool {
    let is_sure = outline.is_live(from) || outline.holder_of(from) == outline.holder_of(to);
    is_sure && tree.rank(from, to) < EdgeRank::Autograd && !is_module(tree, to)
}

/// Whether it is an imported module, or the dictionary of one.
fn is_module(tree: &HolderTree, id: BlockId) -> bool {
    let is_imported = |id| tree.graph.shape_of(id) == Some(Shape::Module) && tree.parent_block(id).is_none();
    is_imported(id) || (tree.graph.shape_of(id) == Some(Shape::Dict) && tree.parent_block(id).is_some_and(is_imported))
}
