//! The largest arrays of NumPy and JAX, by name, shape and type.

use super::names::Namer;
use super::tensors::full_name;
use super::tree::HolderTree;
use crate::heap::blocks::BlockId;
use crate::heap::objects::arrays::{Dimensions, is_of_jax, of_jax, of_numpy};
use crate::heap::objects::{MemberReader, Shape};
use crate::recording::NamedArray;
use std::cmp::Reverse;

const MOST_LISTED: usize = 64;
const SMALLEST_LISTED: u64 = 1 << 20;

/// `heavy` has the blocks that hold much, each with its bytes. What is part of one of the `tables` is left out.
pub fn named(
    tree: &HolderTree,
    heavy: impl Iterator<Item = (BlockId, u64)>,
    tables: &[BlockId],
    namer: &mut Namer,
) -> Vec<NamedArray> {
    let graph = tree.graph;
    let objects = MemberReader::new(graph.memory, graph.layout());
    let is_of_numpy = |id: BlockId| graph.shape_of(id) == Some(Shape::Array);
    let is_array = |id: BlockId| is_of_numpy(id) || graph.type_of(id).is_some_and(is_of_jax);
    let mut found = Vec::new();
    for (id, held) in heavy.filter(|&(id, held)| held >= SMALLEST_LISTED && is_array(id)) {
        // After `x = np.arange(n).reshape(...)`, the user knows the view and not its base.
        if tree.parent_block(id).is_some_and(is_array) || tree.path_up(id).any(|above| tables.contains(&above)) {
            continue;
        }
        let address = graph.address(id);
        let dimensions = if is_of_numpy(id) { of_numpy(&objects, address) } else { of_jax(&objects, address) };
        // An array whose data is on a GPU, or has been deleted, may still lead to something else.
        let Some(Dimensions { shape, dtype, bytes }) = dimensions.filter(|it| is_of_numpy(id) || it.bytes / 2 <= held)
        else {
            continue;
        };
        let Some(name) = full_name(namer, id).filter(|_| bytes >= SMALLEST_LISTED) else { continue };
        let kind = graph.type_of(id).map_or(String::new(), |class| class.name.clone());
        found.push(NamedArray { name, kind, dtype, shape, bytes });
    }
    found.sort_by_key(|array| Reverse(array.bytes));
    found.truncate(MOST_LISTED);
    found
}
