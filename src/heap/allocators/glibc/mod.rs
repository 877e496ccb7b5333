//! glibc's heap: what is live, what is free, and what `malloc_trim` would give back.

mod arena;
mod caches;
mod chunks;
mod freed;
mod mapped;
mod walker;

pub use arena::heap_around;
pub use mapped::NewestChunks;

use super::{AllocatorHeap, Context, Page, Resident, Role, Usage};
use crate::arch::SMALLEST_PAGE;
use crate::heap::blocks::{BlockFormat, HeapBlocks, Run};
use crate::recording::{Account, Heap, Tally};
use crate::remote::memory::Snapshot;
use crate::remote::memory::ranges::Ranges;
use arena::Arena;
use walker::ArenaTotals;

const LARGEST_LIBRARY_DATA: u64 = 16 << 20;
/// A library's variables are searched in pieces, which overlap by more than an arena.
const DATA_PIECE: u64 = 256 << 10;
/// A chunk's header: the size of the chunk before it, and its own.
const HEADER: u64 = 16;

struct Glibc<'a> {
    context: Context<'a>,
    module: u32,
    arenas: Vec<Arena>,
    anonymous_mappings: Ranges,
    in_arenas: ArenaTotals,
    mapped: Tally,
}

/// Searches the variables of the C library, and of a program that is linked statically.
pub fn find<'a>(context: Context<'a>) -> Vec<Box<dyn AllocatorHeap + 'a>> {
    let memory = context.memory;
    let symbol = memory.modules.symbol_finder();
    let libraries = memory.modules.iter().filter(|module| symbol(module, "gnu_get_libc_version").is_some());
    for module in libraries.chain(memory.modules.executable()) {
        for data in module.data_ranges() {
            let end = data.end.min(data.start.saturating_add(LARGEST_LIBRARY_DATA));
            for start in (data.start..end).step_by(DATA_PIECE as usize) {
                let piece = Snapshot::take(&memory, start, (end - start).min(DATA_PIECE + SMALLEST_PAGE) as usize);
                if let Some(arenas) = arena::find(&memory, &piece) {
                    return vec![Box::new(Glibc::new(context, module.id, arenas))];
                }
            }
        }
    }
    Vec::new()
}

impl<'a> Glibc<'a> {
    fn new(context: Context<'a>, module: u32, arenas: Vec<Arena>) -> Self {
        let anonymous = context.memory.footprint.mappings.iter().filter(|mapping| mapping.is_anonymous());
        let anonymous_mappings = anonymous.map(|mapping| mapping.range.clone()).collect();
        Self {
            context,
            module,
            arenas,
            anonymous_mappings,
            in_arenas: ArenaTotals::default(),
            mapped: Tally::default(),
        }
    }
}

impl AllocatorHeap for Glibc<'_> {
    fn role(&self) -> Role {
        Role::Malloc { module: Some(self.module) }
    }

    fn walk(&mut self, blocks: &mut HeapBlocks) -> Ranges {
        let Context { memory, freed, cancellation, .. } = self.context;
        let (totals, address_space) = walker::walk_arenas(memory, &self.arenas, freed, blocks, cancellation);
        self.in_arenas = totals;
        address_space
    }

    fn recognise(&mut self, page: &mut Page, blocks: &mut HeapBlocks) -> Option<u64> {
        let start = page.address;
        let length = self.context.newest_chunks.length_at(start).or_else(|| mapped::chunk_length(page.header()))?;
        if start + length > self.anonymous_mappings.run_at(start)?.end {
            return None;
        }
        self.mapped += Tally { count: 1, bytes: length };
        blocks.add(BlockFormat::MappedChunk, start + HEADER, length, 1);
        Some(length)
    }

    fn usage(&mut self, resident: Resident) -> Usage {
        let live = self.in_arenas.live_resident.min(resident.walked);
        let torn = self.in_arenas.torn_resident.min(resident.walked - live);
        Usage { live: live + resident.recognised, free: resident.walked - live - torn, torn }
    }

    fn describe(&self, account: &mut Account) {
        let totals = &self.in_arenas;
        account.heap =
            Some(Heap { mapped: self.mapped, live_blocks: Some(totals.live_blocks), ..totals.figures.clone() });
        let freed_by = totals.freed_by.iter().map(|(&stack, &bytes)| (stack, bytes));
        account.freed_by.extend(freed_by.filter(|&(_, bytes)| bytes > 0));
        let count = totals.lost_arenas;
        if count > 0 {
            let text = format!("The memory of {count} of glibc's arenas was not found, so what is in it is missing.");
            account.warnings.push(text);
        }
    }

    fn cached_blocks(&self) -> &[u64] {
        &self.in_arenas.cached
    }

    fn has_freed(&self, block: &Run, read_word: &dyn Fn(u64) -> u64) -> bool {
        // The size in its header, which from glibc 2.43 may leave the header out.
        let size_now = read_word(block.start - 8) & !7;
        size_now.abs_diff(block.stride) > HEADER
    }

    fn is_free_now(&self, address: u64, stride: u64, read_word: &dyn Fn(u64) -> u64) -> bool {
        freed::is_free(address, stride, read_word)
    }

    fn size_of_new_block(&self, address: u64, read_word: &dyn Fn(u64) -> u64) -> Option<u64> {
        let chunk = address.checked_sub(HEADER).filter(|chunk| chunk.is_multiple_of(HEADER))?;
        let size_in = |field: u64| Some(field & !7).filter(|size| size % 16 == 0 && (32..1 << 36).contains(size));
        let field = read_word(chunk + 8);
        let size = size_in(field)?;
        if field & chunks::IS_MAPPED != 0 {
            return chunk.is_multiple_of(SMALLEST_PAGE).then_some(size - HEADER);
        }
        let next_field = read_word(chunk + size + 8);
        (size_in(next_field).is_some() && next_field & chunks::PREVIOUS_IN_USE != 0).then_some(size - 8)
    }
}
