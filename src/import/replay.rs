//! Works out one device's history from a snapshot, which has its last state and the events that led there.
//!
//! The events are undone first, which gives the state at the trace's start and at its last OOM. Then they are replayed.

use crate::capture::{Block, HeapTracker};
use crate::recording::*;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// PyTorch rounds every request up to a multiple of this.
const ROUNDING: u64 = 512;
const INTERVAL_MS: u64 = <Interval as Merge>::FINEST_MS;
const EPOCH_MS: u64 = <Epoch as Merge>::FINEST_MS;

#[derive(Default)]
pub struct DeviceSnapshot {
    pub segments: Vec<Segment>,
    pub trace: Vec<TraceEntry>,
}

pub struct Replayed {
    pub account: DeviceAccount,
    pub updates: Vec<DeviceUpdate>,
    /// 0 without a trace.
    pub held_at_start: u64,
    /// A block that is older than the trace has a stack, so its event was recorded and has been dropped.
    pub is_wrapped: bool,
}

/// The allocator at one moment.
struct State {
    /// By start: the end, and a segment without blocks.
    mapped: BTreeMap<u64, (u64, Segment)>,
    /// Those that are not free, by address.
    blocks: BTreeMap<u64, DeviceBlock>,
}

impl State {
    fn of(segments: &[Segment]) -> Self {
        let extent = |segment: &Segment| {
            let start = segment.blocks[0].address;
            (start, (start + segment.size(), Segment { blocks: Vec::new(), ..*segment }))
        };
        let used = segments.iter().flat_map(|segment| &segment.blocks).filter(|block| block.state != BlockState::Free);
        Self {
            mapped: segments.iter().map(extent).collect(),
            blocks: used.map(|it| (it.address, it.clone())).collect(),
        }
    }

    fn undo(&mut self, entry: &TraceEntry) {
        let (start, end) = (entry.address, entry.address.saturating_add(entry.size));
        match entry.action {
            Action::Alloc => drop(self.blocks.remove(&start)),
            Action::FreeRequested | Action::FreeCompleted => {
                // A free's stack is not that of its block.
                let (size, state) = (entry.size.next_multiple_of(ROUNDING), BlockState::Pending);
                let new = DeviceBlock { address: start, size, requested: entry.size, state, stack: None, tensor: None };
                let block = self.blocks.entry(start).or_insert(new);
                block.state = if entry.action == Action::FreeRequested { BlockState::Allocated } else { state };
            }
            Action::SegmentAlloc | Action::SegmentMap => self.unmap(start, end),
            Action::SegmentFree | Action::SegmentUnmap => {
                self.unmap(start, end);
                let is_expandable = entry.action == Action::SegmentUnmap;
                let segment =
                    Segment { stream: entry.stream, pool: 0, is_small: false, is_expandable, blocks: Vec::new() };
                self.mapped.insert(start, (end, segment));
            }
            Action::Snapshot | Action::Oom => {}
        }
    }

    fn unmap(&mut self, start: u64, end: u64) {
        let overlapping = self.mapped.range(..end).rev().take_while(|(_, (own_end, _))| *own_end > start);
        for own_start in overlapping.map(|(&own_start, _)| own_start).collect::<Vec<_>>() {
            let Some((own_end, segment)) = self.mapped.remove(&own_start) else { continue };
            for (from, to) in [(own_start, start), (end, own_end)].into_iter().filter(|(from, to)| from < to) {
                self.mapped.insert(from, (to, segment.clone()));
            }
        }
    }

    fn reserved(&self) -> u64 {
        self.mapped.iter().map(|(start, (end, _))| end - start).fold(0, u64::saturating_add)
    }

    fn segments(&self) -> Vec<Segment> {
        let mut extents = Vec::<(u64, u64, &Segment)>::new();
        for (&start, (end, segment)) in &self.mapped {
            match extents.last_mut() {
                Some((_, last_end, last)) if *last_end == start && last.is_expandable && segment.is_expandable => {
                    *last_end = *end
                }
                _ => extents.push((start, *end, segment)),
            }
        }
        let filled = extents
            .into_iter()
            .map(|(start, end, segment)| Segment { blocks: self.blocks_between(start, end), ..*segment });
        filled.filter(|segment| !segment.blocks.is_empty()).collect()
    }

    /// With free blocks in the gaps.
    fn blocks_between(&self, start: u64, end: u64) -> Vec<DeviceBlock> {
        let free = |address, to: u64| {
            let size = to - address;
            (size > 0).then_some(DeviceBlock {
                address,
                size,
                requested: 0,
                state: BlockState::Free,
                stack: None,
                tensor: None,
            })
        };
        let (mut blocks, mut next) = (Vec::new(), start);
        for block in self.blocks.range(start..end).map(|(_, block)| block) {
            if block.address >= next && block.size <= end - block.address {
                blocks.extend(free(next, block.address).into_iter().chain([block.clone()]));
                next = block.address + block.size;
            }
        }
        blocks.extend(free(next, end));
        blocks
    }
}

/// `no_stack` stands in for the stacks that the snapshot lacks.
pub fn replay(index: DeviceIndex, snapshot: DeviceSnapshot, no_stack: StackId, end_ms: u64) -> Replayed {
    let DeviceSnapshot { segments, trace } = snapshot;
    let account_with = |segments| DeviceAccount { index, segments: Some(segments), ..DeviceAccount::default() };
    let mut state = State::of(&segments);
    let mut oom = None;
    for entry in trace.iter().rev() {
        if entry.action == Action::Oom && oom.is_none() {
            oom = Some(CudaOom { request: *entry, account: account_with(state.segments()) });
        }
        state.undo(entry);
    }

    let mut history = History { reserved: state.reserved(), ..History::default() };
    for block in state.blocks.values() {
        history.add(block.address, block.requested, block.stack.unwrap_or(no_stack), false);
    }
    history.observe();
    let held_at_start = if trace.is_empty() { 0 } else { history.allocated };
    for entry in &trace {
        history.advance(entry.time_ms);
        history.replay(entry, no_stack);
    }
    let mut updates = history.finish(end_ms);
    let is_wrapped = !trace.is_empty() && state.blocks.values().any(|block| block.stack.is_some());
    let count = trace.len() as u64;
    updates.push(DeviceUpdate::Trace { entries: trace, kept: count, events: count, lost: 0 });
    updates.extend(oom.map(|oom| DeviceUpdate::CudaOom(Box::new(oom))));
    Replayed { account: account_with(segments), updates, held_at_start, is_wrapped }
}

/// Blocks count as requested and until their free is completed, as in PyTorch's own viewer.
#[derive(Default)]
struct History {
    heap: HeapTracker,
    /// By address.
    sizes: FxHashMap<u64, u64>,
    allocated: u64,
    reserved: u64,
    /// Of those two, in the present interval.
    bands: Option<[Band; 2]>,
    now_ms: u64,
    updates: Vec<DeviceUpdate>,
}

impl History {
    fn add(&mut self, address: u64, size: u64, stack: StackId, is_new: bool) {
        self.remove(address);
        self.sizes.insert(address, size);
        self.allocated = self.allocated.saturating_add(size);
        let block = Block::whole(stack, 0..size, 1.0);
        if is_new { self.heap.allocate(address, block) } else { self.heap.insert(address, block) }
    }

    fn remove(&mut self, address: u64) {
        self.heap.remove(address);
        self.allocated = self.allocated.saturating_sub(self.sizes.remove(&address).unwrap_or(0));
    }

    fn replay(&mut self, entry: &TraceEntry, no_stack: StackId) {
        match entry.action {
            Action::Alloc => self.add(entry.address, entry.size, entry.stack.unwrap_or(no_stack), true),
            Action::FreeCompleted => self.remove(entry.address),
            Action::SegmentAlloc | Action::SegmentMap => self.reserved = self.reserved.saturating_add(entry.size),
            Action::SegmentFree | Action::SegmentUnmap => self.reserved = self.reserved.saturating_sub(entry.size),
            Action::FreeRequested | Action::Snapshot | Action::Oom => {}
        }
        self.observe();
    }

    fn observe(&mut self) {
        let now = [self.allocated, self.reserved].map(Band::at);
        for (band, level) in self.bands.get_or_insert(now).iter_mut().zip(now) {
            band.cover(level);
        }
        self.heap.observe(self.now_ms);
    }

    fn advance(&mut self, time_ms: u64) {
        if time_ms / INTERVAL_MS > self.now_ms / INTERVAL_MS {
            self.close_interval(time_ms / EPOCH_MS > self.now_ms / EPOCH_MS);
            self.now_ms = time_ms;
            self.observe();
        }
    }

    fn close_interval(&mut self, ends_epoch: bool) {
        let [allocated, reserved] = self.bands.take().unwrap_or_default();
        let interval = Interval { rss: allocated, ..self.heap.take_interval(0, 0) };
        self.updates.push(DeviceUpdate::Step(Step::Interval(self.now_ms, interval)));
        self.updates.push(DeviceUpdate::Reserved(self.now_ms, reserved));
        if ends_epoch {
            self.updates.push(DeviceUpdate::Step(Step::Epoch(self.now_ms, self.heap.take_epoch(self.now_ms))));
        }
    }

    fn finish(mut self, end_ms: u64) -> Vec<DeviceUpdate> {
        self.advance(end_ms);
        self.close_interval(true);
        self.updates.extend(self.heap.take_totals().map(DeviceUpdate::Step));
        self.updates
    }
}
