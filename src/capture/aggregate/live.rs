//! Answers the aggregator's questions from a running process.

use super::process_view::{ProcessView, UnwoundStack};
use super::stacks::Stacks;
use crate::capture::raw_stacks::NewStacks;
use crate::capture::sample::events::{CopiedStack, Origin};
use crate::capture::state::SessionState;
use crate::capture::write::sender::RecordSender;
use crate::heap::Member;
use crate::heap::training::{Model, Owners, find_owners};
use crate::recording::BlockState;
use crate::recording::DeviceIndex;
use crate::remote::memory::Cached;
use crate::remote::pages::residency::Pagemap;
use crate::torch::{Allocator, SegmentList};
use rustc_hash::FxHashSet;
use std::ops::Range;

pub struct LiveProcess<'a> {
    state: &'a SessionState,
    pagemap: Pagemap,
    stacks: Stacks<'a>,
}

impl<'a> LiveProcess<'a> {
    pub fn new(state: &'a SessionState, pagemap: Pagemap, sender: &'a RecordSender) -> Self {
        Self { state, pagemap, stacks: Stacks::new(&state.modules, sender) }
    }

    pub fn take_new_stacks(&mut self) -> NewStacks {
        std::mem::take(&mut self.stacks.new)
    }
}

impl ProcessView for LiveProcess<'_> {
    type Stack = CopiedStack;

    fn pid(&self) -> i32 {
        self.state.target.process.pid
    }

    fn has_probes(&self) -> bool {
        self.state.has_probes()
    }

    fn is_stopped(&self) -> bool {
        self.state.target.process.is_stopped()
    }

    fn has_stayed_stopped(&self) -> bool {
        self.state.stop_at_start.is_some_and(|stop| !self.state.target.process.has_run_since(stop))
    }

    fn is_intact(&self) -> bool {
        self.state.is_intact()
    }

    fn unwind(&mut self, stack: &CopiedStack, origin: Origin) -> Option<UnwoundStack> {
        self.stacks.add(stack, origin)
    }

    fn resident_share(&mut self, range: Range<u64>, most_pages: u64) -> Option<f64> {
        self.pagemap.share(&self.state.target.process, range, most_pages).ok()
    }

    fn torch_allocators(&self) -> Vec<Allocator> {
        Allocator::all(&self.state.target.process, &self.state.loaded().modules)
    }

    fn torch_peak(&self, allocator: Allocator) -> Option<u64> {
        allocator.peak(&self.state.target.process)
    }

    fn torch_cache(&self, device: DeviceIndex) -> u64 {
        let allocator = self.torch_allocators().into_iter().find(|it| it.device == device);
        let (allocated, reserved) = allocator.and_then(|it| it.totals(&self.state.target.process)).unwrap_or_default();
        reserved.saturating_sub(allocated)
    }

    fn find_model_owners(&self, variables: Vec<Member>) -> Owners {
        let Some(runtime) = self.state.loaded().python.clone() else { return Owners::default() };
        find_owners(&Cached::new(&self.state.target.process, &[]), &runtime.layout, variables)
    }

    fn name_layers(&mut self, model: &Model) {
        self.stacks.layers = model.names();
        self.state
            .running_node_offsets
            .get_or_init(|| crate::torch::running_node_offsets(&self.state.loaded().modules));
    }

    fn read_model(&self, owners: &Owners) -> Model {
        let Some(runtime) = self.state.loaded().python.clone() else { return Model::default() };
        Model::read(&Cached::new(&self.state.target.process, &[]), &runtime.layout, owners)
    }

    fn torch_blocks(&self, allocator: Allocator) -> FxHashSet<u64> {
        let segments = match allocator.read(|| Cached::new(&self.state.target.process, &[])) {
            SegmentList::Exact(segments) | SegmentList::Torn(segments) => segments,
            _ => Vec::new(),
        };
        let blocks = segments.iter().flat_map(|segment| &segment.blocks);
        blocks.filter(|block| block.state == BlockState::Allocated).map(|block| block.address).collect()
    }
}
