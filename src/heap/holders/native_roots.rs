//! The roots in native code. Any word there may be a pointer, and any pointer may be stale.

use super::new_blocks::NewBlocks;
use super::tree::{EdgeRank, HolderTree, IN_NATIVE_OWNER};
use crate::heap::blocks::BlockId;
use crate::heap::graph::{BlockKind, Graph};
use crate::recording::{ONNX_ARENA, Origin};
use crate::remote::memory::Window;
use crate::remote::memory::ranges::Ranges;
use std::ops::Range;

const ADDRESS_LIMIT: u64 = 1 << 57;
/// A larger block is data.
const LARGEST_STRUCTURE: u64 = 64 << 10;
/// A pool has its memory behind one table.
const DEEPEST_IN_POOL: usize = 2;

#[derive(Default)]
struct NativePointers {
    exact: Vec<BlockId>,
    interior: Vec<BlockId>,
    to_new_blocks: Vec<u64>,
}

/// The words in these ranges that may lead to a block.
fn pointers_in(graph: &Graph, ranges: impl Iterator<Item = Range<u64>>) -> NativePointers {
    let mut window = Window::new(graph.reader(), graph.cancellation);
    let mut found = NativePointers::default();
    for range in ranges {
        window.scan(range, &graph.footprint().anonymous, |_, word| {
            if word >= ADDRESS_LIMIT || !graph.may_be_address(word) {
                return;
            }
            if let Some(id) = graph.resolve(word) {
                found.exact.push(id);
            } else if !graph.is_outside_heaps(word) {
                match graph.resolve_interior(word) {
                    Some(id) => found.interior.push(id),
                    None if graph.may_be_new_block(word) => found.to_new_blocks.push(word),
                    None => {}
                }
            }
        });
    }
    found
}

/// Whether a pool's memory is in use is unknown, so no variable that leads there may count as its holder.
pub fn add_pools(tree: &mut HolderTree) {
    let graph = tree.graph;
    if graph.pools.is_empty() {
        return;
    }
    let group = tree.add_group(ONNX_ARENA.into(), Origin::Native, true);
    for &id in &graph.pools {
        tree.add_root(group, "", id);
    }
    tree.spread_new(|tree, from, to| {
        graph.kind(to) == BlockKind::Raw
            && tree.path_up(from).take(DEEPEST_IN_POOL).any(|above| graph.pools.contains(&above))
    });
}

/// Objects that are known to own native memory get it before the libraries, whose stale pointers would take it.
/// The libraries' own structures are kept from them, so that a stale pointer of theirs leads no further.
fn spread_from_native_owners(tree: &mut HolderTree, of_libraries: impl Iterator<Item = BlockId>) {
    let graph = tree.graph;
    if !graph.types.iter().any(|class| class.owns_native_data) {
        return;
    }
    let is_structure = |id: &BlockId| graph.blocks.run_of(*id).stride <= LARGEST_STRUCTURE && tree.is_unclaimed(*id);
    let structures: Vec<BlockId> = of_libraries.filter(is_structure).collect();
    for &id in &structures {
        tree.reserve(id);
    }
    tree.spread_where(|tree, from, to| {
        tree.marks[from as usize].flags & IN_NATIVE_OWNER != 0 && graph.kind(to) == BlockKind::Raw
    });
    for id in structures {
        tree.release(id);
    }
}

/// Libraries' variables, and threads' stacks. `replace_buffers` is called once libraries have their native blocks.
pub fn add(
    tree: &mut HolderTree,
    stacks: &Ranges,
    new_blocks: &mut NewBlocks,
    replace_buffers: impl FnOnce(&mut HolderTree),
) {
    let graph = tree.graph;
    let mut roots = Vec::new();
    for module in graph.reader().modules.iter() {
        let name = if module.id == graph.runtime.module.id {
            "[the interpreter]".into()
        } else {
            format!("[variables of {}]", module.name())
        };
        let group = tree.add_group(name, Origin::Native, true);
        tree.groups[group].file = Some(module.path.to_string_lossy().into_owned());
        roots.push((group, pointers_in(graph, module.data_ranges())));
    }
    spread_from_native_owners(tree, roots.iter().flat_map(|(_, pointers)| &pointers.exact).copied());
    // Libraries get their own native structures first, so that no object's stale pointer can claim those.
    let is_native = |id: BlockId| graph.kind(id) == BlockKind::Raw;
    for (group, pointers) in &roots {
        for &id in pointers.exact.iter().filter(|&&id| is_native(id)) {
            tree.add_root(*group, "", id);
        }
    }
    tree.spread_new(|_, _, to| is_native(to));
    replace_buffers(tree);
    tree.spread(EdgeRank::Doubtful);
    // A word of a native block may lead into a long chain by chance, so the objects' own pointers get there first.
    for most in [EdgeRank::Owned, EdgeRank::Doubtful] {
        tree.spread_through_interior_pointers(most);
        new_blocks.follow(tree, EdgeRank::Doubtful);
    }

    let calls = tree.add_group("[native calls in progress]".into(), Origin::Native, true);
    // Stacks are full of stale words, so only their exact pointers count.
    roots.push((calls, NativePointers { exact: pointers_in(graph, stacks.iter()).exact, ..NativePointers::default() }));
    for (group, pointers) in roots {
        let mut ids = [pointers.exact, pointers.interior].concat();
        for address in pointers.to_new_blocks {
            if let Some((_, older)) = new_blocks.older_blocks_behind(tree, address, EdgeRank::Doubtful) {
                ids.extend(older);
            }
        }
        for id in ids {
            tree.add_root(group, "", id);
        }
        tree.spread_new(|_, _, _| true);
    }
    new_blocks.follow(tree, EdgeRank::Doubtful);
}
