//! Finds Arm signal frames on a stack without unwinding it. Some that it finds may be stale or imagined.

use crate::arch::SignalFrame;
use crate::remote::memory::{Snapshot, words};

/// The magic number and the size of the record of vector registers, which is the first after the general ones.
pub(super) const VECTOR_RECORD: u64 = 0x210 << 32 | 0x4650_8001;
const MOST_WORDS: usize = 8192;

/// The kernel saves sp, pc, the flags, padding and that record in a row. `stack` must start at a multiple of 8.
pub fn signal_frames(stack: &Snapshot) -> Vec<SignalFrame> {
    let saved: Vec<u64> = words(&stack.bytes).take(MOST_WORDS).collect();
    let rows = saved.windows(5).zip((stack.start..).step_by(8)).filter(|(row, _)| row[4] == VECTOR_RECORD);
    rows.map(|(row, at)| SignalFrame { sp: row[0], pc: row[1], pc_slot: at + 8 }).collect()
}
