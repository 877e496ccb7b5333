//! What unwinding needs to know of the Arm registers and stack.
#![cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]

use crate::arch::{Architecture, FrameRegisters, SignalTrampoline, UnwindConventions};
use gimli::{AArch64 as R, Register};

/// x0 to x30, the stack pointer and the program counter. The kernel stores them in the order of their DWARF numbers.
pub const DWARF_REGISTER_COUNT: usize = 33;

/// Where a signal frame has x0: behind the `siginfo_t`, the start of the `ucontext_t`, and the address of the fault.
pub const SIGNAL_FRAME_REGISTERS: usize = 128 + 176 + 8;

pub const CONVENTIONS: UnwindConventions = UnwindConventions {
    pc: R::PC,
    return_address: R::X30,
    sp: R::SP,
    fp: R::X29,
    caller_sp_from_fp: 16,
    saved_return_offset: -8,
    saved_fp_offset: -16,
    // Pointer authentication signs a return address in the bits above these.
    code_address_mask: (1 << 48) - 1,
    vendor: gimli::Vendor::AArch64,
    signal_trampoline: Some(SignalTrampoline {
        // mov x8, #SYS_rt_sigreturn; svc #0
        code: &[0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4],
        registers_at: SIGNAL_FRAME_REGISTERS as i64,
    }),
};

/// No function keeps data below the stack pointer.
pub const RED_ZONE: u64 = 0;

pub const PERF_REGISTER_MASK: u64 = (1 << DWARF_REGISTER_COUNT) - 1;
pub const PERF_REGISTER_COUNT: usize = DWARF_REGISTER_COUNT;

/// The order in which `describe_call` in `probes.s` fills a mailbox. No frame is found through any other register.
const PROBE_ORDER: [Register; 3] = [R::PC, R::SP, R::X29];

/// Of a thread that was interrupted. An empty link register is one that is not known.
pub(super) fn frame_registers(values: &[u64]) -> FrameRegisters {
    let known = (0..).map(Register).zip(values.iter().copied()).filter(|&entry| entry != (R::X30, 0));
    FrameRegisters::new(Architecture::Aarch64, known, true)
}

/// A thread's registers at the instant of a sample from `perf_event_open`.
pub fn registers_from_perf(values: [u64; PERF_REGISTER_COUNT]) -> FrameRegisters {
    frame_registers(&values)
}

/// The registers that the caller of a probed function has when its call returns.
pub fn registers_from_probe(values: [u64; PROBE_ORDER.len()]) -> FrameRegisters {
    FrameRegisters::new(Architecture::Aarch64, PROBE_ORDER.into_iter().zip(values), false)
}
