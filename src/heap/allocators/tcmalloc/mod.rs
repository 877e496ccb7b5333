//! The tcmalloc of gperftools. Its page map leads to a descriptor for every span of pages.

mod caches;

use super::page_map::{Entry, Geometry, PageMap};
use super::size_classes::{
    ADDRESS_LIMIT, SizeClassHeap, Slab, Span, SpanReader, SpanState, StateWord, possible_owners,
};
use super::{AllocatorHeap, Context, free_list};
use crate::cancellation::Cancellation;
use crate::remote::Memory;
use crate::remote::memory::ranges::Ranges;
use crate::remote::memory::{Snapshot, Window, word};
use std::ops::Range;

const GEOMETRY: Geometry = Geometry { page_bits: 13, leaf_bits: 18, leaf_alignment: 8 };

// In a descriptor, after the number of its first page.
const PAGES: u64 = 8;
const FREE_BLOCKS: u64 = 32;
/// The number of blocks that have been handed out, the size class, and the list that the span is on.
const FLAGS: u64 = 40;
const DESCRIPTOR_SIZE: usize = 48;
const IN_USE: u64 = 0;
const FREE_AND_RESIDENT: u64 = 1;

/// How the table of the sizes of all classes starts.
const FIRST_SIZES: [u32; 6] = [0, 8, 16, 32, 48, 64];
const MOST_CLASSES: usize = 128;
/// No span of small blocks is longer.
const LONGEST_SLAB: u64 = 2 << 20;

pub fn find<'a>(context: Context<'a>) -> Vec<Box<dyn AllocatorHeap + 'a>> {
    let (memory, resident) = (context.memory, &context.memory.footprint.anonymous);
    let found = possible_owners(memory).filter_map(|module| {
        let reader =
            module.data_ranges().find_map(|data| Tcmalloc::find(memory, resident, data, context.cancellation))?;
        Some(SizeClassHeap::boxed(context, "tcmalloc", Some(module), reader))
    });
    found.collect()
}

/// The pages of the span that a descriptor is for.
fn range_of(descriptor: &[u8]) -> Option<Range<u64>> {
    let bytes =
        |pages: u64| (1..ADDRESS_LIMIT >> GEOMETRY.page_bits).contains(&pages).then_some(pages << GEOMETRY.page_bits);
    let start = bytes(word(descriptor, 0))?;
    Some(start..start + bytes(word(descriptor, PAGES))?)
}

/// The size of each class, by its number.
fn find_sizes(
    memory: &impl Memory,
    resident: &Ranges,
    variables: Range<u64>,
    cancellation: &Cancellation,
) -> Option<Vec<u32>> {
    let sizes_at = |address: u64| {
        let bytes = memory.read_up_to(address, 4 * MOST_CLASSES);
        let sizes: Vec<u32> = bytes.as_chunks().0.iter().map(|size| u32::from_le_bytes(*size)).collect();
        sizes.starts_with(&FIRST_SIZES).then_some(sizes)
    };
    let pair = |first: usize| u64::from(FIRST_SIZES[first]) | u64::from(FIRST_SIZES[first + 1]) << 32;
    let mut found = None;
    // The table may start in either half of a word.
    Window::new(memory, cancellation).scan(variables, resident, |address, value| {
        if found.is_none() && (value == pair(2) || value == pair(3)) {
            found = sizes_at(address - if value == pair(2) { 8 } else { 12 });
        }
    });
    found
}

struct Tcmalloc<'a, M> {
    map: PageMap<'a, M>,
    sizes: Vec<u32>,
    /// In ascending order.
    cached: Vec<u64>,
}

impl<'a, M: Memory + Copy> Tcmalloc<'a, M> {
    fn find(memory: M, resident: &'a Ranges, variables: Range<u64>, cancellation: &Cancellation) -> Option<Self> {
        let sizes = find_sizes(&memory, resident, variables.clone(), cancellation)?;
        let start_of = |entry| Some(range_of(&memory.read_array::<DESCRIPTOR_SIZE>(entry).ok()?)?.start);
        let map = PageMap::find(memory, resident, variables.clone(), GEOMETRY, cancellation, start_of)?;
        Some(Self { map, cached: caches::cached_blocks(memory, resident, variables, &sizes, cancellation), sizes })
    }

    fn state_of(&self, entry: Entry, descriptor: &[u8], range: &Range<u64>) -> Option<SpanState> {
        let flags = word(descriptor, FLAGS);
        let (class, list) = ((flags >> 16) & 0xff, (flags >> 24) & 3);
        let (first, length) = (range.start, range.end - range.start);
        if list != IN_USE {
            return Some(SpanState::Free { is_releasable: list == FREE_AND_RESIDENT });
        }
        if class == 0 {
            let state_word = Some(StateWord { address: entry.value + FLAGS, value: flags });
            return Some(SpanState::InUse(Slab { first, block_size: length, is_free: vec![false], state_word }));
        }
        let block_size = u64::from(*self.sizes.get(class as usize)?);
        if !(8..=length).contains(&block_size) || length > LONGEST_SLAB {
            return None;
        }
        let mut slab =
            Slab { first, block_size, is_free: vec![false; (length / block_size) as usize], state_word: None };
        if let head @ 1.. = word(descriptor, FREE_BLOCKS) {
            free_list::mark(&Snapshot::take(&self.map.memory, first, length as usize), head, &mut slab);
        }
        let cached = &self.cached[self.cached.partition_point(|&block| block < first)..];
        for offset in cached.iter().map(|block| block - first).take_while(|&offset| offset < length) {
            if let Some(is_free) = slab.is_free.get_mut((offset / block_size) as usize) {
                *is_free |= offset % block_size == 0;
            }
        }
        Some(SpanState::InUse(slab))
    }
}

impl<M: Memory + Copy> SpanReader for Tcmalloc<'_, M> {
    fn each_span(&self, visit: &mut dyn FnMut(Span) -> bool) {
        let mut end = 0;
        for entry in self.map.entries() {
            // The entries of interior pages may be stale.
            if entry.page >= end
                && let Ok(descriptor) = self.map.memory.read_array::<DESCRIPTOR_SIZE>(entry.value)
                && let Some(range) = range_of(&descriptor).filter(|range| range.start == entry.page)
            {
                end = range.end;
                let state = self.state_of(entry, &descriptor, &range).unwrap_or(SpanState::NotUnderstood);
                if !visit(Span { range, state }) {
                    return;
                }
            }
        }
        for (range, _) in self.map.leaves() {
            visit(Span { range, state: SpanState::Metadata });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::size_classes::check_spans;
    use super::*;
    use crate::testing::MadeUpMemory;
    use proptest::prelude::*;

    const VARIABLES: Range<u64> = 0x1000_0000..0x1020_0000;
    const LEAF: u64 = 0x2000_0000;
    const DESCRIPTORS: u64 = 0x3000_0000;
    const THREAD_CACHE: u64 = 0x4000_0000;
    const HEAP: u64 = 6 << 30;

    /// A slab of 64-byte blocks with two free ones and one in a thread's cache, a large block, and a free span.
    fn heap() -> MadeUpMemory {
        let mut memory = MadeUpMemory::default();
        memory.put(VARIABLES.start, &[8 << 32, 16 | 32 << 32, 48 | 64 << 32]);
        memory.put(VARIABLES.start + 0x8000 + 8 * (HEAP >> 31), &[LEAF]);
        memory.put(HEAP, &[HEAP + 128]);
        memory.put(VARIABLES.start + 0x100, &[THREAD_CACHE]);
        for (class, size) in (1..).zip(&FIRST_SIZES[1..]) {
            let head = if *size == 64 { HEAP + 256 } else { 0 };
            memory.put(THREAD_CACHE + 32 * class, &[head, 1, 0, u64::from(*size)]);
        }
        let spans = [(0, 1, HEAP, 5 << 16), (1, 9, 0, 0), (10, 4, 0, 1 << 24)];
        for ((page, pages, free, flags), descriptor) in spans.into_iter().zip((DESCRIPTORS..).step_by(48)) {
            memory.put(LEAF + 8 * page, &[descriptor]);
            memory.put(descriptor, &[(HEAP >> 13) + page, pages, 0, 0, free, flags]);
        }
        memory
    }

    fn bytes_in_use(memory: &MadeUpMemory) -> Option<u64> {
        Some(check_spans(&Tcmalloc::find(memory, &memory.resident(), VARIABLES, &Cancellation::never())?))
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn blocks_stay_inside_their_span(damaged in heap().damaged()) {
            prop_assert_eq!(bytes_in_use(&heap()), Some(125 * 64 + (9 << 13)));
            bytes_in_use(&damaged);
        }
    }
}
