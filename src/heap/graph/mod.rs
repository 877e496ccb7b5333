//! All blocks, what each is, and which points to which.
//!
//! The heap is read twice from end to end, which is far quicker than following pointers: first to tell what each
//! block is, then for its pointers. Where an object's structure is unknown, any word that leads to a block counts, so
//! every extension's types work. The edges are therefore not exact: they include possible references, and leave out
//! weak ones and long repetitions. To count references, use the walk in `objects/` itself.

mod classify;
mod edges;
mod kinds;
mod live;
mod loose;
mod moved;
mod padding;
mod word_filter;

pub use kinds::{BlockKind, U24};
pub use live::{Buffer, Expected, Link, LiveObject, LiveObjectReader};
pub use loose::PointerToNewBlock;

use super::allocators::{Heaps, Role};
use super::blocks::{BlockId, Blocks, Run};
use super::objects::{HEAD, Object, Shape, Type, header};
use crate::arch::SMALLEST_PAGE;
use crate::cancellation::Cancellation;
use crate::pyframes::Runtime;
use crate::pyframes::layout::Layout;
use crate::recording::Part;
use crate::remote::Memory;
use crate::remote::memory::non_faulting::NonFaultingReader;
use crate::remote::memory::ranges::Ranges;
use crate::remote::memory::{Paged, word};
use crate::remote::pages::footprint::Footprint;
use loose::LoosePointers;
use padding::Padding;
use rustc_hash::FxHashMap;
use std::io;
use std::mem::take;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use word_filter::WordFilter;

pub const NO_SLOT: u16 = u16::MAX;
/// What the graph and the search for holders take: at least, and for each block and edge beside the list of blocks.
pub const FIXED_BYTES: u64 = 12 << 20;
const BYTES_PER_BLOCK: u64 = 28;
const BYTES_PER_EDGE: u64 = 14;
const MOST_EDGES: u64 = 1 << 31;

/// Where the objects are that no understood allocator hands out.
pub struct Foreign {
    pub memory: Ranges,
    /// Whether any object may be there, to be found through pointers to it.
    pub has_objects: bool,
}

pub struct Graph<'a> {
    /// Once it is set, every pass over the blocks ends early, and the result is to be dropped.
    pub cancellation: &'a Cancellation<'a>,
    /// As the subject gave it before anything was read.
    pub run_time: Option<Duration>,
    room: u64,
    most_edges: usize,
    /// For scattered reads. It keeps the pages that they touch.
    pub memory: &'a Paged<NonFaultingReader<'a>>,
    pub heaps: &'a Heaps<'a>,
    pub runtime: &'a Runtime,
    pub blocks: Blocks,
    pub kinds: Vec<BlockKind>,
    pub types: Vec<Rc<Type>>,
    /// For an array that others are views of, their bytes.
    pub viewed: FxHashMap<BlockId, u64>,
    /// The objects of ONNX Runtime's arenas.
    pub pools: Vec<BlockId>,
    /// Objects on the cycle collector's lists.
    pub tracked: u64,
    /// The edges of block `n` are `targets[starts[n]..starts[n + 1]]`.
    starts: Vec<u32>,
    targets: Vec<BlockId>,
    /// For each edge, which word of its block held the pointer, or `NO_SLOT`.
    slots: Vec<u16>,
    pub loose: LoosePointers,
    statics: Ranges,
    words: WordFilter,
    /// Memory that no understood allocator hands out.
    foreign: Ranges,
    /// Objects may be there too, and are then found through pointers to them.
    discovers: bool,
    padding: Padding,
    known_types: FxHashMap<u64, Option<U24>>,
    known_classes: FxHashMap<u64, Option<classify::Native>>,
}

impl<'a> Graph<'a> {
    /// It fails with `OutOfMemory` where `room` is not enough.
    pub fn read(
        memory: &'a Paged<NonFaultingReader<'a>>,
        runtime: &'a Runtime,
        heaps: &'a Heaps<'a>,
        blocks: Blocks,
        foreign: Foreign,
        room: u64,
        cancellation: &'a Cancellation<'a>,
    ) -> io::Result<Self> {
        let mut kinds = vec![BlockKind::Raw; blocks.count as usize];
        for (id, _) in heaps.cached_blocks().filter_map(|address| blocks.find(address)) {
            kinds[id as usize] = BlockKind::Free;
        }
        let mut graph = Self {
            statics: super::regions::static_data(memory.memory.modules),
            words: WordFilter::new(&memory.memory.footprint.mappings),
            memory,
            heaps,
            runtime,
            starts: Vec::with_capacity(kinds.len() + 1),
            blocks,
            kinds,
            types: Vec::new(),
            viewed: FxHashMap::default(),
            pools: Vec::new(),
            tracked: 0,
            targets: Vec::new(),
            slots: Vec::new(),
            loose: LoosePointers::default(),
            foreign: foreign.memory,
            discovers: foreign.has_objects,
            padding: Padding::default(),
            cancellation,
            room,
            run_time: None,
            most_edges: 0,
            known_types: FxHashMap::default(),
            known_classes: FxHashMap::default(),
        };
        graph.classify_all();
        cancellation.check()?;
        graph.link_all()?;
        graph.memory.forget();
        Ok(graph)
    }

    /// Works out how many edges fit in the room that the blocks leave. Fails if there are that many already.
    fn share_room(&mut self) -> io::Result<()> {
        let taken = FIXED_BYTES + self.blocks.own_bytes() + u64::from(self.blocks.count) * BYTES_PER_BLOCK;
        self.most_edges = (self.room.saturating_sub(taken) / BYTES_PER_EDGE).min(MOST_EDGES) as usize;
        if self.targets.len() < self.most_edges { Ok(()) } else { Err(io::ErrorKind::OutOfMemory.into()) }
    }

    /// The IDs of all blocks, until the work is cancelled.
    pub fn ids(&self) -> impl Iterator<Item = BlockId> {
        self.cancellation.cut(0..self.blocks.count)
    }

    pub fn layout(&self) -> &'a Layout {
        &self.runtime.layout
    }

    /// For reads that need no cache.
    pub fn reader(&self) -> &'a NonFaultingReader<'a> {
        &self.memory.memory
    }

    pub fn footprint(&self) -> &'a Footprint {
        self.reader().footprint
    }

    pub fn kind(&self, id: BlockId) -> BlockKind {
        self.kinds[id as usize]
    }

    pub fn edges(&self, id: BlockId) -> &[BlockId] {
        &self.targets[self.starts[id as usize] as usize..self.starts[id as usize + 1] as usize]
    }

    pub fn edge_count(&self) -> usize {
        self.targets.len()
    }

    /// Its `starts`, `targets` and `slots`. Only its blocks may be asked about afterwards.
    pub fn take_edges(&mut self) -> (Vec<u32>, Vec<BlockId>, Vec<u16>) {
        (take(&mut self.starts), take(&mut self.targets), take(&mut self.slots))
    }

    /// Where the block had its pointers when it was read, as far as that is noted. A variable may have changed since.
    pub fn slots(&self, id: BlockId) -> impl Iterator<Item = (u64, BlockId)> {
        let start = self.blocks.usable(id).start;
        let slots = &self.slots[self.starts[id as usize] as usize..];
        let noted = slots.iter().zip(self.edges(id)).filter(|(slot, _)| **slot != NO_SLOT);
        noted.map(move |(&slot, &to)| (start + 8 * u64::from(slot), to))
    }

    /// The address of the word with this number in a block, if it is near enough to have one.
    pub fn slot_address(&self, id: BlockId, slot: u16) -> Option<u64> {
        (slot != NO_SLOT).then(|| self.blocks.usable(id).start + 8 * u64::from(slot))
    }

    /// The end of a block that is too long for `slots`.
    pub fn beyond_slots(&self, id: BlockId) -> Range<u64> {
        let block = self.blocks.usable(id);
        block.end.min(block.start + 8 * u64::from(NO_SLOT))..block.end
    }

    pub fn type_of(&self, id: BlockId) -> Option<&Type> {
        self.type_by(self.kind(id))
    }

    pub fn type_by(&self, kind: BlockKind) -> Option<&Type> {
        if let BlockKind::Object(index) = kind { Some(&self.types[index.get()]) } else { None }
    }

    /// The type of the object at any address, static ones included, if the heap has objects of that type.
    pub fn type_at(&self, address: u64) -> Option<&Type> {
        let index = (*self.known_types.get(&self.memory.peek(address, self.layout().object_type))?)?;
        Some(&self.types[index.get()])
    }

    pub fn is_from_malloc(&self, id: BlockId) -> bool {
        matches!(self.heaps.role_of(self.blocks.run_of(id)), Some(Role::Malloc { .. }))
    }

    /// An object's reference count as `memory` has it. `None` if it has been freed.
    pub fn count_in(&self, memory: &impl Memory, id: BlockId) -> Option<u64> {
        let object = memory.read_array::<{ header::LONGEST }>(self.address(id)).ok()?;
        if word(&object, self.layout().object_type) != self.type_of(id)?.address {
            return None;
        }
        header::reference_count(self.layout(), &object)
    }

    pub fn is_static(&self, address: u64) -> bool {
        self.statics.contains(address)
    }

    /// A quick test, which every pointer passes.
    #[inline]
    pub fn may_be_address(&self, word: u64) -> bool {
        self.words.may_be_address(word)
    }

    /// Whether the process has not run since its pages were counted, so that nothing needs a second look.
    pub fn is_unchanged(&self) -> bool {
        self.run_time.is_some() && self.run_time == self.reader().modules.subject.run_time_at_rest()
    }

    pub fn shape_of(&self, id: BlockId) -> Option<Shape> {
        self.type_of(id).map(|it| it.shape)
    }

    /// Where the object in a block starts, or else the block itself.
    pub fn address(&self, id: BlockId) -> u64 {
        self.address_in(self.blocks.run_of(id), id)
    }

    fn address_in(&self, run: &Run, id: BlockId) -> u64 {
        run.usable(id).start + self.type_of(id).map_or(0, |it| it.lead + self.padding_in(run))
    }

    #[inline]
    fn padding_in(&self, run: &Run) -> u64 {
        self.padding.of(self.heaps.role_of(run))
    }

    /// Reads the object in a block again, and passes it to `use_it`. `None` if the block is no object.
    pub fn with_object<T>(&self, id: BlockId, use_it: impl FnOnce(&Object) -> T) -> Option<T> {
        let class = self.type_of(id)?;
        let block = self.address(id) - class.lead..self.blocks.usable(id).end;
        let bytes = self.memory.read_up_to(block.start, HEAD);
        Some(use_it(&Object::in_block(self.layout(), class, block, &bytes)))
    }

    /// The block that a pointer leads to, unless it points where no pointer to such a block would.
    #[inline]
    pub fn resolve(&self, pointer: u64) -> Option<BlockId> {
        let (id, offset) = self.blocks.find(pointer)?;
        let is_fitting = match self.kind(id) {
            BlockKind::Free => false,
            // From 3.14 the lowest bit may be a tag.
            BlockKind::Object(index) => self.padding.may_be((offset & !1).wrapping_sub(self.types[index.get()].lead)),
            // Alignment, or a shared pointer's counts, may come first.
            kind => offset <= if kind.is_data() { SMALLEST_PAGE } else { 64 },
        };
        is_fitting.then_some(id)
    }

    /// The bytes of a block that took memory when the pages were counted.
    #[inline]
    pub fn resident(&self, run: &Run, id: BlockId) -> u64 {
        if run.stride <= SMALLEST_PAGE {
            run.stride
        } else if run.is_foreign() {
            // A buffer that is newer than the count may lie where a known block was.
            self.foreign.bytes_in(run.whole(id))
        } else {
            self.footprint().present.bytes_in(run.whole(id))
        }
    }

    /// Each live block, with its resident bytes and its size.
    pub fn each_block(&self, mut visit: impl FnMut(BlockId, u64, u64)) {
        for run in self.cancellation.cut(&self.blocks.runs) {
            for id in run.ids().filter(|&id| self.kind(id) != BlockKind::Free) {
                visit(id, self.resident(run, id), run.stride);
            }
        }
    }

    /// The blocks that belong in this part of the account: their resident bytes in heaps of `malloc`'s, and where the
    /// foreign ones are. Python's own heaps are counted as objects already.
    pub fn blocks_of(&self, part: Part) -> (u64, Ranges) {
        let mut in_malloc = 0;
        let mut foreign = Vec::new();
        for run in self.cancellation.cut(&self.blocks.runs) {
            let ids = run.ids().filter(|&id| self.kind(id).part() == Some(part));
            let blocks = ids.map(|id| run.whole(id));
            match self.heaps.role_of(run) {
                Some(Role::PythonObjects) => {}
                Some(Role::Malloc { .. }) => {
                    in_malloc += blocks.map(|block| self.footprint().anonymous.bytes_in(block)).sum::<u64>();
                }
                None => foreign.extend(blocks),
            }
        }
        (in_malloc, foreign.into_iter().collect())
    }
}
