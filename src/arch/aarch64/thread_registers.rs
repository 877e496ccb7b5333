//! The registers of an Arm thread, as ptrace reads and writes them.
//!
//! Before a thread stops, the kernel forgets which system call it was in. A call that is to be restarted has been
//! wound back already, and one that has ended has its result in place of its first argument.

use super::core_notes::{self, Words};
use super::ended_call::EndedCall;
use super::instruction::{Instruction, NO_REGISTER, SIZE, SYSTEM_CALL};
use super::register_sets;
use crate::arch::restart_codes::{ERESTART_RESTARTBLOCK, ERESTARTNOHAND};
use crate::arch::{CoreRegisters, ThreadState, Wait};
use crate::remote::Memory;
use crate::remote::memory::word;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

pub(super) const CALL_NUMBER: usize = 8;
pub(super) const SP: usize = 31;
pub(super) const PC: usize = 32;
const FLAGS: usize = 33;
/// Set right after a jump through a register, when the next instruction must be a landing pad.
const BRANCH_TYPE: u64 = 3 << 10;

#[derive(Clone, Copy)]
pub struct ThreadRegisters {
    pub(super) words: Words,
    thread_pointer: u64,
    call: Call,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    None,
    /// At a stop on entering or leaving this call.
    Traced(i64),
    /// The next instruction makes a call, most likely again. The one before it may be one that would change nothing.
    Restarting {
        may_step_back: bool,
    },
    /// The last instruction has made a call. Its first argument is unknown until it has been recovered.
    Ended {
        first_argument: Option<u64>,
    },
}

impl ThreadRegisters {
    pub fn read(tid: Pid) -> nix::Result<Self> {
        let general = register_sets::read(tid, register_sets::GENERAL, size_of::<Words>())?;
        let words = core_notes::parse(&general).ok_or(Errno::EINVAL)?;
        let thread_pointer = word(&register_sets::read(tid, register_sets::THREAD_POINTER, 8)?, 0);
        let number = register_sets::read(tid, register_sets::CALL_NUMBER, 4)?;
        let number = number.first_chunk().copied().map_or(-1, i32::from_le_bytes);
        let code = ptrace::read(tid, words[PC].wrapping_sub(SIZE) as _).unwrap_or(0);
        let (last, next) = (code as u32, (code >> 32) as u32);
        let call = if number >= 0 {
            Call::Traced(number.into())
        } else if next == SYSTEM_CALL {
            Call::Restarting { may_step_back: changes_nothing(last, &words) }
        } else if last == SYSTEM_CALL {
            Call::Ended { first_argument: None }
        } else {
            Call::None
        };
        Ok(Self { words, thread_pointer, call })
    }

    pub fn write(&self, tid: Pid) -> nix::Result<()> {
        register_sets::write(tid, register_sets::GENERAL, &self.for_core().to_bytes())
    }

    /// For a thread that was not stopped. All other registers are 0.
    pub fn partly_known(pc: u64, sp: u64, thread_pointer: u64) -> Self {
        Self { words: [0; _], thread_pointer, call: Call::None }.with_pc(pc).with(SP, sp)
    }

    /// Adds what is known of a call that the thread has just left.
    pub fn with_ended_call(&self, tid: Pid, memory: &impl Memory, signal: i32, last_wait: Option<Wait>) -> Self {
        if !matches!(self.call, Call::Ended { .. }) {
            return *self;
        }
        let number = self.words[CALL_NUMBER] as i32 as i64;
        let call = EndedCall { number, arguments: self.call_arguments(), sp: self.sp(), pc: self.pc() };
        let first_argument = call.first_argument(tid, memory, signal, last_wait);
        Self { call: Call::Ended { first_argument }, ..*self }
    }

    pub fn for_core(&self) -> CoreRegisters {
        CoreRegisters::Aarch64 { words: self.words, thread_pointer: self.thread_pointer }
    }

    pub fn state(&self) -> ThreadState {
        self.for_core().state()
    }

    pub fn pc(&self) -> u64 {
        self.words[PC]
    }

    pub fn sp(&self) -> u64 {
        self.words[SP]
    }

    pub fn thread_pointer(&self) -> u64 {
        self.thread_pointer
    }

    pub(super) fn with(mut self, register: usize, value: u64) -> Self {
        self.words[register] = value;
        self
    }

    pub fn with_pc(&self, pc: u64) -> Self {
        Self { call: Call::None, ..self.with(PC, pc).with(FLAGS, self.words[FLAGS] & !BRANCH_TYPE) }
    }

    /// The system call that the thread is in or has just left. It is negative if there is none, or too little is known.
    pub fn call_number(&self) -> i64 {
        match self.call {
            Call::Traced(number) => number,
            Call::Restarting { .. } | Call::Ended { first_argument: Some(_) } => self.words[CALL_NUMBER] as i32 as i64,
            Call::None | Call::Ended { first_argument: None } => -1,
        }
    }

    pub fn call_arguments(&self) -> [u64; 6] {
        let mut arguments: [u64; 6] = std::array::from_fn(|index| self.words[index]);
        if let Call::Ended { first_argument: Some(first) } = self.call {
            arguments[0] = first;
        }
        arguments
    }

    /// An error is its number, negated.
    pub fn call_result(&self) -> i64 {
        match self.call {
            Call::Restarting { .. } if self.hides_restart_call() => ERESTART_RESTARTBLOCK,
            Call::Restarting { .. } => ERESTARTNOHAND,
            _ => self.words[0] as i64,
        }
    }

    /// Whether the kernel will put `restart_syscall` in this call's place, but only if the thread goes on from here.
    pub fn hides_restart_call(&self) -> bool {
        let [_, second, _, fourth, ..] = self.call_arguments();
        let waits_on_futex =
            [libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET].contains(&(second as i32 & libc::FUTEX_CMD_MASK));
        let is_timed = match self.call_number() {
            libc::SYS_nanosleep => true,
            libc::SYS_clock_nanosleep => second as i32 & libc::TIMER_ABSTIME == 0,
            libc::SYS_futex => waits_on_futex && fourth != 0,
            _ => false,
        };
        is_timed && matches!(self.call, Call::Restarting { .. })
    }

    /// The number in x8 alone does not tell, since it stays there after the call.
    pub(super) fn is_entering_restart_call(&self) -> bool {
        matches!(self.call, Call::Restarting { .. }) && self.call_number() == libc::SYS_restart_syscall
    }

    /// The thread makes its interrupted call again, with its whole timeout.
    pub fn with_call_repeated(&self) -> Self {
        let before = self.pc().wrapping_sub(SIZE);
        match self.call {
            Call::Ended { first_argument: Some(first) } => {
                Self { call: Call::Restarting { may_step_back: false }, ..self.with(0, first).with(PC, before) }
            }
            // The kernel leaves the call as it is if the thread is anywhere else.
            Call::Restarting { may_step_back: true } => {
                Self { call: Call::Restarting { may_step_back: false }, ..self.with(PC, before) }
            }
            _ => *self,
        }
    }

    /// At a stop for a system call: whether the thread is entering the call, not leaving it. The kernel tells in x7.
    pub fn is_entering_call(&self) -> bool {
        self.words[7] == 0
    }

    /// Skipping a call and winding it back take two requests here, and we might be killed between them.
    pub fn with_call_put_off(&self) -> Option<Self> {
        None
    }
}

/// Whether an instruction only sets a register to the value that it has.
fn changes_nothing(instruction: u32, words: &Words) -> bool {
    let value = |register: u32| (register != NO_REGISTER).then(|| words[register as usize]);
    match Instruction::decode(words[PC].wrapping_sub(SIZE), instruction) {
        Instruction::Set { to, value: constant } => value(to) == Some(constant),
        Instruction::Add { to, from, amount: 0 } => value(to).is_some() && value(to) == value(from),
        _ => false,
    }
}
