//! The registers that unwinding works with, by their DWARF numbers.

use super::Architecture;
use gimli::Register;

/// The most general registers that any supported architecture has.
const COUNT: usize = super::aarch64::unwinding::DWARF_REGISTER_COUNT;

/// Which registers lead from a frame to its caller's.
pub struct UnwindConventions {
    pub pc: Register,
    /// The column in which unwind tables give the caller's program counter. If it is not `pc`, it is a link register,
    /// where a function that calls no other can leave it.
    pub return_address: Register,
    pub sp: Register,
    pub fp: Register,
    /// In code that keeps a frame pointer, the caller's stack pointer is this far above the frame pointer.
    pub caller_sp_from_fp: i64,
    /// Where such code stores the return address, relative to the caller's stack pointer.
    pub saved_return_offset: i64,
    /// Where it stores the caller's frame pointer, relative to the same.
    pub saved_fp_offset: i64,
    /// The bits of a return address that are the address.
    pub code_address_mask: u64,
    pub vendor: gimli::Vendor,
    pub signal_trampoline: Option<SignalTrampoline>,
}

/// The code that a signal handler returns to, where it has no unwind tables.
pub struct SignalTrampoline {
    pub code: &'static [u8],
    /// How far above its stack pointer the registers up to `pc` are, in the order of their numbers.
    pub registers_at: i64,
}

/// What is needed to read a thread's native and Python stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadState {
    pub registers: FrameRegisters,
    /// 0 where it is unknown.
    pub thread_pointer: u64,
}

/// The registers in one frame of a stack. Some may be unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameRegisters {
    architecture: Architecture,
    values: [u64; COUNT],
    /// A bit for each of `values`.
    known: u64,
    /// The program counter is that of an instruction yet to finish, not a return address.
    pub interrupted: bool,
}

impl Default for FrameRegisters {
    fn default() -> Self {
        Self::new(Architecture::HOST, [], false)
    }
}

impl FrameRegisters {
    pub(super) fn new(
        architecture: Architecture,
        values: impl IntoIterator<Item = (Register, u64)>,
        interrupted: bool,
    ) -> Self {
        let mut registers = Self { architecture, values: [0; COUNT], known: 0, interrupted };
        for (register, value) in values {
            registers.set(register, Some(value));
        }
        registers
    }

    /// Those of another thread, which waits in the kernel. `/proc` tells no more of it.
    pub fn with_only(&self, pc: u64, sp: u64) -> Self {
        Self::new(self.architecture, [(self.conventions().pc, pc), (self.conventions().sp, sp)], true)
    }

    pub fn conventions(&self) -> &'static UnwindConventions {
        self.architecture.unwind_conventions()
    }

    pub fn get(&self, register: Register) -> Option<u64> {
        let index = usize::from(register.0);
        let is_known = index < COUNT && self.known & (1 << index) != 0;
        is_known.then(|| self.values[index])
    }

    /// Registers that unwinding never needs, such as the vector ones, are ignored.
    pub fn set(&mut self, register: Register, value: Option<u64>) {
        let index = usize::from(register.0);
        if index >= COUNT {
            return;
        }
        self.values[index] = value.unwrap_or(0);
        if value.is_some() {
            self.known |= 1 << index;
        } else {
            self.known &= !(1 << index);
        }
    }

    pub fn known_values(&self) -> Vec<u64> {
        (0..COUNT).filter(|index| self.known >> index & 1 == 1).map(|index| self.values[index]).collect()
    }

    pub fn pc(&self) -> u64 {
        self.get(self.conventions().pc).unwrap_or(0)
    }

    pub fn sp(&self) -> u64 {
        self.get(self.conventions().sp).unwrap_or(0)
    }
}
