//! One thread that ptrace has stopped.

use super::activity::Activity;
use super::calls::SystemCall;
use crate::arch::restart_codes::{ERESTART_RESTARTBLOCK, ERESTARTSYS};
use crate::arch::{ThreadRegisters, ThreadState, Wait, signal_frames};
use crate::remote::memory::Snapshot;
use crate::remote::{Memory, Process};
use crate::sys;
use anyhow::{Context, Result};
use nix::unistd::Pid;

/// How much of each stack is searched for the frames of running signal handlers.
const SIGNAL_FRAME_SEARCH: usize = 32 << 10;

/// Dropping this lets the thread go.
pub struct Thread {
    pub tid: Pid,
    registers: ThreadRegisters,
    /// A signal that the thread was about to take, and takes on release.
    pub signal: i32,
}

/// A place where a running signal handler will return to.
pub struct SignalReturn {
    pub pc: u64,
    /// Where on the stack `pc` is stored.
    pub stored_at: u64,
}

impl Thread {
    /// Takes charge of a thread that is in a ptrace stop.
    pub fn stopped(tid: Pid, signal: i32) -> nix::Result<Self> {
        let registers = ThreadRegisters::read(tid)?;
        Ok(Self { tid, registers, signal })
    }

    /// What can be told of a thread without stopping it: its thread pointer and, if it waits, where.
    pub fn unstopped(process: &Process, tid: i32) -> Self {
        let thread_pointer = process.thread_pointer(tid).unwrap_or(0);
        let registers = match Activity::of(tid) {
            Activity::Waiting { sp, pc, .. } => ThreadRegisters::partly_known(pc, sp, thread_pointer),
            Activity::Running | Activity::Absent => ThreadRegisters::partly_known(0, 0, thread_pointer),
        };
        Self { tid: Pid::from_raw(tid), registers, signal: 0 }
    }

    pub fn registers(&self) -> ThreadRegisters {
        self.registers
    }

    /// For after it has been let run for a step.
    pub fn reread_registers(&mut self) -> nix::Result<()> {
        self.registers = ThreadRegisters::read(self.tid)?;
        Ok(())
    }

    pub fn set_registers(&mut self, registers: ThreadRegisters) -> Result<()> {
        registers.write(self.tid).context("cannot set a thread's registers")?;
        self.registers = registers;
        Ok(())
    }

    /// Finds out about the call that the stop has ended, where the registers do not tell.
    pub(super) fn recover_ended_call(&mut self, memory: &impl Memory, last_wait: Option<Wait>) {
        self.registers = self.registers.with_ended_call(self.tid, memory, self.signal, last_wait);
    }

    /// What is needed to read its stacks.
    pub fn state(&self) -> ThreadState {
        self.registers().state()
    }

    pub fn is_in_system_call(&self) -> bool {
        self.registers().call_number() >= 0
    }

    pub fn signal_returns(&self, memory: &impl Memory) -> impl Iterator<Item = SignalReturn> {
        let stack = Snapshot::take(memory, self.registers().sp() & !7, SIGNAL_FRAME_SEARCH);
        signal_frames(&stack).into_iter().map(|frame| SignalReturn { pc: frame.pc, stored_at: frame.pc_slot })
    }

    /// Whether it will go on at such an address, at once or when a signal handler returns.
    pub fn resumes_in(&self, memory: &impl Memory, is_inside: impl Fn(u64) -> bool) -> bool {
        is_inside(self.registers().pc()) || self.signal_returns(memory).any(|to| is_inside(to.pc))
    }

    /// Whether the stop cut a system call short.
    pub fn was_sleeping(&self) -> bool {
        self.is_in_system_call() && (ERESTART_RESTARTBLOCK..=ERESTARTSYS).contains(&self.registers().call_result())
    }

    /// Whether the kernel will have it call `restart_syscall`, to go on with a timed wait.
    pub fn needs_restart_call(&self) -> bool {
        self.registers().call_result() == ERESTART_RESTARTBLOCK
    }

    /// Has the interrupted system call made again, with its whole timeout.
    pub fn repeat_call(&mut self) -> Result<()> {
        self.set_registers(self.registers().with_call_repeated())
    }

    pub(in crate::remote::ptrace) fn call(&self) -> SystemCall {
        SystemCall::of(self.tid.as_raw(), &self.registers())
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        sys::detach(self.tid, self.signal);
    }
}
