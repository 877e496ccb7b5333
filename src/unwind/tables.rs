//! One file's `.eh_frame`, boiled down to the rule for one address.

use crate::arch::{FrameRegisters, SignalTrampoline, UnwindConventions};
use crate::remote::Memory;
use crate::remote::modules::elf::Elf;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice, EvaluationResult,
    FrameDescriptionEntry, LittleEndian, Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value,
};
use object::{Object, ObjectSection};
use std::ops::Range;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

const EXPRESSION_STEPS: u32 = 200;

/// Holds only addresses, so each call takes the file that it was made from.
pub struct Tables {
    eh_frame: u64,
    index: Index,
}

enum Index {
    /// The address of the linker's search table.
    Header(u64),
    /// Static programs may have none: each function's start and the offset of its entry, sorted.
    Built(Vec<(u64, usize)>),
}

/// How to get from a function's registers to its caller's.
pub struct Rule {
    /// The linked address at which the function starts.
    pub function: u64,
    pub is_signal_frame: bool,
    /// The function says that it has no caller.
    pub is_outermost: bool,
    frame_address: FrameAddress,
    saved: Vec<(Register, SavedRegister)>,
}

enum FrameAddress {
    Register(Register, i64),
    Computed(Box<[u8]>),
}

enum SavedRegister {
    Lost,
    At(i64),
    Is(i64),
    In(Register),
    AtComputed(Box<[u8]>),
    IsComputed(Box<[u8]>),
}

impl Tables {
    pub fn of(elf: &Elf) -> Option<Self> {
        let from_header = || {
            let address = elf.eh_frame_hdr_address()?;
            let bases = BaseAddresses::default().set_eh_frame_hdr(address);
            let header =
                EhFrameHdr::new(elf.bytes_at(address)?, LittleEndian).parse(&bases, elf.pointer_width()).ok()?;
            header.table()?;
            Some(Self { eh_frame: header.eh_frame_ptr().direct().ok()?, index: Index::Header(address) })
        };
        from_header().or_else(|| Self::build_index(elf))
    }

    fn build_index(elf: &Elf) -> Option<Self> {
        let file = elf.sections()?;
        let section = file.section_by_name(".eh_frame")?;
        let bases = BaseAddresses::default().set_eh_frame(section.address());
        let eh_frame = EhFrame::new(section.data().ok()?, LittleEndian);
        let mut entries = eh_frame.entries(&bases);
        let mut index = Vec::new();
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry {
                index.extend(partial.parse(EhFrame::cie_from_offset).map(|fde| (fde.initial_address(), fde.offset())));
            }
        }
        index.sort_unstable();
        Some(Self { eh_frame: section.address(), index: Index::Built(index) })
    }

    fn entry<'a>(
        &self,
        elf: &'a Elf,
        address: u64,
    ) -> Option<(EhFrame<Bytes<'a>>, BaseAddresses, FrameDescriptionEntry<Bytes<'a>>)> {
        let eh_frame = EhFrame::new(elf.bytes_at(self.eh_frame)?, LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(self.eh_frame);
        let offset = match &self.index {
            Index::Header(at) => {
                let bases = bases.clone().set_eh_frame_hdr(*at);
                let header =
                    EhFrameHdr::new(elf.bytes_at(*at)?, LittleEndian).parse(&bases, elf.pointer_width()).ok()?;
                header.table()?.lookup(address, &bases).ok()?.direct().ok()?.checked_sub(self.eh_frame)? as usize
            }
            Index::Built(index) => index[index.partition_point(|&(start, _)| start <= address).checked_sub(1)?].1,
        };
        let entry = eh_frame.fde_from_offset(&bases, EhFrameOffset(offset), EhFrame::cie_from_offset).ok()?;
        entry.contains(address).then_some((eh_frame, bases, entry))
    }

    /// The extent of the function around a linked address. It needs no symbols.
    pub fn function(&self, elf: &Elf, address: u64) -> Option<Range<u64>> {
        self.entry(elf, address).map(|(_, _, entry)| entry.initial_address()..entry.end_address())
    }

    pub fn rule(&self, elf: &Elf, conventions: &UnwindConventions, address: u64) -> Option<Rule> {
        let (mut eh_frame, bases, entry) = self.entry(elf, address)?;
        eh_frame.set_vendor(conventions.vendor);
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&eh_frame, &bases, &mut context, address).ok()?;
        let copy = |expression: &UnwindExpression<usize>| Some(expression.get(&eh_frame).ok()?.0.slice().into());
        let saved = row.registers().filter_map(|(register, rule)| {
            let saved = match rule {
                RegisterRule::SameValue => return None,
                RegisterRule::Offset(offset) => SavedRegister::At(*offset),
                RegisterRule::ValOffset(offset) => SavedRegister::Is(*offset),
                RegisterRule::Register(other) => SavedRegister::In(*other),
                RegisterRule::Expression(expression) => {
                    copy(expression).map_or(SavedRegister::Lost, SavedRegister::AtComputed)
                }
                RegisterRule::ValExpression(expression) => {
                    copy(expression).map_or(SavedRegister::Lost, SavedRegister::IsComputed)
                }
                _ => SavedRegister::Lost,
            };
            Some((*register, saved))
        });
        Some(Rule {
            function: entry.initial_address(),
            is_signal_frame: entry.is_signal_trampoline(),
            is_outermost: match row.register(conventions.return_address) {
                None => conventions.return_address == conventions.pc,
                Some(rule) => rule == RegisterRule::Undefined,
            },
            frame_address: match row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => FrameAddress::Register(*register, *offset),
                CfaRule::Expression(expression) => FrameAddress::Computed(copy(expression)?),
            },
            saved: saved.collect(),
        })
    }
}

impl Rule {
    /// What holds in code that keeps a frame pointer.
    pub fn by_frame_pointer(conventions: &UnwindConventions) -> Self {
        Self {
            function: 0,
            is_signal_frame: false,
            is_outermost: false,
            frame_address: FrameAddress::Register(conventions.fp, conventions.caller_sp_from_fp),
            saved: vec![
                (conventions.return_address, SavedRegister::At(conventions.saved_return_offset)),
                (conventions.fp, SavedRegister::At(conventions.saved_fp_offset)),
            ],
        }
    }

    /// `None` unless the linked address is in a signal trampoline without tables, or in the byte before one.
    pub fn of_signal_trampoline(elf: &Elf, conventions: &UnwindConventions, address: u64) -> Option<Self> {
        let SignalTrampoline { code, registers_at } = conventions.signal_trampoline.as_ref()?;
        let mut starts = (0..=code.len() as u64).map(|back| address.wrapping_add(1).wrapping_sub(back));
        let function = starts.find(|&start| elf.bytes_at(start).is_some_and(|bytes| bytes.starts_with(code)))?;
        let saved = |number| (Register(number), SavedRegister::At(8 * i64::from(number)));
        Some(Self {
            function,
            is_signal_frame: true,
            is_outermost: false,
            frame_address: FrameAddress::Register(conventions.sp, *registers_at),
            saved: (0..=conventions.pc.0).map(saved).collect(),
        })
    }

    pub fn caller(&self, registers: &FrameRegisters, stack: &impl Memory) -> Option<FrameRegisters> {
        let frame = match &self.frame_address {
            FrameAddress::Register(register, offset) => registers.get(*register)?.wrapping_add_signed(*offset),
            FrameAddress::Computed(code) => evaluate(code, None, registers, stack)?,
        };
        let compute = |code| evaluate(code, Some(frame), registers, stack);
        let conventions = registers.conventions();
        let mut caller = *registers;
        caller.set(conventions.sp, Some(frame));
        caller.set(conventions.pc, None);
        for (register, saved) in &self.saved {
            let value = match saved {
                SavedRegister::Lost => None,
                SavedRegister::At(offset) => stack.read_u64(frame.wrapping_add_signed(*offset)).ok(),
                SavedRegister::Is(offset) => Some(frame.wrapping_add_signed(*offset)),
                SavedRegister::In(other) => registers.get(*other),
                SavedRegister::AtComputed(code) => compute(code).and_then(|at| stack.read_u64(at).ok()),
                SavedRegister::IsComputed(code) => compute(code),
            };
            caller.set(*register, value);
        }
        let pc = caller.get(conventions.pc).or(caller.get(conventions.return_address))?;
        caller.set(conventions.pc, Some(pc & conventions.code_address_mask));
        Some(caller)
    }
}

fn evaluate(code: &[u8], first: Option<u64>, registers: &FrameRegisters, stack: &impl Memory) -> Option<u64> {
    let encoding = gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation = gimli::Expression(Bytes::new(code, LittleEndian)).evaluation(encoding);
    evaluation.set_max_iterations(EXPRESSION_STEPS);
    if let Some(value) = first {
        evaluation.set_initial_value(value);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => {
                evaluation.resume_with_register(Value::Generic(registers.get(register)?))
            }
            EvaluationResult::RequiresMemory { address, size, .. } => {
                let mut bytes = [0; 8];
                stack.read_exact(address, bytes.get_mut(..size.into())?).ok()?;
                evaluation.resume_with_memory(Value::Generic(u64::from_le_bytes(bytes)))
            }
            _ => return None,
        };
    }
    match evaluation.as_result().first()?.location {
        gimli::Location::Address { address } => Some(address),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::{Architecture, registers_from_probe};
    use crate::remote::memory::Snapshot;
    use crate::testing::{damage, libc_bytes};
    use proptest::prelude::*;

    fn table_bytes() -> Range<usize> {
        let start = Elf::parse(libc_bytes(), 0).unwrap().eh_frame_hdr_address().unwrap() as usize;
        start..start + 40_000
    }

    #[test]
    fn a_built_index_finds_what_the_linkers_does() {
        let libc = Elf::parse(libc_bytes(), 0).unwrap();
        let malloc = libc.export("malloc").unwrap();
        for tables in [Tables::of(&libc).unwrap(), Tables::build_index(&libc).unwrap()] {
            assert_eq!(tables.function(&libc, malloc.address + 9), Some(malloc.address..malloc.address + malloc.size));
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn damaged_tables_give_rules_only_for_the_function_asked_about(
            bytes in damage(libc_bytes(), table_bytes()),
            stack in prop::collection::vec(any::<u8>(), 0..400),
        ) {
            let libc = Elf::parse(bytes, 0).unwrap();
            let Some(tables) = Tables::of(&libc) else { return Ok(()) };
            let stack = Snapshot { start: 0x1000, bytes: stack };
            for address in (0x28000..0x48000).step_by(499) {
                if let Some(rule) = tables.rule(&libc, Architecture::HOST.unwind_conventions(), address) {
                    rule.caller(&registers_from_probe([0x1000; _]), &stack);
                    prop_assert!(rule.function <= address);
                }
            }
        }

        #[test]
        fn any_expression_ends(code in prop::collection::vec(any::<u8>(), 0..30)) {
            let run = || evaluate(&code, Some(1), &registers_from_probe([8; _]), &Snapshot { start: 0, bytes: vec![1; 64] });
            prop_assert_eq!(run(), run());
        }
    }
}
