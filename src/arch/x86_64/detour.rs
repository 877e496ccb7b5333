//! Makes room for a jump at the start of an x86-64 function, by moving its first instructions elsewhere.

use crate::arch::PageSize;
use crate::arch::relocation::{Declined, Move, Relocated};
use crate::remote::Memory;
use crate::remote::modules::elf::Symbol;
use iced_x86::{
    BlockEncoder, BlockEncoderOptions, Code, Decoder, DecoderOptions, FlowControl, IcedError, Instruction,
    InstructionBlock, MemoryOperand, Mnemonic, Register,
};

pub const JUMP_SIZE: usize = 5;
/// A trampoline page must be this near to its module. A jump or a displaced instruction reaches 2 GiB, and the rest
/// of that is left for the module's own size.
pub const REACH: u64 = 1 << 30;
const NEAR_JUMP: u8 = 0xe9;
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const LONGEST_FUNCTION: u64 = 1 << 18;

#[derive(Clone, Debug)]
pub struct Detour {
    /// Where the jump goes.
    pub at: u64,
    pub original: [u8; JUMP_SIZE],
    displaced: Vec<Instruction>,
}

impl Detour {
    pub fn plan(memory: &impl Memory, function: Symbol) -> Result<Self, Declined> {
        let size = function.size.min(LONGEST_FUNCTION) as usize;
        let mut code = memory.read_up_to(function.address, size + 32);
        let skipped = if code.starts_with(&ENDBR64) { ENDBR64.len() } else { 0 };
        code.drain(..skipped);
        let at = function.address + skipped as u64;
        let original = *code.first_chunk::<JUMP_SIZE>().ok_or("its code cannot be read")?;
        let page = PageSize::of_host();
        if page.offset(at) + JUMP_SIZE as u64 > page.bytes() {
            return Err("it starts at the very end of a page");
        }
        if matches!(original, [NEAR_JUMP, ..] | [0xff, 0x25, ..]) && size > 16 {
            return Err("another tool has patched it");
        }

        let decode = |code| Decoder::with_ip(64, code, at, DecoderOptions::NONE).into_iter();
        let mut displaced: Vec<Instruction> = Vec::new();
        for instruction in decode(&code).take_while(|instruction| instruction.ip() < at + JUMP_SIZE as u64) {
            if displaced.last().is_some_and(ends_flow) {
                // The jump may cover padding, up to the aligned address at which the next function could start.
                let is_padding = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
                if is_padding && instruction.ip() % 16 != 0 {
                    continue;
                }
                return Err("it is shorter than a jump");
            }
            match instruction.flow_control() {
                FlowControl::Interrupt => return Err("a debugger has a breakpoint there"),
                FlowControl::Call if instruction.is_call_near() => displaced.push(instruction),
                // These could return into the bytes that we replace.
                FlowControl::Call | FlowControl::IndirectCall => {
                    return Err("it begins with a system call or an indirect call");
                }
                FlowControl::Exception | FlowControl::XbeginXabortXend => return Err("its first bytes are not code"),
                _ => displaced.push(instruction),
            }
        }
        let body = &code[..size.saturating_sub(skipped).min(code.len())];
        let replaced = at + 1..at + JUMP_SIZE as u64;
        if decode(body).any(|instruction| replaced.contains(&instruction.near_branch_target())) {
            return Err("it branches into its own first bytes");
        }
        Ok(Self { at, original, displaced })
    }

    /// The bytes that lead to a probe. `None` if it is out of reach.
    pub fn jump_to(&self, entry: u64) -> Option<[u8; JUMP_SIZE]> {
        near_jump(self.at, entry)
    }

    /// The displaced instructions and the jump back, encoded to run at `address`.
    pub fn relocate(&self, address: u64) -> Result<Relocated, Declined> {
        const UNMOVABLE: Declined = "its first instructions cannot be moved";
        let mut instructions = self.displaced.clone();
        let last = instructions.pop().ok_or(UNMOVABLE)?;
        instructions.extend(with_jump_back(last).map_err(|_| UNMOVABLE)?);
        let block = InstructionBlock::new(&instructions, address);
        let encoded = BlockEncoder::encode(64, block, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)
            .map_err(|_| UNMOVABLE)?;
        let mut moves = Vec::new();
        for (old, offset) in self.displaced.iter().zip(encoded.new_instruction_offsets).skip(1) {
            // The encoder gives no offset for an instruction that it has had to rewrite.
            if offset == u32::MAX {
                return Err(UNMOVABLE);
            }
            moves.push(Move { from: old.ip(), to: address + u64::from(offset) });
        }
        Ok(Relocated { code: encoded.code_buffer, moves })
    }
}

/// The last displaced instruction, followed by what leads back into its function.
fn with_jump_back(last: Instruction) -> Result<Vec<Instruction>, IcedError> {
    let jump = |to| Instruction::with_branch(Code::Jmp_rel32_64, to);
    let next = last.next_ip();
    Ok(if last.is_call_near() {
        // The callee must find the function's own return address, for which there are unwind tables.
        let upper_half = MemoryOperand::with_base_displ(Register::RSP, 4);
        let push = Instruction::with1(Code::Pushq_imm32, next as i32)?;
        vec![
            push,
            Instruction::with2(Code::Mov_rm32_imm32, upper_half, (next >> 32) as u32)?,
            jump(last.near_branch_target())?,
        ]
    } else if ends_flow(&last) {
        vec![last]
    } else {
        vec![last, jump(next)?]
    })
}

/// Where a function may go without leaving a frame: the targets of its jumps, and the pointers that it loads.
pub fn tail_calls(memory: &impl Memory, function: Symbol) -> Vec<u64> {
    let decode = |symbol: Symbol| -> Vec<Instruction> {
        let code = memory.read_up_to(symbol.address, symbol.size.min(LONGEST_FUNCTION) as usize);
        Decoder::with_ip(64, &code, symbol.address, DecoderOptions::NONE).into_iter().collect()
    };
    let loaded = |instruction: &Instruction| {
        let loads =
            instruction.is_ip_rel_memory_operand() && matches!(instruction.mnemonic(), Mnemonic::Jmp | Mnemonic::Mov);
        if loads { memory.read_u64(instruction.ip_rel_memory_address()).ok() } else { None }
    };
    let mut targets = Vec::new();
    for instruction in decode(function) {
        targets.extend(loaded(&instruction));
        let target = instruction.near_branch_target();
        if target == 0 || instruction.is_call_near() || function.range().contains(&target) {
            continue;
        }
        targets.push(target);
        // It may be a stub of the procedure linkage table.
        let stub = decode(Symbol { address: target, size: 16 });
        if let Some(first) = stub.iter().find(|first| first.mnemonic() != Mnemonic::Endbr64)
            && first.mnemonic() == Mnemonic::Jmp
        {
            targets.extend(loaded(first));
        }
    }
    targets
}

fn ends_flow(instruction: &Instruction) -> bool {
    use FlowControl::{IndirectBranch, Return, UnconditionalBranch};
    matches!(instruction.flow_control(), Return | UnconditionalBranch | IndirectBranch)
}

/// `None` if `to` is out of reach.
fn near_jump(from: u64, to: u64) -> Option<[u8; JUMP_SIZE]> {
    let [a, b, c, d] = i32::try_from(to.wrapping_sub(from + JUMP_SIZE as u64) as i64).ok()?.to_le_bytes();
    Some([NEAR_JUMP, a, b, c, d])
}

/// Where the bytes at this address lead, if they are what `near_jump` makes.
pub fn jump_target(at: u64, [opcode, distance @ ..]: [u8; JUMP_SIZE]) -> Option<u64> {
    let target = (at + JUMP_SIZE as u64).wrapping_add_signed(i32::from_le_bytes(distance).into());
    (opcode == NEAR_JUMP).then_some(target)
}

/// A jump over any distance.
pub fn jump(from: u64, to: u64) -> Vec<u8> {
    const JUMP_THROUGH_NEXT_WORD: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
    match near_jump(from, to) {
        Some(jump) => jump.to_vec(),
        None => [JUMP_THROUGH_NEXT_WORD.as_slice(), &to.to_le_bytes()].concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::memory::Snapshot;
    use proptest::prelude::*;

    fn plan(code: &[u8], size: u64) -> Result<Detour, Declined> {
        Detour::plan(&Snapshot { start: 0x1000, bytes: code.to_vec() }, Symbol { address: 0x1000, size })
    }

    #[test]
    fn a_short_branch_is_widened_and_the_inner_boundary_follows() {
        // endbr64; test rdi, rdi; je +2; nop; nop; ret
        let detour = plan(&[0xf3, 0x0f, 0x1e, 0xfa, 0x48, 0x85, 0xff, 0x74, 0x02, 0x90, 0x90, 0xc3], 12).unwrap();
        let moved = detour.relocate(0x9000).unwrap();
        assert_eq!((detour.at, moved.moves), (0x1004, vec![Move { from: 0x1007, to: 0x9003 }]));
        let decoder = Decoder::with_ip(64, &moved.code, 0x9000, DecoderOptions::NONE);
        assert_eq!(decoder.into_iter().map(|i| i.near_branch_target()).collect::<Vec<_>>(), [0, 0x100b, 0x1009]);
    }

    #[test]
    fn unsafe_entry_points_are_declined() {
        assert!(plan(&[0xc3, 0x90, 0x90, 0x90, 0x90], 1).is_ok());
        assert_eq!(plan(&[0xc3, 0x55, 0x55, 0x55, 0x55], 1).unwrap_err(), "it is shorter than a jump");
        assert_eq!(plan(&[0xcc, 0x55, 0x55, 0x55, 0x55], 5).unwrap_err(), "a debugger has a breakpoint there");
        assert_eq!(
            plan(&[0x55, 0x0f, 0x05, 0x55, 0x55], 5).unwrap_err(),
            "it begins with a system call or an indirect call"
        );
        assert_eq!(plan(&[0xe9, 0, 0, 0, 0, 0x55], 99).unwrap_err(), "another tool has patched it");
        let looping = [0x55, 0x53, 0x50, 0x51, 0x52, 0xeb, 0xfa];
        assert_eq!(plan(&looping, 7).unwrap_err(), "it branches into its own first bytes");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_code_is_declined_or_moved_from_inside_the_jump(code in prop::collection::vec(any::<u8>(), 0..40), size in 0..60u64) {
            if let Ok(moved) = plan(&code, size).and_then(|detour| detour.relocate(0x9000)) {
                prop_assert!(moved.moves.iter().all(|it| (0x1001..0x1009).contains(&it.from) && it.to > 0x9000));
            }
        }
    }
}
