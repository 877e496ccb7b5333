//! Every thread's stack at one moment.

use crate::arch::ThreadState;
use crate::capture::allowance::Allowance;
use crate::capture::raw_stacks::RawFrame;
use crate::capture::sample::stack_copy;
use crate::capture::write::sources::Sources;
use crate::pyframes::{self, FrameReader, Runtime, Woven};
use crate::recording::ThreadStack;
use crate::remote::modules::Modules;
use crate::remote::ptrace::stop::{Obstacles, Thread, while_one_is_stopped};
use crate::remote::{Memory, Process};
use crate::unwind::{Symbolizer, Unwinder};
use std::time::{Duration, SystemTime};

pub const MOST_THREADS: usize = 512;

/// A thread whose registers are known.
pub struct StoppedThread {
    pub tid: u32,
    pub name: String,
    pub state: ThreadState,
}

impl StoppedThread {
    pub fn of(process: &Process, thread: &Thread) -> Self {
        let name = process.thread_status(thread.tid.as_raw()).map_or(String::new(), |status| status.get("Name").into());
        Self { tid: thread.tid.as_raw() as u32, name, state: thread.state() }
    }
}

/// Names the frames of threads' stacks.
pub struct ThreadDumper<'a> {
    modules: &'a Modules,
    python: Option<&'a Runtime>,
    frames: FrameReader,
    unwinder: Unwinder,
    symbolizer: Symbolizer,
    sources: Sources,
}

impl<'a> ThreadDumper<'a> {
    pub fn new(modules: &'a Modules, python: Option<&'a Runtime>, started: SystemTime) -> Self {
        let unwinder = Unwinder::new(modules.clone());
        let sources = Sources::new(modules.subject.clone(), started);
        let symbolizer = Symbolizer::within(|| Allowance::now().left());
        Self { modules, python, frames: FrameReader::default(), unwinder, symbolizer, sources }
    }

    /// Also looks for source in this live process's memory, where a notebook's cells are.
    pub fn of_process(self, pid: i32) -> Self {
        Self { sources: self.sources.of_process(pid), ..self }
    }

    fn read_python(&mut self, memory: &impl Memory, thread_pointer: u64) -> Vec<pyframes::Activation> {
        self.python.map(|python| self.frames.read(memory, python, thread_pointer).0).unwrap_or_default()
    }

    /// `raw` is innermost first.
    fn name(&mut self, tid: u32, name: String, raw: Vec<RawFrame>) -> ThreadStack {
        ThreadStack {
            tid,
            name,
            frames: raw.iter().rev().flat_map(|frame| self.sources.name(&mut self.symbolizer, frame)).collect(),
        }
    }

    /// Needs no registers, and so no stop.
    pub fn python_only(&mut self) -> Vec<ThreadStack> {
        let memory = &self.modules.subject;
        if let Some(python) = self.python {
            self.frames = FrameReader::of_all_threads(memory, python);
        }
        let threads = self.python.map(|python| FrameReader::threads(memory, python)).unwrap_or_default();
        let read = |(index, thread_pointer): (usize, u64)| {
            let frames = self.read_python(memory, thread_pointer).into_iter().flat_map(|activation| activation.frames);
            let raw = frames.map(|frame| RawFrame::Python(frame.function, frame.line)).collect();
            self.name(0, format!("Python thread {}", index + 1), raw)
        };
        threads
            .into_iter()
            .take(MOST_THREADS)
            .enumerate()
            .map(read)
            .filter(|thread| !thread.frames.is_empty())
            .collect()
    }

    /// Of a thread that stays where it is.
    pub fn whole(&mut self, thread: StoppedThread) -> ThreadStack {
        let memory = &self.modules.subject;
        let activations = self.read_python(memory, thread.state.thread_pointer);
        self.weave(thread, memory, &activations)
    }

    fn weave(
        &mut self,
        thread: StoppedThread,
        stack: &impl Memory,
        activations: &[pyframes::Activation],
    ) -> ThreadStack {
        let (native, end) = self.unwinder.walk(thread.state.registers, stack);
        let woven = self.python.map_or_else(
            || native.iter().map(Woven::Native).collect(),
            |python| pyframes::weave(python, &native, activations),
        );
        let raw =
            woven.into_iter().map(|frame| RawFrame::of(frame, self.modules)).chain(RawFrame::beyond(end)).collect();
        self.name(thread.tid, thread.name, raw)
    }

    /// Stops one thread at a time, for as long as its stack takes to copy. Where that is not safe, it takes what the
    /// kernel tells of each waiting thread.
    pub fn of_live(&mut self, process: &Process) -> Vec<ThreadStack> {
        let main_top = process.stack_start();
        let mut stacks = Vec::new();
        let may_stop = Obstacles::new(process).await_clear(Duration::ZERO).is_ok();
        for tid in process.threads().into_iter().take(MOST_THREADS) {
            let (python, frames) = (self.python, &mut self.frames);
            let mut copy = |thread: &mut Thread| {
                let ThreadState { registers, thread_pointer } = thread.state();
                let sp = registers.sp();
                let activations =
                    python.map(|python| frames.read(process, python, thread_pointer).0).unwrap_or_default();
                Ok((
                    StoppedThread::of(process, thread),
                    stack_copy::copy(process, sp, thread_pointer, main_top),
                    activations,
                ))
            };
            let mut copied = None;
            if may_stop {
                copied = while_one_is_stopped(process, tid, &mut copy).ok();
            }
            if let Some((thread, stack, activations)) =
                copied.or_else(|| copy(&mut Thread::unstopped(process, tid)).ok())
            {
                stacks.push(self.weave(thread, &stack, &activations));
            }
        }
        stacks
    }
}
