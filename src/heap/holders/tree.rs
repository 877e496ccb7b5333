//! Gives every block one holder: the one on the path that a person would most likely name it by.
//!
//! Blocks are claimed breadth first, from the user's own variables before libraries', and along sure edges before
//! doubtful ones, so that a stale pointer in native memory never takes what a variable holds.

use crate::heap::blocks::BlockId;
use crate::heap::graph::U24;
use crate::heap::graph::{BlockKind, Graph};
use crate::heap::objects::{Shape, Type};
use crate::recording::Origin;
use crate::torch::{Class, gradient_and_maker};
use rustc_hash::FxHashMap;

const UNCLAIMED: u32 = u32::MAX;
/// Set aside for later, whatever points to it.
const RESERVED: u32 = u32::MAX - 1;
const ROOT: u32 = 1 << 31;

/// How good an edge is for naming its target, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EdgeRank {
    Plain,
    /// A second way to a model's parameters, such as through their optimizer.
    Alias,
    Autograd,
    /// From an object to a native block.
    Owned,
    /// Any word in a native block.
    Doubtful,
}

/// Where paths start: a module, a frame, a library's variables.
pub struct Group {
    pub name: String,
    pub origin: Origin,
    /// All that it holds is listed together, without paths.
    pub is_flat: bool,
    /// A module's or a function's.
    pub file: Option<String>,
    /// For what is lost, the type to blame.
    pub class: Option<U24>,
}

pub struct Root {
    pub group: usize,
    pub step: String,
    pub first: BlockId,
}

/// An object that is newer than the graph, and so has no block. An older block that it leads to takes its place.
pub struct StandIn {
    /// Where its parent points to it.
    pub slot: u64,
    pub kind: BlockKind,
}

pub enum Parent<'a> {
    Block(BlockId),
    Root(&'a Root),
}

/// What lies on the path to a block.
#[derive(Clone, Copy, Default)]
pub struct Marks {
    pub depth: u8,
    pub flags: u8,
}

/// The path leads through a PyTorch module, an optimizer, or an autograd graph.
pub const IN_MODULE: u8 = 1;
pub const IN_OPTIMIZER: u8 = 2;
pub const IN_GRAPH: u8 = 4;
/// It leads through an object that is known to own native memory.
pub const IN_NATIVE_OWNER: u8 = 8;

pub struct HolderTree<'g, 'a> {
    pub graph: &'g Graph<'a>,
    pub groups: Vec<Group>,
    pub roots: Vec<Root>,
    /// Variables that refer to a block which has another holder.
    pub shared: Vec<Root>,
    pub stand_ins: FxHashMap<BlockId, StandIn>,
    /// Buffers that were replaced before we could see what they were, each with the kind of its successor.
    pub former_buffers: FxHashMap<BlockId, BlockKind>,
    parents: Vec<u32>,
    pub marks: Vec<Marks>,
    /// Parents come before their children.
    pub order: Vec<BlockId>,
    /// How many blocks of `order` have had their edges followed.
    expanded: usize,
    /// Edges whose rank was too low when they were met.
    deferred: Vec<(BlockId, BlockId)>,
    /// The worst rank of the pointers into the middle of a block that are followed, if any are.
    interior_rank: Option<EdgeRank>,
}

impl<'g, 'a> HolderTree<'g, 'a> {
    pub fn new(graph: &'g Graph<'a>) -> Self {
        let count = graph.kinds.len();
        Self {
            graph,
            groups: Vec::new(),
            roots: Vec::new(),
            shared: Vec::new(),
            stand_ins: FxHashMap::default(),
            former_buffers: FxHashMap::default(),
            parents: vec![UNCLAIMED; count],
            marks: vec![Marks::default(); count],
            order: Vec::with_capacity(count),
            expanded: 0,
            deferred: Vec::new(),
            interior_rank: None,
        }
    }

    pub fn add_group(&mut self, name: String, origin: Origin, is_flat: bool) -> usize {
        self.groups.push(Group { name, origin, is_flat, file: None, class: None });
        self.groups.len() - 1
    }

    pub fn parent(&self, id: BlockId) -> Option<Parent<'_>> {
        match self.parents[id as usize] {
            UNCLAIMED | RESERVED => None,
            root if root & ROOT != 0 => Some(Parent::Root(&self.roots[(root & !ROOT) as usize])),
            block => Some(Parent::Block(block)),
        }
    }

    pub fn parent_block(&self, id: BlockId) -> Option<BlockId> {
        Some(self.parents[id as usize]).filter(|parent| parent & ROOT == 0)
    }

    /// The block, its parent, and so on up to a root.
    pub fn path_up(&self, id: BlockId) -> impl Iterator<Item = BlockId> {
        std::iter::successors(Some(id), |&id| self.parent_block(id))
    }

    /// The type of the block's object, or of the newer object whose place it takes.
    pub fn type_of(&self, id: BlockId) -> Option<&'g Type> {
        self.graph.type_by(self.stand_ins.get(&id).map_or(self.graph.kind(id), |it| it.kind))
    }

    pub fn is_unclaimed(&self, id: BlockId) -> bool {
        self.parents[id as usize] == UNCLAIMED && self.graph.kind(id) != BlockKind::Free
    }

    pub fn reserve(&mut self, id: BlockId) {
        if self.is_unclaimed(id) {
            self.parents[id as usize] = RESERVED;
        }
    }

    pub fn release(&mut self, id: BlockId) {
        if self.parents[id as usize] == RESERVED {
            self.parents[id as usize] = UNCLAIMED;
        }
    }

    pub fn add_root(&mut self, group: usize, step: &str, id: BlockId) {
        if !self.is_unclaimed(id) {
            let is_repeated =
                matches!(self.parent(id), Some(Parent::Root(root)) if root.group == group && root.step == step);
            if !self.groups[group].is_flat && !is_repeated {
                self.shared.push(Root { group, step: step.into(), first: id });
            }
            return;
        }
        if self.roots.last().is_none_or(|last| last.group != group || last.step != step) {
            self.roots.push(Root { group, step: step.into(), first: id });
        }
        self.claim(id, ROOT | (self.roots.len() as u32 - 1), Marks::default());
    }

    /// Gives roots, and so all that they hold, to another group.
    pub fn move_roots(&mut self, ids: &[BlockId], group: usize) {
        let Some(&first) = ids.first() else { return };
        self.roots.push(Root { group, step: String::new(), first });
        for &id in ids {
            self.parents[id as usize] = ROOT | (self.roots.len() as u32 - 1);
        }
    }

    /// The group of a block that starts a path.
    pub fn group_of_root(&self, id: BlockId) -> Option<&Group> {
        if let Some(Parent::Root(root)) = self.parent(id) { Some(&self.groups[root.group]) } else { None }
    }

    pub fn adopt(&mut self, parent: BlockId, id: BlockId) {
        self.claim(id, parent, self.marks[parent as usize]);
    }

    /// Makes a block unclaimed again, unless others may have been claimed through it.
    pub fn disown(&mut self, id: BlockId) {
        if self.graph.edges(id).is_empty()
            && !self.stand_ins.contains_key(&id)
            && let Some(index) = self.order.iter().rposition(|&other| other == id)
        {
            self.order.remove(index);
            self.expanded -= usize::from(index < self.expanded);
            self.parents[id as usize] = UNCLAIMED;
        }
    }

    fn claim(&mut self, id: BlockId, parent: u32, above: Marks) {
        let own = match (self.graph.kind(id), self.graph.shape_of(id)) {
            (BlockKind::Torch(Class::Node), _) => IN_GRAPH,
            (_, Some(Shape::TorchModule)) => IN_MODULE,
            (_, Some(Shape::TorchOptimizer)) => IN_OPTIMIZER,
            _ if self.graph.type_of(id).is_some_and(|class| class.owns_native_data) => IN_NATIVE_OWNER,
            _ => 0,
        };
        self.marks[id as usize] = Marks { depth: above.depth.saturating_add(1), flags: above.flags | own };
        self.parents[id as usize] = parent;
        self.order.push(id);
    }

    pub fn rank(&self, from: BlockId, to: BlockId) -> EdgeRank {
        let flags = self.marks[from as usize].flags;
        match (self.graph.kind(from), self.graph.kind(to)) {
            (BlockKind::Raw, BlockKind::Torch(Class::Node | Class::Tensor)) if self.is_in_node(from) => {
                EdgeRank::Autograd
            }
            (BlockKind::Raw, _) => EdgeRank::Doubtful,
            // A leaf only has a weak pointer to the node that adds up its gradient.
            (BlockKind::Torch(Class::GradientInfo), BlockKind::Torch(Class::Node)) if self.is_of_leaf(from) => {
                EdgeRank::Doubtful
            }
            (_, BlockKind::Torch(Class::Node))
            | (BlockKind::Torch(Class::Node), BlockKind::Torch(Class::Tensor) | BlockKind::Raw) => EdgeRank::Autograd,
            (BlockKind::Torch(Class::Node), _) | (BlockKind::Torch(_), BlockKind::Object(_)) => EdgeRank::Doubtful,
            (_, BlockKind::Raw) => EdgeRank::Owned,
            _ => match self.graph.shape_of(to) {
                Some(Shape::TorchOptimizer) => EdgeRank::Alias,
                Some(Shape::TorchParameter) if flags & IN_MODULE == 0 => EdgeRank::Alias,
                _ => EdgeRank::Plain,
            },
        }
    }

    fn is_of_leaf(&self, gradient_info: BlockId) -> bool {
        gradient_and_maker(self.graph.memory, self.graph.address(gradient_info)).1 == 0
    }

    /// Whether it belongs to a node of an autograd graph, as the list of the next nodes does.
    fn is_in_node(&self, id: BlockId) -> bool {
        self.parent_block(id).is_some_and(|parent| self.graph.kind(parent) == BlockKind::Torch(Class::Node))
    }

    /// Claims all that can be reached along edges up to this rank: from the new roots, and through deferred edges.
    pub fn spread(&mut self, most: EdgeRank) {
        self.spread_where(|tree, from, to| tree.rank(from, to) <= most);
    }

    /// The same along the edges that are allowed.
    pub fn spread_where(&mut self, allows: impl Fn(&Self, BlockId, BlockId) -> bool + Copy) {
        for (from, to) in self.graph.cancellation.cut(std::mem::take(&mut self.deferred)) {
            self.follow(from, to, allows);
        }
        self.spread_new(allows);
    }

    /// Also follows pointers into the middle of a block, up to this rank. Later spreads follow those too.
    pub fn spread_through_interior_pointers(&mut self, most: EdgeRank) {
        self.interior_rank = Some(most);
        for &(from, to) in self.graph.cancellation.cut(&self.graph.loose.interior) {
            if self.parent(from).is_some() && self.is_unclaimed(to) && self.rank(from, to) <= most {
                self.adopt(from, to);
            }
        }
        self.spread(EdgeRank::Doubtful);
    }

    /// Claims all that the new roots lead to along the edges that are allowed, and defers the other edges.
    pub fn spread_new(&mut self, allows: impl Fn(&Self, BlockId, BlockId) -> bool + Copy) {
        let graph = self.graph;
        while let Some(&from) = self.order.get(self.expanded)
            && !graph.cancellation.is_set()
        {
            self.expanded += 1;
            for &to in graph.cancellation.cut(graph.edges(from)) {
                self.follow(from, to, allows);
            }
            if let Some(most) = self.interior_rank {
                for to in graph.interior_edges(from) {
                    if self.rank(from, to) <= most {
                        self.follow(from, to, allows);
                    }
                }
            }
        }
    }

    #[inline]
    fn follow(&mut self, from: BlockId, to: BlockId, allows: impl Fn(&Self, BlockId, BlockId) -> bool) {
        match self.parents[to as usize] {
            UNCLAIMED if allows(self, from, to) => self.adopt(from, to),
            UNCLAIMED => self.deferred.push((from, to)),
            _ => {}
        }
    }
}
