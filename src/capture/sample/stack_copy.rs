//! Copies the part of a waiting thread's stack that its frames are in.

use crate::arch::{RED_ZONE, signal_frames};
use crate::remote::Memory;
use crate::remote::memory::Snapshot;

const LONGEST_COPY: u64 = 2 << 20;
/// For a stack whose top is unknown: a coroutine's, or an alternate one for signals.
const BLIND_COPY: u64 = 64 << 10;
const DEEPEST_STACK: u64 = 64 << 20;
const ABOVE_MAIN_TOP: u64 = 16;

/// `main_top` is the main thread's first stack pointer. Other threads have their thread pointer atop their stack.
pub fn top(sp: u64, thread_pointer: u64, main_top: u64) -> Option<u64> {
    let tops = [thread_pointer, main_top.saturating_add(ABOVE_MAIN_TOP)];
    tops.into_iter().filter(|top| top.checked_sub(sp).is_some_and(|depth| depth < DEEPEST_STACK)).min()
}

pub fn copy(memory: &impl Memory, sp: u64, thread_pointer: u64, main_top: u64) -> Vec<Snapshot> {
    let depth = |sp: u64| Some(top(sp, thread_pointer, main_top)? - sp);
    let take = |sp| Snapshot::take(memory, sp, depth(sp).map_or(BLIND_COPY, |depth| depth.min(LONGEST_COPY)) as usize);
    // From the red zone on, where an interrupted leaf function keeps its saved registers.
    let first =
        Some(take(sp.saturating_sub(RED_ZONE))).filter(|copy| !copy.bytes.is_empty()).unwrap_or_else(|| take(sp));
    if first.end() == main_top.saturating_add(ABOVE_MAIN_TOP) {
        return vec![first];
    }
    // This may be a signal handler on a stack of its own.
    let is_elsewhere = |sp: u64| depth(sp).is_some() && !(first.start..first.end()).contains(&sp);
    let interrupted = signal_frames(&first).into_iter().find(|frame| is_elsewhere(frame.sp));
    let second = interrupted.map(|frame| take(frame.sp.saturating_sub(RED_ZONE)));
    [first].into_iter().chain(second).collect()
}
