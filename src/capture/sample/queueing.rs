//! Decides which threads may queue their samples, and makes stacks of what they have queued.
//!
//! A thread gets its permit during a sample for which it waits. It waits again whenever something must be read that
//! its copies would lack: a new code object, a new library, or the thread that it works for.

use super::events::CopiedStack;
use super::stack_copy;
use super::waiters::{Waiters, is_executors_worker, works_for_another};
use crate::capture::loaded_modules::LoadedModules;
use crate::capture::state::SessionState;
use crate::probe::channel::{FrameChain, FreedList, Permit, Queue, QueuedSample, SampleStream, SampledCall};
use crate::pyframes::{FrameReader, interpreters};
use crate::recording::is_installed;
use rustc_hash::FxHashSet;
use std::sync::Arc;

pub struct Queueing<'a> {
    state: &'a SessionState,
    queue: Queue<'a>,
    main_stack_top: u64,
    /// What is loaded while the queue is open, and the number of the loader's events by then.
    loaded: Arc<LoadedModules>,
    loader_events: Option<u64>,
    /// Those whose samples may be queued.
    streams: FxHashSet<SampleStream>,
}

impl<'a> Queueing<'a> {
    pub fn new(state: &'a SessionState) -> Self {
        Self {
            state,
            queue: Queue::new(&state.channel),
            main_stack_top: state.target.process.stack_start(),
            loaded: state.loaded(),
            loader_events: None,
            streams: FxHashSet::default(),
        }
    }

    pub fn close(&mut self) {
        self.queue.close();
        self.loader_events = None;
        for stream in self.streams.drain() {
            self.queue.set_mean(stream, None);
        }
    }

    /// For a thread that waits, and whose frames `reader` has just read. `loader_events` is what `stack.loaded` is for.
    /// Returns whether the thread may queue its next samples.
    pub fn permit(
        &mut self,
        call: &SampledCall,
        stream: SampleStream,
        stack: &CopiedStack,
        reader: &FrameReader,
        loader_events: u64,
    ) -> bool {
        let SampledCall { thread_pointer, tid, .. } = *call;
        let thread_state = match stack.loaded.python {
            None => Some(0),
            Some(_) if stack.python_is_cut || works_for_another(&stack.python) => None,
            Some(_) => reader.only_state(thread_pointer),
        };
        let needs_own_code = is_executors_worker(&stack.python);
        let stack_top = stack_copy::top(call.caller.sp(), thread_pointer, self.main_stack_top);
        let permit = stack_top
            .zip(thread_state)
            .filter(|_| self.open(&stack.loaded, loader_events))
            .map(|(stack_top, thread_state)| Permit { thread_pointer, tid, stack_top, thread_state, needs_own_code });
        self.queue.set_permit(stream, permit);
        if permit.is_some() {
            for (address, identity, function) in reader.last_codes() {
                self.queue.add_known_code(address, identity, || !is_installed(&function.file));
            }
        }
        permit.is_some()
    }

    fn open(&mut self, loaded: &Arc<LoadedModules>, loader_events: u64) -> bool {
        if self.loader_events == Some(loader_events) {
            return true;
        }
        let chain = loaded.python.as_ref().map(|runtime| FrameChain::of(&runtime.layout));
        if matches!(chain, Some(None)) || self.has_subinterpreters(loaded) {
            return false;
        }
        self.loaded = loaded.clone();
        self.loader_events = Some(loader_events);
        self.queue.open(loader_events, chain.flatten().as_ref());
        true
    }

    /// A thread may then have several states.
    fn has_subinterpreters(&self, loaded: &LoadedModules) -> bool {
        loaded.python.as_ref().is_some_and(|runtime| interpreters(&self.state.target.process, runtime).len() > 1)
    }

    /// `None` has the stream's samples wait.
    pub fn set_mean(&mut self, stream: SampleStream, mean: Option<u64>) {
        let mean = mean.filter(|_| self.loader_events.is_some());
        let was_queued = if mean.is_some() { !self.streams.insert(stream) } else { self.streams.remove(&stream) };
        if was_queued || mean.is_some() {
            self.queue.set_mean(stream, mean);
        }
    }

    pub fn includes(&self, stream: SampleStream) -> bool {
        self.streams.contains(&stream)
    }

    /// Closes the queue if the permits no longer fit the program.
    pub fn review(&mut self) {
        if self.loader_events.is_none() {
            return;
        }
        let loaded = self.state.loaded();
        if loaded.python.is_some() != self.loaded.python.is_some() || self.has_subinterpreters(&loaded) {
            self.close();
        } else if self.loader_events == Some(self.state.channel.loader_events()) {
            // There may be new probes.
            self.loaded = loaded;
        }
    }

    pub fn take(&mut self) -> Vec<(FreedList, Option<QueuedSample>)> {
        self.queue.take()
    }

    pub fn stack_of(&mut self, sample: QueuedSample, reader: &mut FrameReader) -> CopiedStack {
        let QueuedSample { call, stack, python, .. } = sample;
        let (python, memory) = match python.zip(self.loaded.python.as_ref()) {
            Some(((state, mut copies), runtime)) => {
                copies.push(stack);
                (reader.read_copies(&copies, runtime, state), Vec::from_iter(copies.pop()))
            }
            None => (Some(Vec::new()), vec![stack]),
        };
        // The reader forgets its code objects when it has too many.
        if python.is_none() {
            log::debug!("a queued sample lacks its Python frames");
            self.queue.forget_known_code();
        }
        CopiedStack {
            tid: call.tid,
            registers: call.caller,
            memory,
            python_is_cut: python.is_none(),
            python: python.unwrap_or_default(),
            backward_caller: Vec::new(),
            waiters: Waiters::default(),
            training: None,
            loaded: self.loaded.clone(),
        }
    }
}
