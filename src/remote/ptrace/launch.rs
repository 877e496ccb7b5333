//! Follows a thread through `execve`, up to where the new program's libraries are ready and none of its code has run.
//!
//! It is stepped from one system call to the next. No breakpoint is set, so nothing is left if we are killed.

use super::stop::Thread;
use crate::arch::system_calls;
use crate::remote::procfs::maps;
use crate::sys::{self, Stop};
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(20);
/// With `system_calls::OF_LOADER`, all the calls that a loader makes. musl's loader is the C library too, so the
/// address of a call does not tell who made it.
const LOADER_CALLS: [i64; 18] = {
    use libc::*;
    [
        SYS_brk,
        SYS_mmap,
        SYS_munmap,
        SYS_mprotect,
        SYS_openat,
        SYS_read,
        SYS_pread64,
        SYS_close,
        SYS_fstat,
        SYS_newfstatat,
        SYS_fcntl,
        SYS_readlinkat,
        SYS_getcwd,
        SYS_uname,
        SYS_set_tid_address,
        SYS_set_robust_list,
        SYS_rseq,
        SYS_lseek,
    ]
};

/// A traced thread gains no privileges from such a file, which would change what it does.
pub fn grants_privileges(program: &Path) -> bool {
    let is_marked = program.metadata().is_ok_and(|file| file.mode() & (libc::S_ISUID | libc::S_ISGID) != 0);
    is_marked || sys::attribute(program, c"security.capability").is_ok()
}

/// `release` is called once the thread is ours. `None` if its call fails, or it is stopped or ends on the way;
/// it is then let go when the calling thread ends, at the latest.
pub fn follow(pid: i32, release: impl FnOnce()) -> Option<Thread> {
    let tid = Pid::from_raw(pid);
    let deadline = Instant::now() + PATIENCE;
    let seized = ptrace::seize(tid, Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACEEXEC)
        .and_then(|()| ptrace::interrupt(tid));
    release();
    seized.ok()?;
    let mut expects_pause = true;
    let mut is_new_program = false;
    let mut is_ready = false;
    loop {
        let stop = next_stop(tid, deadline)?;
        // Dropping `thread` lets it go. That happens on every way out, and is avoided where the loop goes on.
        let mut thread = Thread::stopped(tid, 0).ok()?;
        let registers = thread.registers();
        let call = registers.call_number();
        let is_entry = registers.is_entering_call();
        match stop {
            Stop::Paused if is_ready => return Some(thread),
            Stop::Paused if expects_pause => expects_pause = false,
            Stop::Paused | Stop::Gone => return None,
            Stop::Signal(signal) => thread.signal = signal,
            Stop::Exec => is_new_program = true,
            Stop::SystemCall if !is_new_program && !is_entry && call == libc::SYS_execve => return None,
            Stop::SystemCall
                if is_new_program
                    && is_entry
                    && registers.thread_pointer() != 0
                    && is_past_loader(pid, call, registers.pc()) =>
            {
                // The thread is to be paused as any other: between two instructions. Where its call cannot be put
                // off, that comes after the call, which must then be none that a stop could end early.
                let put_off = registers.with_call_put_off();
                if put_off.is_none() && thread.call().may_end_early() {
                    return None;
                }
                ptrace::interrupt(tid).ok()?;
                if let Some(registers) = put_off {
                    thread.set_registers(registers).ok()?;
                }
                ptrace::cont(tid, None).ok()?;
                is_ready = true;
                std::mem::forget(thread);
                continue;
            }
            Stop::SystemCall => {}
        }
        sys::resume_until_system_call(tid, thread.signal).ok()?;
        std::mem::forget(thread);
    }
}

fn next_stop(tid: Pid, deadline: Instant) -> Option<Stop> {
    loop {
        let stop = sys::poll_stop(tid);
        if Instant::now() >= deadline {
            return None;
        }
        if stop.is_some() {
            return stop;
        }
        sys::pause_briefly();
    }
}

fn is_past_loader(pid: i32, call: i64, address: u64) -> bool {
    if !LOADER_CALLS.contains(&call) && !system_calls::OF_LOADER.contains(&call) {
        return true;
    }
    // Of a loader's calls, only these can also be a program's first.
    matches!(call, libc::SYS_brk | libc::SYS_mmap) && !is_in_loader(pid, address)
}

fn is_in_loader(pid: i32, address: u64) -> bool {
    let mappings = maps::parse(&std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default());
    let name = maps::find(&mappings, address).and_then(|mapping| mapping.path.file_name()?.to_str());
    name.is_some_and(|name| name.starts_with("ld-"))
}
