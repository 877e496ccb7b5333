//! Reads Arm machine code for what symbols do not tell.

use super::instruction::{self, Instruction, NO_REGISTER, SIZE, field};
use crate::remote::Memory;
use std::ops::Range;

const FIRST_INSTRUCTIONS: usize = 48;
const LONGEST_FUNCTION: u64 = 1 << 20;
/// A call may change the registers below this one.
const FIRST_PRESERVED: usize = 19;

/// Follows the values that instructions put into registers. An address takes two instructions, or more.
#[derive(Default)]
pub(super) struct Trace {
    known: [Option<u64>; 32],
    /// The addresses that were read or taken.
    pub used: Vec<u64>,
    /// The words that were read from there.
    pub loaded: Vec<u64>,
}

impl Trace {
    pub fn step(&mut self, memory: &impl Memory, at: u64, word: u32) -> Instruction {
        let instruction = Instruction::decode(at, word);
        match instruction {
            Instruction::Set { to, value } => {
                self.used.push(value);
                self.set(to, Some(value));
            }
            Instruction::Add { to, from, amount } => {
                let sum = self.known[from as usize].map(|value| value.wrapping_add_signed(amount));
                self.used.extend(sum);
                self.set(to, sum);
            }
            Instruction::Load { to, base, offset, changes_base } => {
                let address = self.known[base as usize].map(|base| base.wrapping_add_signed(offset));
                if changes_base {
                    self.set(base, None);
                }
                self.used.extend(address.filter(|_| to[0].is_none()));
                for (register, index) in to.into_iter().flatten().zip(0..) {
                    self.load(memory, register, address.map(|address| address.wrapping_add(8 * index)));
                }
            }
            Instruction::LoadLiteral { address } => self.load(memory, field(word, 0, 5), Some(address)),
            Instruction::Call(_) | Instruction::IndirectCall => self.known[..FIRST_PRESERVED].fill(None),
            Instruction::Other if writes_its_first_register(word) => self.set(field(word, 0, 5), None),
            _ => {}
        }
        instruction
    }

    fn load(&mut self, memory: &impl Memory, register: u32, address: Option<u64>) {
        let value = address.and_then(|address| memory.read_u64(address).ok());
        self.used.extend(address);
        self.loaded.extend(value);
        self.set(register, value);
    }

    fn set(&mut self, register: u32, value: Option<u64>) {
        self.known[register as usize] = value.filter(|_| register != NO_REGISTER);
    }
}

/// Stores, and instructions on vector registers, do not. Any other may.
fn writes_its_first_register(word: u32) -> bool {
    let accesses_memory = word & 0x0a00_0000 == 0x0800_0000;
    let is_on_vectors = word & 0x0c00_0000 == 0x0c00_0000;
    !is_on_vectors && (!accesses_memory || field(word, 22, 1) == 1)
}

/// The fixed addresses that the first instructions of a function read or take, in order.
pub fn addresses_used(memory: &impl Memory, function: u64) -> Vec<u64> {
    let (mut trace, mut at) = (Trace::default(), function);
    for _ in 0..FIRST_INSTRUCTIONS {
        let Ok(bytes) = memory.read_array(at) else { break };
        at = match trace.step(memory, at, u32::from_le_bytes(bytes)) {
            Instruction::Jump(target) => target,
            Instruction::Leave | Instruction::Exception => break,
            _ => at.wrapping_add(SIZE),
        };
    }
    trace.used
}

/// Where a function's conditional branches leave it: the rarely run part that the compiler has moved away.
pub fn branches_out_of(memory: &impl Memory, function: Range<u64>) -> Vec<u64> {
    let size = function.end.saturating_sub(function.start).min(LONGEST_FUNCTION);
    let outside = |(at, word)| match Instruction::decode(at, word) {
        Instruction::Branch { target, .. } if !function.contains(&target) => Some(target),
        _ => None,
    };
    instruction::read(memory, function.start, size).into_iter().filter_map(outside).collect()
}

/// `pthread_self` subtracts a constant from the thread pointer, in glibc and in musl.
pub fn pthread_distance(memory: &impl Memory, pthread_self: u64) -> Option<u64> {
    let subtracted = |(at, word)| match Instruction::decode(at, word) {
        Instruction::Add { to: 0, amount, .. } if amount < 0 => Some(amount.unsigned_abs()),
        _ => None,
    };
    instruction::read(memory, pthread_self, 8 * SIZE).into_iter().find_map(subtracted)
}

#[cfg(test)]
mod tests {
    use super::super::instruction::tests::code;
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn addresses_are_followed_through_registers() {
        // adrp x1, one page on; add x1, x1, #0x20; stp x1, x2, [sp]; ldp x0, x2, [x1, #16]; mul x1, x1, x1;
        // ldr x0, [x1, #16]; ret
        let words = [0xb000_0001, 0x9100_8021, 0xa900_0be1, 0xa941_0820, 0x9b01_7c21, 0xf940_0820, 0xd65f_03c0];
        assert_eq!(addresses_used(&code(0x1000, &words), 0x1000), [0x2000, 0x2020, 0x2030, 0x2038]);
    }

    #[test]
    fn the_distance_to_a_threads_structure_is_read_from_pthread_self() {
        // bti c; mrs x0, tpidr_el0; sub x0, x0, #0x740; ret
        let words = [0xd503_245f, 0xd53b_d040, 0xd11d_0000, 0xd65f_03c0];
        assert_eq!(pthread_distance(&code(0x1000, &words), 0x1000), Some(0x740));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_code_is_read_only_so_far(words in prop::collection::vec(any::<u32>(), 0..60)) {
            prop_assert!(addresses_used(&code(0x1000, &words), 0x1000).len() <= 2 * FIRST_INSTRUCTIONS);
            prop_assert!(branches_out_of(&code(0x1000, &words), 0x1000..u64::MAX).len() <= words.len());
        }
    }
}
