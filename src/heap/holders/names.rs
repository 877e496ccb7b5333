//! Spells a block's path as a person would type it. Only names and short keys are read, never values.

use super::fields::field_step;
use super::tree::{HolderTree, IN_OPTIMIZER, Parent};
use crate::arch::SMALLEST_PAGE;
use crate::heap::blocks::BlockId;
use crate::heap::graph::{BlockKind, Graph};
use crate::heap::objects::header::small_int;
use crate::heap::objects::{Keys, Label, Shape, Type, tensors};
use crate::pyframes::layout::fixed::WORD;
use crate::pyframes::read_string;
use crate::remote::Memory;
use crate::remote::memory::Window;
use crate::torch::Class;
use rustc_hash::{FxHashMap, FxHashSet};

/// Counted in blocks. Nothing deeper is named.
pub const DEEPEST: u8 = 150;
pub const LONGEST_KEY: usize = 40;
/// `nn.Module` looks attributes up in these.
const MODULE_TABLES: [&str; 3] = ["._parameters", "._modules", "._buffers"];

#[derive(Clone, Default)]
pub struct Place {
    /// Empty for a block that has no name but its parent's.
    pub step: String,
    /// A dictionary whose keys are attributes.
    is_namespace: bool,
    /// Python has no way to spell what is below it.
    pub is_opaque: bool,
}

impl Place {
    fn step(step: impl Into<String>) -> Self {
        Self { step: step.into(), ..Self::default() }
    }

    fn namespace() -> Self {
        Self { is_namespace: true, ..Self::default() }
    }

    fn opaque() -> Self {
        Self { is_opaque: true, ..Self::default() }
    }
}

pub struct Namer<'t, 'g, 'a> {
    tree: &'t HolderTree<'g, 'a>,
    graph: &'g Graph<'a>,
    /// The blocks that will be asked for, and their ancestors.
    wanted: FxHashSet<BlockId>,
    /// By parent and child, the address of the pointer. A large parent is searched once for all that are wanted.
    slots: FxHashMap<BlockId, FxHashMap<BlockId, u64>>,
    places: FxHashMap<BlockId, Place>,
}

impl<'t, 'g, 'a> Namer<'t, 'g, 'a> {
    pub fn new(tree: &'t HolderTree<'g, 'a>, ids: impl IntoIterator<Item = BlockId>) -> Self {
        let mut wanted = FxHashSet::default();
        for id in ids.into_iter().filter(|&id| tree.marks[id as usize].depth <= DEEPEST) {
            for ancestor in tree.path_up(id) {
                if !wanted.insert(ancestor) {
                    break;
                }
            }
        }
        Self { tree, graph: tree.graph, wanted, slots: FxHashMap::default(), places: FxHashMap::default() }
    }

    /// The name of its group, and the steps from there. `None` if it lies too deep.
    pub fn path(&mut self, id: BlockId) -> Option<(&'t str, String)> {
        let tree = self.tree;
        if tree.marks[id as usize].depth > DEEPEST {
            return None;
        }
        let line: Vec<BlockId> = tree.path_up(id).collect();
        let Parent::Root(root) = tree.parent(*line.last()?)? else { return None };
        Some((&tree.groups[root.group].name, line.into_iter().rev().map(|id| self.place(id).step).collect()))
    }

    /// The whole path to the object `id` by way of the block `from`, which is not its parent.
    pub fn path_through(&mut self, from: BlockId, id: BlockId) -> Option<String> {
        let (group, steps) = self.path(from)?;
        let last = if self.place(from).is_opaque { None } else { self.below(from, id) };
        Some(format!("{group}{steps}{}", last.unwrap_or_default().step))
    }

    /// The whole path through a second pointer that its parent has to it, as after `a = b = []`.
    pub fn twin_path(&mut self, id: BlockId) -> Option<String> {
        let parent = self.tree.parent_block(id).filter(|&parent| self.graph.kind(parent).is_storage())?;
        let first = self.slot(parent, id)?;
        let (second, _) = self.graph.slots(parent).find(|&(slot, to)| to == id && slot != first)?;
        self.slots.get_mut(&parent)?.insert(id, second);
        let path = self.path_through(parent, id);
        self.slots.get_mut(&parent)?.insert(id, first);
        path
    }

    pub fn place(&mut self, id: BlockId) -> Place {
        if let Some(known) = self.places.get(&id) {
            return known.clone();
        }
        // A key's path may lead back here.
        self.places.insert(id, Place::opaque());
        let place = match self.tree.parent(id) {
            Some(Parent::Root(root)) if !self.tree.groups[root.group].is_flat => Place::step(&root.step),
            Some(Parent::Block(parent)) if !self.place(parent).is_opaque => {
                self.below(parent, id).unwrap_or_else(Place::opaque)
            }
            _ => Place::opaque(),
        };
        let is_table = MODULE_TABLES.contains(&place.step.as_str()) && self.graph.shape_of(id) == Some(Shape::Dict);
        let mut place = if is_table { Place::namespace() } else { place };
        place.is_opaque |= self.tree.stand_ins.contains_key(&id);
        self.places.insert(id, place.clone());
        place
    }

    /// Where the parent has its pointer to the block.
    fn slot(&mut self, parent: BlockId, id: BlockId) -> Option<u64> {
        if let Some(stand_in) = self.tree.stand_ins.get(&id) {
            return Some(stand_in.slot);
        }
        if !self.slots.contains_key(&parent) {
            let slots = self.slots_in(parent);
            self.slots.insert(parent, slots);
        }
        self.slots[&parent].get(&id).copied()
    }

    fn slots_in(&self, parent: BlockId) -> FxHashMap<BlockId, u64> {
        let graph = self.graph;
        let block = graph.blocks.usable(parent);
        let mut slots = FxHashMap::default();
        let mut note = |slot, child| {
            if block.end - block.start < SMALLEST_PAGE || self.wanted.contains(&child) {
                slots.entry(child).or_insert(slot);
            }
        };
        for (slot, child) in graph.cancellation.cut(graph.slots(parent)) {
            note(slot, child);
        }
        let mut window = Window::new(graph.reader(), graph.cancellation);
        window.scan(graph.beyond_slots(parent), &graph.footprint().present, |slot, pointer| {
            if let Some(child) = graph.resolve(pointer) {
                note(slot, child);
            }
        });
        slots
    }

    pub fn is_gradient(&self, id: BlockId) -> bool {
        let graph = self.graph;
        let Some(info) = self.tree.parent_block(id) else { return false };
        if graph.kind(info) != BlockKind::Torch(Class::GradientInfo) {
            return false;
        }
        let first = tensors::of_gradient_info(graph.memory, graph.address(info), u64::MAX).first(1);
        first.read(graph.memory).iter().any(|it| it.label == Label::Gradient && graph.resolve(it.target) == Some(id))
    }

    fn below(&mut self, parent: BlockId, id: BlockId) -> Option<Place> {
        match (self.graph.kind(parent), self.tree.stand_ins.get(&id).map_or(self.graph.kind(id), |it| it.kind)) {
            (BlockKind::Torch(Class::GradientInfo), BlockKind::Torch(Class::Tensor)) => {
                Some(Place::step(if self.is_gradient(id) { ".grad" } else { "._base" }))
            }
            (BlockKind::Torch(Class::GradientInfo), BlockKind::Torch(Class::Node)) => {
                Some(Place { is_opaque: true, ..Place::step(".grad_fn") })
            }
            (_, BlockKind::Raw | BlockKind::Torch(Class::Node)) => None,
            (BlockKind::Object(_), BlockKind::Object(_)) => self.reference(parent, parent, id),
            (storage, BlockKind::Object(_)) if storage.is_storage() => {
                self.reference(self.tree.parent_block(parent)?, parent, id)
            }
            _ => Some(Place::default()),
        }
    }

    /// Spells the reference from the object `owner` to the object `id`. It lies in the block `parent`, which is either
    /// the owner's own or its storage.
    fn reference(&mut self, owner: BlockId, parent: BlockId, id: BlockId) -> Option<Place> {
        let graph = self.graph;
        let (memory, layout) = (graph.memory, graph.layout());
        let class = graph.type_of(owner)?;
        let Some(slot) = self.slot(parent, id) else {
            // The graph does not note where a deque has its entries.
            return (class.shape == Shape::Deque).then(|| Place::step("[*]"));
        };
        let place = match graph.with_object(owner, |object| object.label_at(memory, slot))?? {
            Label::Dict if self.tree.type_of(id)?.shape == Shape::Dict => Place::namespace(),
            Label::Field(offset) => Place::step(field_step(graph, owner, offset, self.tree.type_of(id)?)?),
            Label::Attribute(index) => {
                let key = Keys::key(memory, layout, Keys::of_class(memory, layout, class.address), index)?;
                Place::step(format!(".{}", read_string(memory, layout, key)?))
            }
            Label::Index(index) => Place::step(format!("[{index}]")),
            Label::FlatIndex(index) => Place::step(format!(".flat[{index}]")),
            Label::Key => Place::step(".keys()"),
            Label::Value => {
                let key = memory.peek(slot - WORD, 0);
                let place = self.keyed(owner, key, id);
                // A key that was freed meanwhile may have made way for a value, which must never be shown.
                if memory.peek(slot - WORD, 0) == key { place } else { Place::step("[<key>]") }
            }
            Label::ValueOfSharedKey { keys, index } => self.keyed(owner, Keys::key(memory, layout, keys, index)?, id),
            Label::SetElement => Place::step("{*}"),
            Label::DequeElement => Place::step("[*]"),
            // A frame's variable that a closure shares is a cell, but is spelt like any other.
            Label::CellContents if self.tree.parent_block(owner).is_none() => Place::default(),
            Label::CellContents => Place::step(".cell_contents"),
            Label::Base => Place::step(".base"),
            _ => return None,
        };
        Some(place)
    }

    /// For the object `id`, which the dictionary has under the object at `key`.
    fn keyed(&mut self, dict: BlockId, key: u64, id: BlockId) -> Place {
        let graph = self.graph;
        let (memory, layout) = (graph.memory, graph.layout());
        let Some(class) = Type::read(memory, layout, memory.peek(key, layout.object_type)) else {
            return Place::step("[<key>]");
        };
        let is_namespace = self.place(dict).is_namespace;
        if class.shape == Shape::Str
            && let Some(text) = read_string(memory, layout, key)
            && (is_namespace || text.chars().count() <= LONGEST_KEY)
        {
            return Place::step(match text.parse::<u32>() {
                Ok(number) if is_namespace => format!("[{number}]"),
                _ if is_namespace && text.chars().all(|c| c.is_alphanumeric() || c == '_') => format!(".{text}"),
                _ => format!("['{}']", text.replace('\\', "\\\\").replace('\'', "\\'")),
            });
        }
        // An optimizer keeps its state by parameter.
        if class.shape == Shape::TorchParameter
            && let Some((_, path)) = graph.resolve(key).and_then(|parameter| self.path(parameter))
            && !path.is_empty()
        {
            let is_namespace = self.tree.marks[id as usize].flags & IN_OPTIMIZER != 0;
            return Place { is_namespace, ..Place::step(format!("[{}]", path.trim_start_matches('.'))) };
        }
        if class.name == "int"
            && let Some(number) = small_int(memory, layout, key)
        {
            return Place::step(format!("[{number}]"));
        }
        Place::step(format!("[<{}>]", class.name))
    }
}
