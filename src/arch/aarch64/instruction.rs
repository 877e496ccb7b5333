//! Decodes the few Arm instructions that matter here: those that branch, or that make or load an address.

use crate::remote::Memory;

pub const SIZE: u64 = 4;
#[cfg(any(target_arch = "aarch64", test))]
pub const SYSTEM_CALL: u32 = 0xd400_0001;
/// In most instructions this register number means "zero", and as a base it means the stack pointer.
pub const NO_REGISTER: u32 = 31;

/// Registers are given by their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// `adr`, `adrp` and `movz`.
    Set {
        to: u32,
        value: u64,
    },
    /// The addition or subtraction of a constant, and a plain move.
    Add {
        to: u32,
        from: u32,
        amount: i64,
    },
    /// `to` has the general registers that get whole words, and is empty for any other load.
    Load {
        to: [Option<u32>; 2],
        base: u32,
        offset: i64,
        changes_base: bool,
    },
    /// A load from near the instruction itself.
    LoadLiteral {
        address: u64,
    },
    Jump(u64),
    Call(u64),
    /// `offset_bits` is the width of the field that holds its distance, from bit 5 on.
    Branch {
        target: u64,
        offset_bits: u32,
    },
    IndirectCall,
    /// A return, or a jump to a register.
    Leave,
    /// A system call, a breakpoint, or no instruction at all.
    Exception,
    Other,
}

pub fn field(word: u32, lowest: u32, count: u32) -> u32 {
    word >> lowest & ((1 << count) - 1)
}

fn signed(value: u32, bits: u32) -> i64 {
    i64::from((value << (32 - bits)) as i32 >> (32 - bits))
}

/// The words of up to `size` bytes of code, each with its address.
pub fn read(memory: &impl Memory, start: u64, size: u64) -> Vec<(u64, u32)> {
    let code = memory.read_up_to(start, size as usize);
    let words = code.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    words.zip(0..).map(|(word, index)| (start.wrapping_add(SIZE * index), word)).collect()
}

impl Instruction {
    pub fn decode(at: u64, word: u32) -> Self {
        let (to, from) = (field(word, 0, 5), field(word, 5, 5));
        let relative = |lowest, bits| at.wrapping_add_signed(4 * signed(field(word, lowest, bits), bits));
        let is = |mask: u32, pattern: u32| word & mask == pattern;
        if is(0x1f00_0000, 0x1000_0000) {
            let distance = signed(field(word, 5, 19) << 2 | field(word, 29, 2), 21);
            let (base, distance) = if word >> 31 == 1 { (at & !0xfff, distance << 12) } else { (at, distance) };
            Self::Set { to, value: base.wrapping_add_signed(distance) }
        } else if is(0x7f80_0000, 0x5280_0000) {
            Self::Set { to, value: u64::from(field(word, 5, 16)) << (16 * field(word, 21, 2)) }
        } else if is(0xbf80_0000, 0x9100_0000) {
            let amount = i64::from(field(word, 10, 12)) << (12 * field(word, 22, 1));
            Self::Add { to, from, amount: if field(word, 30, 1) == 1 { -amount } else { amount } }
        } else if is(0xffe0_ffe0, 0xaa00_03e0) {
            Self::Add { to, from: field(word, 16, 5), amount: 0 }
        } else if is(0x3b00_0000, 0x1800_0000) {
            Self::LoadLiteral { address: relative(5, 19) }
        } else if is(0xfc00_0000, 0x1400_0000) {
            Self::Jump(relative(0, 26))
        } else if is(0xfc00_0000, 0x9400_0000) {
            Self::Call(relative(0, 26))
        } else if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) {
            Self::Branch { target: relative(5, 19), offset_bits: 19 }
        } else if is(0x7e00_0000, 0x3600_0000) {
            Self::Branch { target: relative(5, 14), offset_bits: 14 }
        } else if is(0xfe00_0000, 0xd600_0000) {
            if field(word, 21, 3) == 1 { Self::IndirectCall } else { Self::Leave }
        } else if is(0xff00_0000, 0xd400_0000) || word >> 16 == 0 {
            Self::Exception
        } else {
            Self::decode_load(word).unwrap_or(Self::Other)
        }
    }

    /// Only loads of 8 and 16 bytes can be of pointers.
    fn decode_load(word: u32) -> Option<Self> {
        let (first, base, second) = (field(word, 0, 5), field(word, 5, 5), field(word, 10, 5));
        let (to, scale) = match word & 0xfec0_0000 {
            0xf840_0000 => ([Some(first), None], 8),
            0xfc40_0000 => ([None; 2], 8),
            0x3cc0_0000 => ([None; 2], 16),
            0xa840_0000 | 0xa8c0_0000 => ([Some(first), Some(second)], 8),
            0xac40_0000 | 0xacc0_0000 => ([None; 2], 16),
            _ => return None,
        };
        let (offset, indexing) = if field(word, 28, 1) == 0 {
            (scale * signed(field(word, 15, 7), 7), field(word, 23, 2))
        } else if field(word, 24, 1) == 1 {
            (scale * i64::from(field(word, 10, 12)), 0)
        } else if field(word, 21, 1) == 0 {
            (signed(field(word, 12, 9), 9), field(word, 10, 2))
        } else {
            return None;
        };
        const ADDS_AFTERWARDS: u32 = 1;
        let offset = if indexing == ADDS_AFTERWARDS { 0 } else { offset };
        Some(Self::Load { to, base, offset, changes_base: indexing % 2 == 1 })
    }
}

#[cfg(test)]
pub mod tests {
    use super::Instruction::*;
    use super::*;
    use crate::remote::memory::Snapshot;

    pub fn code(start: u64, words: &[u32]) -> Snapshot {
        Snapshot { start, bytes: words.iter().flat_map(|word| word.to_le_bytes()).collect() }
    }

    /// The words are from GNU's assembler.
    #[test]
    fn each_kind_is_decoded() {
        let load = |to, offset, changes_base| Load { to, base: 1, offset, changes_base };
        for (word, expected) in [
            (0xb000_0001, Set { to: 1, value: 0x11000 }), // adrp x1, one page on
            (0x10ff_ffc2, Set { to: 2, value: 0x1001c }), // adr x2, .-8
            (0xd280_1168, Set { to: 8, value: 139 }),     // mov x8, #139
            (0xd11d_0000, Add { to: 0, from: 0, amount: -0x740 }), // sub x0, x0, #0x740
            (0xaa07_03e6, Add { to: 6, from: 7, amount: 0 }), // mov x6, x7
            (0xf940_0820, load([Some(0), None], 16, false)), // ldr x0, [x1, #16]
            (0xf85f_8020, load([Some(0), None], -8, false)), // ldur x0, [x1, #-8]
            (0xf840_8420, load([Some(0), None], 0, true)), // ldr x0, [x1], #8
            (0xa941_0820, load([Some(0), Some(2)], 16, false)), // ldp x0, x2, [x1, #16]
            (0x3dc0_0820, load([None; 2], 32, false)),    // ldr q0, [x1, #32]
            (0x5800_0043, LoadLiteral { address: 0x1002c }), // ldr x3, .+8
            (0x17ff_ffff, Jump(0x10020)),                 // b .-4
            (0x9400_0002, Call(0x1002c)),                 // bl .+8
            (0xb400_0040, Branch { target: 0x1002c, offset_bits: 19 }), // cbz x0, .+8
            (0x3617_ffe0, Branch { target: 0x10020, offset_bits: 14 }), // tbz w0, #2, .-4
            (0xd63f_0020, IndirectCall),                  // blr x1
            (0xd65f_03c0, Leave),                         // ret
            (SYSTEM_CALL, Exception),
            (0xa9be_7bfd, Other), // stp x29, x30, [sp, #-32]!
        ] {
            assert_eq!(Instruction::decode(0x10024, word), expected, "{word:x}");
        }
    }
}
