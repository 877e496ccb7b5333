//! Collects one tick's events, with copies of the stacks behind them.

use super::events::{BacklogShare, Batch, BlockId, CopiedStack, Event, Origin, Sample};
use super::stack_copy;
use super::training_calls::TrainingCalls;
use super::waiters::{WaiterSearch, Waiters, works_for_another};
use crate::arch::FrameRegisters;
use crate::capture::state::SessionState;
use crate::heap::Samples;
use crate::pyframes::{Activation, FrameReader};
use crate::recording::Progress;
use crate::recording::TrainingPhase;
use crate::remote::memory::{Cached, Snapshot};
use crate::torch::RunningNode;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::time::Duration;

/// While this many bytes of copied stacks wait to be unwound, samples come without their native frames.
const MOST_BACKLOG: usize = 48 << 20;
/// A thread waits meanwhile.
const LONGEST_REREADING: Duration = Duration::from_millis(4);

/// A thread at the moment of its sample.
pub struct ThreadContext {
    pub tid: u32,
    pub thread_pointer: u64,
    pub registers: FrameRegisters,
    /// The innermost part of its stack, if someone has copied that already.
    pub stack: Option<Snapshot>,
}

pub struct BatchBuilder<'a> {
    state: &'a SessionState,
    aggregator: Sender<Batch<CopiedStack>>,
    pub frames: FrameReader,
    running_node: RunningNode,
    waiters: WaiterSearch,
    main_stack_top: u64,
    /// How often the loader had been at work when the modules were last read.
    pub loader_events: u64,
    last_id: BlockId,
    events: Vec<Event<CopiedStack>>,
    askers: Vec<Sender<Samples>>,
    /// The bytes of copied stacks: in this batch, and in those that the aggregator has yet to finish.
    stack_bytes: usize,
    backlog: Arc<AtomicUsize>,
    pub gap: Option<(u64, u64)>,
    pub progress: Progress,
}

impl<'a> BatchBuilder<'a> {
    pub fn new(state: &'a SessionState, aggregator: Sender<Batch<CopiedStack>>) -> Self {
        Self {
            state,
            aggregator,
            running_node: RunningNode::default(),
            waiters: WaiterSearch::default(),
            frames: FrameReader::default(),
            main_stack_top: state.target.process.stack_start(),
            loader_events: 0,
            last_id: 0,
            events: Vec::new(),
            askers: Vec::new(),
            stack_bytes: 0,
            backlog: Arc::default(),
            gap: None,
            progress: Progress { rss_start: state.rss_start, rss_end: state.rss_start, ..Progress::default() },
        }
    }

    pub fn new_id(&mut self) -> BlockId {
        self.last_id += 1;
        self.last_id
    }

    /// The sample counts only once it is given to `allocated`.
    pub fn take_sample(
        &mut self,
        thread: ThreadContext,
        origin: Origin,
        range: Range<u64>,
        scale: f64,
    ) -> Box<Sample<CopiedStack>> {
        let loader_events = self.state.channel.loader_events();
        // If there is no time to read the modules now, the unwinder does so when it meets an unknown address.
        if self.loader_events != loader_events && self.state.modules.reread(LONGEST_REREADING) {
            self.loader_events = loader_events;
        }
        let loaded = self.state.loaded();
        let process = &self.state.target.process;
        let ThreadContext { tid, thread_pointer, registers, stack } = thread;
        let mut memory = Vec::from_iter(stack);
        memory.extend(stack_copy::copy(process, registers.sp(), thread_pointer, self.main_stack_top));
        // After a watchpoint's hit the thread has gone on, so its state no longer fits the stack that was copied then.
        let copies = if matches!(origin, Origin::CountChange { .. }) { &memory[1..] } else { &memory[..] };
        let (python, python_is_cut) = match &loaded.python {
            Some(runtime) if thread_pointer != 0 => {
                self.frames.read(&Cached::new(process, copies), runtime, thread_pointer)
            }
            _ => (Vec::new(), false),
        };
        let in_python = loaded.python.as_ref().filter(|_| origin.may_be_tensor());
        let mut training =
            in_python.and_then(|it| TrainingCalls::of(&python).place(&Cached::new(process, &[]), &it.layout));
        if let Some(place) = training.as_mut().filter(|place| place.phase == TrainingPhase::Backward) {
            place.parameter = self.running_parameter(thread_pointer);
        }
        let is_on_host = !matches!(origin, Origin::Device { .. } | Origin::CountChange { .. });
        let waiters = match &loaded.python {
            Some(runtime) if is_on_host && thread_pointer != 0 && works_for_another(&python) => {
                self.waiters.find(&loaded, runtime, &mut self.frames, (thread_pointer, &registers))
            }
            _ => Waiters::default(),
        };
        let backward_caller = Vec::new();
        let stack =
            CopiedStack { tid, registers, memory, python, python_is_cut, backward_caller, waiters, training, loaded };
        Box::new(Sample { id: self.new_id(), range, scale, origin, stack })
    }

    /// That of the autograd node that a thread is running. The thread must stand still.
    pub fn running_parameter(&mut self, thread_pointer: u64) -> Option<u64> {
        let offsets = self.state.running_node_offsets.get()?;
        self.running_node.parameter(&Cached::new(&self.state.target.process, &[]), thread_pointer, offsets)
    }

    /// The Python frames of a thread that stands still.
    pub fn python_frames(&mut self, thread_pointer: u64) -> Vec<Activation> {
        let Some(runtime) = self.state.loaded().python.clone() else { return Vec::new() };
        self.frames.read(&Cached::new(&self.state.target.process, &[]), &runtime, thread_pointer).0
    }

    pub fn allocated(&mut self, mut sample: Box<Sample<CopiedStack>>) {
        if self.backlog.load(Relaxed) + self.stack_bytes > MOST_BACKLOG {
            sample.stack.memory.clear();
            sample.stack.waiters.threads.clear();
        }
        let of_waiters = sample.stack.waiters.threads.iter().map(|waiter| &waiter.stack);
        self.stack_bytes +=
            sample.stack.memory.iter().chain(of_waiters).map(|copy| copy.bytes.capacity()).sum::<usize>();
        self.progress.samples += 1;
        self.events.push(Event::Allocated(sample));
    }

    pub fn note(&mut self, event: Event<CopiedStack>) {
        self.events.push(event);
    }

    pub fn add_asker(&mut self, asker: Sender<Samples>) {
        self.askers.push(asker);
    }

    /// Everything since the last call.
    pub fn take_batch(&mut self) -> UnsentBatch {
        let batch = Batch {
            events: std::mem::take(&mut self.events),
            progress: self.progress.clone(),
            gap: self.gap.take(),
            askers: std::mem::take(&mut self.askers),
            _backlog: BacklogShare::new(&self.backlog, std::mem::take(&mut self.stack_bytes)),
        };
        UnsentBatch { batch, aggregator: self.aggregator.clone() }
    }
}

/// Sending wakes a thread, which may displace ours. So a batch is sent only after the sampler's lock is released.
pub struct UnsentBatch {
    batch: Batch<CopiedStack>,
    aggregator: Sender<Batch<CopiedStack>>,
}

impl UnsentBatch {
    pub fn progress(&self) -> Progress {
        self.batch.progress.clone()
    }

    pub fn send(self) {
        // The aggregator only hangs up by panicking, which the session reports.
        let _ = self.aggregator.send(self.batch);
    }
}
