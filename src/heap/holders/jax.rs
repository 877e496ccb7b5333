//! Gives JAX's arrays their data. The C++ objects in between change with every release, and their unused words are
//! stale pointers to other arrays. So a way to the data must end at its size, and the way that most arrays have wins.

use super::tables::objects_of;
use super::tree::HolderTree;
use crate::heap::blocks::BlockId;
use crate::heap::graph::{BlockKind, Graph};
use crate::heap::objects::MemberReader;
use crate::heap::objects::arrays::{is_of_jax, of_jax};
use crate::remote::Memory;
use crate::remote::memory::words;
use crate::torch::class_name;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;

const MOST_ARRAYS: usize = 10_000;
/// Smaller data is left to the search by pointers.
const SMALLEST_DATA: u64 = 16 << 10;
const LARGEST_STRUCTURE: u64 = 512;
const MOST_STRUCTURES: usize = 200;
const LONGEST_WAY: usize = 7;
/// What many arrays share, and so leads to the data of others.
const SHARED_CLASSES: [&str; 4] = ["Client", "DeviceE", "MemorySpace", "Sharding"];

/// Which word of each structure leads to the next.
type Way = Vec<u8>;

pub fn claim_data(tree: &mut HolderTree) {
    let graph = tree.graph;
    let objects = MemberReader::new(graph.memory, graph.layout());
    let (mut found, mut uses) = (Vec::new(), FxHashMap::<Way, usize>::default());
    for array in graph.cancellation.cut(objects_of(tree, is_of_jax, MOST_ARRAYS)) {
        let size = of_jax(&objects, graph.address(array)).map(|it| it.bytes).filter(|&size| size >= SMALLEST_DATA);
        for (way, data) in size.into_iter().flat_map(|size| ways_to_data(graph, array, size)) {
            *uses.entry(way.clone()).or_default() += 1;
            found.push((way, array, data));
        }
    }
    found.sort_by_key(|(way, ..)| Reverse(uses[way]));
    let mut served = FxHashSet::default();
    for (_, array, data) in found {
        if tree.is_unclaimed(data) && served.insert(array) {
            tree.adopt(array, data);
        }
    }
}

/// The blocks whose addresses are stored with this size behind them, nearest first.
fn ways_to_data(graph: &Graph, array: BlockId, size: u64) -> Vec<(Way, BlockId)> {
    let (mut structures, mut found) = (vec![(Way::new(), array)], Vec::new());
    for index in 0..MOST_STRUCTURES {
        let Some((way, structure)) = structures.get(index).cloned() else { break };
        let fields = words_of(graph, structure);
        for (place, &pointer) in fields.iter().enumerate() {
            let Some((id, _)) = graph.blocks.containing(pointer) else { continue };
            let longer = [&way[..], &[place as u8]].concat();
            if fields.get(place + 1) == Some(&size) && graph.blocks.run_of(id).stride >= size {
                found.push((longer, id));
            } else if graph.kind(id) == BlockKind::Raw && id != structure && may_lead_on(graph, &longer, pointer) {
                structures.push((longer, id));
            }
        }
    }
    found
}

/// Every way starts with a `PjRtArray` and its buffer.
fn may_lead_on(graph: &Graph, way: &Way, pointer: u64) -> bool {
    let table = Some(graph.memory.peek(pointer, 0)).filter(|&table| graph.is_static(table));
    let class = table.and_then(|table| class_name(graph.memory, table)).unwrap_or_default();
    match way.len() {
        1 => class.ends_with("PjRtArrayE"),
        2 => class.contains("PjRt") && class.contains("Buffer"),
        length => length < LONGEST_WAY && !SHARED_CLASSES.iter().any(|part| class.contains(part)),
    }
}

/// Empty for a block that is too large to be a structure.
fn words_of(graph: &Graph, id: BlockId) -> Vec<u64> {
    let block = graph.blocks.usable(id);
    let size = Some(block.end - block.start).filter(|&size| size <= LARGEST_STRUCTURE).unwrap_or(0);
    words(&graph.memory.read_up_to(block.start, size as usize)).collect()
}
