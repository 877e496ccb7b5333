//! The x86-64 registers, by their DWARF numbers.

use gimli::{Register, X86_64};

const COUNT: usize = 17;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    values: [u64; COUNT],
    known: u32,
    /// The program counter is that of an instruction yet to finish, not a return address.
    pub interrupted: bool,
}

impl Registers {
    pub const PC: Register = X86_64::RA;
    pub const SP: Register = X86_64::RSP;
    pub const FP: Register = X86_64::RBP;

    /// A caller's state just after its call returns: rip, rsp, rbp, rbx and r12 to r15.
    pub fn after_return(values: [u64; 8]) -> Self {
        let order = [Self::PC, Self::SP, Self::FP, X86_64::RBX, X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15];
        let mut registers = Self::default();
        order.into_iter().zip(values).for_each(|(register, value)| registers.set(register, Some(value)));
        registers
    }

    /// rax, rbx, rcx, rdx, rsi, rdi, rbp, rsp, rip, and r8 to r15.
    pub fn at_interruption(values: [u64; COUNT]) -> Self {
        const DWARF_NUMBERS: [u16; COUNT] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15];
        let mut registers = Self { interrupted: true, ..Self::default() };
        DWARF_NUMBERS.into_iter().zip(values).for_each(|(number, value)| registers.set(Register(number), Some(value)));
        registers
    }

    pub fn of_stopped_thread(r: &libc::user_regs_struct) -> Self {
        Self::at_interruption([
            r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp, r.rsp, r.rip, r.r8, r.r9, r.r10, r.r11, r.r12, r.r13,
            r.r14, r.r15,
        ])
    }

    pub fn get(&self, register: Register) -> Option<u64> {
        let index = usize::from(register.0);
        (index < COUNT && self.known >> index & 1 == 1).then(|| self.values[index])
    }

    /// Registers that unwinding never needs, such as the vector ones, are ignored.
    pub fn set(&mut self, register: Register, value: Option<u64>) {
        let index = usize::from(register.0);
        if index < COUNT {
            self.values[index] = value.unwrap_or(0);
            self.known = self.known & !(1 << index) | u32::from(value.is_some()) << index;
        }
    }

    pub fn pc(&self) -> u64 {
        self.get(Self::PC).unwrap_or(0)
    }

    pub fn sp(&self) -> u64 {
        self.get(Self::SP).unwrap_or(0)
    }
}
