//! Follows variables that change faster than the heap can be read.
//!
//! After `total = total + loss` the variable leads to objects that are newer than the graph, and only through those
//! to all that it holds. After `table = concat([table, rows])` it has a new buffer, and the graph has the one before.

use super::buffers::{LargeBlocks, Match, SMALLEST_BUFFER, was_unfinished};
use super::tree::{EdgeRank, HolderTree, StandIn};
use crate::heap::blocks::BlockId;
use crate::heap::graph::{BlockKind, Buffer, Expected, Link, LiveObject, LiveObjectReader};
use crate::heap::objects::Span;
use crate::heap::objects::header::reference_count;
use crate::heap::objects::locals::target_at;
use crate::remote::Memory;
use crate::remote::memory::Window;
use crate::remote::memory::ranges::Ranges;
use crate::remote::memory::words;
use crate::torch::Class;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;

/// The budget for all variables together, in objects read.
const MOST_READS: u32 = 150_000;
/// This many bytes of a large container's entries count as one object read.
const BYTES_PER_READ: u64 = 256;
/// A large container is scanned only if one of this many samples of it has an entry without a holder.
const SAMPLES: u64 = 8;
/// For each variable, only this many objects are read that have a holder already.
const MOST_OLD_READS: u32 = 200;
/// How often a variable is followed if it keeps changing, and if its objects are freed during the walk.
const MOST_WALKS: u32 = 3;
const MOST_BROKEN_WALKS: u32 = 20;
const MOST_BUFFERS: usize = 256;
/// A new object may lie where the graph has an older one of the same type, with other edges. So the graph's edges are
/// trusted only after this many objects in a row that nothing holds: the path is then a long chain of old objects.
const SHORTEST_CHAIN: u32 = 24;

/// A variable, an attribute or an entry.
#[derive(Clone)]
struct Variable {
    address: u64,
    owner: Owner,
}

#[derive(Clone)]
enum Owner {
    Frame { group: usize, step: String },
    Block(BlockId),
}

/// The last object on a path that has a name.
struct Anchor {
    variable: Variable,
    kind: BlockKind,
    /// The block that the tree has there.
    head: Option<BlockId>,
}

/// A pointer that is still to be followed.
struct Step {
    to: u64,
    expected: Expected,
    /// Where the pointer is, if that place has a name. It is then read again when its turn comes.
    variable: Option<Variable>,
    anchor: Option<u64>,
    /// How many objects on the way here the graph knows, and has no holder for.
    unheld_count: u32,
}

/// A buffer for which the graph has no block, or only one that was not filled yet.
struct Unmatched {
    anchor: u64,
    buffer: Buffer,
    is_new: bool,
}

/// What a walk has depended on.
#[derive(Default)]
struct WalkLog {
    /// The addresses of the variables that it has read, with what they held.
    variables: Vec<(u64, u64)>,
    /// Something was freed before it had been read.
    is_broken: bool,
}

pub struct RootRescan {
    /// By the address of their variables.
    anchors: FxHashMap<u64, Anchor>,
    buffers: Vec<Unmatched>,
    /// By group and step, the tree's first blocks.
    locals: FxHashMap<(usize, String), BlockId>,
    /// The nodes of autograd graphs, which many variables share.
    seen_nodes: FxHashSet<u64>,
    reads_left: u32,
}

impl RootRescan {
    pub fn new(tree: &HolderTree) -> Self {
        Self {
            anchors: FxHashMap::default(),
            buffers: Vec::new(),
            locals: tree.roots.iter().map(|root| ((root.group, root.step.clone()), root.first)).collect(),
            seen_nodes: FxHashSet::default(),
            reads_left: MOST_READS,
        }
    }

    pub fn follow_local(&mut self, tree: &mut HolderTree, group: usize, name: &str, address: u64) {
        self.follow(tree, Variable { address, owner: Owner::Frame { group, step: format!(".{name}") } });
    }

    pub fn follow_globals(&mut self, tree: &mut HolderTree, dict: BlockId) {
        if self.reads_left == 0 {
            return;
        }
        let Some(globals) = LiveObjectReader(tree.graph).read(tree.graph.address(dict), Expected::Object) else {
            return;
        };
        for link in globals.links {
            if let Some(variable) = variable_of(tree, dict, &link) {
                self.follow(tree, variable);
            }
        }
    }

    /// What is replaced during a walk may be freed before it is read, so the walk is then made again.
    fn follow(&mut self, tree: &mut HolderTree, variable: Variable) {
        let memory = LiveObjectReader(tree.graph);
        let buffers_before = self.buffers.len();
        for walks in 1..=MOST_BROKEN_WALKS {
            self.buffers.truncate(buffers_before);
            let log = self.walk(tree, variable.clone());
            // A variable often swaps between two addresses, so finding it unchanged does not show that a walk was whole.
            let is_unchanged = || log.variables.iter().all(|&(address, was)| target_at(&memory, address) == was);
            if !log.is_broken && (walks >= MOST_WALKS || is_unchanged()) {
                break;
            }
        }
    }

    /// Goes through new objects depth first, since they may not last, and through old ones breadth first.
    fn walk(&mut self, tree: &mut HolderTree, start: Variable) -> WalkLog {
        let graph = tree.graph;
        let memory = LiveObjectReader(graph);
        let first = Step { to: 0, expected: Expected::Object, variable: Some(start), anchor: None, unheld_count: 0 };
        let mut steps = VecDeque::from([first]);
        let mut seen = FxHashSet::default();
        let mut old_reads = 0;
        let mut log = WalkLog::default();
        while let Some(mut step) = steps.pop_front()
            && self.reads_left > 0
            && !graph.cancellation.is_set()
        {
            if let Some(variable) = &step.variable {
                step.to = target_at(&memory, variable.address);
            }
            // Only nodes are remembered beyond this walk. Other addresses are soon reused for the next variable's objects.
            let seen = if step.expected == Expected::Node { &mut self.seen_nodes } else { &mut seen };
            if !(0x10000..crate::arch::ADDRESS_LIMIT).contains(&step.to) || !seen.insert(step.to) {
                continue;
            }
            let Some(object) = self.read(&memory, &step, &mut log) else { continue };
            let known = graph.resolve(step.to).filter(|&id| graph.kind(id) == object.kind);
            let is_new = known.is_none_or(|id| tree.is_unclaimed(id));
            if !is_new {
                // Every step's autograd graph leads to the same parameters, which are not the variable's.
                let is_shared_tensor =
                    object.kind == BlockKind::Torch(Class::Tensor) && step.expected != Expected::ObjectOrTensor;
                if is_shared_tensor || old_reads >= MOST_OLD_READS {
                    continue;
                }
                old_reads += 1;
            }

            let mut head = None;
            if let (Some(variable), BlockKind::Object(_)) = (step.variable.take(), object.kind) {
                head = self.head_at(tree, &variable);
                step.anchor = Some(variable.address);
                self.anchors.entry(variable.address).or_insert(Anchor { variable, kind: object.kind, head });
            }
            let Some(anchor) = step.anchor else { continue };
            if is_new && let Some(id) = known {
                step.unheld_count += 1;
                if object.kind == BlockKind::Torch(Class::Node) || step.unheld_count >= SHORTEST_CHAIN {
                    self.claim(tree, anchor, id);
                    // The graph may have only a piece of the chain there, so go on past what that has claimed.
                    old_reads = 0;
                }
            }
            log.is_broken |= !self.claim_contents(tree, anchor, &step, &object);

            // Its own pointers have names only if it is still the object that the tree has in this place.
            let owner = head.filter(|_| head == known);
            let next = object.links.into_iter().map(|link| Step {
                to: link.to,
                expected: link.expected,
                variable: owner.and_then(|owner| variable_of(tree, owner, &link)),
                anchor: Some(anchor),
                unheld_count: step.unheld_count,
            });
            if !is_new && matches!(object.kind, BlockKind::Object(_)) {
                steps.extend(next);
            } else {
                for next in next.rev() {
                    steps.push_front(next);
                }
            }
        }
        log
    }

    fn read(&mut self, memory: &LiveObjectReader, step: &Step, log: &mut WalkLog) -> Option<LiveObject> {
        self.reads_left -= 1;
        if let Some(variable) = &step.variable {
            log.variables.push((variable.address, step.to));
        }
        let head = memory.head(step.to);
        let object = memory.read_with_head(step.to, step.expected, &head);
        if object.is_none() && reference_count(memory.0.layout(), &head).is_none() {
            // Only the first variable is sure to have held an object. A field may be anything, unless it has changed.
            let is_first = step.anchor.is_none();
            let has_changed = |variable: &Variable| target_at(memory, variable.address) != step.to;
            log.is_broken |= is_first || step.variable.as_ref().is_some_and(has_changed);
        }
        object
    }

    /// Claims a large container's entries, or an object's buffer. Returns false if the object changed meanwhile.
    fn claim_contents(&mut self, tree: &mut HolderTree, anchor: u64, step: &Step, object: &LiveObject) -> bool {
        let memory = LiveObjectReader(tree.graph);
        let now = || memory.read(step.to, step.expected);
        let mut is_whole = true;
        if let Some(entries) = &object.many_entries {
            self.claim_entries(tree, anchor, entries);
            is_whole &=
                now().and_then(|now| now.many_entries).is_some_and(|now| now.range.start == entries.range.start);
        }
        if let Some(buffer) = object.buffer {
            self.note_buffer(tree, anchor, buffer);
            // An array's size is read through pointers, which lead elsewhere once it is freed.
            is_whole &= buffer.kind != BlockKind::ArrayData || now().and_then(|now| now.buffer) == Some(buffer);
        }
        is_whole
    }

    /// The block that the tree has under this variable.
    fn head_at(&self, tree: &HolderTree, variable: &Variable) -> Option<BlockId> {
        match variable.owner {
            Owner::Frame { group, ref step } => self.locals.get(&(group, step.clone())).copied(),
            // The search would go through all the entries of a huge table, and find nothing.
            Owner::Block(block) if tree.graph.beyond_slots(block).contains(&variable.address) => None,
            Owner::Block(block) => {
                let (slot, id) = tree.graph.slots(block).find(|&(slot, _)| slot >= variable.address)?;
                (slot == variable.address && tree.parent_block(id) == Some(block)).then_some(id)
            }
        }
    }

    /// The entries of a container that has been copied, as by `results = results + [row]`.
    fn claim_entries(&mut self, tree: &mut HolderTree, anchor: u64, entries: &Span) {
        let graph = tree.graph;
        let memory = LiveObjectReader(graph);
        let range = entries.range.clone();
        let cost = (range.end - range.start) / BYTES_PER_READ;
        let unheld = |tree: &HolderTree, pointer| {
            graph.resolve(pointer).filter(|&id| graph.type_of(id).is_some() && tree.is_unclaimed(id))
        };
        let has_unheld = |sample: u64| {
            let bytes =
                memory.read_up_to(range.start + cost * sample / SAMPLES * BYTES_PER_READ, BYTES_PER_READ as usize);
            words(&bytes).any(|pointer| unheld(tree, pointer).is_some())
        };
        if cost > self.reads_left.into() || !(0..SAMPLES).any(has_unheld) {
            return;
        }
        self.reads_left -= cost as u32;
        Window::new(&memory, graph.cancellation).scan(range.clone(), &Ranges::from_iter([range]), |slot, value| {
            if let Some(id) = entries.reference(slot, value).and_then(|reference| unheld(tree, reference.target)) {
                self.claim(tree, anchor, id);
            }
        });
    }

    /// Claims the buffer's block. If the graph has none, notes the buffer so that its predecessor can be looked for.
    fn note_buffer(&mut self, tree: &mut HolderTree, anchor: u64, buffer: Buffer) {
        let graph = tree.graph;
        let is_same = |&(id, _): &(BlockId, u64)| graph.blocks.run_of(id).may_be_for(buffer.size);
        let same = graph.blocks.find(buffer.address).filter(is_same).map(|(id, _)| id);
        if let Some(id) = same.filter(|&id| tree.is_unclaimed(id) && graph.kind(id) == buffer.kind) {
            self.claim(tree, anchor, id);
        }
        let held = same.filter(|&id| tree.parent(id).is_some());
        if held.is_none_or(|id| was_unfinished(graph, id, buffer.size))
            && (SMALLEST_BUFFER..1 << 47).contains(&buffer.size)
            && self.buffers.len() < MOST_BUFFERS
        {
            self.buffers.push(Unmatched { anchor, buffer, is_new: held.is_none() });
        }
    }

    /// Puts a block below an anchor, with all that it leads to.
    fn claim(&mut self, tree: &mut HolderTree, anchor: u64, id: BlockId) {
        let Some(Anchor { variable, kind, head }) = self.anchors.get_mut(&anchor) else { return };
        match (*head, &variable.owner) {
            (Some(block), _) | (None, &Owner::Block(block)) => tree.adopt(block, id),
            (None, Owner::Frame { group, step }) => tree.add_root(*group, step, id),
        }
        if head.is_none() {
            tree.stand_ins.insert(id, StandIn { slot: variable.address, kind: *kind });
        }
        head.get_or_insert(id);
        tree.spread_new(|tree, from, to| tree.rank(from, to) <= EdgeRank::Owned);
    }

    /// Gives variables the blocks that their buffers have replaced. Without `guesses`, only blocks that are gone.
    pub fn replace_buffers(&mut self, tree: &mut HolderTree, large: &mut LargeBlocks, guesses: bool) {
        for it in std::mem::take(&mut self.buffers) {
            match large.predecessor(tree, self.anchors[&it.anchor].head, it.buffer, guesses && it.is_new) {
                Match::None => self.buffers.push(it),
                Match::Held => {}
                Match::Spare(id) => {
                    self.claim(tree, it.anchor, id);
                    tree.former_buffers.insert(id, it.buffer.kind);
                }
            }
        }
    }
}

/// `None` if the tree does not have the table that the link is in.
fn variable_of(tree: &HolderTree, owner: BlockId, link: &Link) -> Option<Variable> {
    let block = match link.table {
        Some(table) => tree.graph.resolve(table).filter(|&table| tree.parent_block(table) == Some(owner))?,
        None => owner,
    };
    Some(Variable { address: link.slot, owner: Owner::Block(block) })
}
