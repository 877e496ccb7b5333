//! What an Arm host can have.

use crate::arch::{Architecture, ProcessLine};

pub const ARCHITECTURE: Architecture = Architecture::Aarch64;
pub const LARGEST_PAGE: u64 = 64 << 10;
pub const TLS_TABLE_POINTER: u64 = 0;
pub const USER_SPACE_END: u64 = 1 << 48;

/// Only the flags of a process's mappings show its Guarded Control Stack. They are slow to read, so the processor is
/// asked first.
pub fn shadow_stack_sign(hardware_capabilities: u64) -> Option<ProcessLine> {
    const HWCAP_GCS: u64 = 1 << 32;
    (hardware_capabilities & HWCAP_GCS != 0).then_some(ProcessLine { file: "smaps", key: "VmFlags:", word: "ss" })
}
