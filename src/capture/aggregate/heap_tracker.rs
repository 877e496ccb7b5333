//! Adds up the sampled blocks by stack: held now, held at the peak, and ever allocated.

use super::sums::{Block, Holding, Sum};
use crate::capture::sample::events::BlockId;
use crate::heap::Samples;
use crate::recording::{Band, BlockSizeTrend, Change, Epoch, Held, Interval, StackId, Step, Usage};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::ops::Range;

const MOST_FREED: usize = 1 << 15;
/// A smaller block's growth is not worth storing.
const SMALLEST_GROWING_BLOCK: u64 = 1 << 20;

#[derive(Clone, Copy, Default)]
struct StackTotals {
    holding: Holding,
    allocated: Sum,
    allocated_blocks: f64,
    allocated_before_epoch: f64,
    last_weighed_share: Option<f64>,
    largest_in_epoch: u64,
    size_trend: BlockSizeTrend,
}

/// Which stacks have changed since each kind of hand-over.
#[derive(Default)]
struct Changed {
    epoch: FxHashSet<StackId>,
    epoch_peak: FxHashSet<StackId>,
    usage: FxHashSet<StackId>,
    peak: FxHashSet<StackId>,
    size_trends: FxHashSet<StackId>,
}

#[derive(Default)]
pub struct HeapTracker {
    blocks: FxHashMap<BlockId, Block>,
    by_stack: Vec<StackTotals>,
    total: Holding,
    /// The part of the resident total that is known from page faults.
    in_pages: f64,
    in_copies: f64,
    /// By start: the end and the stack of the last block that was freed there.
    freed: BTreeMap<u64, (u64, StackId)>,
    changed: Changed,
    peak_floor: f64,
    peak_ms: u64,
    peak_changes: FxHashMap<StackId, Held>,
    epoch_peak: u64,
    at_epoch_peak: FxHashMap<StackId, u64>,
    tracked: Option<Band>,
    allocated: f64,
}

impl HeapTracker {
    pub fn block(&self, id: BlockId) -> Option<&Block> {
        self.blocks.get(&id)
    }

    pub fn resident_from_calls(&self) -> f64 {
        self.total.resident.bytes - self.in_pages - self.in_copies
    }

    pub fn resident_from_faults(&self) -> f64 {
        self.in_pages
    }

    pub fn requested(&self) -> u64 {
        self.total.requested.bytes as u64
    }

    pub fn samples(&self) -> Samples {
        let size_trends = (0..).zip(&self.by_stack).map(|(stack, totals)| (stack, totals.size_trend));
        let enlarged = size_trends.filter(|(_, it)| it.is_steady() && it.last.1 >= SMALLEST_GROWING_BLOCK);
        Samples {
            enlarged: enlarged.map(|(stack, it)| (stack, it.last.1)).collect(),
            live: self.blocks.values().map(|block| (block.stack, block.range.start, block.resident() as u64)).collect(),
            freed: self.freed.iter().map(|(&start, &(end, stack))| (stack, start..end)).collect(),
            ..Samples::default()
        }
    }

    /// Remembers where it was, in case the allocator keeps that memory.
    pub fn free(&mut self, id: BlockId) -> Option<Block> {
        let block = self.remove(id)?;
        let Range { start, end } = block.range;
        while let Some((&other, _)) =
            self.freed.range(..end).next_back().filter(|(_, (other_end, _))| *other_end > start)
        {
            self.freed.remove(&other);
        }
        if self.freed.len() >= MOST_FREED {
            self.freed.retain(|_, _| fastrand::bool());
        }
        self.freed.insert(start, (end, block.stack));
        Some(block)
    }

    /// The best guess for a block of this stack that is freed before it can be weighed.
    pub fn last_weighed_share(&self, stack: StackId) -> Option<f64> {
        self.by_stack.get(stack as usize)?.last_weighed_share
    }

    pub fn allocate(&mut self, id: BlockId, block: Block) {
        let size = block.size() as f64;
        let totals = self.totals_of(block.stack);
        totals.allocated.add(1.0, size, block.scale);
        totals.allocated_blocks += block.scale;
        totals.largest_in_epoch = totals.largest_in_epoch.max(block.size());
        self.allocated += size * block.scale;
        self.insert(id, block);
    }

    pub fn insert(&mut self, id: BlockId, block: Block) {
        self.add_to_totals(1, &block);
        self.blocks.insert(id, block);
    }

    pub fn remove(&mut self, id: BlockId) -> Option<Block> {
        self.blocks.remove(&id).inspect(|block| self.add_to_totals(-1, block))
    }

    pub fn set_share(&mut self, id: BlockId, share: f64) {
        if self.blocks.get(&id).is_none_or(|block| block.is_weighed && block.share == share) {
            return;
        }
        let Some(block) = self.remove(id) else { return };
        // A page that has gone stays out. If it comes back, that will be another fault's doing.
        if !(block.is_page && share == 0.0) {
            self.insert(id, Block { share, is_weighed: true, ..block });
        }
    }

    /// Counts a block as requested, and as not weighed.
    pub fn presume_resident(&mut self, id: BlockId) {
        if let Some(block) = self.remove(id) {
            self.insert(id, Block { share: 1.0, is_weighed: false, ..block });
        }
    }

    fn totals_of(&mut self, stack: StackId) -> &mut StackTotals {
        if self.by_stack.len() <= stack as usize {
            self.by_stack.resize(stack as usize + 1, StackTotals::default());
        }
        &mut self.by_stack[stack as usize]
    }

    fn add_to_totals(&mut self, sign: i64, block: &Block) {
        let totals = self.totals_of(block.stack);
        totals.holding.add(sign, block);
        if block.is_weighed {
            totals.last_weighed_share = Some(block.share);
        }
        self.total.add(sign, block);
        if block.is_page {
            self.in_pages += sign as f64 * block.resident();
        }
        if block.is_copy {
            self.in_copies += sign as f64 * block.resident();
        }
        let Changed { epoch, epoch_peak, usage, peak, .. } = &mut self.changed;
        for changed in [epoch, epoch_peak, usage, peak] {
            changed.insert(block.stack);
        }
    }

    fn surely_held(&self) -> f64 {
        self.total.resident.at_least()
    }

    /// Notes the present total for the timeline, and as the peak if it is one.
    pub fn observe(&mut self, time_ms: u64) {
        // The highest of many estimates is mostly the one with the largest error, so peaks go by the low end of the range.
        let floor = self.surely_held();
        let now = Band::at(floor as u64);
        self.tracked.get_or_insert(now).cover(now);
        if floor as u64 > self.epoch_peak {
            self.epoch_peak = floor as u64;
            let resident = |stack: StackId| (stack, self.by_stack[stack as usize].holding.resident.estimate().bytes);
            self.at_epoch_peak.extend(self.changed.epoch_peak.drain().map(resident));
        }
        if floor > self.peak_floor || (self.peak_floor == 0.0 && self.total.samples > 0) {
            (self.peak_floor, self.peak_ms) = (floor, time_ms);
            let held = |stack: StackId| (stack, self.by_stack[stack as usize].holding.held());
            self.peak_changes.extend(self.changed.peak.drain().map(held));
        }
    }

    /// What has happened in the `length_ms` since the last call.
    pub fn take_interval(&mut self, rss: u64, length_ms: u64) -> Interval {
        Interval {
            rss: Band::at(rss),
            tracked: self.tracked.take().unwrap_or(Band::at(self.surely_held() as u64)),
            doubtful_ms: ((self.total.resident.bytes - self.surely_held()) * length_ms as f64) as u64,
            allocated: std::mem::take(&mut self.allocated) as u64,
        }
    }

    pub fn take_epoch(&mut self, time_ms: u64) -> Epoch {
        let change = |stack: StackId| {
            let totals = &mut self.by_stack[stack as usize];
            if totals.largest_in_epoch > 0 {
                totals.size_trend.note(time_ms, std::mem::take(&mut totals.largest_in_epoch));
                let is_notable = totals.size_trend.rises > 0 && totals.size_trend.last.1 >= SMALLEST_GROWING_BLOCK;
                if is_notable {
                    self.changed.size_trends.insert(stack);
                }
            }
            let before = std::mem::replace(&mut totals.allocated_before_epoch, totals.allocated.bytes);
            let resident = totals.holding.resident.estimate().bytes;
            let at_peak = self.at_epoch_peak.remove(&stack);
            (stack, Change { resident, at_peak, allocated: (totals.allocated.bytes - before) as u64 })
        };
        self.changed.epoch_peak.clear();
        Epoch { changes: self.changed.epoch.drain().map(change).collect(), peak: std::mem::take(&mut self.epoch_peak) }
    }

    pub fn take_totals(&mut self) -> [Step; 3] {
        let usage = |stack: StackId| {
            let totals = &self.by_stack[stack as usize];
            let (allocated, allocated_blocks) = (totals.allocated.estimate(), totals.allocated_blocks.round() as u64);
            (stack, Usage { held: totals.holding.held(), allocated, allocated_blocks })
        };
        let size_trend = |stack: StackId| (stack, self.by_stack[stack as usize].size_trend);
        [
            Step::BlockSizeTrends(self.changed.size_trends.drain().map(size_trend).collect()),
            Step::Usage(self.changed.usage.drain().map(usage).collect()),
            Step::Peak(self.peak_ms, self.peak_changes.drain().collect()),
        ]
    }
}
