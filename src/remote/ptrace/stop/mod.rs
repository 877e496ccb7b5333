//! Holds every thread of a process still for a moment. No tracer stays attached afterwards.

mod activity;
mod calls;
mod completion;
mod obstacles;
mod thread;

pub use activity::Activity;
pub use obstacles::{Blocked, Obstacles};
pub use thread::Thread;

use crate::common::{cause, locked};
use crate::interruption::Interruption;
use crate::phase::Phase;
use crate::remote::Process;
use crate::remote::procfs::permission;
use crate::remote::procfs::refusal::{Refusal, tracer};
use crate::sys::{self, Stop};
use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How long stopped threads wait for the others. A thread deep in the kernel cannot stop.
const GATHERING: Duration = Duration::from_millis(40);
/// They wait this long for one that only lacks a processor, since letting them go before it has its risk too.
const GATHERING_ON_BUSY_MACHINE: Duration = Duration::from_millis(250);
const STRAGGLING: Duration = Duration::from_secs(2);
/// How long a thread that is blocked in a transfer is waited for, and any other bad moment.
pub const PATIENCE_WITH_BLOCKED: Duration = Duration::from_millis(700);
const PATIENCE: Duration = Duration::from_secs(10);

/// For each process, the total length of the stops that were not returned to a caller.
static UNREPORTED_WAITS: Mutex<BTreeMap<i32, Duration>> = Mutex::new(BTreeMap::new());

/// For how long threads were held since the last call, in stops of single threads and in attempts that failed.
pub fn take_unreported_waits(pid: i32) -> Duration {
    locked(&UNREPORTED_WAITS).remove(&pid).unwrap_or_default()
}

fn note_unreported_wait(process: &Process, length: Duration) {
    *locked(&UNREPORTED_WAITS).entry(process.pid).or_default() += length;
}

/// The moment was wrong, nothing was changed, and another try may work.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadMoment(pub &'static str);

/// Runs `work` with all threads stopped, and returns its result and the time for which they were held.
/// Starts over for as long as `work` fails with [`BadMoment`]. Fails with [`Blocked`] if no safe moment comes.
pub fn while_stopped<T: Send>(
    process: &Process,
    work: impl FnMut(&mut [Thread]) -> Result<T> + Send,
) -> Result<(T, Duration)> {
    hold(process, None, false, work)
}

/// The same, but says under `-v` why the stop is delayed. It does so only while it holds no thread. Standard error
/// may block, so no thread of the target may be waiting for the caller either.
pub fn while_stopped_logging_delays<T: Send>(
    process: &Process,
    work: impl FnMut(&mut [Thread]) -> Result<T> + Send,
) -> Result<(T, Duration)> {
    hold(process, None, true, work)
}

/// Even one traced thread can disturb the others, as `release_when_tracer_ends` explains. So the caller makes sure first,
/// with [`Obstacles`], that none of them is blocked.
pub fn while_one_is_stopped<T: Send>(
    process: &Process,
    tid: i32,
    mut work: impl FnMut(&mut Thread) -> Result<T> + Send,
) -> Result<T> {
    let (value, pause) = hold(process, Some(tid), false, |threads| work(&mut threads[0]))?;
    note_unreported_wait(process, pause);
    Ok(value)
}

/// Holds all threads, or `only` that one.
fn hold<T: Send>(
    process: &Process,
    only: Option<i32>,
    logs_delays: bool,
    mut work: impl FnMut(&mut [Thread]) -> Result<T> + Send,
) -> Result<(T, Duration)> {
    let began = Instant::now();
    let interruption = Interruption::from_now();
    let mut obstacles = Obstacles::new(process);
    obstacles.logs = logs_delays;
    let mut phase = None;
    for attempt in 0.. {
        match only {
            Some(tid) => drop(obstacles.check(tid)?),
            None => obstacles.await_clear(PATIENCE_WITH_BLOCKED)?,
        }
        let mut pause = Duration::ZERO;
        let outcome = as_tracer(|| {
            let held = Instant::now();
            let mut threads = Vec::new();
            let mut stragglers = Vec::new();
            let gathered = gather(process, only, &mut obstacles, &mut threads, &mut stragglers);
            let result = gathered.and_then(|()| work(&mut threads));
            threads.extend(collect_stragglers(process, &obstacles, &mut stragglers));
            while !stragglers.is_empty() && held.elapsed() < GATHERING_ON_BUSY_MACHINE {
                sys::pause_briefly();
                threads.extend(collect_stragglers(process, &obstacles, &mut stragglers));
            }
            if stragglers.is_empty() {
                release_when_tracer_ends(threads);
                pause = held.elapsed();
            } else {
                release_now(threads);
                pause = held.elapsed();
                await_stragglers(process, &obstacles, stragglers);
            }
            result
        });
        let error = match outcome? {
            Ok(value) => return Ok((value, pause)),
            Err(error) => error,
        };
        note_unreported_wait(process, pause);
        let patience = if error.is::<Blocked>() { PATIENCE_WITH_BLOCKED } else { PATIENCE };
        let may_pass = error.is::<Blocked>() || error.is::<BadMoment>();
        if !may_pass || began.elapsed() >= patience || interruption.has_come() {
            return Err(error);
        }
        if logs_delays {
            log::info!("process {}: the stop is tried again, because {}", process.pid, cause(&error));
        }
        phase.get_or_insert_with(|| Phase::begin(format!("Waiting for a moment to stop process {}", process.pid)));
        std::thread::sleep(Duration::from_millis(1 << attempt.min(8)));
    }
    unreachable!("the attempts do not run out")
}

/// Runs `trace` on a thread of its own. When that thread ends, the kernel lets go of all that it still traces.
fn as_tracer<T: Send>(trace: impl FnOnce() -> T + Send) -> Result<T> {
    let work = || {
        sys::prefer_prompt_scheduling();
        (std::fs::read_link("/proc/thread-self"), trace())
    };
    sys::without_job_control(|| {
        let outcome = std::thread::scope(|scope| scope.spawn(work).join());
        let (folder, value) = outcome.map_err(|_| anyhow!("the tracer panicked"))?;
        // A thread can be joined a moment before the kernel has finished with it.
        if let Ok(folder) = folder {
            let deadline = Instant::now() + STRAGGLING;
            while Path::new("/proc").join(&folder).exists() && Instant::now() < deadline {
                sys::pause_briefly();
            }
        }
        Ok(value)
    })
}

/// The kernel discards no signal for a traced thread, not even an ignored SIGCHLD, and wakes another thread for it.
/// If that one were let go already, its call could fail with `EINTR`. A tracer's end lets go of all in one step.
fn release_when_tracer_ends(threads: Vec<Thread>) {
    for thread in threads {
        std::mem::forget(thread);
    }
}

/// For when the tracer has more to wait for. The threads in calls that could fail with `EINTR` go last.
fn release_now(mut threads: Vec<Thread>) {
    threads.sort_by_key(|thread| thread.call().is_repeatable());
    for thread in threads {
        drop(thread);
    }
}

/// Returns the stragglers that have stopped by now, and keeps on the list those that still will.
fn collect_stragglers(process: &Process, obstacles: &Obstacles, stragglers: &mut Vec<Pid>) -> Vec<Thread> {
    let mut stopped = Vec::new();
    stragglers.retain(|&tid| {
        // In this order, since a thread that stops meanwhile is no longer running.
        let is_on_its_way = process.is_running(tid.as_raw()) || is_in_repeatable_call(tid);
        let Some(stop) = sys::poll_stop(tid) else { return is_on_its_way };
        stopped.extend(adopt(process, obstacles, tid, stop));
        false
    });
    stopped
}

/// On a busy machine, an interrupted thread may stop only after we have given up. If it were let go without repair,
/// its system call would fail with `EINTR`.
fn await_stragglers(process: &Process, obstacles: &Obstacles, mut stragglers: Vec<Pid>) {
    let deadline = Instant::now() + STRAGGLING;
    while !stragglers.is_empty() && Instant::now() < deadline {
        release_now(collect_stragglers(process, obstacles, &mut stragglers));
        sys::pause_briefly();
    }
}

/// Such as `epoll_wait`, or a `sendfile` that waits for the disk. An interrupt makes it return early.
fn is_in_repeatable_call(tid: Pid) -> bool {
    matches!(Activity::of(tid.as_raw()), Activity::Waiting { call: Some(call), .. } if call.is_repeatable())
}

/// Stops the threads, and adds at least one to `stopped`. If it gives up, `stragglers` has the threads that were
/// interrupted and have not stopped.
fn gather(
    process: &Process,
    only: Option<i32>,
    obstacles: &mut Obstacles,
    stopped: &mut Vec<Thread>,
    stragglers: &mut Vec<Pid>,
) -> Result<()> {
    let mut seen = FxHashSet::default();
    let mut deadline = None;
    loop {
        let mut new = only.map_or_else(|| process.threads(), |tid| vec![tid]);
        new.retain(|&tid| seen.insert(tid));
        // Threads in calls that could fail with `EINTR` are stopped before any other is traced.
        let (sensitive, others): (Vec<_>, _) =
            new.into_iter().partition(|&tid| is_in_repeatable_call(Pid::from_raw(tid)));
        let seized = interrupt(process, &sensitive, obstacles, stragglers)?
            + interrupt(process, &others, obstacles, stragglers)?;
        if seized == 0 {
            return if stopped.is_empty() { Err(Refusal::Missing.into()) } else { Ok(()) };
        }
        let deadline = *deadline.get_or_insert(Instant::now() + GATHERING);
        // Whoever stops is dealt with at once, so that a slow thread does not leave others with a stray EINTR.
        while !stragglers.is_empty() {
            let before = stragglers.len();
            stragglers.retain(|&tid| {
                let Some(stop) = sys::poll_stop(tid) else { return true };
                stopped.extend(adopt(process, obstacles, tid, stop));
                false
            });
            if stragglers.len() == before {
                if Instant::now() > deadline {
                    for tid in stragglers.iter() {
                        obstacles.note_unresponsive(tid.as_raw());
                    }
                    bail!(BadMoment("one of its threads stays blocked in the kernel and cannot be paused"));
                }
                sys::pause_briefly();
            }
        }
    }
}

/// Asks the threads to stop, and adds them to `stragglers`. Returns how many of them still existed.
fn interrupt(process: &Process, tids: &[i32], obstacles: &mut Obstacles, stragglers: &mut Vec<Pid>) -> Result<usize> {
    // Seizing stops nobody, so do all of it before the first interrupt.
    let mut seized = Vec::new();
    for &tid in tids {
        seized.extend(seize(process, tid)?);
    }
    for &tid in &seized {
        if !matches!(obstacles.check(tid.as_raw())?, Activity::Absent) {
            // A failed interrupt means that the thread has ended, which the wait then reports.
            let _ = ptrace::interrupt(tid);
            stragglers.push(tid);
        }
    }
    Ok(seized.len())
}

/// `None` for a thread that has ended.
fn seize(process: &Process, tid: i32) -> Result<Option<Pid>> {
    let pid = Pid::from_raw(tid);
    match ptrace::seize(pid, Options::PTRACE_O_TRACESYSGOOD) {
        Ok(()) => Ok(Some(pid)),
        Err(Errno::ESRCH) => Ok(None),
        Err(error) => match process.thread_status(tid) {
            Ok(status) if !status.is_dead() => match tracer(&status) {
                // Samplers such as py-spy, and our own previous attempt, hold a thread only briefly.
                Some(refusal) => Err(anyhow!(BadMoment("a debugger holds it")).context(refusal)),
                None if error == Errno::EPERM => {
                    let refusal = Refusal::Denied(permission::remedy(process.pid));
                    // The other tracer may have let go between our two looks.
                    ptrace::seize(pid, Options::PTRACE_O_TRACESYSGOOD).map(|()| Some(pid)).map_err(|_| refusal.into())
                }
                None => Err(error).context("ptrace failed"),
            },
            _ => Ok(None),
        },
    }
}

fn adopt(process: &Process, obstacles: &Obstacles, tid: Pid, stop: Stop) -> Option<Thread> {
    let signal = match stop {
        Stop::Gone => return None,
        Stop::Signal(signal) => signal,
        Stop::Paused | Stop::SystemCall | Stop::Exec => 0,
    };
    let mut thread = Thread::stopped(tid, signal).ok()?;
    thread.recover_ended_call(process, obstacles.last_wait(tid.as_raw()));
    // If that fails, its call returns as after a signal. It is stopped all the same, and must be held with the others.
    let _ = hide_interruption(process, &mut thread);
    Some(thread)
}

/// Makes sure that the thread's system call gives the result that it would have given without the stop.
fn hide_interruption(process: &Process, thread: &mut Thread) -> Result<()> {
    if thread.registers().call_result() == -i64::from(libc::EINTR) && thread.call().is_repeatable() {
        return thread.repeat_call();
    }
    completion::complete(process, thread)
}
