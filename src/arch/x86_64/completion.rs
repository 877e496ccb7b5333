//! The code with which a thread completes a transfer by itself, and the stack that it expects.
#![allow(unsafe_code)]

use super::other_registers::OtherRegisters;
use super::thread_registers::{SYSCALL_SIZE, ThreadRegisters};
use super::unwinding::RED_ZONE;
use crate::arch::FurtherCall;
use crate::arch::restart_codes::ERESTARTNOHAND;
use libc::user_regs_struct;

pub const SIZE: usize = 96;
/// The bytes moved so far, and the registers to restore.
const SAVED_WORDS: usize = 11;
const END_OF_CALLS: u64 = u64::MAX;

// The stack holds the length that the running call is to move. Then come further calls, each as its number, its
// arguments and its length, and then -1. rbx points to the bytes moved so far, and behind them is the way back.
std::arch::global_asm!(
    r#"
.pushsection .rodata.memattach_completion_text, "a"
.globl memattach_completion_text
.hidden memattach_completion_text
memattach_completion_text:
2:  syscall
    pop rcx
    test rax, rax
    jle 3f                      // an error or a signal ends it, as it would have ended the whole call
    add [rbx], rax
    cmp rax, rcx
    jne 3f
    pop rax
    test rax, rax
    js 3f
.irp register, rdi, rsi, rdx, r10, r8, r9
    pop \register
.endr
    jmp 2b
3:  mov rsp, rbx
.irp register, rax, rbx, rdi, rsi, rdx, r10, r8, r9, r11, rcx
    pop \register
.endr
    popfq
    lea rsp, [rsp + 128]        // over the red zone
    jmp rcx                     // where `syscall` itself leaves the way back
.org memattach_completion_text + {SIZE}, 0xcc
.popsection
"#,
    SIZE = const SIZE,
);

// SAFETY: it is defined above as read-only data, and padded to exactly this size.
unsafe extern "C" {
    #[link_name = "memattach_completion_text"]
    pub safe static CODE: [u8; SIZE];
}

fn saved_at(stopped: &ThreadRegisters) -> u64 {
    stopped.sp().wrapping_sub(RED_ZONE + 8 * SAVED_WORDS as u64)
}

/// Where [`entry`] puts a scratch area of so many words, which the further calls may point into.
pub fn scratch_at(stopped: &ThreadRegisters, words: usize) -> u64 {
    saved_at(stopped).wrapping_sub(8 * words as u64)
}

/// The registers that send a thread into [`CODE`], and the bytes to write at their stack pointer first.
/// The thread has just left a call that moved some bytes, and `calls` must not be empty.
pub fn entry(
    stopped: &ThreadRegisters,
    _: &OtherRegisters,
    code_at: u64,
    calls: &[FurtherCall],
    scratch: &[u64],
) -> (ThreadRegisters, Vec<u8>) {
    let r = stopped.0;
    let saved: [u64; SAVED_WORDS] = [r.rax, r.rbx, r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9, r.r11, r.rip, r.eflags];
    let mut stack = vec![calls[0].length];
    for call in &calls[1..] {
        stack.push(r.orig_rax);
        stack.extend(call.arguments);
        stack.push(call.length);
    }
    stack.push(END_OF_CALLS);
    let rsp = scratch_at(stopped, scratch.len()).wrapping_sub(8 * stack.len() as u64);
    stack.extend(scratch);
    stack.extend(saved);

    // The thread looks as if the first further call had been interrupted, so the kernel makes that call for it.
    let rip = code_at + SYSCALL_SIZE;
    let rax = ERESTARTNOHAND as u64;
    let [rdi, rsi, rdx, r10, r8, r9] = calls[0].arguments;
    let registers = user_regs_struct { rip, rsp, rbx: saved_at(stopped), rax, rdi, rsi, rdx, r10, r8, r9, ..r };
    (ThreadRegisters(registers), stack.into_iter().flat_map(u64::to_le_bytes).collect())
}
