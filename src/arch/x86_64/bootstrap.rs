//! The code that one borrowed thread runs to map the probes' memory, and the stack that it expects.
#![allow(unsafe_code)]

use super::other_registers::OtherRegisters;
use super::thread_registers::{NO_CALL, ThreadRegisters};
use super::unwinding::RED_ZONE;
use crate::arch::BootstrapEntry;
use libc::user_regs_struct;

const SIZE: usize = 128;
const NAME_SIZE: usize = 16;
const SIGNAL_MASK_SIZE: u64 = 8;

std::arch::global_asm!(
    include_str!("bootstrap.s"),
    SIZE = const SIZE,
    SYS_MEMFD_CREATE = const libc::SYS_memfd_create,
    SYS_CLOSE = const libc::SYS_close,
    SYS_RT_SIGPROCMASK = const libc::SYS_rt_sigprocmask,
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
    _: &OtherRegisters,
    code_at: u64,
    file_name: &str,
    calls: &[[u64; 6]],
) -> BootstrapEntry<ThreadRegisters> {
    const END_OF_CALLS: u64 = 0;
    const ALL_SIGNALS: u64 = u64::MAX;
    const ROOM_FOR_OLD_MASK: u64 = 0;

    let r = stopped.resumed();
    let saved =
        [ROOM_FOR_OLD_MASK, r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11, r.eflags, r.rip];
    let mut words = vec![END_OF_CALLS];
    words.extend(calls.as_flattened().iter().skip(1));
    words.extend([END_OF_CALLS, ALL_SIGNALS]);
    words.extend(saved);

    let mut stack = vec![0; NAME_SIZE];
    stack[..file_name.len()].copy_from_slice(file_name.as_bytes());
    stack.extend(words.into_iter().flat_map(u64::to_le_bytes));

    let top = r.rsp.wrapping_sub(RED_ZONE);
    let rsp = top.wrapping_sub(stack.len() as u64);
    let old_mask_at = top.wrapping_sub(size_of_val(&saved) as u64);
    // The code starts with a bare `syscall`, so these are the arguments of the call that blocks all signals.
    let registers = ThreadRegisters(user_regs_struct {
        rip: code_at,
        rsp,
        rbx: old_mask_at,
        orig_rax: NO_CALL,
        rax: libc::SYS_rt_sigprocmask as u64,
        rdi: libc::SIG_SETMASK as u64,
        rsi: old_mask_at.wrapping_sub(SIGNAL_MASK_SIZE),
        rdx: old_mask_at,
        r10: SIGNAL_MASK_SIZE,
        ..stopped.0
    });
    BootstrapEntry { stack, registers, first_call_at: rsp.wrapping_add(NAME_SIZE as u64) }
}
