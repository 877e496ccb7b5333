//! Every system call that the probes and the bootstrap make a target run.
#![allow(unsafe_code)]

use crate::remote::ptrace::seccomp::{PlannedCall, RESTART};
use libc::*;
use std::io::Write;

/// `known` gives the position and the value of each argument that is the same every time.
const fn call(name: &'static str, number: i64, known: &[(usize, i32)]) -> PlannedCall {
    let mut arguments = [None; 6];
    let mut index = 0;
    while index < known.len() {
        arguments[known[index].0] = Some(known[index].1 as u32 as u64);
        index += 1;
    }
    PlannedCall { name, number, arguments, is_optional: false }
}

const DATA: i32 = PROT_READ | PROT_WRITE;

const ON_EVERY_ARCHITECTURE: [PlannedCall; 15] = [
    call("rt_sigprocmask", SYS_rt_sigprocmask, &[(0, SIG_SETMASK), (3, 8)]),
    call("memfd_create", SYS_memfd_create, &[(1, (MFD_CLOEXEC | MFD_ALLOW_SEALING) as i32)]),
    call("mmap", SYS_mmap, &[(2, DATA), (3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE)]),
    call("shared mmap", SYS_mmap, &[(2, DATA), (3, MAP_SHARED | MAP_FIXED_NOREPLACE)]),
    call("shared mmap", SYS_mmap, &[(2, DATA), (3, MAP_SHARED | MAP_FIXED)]),
    call("executable mmap", SYS_mmap, &[(2, PROT_READ | PROT_EXEC), (3, MAP_PRIVATE | MAP_FIXED_NOREPLACE)]),
    call("madvise", SYS_madvise, &[(2, MADV_WIPEONFORK)]),
    call("munmap", SYS_munmap, &[]),
    call("close", SYS_close, &[]),
    call("gettid", SYS_gettid, &[]),
    call("clock_gettime", SYS_clock_gettime, &[(0, CLOCK_MONOTONIC)]),
    call("futex", SYS_futex, &[(1, FUTEX_WAKE), (2, 1)]),
    call("futex", SYS_futex, &[(1, FUTEX_WAIT_BITSET), (2, super::layout::mailbox::READY as i32), (5, -1)]),
    RESTART,
    // Without it, every sample waits for the recorder.
    PlannedCall { is_optional: true, ..call("process_vm_readv", SYS_process_vm_readv, &[(2, 1), (5, 0)]) },
];

pub fn planned_calls() -> Vec<PlannedCall> {
    let own = crate::arch::system_calls::OF_PROBES.iter().map(|&(name, number)| call(name, number, &[]));
    own.chain(ON_EVERY_ARCHITECTURE).collect()
}

/// Makes each call in this process, which exists only for that, and says whether a filter let all of them through.
pub fn rehearse() -> bool {
    // A filter may kill us, which is an answer and no crash.
    let _ = nix::sys::prctl::set_dumpable(false);
    planned_calls().iter().all(|call| {
        let _ = writeln!(std::io::stdout(), "{}", call.name);
        let [a, b, c, d, e, f] = call.arguments.map(|argument| argument.unwrap_or(u64::MAX));
        // SAFETY: every pointer, length and descriptor is invalid, so a call that reaches the kernel fails there.
        let result = nix::errno::Errno::result(unsafe { syscall(call.number, a, b, c, d, e, f) });
        // These are the kernel's own answers to such arguments. Any other is a filter's.
        result.err().is_none_or(|error| [EINVAL, EFAULT, EBADF, ENOMEM, EINTR].contains(&(error as i32)))
    })
}
