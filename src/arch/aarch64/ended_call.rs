//! Recovers the first argument of a system call that a stop has ended, so that the call can be repeated or completed.
//!
//! The kernel still has the first argument of the thread's last call. But that may have been the return from a signal
//! handler, which leaves the same registers. At any such doubt the call keeps its result, as it does after a signal.

use super::register_sets;
use super::signal_frames::signal_frames;
use crate::arch::Wait;
use crate::remote::Memory;
use crate::remote::memory::Snapshot;
use crate::remote::procfs::status::Status;
use libc::*;
use nix::unistd::Pid;

/// A signal frame has the interrupted place at most this far below the stack pointer.
const LARGEST_FRAME: u64 = 12 << 10;
/// These end a program, and do not come again and again. The last two are glibc's own.
const RARE_SIGNALS: [i32; 13] =
    [SIGHUP, SIGINT, SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGTERM, SIGSYS, 32, 33];

fn bit(signal: i32) -> u64 {
    1u64.checked_shl((signal - 1) as u32).unwrap_or(0)
}

/// The thread stands at `place`, right after call `number`, and is about to take `signal` unless that is 0.
/// `last_wait` is where it was seen waiting after it was seized. No handler can have begun since then without a stop.
pub fn first_argument(
    tid: Pid,
    memory: &impl Memory,
    number: i32,
    place: Wait,
    signal: i32,
    last_wait: Option<Wait>,
) -> Option<u64> {
    let status = Status::read(format!("/proc/{tid}")).ok()?;
    let signals = |key| u64::from_str_radix(status.get(key), 16).ok();
    let handled = signals("SigCgt")? & !signals("SigBlk")?;
    // A signal with a handler would have ended the call anyway.
    if handled & (bit(signal) | signals("SigPnd")? | signals("ShdPnd")?) != 0 {
        return None;
    }
    // A handler on a stack of its own leaves no frame to be found.
    let takes_signals_often = RARE_SIGNALS.iter().fold(handled, |left, &rare| left & !bit(rare)) != 0;
    if last_wait != Some(place) && (takes_signals_often || has_frame_that_leads_to(memory, place)) {
        return None;
    }
    last_first_argument(tid, number)
}

fn has_frame_that_leads_to(memory: &impl Memory, place: Wait) -> bool {
    // In pieces, since the stack may not reach that far.
    (1..=LARGEST_FRAME / 2048).any(|step| {
        let below = Snapshot::take(memory, (place.sp & !7).wrapping_sub(2048 * step), 2048 + 32);
        signal_frames(&below).iter().any(|frame| (frame.sp, frame.pc) == (place.sp, place.pc))
    })
}

/// `/proc` shows it only for a thread that has a call's number. If we are killed while that is set, the kernel
/// finds an ordinary result beside it, and so does nothing.
fn last_first_argument(tid: Pid, number: i32) -> Option<u64> {
    let set_number = |number: i32| register_sets::write(tid, register_sets::CALL_NUMBER, &number.to_le_bytes()).ok();
    set_number(number)?;
    let line = std::fs::read_to_string(format!("/proc/{tid}/syscall"));
    set_number(-1)?;
    u64::from_str_radix(line.ok()?.split(' ').nth(1)?.strip_prefix("0x")?, 16).ok()
}
