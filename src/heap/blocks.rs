//! Every allocated block, numbered, and found again by any address near its start.

use crate::cancellation::Cancellation;
use rustc_hash::FxHashMap;
use std::ops::Range;

pub type BlockId = u32;

/// Runs are at most this long, unless they are one block, and are indexed by stretches of this size.
const CELL: u64 = 64 << 10;
/// A cell of `malloc`'s heap may have thousands of runs, so it notes where each of so many parts begins.
const CELL_PARTS: usize = 16;
const CELL_PART: u64 = CELL / CELL_PARTS as u64;
/// The run of every so many blocks is noted.
const IDS_PER_GROUP: BlockId = 16;

/// The heap of a block from an allocator that is not understood. Such a block is known only through a pointer to it.
pub const FOREIGN: u8 = u8::MAX;

/// What the allocator keeps beside each block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockFormat {
    /// Nothing.
    Bare,
    /// A header of two words, of which the block before it may use the first.
    Chunk,
    /// The same header, in a mapping of its own.
    MappedChunk,
}

impl BlockFormat {
    fn header(self) -> u64 {
        match self {
            Self::Bare => 0,
            Self::Chunk | Self::MappedChunk => 16,
        }
    }

    /// The bytes of each block that the program cannot use.
    fn overhead(self) -> u64 {
        match self {
            Self::Bare => 0,
            Self::Chunk => 8,
            Self::MappedChunk => 16,
        }
    }
}

/// Blocks of one size that follow each other.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub start: u64,
    /// With the allocator's header.
    pub stride: u64,
    pub first: BlockId,
    pub count: u16,
    pub format: BlockFormat,
    /// The number of its heap, or [`FOREIGN`].
    pub heap: u8,
}

impl Run {
    pub fn is_foreign(&self) -> bool {
        self.heap == FOREIGN
    }

    pub fn end(&self) -> u64 {
        self.start + self.stride * u64::from(self.count)
    }

    /// Whether a request of this size may have been given one of its blocks.
    pub fn may_be_for(&self, size: u64) -> bool {
        const ROUNDING: u64 = 8192;
        // The next size class is at most a quarter larger.
        let slack = if self.format == BlockFormat::Bare && !self.is_foreign() { size / 4 } else { 0 };
        (size.saturating_sub(ROUNDING)..=size.saturating_add(ROUNDING + slack)).contains(&self.stride)
    }

    pub fn ids(&self) -> Range<BlockId> {
        self.first..self.first + BlockId::from(self.count)
    }

    /// The bytes that the program may use.
    pub fn usable(&self, id: BlockId) -> Range<u64> {
        let start = self.start + self.stride * u64::from(id - self.first);
        start..start + self.stride - self.format.overhead()
    }

    /// The bytes that the block stands for in the account.
    pub fn whole(&self, id: BlockId) -> Range<u64> {
        let start = self.usable(id).start - self.format.header();
        start..start + self.stride
    }
}

/// Collects runs in any order.
#[derive(Default)]
pub struct BlockList {
    runs: Vec<Run>,
    pub count: u64,
    /// Beyond this many blocks, they are only counted.
    most: u64,
}

impl BlockList {
    pub fn new(most: u64) -> Self {
        Self { most: most.min(1 << 30), ..Self::default() }
    }

    pub fn of_heap(&mut self, heap: u8) -> HeapBlocks<'_> {
        HeapBlocks { list: self, heap }
    }

    /// `None` if there were too many.
    pub fn finish(self, cancellation: &Cancellation) -> Option<Blocks> {
        if self.count > self.most {
            return None;
        }
        let mut runs = self.runs;
        sort(&mut runs, cancellation);
        runs.shrink_to_fit();
        let mut count = 0;
        let mut cells = FxHashMap::<u64, Cell>::default();
        let mut runs_of_groups = Vec::new();
        for (run, index) in cancellation.cut(&mut runs).zip(0..) {
            run.first = count;
            count += BlockId::from(run.count);
            for cell in run.start / CELL..=run.end().min(run.start + CELL) / CELL {
                cells
                    .entry(cell)
                    .or_insert_with(|| Cell::starting_with(index))
                    .add(run.start.saturating_sub(cell * CELL));
            }
            runs_of_groups.resize(count.div_ceil(IDS_PER_GROUP) as usize, index);
        }
        let span = runs.first().map_or(0, |run| run.start)..runs.last().map_or(0, Run::end);
        let known = runs.len();
        let large = runs.iter().copied().filter(|run| run.end() - run.start > CELL).collect();
        Some(Blocks {
            runs,
            known,
            large,
            count,
            most: self.most as BlockId,
            cells,
            runs_of_groups,
            span,
            foreign: FxHashMap::default(),
        })
    }
}

/// Through this, one heap adds its blocks to the list.
pub struct HeapBlocks<'a> {
    list: &'a mut BlockList,
    heap: u8,
}

impl HeapBlocks<'_> {
    /// How many blocks can be listed, in all heaps together.
    pub fn most(&self) -> u64 {
        self.list.most
    }

    /// False if blocks are only counted.
    pub fn is_listing(&self) -> bool {
        self.list.count <= self.list.most
    }

    /// Adds `count` blocks in a row, the first of which the program knows by the address `start`. Together they should
    /// take no more than 64 KiB, unless there is only one.
    pub fn add(&mut self, format: BlockFormat, start: u64, stride: u64, count: u16) {
        let (list, heap) = (&mut *self.list, self.heap);
        list.count += u64::from(count);
        if list.count > list.most {
            list.runs = Vec::new();
            return;
        }
        // Chunks come one at a time, and neighbours of one size share a run.
        if let Some(last) = list.runs.last_mut()
            && format == BlockFormat::Chunk
            && (last.format, last.heap, last.stride) == (format, heap, stride)
            && last.end() == start
            && start + stride - last.start <= CELL
        {
            last.count += count;
        } else {
            list.runs.push(Run { start, stride, first: 0, count, format, heap });
        }
    }
}

/// Sorts in halves, so that a cancellation is noticed soon.
fn sort(runs: &mut [Run], cancellation: &Cancellation) {
    const SORTED_AT_ONCE: usize = 1 << 18;
    if cancellation.check().is_err() || runs.is_sorted_by_key(|run| run.start) {
        return;
    }
    if runs.len() <= SORTED_AT_ONCE {
        return runs.sort_unstable_by_key(|run| run.start);
    }
    let (lower, _, upper) = runs.select_nth_unstable_by_key(runs.len() / 2, |run| run.start);
    sort(lower, cancellation);
    sort(upper, cancellation);
}

/// The runs that reach into one stretch of addresses.
struct Cell {
    first: u32,
    /// For each part, how many of them start before its end.
    counts: [u16; CELL_PARTS],
}

impl Cell {
    fn starting_with(first: u32) -> Self {
        Self { first, counts: [0; CELL_PARTS] }
    }

    fn add(&mut self, offset: u64) {
        for count in &mut self.counts[(offset / CELL_PART) as usize..] {
            *count = count.saturating_add(1);
        }
    }

    /// The indices of the runs that an offset may be in.
    #[inline]
    fn candidates(&self, offset: u64) -> Range<usize> {
        let part = (offset / CELL_PART) as usize;
        let before = part.checked_sub(1).map_or(0, |previous| self.counts[previous].saturating_sub(1));
        self.first as usize + usize::from(before)..self.first as usize + usize::from(self.counts[part])
    }
}

pub struct Blocks {
    /// The first `known` are in address order. Foreign ones follow.
    pub runs: Vec<Run>,
    known: usize,
    /// Copies of those that are longer than a cell.
    large: Vec<Run>,
    pub count: BlockId,
    most: BlockId,
    cells: FxHashMap<u64, Cell>,
    runs_of_groups: Vec<u32>,
    span: Range<u64>,
    /// By the pointer through which each was found.
    foreign: FxHashMap<u64, BlockId>,
}

impl Blocks {
    /// The block that `address` is in, and how far into it. Deep inside a large block, it finds nothing.
    #[inline]
    pub fn find(&self, address: u64) -> Option<(BlockId, u64)> {
        if self.span.contains(&address)
            && let Some(cell) = self.cells.get(&(address / CELL))
            && let Some(found) = inside(&self.runs[cell.candidates(address % CELL)], address)
        {
            return Some(found);
        }
        let id = *self.foreign.get(&address)?;
        Some((id, address.wrapping_sub(self.usable(id).start)))
    }

    /// The same anywhere in a block, but slower.
    pub fn containing(&self, address: u64) -> Option<(BlockId, u64)> {
        // Only a block that is longer than a cell can have an address that `find` misses.
        let large = &self.large[..self.large.partition_point(|run| run.start <= address)];
        inside(&large[large.len().saturating_sub(1)..], address).or_else(|| self.find(address))
    }

    /// The runs of understood allocators that have some of these addresses.
    pub fn runs_within(&self, range: Range<u64>) -> &[Run] {
        let known = &self.runs[..self.known];
        let later = &known[known.partition_point(|run| run.end() <= range.start)..];
        &later[..later.partition_point(|run| run.start < range.end)]
    }

    pub fn foreign_runs(&self) -> &[Run] {
        &self.runs[self.known..]
    }

    #[inline]
    pub fn run_of(&self, id: BlockId) -> &Run {
        // Each foreign block has a run of its own, and these come last.
        let from_end = (self.count - id) as usize;
        if from_end <= self.runs.len() - self.known {
            return &self.runs[self.runs.len() - from_end];
        }
        let mut index = self.runs_of_groups[(id / IDS_PER_GROUP) as usize] as usize;
        while self.runs[index].ids().end <= id {
            index += 1;
        }
        &self.runs[index]
    }

    pub fn usable(&self, id: BlockId) -> Range<u64> {
        self.run_of(id).usable(id)
    }

    /// `None` if there are too many blocks.
    pub fn add_foreign(&mut self, pointer: u64, range: Range<u64>) -> Option<BlockId> {
        if self.is_full() || range.is_empty() {
            return None;
        }
        let id = self.count;
        self.runs.push(Run {
            start: range.start,
            stride: range.end - range.start,
            first: id,
            count: 1,
            format: BlockFormat::Bare,
            heap: FOREIGN,
        });
        self.foreign.insert(pointer, id);
        self.count += 1;
        Some(id)
    }

    /// What the list of the blocks takes.
    pub fn own_bytes(&self) -> u64 {
        // A table that is being enlarged exists twice, and the new one is half empty.
        const TABLE_ENTRY: usize = 60;
        let tables = (3 * self.cells.len() + self.foreign.len()) * TABLE_ENTRY;
        (size_of_val(&self.runs[..]) + size_of_val(&self.runs_of_groups[..]) + tables) as u64
    }

    pub fn is_full(&self) -> bool {
        self.count >= self.most
    }
}

#[inline]
fn inside(runs: &[Run], address: u64) -> Option<(BlockId, u64)> {
    let run = &runs[runs.partition_point(|run| run.start <= address).checked_sub(1)?];
    let offset = address - run.start;
    if offset < run.stride {
        return Some((run.first, offset));
    }
    // A run of several blocks fits in 32 bits, in which division is much quicker.
    let (offset, stride) = (u32::try_from(offset).ok()?, run.stride as u32);
    let number = offset.checked_div(stride)?;
    (number < run.count.into()).then(|| (run.first + number, (offset % stride).into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_indices_find_what_a_search_of_all_blocks_would(
            layout in prop::collection::vec((prop_oneof![0..3u64, 0..9000u64], prop_oneof![1..40u64, 1..20_000u64], 1..200u16), 1..150),
            addresses in prop::collection::vec(any::<prop::sample::Index>(), 200),
        ) {
            let (mut list, mut all, mut end) = (BlockList::new(u64::MAX), Vec::new(), CELL);
            for (gap, words, count) in layout {
                let (start, stride) = (end + 8 * gap, 8 * words);
                let count = count.min((CELL / stride).max(1) as u16);
                list.of_heap(0).add(BlockFormat::Bare, start, stride, count);
                all.extend((0..u64::from(count)).map(|number| start + number * stride..start + (number + 1) * stride));
                end = start + stride * u64::from(count);
            }
            let blocks = list.finish(&Cancellation::never()).unwrap();
            for (block, id) in all.iter().zip(0..) {
                prop_assert_eq!(&blocks.usable(id), block);
                prop_assert_eq!(blocks.find(block.start), Some((id, 0)));
            }
            for address in addresses.iter().map(|it| it.index(end as usize + 100) as u64) {
                let expected = all.iter().zip(0..).find(|(block, _)| block.contains(&address));
                prop_assert_eq!(blocks.containing(address), expected.map(|(block, id)| (id, address - block.start)));
            }
        }
    }
}
