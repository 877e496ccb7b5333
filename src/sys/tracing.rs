//! The requests of ptrace, and the waits for them, that nix does not offer in the form we need.

use nix::errno::Errno;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// By our interrupt, or by job control.
    Paused,
    /// On entering or leaving a system call.
    SystemCall,
    /// About to take this signal.
    Signal(i32),
    /// It has just begun another program.
    Exec,
    Gone,
}

/// The command that `memattach run` has started.
pub static OWN_CHILD: AtomicI32 = AtomicI32::new(0);

/// The thread stays in its stop, and is reported again, until it is resumed.
pub fn poll_stop(tid: Pid) -> Option<Stop> {
    // A stop is only looked at. Consuming one for a signal would lose that signal if we were killed.
    // nix fails on a real-time signal, so waiting and resuming go through libc.
    let look = libc::WEXITED | libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: all zeros is a valid `siginfo_t`, and is what the fields read as when there is nothing to report.
    let (result, code, reported, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let result = libc::waitid(libc::P_PID, tid.as_raw() as u32, &mut info, look);
        (result, info.si_code, info.si_pid(), info.si_status())
    };
    if result != 0 {
        return Some(Stop::Gone);
    }
    if reported == 0 {
        return None;
    }
    if !matches!(code, libc::CLD_TRAPPED | libc::CLD_STOPPED) {
        // The end of a child of ours is for whoever started it to collect.
        if OWN_CHILD.load(Relaxed) != tid.as_raw() {
            let _ = waitid(Id::Pid(tid), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::__WALL);
        }
        return Some(Stop::Gone);
    }
    Some(match status >> 8 {
        libc::PTRACE_EVENT_STOP => Stop::Paused,
        libc::PTRACE_EVENT_EXEC => Stop::Exec,
        _ if status == libc::SIGTRAP | 0x80 => Stop::SystemCall,
        _ => Stop::Signal(status),
    })
}

/// Between two polls of a traced thread, which may need this very processor to reach its stop.
pub fn pause_briefly() {
    std::thread::sleep(Duration::from_micros(10));
}

/// Fails only for a thread that has ended.
pub fn detach(tid: Pid, signal: i32) {
    // SAFETY: the request takes no pointers.
    unsafe { libc::ptrace(libc::PTRACE_DETACH, tid.as_raw(), 0usize, signal as usize) };
}

pub fn resume_until_system_call(tid: Pid, signal: i32) -> nix::Result<()> {
    // SAFETY: the request takes no pointers.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_SYSCALL, tid.as_raw(), 0usize, signal as usize) }).map(drop)
}

/// Where the thread's restartable-sequence area is, if it has one and the kernel (5.13) tells.
pub fn rseq_area(tid: Pid) -> Option<u64> {
    const PTRACE_GET_RSEQ_CONFIGURATION: libc::c_uint = 0x420f;
    let mut configuration = [0u64; 3];
    let (size, pointer) = (size_of_val(&configuration), configuration.as_mut_ptr());
    // SAFETY: the kernel writes at most `size` bytes at `pointer`.
    let result = unsafe { libc::ptrace(PTRACE_GET_RSEQ_CONFIGURATION as _, tid.as_raw(), size, pointer) };
    (result > 0 && configuration[0] != 0).then_some(configuration[0])
}

/// The filters of a stopped thread. Needs CAP_SYS_ADMIN, and no filter on ourselves.
pub fn seccomp_filters(tid: Pid) -> nix::Result<Vec<Vec<libc::sock_filter>>> {
    const PTRACE_SECCOMP_GET_FILTER: libc::c_uint = 0x420c;
    let mut filters = Vec::new();
    loop {
        let mut filter = vec![libc::sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; libc::BPF_MAXINSNS as usize];
        // SAFETY: no filter is longer than this buffer.
        let length =
            unsafe { libc::ptrace(PTRACE_SECCOMP_GET_FILTER as _, tid.as_raw(), filters.len(), filter.as_mut_ptr()) };
        match Errno::result(length) {
            Err(Errno::ENOENT) => return Ok(filters),
            length => filter.truncate(length? as usize),
        }
        filters.push(filter);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::ended_child;
    use nix::sys::signal::{Signal, kill};
    use std::os::unix::process::ExitStatusExt;

    #[test]
    fn a_signal_is_not_lost_when_the_tracer_ends_in_its_stop() {
        let mut child = std::process::Command::new("sleep").arg("20").spawn().unwrap();
        let pid = Pid::from_raw(child.id() as i32);
        let trace = move || {
            nix::sys::ptrace::seize(pid, nix::sys::ptrace::Options::empty()).unwrap();
            kill(pid, Signal::SIGTERM).unwrap();
            let stop = std::iter::repeat_with(|| poll_stop(pid)).flatten().next();
            assert!(matches!(stop, Some(Stop::Signal(libc::SIGTERM))));
        };
        std::thread::spawn(trace).join().unwrap();
        // A plain wait would also report the stop, for as long as the kernel has not finished with the tracer.
        let (_, status) =
            std::iter::repeat_with(|| ended_child(Some(pid), WaitPidFlag::WNOWAIT)).flatten().next().unwrap();
        assert_eq!(status.signal(), Some(libc::SIGTERM));
        child.wait().unwrap();
    }
}
