//! Code objects: their names, files and line tables.

use super::Runtime;
use super::layout::Layout;
use super::layout::fixed::string_state;
use super::lines::Lines;
use crate::remote::Memory;
use crate::remote::memory::word;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

pub const LONGEST_STRING: u64 = 4096;
const LONGEST_LINE_TABLE: u64 = 8 << 20;
const MOST_CACHED: usize = 1 << 15;
/// Holds every field that we read of a code object.
const HEADER: usize = 256;

/// Two functions are the same object exactly if they are equal.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: String,
    pub is_qualified: bool,
    pub file: String,
    pub first_line: u32,
}

/// The fields that a code object was read from. A freed one's address is soon another's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CodeIdentity(pub [u64; 5]);

impl CodeIdentity {
    pub fn offsets(layout: &Layout) -> [u64; 5] {
        [layout.code_name, layout.code_file, layout.code_line_table, layout.code_first_line, layout.bytes_length]
    }
}

pub struct Code {
    pub function: Arc<Function>,
    pub lines: Lines,
    /// `None` for code made by `exec`, which in a loop tends to get all its predecessor's addresses.
    identity: Option<CodeIdentity>,
}

#[derive(Default)]
pub struct CodeCache {
    by_address: FxHashMap<u64, Code>,
    functions: FxHashSet<Arc<Function>>,
}

impl CodeCache {
    /// `None` if there is no code object at `address`.
    pub fn get(&mut self, memory: &impl Memory, runtime: &Runtime, address: u64) -> Option<&Code> {
        let layout = &runtime.layout;
        let mut header = [0; HEADER];
        memory.read_some(address, &mut header);
        if word(&header, layout.object_type) != runtime.code_type {
            return None;
        }
        let identity = CodeIdentity(CodeIdentity::offsets(layout).map(|offset| word(&header, offset)));
        if self.identity_of(address) != Some(identity) {
            let CodeIdentity([name, file, table, first_line, _]) = identity;
            let first_line = first_line as u32;
            if self.by_address.len() > MOST_CACHED {
                self.by_address.clear();
            }
            let (name, file) = (read_string(memory, layout, name)?, read_string(memory, layout, file)?);
            let function = self.intern(Function { name, is_qualified: layout.name_is_qualified, file, first_line });
            let lines = Lines::decode(layout.line_table, &read_bytes(memory, layout, table)?, first_line);
            let identity = (function.file != "<string>").then_some(identity);
            self.by_address.insert(address, Code { function, lines, identity });
        }
        self.by_address.get(&address)
    }

    /// As `get` last gave it.
    pub fn cached(&self, address: u64) -> Option<&Code> {
        self.by_address.get(&address)
    }

    pub fn identity_of(&self, address: u64) -> Option<CodeIdentity> {
        self.by_address.get(&address)?.identity
    }

    fn intern(&mut self, function: Function) -> Arc<Function> {
        self.functions.get(&function).cloned().unwrap_or_else(|| {
            let function = Arc::new(function);
            self.functions.insert(function.clone());
            function
        })
    }
}

fn read_bytes(memory: &impl Memory, layout: &Layout, object: u64) -> Option<Vec<u8>> {
    let length = memory.read_field(object, layout.bytes_length).ok().filter(|&length| length <= LONGEST_LINE_TABLE)?;
    memory.read_vec(object.wrapping_add(layout.bytes_data), length as usize).ok()
}

pub fn read_string(memory: &impl Memory, layout: &Layout, object: u64) -> Option<String> {
    let length = memory.read_field(object, layout.string_length).ok()?.min(LONGEST_STRING) as usize;
    let state = memory.read_field(object, layout.string_state).ok()? >> layout.string_kind_bit;
    let width = (state & string_state::WIDTH) as usize;
    if !matches!(width, 1 | 2 | 4) {
        return None;
    }
    let is_compact = state & string_state::IS_COMPACT != 0;
    let is_ascii = state & string_state::IS_ASCII != 0;
    let data = match (is_compact, is_ascii) {
        (true, true) => object.wrapping_add(layout.string_ascii_data),
        (true, false) => object.wrapping_add(layout.string_wide_data),
        (false, _) => memory.read_field(object, layout.string_wide_data).ok()?,
    };
    let bytes = memory.read_vec(data, length * width).ok()?;
    let character =
        |unit: &[u8]| char::from_u32(unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte)));
    Some(bytes.chunks(width).map(|unit| character(unit).unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
}
