//! jemalloc 5. Its page map leads to a descriptor for every extent, which is a run of pages that is in use or free.

use super::page_map::{Entry, Geometry, PageMap};
use super::size_classes::{
    ADDRESS_LIMIT, SizeClassHeap, Slab, Span, SpanReader, SpanState, StateWord, possible_owners,
};
use super::{AllocatorHeap, Context};
use crate::cancellation::Cancellation;
use crate::remote::Memory;
use crate::remote::memory::ranges::Ranges;
use crate::remote::memory::word;
use rustc_hash::FxHashSet;
use std::ops::Range;

const PAGE: u64 = 4096;
const GEOMETRY: Geometry = Geometry { page_bits: 12, leaf_bits: 18, leaf_alignment: 64 };
/// An entry has its extent's size class above the descriptor's address, and flags below it.
const ENTRY_CLASS_SHIFT: u32 = 48;
const DESCRIPTOR_MASK: u64 = ADDRESS_LIMIT - 64;

// In a descriptor, after its word of flags.
const ADDRESS: u64 = 8;
const SIZE: u64 = 16;
/// A slab's bitmap, in which a set bit is a free block.
const BITMAP: u64 = 64;
const MOST_BLOCKS: u64 = 512;
const DESCRIPTOR_SIZE: usize = (BITMAP + MOST_BLOCKS / 8) as usize;
const IS_SLAB: u64 = 1 << 12;

// An extent's states. Those in between wait to be given back to the kernel.
const ACTIVE: u64 = 0;
const RETAINED: u64 = 3;

/// The allocator's tables lie in blocks with this alignment. Each starts with its size, a link and a descriptor.
const TABLES_ALIGNMENT: u64 = 2 << 20;
const TABLES_DESCRIPTOR: u64 = 16;
const MOST_TABLES_STEPS: u64 = 256;

/// How many extents are looked at to tell how this copy was built.
const EXTENTS_SAMPLED: usize = 512;

/// Where a descriptor's flags have the state. The size class follows it.
#[derive(Clone, Copy)]
struct Flags {
    state_shift: u32,
    state_bits: u32,
}

/// From 5.3 on, and before.
const LAYOUTS: [Flags; 2] = [Flags { state_shift: 17, state_bits: 3 }, Flags { state_shift: 16, state_bits: 2 }];
/// The step between the smallest size classes. Redis is built with the second.
const QUANTA: [u64; 2] = [16, 8];

pub fn find<'a>(context: Context<'a>) -> Vec<Box<dyn AllocatorHeap + 'a>> {
    let (memory, resident) = (context.memory, &context.memory.footprint.anonymous);
    let found = possible_owners(memory).filter_map(|module| {
        let reader =
            module.data_ranges().find_map(|data| Jemalloc::find(memory, resident, data, context.cancellation))?;
        Some(SizeClassHeap::boxed(context, "jemalloc", Some(module), reader))
    });
    found.collect()
}

/// The first bytes of an extent's descriptor.
struct Extent([u8; DESCRIPTOR_SIZE]);

impl Extent {
    fn read(memory: &impl Memory, entry: u64) -> Option<Self> {
        let extent = Self(memory.read_array(entry & DESCRIPTOR_MASK).ok()?);
        let is_placed = |value: u64| (PAGE..ADDRESS_LIMIT).contains(&value);
        (is_placed(extent.address()) && is_placed(word(&extent.0, SIZE))).then_some(extent)
    }

    /// A large block may start anywhere in its first page, so that blocks do not all share the same cache lines.
    fn address(&self) -> u64 {
        word(&self.0, ADDRESS)
    }

    fn range(&self) -> Range<u64> {
        let start = self.address() & !(PAGE - 1);
        start..start + (word(&self.0, SIZE) & !(PAGE - 1))
    }

    fn is_slab(&self) -> bool {
        word(&self.0, 0) & IS_SLAB != 0
    }

    fn state(&self, flags: Flags) -> u64 {
        (word(&self.0, 0) >> flags.state_shift) % (1 << flags.state_bits)
    }

    fn class(&self, flags: Flags) -> u64 {
        (word(&self.0, 0) >> (flags.state_shift + flags.state_bits)) & 0xff
    }
}

/// The size of a small class. There are four to each doubling.
fn class_size(class: u64, quantum: u64) -> Option<u64> {
    // Below a quantum of 16 there is one more class.
    let Some(class) = class.checked_sub(u64::from(quantum == 16)) else { return Some(8) };
    let size = match class {
        0..4 => (class + 1) * quantum,
        4..64 => ((5 + class % 4) * quantum) << (class / 4 - 1),
        _ => return None,
    };
    Some(size)
}

/// How this copy was built.
#[derive(Clone, Copy)]
struct Build {
    flags: Flags,
    quantum: u64,
}

impl Build {
    /// `None` if the descriptor disagrees with its entry or with itself.
    fn state_of(self, entry: Entry, extent: &Extent, padding: u64) -> Option<SpanState> {
        let state = extent.state(self.flags);
        if state != ACTIVE {
            return Some(SpanState::Free { is_releasable: state < RETAINED });
        }
        let class = Some(extent.class(self.flags)).filter(|&class| class == entry.value >> ENTRY_CLASS_SHIFT)?;
        let Range { start, end } = extent.range();
        if !extent.is_slab() {
            let block_size = (end - start - padding).min(end - extent.address());
            let state_word = Some(StateWord { address: entry.slot, value: entry.value });
            let slab = Slab { first: extent.address(), block_size, is_free: vec![false], state_word };
            return (block_size >= PAGE).then_some(SpanState::InUse(slab));
        }
        // A slab is as long as it takes to leave nothing over.
        let block_size = class_size(class, self.quantum).filter(|size| (end - start) % size == 0)?;
        let count = Some((end - start) / block_size).filter(|&count| count <= MOST_BLOCKS)?;
        let is_free = (0..count).map(|number| (word(&extent.0, BITMAP + number / 64 * 8) >> (number % 64)) & 1 != 0);
        Some(SpanState::InUse(Slab { first: start, block_size, is_free: is_free.collect(), state_word: None }))
    }
}

struct Jemalloc<'a, M> {
    map: PageMap<'a, M>,
    /// `None` if no known one fits.
    build: Option<Build>,
    /// The page that is added to each large block to make room for its offset, or 0.
    padding: u64,
}

impl<'a, M: Memory + Copy> Jemalloc<'a, M> {
    fn find(memory: M, resident: &'a Ranges, variables: Range<u64>, cancellation: &Cancellation) -> Option<Self> {
        let start_of = |entry: u64| {
            resident.contains(entry & DESCRIPTOR_MASK).then(|| Extent::read(&memory, entry))?.map(|it| it.address())
        };
        let map = PageMap::find(memory, resident, variables, GEOMETRY, cancellation, start_of)?;
        let mut heap = Self { map, build: None, padding: 0 };
        let sample: Vec<_> = cancellation.cut(heap.extents()).take(EXTENTS_SAMPLED).collect();
        // Under a wrong layout an extent may pass for free, so only those in use count.
        let count = |build: Build, is_wanted: fn(Option<SpanState>) -> bool| {
            sample.iter().filter(|(entry, extent)| is_wanted(build.state_of(*entry, extent, 0))).count()
        };
        let builds = LAYOUTS.into_iter().flat_map(|flags| QUANTA.map(|quantum| Build { flags, quantum }));
        let best = builds.rev().max_by_key(|&build| count(build, |state| matches!(state, Some(SpanState::InUse(_)))));
        heap.build = best.filter(|&build| count(build, |state| state.is_none()) <= sample.len() / 8);
        if sample.iter().any(|(_, extent)| !extent.address().is_multiple_of(PAGE)) {
            heap.padding = PAGE;
        }
        Some(heap)
    }

    /// In the order of their addresses. An extent has entries for its first and last pages, and a slab for all.
    fn extents(&self) -> impl Iterator<Item = (Entry, Extent)> {
        let mut end = 0;
        self.map.entries().filter_map(move |entry| {
            let extent = if entry.page < end { None } else { Extent::read(&self.map.memory, entry.value) };
            let extent = extent.filter(|extent| extent.range().start == entry.page)?;
            end = extent.range().end;
            Some((entry, extent))
        })
    }

    /// The block of the allocator's own tables that has this address.
    fn tables_around(&self, address: u64) -> Option<Range<u64>> {
        let memory = &self.map.memory;
        let starts = (0..MOST_TABLES_STEPS).map_while(|step| (address / TABLES_ALIGNMENT).checked_sub(step));
        let mut blocks = starts.map(|number| number * TABLES_ALIGNMENT).filter_map(|start| {
            let end = start.checked_add(memory.peek(start, 0)).filter(|&end| end < ADDRESS_LIMIT)?;
            // Its descriptor is of the part that is still unused.
            let [unused, length] = [ADDRESS, SIZE].map(|field| memory.peek(start, TABLES_DESCRIPTOR + field));
            (unused > start && unused.checked_add(length) == Some(end)).then_some(start..end)
        });
        blocks.next().filter(|block| block.contains(&address))
    }
}

impl<M: Memory + Copy> SpanReader for Jemalloc<'_, M> {
    fn each_span(&self, visit: &mut dyn FnMut(Span) -> bool) {
        let mut in_tables: FxHashSet<u64> = self.map.leaves().map(|(leaf, _)| leaf.start / TABLES_ALIGNMENT).collect();
        for (entry, extent) in self.extents() {
            in_tables.insert((entry.value & DESCRIPTOR_MASK) / TABLES_ALIGNMENT);
            let state = self.build.and_then(|build| build.state_of(entry, &extent, self.padding));
            if !visit(Span { range: extent.range(), state: state.unwrap_or(SpanState::NotUnderstood) }) {
                return;
            }
        }
        let tables: Ranges = in_tables.into_iter().filter_map(|it| self.tables_around(it * TABLES_ALIGNMENT)).collect();
        for range in tables.iter() {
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

    const VARIABLES: Range<u64> = 0x1000_0000..0x1030_0000;
    const LEAF: u64 = 0x2000_0000;
    const DESCRIPTORS: u64 = 0x3000_0000;
    const HEAP: u64 = 5 << 30;

    /// A slab of 64-byte blocks with three free ones, a large block, and a free extent.
    fn heap() -> MadeUpMemory {
        let mut memory = MadeUpMemory::default();
        memory.put(VARIABLES.start + 64 + 8 * (HEAP >> 30), &[LEAF]);
        let extents = [(0, 1, 4, IS_SLAB, 0), (1, 9, 40, 0, 128), (10, 4, 232, 1 << 17, 0)];
        for ((page, pages, class, flags, offset), descriptor) in extents.into_iter().zip((DESCRIPTORS..).step_by(128)) {
            memory.put(LEAF + 8 * page, &[descriptor | class << ENTRY_CLASS_SHIFT]);
            memory.put(descriptor, &[flags | class << 20, HEAP + page * PAGE + offset, pages * PAGE, 0, 0, 0, 0, 0, 7]);
        }
        memory
    }

    fn bytes_in_use(memory: &MadeUpMemory) -> Option<u64> {
        Some(check_spans(&Jemalloc::find(memory, &memory.resident(), VARIABLES, &Cancellation::never())?))
    }

    #[test]
    fn size_classes_are_those_of_the_manual() {
        let sizes = |quantum| (0..14).map(|class| class_size(class, quantum).unwrap()).collect::<Vec<_>>();
        assert_eq!(sizes(16), [8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320]);
        assert_eq!(sizes(8), [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192]);
        assert_eq!(class_size(35, 16), Some(14336));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn blocks_stay_inside_their_extent(damaged in heap().damaged()) {
            prop_assert_eq!(bytes_in_use(&heap()), Some(61 * 64 + 8 * PAGE));
            bytes_in_use(&damaged);
        }
    }
}
