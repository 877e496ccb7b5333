//! glibc's heap: what is live, what is free, and what `malloc_trim` would give back.

mod arena;
mod caches;
mod chunks;

use super::blocks::{Census, Source};
use crate::recording::Heap;
use crate::target::PAGE;
use crate::target::memory::{Snapshot, word};
use crate::target::ranges::Ranges;
use crate::target::reader::{Gentle, Paged, Window};
use arena::Arena;
use chunks::{IS_MAPPED, State, Walk};
use rustc_hash::FxHashSet;
use std::ops::Range;

const LARGEST_LIBRARY_DATA: u64 = 16 << 20;
const MOST_CACHE_CANDIDATES: usize = 50_000;
/// `malloc_trim` spares a free chunk's header and links.
const FREE_HEADER: u64 = 48;

#[derive(Default)]
pub struct Glibc {
    pub figures: Heap,
    /// All of the arenas' address space.
    pub territory: Ranges,
    pub live_resident: u64,
    pub torn_resident: u64,
    /// The free chunks of at least a page.
    pub kept: Vec<Range<u64>>,
    /// Blocks in the census that are in a thread's cache, and so not live.
    pub cached: Vec<u64>,
    /// Arenas that have memory, none of which was found.
    pub lost_arenas: usize,
}

/// `None` if no module has glibc's arenas in it.
pub fn survey(memory: Gentle, census: &mut Census) -> Option<Glibc> {
    let symbol = memory.modules.symbol_finder();
    let executable = memory.modules.executable();
    let libraries = memory.modules.iter().filter(|module| symbol(module, "gnu_get_libc_version").is_some());
    let data = libraries.chain(executable).flat_map(|module| module.data_ranges());
    let copy = |range: Range<u64>| {
        Snapshot::take(&memory, range.start, range.end.saturating_sub(range.start).min(LARGEST_LIBRARY_DATA) as usize)
    };
    let arenas = data.map(copy).find_map(|data| arena::find(&memory, &data))?;

    let private = memory.footprint.mappings.iter().filter(|mapping| mapping.is_anonymous() && mapping.writable);
    let private: Ranges = private.map(|mapping| mapping.range.clone()).collect();
    let stretches = arenas.iter().flat_map(|arena| {
        arena.stretches(&memory.modules.subject, |at| private.run_at(at)).into_iter().map(move |it| (arena, it))
    });
    let stretches: Vec<_> = stretches.collect();
    let mut glibc = Glibc { territory: stretches.iter().map(|(_, it)| it.whole.clone()).collect(), ..Glibc::default() };
    glibc.figures.arenas = arenas.len() as u64;
    let is_found = |arena: &Arena| stretches.iter().any(|(own, _)| own.address == arena.address);
    glibc.lost_arenas = arenas.iter().filter(|arena| arena.has_memory(&memory) && !is_found(arena)).count();

    let (paged, mut fast, mut caches) = (Paged::new(memory), FxHashSet::default(), Vec::new());
    for first in arenas.iter().flat_map(|arena| arena.fast_bins(&memory)) {
        caches::add_fast_bin(&paged, &glibc.territory, first, &mut fast);
    }
    for (arena, stretch) in stretches {
        glibc.walk(memory, arena, stretch.chunks, &fast, |chunk| {
            census.add(Source::Chunk, chunk.start + 16, chunk.end - chunk.start, 1);
            if caches::may_be_cache(&chunk) && caches.len() < MOST_CACHE_CANDIDATES {
                caches.push(chunk);
            }
        });
    }
    paged.forget();
    let cached =
        caches.into_iter().filter_map(|cache| caches::cached_chunks(&paged, &glibc.territory, cache)).flatten();
    for chunk in cached.collect::<FxHashSet<_>>() {
        let size = (chunk.end - chunk.start).min(glibc.figures.live);
        (glibc.figures.cached, glibc.figures.live) = (glibc.figures.cached + size, glibc.figures.live - size);
        glibc.live_resident = glibc.live_resident.saturating_sub(size);
        glibc.cached.push(chunk.start + 16);
    }
    Some(glibc)
}

impl Glibc {
    fn walk(
        &mut self,
        memory: Gentle,
        arena: &Arena,
        range: Range<u64>,
        fast: &FxHashSet<u64>,
        mut live: impl FnMut(Range<u64>),
    ) {
        let present = &memory.footprint.present;
        let walk = Walk { window: Window::new(&memory), present, range: range.clone(), top: || arena.top(&memory) };
        // Neighbours of the same state, as `malloc_trim` would merge the free ones.
        let mut stretch = (range.start..range.start, State::InUse);
        walk.run(|chunk, state| {
            let state = if state == State::InUse && fast.contains(&chunk.start) { State::Free } else { state };
            if state == stretch.1 || (state, stretch.1) == (State::Top, State::Free) {
                stretch = (stretch.0.start..chunk.end, state);
            } else {
                self.add(present, arena, std::mem::replace(&mut stretch, (chunk.clone(), state)));
            }
            if state == State::InUse {
                live(chunk);
            }
        });
        self.add(present, arena, stretch);
    }

    fn add(&mut self, present: &Ranges, arena: &Arena, (range, state): (Range<u64>, State)) {
        let size = range.end - range.start;
        let (sum, resident) = match state {
            State::InUse => (&mut self.figures.live, Some(&mut self.live_resident)),
            State::Torn => (&mut self.figures.torn, Some(&mut self.torn_resident)),
            State::Free | State::Top => (&mut self.figures.free, None),
        };
        *sum += size;
        match resident {
            Some(resident) => *resident += present.bytes_in(range),
            None if size >= PAGE => {
                // Only the main arena's end is ever trimmed.
                if state == State::Free || arena.is_main {
                    let pages = (range.start + FREE_HEADER).next_multiple_of(PAGE)..range.end - range.end % PAGE;
                    self.figures.trimmable += present.bytes_in(pages);
                }
                self.kept.push(range);
            }
            None => {}
        }
    }
}

/// The length of the chunk with a mapping of its own that starts with these bytes of a page.
pub fn mapped_chunk(page: &[u8]) -> Option<u64> {
    let (lead, tagged) = (word(page, 0), word(page, 8));
    // From 2.43 the first word's lowest bit tells of huge pages, and the size leaves the header out.
    let is_sound =
        lead <= 1 && [IS_MAPPED, PAGE - 16 + IS_MAPPED].contains(&(tagged % PAGE)) && (PAGE..1 << 47).contains(&tagged);
    is_sound.then(|| (tagged - IS_MAPPED).next_multiple_of(PAGE))
}
