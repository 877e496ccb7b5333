//! Looks at the Python threads that may be waiting for a worker's thread, without stopping any of them.
//! `aggregate/waiter.rs` decides later whether one does.

use crate::arch::FrameRegisters;
use crate::capture::loaded_modules::LoadedModules;
use crate::pyframes::{Activation, FrameReader, Runtime};
use crate::recording::is_installed;
use crate::remote::Process;
use crate::remote::memory::{Cached, Snapshot};
use crate::remote::ptrace::stop::Activity;
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

/// The oldest threads are looked at. The worker waits meanwhile.
const MOST_THREADS: usize = 8;
/// The frames that are nearest to a wait, or to the interpreter, lie within so many bytes.
const COPY_LENGTH: u64 = 4096;
const SHORTEST_BETWEEN_LISTINGS: Duration = Duration::from_secs(1);

pub struct Waiter {
    pub frames: Vec<Activation>,
    /// Where it waits in the kernel. `None` if it is running.
    pub registers: Option<FrameRegisters>,
    /// It is running, or waits for a lock or a condition, and not for a time or a file.
    pub may_wait_for_thread: bool,
    /// The end of its stack if it sleeps, and otherwise what lies below its innermost Python frame.
    pub stack: Snapshot,
}

#[derive(Default)]
pub struct Waiters {
    pub threads: Vec<Waiter>,
    /// There are more Python threads than were looked at.
    pub is_cut: bool,
}

fn is_of_executor(file: &str) -> bool {
    file.contains("/concurrent/futures/")
}

/// Whether these frames are those of a `ThreadPoolExecutor`'s own thread.
pub fn is_executors_worker(frames: &[Activation]) -> bool {
    frames.iter().flat_map(|it| &it.frames).any(|it| it.function.name == "_worker" && is_of_executor(&it.function.file))
}

impl Waiter {
    /// Whether it is handing work to an executor, or waiting for that.
    pub fn uses_executor(&self) -> bool {
        let mut frames = self.frames.iter().flat_map(|activation| &activation.frames);
        !is_executors_worker(&self.frames) && frames.any(|frame| is_of_executor(&frame.function.file))
    }
}

/// Whether a thread with these Python frames has no line of the user's that its memory could be charged to.
pub fn works_for_another(frames: &[Activation]) -> bool {
    let is_all_installed = || frames.iter().flat_map(|it| &it.frames).all(|it| is_installed(&it.function.file));
    frames.is_empty() || (is_executors_worker(frames) && is_all_installed())
}

#[derive(Default)]
pub struct WaiterSearch {
    /// By their thread pointers.
    tids: FxHashMap<u64, i32>,
    listed_at: Option<Instant>,
}

impl WaiterSearch {
    /// `worker` has the sampled thread's pointer and registers.
    pub fn find(
        &mut self,
        loaded: &LoadedModules,
        runtime: &Runtime,
        reader: &mut FrameReader,
        worker: (u64, &FrameRegisters),
    ) -> Waiters {
        let process = &loaded.target.process;
        let memory = Cached::new(process, &[]);
        let mut pointers = FrameReader::threads(&memory, runtime);
        pointers.retain(|&pointer| pointer != worker.0);
        let mut look_at = |pointer: u64| {
            let asleep_at = match Activity::of(self.tid_of(process, pointer)?) {
                // One that waits for us is at work too.
                Activity::Waiting { call: Some(call), sp, pc } if !loaded.is_probed(pc) => Some((call.number, sp, pc)),
                Activity::Running | Activity::Waiting { .. } => None,
                Activity::Absent => return None,
            };
            let frames = reader.read(&memory, runtime, pointer).0;
            let below_python = || frames.first()?.anchor?.checked_sub(COPY_LENGTH);
            let start = asleep_at.map(|(_, sp, _)| sp).or_else(below_python).filter(|_| !frames.is_empty())?;
            let registers = asleep_at.map(|(_, sp, pc)| worker.1.with_only(pc, sp));
            let may_wait_for_thread = asleep_at.is_none_or(|(call, ..)| call == libc::SYS_futex);
            Some(Waiter {
                frames,
                registers,
                may_wait_for_thread,
                stack: Snapshot::take(process, start, COPY_LENGTH as usize),
            })
        };
        let threads = pointers.iter().take(MOST_THREADS).filter_map(|&pointer| look_at(pointer)).collect();
        Waiters { threads, is_cut: pointers.len() > MOST_THREADS }
    }

    fn tid_of(&mut self, process: &Process, pointer: u64) -> Option<i32> {
        // A new thread may have the stack, and so the pointer, of one that has ended.
        let known = self.tids.get(&pointer).copied().filter(|&tid| process.thread_pointer(tid) == Some(pointer));
        if known.is_some() || self.listed_at.is_some_and(|time| time.elapsed() < SHORTEST_BETWEEN_LISTINGS) {
            return known;
        }
        self.listed_at = Some(Instant::now());
        self.tids = process.threads().into_iter().filter_map(|tid| Some((process.thread_pointer(tid)?, tid))).collect();
        self.tids.get(&pointer).copied()
    }
}
