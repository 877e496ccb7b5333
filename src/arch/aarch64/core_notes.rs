//! The registers in the `NT_PRSTATUS` note of an Arm core. The thread pointer has a note of its own.

use super::unwinding::{DWARF_REGISTER_COUNT, frame_registers};
use crate::arch::ThreadState;
use crate::remote::memory::word;

/// The kernel's `user_pt_regs`: x0 to x30, the stack pointer, the program counter and the flags.
pub type Words = [u64; 34];

pub fn parse(bytes: &[u8]) -> Option<Words> {
    let bytes = bytes.get(..size_of::<Words>())?;
    Some(std::array::from_fn(|index| word(bytes, 8 * index as u64)))
}

pub fn state(words: &Words, thread_pointer: u64) -> ThreadState {
    ThreadState { registers: frame_registers(&words[..DWARF_REGISTER_COUNT]), thread_pointer }
}
