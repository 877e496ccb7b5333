//! Freed chunks that still look in use: those in fast bins, and those in the threads' caches.

use crate::target::Memory;
use crate::target::memory::words;
use crate::target::ranges::Ranges;
use rustc_hash::FxHashSet;
use std::ops::Range;

/// A thread's cache is itself a chunk. Its size and where its lists start: up to 2.29, up to 2.41, and since.
const CACHE_LAYOUTS: [(u64, usize); 3] = [(0x250, 64), (0x290, 128), (0x300, 152)];
const SMALL_BINS: usize = 64;
const LONGEST_CACHE_LIST: usize = 1 << 16;
const MOST_FAST_CHUNKS: usize = 1 << 24;

/// What the link at `address` leads to. From 2.32 it is mixed with its own address.
fn follow(memory: &impl Memory, heaps: &Ranges, address: u64) -> Option<u64> {
    let link = memory.read_u64(address).ok()?;
    [link ^ (address >> 12), link].into_iter().find(|&next| next % 16 == 0 && heaps.contains(next))
}

/// Adds the chunks on the list that starts at `first`.
pub fn add_fast_bin(memory: &impl Memory, heaps: &Ranges, first: u64, chunks: &mut FxHashSet<u64>) {
    let mut next = Some(first).filter(|&first| heaps.contains(first));
    while let Some(chunk) = next.filter(|&chunk| chunks.len() < MOST_FAST_CHUNKS && chunks.insert(chunk)) {
        next = follow(memory, heaps, chunk + 16);
    }
}

pub fn may_be_cache(chunk: &Range<u64>) -> bool {
    CACHE_LAYOUTS.iter().any(|&(size, _)| size == chunk.end - chunk.start)
}

/// The chunks that `cache` lists. `None` if it is something else of the same size.
pub fn cached_chunks(memory: &impl Memory, heaps: &Ranges, cache: Range<u64>) -> Option<Vec<Range<u64>>> {
    let (_, lists) = CACHE_LAYOUTS.into_iter().find(|&(size, _)| size == cache.end - cache.start)?;
    let bytes = memory.read_vec(cache.start + 16, lists + 8 * SMALL_BINS).ok()?;
    let (counts, firsts) = bytes.split_at(lists);
    if words(firsts).any(|first| first != 0 && (first % 16 != 0 || !heaps.contains(first)))
        || words(counts).any(|it| heaps.contains(it))
    {
        return None;
    }
    let (mut chunks, mut seen) = (Vec::new(), FxHashSet::default());
    for (first, size) in words(firsts).zip((32..).step_by(16)).filter(|(first, _)| *first != 0) {
        let entries = std::iter::successors(Some(first), |&entry| follow(memory, heaps, entry));
        // A list that its thread is working on may lead anywhere.
        let fits = |entry: &u64| memory.peek(entry.wrapping_sub(8), 0) & !7 == size && seen.insert(*entry);
        let before = chunks.len();
        chunks.extend(entries.take(LONGEST_CACHE_LIST).take_while(fits).map(|entry| entry - 16..entry - 16 + size));
        if chunks.len() == before {
            return None;
        }
    }
    Some(chunks)
}
