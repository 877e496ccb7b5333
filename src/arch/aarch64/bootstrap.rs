//! The code that one borrowed thread runs to map the probes' memory, and the stack that it expects.
#![allow(unsafe_code)]

use super::other_registers::{OtherRegisters, SIGNAL_MASK};
use super::thread_registers::{CALL_NUMBER, SP, ThreadRegisters};
use super::unwinding::SIGNAL_FRAME_REGISTERS;
use crate::arch::BootstrapEntry;

const SIZE: usize = 160;
const NAME_SIZE: usize = 16;
const SIGNAL_MASK_SIZE: u64 = 8;
/// A byte of the signal frame that the kernel does not read. It is set if the thread is to go on with a timed wait.
const RESUMES_WAIT: usize = 0;

std::arch::global_asm!(
    include_str!("bootstrap.s"),
    SIZE = const SIZE,
    SIGNAL_MASK = const SIGNAL_MASK,
    RESUMES_WAIT = const RESUMES_WAIT,
    REGISTERS = const SIGNAL_FRAME_REGISTERS,
    SYS_MEMFD_CREATE = const libc::SYS_memfd_create,
    SYS_CLOSE = const libc::SYS_close,
    SYS_RT_SIGPROCMASK = const libc::SYS_rt_sigprocmask,
    SYS_RT_SIGRETURN = const libc::SYS_rt_sigreturn,
    SYS_RESTART_SYSCALL = const libc::SYS_restart_syscall,
    MEMFD_FLAGS = const libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING,
    SIG_SETMASK = const libc::SIG_SETMASK,
);

// SAFETY: `bootstrap.s` defines it as read-only data, and pads it to exactly this size.
unsafe extern "C" {
    /// Blocks all signals, creates a memory file, makes the listed calls until one fails, closes the file, restores
    /// the signal mask, and returns the thread to where it was.
    #[link_name = "memattach_bootstrap_text"]
    pub safe static CODE: [u8; SIZE];
}

/// Each of `calls` is a call's number, its first four arguments and its sixth. The fifth is the new file's descriptor.
pub fn entry(
    stopped: &ThreadRegisters,
    others: &OtherRegisters,
    code_at: u64,
    file_name: &str,
    calls: &[[u64; 6]],
) -> BootstrapEntry<ThreadRegisters> {
    const END_OF_CALLS: u64 = 0;
    const ALL_SIGNALS: u64 = u64::MAX;

    let mut words = vec![END_OF_CALLS];
    words.extend(calls.as_flattened().iter().skip(1));
    words.push(END_OF_CALLS);
    // The stack pointer must be a multiple of 16.
    words.resize(words.len() | 1, 0);
    words.push(ALL_SIGNALS);

    let mut stack = vec![0; NAME_SIZE];
    stack[..file_name.len()].copy_from_slice(file_name.as_bytes());
    stack.extend(words.into_iter().flat_map(u64::to_le_bytes));
    let mut frame = others.signal_frame(stopped);
    frame[RESUMES_WAIT] = stopped.is_entering_restart_call().into();
    let frame_at = (stopped.sp() & !15).wrapping_sub(frame.len() as u64);
    let sp = frame_at.wrapping_sub(stack.len() as u64);
    stack.extend(frame);

    let first_call_at = sp.wrapping_add(NAME_SIZE as u64);
    // The code starts with a bare `svc`, so x0 to x3 are the arguments of the call that blocks all signals.
    let changes = [
        (0, libc::SIG_SETMASK as u64),
        (1, frame_at.wrapping_sub(SIGNAL_MASK_SIZE)),
        (2, frame_at.wrapping_add(SIGNAL_MASK as u64)),
        (3, SIGNAL_MASK_SIZE),
        (CALL_NUMBER, libc::SYS_rt_sigprocmask as u64),
        (9, first_call_at),
        (10, frame_at),
        (SP, sp),
    ];
    let registers = changes.into_iter().fold(stopped.with_pc(code_at), |all, (which, value)| all.with(which, value));
    BootstrapEntry { stack, registers, first_call_at }
}
