//! What the sampler tells the aggregator, in the order in which it happened.
//! `S` is a sample's stack: a [`CopiedStack`] in a recording, and whatever is convenient in a test.

use super::address_classifier::RegionKind;
use super::waiters::Waiters;
use crate::arch::{FrameRegisters, Store};
use crate::capture::loaded_modules::LoadedModules;
use crate::capture::messages::Copied;
use crate::heap::training::TensorData;
use crate::heap::{Member, Samples};
use crate::probe::ProbeKind;
use crate::probe::channel::DeviceEvent;
use crate::pyframes::Activation;
use crate::recording::{DeviceIndex, Progress, TrainingPhase};
use crate::remote::memory::Snapshot;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::Sender;

/// Names a sampled block. Unlike an address, it is never used twice.
pub type BlockId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Call {
        kind: ProbeKind,
        maps_a_file: bool,
    },
    /// The sample's range is the page that was faulted in.
    Fault(RegionKind),
    /// Polling has found a thread that takes faults. The range is only a size.
    Polled(RegionKind),
    /// A call that got no memory. The range is only a size.
    Failure(ProbeKind),
    /// The stack for this thread's next event on a device. The range is only a size.
    Device {
        kind: ProbeKind,
        thread_pointer: u64,
        has_failed: bool,
    },
    /// A watchpoint has seen a write to the reference count of the object in this sampled block.
    CountChange {
        object: BlockId,
        store: Store,
    },
}

/// All that unwinding needs after the thread has gone on.
pub struct CopiedStack {
    /// For a call, as the target knows it; otherwise as we do.
    pub tid: u32,
    pub registers: FrameRegisters,
    pub memory: Vec<Snapshot>,
    pub python: Vec<Activation>,
    pub python_is_cut: bool,
    /// The frames of the thread that waits in `backward()`, should this turn out to be a thread of the autograd engine.
    pub backward_caller: Vec<Activation>,
    /// For a thread without a line of the user's.
    pub waiters: Waiters,
    /// For a tensor that is made in one of PyTorch's calls.
    pub training: Option<TrainingPlace>,
    pub loaded: Arc<LoadedModules>,
}

#[derive(Clone, Copy)]
pub struct TrainingPlace {
    pub phase: TrainingPhase,
    /// The objects of the innermost and the outermost running `nn.Module`.
    pub modules: Option<[u64; 2]>,
    /// Whether `eval()` is in force for that outermost one.
    pub is_evaluating: bool,
    /// In a backward pass, the `TensorImpl` of a parameter that the running node has used.
    pub parameter: Option<u64>,
}

impl Origin {
    /// PyTorch takes the data of its tensors on the host with `posix_memalign`.
    pub fn may_be_tensor(self) -> bool {
        matches!(self, Self::Call { kind: ProbeKind::PosixMemalign, .. } | Self::Device { .. })
    }
}

pub struct Sample<S> {
    pub id: BlockId,
    pub range: Range<u64>,
    /// How many such blocks it stands for.
    pub scale: f64,
    pub origin: Origin,
    pub stack: S,
}

pub enum Event<S> {
    Allocated(Box<Sample<S>>),
    /// `remains` are the parts of a mapping that stay.
    Freed {
        id: BlockId,
        remains: Vec<(BlockId, Range<u64>)>,
    },
    /// A block's reference count is no longer watched.
    WatchpointReleased(BlockId),
    /// The kernel's figure for copied pages has changed.
    Copied(Copied),
    Device(Vec<DeviceEvent>),
    /// So many of those were lost.
    DeviceOverrun(u64),
    /// The allocated and the reserved bytes of PyTorch's allocators, after all device events so far. With a thread,
    /// they are true only of the device of its next event, whose lock it has.
    DeviceTotals {
        thread_pointer: Option<u64>,
        totals: Vec<(DeviceIndex, [u64; 2])>,
    },
    Step(StepEvent),
    Section(SectionEvent),
}

pub enum SectionEvent {
    /// A minor one is only worth keeping if it is large.
    Began {
        number: u32,
        name: String,
        depth: u32,
        is_minor: bool,
        at: Level,
    },
    Ended {
        number: u32,
        is_whole: bool,
        resolution: u64,
        at: Level,
    },
    /// One more was not begun, because too many are open.
    Omitted,
    Level(Level),
    /// The resident part of a large block. The first one comes right before the block itself.
    Weighed(BlockId, f64),
}

/// The process's memory at one moment.
#[derive(Clone, Copy, Default)]
pub struct Level {
    pub time_us: u64,
    pub rss: u64,
    /// The part of that which belongs to no file.
    pub anonymous: u64,
}

/// From the trace of a few training steps.
pub enum StepEvent {
    /// With the variables of the thread that trains.
    Began(Vec<Member>),
    /// What the model is called with in the pass that begins with the next tensor.
    Arguments(Vec<TensorData>),
    Tensor(TensorSource, TracedTensor),
    Ended,
}

#[derive(Clone, Copy)]
pub enum TensorSource {
    Host {
        id: BlockId,
        address: u64,
    },
    /// This thread's next event on a device tells where it is.
    Device {
        thread_pointer: u64,
    },
}

#[derive(Clone, Copy)]
pub struct TracedTensor {
    pub size: u64,
    pub phase: TrainingPhase,
    /// The objects of the innermost and the outermost `nn.Module` that are running.
    pub modules: Option<[u64; 2]>,
    /// Since the recording began.
    pub time_us: u64,
}

/// What happened during one tick.
pub struct Batch<S> {
    pub events: Vec<Event<S>>,
    /// As of the end of the tick.
    pub progress: Progress,
    /// From when to when nothing was sampled, in milliseconds.
    pub gap: Option<(u64, u64)>,
    /// Who wants the live samples, once this batch is counted.
    pub askers: Vec<Sender<Samples>>,
    pub _backlog: BacklogShare,
}

/// Counts a batch's copied stacks towards the sampler's backlog, for as long as the batch exists.
#[derive(Default)]
pub struct BacklogShare {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl BacklogShare {
    pub fn new(total: &Arc<AtomicUsize>, bytes: usize) -> Self {
        total.fetch_add(bytes, Relaxed);
        Self { total: total.clone(), bytes }
    }
}

impl Drop for BacklogShare {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}
