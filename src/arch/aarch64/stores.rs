//! Watchpoints are not used on Arm.

use super::unwinding::PERF_REGISTER_COUNT;
use crate::arch::Store;

/// The kernel steps a thread over each watched store. That makes an exclusive store fail, so a thread that uses the
/// watched word for an atomic operation would try again for ever.
pub const WATCHPOINT_REFUSAL: Option<&str> = Some("on Arm a watchpoint could make a thread loop for ever");

pub const CODE_BEFORE_STORE: usize = 0;

pub fn last_store(_code: &[u8], _registers: &[u64; PERF_REGISTER_COUNT]) -> Store {
    Store::Unknown
}
