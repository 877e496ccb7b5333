//! What an x86-64 host can have.

use crate::arch::{Architecture, ProcessLine};

pub const ARCHITECTURE: Architecture = Architecture::X86_64;
pub const LARGEST_PAGE: u64 = 4096;
pub const TLS_TABLE_POINTER: u64 = 8;
pub const USER_SPACE_END: u64 = 0x7fff_ffff_f000;

pub fn shadow_stack_sign(_hardware_capabilities: u64) -> Option<ProcessLine> {
    Some(ProcessLine { file: "status", key: "x86_Thread_features:", word: "shstk" })
}
