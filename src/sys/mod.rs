//! The system calls that no safe crate offers in the form we need.
#![allow(unsafe_code)]

mod cuda;
mod tracing;

pub use cuda::cuda_uuids;
pub use tracing::*;

use crate::common::locked;
use nix::errno::Errno;
use nix::sys::wait::WaitPidFlag;
use nix::unistd::Pid;
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// `None` in the child. Only for a process that has one thread.
pub fn fork() -> nix::Result<Option<Pid>> {
    let threads =
        crate::remote::procfs::status::Status::read("/proc/self").map_or(1, |status| status.number("Threads"));
    assert_eq!(threads, 1, "forked beside other threads");
    // SAFETY: with no other thread, no lock is held and the child may do anything.
    unsafe { nix::unistd::fork() }
        .map(|side| if let nix::unistd::ForkResult::Parent { child } = side { Some(child) } else { None })
}

/// That child, or any, if it has ended. nix cannot tell of a death by a real-time signal.
pub fn ended_child(pid: Option<Pid>, flags: WaitPidFlag) -> Option<(Pid, ExitStatus)> {
    let (kind, id) = pid.map_or((libc::P_ALL, 0), |pid| (libc::P_PID, pid.as_raw() as u32));
    // SAFETY: all zeros is a valid `siginfo_t`, and is what the two fields read as when no child has ended.
    let (code, child, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(kind, id, &mut info, libc::WEXITED | libc::WNOHANG | flags.bits());
        (info.si_code, Pid::from_raw(info.si_pid()), info.si_status())
    };
    match code {
        libc::CLD_EXITED => Some((child, ExitStatus::from_raw(status << 8))),
        libc::CLD_KILLED | libc::CLD_DUMPED => Some((child, ExitStatus::from_raw(status))),
        _ => None,
    }
}

/// The address of a thread's list of robust futexes, or 0. This does not stop the thread.
pub fn robust_list(tid: i32) -> u64 {
    let mut list = 0u64;
    let mut length = 0usize;
    // SAFETY: the kernel writes one word through each pointer.
    unsafe { libc::syscall(libc::SYS_get_robust_list, tid, &mut list, &mut length) };
    list
}

/// Whether two processes have one address space. False also where the kernel does not tell.
pub fn share_memory(first: i32, second: i32) -> bool {
    const KCMP_VM: i32 = 1;
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_kcmp, first, second, KCMP_VM, 0usize, 0usize) == 0 }
}

/// Returns when woken, when `word` is not `expected`, after `timeout`, or for no reason.
pub fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    let timeout = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: both pointers are valid for the length of the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, expected, &timeout) };
}

pub fn futex_wake(word: &AtomicU32) {
    // SAFETY: the pointer is valid for the length of the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 1) };
}

/// Asks for short time slices for this thread, so that it runs as soon as it wakes (Linux 6.12).
/// That takes no privilege, and gives it no larger share of the processor.
pub fn prefer_prompt_scheduling() {
    // SAFETY: the call takes no pointers.
    let nice = unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: nice,
        sched_priority: 0,
        sched_runtime: 100_000,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: `attributes` is valid and states its own size. A refusal costs only latency.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0) };
}

/// libc's `setgroups` would change every thread.
pub fn set_thread_groups(groups: &[u32]) -> nix::Result<()> {
    // SAFETY: the kernel reads `groups.len()` IDs from the slice.
    Errno::result(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) }).map(drop)
}

/// Runs `work` with Ctrl-Z and its relatives ignored. Were we stopped during it, the target would stay stopped too.
pub fn without_job_control<T>(work: impl FnOnce() -> T) -> T {
    const SIGNALS: [i32; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
    struct Ignoring {
        /// How many threads are inside this function.
        callers: usize,
        /// What the signals did before the first of them came.
        old_actions: [libc::sighandler_t; 3],
    }
    static IGNORING: Mutex<Ignoring> = Mutex::new(Ignoring { callers: 0, old_actions: [0; 3] });
    // SAFETY: we install no handler for these signals, so only their default and ignoring are exchanged.
    let set = |actions: [_; 3]| std::array::from_fn(|index| unsafe { libc::signal(SIGNALS[index], actions[index]) });

    let mut ignoring = locked(&IGNORING);
    if ignoring.callers == 0 {
        ignoring.old_actions = set([libc::SIG_IGN; 3]);
    }
    ignoring.callers += 1;
    drop(ignoring);

    let result = work();

    let mut ignoring = locked(&IGNORING);
    ignoring.callers -= 1;
    if ignoring.callers == 0 {
        set(ignoring.old_actions);
    }
    result
}

/// Stops glibc from handing the buffers for copied stacks back to the kernel between samples.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls take no pointers.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
    }
}

/// glibc has this call only from 2.27, and the wheel runs on older ones.
pub fn memory_file(name: &std::ffi::CStr) -> io::Result<File> {
    // SAFETY: the name ends in a zero.
    let descriptor = Errno::result(unsafe { libc::syscall(libc::SYS_memfd_create, name.as_ptr(), libc::MFD_CLOEXEC) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { File::from_raw_fd(descriptor as i32) })
}

pub fn map_file(file: &File) -> io::Result<memmap2::Mmap> {
    // SAFETY: these are programs and their debug files, which installers replace and do not rewrite.
    // Every parser of the bytes checks its bounds.
    unsafe { memmap2::Mmap::map(file) }
}

/// An extended attribute of up to 256 bytes.
pub fn attribute(path: &std::path::Path, name: &std::ffi::CStr) -> nix::Result<Vec<u8>> {
    let mut value = vec![0; 256];
    // SAFETY: both strings end in a zero, and at most the buffer's length is written.
    let read = |path: &std::ffi::CStr| unsafe {
        libc::getxattr(path.as_ptr(), name.as_ptr(), value.as_mut_ptr().cast(), value.len())
    };
    let length = Errno::result(nix::NixPath::with_nix_path(path, read)?)?;
    value.truncate(length as usize);
    Ok(value)
}

/// Counts this signal as an interruption from now on.
pub fn count_interruptions(signal: i32) -> io::Result<()> {
    let action = move || {
        if crate::interruption::note(signal) {
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    };
    // SAFETY: the action only changes an atomic and raises a signal, both of which a handler may do.
    unsafe { signal_hook::low_level::register(signal, action) }.map(drop)
}

/// Hands the memory that glibc keeps for us back to the kernel.
pub fn give_back_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::malloc_trim(0);
    }
}
