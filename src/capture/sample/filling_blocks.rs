//! Finds out how much of each large block of a section is resident.
//!
//! The aggregator weighs blocks too, but a short section is over before it looks. This looks while the thread waits.

use super::batch_builder::BatchBuilder;
use super::events::{BlockId, Event, SectionEvent};
use crate::remote::Process;
use crate::remote::pages::residency::Pagemap;
use std::ops::Range;
use std::time::{Duration, Instant};

/// A smaller block counts as requested.
pub const SMALLEST_LARGE: u64 = 1 << 20;
/// Up to this size, glibc may hand out memory that is resident already.
const LARGEST_RECYCLED: u64 = 32 << 20;
const MOST_FOLLOWED: usize = 64;
const MOST_AT_ONE_LOOK: usize = 8;
const PAGES_LOOKED_AT: u64 = 512;
/// In bytes a second.
const FASTEST_FILLING: f64 = 2e10;
/// A block that has not changed for this long is taken to stay as it is.
const SETTLED: Duration = Duration::from_millis(30);

struct Block {
    id: BlockId,
    range: Range<u64>,
    is_recycled: bool,
    share: f64,
    /// When it last rose, and when it was last looked at.
    rose: Instant,
    seen: Instant,
    rss_when_seen: u64,
}

impl Block {
    fn is_settled(&self) -> bool {
        self.seen - self.rose >= SETTLED
    }
}

/// Those that are not wholly resident yet, oldest first.
#[derive(Default)]
pub struct FillingBlocks {
    blocks: Vec<Block>,
    pagemap: Option<Pagemap>,
}

fn note(batches: &mut BatchBuilder, id: BlockId, share: f64) {
    batches.note(Event::Section(SectionEvent::Weighed(id, share)));
}

impl FillingBlocks {
    /// For a new block, whose thread waits.
    pub fn add(
        &mut self,
        process: &Process,
        batches: &mut BatchBuilder,
        id: BlockId,
        range: Range<u64>,
        is_mapping: bool,
    ) {
        self.weigh_unsettled(process, batches);
        if self.blocks.len() >= MOST_FOLLOWED {
            self.blocks.remove(0);
        }
        let is_recycled = !is_mapping && range.end - range.start <= LARGEST_RECYCLED;
        let (now, rss_when_seen) = (Instant::now(), process.rss().unwrap_or(0));
        self.blocks.push(Block { id, range, is_recycled, share: 0.0, rose: now, seen: now, rss_when_seen });
        note(batches, id, 0.0);
    }

    pub fn clear(&mut self) {
        self.blocks.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// For the blocks in a range that is about to be unmapped. The peak may be now, so the others are weighed too.
    pub fn weigh_for_good(&mut self, process: &Process, batches: &mut BatchBuilder, range: Range<u64>) {
        let is_inside = |block: &Block| block.range.start < range.end && range.start < block.range.end;
        self.weigh(process, batches, MOST_FOLLOWED, is_inside);
        self.blocks.retain(|block| !is_inside(block));
        self.weigh_unsettled(process, batches);
    }

    /// Also weighs the block that has waited longest, since a settled one may be filled after all.
    pub fn end_tick(&mut self, process: &Process, batches: &mut BatchBuilder) {
        self.weigh_unsettled(process, batches);
        let stalest = self.blocks.iter().min_by_key(|block| block.seen).map(|block| block.id);
        self.weigh(process, batches, 1, |block| Some(block.id) == stalest && block.is_settled());
    }

    fn weigh_unsettled(&mut self, process: &Process, batches: &mut BatchBuilder) {
        self.weigh(process, batches, MOST_AT_ONE_LOOK, |block| !block.is_settled());
    }

    pub fn weigh_newer_than(&mut self, process: &Process, batches: &mut BatchBuilder, id: BlockId) {
        self.weigh(process, batches, MOST_FOLLOWED, |block| block.id > id);
    }

    fn weigh(&mut self, process: &Process, batches: &mut BatchBuilder, most: usize, is_due: impl Fn(&Block) -> bool) {
        for block in self.blocks.iter_mut().rev().filter(|block| is_due(block)).take(most) {
            self.pagemap = self.pagemap.take().or_else(|| Pagemap::open(process).ok());
            let Some(pagemap) = &mut self.pagemap else { return };
            let rss = process.rss().unwrap_or(0);
            let Ok(share) = pagemap.share(process, block.range.clone(), PAGES_LOOKED_AT) else { continue };
            // One that has shrunk has most likely just been freed.
            if share >= block.share {
                (block.seen, block.rss_when_seen) = (Instant::now(), rss);
            }
            if share > block.share {
                (block.share, block.rose) = (share, block.seen);
                note(batches, block.id, share);
            }
        }
        self.blocks.retain(|block| block.share < 1.0);
    }

    /// An allocator may free a block without unmapping it. One that was still being filled then counts as full as time
    /// and the kernel's high-water mark of RSS allow.
    pub fn note_free(&mut self, process: &Process, batches: &mut BatchBuilder, id: BlockId) {
        let Some(index) = self.blocks.iter().position(|block| block.id == id) else { return };
        let block = self.blocks.remove(index);
        if block.is_settled() {
            return;
        }
        if block.is_recycled {
            return note(batches, id, 1.0);
        }
        let Ok(status) = process.status() else { return };
        let room = status.bytes("VmHWM").saturating_sub(status.bytes("VmRSS").min(block.rss_when_seen));
        let added = (FASTEST_FILLING * block.seen.elapsed().as_secs_f64()).min(room as f64);
        note(batches, id, (block.share + added / (block.range.end - block.range.start) as f64).min(1.0));
    }
}
