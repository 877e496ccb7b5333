//! What unwinding needs to know of the x86-64 registers and stack.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

use crate::arch::{Architecture, FrameRegisters, UnwindConventions};
use gimli::{Register, X86_64 as R};

pub const CONVENTIONS: UnwindConventions = UnwindConventions {
    pc: R::RA,
    return_address: R::RA,
    sp: R::RSP,
    fp: R::RBP,
    caller_sp_from_fp: 16,
    saved_return_offset: -8,
    saved_fp_offset: -16,
    code_address_mask: u64::MAX,
    vendor: gimli::Vendor::Default,
    signal_trampoline: None,
};

/// A function may use this many bytes below the stack pointer without moving it.
pub const RED_ZONE: u64 = 128;

/// Selects `PERF_ORDER` from the kernel's `perf_event_x86_regs`.
pub const PERF_REGISTER_MASK: u64 = 0xff_01ff;
pub const PERF_REGISTER_COUNT: usize = PERF_REGISTER_MASK.count_ones() as usize;
#[rustfmt::skip]
const PERF_ORDER: [Register; PERF_REGISTER_COUNT] = [
    R::RAX, R::RBX, R::RCX, R::RDX, R::RSI, R::RDI, R::RBP, R::RSP, R::RA,
    R::R8, R::R9, R::R10, R::R11, R::R12, R::R13, R::R14, R::R15,
];

/// The order in which `report` in `probes.s` fills a mailbox. A call preserves no other registers.
const PROBE_ORDER: [Register; 8] = [R::RA, R::RSP, R::RBP, R::RBX, R::R12, R::R13, R::R14, R::R15];

/// A thread's registers at the instant of a sample from `perf_event_open`.
pub fn registers_from_perf(values: [u64; PERF_REGISTER_COUNT]) -> FrameRegisters {
    FrameRegisters::new(Architecture::X86_64, PERF_ORDER.into_iter().zip(values), true)
}

/// The registers that the caller of a probed function has when its call returns.
pub fn registers_from_probe(values: [u64; PROBE_ORDER.len()]) -> FrameRegisters {
    FrameRegisters::new(Architecture::X86_64, PROBE_ORDER.into_iter().zip(values), false)
}
