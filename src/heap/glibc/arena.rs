//! Finds glibc's arenas by their structure, since a stripped library has no name for them.

use crate::target::memory::{Snapshot, word};
use crate::target::{Memory, PAGE};
use std::ops::Range;
use std::time::Duration;

/// Each arena but the main one lives in stretches of this size and alignment.
pub const HEAP_SIZE: u64 = 64 << 20;
const BIN_COUNT: u64 = 127;
/// From `top`.
const BINS: u64 = 16;
const NEXT: u64 = BINS + 16 * BIN_COUNT + 16;
const SYSTEM_MEMORY: u64 = NEXT + 24;
const END: u64 = NEXT + 40;
/// Where `top` is in an arena: from 2.27, before that, and from 2.43, which has no fast bins.
const TOP_OFFSETS: [u64; 4] = [96, 88, 8, 16];
const FAST_BIN_COUNT: u64 = 10;
const MOST_ATTEMPTS: u64 = 300;
const MOST_ARENAS: usize = 8192;
const MOST_HEAPS: usize = 1 << 17;

#[derive(Clone, Copy, Debug)]
pub struct Arena {
    pub address: u64,
    top_offset: u64,
    pub is_main: bool,
}

/// A stretch of memory that is all chunks.
pub struct Stretch {
    /// With the arena's own structures.
    pub whole: Range<u64>,
    pub chunks: Range<u64>,
}

/// The main arena first. `data` is a copy of the library's variables.
pub fn find(memory: &impl Memory, data: &Snapshot) -> Option<Vec<Arena>> {
    let field = |at: u64| word(&data.bytes, at - data.start);
    // An empty bin points to itself, as if it were a chunk; any other is pointed back to by its last chunk.
    let bin = |top: u64, index: u64| top + BINS + 16 * index;
    let is_empty = |bin: u64| field(bin) == bin - 16 && field(bin + 8) == bin - 16;
    let is_used = |bin: u64| [field(bin), field(bin + 8)].iter().all(|chunk| chunk % 16 == 0 && *chunk > 0x10000);
    let looks_right = |&top: &u64| {
        field(top) % 16 == 0
            && is_empty(bin(top, BIN_COUNT - 1))
            && (0..BIN_COUNT).all(|index| is_empty(bin(top, index)) || is_used(bin(top, index)))
    };
    let tops = (data.start.next_multiple_of(8) + 96..data.end().saturating_sub(END)).step_by(8).filter(looks_right);
    tops.flat_map(|top| TOP_OFFSETS.map(|offset| ring(memory, top - offset, offset))).flatten().next()
}

/// `None` unless the list leads back to where it started.
fn ring(memory: &impl Memory, main: u64, top_offset: u64) -> Option<Vec<Arena>> {
    let mut arenas = vec![Arena { address: main, top_offset, is_main: true }];
    while arenas.len() < MOST_ARENAS {
        match arenas.last()?.field(memory, NEXT) {
            next if next == main => return Some(arenas),
            next if (32..=64).contains(&(next % HEAP_SIZE)) => {
                arenas.push(Arena { address: next, top_offset, is_main: false })
            }
            _ => break,
        }
    }
    None
}

impl Arena {
    fn field(&self, memory: &impl Memory, from_top: u64) -> u64 {
        memory.peek(self.address, self.top_offset + from_top)
    }

    /// The chunk at the end, from which the heap grows.
    pub fn top(&self, memory: &impl Memory) -> u64 {
        self.field(memory, 0)
    }

    /// The first chunk of each fast bin.
    pub fn fast_bins(&self, memory: &impl Memory) -> Vec<u64> {
        let first = self.top_offset.checked_sub(8 * FAST_BIN_COUNT);
        first
            .into_iter()
            .flat_map(|first| (0..FAST_BIN_COUNT).map(move |bin| memory.peek(self.address, first + 8 * bin)))
            .collect()
    }

    /// The one with `top` first. `mapped` gives the private memory that lay around an address without a hole.
    /// The arena may have grown since, so `memory` must reach beyond that.
    pub fn stretches(&self, memory: &impl Memory, mapped: impl Fn(u64) -> Option<Range<u64>>) -> Vec<Stretch> {
        if self.is_main {
            return Vec::from_iter(self.has_memory(memory).then(|| self.main_stretch(memory, mapped)).flatten());
        }
        let top = self.top(memory);
        let heaps = std::iter::successors(Some(top - top % HEAP_SIZE), |&heap| Some(memory.peek(heap, 8)));
        let is_ours = |&heap: &u64| heap % HEAP_SIZE == 0 && memory.peek(heap, 0) == self.address;
        let mut seen = rustc_hash::FxHashSet::default();
        let stretch = |heap: u64| {
            let header = self.address % HEAP_SIZE;
            let own = if heap + header == self.address { self.top_offset + END } else { 0 };
            let chunks = (heap + header + own).next_multiple_of(16)..heap + memory.peek(heap, 16).min(HEAP_SIZE);
            Stretch { whole: heap..heap + HEAP_SIZE, chunks }
        };
        heaps
            .take_while(|heap| is_ours(heap) && seen.insert(*heap))
            .take(MOST_HEAPS)
            .filter(|&heap| mapped(heap).is_some())
            .map(stretch)
            .collect()
    }

    fn main_stretch(&self, memory: &impl Memory, mapped: impl Fn(u64) -> Option<Range<u64>>) -> Option<Stretch> {
        // It is told from three words, and a thread may stand between its writes to them for milliseconds.
        let read = |attempt: u64| {
            std::thread::sleep(Duration::from_micros(attempt));
            let top = self.top(memory);
            let end = top.saturating_add(memory.peek(top, 8) & !15);
            end.saturating_sub(self.field(memory, SYSTEM_MEMORY)).next_multiple_of(16)..end
        };
        let is_sound = |span: &Range<u64>| {
            span.end.is_multiple_of(PAGE) && memory.peek(span.start, 0) == 0 && memory.peek(span.start, 8) & 15 == 1
        };
        let span = (0..MOST_ATTEMPTS).map(read).find(is_sound).unwrap_or_else(|| read(0));
        let around = if is_sound(&span) { mapped(span.start) } else { mapped(self.top(memory)) }?;
        let start = span.start.clamp(around.start, around.end);
        // It may have grown or shrunk since the mappings were read.
        let is_all_heap = around.end - start < 2 * span.end.saturating_sub(span.start) + HEAP_SIZE;
        let end = if is_all_heap { around.end } else { span.end.min(around.end) };
        Some(Stretch { whole: start..end, chunks: start..end })
    }

    /// False until its first allocation.
    pub fn has_memory(&self, memory: &impl Memory) -> bool {
        self.field(memory, SYSTEM_MEMORY) != 0
    }
}
