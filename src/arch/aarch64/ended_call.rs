//! Recovers the first argument of a system call that a stop has ended, so that the call can be repeated or completed.
//!
//! Older kernels tell it. Otherwise it is taken from what `/proc` showed while the thread waited. A wrong one would be
//! another descriptor, so at any doubt the call keeps its result, as it does after a signal.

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

/// As a thread's registers have it.
pub struct EndedCall {
    pub number: i64,
    /// The first is the result.
    pub arguments: [u64; 6],
    pub sp: u64,
    pub pc: u64,
}

fn bit(signal: i32) -> u64 {
    1u64.checked_shl((signal - 1) as u32).unwrap_or(0)
}

impl EndedCall {
    /// The thread is about to take `signal`, unless that is 0.
    pub fn first_argument(&self, tid: Pid, memory: &impl Memory, signal: i32, last_wait: Option<Wait>) -> Option<u64> {
        // No other result calls for a repair.
        let result = self.arguments[0] as i64;
        if result <= 0 && result != -i64::from(EINTR) {
            return None;
        }
        let status = Status::read(format!("/proc/{tid}")).ok()?;
        let signals = |key| u64::from_str_radix(status.get(key), 16).ok();
        let handled = signals("SigCgt")? & !signals("SigBlk")?;
        // A signal with a handler would have ended the call anyway.
        if handled & (bit(signal) | signals("SigPnd")? | signals("ShdPnd")?) != 0 {
            return None;
        }
        // The return from a handler leaves the same registers. No handler can begin unseen in a thread that is seized,
        // and one on a stack of its own leaves no frame to be found.
        let wait = last_wait.filter(|wait| (wait.number, wait.sp, wait.pc) == (self.number, self.sp, self.pc));
        let takes_signals_often = RARE_SIGNALS.iter().fold(handled, |left, &rare| left & !bit(rare)) != 0;
        if !wait.is_some_and(|wait| wait.is_current) && (takes_signals_often || self.has_signal_frame(memory)) {
            return None;
        }
        let sleeps = status.number("voluntary_ctxt_switches");
        let as_seen = || wait.filter(|wait| self.is_same_as(wait, sleeps)).map(|wait| wait.arguments[0]);
        let only_choice = || if self.is_epoll() { only_epoll_descriptor(tid) } else { None };
        self.ask_kernel(tid).or_else(as_seen).or_else(only_choice)
    }

    fn is_epoll(&self) -> bool {
        [SYS_epoll_pwait, SYS_epoll_pwait2].contains(&self.number)
    }

    fn is_same_as(&self, wait: &Wait, sleeps: u32) -> bool {
        // An event loop fills its buffer from one descriptor. Any other loop may go on to the next one.
        if self.is_epoll() {
            return wait.arguments[1..3] == self.arguments[1..3];
        }
        let has_slept_only_for_stop = wait.sleeps.is_some_and(|before| sleeps == before.wrapping_add(1));
        wait.is_current && has_slept_only_for_stop && wait.arguments[1..] == self.arguments[1..]
    }

    fn has_signal_frame(&self, memory: &impl Memory) -> bool {
        // In pieces, since the stack may not reach that far.
        (1..=LARGEST_FRAME / 2048).any(|step| {
            let below = Snapshot::take(memory, (self.sp & !7).wrapping_sub(2048 * step), 2048 + 32);
            signal_frames(&below).iter().any(|frame| (frame.sp, frame.pc) == (self.sp, self.pc))
        })
    }

    /// `/proc` shows the arguments only of a thread that has a call's number. If we are killed while that is set, the
    /// kernel finds an ordinary result beside it, and does nothing.
    fn ask_kernel(&self, tid: Pid) -> Option<u64> {
        let set_number =
            |number: i32| register_sets::write(tid, register_sets::CALL_NUMBER, &number.to_le_bytes()).ok();
        set_number(self.number as i32)?;
        let line = std::fs::read_to_string(format!("/proc/{tid}/syscall"));
        set_number(-1)?;
        let shown = u64::from_str_radix(line.ok()?.split(' ').nth(1)?.strip_prefix("0x")?, 16).ok()?;
        // Newer kernels overwrite it with the result as soon as the number is set.
        (shown != self.arguments[0]).then_some(shown)
    }
}

/// `None` if the process has several, or too many descriptors to look at while it is stopped.
fn only_epoll_descriptor(tid: Pid) -> Option<u64> {
    const MOST_DESCRIPTORS: usize = 4096;
    let entries = std::fs::read_dir(format!("/proc/{tid}/fd")).ok()?.take(MOST_DESCRIPTORS + 1);
    let entries: Vec<_> =
        entries.collect::<Result<_, _>>().ok().filter(|all: &Vec<_>| all.len() <= MOST_DESCRIPTORS)?;
    let is_epoll = |link: std::path::PathBuf| link.as_os_str() == "anon_inode:[eventpoll]";
    let mut found = entries.iter().filter(|entry| std::fs::read_link(entry.path()).is_ok_and(is_epoll));
    found.next().filter(|_| found.next().is_none())?.file_name().to_str()?.parse().ok()
}
