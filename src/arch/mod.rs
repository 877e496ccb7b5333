//! Everything that depends on the processor. No code outside this folder names a register or an instruction.
//!
//! The interface has two halves:
//!
//! - **Reading** a process or a core goes through [`Architecture`], which is chosen at run time, because a core may
//!   come from another machine. A port adds a variant, and the compiler then lists what is missing.
//! - **Controlling** a live process is only done on the host's own architecture, which is chosen at compile time.
//!   A port adds a folder that has each of the items that are re-exported from `host` below.
//!
//! Its callers decide when to write the bytes and registers that this folder works out.

mod aarch64;
mod core_registers;
mod frame_registers;
mod page_size;
mod probe_text;
pub mod relocation;
pub mod restart_codes;
mod shared_types;
mod x86_64;

pub use core_registers::CoreRegisters;
pub use frame_registers::{FrameRegisters, SignalTrampoline, ThreadState, UnwindConventions};
pub use page_size::{PageSize, SMALLEST_PAGE};
/// The probes' machine code, which follows `probe/layout.rs`.
pub use probe_text::PROBE_TEXT;
pub use shared_types::{BootstrapEntry, FurtherCall, ProcessLine, SignalFrame, Store, Wait};

use crate::remote::Memory;
use object::elf;
use std::ops::Range;

#[cfg(target_arch = "aarch64")]
use aarch64 as host;
#[cfg(target_arch = "x86_64")]
use x86_64 as host;

/// Has a stopped thread make a list of system calls, and then return to where it was.
pub use host::bootstrap;
/// Has a stopped thread make the rest of a transfer that the stop has cut short.
pub use host::completion;
/// Replaces the start of a function with a jump, and moves the instructions that were there.
pub use host::detour;
/// The largest page size that a kernel for this processor can have.
pub use host::limits::LARGEST_PAGE;
/// How far above the thread pointer glibc keeps the address of a thread's table of thread-local blocks.
pub use host::limits::TLS_TABLE_POINTER;
/// The end of the addresses that the kernel gives to a process by default.
pub use host::limits::USER_SPACE_END;
/// What shows a shadow stack. The probes change return addresses, which that would take for an attack.
pub use host::limits::shadow_stack_sign;
/// What a thread would lose by running our code, besides its general registers.
pub use host::other_registers::OtherRegisters;
/// Finds the frames of running signal handlers on a stack.
pub use host::signal_frames::signal_frames;
/// Tells what the instruction that set off a watchpoint has written, or why none may be set.
pub use host::stores::{CODE_BEFORE_STORE, WATCHPOINT_REFUSAL, last_store};
/// The system calls that not every architecture has, or that have no name in `libc`.
pub use host::system_calls;
/// Finds a thread's thread pointer without stopping the thread.
pub use host::thread_pointer::thread_pointer_near;
/// The registers of a thread that ptrace has stopped.
pub use host::thread_registers::ThreadRegisters;
/// How far below the stack pointer a function may keep data.
pub use host::unwinding::RED_ZONE;
/// The order in which the probes and `perf_event_open` store registers.
pub use host::unwinding::{PERF_REGISTER_COUNT, PERF_REGISTER_MASK, registers_from_perf, registers_from_probe};

/// No address that a process gets by default reaches this, on any supported architecture.
pub const ADDRESS_LIMIT: u64 = 1 << 48;

/// A kind of processor whose processes and cores can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    X86_64,
    Aarch64,
}

impl Architecture {
    pub const HOST: Self = host::limits::ARCHITECTURE;

    /// From an ELF header's machine, and the pointer width that its class gives. The error names an architecture
    /// that memattach cannot read.
    pub fn of_elf(machine: elf::Machine, pointer_width: u8) -> Result<Self, &'static str> {
        match (machine, pointer_width) {
            (elf::EM_X86_64, 8) => Ok(Self::X86_64),
            (elf::EM_386 | elf::EM_X86_64, _) => Err("32-bit x86"),
            (elf::EM_AARCH64, 8) => Ok(Self::Aarch64),
            (elf::EM_ARM | elf::EM_AARCH64, _) => Err("32-bit Arm"),
            _ => Err("another architecture"),
        }
    }

    pub fn elf_machine(self) -> elf::Machine {
        match self {
            Self::X86_64 => elf::EM_X86_64,
            Self::Aarch64 => elf::EM_AARCH64,
        }
    }

    /// As `uname -m` prints it.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    pub fn unwind_conventions(self) -> &'static UnwindConventions {
        match self {
            Self::X86_64 => &x86_64::unwinding::CONVENTIONS,
            Self::Aarch64 => &aarch64::unwinding::CONVENTIONS,
        }
    }

    /// The fixed addresses that the first instructions of a function read or take, in order.
    pub fn addresses_used(self, memory: &impl Memory, function: u64) -> Vec<u64> {
        match self {
            Self::X86_64 => x86_64::code_scan::addresses_used(memory, function),
            Self::Aarch64 => aarch64::code_scan::addresses_used(memory, function),
        }
    }

    /// Where a function's conditional branches leave it: the rarely run part that the compiler has moved away.
    pub fn branches_out_of(self, memory: &impl Memory, function: Range<u64>) -> Vec<u64> {
        match self {
            Self::X86_64 => x86_64::code_scan::branches_out_of(memory, function),
            Self::Aarch64 => aarch64::code_scan::branches_out_of(memory, function),
        }
    }

    /// How far below a thread's pointer its `pthread_t` is. `pthread_self` finds that function, where that matters.
    pub fn pthread_distance(self, memory: &impl Memory, pthread_self: impl FnOnce() -> Option<u64>) -> Option<u64> {
        match self {
            Self::X86_64 => Some(0),
            Self::Aarch64 => aarch64::code_scan::pthread_distance(memory, pthread_self()?),
        }
    }

    /// The address that a pointer leads to. Arm ignores the top byte, where an allocator may keep a tag.
    pub const fn untagged(self, pointer: u64) -> u64 {
        match self {
            Self::X86_64 => pointer,
            Self::Aarch64 => pointer << 8 >> 8,
        }
    }
}

/// The kind of machine that a process runs on, or that a core was made on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Platform {
    pub architecture: Architecture,
    /// In bytes. Only programs with 8-byte pointers get past [`Architecture::of_elf`] and `Process::open`.
    pub pointer_width: u8,
    pub page_size: PageSize,
}

/// The bytes of a pointer in a program with this class in its ELF header.
pub fn pointer_width(class: elf::FileClass) -> u8 {
    if class == elf::ELFCLASS64 { 8 } else { 4 }
}
