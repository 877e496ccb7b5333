//! What each holder has, and what the whole heap has, by type.

use super::outline::Outline;
use super::totals::Totals;
use super::tree::HolderTree;
use crate::heap::allocators::Role;
use crate::heap::blocks::BlockId;
use crate::heap::graph::{BlockKind, Graph, U24};
use crate::recording::{Objects, Origin, Part, Tally};
use crate::torch::Class;
use rustc_hash::FxHashMap;

const MOST_TYPES: usize = 500;
const MOST_CONTENTS: usize = 6;

/// What a block's bytes are listed as.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Content {
    Type(U24),
    ArrayData,
    TensorData,
    AutogradNodes,
    Native,
}

impl Content {
    fn name<'g>(self, graph: &'g Graph) -> &'g str {
        match self {
            Self::Type(index) => &graph.types[index.get()].name,
            Self::ArrayData => "[array data]",
            Self::TensorData => "[tensor data]",
            Self::AutogradNodes => "[autograd nodes]",
            Self::Native => "[native blocks]",
        }
    }
}

fn content_of(tree: &HolderTree, id: BlockId) -> Content {
    let mut kind = tree.graph.kind(id);
    if kind == BlockKind::Raw {
        kind = tree.former_buffers.get(&id).copied().unwrap_or(kind);
    }
    // Storage is listed as the object that owns it.
    if kind.is_storage()
        && let Some(owner) = tree.parent_block(id)
    {
        kind = tree.graph.kind(owner);
    }
    match kind {
        BlockKind::Object(index) => Content::Type(index),
        BlockKind::ArrayData => Content::ArrayData,
        BlockKind::TensorData => Content::TensorData,
        BlockKind::Torch(Class::Node) => Content::AutogradNodes,
        _ => Content::Native,
    }
}

/// Charges every block to its holder.
pub fn add_up(tree: &HolderTree, outline: &Outline, totals: &mut Totals) -> Objects {
    let graph = tree.graph;
    let mut objects = Objects { tracked: graph.tracked, blocks: count_pythons_blocks(graph), ..Objects::default() };
    let mut places = FxHashMap::<(usize, Content), usize>::default();
    let mut tallies = Vec::<Tally>::new();
    // Neighbours are mostly alike, which spares looking them up.
    let (mut last_key, mut place) = (None, 0);
    graph.each_block(|id, resident, size| {
        if tree.parent(id).is_none() {
            return;
        }
        let kind = graph.kind(id);
        totals.charge(id, resident);
        let holder = totals.holder_of(id);
        holder.reserved += size - resident;
        let key = (outline.holder_of(id), content_of(tree, id));
        if last_key.replace(key) != Some(key) {
            place = *places.entry(key).or_insert(tallies.len());
            tallies.resize(places.len(), Tally::default());
        }
        tallies[place] += Tally { count: u64::from(!kind.is_storage()), bytes: resident };
        if kind.part().is_some() && holder.origin != Origin::Garbage {
            objects.live_bytes += resident;
            if holder.origin != Origin::Unknown {
                objects.named_bytes += resident;
            }
        }
    });

    let mut by_holder = vec![FxHashMap::<&str, Tally>::default(); totals.holders.len()];
    let mut by_type = FxHashMap::<&str, Tally>::default();
    for ((holder, content), place) in places {
        let (name, tally) = (content.name(graph), tallies[place]);
        if matches!(content, Content::Type(_)) {
            *by_type.entry(name).or_default() += tally;
        }
        *by_holder[holder].entry(name).or_default() += tally;
    }
    for (holder, contents) in totals.holders.iter_mut().zip(by_holder) {
        holder.contents = largest(contents, MOST_CONTENTS);
    }
    Objects { by_type: largest(by_type, MOST_TYPES), ..objects }
}

/// As `sys.getallocatedblocks` would.
fn count_pythons_blocks(graph: &Graph) -> u64 {
    let mut count = 0;
    for run in graph.cancellation.cut(&graph.blocks.runs) {
        let kinds = run.ids().map(|id| graph.kind(id));
        count += match graph.heaps.role_of(run) {
            Some(Role::PythonObjects) => kinds.filter(|&kind| kind != BlockKind::Free).count(),
            _ => kinds.filter(|kind| kind.part() == Some(Part::PythonObjects)).count(),
        };
    }
    count as u64
}

/// The rest is added up in a last entry.
fn largest(tallies: FxHashMap<&str, Tally>, most: usize) -> Vec<(String, Tally)> {
    let mut ranked: Vec<_> = tallies.into_iter().map(|(name, tally)| (name.to_owned(), tally)).collect();
    ranked.sort_by(|a, b| b.1.bytes.cmp(&a.1.bytes).then(a.0.cmp(&b.0)));
    if ranked.len() > most {
        let mut rest = Tally::default();
        for (_, tally) in ranked.drain(most - 1..) {
            rest += tally;
        }
        ranked.push(("[other types]".into(), rest));
    }
    ranked
}
