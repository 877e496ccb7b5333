//! What keeps each block alive, and the totals by holder and by type.
//!
//! `roots.rs` grows the tree that gives each block one path. `outline.rs` picks the few paths that are worth showing,
//! `names.rs` spells them, `dominators.rs` tells what each holds alone, and `totals.rs` adds up the bytes.

mod arrays;
mod buffers;
mod concurrency;
mod contents;
mod dominators;
mod entries;
mod fields;
mod garbage;
mod interpreter;
mod jax;
mod links;
mod lost;
mod modules;
mod names;
mod native_roots;
mod new_blocks;
mod notebook;
mod outline;
mod pointer_search;
mod retention;
mod root_rescan;
mod roots;
mod second_paths;
mod tables;
mod tensors;
mod totals;
mod training;
mod tree;

pub use fields::field_step;
pub use names::LONGEST_KEY;
pub use retention::Retention;

use super::blocks::BlockId;
use super::graph::{BlockKind, Graph};
use super::objects::Shape;
use super::samples::Samples;
use crate::recording::{Account, BlindSpot, Objects, Part, Unseen};
use crate::remote::memory::ranges::Ranges;
use dominators::Dominators;
use modules::ModuleIndex;
use names::Namer;
use outline::Outline;
use std::io;
use totals::Totals;
use tree::HolderTree;

/// What is found beside the account.
pub struct Outcome {
    /// The `malloc` blocks that turned out to be data, each with its part and bytes.
    pub data: Vec<(Part, u64)>,
    pub retention: Option<Retention>,
}

pub fn find(
    graph: &Graph,
    stacks: &Ranges,
    samples: &Samples,
    account: &mut Account,
    wants_retention: bool,
) -> io::Result<Outcome> {
    let mut index = ModuleIndex::read(graph);
    let (tree, roots::Discoveries { torn, tables, slices }) = roots::grow(graph, stacks, &mut index);
    graph.cancellation.check()?;
    let tensors = tensors::find(&tree, account);
    let on_devices: Vec<_> = tensors.iter().filter(|it| it.device().is_some()).map(|it| (it.id, it.bytes)).collect();
    let heavy = outline::heavy_blocks(&tree, &on_devices);
    let owners = if tensors.is_empty() { Vec::new() } else { training::owners(&tree) };
    let wanted = heavy.iter().map(|&(id, _)| id).chain(tensors::listed(&tensors)).chain(owners.iter().copied());
    let mut namer = Namer::new(&tree, wanted.chain(tables.iter().map(|table| table.id)));
    let outline = Outline::new(&tree, &heavy, &mut namer);
    let dominators = Dominators::find(&tree, &outline);
    graph.cancellation.check()?;
    if graph.blocks.is_full() {
        let text = "There were too many objects for the memory that could be spared, so some are missing.";
        account.warnings.push(text.into());
        account.blind_spots.push(BlindSpot::new(Unseen::Objects, "Some of Python's objects were not read."));
    }

    let mut totals = Totals::new(&tree, &outline, &dominators);
    account.objects = Some(Objects { torn, ..contents::add_up(&tree, &outline, &mut totals) });
    let unviewed = tensors.iter().map(|it| (it.id, it.unviewed)).chain(unviewed_in_arrays(&tree)).chain(slices);
    for (id, bytes) in unviewed {
        totals.holder_of(id).kept_by_views += bytes;
    }
    account.holders = totals.finish();
    entries::describe(&tree, &outline, &mut index, &mut account.holders);
    second_paths::describe(&tree, &outline, &dominators, &mut account.holders);
    account.threads = concurrency::threads(graph);
    account.tasks = concurrency::tasks(graph);
    graph.cancellation.check()?;

    tensors::describe(&tree, &tensors, &mut namer, &outline, account);
    let in_tables: Vec<BlockId> = tables.iter().map(|table| table.id).collect();
    let held = heavy.iter().map(|&(id, weight)| (id, u64::from(weight) * outline::UNIT));
    account.arrays = arrays::named(&tree, held, &in_tables, &mut namer);
    account.tables = tables::named(tables, &mut namer);
    account.training = training::describe(&tree, &owners, &tensors, &mut namer);
    for device in &mut account.devices {
        tensors::hold_on_device(&tensors, Totals::new(&tree, &outline, &dominators), &outline, samples, device);
    }
    account.links = links::between(&tree, &outline, samples);
    account.lost_samples = links::lost_samples(&tree, &outline, samples);
    drop((namer, dominators, tensors));
    Ok(Outcome { data: former_buffers(&tree), retention: wants_retention.then(|| Retention::of(tree, &outline)) })
}

/// Arrays that nothing holds but views of a small part of them, with the bytes that are not viewed.
fn unviewed_in_arrays(tree: &HolderTree) -> Vec<(BlockId, u64)> {
    let graph = tree.graph;
    let mut found = Vec::new();
    for (&base, &viewed) in &graph.viewed {
        let Some(&data) = graph.edges(base).iter().find(|&&id| graph.kind(id) == BlockKind::ArrayData) else {
            continue;
        };
        let size = graph.footprint().present.bytes_in(graph.blocks.usable(data));
        let is_held_by_view = tree.parent_block(base).is_some_and(|id| graph.shape_of(id) == Some(Shape::Array));
        if is_held_by_view && viewed <= size / 4 {
            found.push((base, size - viewed));
        }
    }
    found
}

/// The blocks that were known to be data only by the buffers that have replaced them.
fn former_buffers(tree: &HolderTree) -> Vec<(Part, u64)> {
    let graph = tree.graph;
    let mut found = Vec::new();
    for (&id, kind) in &tree.former_buffers {
        if let (BlockKind::Raw, Some(part)) = (graph.kind(id), kind.part()) {
            found.push((part, graph.footprint().anonymous.bytes_in(graph.blocks.run_of(id).whole(id))));
        }
    }
    found
}
