//! Pointers that are no ordinary edges: those into the middle of a native block, and those to blocks that are newer
//! than the list. They only serve to find owners for what would otherwise seem lost.

use super::word_filter::{ADDRESS_BITS, FURTHEST_NEW_MEMORY};
use super::{BlockKind, Graph, LiveObjectReader};
use crate::heap::allocators::Role;
use crate::heap::blocks::{BlockFormat, BlockId, Run};
use crate::heap::objects::header::reference_count;
use crate::heap::objects::{Object, Shape, Span, Strength};
use crate::pyframes::layout::fixed::WORD;
use crate::recording::Part;
use crate::remote::Memory;
use crate::remote::memory::{Paged, word};

const MOST_TO_NEW_BLOCKS: usize = 1 << 17;
const DEEPEST_INTO_NEW_BLOCK: u64 = 2048;
const MOST_COVERED_RUNS: usize = 16;
/// Of one span in a new block, only this many words are read.
const MOST_WORDS: u64 = 1 << 21;

#[derive(Default)]
pub struct LoosePointers {
    /// From which block into which, in the order of the former.
    pub interior: Vec<(BlockId, BlockId)>,
    pub to_new_blocks: Vec<PointerToNewBlock>,
    last: (BlockId, u64),
}

#[derive(Clone, Copy)]
pub struct PointerToNewBlock {
    pub from: BlockId,
    /// Which word of that block it is.
    pub slot: u16,
    pub address: u64,
}

pub struct NewBlock {
    pub kind: BlockKind,
    pub pointers: Vec<u64>,
}

impl Graph<'_> {
    /// For a word of the block `from` that `resolve` does not accept.
    pub(super) fn note_loose_pointer(&mut self, from: BlockId, slot: u16, pointer: u64) {
        if std::mem::replace(&mut self.loose.last, (from, pointer)) == (from, pointer) || self.is_outside_heaps(pointer)
        {
            return;
        }
        if let Some(to) = self.resolve_interior(pointer) {
            let is_news = to != from && self.loose.interior.last() != Some(&(from, to));
            if is_news && self.targets.len() + self.loose.interior.len() < self.most_edges {
                self.loose.interior.push((from, to));
            }
        } else if self.loose.to_new_blocks.len() < MOST_TO_NEW_BLOCKS
            && (pointer.is_multiple_of(2 * WORD) || self.shape_of(from) == Some(Shape::Other))
            && self.may_be_new_block(pointer)
        {
            self.loose.to_new_blocks.push(PointerToNewBlock { from, slot, address: pointer });
        }
    }

    /// Whether a pointer that `resolve` does not accept is of no further interest.
    #[inline]
    pub fn is_outside_heaps(&self, pointer: u64) -> bool {
        self.words.is_outside_heaps(pointer, &self.footprint().mappings, &self.statics)
    }

    /// The native block that a pointer leads anywhere into.
    pub fn resolve_interior(&self, pointer: u64) -> Option<BlockId> {
        let (id, offset) = self.blocks.containing(pointer & ADDRESS_BITS)?;
        if !matches!(self.kind(id), BlockKind::Raw | BlockKind::ArrayData) {
            return None;
        }
        // glibc's own links lead to the header of the next chunk, which overlaps this one's end.
        let run = self.blocks.run_of(id);
        (run.format != BlockFormat::Chunk || offset + 16 < run.stride).then_some(id)
    }

    pub fn interior_edges(&self, id: BlockId) -> impl Iterator<Item = BlockId> {
        let all = &self.loose.interior;
        let own = all[all.partition_point(|&(from, _)| from < id)..].iter().take_while(move |&&(from, _)| from == id);
        own.map(|&(_, to)| to)
    }

    /// Whether the address was free, or not mapped yet, when the blocks were listed.
    pub fn may_be_new_block(&self, pointer: u64) -> bool {
        let pointer = pointer & ADDRESS_BITS;
        // `malloc` may have merged an object's block with others since, and cut them up anew.
        let may_be_reused = |id| match self.kind(id) {
            BlockKind::Free => true,
            // Much points into classes and code, which last.
            _ if matches!(self.shape_of(id), Some(Shape::Type | Shape::Code)) => false,
            kind => kind.part() == Some(Part::PythonObjects) && self.is_from_malloc(id),
        };
        let mappings = &self.footprint().mappings;
        let index = mappings.partition_point(|mapping| mapping.range.end <= pointer);
        match mappings.get(index) {
            Some(mapping) if mapping.range.start <= pointer => {
                mapping.is_anonymous() && self.blocks.containing(pointer).is_none_or(|(id, _)| may_be_reused(id))
            }
            next => {
                next.is_some_and(|next| next.range.start - pointer < FURTHEST_NEW_MEMORY)
                    || mappings[..index].last().is_some_and(|last| pointer - last.range.end < FURTHEST_NEW_MEMORY)
            }
        }
    }

    /// Whether its allocator shows that the block is no longer the one that was listed.
    pub fn is_replaced(&self, id: BlockId) -> bool {
        self.is_replaced_in(self.reader(), id)
    }

    pub fn is_replaced_in(&self, memory: &impl Memory, id: BlockId) -> bool {
        let run = self.blocks.run_of(id);
        let alone = Run { start: run.usable(id).start, first: id, count: 1, ..*run };
        self.heaps.heap_of(run).is_some_and(|heap| heap.has_freed(&alone, &|at| memory.peek(at, 0)))
    }

    /// Whether the block has been freed since it was listed, as far as its allocator tells.
    pub fn is_free_now(&self, id: BlockId) -> bool {
        let run = self.blocks.run_of(id);
        let read_word = |at| self.reader().peek(at, 0);
        self.heaps.heap_of(run).is_some_and(|heap| heap.is_free_now(run.usable(id).start, run.stride, &read_word))
    }

    /// Whether there is an object at this address now, in a block that the graph has as something else.
    pub fn is_reused_for_object(&self, address: u64) -> bool {
        let Some((id, _)) = self.blocks.find(address).filter(|_| address.is_multiple_of(WORD)) else { return false };
        let head = LiveObjectReader(self).head(address);
        let class = self.known_types.get(&word(&head, self.layout().object_type)).copied().flatten();
        reference_count(self.layout(), &head).is_some()
            && class.is_some_and(|it| self.kind(id) != BlockKind::Object(it))
    }

    /// The object at this address as it is now, or else, if `wants_native`, the native block.
    pub fn read_new_block(&self, address: u64, wants_native: bool) -> Option<NewBlock> {
        let memory = LiveObjectReader(self);
        let layout = self.layout();
        let head = if address.is_multiple_of(WORD) { memory.head(address) } else { Vec::new() };
        let mut pointers = Vec::new();
        let mut add = |span: Span| {
            let references = span.first(MOST_WORDS).read(&memory).into_iter();
            pointers.extend(references.filter(|it| it.strength != Strength::Weak).map(|it| it.target));
        };
        if reference_count(layout, &head).is_some()
            && let Some(&Some(index)) = self.known_types.get(&word(&head, layout.object_type))
        {
            let class = &self.types[index.get()];
            let lead = memory.read_up_to(address.checked_sub(class.lead)?, class.lead as usize);
            let object = Object { layout, class, address, lead: &lead, head: &head, block_end: None };
            object.each_span(&memory, |span, _| add(span));
            return Some(NewBlock { kind: BlockKind::Object(index), pointers });
        }
        if !wants_native {
            return None;
        }
        let (address, size) = self.new_native_block_around(address & ADDRESS_BITS)?;
        // Any word may look like a header by chance. A real new block covers few listed ones, all from `malloc`.
        let covered = self.blocks.runs_within(address..address + size);
        let is_of_malloc = |run| matches!(self.heaps.role_of(run), Some(Role::Malloc { .. }));
        if covered.len() > MOST_COVERED_RUNS || !covered.iter().all(is_of_malloc) {
            return None;
        }
        add(Span::unknown(address..address + size));
        Some(NewBlock { kind: BlockKind::Raw, pointers })
    }

    /// Its start and its size. The start is the nearest place before the address that has a sound header.
    fn new_native_block_around(&self, address: u64) -> Option<(u64, u64)> {
        let memory = Paged::keeping(4, LiveObjectReader(self));
        let last = address - address % (2 * WORD);
        // Most stale pointers are aligned, and a search from each would be slow.
        let depth = if last == address { 0 } else { DEEPEST_INTO_NEW_BLOCK };
        let starts = (last.saturating_sub(depth)..=last).rev().step_by(2 * WORD as usize);
        let mut blocks =
            starts.filter_map(|start| Some((start, self.heaps.size_of_new_block(start, &|at| memory.peek(at, 0))?)));
        blocks.next().filter(|&(start, size)| address < start + size)
    }
}
