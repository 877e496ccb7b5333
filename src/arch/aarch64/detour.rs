//! Makes room for a jump at the start of an Arm function, by moving its first instruction elsewhere.
//!
//! No instruction cache is flushed here. The kernel does that for what is written through `/proc/PID/mem`, and for a
//! file's page when it first becomes executable. A stopped thread sees new code when it returns from the kernel.

use super::code_scan::Trace;
use super::instruction::{self, Instruction, NO_REGISTER, SIZE, field};
use crate::arch::relocation::{Declined, Relocated};
use crate::remote::Memory;
use crate::remote::modules::elf::Symbol;

pub const JUMP_SIZE: usize = SIZE as usize;
/// A trampoline page must be this near to its module, since a jump goes no farther.
pub const REACH: u64 = 128 << 20;
const LONGEST_FUNCTION: u64 = 1 << 18;

const JUMP: u32 = 0x1400_0000;
/// `bti`, with any of its targets.
const LANDING_PADS: [u32; 3] = [0xd503_245f, 0xd503_249f, 0xd503_24df];
/// `paciasp` and `pacibsp`, which sign the return address and are landing pads too.
const SIGN_WITH_KEY_A: u32 = 0xd503_233f;
const SIGN_WITH_KEY_B: u32 = 0xd503_237f;

#[derive(Clone, Debug)]
pub struct Detour {
    /// Where the jump goes.
    pub at: u64,
    pub original: [u8; JUMP_SIZE],
    /// Whether the function has signed its return address by then.
    signs: bool,
}

impl Detour {
    /// A landing pad stays in its place, or a call through a pointer would fault.
    pub fn plan(memory: &impl Memory, function: Symbol) -> Result<Self, Declined> {
        let code = instruction::read(memory, function.address, function.size.clamp(3 * SIZE, LONGEST_FUNCTION));
        let mut words = code.iter().copied().peekable();
        words.next_if(|(_, word)| LANDING_PADS.contains(word));
        let signs = words.next_if(|&(_, word)| word == SIGN_WITH_KEY_A).is_some();
        let (at, word) = words.next().filter(|(at, _)| at % SIZE == 0).ok_or("its code cannot be read")?;
        let is_exclusive_access = word & 0x3f80_0000 == 0x0800_0000;
        match Instruction::decode(at, word) {
            _ if word == SIGN_WITH_KEY_B => return Err("it signs its return address in an unusual way"),
            _ if is_exclusive_access => return Err("it begins inside an atomic operation"),
            Instruction::Jump(_) if function.size > 4 * SIZE => return Err("another tool has patched it"),
            Instruction::Exception if word != instruction::SYSTEM_CALL => {
                return Err("a debugger has a breakpoint there");
            }
            Instruction::Exception | Instruction::Call(_) | Instruction::IndirectCall => {
                return Err("it begins with a call");
            }
            _ => {}
        }
        // A probe changes the registers that a call may change, and a loop would not expect that.
        let loops_back = |&(from, word): &(u64, u32)| {
            let instruction = Instruction::decode(from, word);
            matches!(instruction, Instruction::Jump(target) | Instruction::Branch { target, .. } if target == at)
        };
        if code.iter().take_while(|(from, _)| function.range().contains(from)).any(loops_back) {
            return Err("it branches into its own first bytes");
        }
        Ok(Self { at, original: word.to_le_bytes(), signs })
    }

    /// The bytes that lead to a probe. The instruction before each probe's entry takes the signature off again.
    pub fn jump_to(&self, entry: u64) -> Option<[u8; JUMP_SIZE]> {
        near_jump(self.at, if self.signs { entry - SIZE } else { entry }).map(u32::to_le_bytes)
    }

    /// The displaced instruction and the jump back, encoded to run at `address`.
    /// Its jumps are direct ones, which need no landing pad.
    pub fn relocate(&self, address: u64) -> Result<Relocated, Declined> {
        let word = u32::from_le_bytes(self.original);
        let register = field(word, 0, 5);
        let mut code = Vec::from_iter(self.signs.then_some(SIGN_WITH_KEY_A));
        let next = self.at + SIZE;
        let targets = match Instruction::decode(self.at, word) {
            Instruction::Set { to, value } if field(word, 24, 5) == 0x10 => {
                code.extend(set(to, value));
                vec![next]
            }
            Instruction::LoadLiteral { address } => {
                // `ldr w`, `ldr x` and `ldrsw`, with the address in the register that they fill.
                let load = [0xb940_0000, 0xf940_0000, 0xb980_0000].get(field(word, 30, 2) as usize);
                let is_general = field(word, 26, 1) == 0 && register != NO_REGISTER;
                let load = load.filter(|_| is_general).ok_or("its first instructions cannot be moved")?;
                code.extend(set(register, address));
                code.push(load | register << 5 | register);
                vec![next]
            }
            Instruction::Branch { target, offset_bits } => {
                // Taken, it now skips the jump back.
                code.push(word & !(((1 << offset_bits) - 1) << 5) | 2 << 5);
                vec![next, target]
            }
            Instruction::Jump(target) => vec![target],
            _ => {
                code.push(word);
                vec![next]
            }
        };
        for target in targets {
            let from = address + SIZE * code.len() as u64;
            code.push(near_jump(from, target).ok_or("there is no free address near it")?);
        }
        // No thread can stand inside a single instruction, so none has to be moved.
        Ok(Relocated { code: code.into_iter().flat_map(u32::to_le_bytes).collect(), moves: Vec::new() })
    }
}

/// `movz` and three times `movk`.
fn set(register: u32, value: u64) -> [u32; 4] {
    std::array::from_fn(|part| {
        let operation = if part == 0 { 0xd280_0000 } else { 0xf280_0000 };
        operation | (part as u32) << 21 | u32::from((value >> (16 * part)) as u16) << 5 | register
    })
}

/// Where a function may go without leaving a frame: the targets of its jumps, and the pointers that it loads.
pub fn tail_calls(memory: &impl Memory, function: Symbol) -> Vec<u64> {
    const LONGEST_STUB: u64 = 6 * SIZE;
    let mut trace = Trace::default();
    let mut targets = Vec::new();
    for (at, word) in instruction::read(memory, function.address, function.size.min(LONGEST_FUNCTION)) {
        let (Instruction::Jump(target) | Instruction::Branch { target, .. }) = trace.step(memory, at, word) else {
            continue;
        };
        if function.range().contains(&target) {
            continue;
        }
        targets.push(target);
        // It may be a stub of the procedure linkage table.
        let mut stub = Trace::default();
        let mut words = instruction::read(memory, target, LONGEST_STUB).into_iter();
        if words.any(|(at, word)| stub.step(memory, at, word) == Instruction::Leave) {
            targets.extend(stub.loaded);
        }
    }
    targets.extend(trace.loaded);
    targets
}

/// `None` if `to` is out of reach.
fn near_jump(from: u64, to: u64) -> Option<u32> {
    let distance = to.wrapping_sub(from) as i64;
    (distance.unsigned_abs() < REACH).then_some(JUMP | field((distance / 4) as u32, 0, 26))
}

/// Where the bytes at this address lead, if they are a jump.
pub fn jump_target(at: u64, bytes: [u8; JUMP_SIZE]) -> Option<u64> {
    match Instruction::decode(at, u32::from_le_bytes(bytes)) {
        Instruction::Jump(target) => Some(target),
        _ => None,
    }
}

/// A jump over any distance, to a function that is called through pointers. Its landing pad accepts one through x16.
pub fn jump(from: u64, to: u64) -> Vec<u8> {
    const JUMP_TO_X16: u32 = 0xd61f_0200;
    let code = near_jump(from, to).map_or_else(|| [&set(16, to)[..], &[JUMP_TO_X16]].concat(), |jump| vec![jump]);
    code.into_iter().flat_map(u32::to_le_bytes).collect()
}

#[cfg(test)]
mod tests {
    use super::super::instruction::tests::code;
    use super::*;
    use proptest::prelude::*;

    const RETURN: u32 = 0xd65f_03c0;

    fn plan(words: &[u32]) -> Result<Detour, Declined> {
        Detour::plan(&code(0x1000, words), Symbol { address: 0x1000, size: SIZE * words.len() as u64 })
    }

    fn moved(words: &[u32]) -> Vec<u32> {
        let relocated = plan(words).unwrap().relocate(0x9000).unwrap().code;
        relocated.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect()
    }

    /// The expected words are from GNU's assembler.
    #[test]
    fn what_depends_on_its_place_is_rewritten() {
        // cbz x0, .+8 becomes cbz x0, .+8; b 0x1004; b 0x1008
        assert_eq!(moved(&[0xb400_0040, RETURN, RETURN]), [0xb400_0040, 0x17ff_e000, 0x17ff_e000]);
        // adrp x1, one page on becomes mov x1, #0x2000; three times movk; b 0x1004
        assert_eq!(moved(&[0xb000_0001, RETURN]), [0xd284_0001, 0xf2a0_0001, 0xf2c0_0001, 0xf2e0_0001, 0x17ff_dffd]);
        // ldr x3, .+8 ends in ldr x3, [x3]
        let load = moved(&[0x5800_0043, RETURN]);
        assert_eq!([load[0], load[4]], [0xd282_0103, 0xf940_0063]);
    }

    #[test]
    fn a_landing_pad_stays_and_a_signature_is_made_anew() {
        assert_eq!(plan(&[LANDING_PADS[0], RETURN]).unwrap().at, 0x1004);
        let signing = [SIGN_WITH_KEY_A, 0xa9be_7bfd, RETURN];
        assert_eq!(moved(&signing)[..2], signing[..2]);
        assert_eq!(jump_target(0x1004, plan(&signing).unwrap().jump_to(0x8000).unwrap()), Some(0x7ffc));
    }

    #[test]
    fn unsafe_entry_points_are_declined() {
        for (words, reason) in [
            (&[0xd420_0000, RETURN][..], "a debugger has a breakpoint there"),
            (&[instruction::SYSTEM_CALL, RETURN], "it begins with a call"),
            (&[0xc85f_7c01, RETURN], "it begins inside an atomic operation"),
            (&[0x1400_0100, RETURN, RETURN, RETURN, RETURN], "another tool has patched it"),
            (&[0xd100_0400, 0xb5ff_ffe0, RETURN], "it branches into its own first bytes"),
        ] {
            assert_eq!(plan(words).unwrap_err(), reason);
        }
        let detour = plan(&[RETURN]).unwrap();
        assert!(detour.jump_to(0x1000 + REACH).is_none() && detour.relocate(0x2000 + REACH).is_err());
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_code_is_declined_or_leads_back(words in prop::collection::vec(any::<u32>(), 0..8)) {
            tail_calls(&code(0x1000, &words), Symbol { address: 0x1000, size: 64 });
            if let Ok(moved) = plan(&words).and_then(|detour| detour.relocate(0x9000)) {
                prop_assert!(moved.code.len() <= 28 && jump_target(0, *moved.code.last_chunk().unwrap()).is_some());
            }
        }
    }
}
