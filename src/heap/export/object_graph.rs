//! All objects and native blocks with their sizes and named edges. It needs the target no more.

use super::links::{Link, Links};
use super::names::{NameId, Names};
use super::naming::name_edges;
use crate::heap::blocks::{BlockId, Blocks};
use crate::heap::graph::{BlockKind, Graph};
use crate::heap::holders::Retention;
use crate::heap::objects::{Shape, Type};
use crate::torch::{Class, Tensor, TensorStorage};
use fixedbitset::FixedBitSet;
use rustc_hash::FxHashMap;
use std::io;

/// A node of this size gets a new identity when its size changes, or a comparison would not show that it has grown.
const SMALLEST_WATCHED: u64 = 64 << 10;
/// No address is as high.
const ABOVE_ADDRESSES: u64 = 1 << 57;

#[derive(Clone, Copy)]
pub enum Vertex {
    Root,
    Group(usize),
    Block(BlockId),
}

#[derive(Clone, Copy)]
pub enum NodeKind {
    Synthetic,
    Object,
    Native,
}

pub struct Node {
    pub vertex: Vertex,
    pub kind: NodeKind,
    pub name: NameId,
    /// Resident, and with its storage.
    pub bytes: u64,
    /// The same in each save of a process.
    pub identity: u64,
}

#[derive(Clone, Copy)]
pub enum EdgeName {
    Text(NameId),
    Index(u64),
    /// A pointer that Python has no name for.
    None,
}

pub struct Edge {
    pub name: EdgeName,
    /// Whether it is taken to keep its target alive.
    pub counts: bool,
    pub to: Vertex,
}

pub struct ObjectGraph {
    pub(super) names: Names,
    blocks: Blocks,
    /// By block.
    block_names: Vec<NameId>,
    objects: FixedBitSet,
    /// Of the blocks that are not wholly resident.
    resident: FxHashMap<BlockId, u64>,
    links: Links,
    retention: Retention,
    root_name: NameId,
    /// For each group, its own name and those of its variables.
    group_names: Vec<(NameId, Vec<NameId>)>,
}

impl ObjectGraph {
    /// Fails only if the work is cancelled.
    pub(in crate::heap) fn read(mut graph: Graph, mut retention: Retention) -> io::Result<Self> {
        graph.cancellation.check()?;
        crate::sys::give_back_freed_memory();
        let (mut links, mut names) = (Links::take_from(&mut graph), Names::default());
        let root_name = names.add("");
        name_edges(&graph, &mut retention, &mut links, &mut names);

        let type_names: Vec<NameId> = graph.types.iter().map(|class| names.add(&class.name)).collect();
        let mut block_names = vec![root_name; graph.kinds.len()];
        let mut objects = FixedBitSet::with_capacity(graph.kinds.len());
        let mut resident = FxHashMap::default();
        graph.each_block(|id, bytes, size| {
            if bytes != size {
                resident.insert(id, bytes);
            }
            let kind = match graph.kind(id) {
                BlockKind::Raw => retention.former_buffers.get(&id).copied().filter(|kind| kind.is_data()),
                kind => Some(kind),
            };
            objects.set(id as usize, matches!(kind, Some(BlockKind::Object(_))));
            block_names[id as usize] = own_name(&graph, id, &mut names).unwrap_or_else(|| match kind {
                Some(BlockKind::Object(class)) => type_names[class.get()],
                kind => names.add(name_of_kind(kind.unwrap_or(BlockKind::Raw))),
            });
        });
        graph.cancellation.check()?;

        let mut group_names = Vec::new();
        for group in &retention.groups {
            let variables = group.variables.iter().map(|(name, _)| names.add(name)).collect();
            group_names.push((names.add(&group.name), variables));
        }
        let blocks = graph.blocks;
        Ok(Self { names, blocks, block_names, objects, resident, links, retention, root_name, group_names })
    }

    pub(super) fn block_count(&self) -> usize {
        self.block_names.len()
    }

    /// The root, its groups, and then the blocks in the order of their IDs.
    pub(super) fn nodes(&self) -> impl Iterator<Item = Node> {
        let synthetic = |vertex, name, text: &str| {
            let identity = ABOVE_ADDRESSES + u64::from(crc32fast::hash(text.as_bytes()));
            Node { vertex, kind: NodeKind::Synthetic, name, bytes: 0, identity }
        };
        let groups = self.retention.groups.iter().enumerate();
        let groups =
            groups.map(move |(index, it)| synthetic(Vertex::Group(index), self.group_names[index].0, &it.name));
        let blocks = self.retention.held.ones().map(|id| self.node(id as BlockId));
        std::iter::once(synthetic(Vertex::Root, self.root_name, "")).chain(groups).chain(blocks)
    }

    fn node(&self, id: BlockId) -> Node {
        let storage = self.links.of(id).filter(|&edge| self.links.get(edge) == Link::Storage);
        let bytes_of = |id| self.resident.get(&id).copied().unwrap_or_else(|| self.blocks.run_of(id).stride);
        let bytes = bytes_of(id) + storage.map(|edge| bytes_of(self.links.target(edge))).sum::<u64>();
        let watched_size = if bytes < SMALLEST_WATCHED { 0 } else { bytes };
        Node {
            vertex: Vertex::Block(id),
            kind: if self.objects[id as usize] { NodeKind::Object } else { NodeKind::Native },
            name: self.block_names[id as usize],
            bytes,
            identity: self.blocks.usable(id).start ^ watched_size.reverse_bits(),
        }
    }

    pub(super) fn each_edge(&self, from: Vertex, visit: &mut impl FnMut(Edge)) {
        let mut sure = |name, to| visit(Edge { name, counts: true, to });
        match from {
            Vertex::Root => {
                for (index, (name, _)) in self.group_names.iter().enumerate() {
                    sure(EdgeName::Text(*name), Vertex::Group(index));
                }
            }
            Vertex::Group(index) => {
                let group = &self.retention.groups[index];
                for (&(_, id), &name) in group.variables.iter().zip(&self.group_names[index].1) {
                    sure(EdgeName::Text(name), Vertex::Block(id));
                }
                for (&id, number) in group.nameless.iter().zip(0..) {
                    sure(EdgeName::Index(number), Vertex::Block(id));
                }
            }
            Vertex::Block(id) => self.each_edge_of_block(id, visit),
        }
    }

    fn each_edge_of_block(&self, id: BlockId, visit: &mut impl FnMut(Edge)) {
        let Retention { held, uncounted, adoptions, .. } = &self.retention;
        for edge in self.links.of(id) {
            let to = self.links.target(edge);
            let name = match self.links.get(edge) {
                Link::Storage => {
                    self.each_edge_of_block(to, visit);
                    continue;
                }
                // It leads into another object's storage.
                _ if !held[to as usize] => continue,
                Link::Word(_) => EdgeName::None,
                Link::Name(name) => EdgeName::Text(name),
                Link::Index(index) => EdgeName::Index(index),
            };
            visit(Edge { name, counts: !uncounted[edge], to: Vertex::Block(to) });
        }
        let later = &adoptions[adoptions.partition_point(|&(parent, _)| parent < id)..];
        for &(_, child) in later.iter().take_while(|&&(parent, _)| parent == id) {
            visit(Edge { name: EdgeName::None, counts: true, to: Vertex::Block(child) });
        }
    }
}

/// Classes and tensors each have one. DevTools lists the names in angle brackets together, by their first word.
fn own_name(graph: &Graph, id: BlockId, names: &mut Names) -> Option<NameId> {
    if graph.shape_of(id) == Some(Shape::Type) {
        let class = Type::read(graph.memory, graph.layout(), graph.address(id))?;
        return Some(names.add(&format!("<class {}>", class.name)));
    }
    if graph.kind(id) != BlockKind::Torch(Class::Tensor) {
        return None;
    }
    let tensor = Tensor::read(graph.memory, graph.address(id))?;
    let device = TensorStorage::read(graph.memory, tensor.storage)?.device_name();
    names.add_from_data(&format!("<tensor {} {:?} on {device}>", tensor.dtype_name(), tensor.shape), || true)
}

fn name_of_kind(kind: BlockKind) -> &'static str {
    match kind {
        BlockKind::ArrayData => "[array data]",
        BlockKind::TensorData => "[tensor data]",
        BlockKind::Torch(Class::Tensor) => "<tensor>",
        BlockKind::Torch(Class::Storage) => "[tensor storage]",
        BlockKind::Torch(Class::GradientInfo) => "[gradient info]",
        BlockKind::Torch(Class::Node) => "[autograd node]",
        _ if kind.is_storage() => "[container storage]",
        _ => "[native block]",
    }
}
