//! Follows pointers through blocks that are newer than the graph. The head of a growing chain is always such a block,
//! and without this the whole chain would seem to have no holder.

use super::tree::{EdgeRank, HolderTree, StandIn};
use crate::heap::blocks::BlockId;
use crate::heap::graph::{BlockKind, Graph, PointerToNewBlock};
use crate::remote::memory::Paged;
use rustc_hash::FxHashSet;

/// The budget for one account, in blocks read. So many pointers count as one more.
const MOST_READS: usize = 100_000;
const POINTERS_PER_READ: usize = 256;
const MOST_POINTERS_IN_LINK: usize = 16;
/// What one round claims may have such pointers of its own.
const MOST_ROUNDS: usize = 3;

pub struct NewBlocks {
    seen: FxHashSet<(u64, bool)>,
    reads_left: usize,
}

/// The native blocks that point to where `malloc` has put another block since. Each is to be read again.
fn outdated_blocks(graph: &Graph) -> Vec<PointerToNewBlock> {
    if graph.is_unchanged() {
        return Vec::new();
    }
    let native = graph.ids().filter(|&id| graph.kind(id) == BlockKind::Raw);
    let edges = native.flat_map(|from| graph.edges(from).iter().map(move |&to| (from, to)));
    let to_objects = edges.filter(|&(_, to)| graph.type_of(to).is_some());
    let doubtful = to_objects.chain(graph.loose.interior.iter().copied()).filter(|&(_, to)| graph.is_from_malloc(to));
    let mut outdated: Vec<_> = doubtful.take(MOST_READS).filter(|&(from, _)| graph.is_from_malloc(from)).collect();
    // In the order of the targets, each page is read once.
    outdated.sort_unstable_by_key(|&(_, to)| to);
    let memory = Paged::keeping(4, *graph.reader());
    outdated.retain(|&(_, to)| graph.is_replaced_in(&memory, to));
    outdated.sort_unstable();
    outdated
        .into_iter()
        .map(|(from, _)| PointerToNewBlock { from, slot: u16::MAX, address: graph.address(from) })
        .collect()
}

impl NewBlocks {
    pub fn new() -> Self {
        Self { seen: FxHashSet::default(), reads_left: MOST_READS }
    }

    /// Claims what the blocks that have holders lead to in this way, along edges up to the rank `most`.
    pub fn follow(&mut self, tree: &mut HolderTree, most: EdgeRank) {
        let graph = tree.graph;
        let outdated = if most == EdgeRank::Doubtful { outdated_blocks(graph) } else { Vec::new() };
        for _ in 0..MOST_ROUNDS {
            let claimed_before = tree.order.len();
            for pointer in graph.cancellation.cut(graph.loose.to_new_blocks.iter().chain(&outdated)) {
                let is_of_python = graph.kind(pointer.from).part().is_some();
                if tree.parent(pointer.from).is_none() || (most < EdgeRank::Doubtful && !is_of_python) {
                    continue;
                }
                let Some((kind, found)) = self.older_blocks_behind(tree, pointer.address, most) else { continue };
                let mut parent = pointer.from;
                for id in found {
                    if !tree.is_unclaimed(id) {
                        continue;
                    }
                    tree.adopt(parent, id);
                    // The first takes the new object's place, and so gets its name.
                    if let (BlockKind::Object(_), Some(slot)) = (kind, graph.slot_address(parent, pointer.slot))
                        && parent == pointer.from
                    {
                        tree.stand_ins.insert(id, StandIn { slot, kind });
                        parent = id;
                    }
                    tree.spread_new(|tree, from, to| tree.rank(from, to) <= most);
                }
            }
            let claimed = tree.order.len() - claimed_before;
            log::debug!(
                "new blocks led to {claimed} older ones, from {} pointers, with {} reads left",
                graph.loose.to_new_blocks.len(),
                self.reads_left
            );
            if claimed == 0 {
                break;
            }
        }
    }

    /// What the new block at `start` is, and the blocks without a holder that it leads to, those of its own kind first.
    pub fn older_blocks_behind(
        &mut self,
        tree: &HolderTree,
        start: u64,
        most: EdgeRank,
    ) -> Option<(BlockKind, Vec<BlockId>)> {
        let graph = tree.graph;
        let mut first_kind = None;
        let mut found = Vec::new();
        let mut pending = vec![start];
        while let Some(address) = pending.pop()
            && self.reads_left > 0
        {
            // Native blocks are left for the round that trusts their words.
            let wants_native = most == EdgeRank::Doubtful;
            if !self.seen.insert((address, wants_native)) {
                continue;
            }
            self.reads_left -= 1;
            let Some(block) = graph.read_new_block(address, wants_native) else { continue };
            first_kind.get_or_insert(block.kind);
            self.reads_left = self.reads_left.saturating_sub(block.pointers.len() / POINTERS_PER_READ);
            let may_be_link = block.kind != BlockKind::Raw && block.pointers.len() <= MOST_POINTERS_IN_LINK;
            for pointer in block.pointers {
                match graph.resolve(pointer).or_else(|| graph.resolve_interior(pointer)) {
                    // The first new links of a chain take the blocks of what were temporaries when the graph was read.
                    _ if may_be_link && graph.is_reused_for_object(pointer) => pending.push(pointer),
                    Some(id) if block.kind == BlockKind::Raw && graph.is_from_malloc(id) && graph.is_replaced(id) => {
                        pending.push(pointer)
                    }
                    Some(id) if tree.is_unclaimed(id) => found.push(id),
                    // In an object, anything but an exact pointer is a number.
                    None if block.kind != BlockKind::Raw && !pointer.is_multiple_of(16) => {}
                    None if graph.may_be_new_block(pointer) => pending.push(pointer),
                    _ => {}
                }
            }
        }
        found.sort_by_key(|&id| Some(graph.kind(id)) != first_kind);
        Some((first_kind?, found))
    }
}
