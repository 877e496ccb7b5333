//! Finds x86-64 signal frames on a stack without unwinding it. Some that it finds may be stale or imagined.

use crate::arch::SignalFrame;
use crate::remote::memory::{Snapshot, words};

const USER_CODE_SEGMENT: u64 = 0x33;
const MOST_WORDS: usize = 8192;

/// The kernel saves rsp, rip, the flags and the code segment in a row. `stack` must start at a multiple of 8.
pub fn signal_frames(stack: &Snapshot) -> Vec<SignalFrame> {
    let saved: Vec<u64> = words(&stack.bytes).take(MOST_WORDS).collect();
    let rows = saved.windows(4).zip((stack.start..).step_by(8)).filter(|(row, _)| row[3] & 0xffff == USER_CODE_SEGMENT);
    rows.map(|(row, at)| SignalFrame { sp: row[0], pc: row[1], pc_slot: at + 8 }).collect()
}
