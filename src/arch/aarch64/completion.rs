//! The code with which a thread completes a transfer by itself, and the stack that it expects.
#![allow(unsafe_code)]

use super::other_registers::OtherRegisters;
use super::thread_registers::{SP, ThreadRegisters};
use super::unwinding::SIGNAL_FRAME_REGISTERS;
use crate::arch::FurtherCall;

pub const SIZE: usize = 96;
const END_OF_CALLS: u64 = 0;

// x9 points to the calls, each as its length and its arguments, and then a zero. All have the number in x8.
// x10 points to a signal frame, whose x0 has the bytes moved so far.
std::arch::global_asm!(
    r#"
.pushsection .rodata.memattach_completion_text, "a"
.balign 4
.globl memattach_completion_text
.hidden memattach_completion_text
memattach_completion_text:
2:  ldr x11, [x9], #8
    cbz x11, 3f
    ldp x0, x1, [x9], #16
    ldp x2, x3, [x9], #16
    ldp x4, x5, [x9], #16
    svc #0
    cmp x0, #0
    b.le 3f                     // an error or a signal ends it, as it would have ended the whole call
    ldr x12, [x10, #{REGISTERS}]
    add x12, x12, x0
    str x12, [x10, #{REGISTERS}]
    cmp x0, x11
    b.eq 2b
3:  mov sp, x10
    mov x8, #{SYS_RT_SIGRETURN}
    svc #0
.org memattach_completion_text + {SIZE}
.popsection
"#,
    SIZE = const SIZE,
    REGISTERS = const SIGNAL_FRAME_REGISTERS,
    SYS_RT_SIGRETURN = const libc::SYS_rt_sigreturn,
);

// SAFETY: it is defined above as read-only data, and padded to exactly this size.
unsafe extern "C" {
    #[link_name = "memattach_completion_text"]
    pub safe static CODE: [u8; SIZE];
}

/// Where [`entry`] puts a scratch area of so many words, which the further calls may point into.
pub fn scratch_at(stopped: &ThreadRegisters, words: usize) -> u64 {
    stopped.sp().wrapping_sub(8 * words as u64) & !15
}

/// The registers that send a thread into [`CODE`], and the bytes to write at their stack pointer first.
/// The thread has just left a call that moved some bytes, and `calls` must not be empty.
pub fn entry(
    stopped: &ThreadRegisters,
    others: &OtherRegisters,
    code_at: u64,
    calls: &[FurtherCall],
    scratch: &[u64],
) -> (ThreadRegisters, Vec<u8>) {
    let mut list: Vec<u64> = calls.iter().flat_map(|call| [call.length].into_iter().chain(call.arguments)).collect();
    list.resize((list.len() + 1).next_multiple_of(2), END_OF_CALLS);
    let frame = others.signal_frame(stopped);
    let frame_at = scratch_at(stopped, scratch.len()).wrapping_sub(frame.len() as u64);
    let sp = frame_at.wrapping_sub(8 * list.len() as u64);

    let mut stack: Vec<u8> = list.into_iter().flat_map(u64::to_le_bytes).collect();
    stack.extend(frame);
    stack.extend(scratch.iter().flat_map(|word| word.to_le_bytes()));
    (stopped.with_pc(code_at).with(9, sp).with(10, frame_at).with(SP, sp), stack)
}
