//! The registers of an x86-64 thread, as ptrace reads and writes them.

use crate::arch::restart_codes::{ERESTART_RESTARTBLOCK, ERESTARTNOHAND, ERESTARTNOINTR, ERESTARTSYS};
use crate::arch::{CoreRegisters, ThreadState, Wait};
use crate::remote::Memory;
use libc::user_regs_struct;
use nix::sys::ptrace;
use nix::unistd::Pid;

/// The length of the `syscall` instruction.
pub(super) const SYSCALL_SIZE: u64 = 2;
/// In `orig_rax`, this tells the kernel that the thread is in no system call.
pub(super) const NO_CALL: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct ThreadRegisters(pub(super) user_regs_struct);

/// Converts between the structure and its words, which a core stores in this order.
macro_rules! word_order {
    ($($name:ident)*) => {
        pub fn from_words([$($name),*]: super::core_notes::Words) -> user_regs_struct {
            user_regs_struct { $($name),* }
        }

        fn to_words(user_regs_struct { $($name),* }: user_regs_struct) -> super::core_notes::Words {
            [$($name),*]
        }
    };
}
word_order!(r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss fs_base gs_base ds es fs gs);

impl ThreadRegisters {
    pub fn read(tid: Pid) -> nix::Result<Self> {
        ptrace::getregs(tid).map(Self)
    }

    pub fn write(&self, tid: Pid) -> nix::Result<()> {
        ptrace::setregs(tid, self.0)
    }

    /// For a thread that was not stopped. All other registers are 0.
    pub fn partly_known(pc: u64, sp: u64, thread_pointer: u64) -> Self {
        Self(user_regs_struct { rip: pc, rsp: sp, fs_base: thread_pointer, ..from_words([0; _]) })
    }

    /// The registers tell all of a call that the thread has just left.
    pub fn with_ended_call(&self, _: Pid, _: &impl Memory, _signal: i32, _last_wait: Option<Wait>) -> Self {
        *self
    }

    pub fn for_core(&self) -> CoreRegisters {
        CoreRegisters::X86_64(to_words(self.0))
    }

    pub fn state(&self) -> ThreadState {
        self.for_core().state()
    }

    pub fn pc(&self) -> u64 {
        self.0.rip
    }

    pub fn sp(&self) -> u64 {
        self.0.rsp
    }

    pub fn thread_pointer(&self) -> u64 {
        self.0.fs_base
    }

    pub fn with_pc(&self, pc: u64) -> Self {
        Self(user_regs_struct { rip: pc, ..self.0 })
    }

    /// The system call that the thread is in or has just left. It is negative if there is none.
    pub fn call_number(&self) -> i64 {
        self.0.orig_rax as i64
    }

    pub fn call_arguments(&self) -> [u64; 6] {
        let user_regs_struct { rdi, rsi, rdx, r10, r8, r9, .. } = self.0;
        [rdi, rsi, rdx, r10, r8, r9]
    }

    /// An error is its number, negated.
    pub fn call_result(&self) -> i64 {
        self.0.rax as i64
    }

    /// Whether a timed wait will go on in a way that these registers do not tell.
    pub fn hides_restart_call(&self) -> bool {
        false
    }

    /// The thread makes its interrupted call again, with its whole timeout.
    pub fn with_call_repeated(&self) -> Self {
        Self(user_regs_struct { rax: ERESTARTNOHAND as u64, ..self.0 })
    }

    /// At a stop for a system call: whether the thread is entering the call, not leaving it.
    pub fn is_entering_call(&self) -> bool {
        self.call_result() == -i64::from(libc::ENOSYS)
    }

    /// For a thread that is entering a system call: the kernel skips the call, and the thread then makes it again.
    pub fn with_call_put_off(&self) -> Option<Self> {
        let rip = self.0.rip - SYSCALL_SIZE;
        Some(Self(user_regs_struct { orig_rax: NO_CALL, rax: self.0.orig_rax, rip, ..self.0 }))
    }

    /// The registers with which the kernel would resume the thread if it took no signal.
    pub(super) fn resumed(&self) -> user_regs_struct {
        if self.call_number() < 0 {
            return self.0;
        }
        let next_call = match self.call_result() {
            ERESTARTSYS | ERESTARTNOINTR | ERESTARTNOHAND => self.0.orig_rax,
            ERESTART_RESTARTBLOCK => libc::SYS_restart_syscall as u64,
            _ => return self.0,
        };
        user_regs_struct { rax: next_call, rip: self.0.rip - SYSCALL_SIZE, ..self.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gimli::X86_64;
    use std::mem::offset_of;

    #[test]
    fn a_cores_words_are_read_where_libc_has_each_register() {
        let offsets = ThreadRegisters(from_words(std::array::from_fn(|index| 8 * index as u64))).state();
        macro_rules! check {
            ($($field:ident $register:ident),*) => {
                $(assert_eq!(offsets.registers.get(X86_64::$register), Some(offset_of!(user_regs_struct, $field) as u64));)*
            };
        }
        check!(rax RAX, rbx RBX, rcx RCX, rdx RDX, rsi RSI, rdi RDI, rbp RBP, rsp RSP, rip RA);
        check!(r8 R8, r9 R9, r10 R10, r11 R11, r12 R12, r13 R13, r14 R14, r15 R15);
        assert_eq!(offsets.thread_pointer, offset_of!(user_regs_struct, fs_base) as u64);
    }
}
