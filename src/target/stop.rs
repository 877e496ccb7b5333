//! Holds every thread of a process still for a moment. No tracer stays attached afterwards.

use super::memory::Snapshot;
use super::process::{Refusal, tracer};
use super::signal_frames::signal_frames;
use super::{Memory, Process, permission};
use crate::sys::{self, Stop};
use anyhow::{Context, Result, anyhow, bail};
use libc::user_regs_struct as Registers;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use rustc_hash::FxHashSet;
use std::time::{Duration, Instant};

/// How long stopped threads wait for the others. A thread deep in the kernel cannot stop.
const GATHERING: Duration = Duration::from_millis(40);
const STRAGGLING: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(10);

/// How much of each stack is searched for the frames of running signal handlers.
const SIGNAL_FRAME_SEARCH: usize = 32 << 10;

/// The kernel's own result for "run this call again, unless a signal handler runs first".
const ERESTARTNOHAND: i64 = -514;
/// And for "go on with this timed wait through `restart_syscall`".
pub const ERESTART_RESTARTBLOCK: i64 = -516;

/// Calls that a mere stop makes fail with `EINTR`, and that have had no effect when they do.
const SPURIOUSLY_INTERRUPTED: [i64; 22] = {
    use libc::*;
    const SYS_IO_PGETEVENTS: i64 = 333;
    [
        SYS_epoll_wait,
        SYS_epoll_pwait,
        SYS_epoll_pwait2,
        SYS_semop,
        SYS_semtimedop,
        SYS_rt_sigtimedwait,
        SYS_accept,
        SYS_accept4,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_recvmmsg,
        SYS_sendto,
        SYS_sendmsg,
        SYS_sendmmsg,
        SYS_read,
        SYS_readv,
        SYS_write,
        SYS_writev,
        SYS_connect,
        SYS_io_getevents,
        SYS_IO_PGETEVENTS,
        SYS_io_uring_enter,
    ]
};

/// The moment was wrong, nothing was changed, and another try may work.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadMoment(pub &'static str);

pub struct Thread {
    pub tid: Pid,
    pub registers: Registers,
    /// A signal that the thread was about to take, and takes on release.
    pub signal: i32,
}

impl Thread {
    pub fn set_registers(&mut self, registers: Registers) -> Result<()> {
        ptrace::setregs(self.tid, registers).context("cannot set a thread's registers")?;
        self.registers = registers;
        Ok(())
    }

    pub fn is_in_system_call(&self) -> bool {
        self.registers.orig_rax as i64 >= 0
    }

    /// Where running signal handlers will return to, and where on the stack each address is kept.
    pub fn signal_returns(&self, memory: &impl Memory) -> impl Iterator<Item = (u64, u64)> {
        let stack = Snapshot::take(memory, self.registers.rsp & !7, SIGNAL_FRAME_SEARCH);
        signal_frames(&stack).into_iter().map(|frame| (frame.pc_slot, frame.pc))
    }

    /// Whether the stop cut a system call short.
    pub fn was_sleeping(&self) -> bool {
        self.is_in_system_call() && (ERESTART_RESTARTBLOCK..=-512).contains(&(self.registers.rax as i64))
    }

    /// Has the interrupted system call made again, with its whole timeout.
    pub fn repeat_call(&mut self) -> Result<()> {
        self.set_registers(Registers { rax: ERESTARTNOHAND as u64, ..self.registers })
    }

    fn is_easily_interrupted(&self) -> bool {
        SPURIOUSLY_INTERRUPTED.contains(&(self.registers.orig_rax as i64))
    }

    fn hide_interruption(&mut self) -> Result<()> {
        let interrupted = self.registers.rax as i64 == -i64::from(libc::EINTR);
        if interrupted && self.is_easily_interrupted() {
            self.repeat_call()?;
        }
        Ok(())
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        sys::detach(self.tid, self.signal);
    }
}

/// Runs `work` with all threads stopped, and returns its result and the longest time that they were held.
/// Starts over for as long as `work` fails with [`BadMoment`].
pub fn while_stopped<T: Send>(
    process: &Process,
    work: impl FnMut(&mut [Thread]) -> Result<T> + Send,
) -> Result<(T, Duration)> {
    hold(process, &|| process.threads(), work)
}

pub fn while_one_is_stopped<T: Send>(
    process: &Process,
    tid: i32,
    mut work: impl FnMut(&mut Thread) -> Result<T> + Send,
) -> Result<T> {
    hold(process, &|| vec![tid], |threads| work(&mut threads[0])).map(|(value, _)| value)
}

type ThreadList<'a> = &'a (dyn Fn() -> Vec<i32> + Sync);

fn hold<T: Send>(
    process: &Process,
    list: ThreadList,
    mut work: impl FnMut(&mut [Thread]) -> Result<T> + Send,
) -> Result<(T, Duration)> {
    let began = Instant::now();
    let mut longest = Duration::ZERO;
    for attempt in 0.. {
        // Each attempt has a thread of its own, whose end lets go of a thread that was seized but never stopped.
        let once = || {
            sys::prefer_prompt_scheduling();
            let held = Instant::now();
            let mut stragglers = Vec::new();
            let result = gather(process, list, &mut stragglers).and_then(|mut threads| {
                let result = work(&mut threads);
                release(threads);
                result
            });
            longest = longest.max(held.elapsed());
            see_off(process, stragglers);
            result
        };
        let outcome = sys::without_job_control(|| std::thread::scope(|scope| scope.spawn(once).join()));
        match outcome.map_err(|_| anyhow!("the tracer panicked"))? {
            Err(error) if error.is::<BadMoment>() && began.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_millis(1 << attempt.min(8)));
            }
            result => return result.map(|value| (value, longest)),
        }
    }
    unreachable!("the attempts do not run out")
}

/// The kernel discards no signal for a traced thread, not even an ignored SIGCHLD, and wakes another thread for it.
/// So those whose calls would fail of that go last.
fn release(mut threads: Vec<Thread>) {
    threads.sort_by_key(Thread::is_easily_interrupted);
    threads.into_iter().for_each(drop);
}

/// On a busy machine, an interrupted thread may get its turn too late. Let go unseen, it would keep its `EINTR`.
fn see_off(process: &Process, mut stragglers: Vec<Pid>) {
    let deadline = Instant::now() + STRAGGLING;
    while !stragglers.is_empty() && Instant::now() < deadline {
        stragglers.retain(|&tid| {
            // In this order, since a thread that stops meanwhile is no longer running.
            let is_on_its_way = process.is_running(tid.as_raw());
            sys::poll_stop(tid).map(|stop| drop(adopt(tid, stop))).is_none() && is_on_its_way
        });
        sys::pause_briefly();
    }
}

/// Never returns none. If it gives up, `stragglers` gets the threads that were interrupted and have not stopped.
fn gather(process: &Process, list: ThreadList, stragglers: &mut Vec<Pid>) -> Result<Vec<Thread>> {
    let deadline = Instant::now() + GATHERING;
    let mut seen = FxHashSet::default();
    let mut stopped = Vec::new();
    loop {
        // Seizing stops nobody, so do all of it before the first interrupt.
        let mut awaited = Vec::new();
        for tid in list().into_iter().filter(|&tid| seen.insert(tid)) {
            awaited.extend(seize(process, tid)?);
        }
        if awaited.is_empty() {
            return if stopped.is_empty() { Err(Refusal::Missing.into()) } else { Ok(stopped) };
        }
        // A failed interrupt means that the thread has ended, which the wait then reports.
        awaited.iter().for_each(|&tid| _ = ptrace::interrupt(tid));
        // Whoever stops is dealt with at once, so that a slow thread does not leave others with a stray EINTR.
        while !awaited.is_empty() {
            let before = awaited.len();
            awaited.retain(|&tid| {
                let Some(stop) = sys::poll_stop(tid) else { return true };
                stopped.extend(adopt(tid, stop));
                false
            });
            if awaited.len() == before {
                if Instant::now() > deadline {
                    *stragglers = awaited;
                    release(stopped);
                    bail!(BadMoment("one of its threads stays blocked in the kernel and cannot be paused"));
                }
                sys::pause_briefly();
            }
        }
    }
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

fn adopt(tid: Pid, stop: Stop) -> Option<Thread> {
    let signal = match stop {
        Stop::Gone => return None,
        Stop::Signal(signal) => signal,
        Stop::Paused | Stop::SystemCall | Stop::Exec => 0,
    };
    let mut thread = Thread { tid, registers: ptrace::getregs(tid).ok()?, signal };
    thread.hide_interruption().ok().map(|()| thread)
}
