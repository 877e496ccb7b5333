//! All that the aggregator asks of a process. Tests answer it without one.

use crate::capture::sample::events::Origin;
use crate::heap::Member;
use crate::heap::training::{Model, Owners};
use crate::recording::{DeviceIndex, StackId};
use crate::torch::Allocator;
use rustc_hash::FxHashSet;
use std::ops::Range;

pub struct UnwoundStack {
    pub id: StackId,
    /// It goes through PyTorch's CUDA allocator, and that is probed.
    pub is_in_tensor_allocator: bool,
    /// It is a failed request for a workspace that cuDNN only tried.
    pub is_plan_search: bool,
    /// `None` if Python code is running, with only the interpreter below it.
    pub actor: Option<Actor>,
    /// False if its Python frames were read after the thread had gone on.
    pub is_line_exact: bool,
}

/// The innermost native function outside the interpreter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Actor {
    pub module: u32,
    pub function: u64,
}

pub trait ProcessView {
    /// What a sample brings along to find its stack by.
    type Stack;

    fn pid(&self) -> i32;
    fn has_probes(&self) -> bool;
    /// By job control, as with Ctrl-Z.
    fn is_stopped(&self) -> bool;
    /// Whether it was stopped like that from the start, and shows no sign of having run.
    fn has_stayed_stopped(&self) -> bool {
        false
    }
    /// Whether what was just read from it can be believed.
    fn is_intact(&self) -> bool;

    /// `None` for a sample that was taken inside another probed call, which counts those bytes itself.
    fn unwind(&mut self, stack: &Self::Stack, origin: Origin) -> Option<UnwoundStack>;

    /// The part of a range that takes memory, from 0 to 1, judged by so many of its pages.
    fn resident_share(&mut self, range: Range<u64>, most_pages: u64) -> Option<f64>;

    /// PyTorch's CUDA allocators, one for each device.
    fn torch_allocators(&self) -> Vec<Allocator> {
        Vec::new()
    }

    /// As `max_memory_allocated` gives it.
    fn torch_peak(&self, _allocator: Allocator) -> Option<u64> {
        None
    }

    /// What PyTorch has reserved on a device and does not use.
    fn torch_cache(&self, _device: DeviceIndex) -> u64 {
        0
    }

    /// The addresses of its allocated blocks.
    fn torch_blocks(&self, _allocator: Allocator) -> FxHashSet<u64> {
        FxHashSet::default()
    }

    fn find_model_owners(&self, _variables: Vec<Member>) -> Owners {
        Owners::default()
    }

    /// For the stacks from now on.
    fn name_layers(&mut self, _model: &Model) {}

    fn read_model(&self, _owners: &Owners) -> Model {
        Model::default()
    }
}
