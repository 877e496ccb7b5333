//! mimalloc 3. A table among the allocator's variables leads to its arenas, whose bitmaps tell which slices are free.
//! A page's descriptor is at its start, or in a table at the start of its arena.

use super::page::MimallocPage;
use super::{NAME, SLICE};
use crate::heap::allocators::size_classes::{
    ADDRESS_LIMIT, SizeClassHeap, Span, SpanReader, SpanState, StateWord, possible_owners,
};
use crate::heap::allocators::{AllocatorHeap, Context, Page};
use crate::remote::Memory;
use crate::remote::memory::{Window, word, words};
use std::ops::Range;

/// In an arena: the variable that lists it. That has its arenas within so many bytes.
const ARENA_OWNER: u64 = 24;
const OWNER_SIZE: u64 = 4096;
/// Where it has its number of slices, and then how many of those its own tables take: in 3.1, and later.
const ARENA_SLICES: [u64; 2] = [32, 40];
const ARENA_HEADER: usize = 160;
/// A bitmap starts with its number of chunks, and ends with those.
const CHUNK_BITS: u64 = 512;
const MOST_CHUNKS: u64 = 512;

// In a page's descriptor.
const FREE: u64 = 8;
/// `used`, `capacity` and `reserved`, of 16 bits each.
const COUNTS: u64 = 16;
const LOCAL_FREE: u64 = 24;
const THREAD_FREE: u64 = 32;
const BLOCK_SIZE: u64 = 40;
const START: u64 = 48;
const LONGEST_DESCRIPTOR: usize = 120;
/// Its last part tells where its memory is from: two words, and then one of these kinds.
const ORIGIN_SIZE: u64 = 24;
const FROM_KERNEL: u32 = 4;
const FROM_ARENA: u32 = 7;

#[derive(Clone, Copy)]
struct Layout {
    size: u64,
    /// Whether it has the start of its blocks as a number of words from itself, as from 3.4 on.
    has_relative_start: bool,
}

const LAYOUTS: [Layout; 2] =
    [Layout { size: 112, has_relative_start: true }, Layout { size: 120, has_relative_start: false }];

impl Layout {
    /// The two words of its origin, if that is of this kind.
    fn origin(self, descriptor: &[u8], kind: u32) -> Option<(u64, u64)> {
        let [first, second, own_kind] = [0, 8, 16].map(|offset| word(descriptor, self.size - ORIGIN_SIZE + offset));
        (own_kind as u32 == kind).then_some((first, second))
    }

    /// `None` unless its blocks lie in `range`.
    fn page(self, descriptor: &[u8], address: u64, range: &Range<u64>) -> Option<MimallocPage> {
        let (start, counts) = (word(descriptor, START), word(descriptor, COUNTS));
        let page = MimallocPage {
            first: if self.has_relative_start { address + 8 * u64::from(start as u32) } else { start },
            block_size: word(descriptor, BLOCK_SIZE),
            used: counts & 0xffff,
            capacity: (counts >> 16) & 0xffff,
            reserved: (counts >> 32) & 0xffff,
            lists: [FREE, LOCAL_FREE, THREAD_FREE].map(|offset| word(descriptor, offset)),
            state_word: StateWord { address: address + COUNTS, value: counts },
        };
        page.fits(range).then_some(page)
    }
}

pub fn find<'a>(context: Context<'a>) -> Vec<Box<dyn AllocatorHeap + 'a>> {
    let (memory, resident) = (context.memory, &context.memory.footprint.anonymous);
    let mut window = Window::new(&memory, context.cancellation);
    let addresses = resident.iter().next().map_or(0, |run| run.start)..ADDRESS_LIMIT;
    let mut heaps = Vec::new();
    for module in possible_owners(memory) {
        let mut starts = Vec::new();
        for variables in module.data_ranges() {
            window.scan(variables, resident, |slot, value| {
                let is_listed_here = || slot.wrapping_sub(memory.peek(value, ARENA_OWNER)) < OWNER_SIZE;
                if value.is_multiple_of(SLICE)
                    && addresses.contains(&value)
                    && resident.contains(value)
                    && is_listed_here()
                {
                    starts.push(value);
                }
            });
        }
        starts.sort_unstable();
        starts.dedup();
        starts.retain(|&start| Arena::read(&memory, start).is_some());
        if !starts.is_empty() {
            heaps.push(SizeClassHeap::boxed(context, NAME, Some(module), Arenas { memory, starts }));
        }
    }
    heaps
}

struct Bitmap(Vec<u8>);

impl Bitmap {
    fn has(&self, slice: u64) -> bool {
        self.0.get((slice / 8) as usize).is_some_and(|byte| (byte >> (slice % 8)) & 1 != 0)
    }
}

struct Arena {
    start: u64,
    slices: u64,
    own_slices: u64,
    free: Bitmap,
    /// The free slices that are still to be given back to the kernel.
    to_purge: Bitmap,
    /// The table of descriptors, with one for each slice, or 0.
    descriptors: u64,
}

impl Arena {
    fn read(memory: &impl Memory, start: u64) -> Option<Self> {
        let header = memory.read_array::<ARENA_HEADER>(start).ok().filter(|_| start < ADDRESS_LIMIT)?;
        // Its pointers to its own bitmaps come in this order, behind fields that differ between releases.
        let is_first_bitmap = |pointer: u64| (start + 1..start + SLICE).contains(&pointer);
        let pointers: Vec<u64> = words(&header).skip_while(|&it| !is_first_bitmap(it)).collect();
        let &[free, committed, dirty, to_purge, next] = pointers.first_chunk()?;
        let chunks = memory.read_u64(free).ok().filter(|chunks| (1..=MOST_CHUNKS).contains(chunks))?;
        let bitmap_size = dirty.checked_sub(committed).filter(|&size| to_purge.checked_sub(dirty) == Some(size))?;
        let end_of_purge = to_purge.checked_add(bitmap_size)?;
        let bits_before = |end: u64| {
            let length = chunks * CHUNK_BITS / 8;
            memory.read_vec(end.checked_sub(length)?, length as usize).ok().map(Bitmap)
        };
        let mut counts = ARENA_SLICES.into_iter().map(|offset| (word(&header, offset), word(&header, offset + 8)));
        let (slices, own_slices) =
            counts.find(|&(all, own)| all.div_ceil(CHUNK_BITS) == chunks && (1..all).contains(&own))?;
        // Releases without that table have one more bitmap in its place.
        let has_table = next > end_of_purge && next < start + own_slices * SLICE;
        let (free, to_purge) = (bits_before(committed)?, bits_before(end_of_purge)?);
        Some(Self { start, slices, own_slices, free, to_purge, descriptors: if has_table { next } else { 0 } })
    }

    fn range(&self, slices: Range<u64>) -> Range<u64> {
        self.start + slices.start * SLICE..self.start + slices.end * SLICE
    }

    /// The page that starts at this slice, and all its memory.
    fn page_at(&self, memory: &impl Memory, slice: u64) -> Option<(MimallocPage, Range<u64>)> {
        let read = |layout: Layout, address: u64| {
            let descriptor = memory.read_array::<LONGEST_DESCRIPTOR>(address).ok()?;
            let (arena, slices) = layout.origin(&descriptor, FROM_ARENA)?;
            let end = slice + (slices >> 32);
            let range = (arena == self.start && slices as u32 == slice as u32 && end <= self.slices)
                .then(|| self.range(slice..end))?;
            Some((layout.page(&descriptor, address, &range)?, range))
        };
        let in_table =
            |layout: Layout| (self.descriptors != 0).then(|| read(layout, self.descriptors + slice * layout.size))?;
        LAYOUTS.into_iter().find_map(|layout| in_table(layout).or_else(|| read(layout, self.start + slice * SLICE)))
    }

    /// `None` if it is in use, but no page starts there.
    fn span_at(&self, memory: &impl Memory, slice: u64) -> Option<Span> {
        if self.free.has(slice) {
            let is_releasable = self.to_purge.has(slice);
            let is_alike = |&other: &u64| self.free.has(other) && self.to_purge.has(other) == is_releasable;
            let count = (slice..self.slices).take_while(is_alike).count() as u64;
            return Some(Span { range: self.range(slice..slice + count), state: SpanState::Free { is_releasable } });
        }
        let (page, range) = self.page_at(memory, slice)?;
        let read_again = || self.page_at(memory, slice).filter(|(_, now)| *now == range).map(|(page, _)| page);
        Some(Span { state: SpanState::InUse(page.slab(memory, read_again)), range })
    }
}

struct Arenas<M> {
    memory: M,
    starts: Vec<u64>,
}

impl<M: Memory> SpanReader for Arenas<M> {
    fn each_span(&self, visit: &mut dyn FnMut(Span) -> bool) {
        for arena in self.starts.iter().filter_map(|&start| Arena::read(&self.memory, start)) {
            visit(Span { range: arena.range(0..arena.own_slices), state: SpanState::Metadata });
            let mut slice = arena.own_slices;
            while slice < arena.slices {
                let unknown = || Span { range: arena.range(slice..slice + 1), state: SpanState::NotUnderstood };
                let span = arena.span_at(&self.memory, slice).unwrap_or_else(unknown);
                slice = (span.range.end - arena.start) / SLICE;
                if !visit(span) {
                    return;
                }
            }
        }
    }

    /// A page that is too large for an arena has a mapping of its own.
    fn span_at(&self, page: &mut Page) -> Option<Span> {
        let address = Some(page.address).filter(|address| address.is_multiple_of(SLICE))?;
        LAYOUTS.into_iter().find_map(|layout| {
            let (base, size) = layout.origin(page.bytes(), FROM_KERNEL)?;
            let end = base.checked_add(size).filter(|&end| base <= address && address < end && end < ADDRESS_LIMIT)?;
            let found = layout.page(page.bytes(), address, &(address..end))?;
            let end = (found.first + found.reserved * found.block_size).next_multiple_of(SLICE).min(end);
            Some(Span { range: address..end, state: SpanState::InUse(found.slab(&self.memory, || None)) })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::allocators::size_classes::check_spans;
    use crate::testing::MadeUpMemory;
    use proptest::prelude::*;

    const ARENA: u64 = 5 << 30;

    /// Of 64 slices. The second is a page of 64-byte blocks, with ten made and two free.
    fn arena() -> MadeUpMemory {
        let mut memory = MadeUpMemory::default();
        let bitmaps = [0x400, 0x600, 0x700, 0x800, 0x900].map(|offset| ARENA + offset);
        memory.put(ARENA, &[[0, 0, 0, 0, 64, 1].as_slice(), &bitmaps].concat());
        memory.put(bitmaps[0], &[1]);
        memory.put(bitmaps[1] - 64, &[!3]);
        let (page, first) = (ARENA + SLICE, ARENA + SLICE + 128);
        let origin = [ARENA, 1 | 1 << 32, FROM_ARENA.into()];
        memory.put(
            page,
            &[[0, first, 8 | 10 << 16 | 1000 << 32, 0, 0, 64, first, 0, 0, 0, 0, 0].as_slice(), &origin].concat(),
        );
        memory.put(first, &[first + 192]);
        memory
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn blocks_stay_inside_their_page(damaged in arena().damaged()) {
            prop_assert_eq!(check_spans(&Arenas { memory: &arena(), starts: vec![ARENA] }), 8 * 64);
            check_spans(&Arenas { memory: &damaged, starts: vec![ARENA] });
        }
    }
}
