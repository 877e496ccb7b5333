//! Walks a native stack from the innermost frame outwards.

use super::tables::{Rule, Tables};
use crate::arch::FrameRegisters;
use crate::remote::Memory;
use crate::remote::modules::{Module, Modules};
use rustc_hash::FxHashMap;
use std::sync::Arc;

const MOST_FRAMES: usize = 8192;
const MOST_RULES: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NativeFrame {
    /// An address inside the instruction that is running: a call's last byte, not its return address.
    pub address: u64,
    /// The start of the function, where unwind tables cover it.
    pub function: Option<u64>,
    /// The frame's part of the stack starts here, and reaches up to its caller's.
    pub sp: u64,
    /// A signal or a fault stopped this frame. Any frames inside it are a handler's.
    pub interrupted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    ThreadStart,
    /// Code without unwind tables, in which the frame pointer led nowhere.
    NoTables,
    /// The stack is deeper than what was copied, or damaged.
    Cut,
}

pub struct Unwinder {
    modules: Modules,
    tables: FxHashMap<u32, Option<Tables>>,
    /// By address in the process, with the module's load bias.
    rules: FxHashMap<u64, Option<(Rule, u64)>>,
    guess: Rule,
}

impl Unwinder {
    pub fn new(modules: Modules) -> Self {
        let guess = Rule::by_frame_pointer(modules.architecture().unwind_conventions());
        Self { modules, tables: FxHashMap::default(), rules: FxHashMap::default(), guess }
    }

    pub fn modules(&self) -> &Modules {
        &self.modules
    }

    pub fn set_modules(&mut self, modules: Modules) {
        let id = |module: Option<&Arc<Module>>| module.map(|module| module.id);
        self.rules.retain(|&address, _| id(self.modules.find(address)) == id(modules.find(address)));
        self.modules = modules;
    }

    pub fn walk(&mut self, registers: FrameRegisters, stack: &impl Memory) -> (Vec<NativeFrame>, End) {
        self.walk_with(registers, stack, |_| {})
    }

    /// `visit` is shown the registers of each frame.
    pub fn walk_with(
        &mut self,
        mut registers: FrameRegisters,
        stack: &impl Memory,
        mut visit: impl FnMut(&FrameRegisters),
    ) -> (Vec<NativeFrame>, End) {
        if self.rules.len() > MOST_RULES {
            self.rules.clear();
        }
        let mut frames = Vec::new();
        let mut interrupted = registers.interrupted;
        while frames.len() < MOST_FRAMES {
            let address = registers.pc().wrapping_sub(u64::from(!interrupted));
            let found =
                self.rules.entry(address).or_insert_with(|| find_rule(&self.modules, &mut self.tables, address));
            let function = found.as_ref().map(|(rule, bias)| rule.function.wrapping_add(*bias));
            // A signal trampoline is returned to, but was never called.
            let address =
                if found.as_ref().is_some_and(|(rule, _)| rule.is_signal_frame) { registers.pc() } else { address };
            frames.push(NativeFrame { address, function, sp: registers.sp(), interrupted });
            visit(&registers);

            let rule = found.as_ref().map_or(&self.guess, |(rule, _)| rule);
            if rule.is_outermost {
                return (frames, End::ThreadStart);
            }
            // Only a signal may lead to another stack, and so to a lower address. Only an interrupted function can
            // have taken no stack.
            let is_further_out = |caller: &FrameRegisters| {
                rule.is_signal_frame || caller.sp() > registers.sp() || (interrupted && caller.sp() == registers.sp())
            };
            let caller = rule.caller(&registers, stack).filter(is_further_out);
            registers = match caller {
                Some(caller) if caller.pc() != 0 => caller,
                Some(_) if function.is_some() => return (frames, End::ThreadStart),
                _ if function.is_some() => return (frames, End::Cut),
                _ => return (frames, End::NoTables),
            };
            interrupted = rule.is_signal_frame;
        }
        (frames, End::Cut)
    }
}

fn find_rule(modules: &Modules, tables: &mut FxHashMap<u32, Option<Tables>>, address: u64) -> Option<(Rule, u64)> {
    let module = modules.find(address)?;
    let image = module.image()?;
    let conventions = modules.architecture().unwind_conventions();
    let linked = address.wrapping_sub(image.bias);
    let rule = Rule::of_signal_trampoline(&image.elf, conventions, linked).or_else(|| {
        tables.entry(module.id).or_insert_with(|| Tables::of(&image.elf)).as_ref()?.rule(
            &image.elf,
            conventions,
            linked,
        )
    });
    Some((rule?, image.bias))
}
