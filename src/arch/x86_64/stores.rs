//! Tells what the instruction that set off a watchpoint has written. The trap comes after it, and gives no value.

use super::unwinding::PERF_REGISTER_COUNT;
use crate::arch::Store;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

/// This much code before the trap is enough for decoding to fall into step with the instructions.
pub const CODE_BEFORE_STORE: usize = 48;

pub const WATCHPOINT_REFUSAL: Option<&str> = None;

/// `code` ends where the thread is now. Only the low half of the word is told.
pub fn last_store(code: &[u8], registers: &[u64; PERF_REGISTER_COUNT]) -> Store {
    let Some(instruction) = (0..code.len()).find_map(|start| last_instruction(&code[start..])) else {
        return Store::Unknown;
    };
    if instruction.op0_kind() != OpKind::Memory {
        return Store::Unknown;
    }
    if instruction.has_op_mask() {
        return Store::Masked;
    }
    let source = match instruction.op1_kind() {
        OpKind::Register => value_of(instruction.op1_register(), registers),
        _ => instruction.try_immediate(1).ok(),
    };
    match (instruction.mnemonic(), source) {
        (Mnemonic::Inc, _) => Store::Adds(1),
        (Mnemonic::Dec, _) => Store::Adds(-1),
        (Mnemonic::Add, Some(value)) => Store::Adds(value as i32),
        (Mnemonic::Sub, Some(value)) => Store::Adds((value as i32).wrapping_neg()),
        (Mnemonic::Mov, Some(1)) if instruction.op1_kind() != OpKind::Register => Store::Initialises,
        (Mnemonic::Mov, Some(value)) => Store::Sets(value as u32),
        _ => Store::Unknown,
    }
}

/// `None` unless whole instructions fill the code exactly.
fn last_instruction(code: &[u8]) -> Option<Instruction> {
    let mut last = None;
    for instruction in Decoder::new(64, code, DecoderOptions::NONE) {
        if instruction.is_invalid() {
            return None;
        }
        last = Some(instruction);
    }
    last
}

fn value_of(register: Register, values: &[u64; PERF_REGISTER_COUNT]) -> Option<u64> {
    use Register::*;
    const KERNELS_ORDER: [Register; PERF_REGISTER_COUNT] =
        [RAX, RBX, RCX, RDX, RSI, RDI, RBP, RSP, RIP, R8, R9, R10, R11, R12, R13, R14, R15];
    KERNELS_ORDER.iter().position(|&known| known == register.full_register()).map(|index| values[index])
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn the_ways_in_which_compilers_change_a_count_are_understood() {
        let registers = std::array::from_fn(|index| 100 + index as u64);
        for (code, store) in [
            (&[0x48, 0x83, 0x00, 0x01][..], Store::Adds(1)), // add qword [rax], 1
            (&[0x48, 0x83, 0x2b, 0x01], Store::Adds(-1)),    // sub qword [rbx], 1
            (&[0x48, 0x83, 0x03, 0xff], Store::Adds(-1)),    // add qword [rbx], -1
            (&[0x49, 0xff, 0x0e], Store::Adds(-1)),          // dec qword [r14]
            (&[0x44, 0x89, 0x07], Store::Sets(109)),         // mov [rdi], r8d
            (&[0x48, 0xc7, 0x00, 1, 0, 0, 0], Store::Initialises), // mov qword [rax], 1
            (&[0x0f, 0x11, 0x00], Store::Unknown),           // movups [rax], xmm0
            (&[0x62, 0xe1, 0x7f, 0x49, 0x7f, 0x00], Store::Masked), // vmovdqu8 [rax]{k1}, zmm16
        ] {
            // The code starts in the middle of an instruction.
            let before = [0x89, 0xe5, 0x48, 0x8b, 0x43, 0x08, 0x48, 0x85, 0xc0];
            assert_eq!(last_store(&[&before, code].concat(), &registers), store, "{code:x?}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_store_is_found_after_any_bytes_and_some_padding(noise in prop::collection::vec(any::<u8>(), 0..24)) {
            let code = [&noise[..], &[0x90; 16], &[0x48, 0xff, 0x00]].concat();
            prop_assert_eq!(last_store(&code, &[0; PERF_REGISTER_COUNT]), Store::Adds(1));
        }
    }
}
