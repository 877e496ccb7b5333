//! Reads the Python frames of a thread that stands still.

use super::Runtime;
use super::code::{CodeCache, CodeIdentity, Function};
use super::layout::fixed::WORD;
use super::layout::fixed::frame::{FIRST_BYTECODE_COPY, FIRST_INTERNAL_OWNER, REFERENCE_TAGS};
use super::layout::{Nesting, Position};
use crate::remote::Memory;
use rustc_hash::FxHashMap;
use std::sync::Arc;

const MOST_FRAMES: usize = 4096;
const RECENT_CODES: usize = 32;
const MOST_THREADS: usize = 8192;
const MOST_INTERPRETERS: usize = 256;

#[derive(Clone, Debug)]
pub struct PythonFrame {
    pub address: u64,
    /// The address of its code object.
    pub code: u64,
    pub function: Arc<Function>,
    pub line: u32,
}

/// The Python frames that one native call of the evaluation function is running, innermost first.
#[derive(Clone, Debug, Default)]
pub struct Activation {
    /// An address in that call's native frame, from 3.11 on.
    pub anchor: Option<u64>,
    pub frames: Vec<PythonFrame>,
}

#[derive(Default)]
pub struct FrameReader {
    codes: CodeCache,
    /// From thread pointer to thread state.
    states: FxHashMap<u64, u64>,
    /// The code objects of the last thread that was read, those of hidden frames too.
    last_codes: Vec<u64>,
}

/// One walk over one thread's frames.
struct Walk<'a, M> {
    memory: &'a M,
    runtime: &'a Runtime,
    codes: &'a mut CodeCache,
    codes_met: &'a mut Vec<u64>,
    steps_left: usize,
    has_unread_code: bool,
}

impl FrameReader {
    /// Innermost first; empty for a thread that runs no Python. The flag says that outer frames are missing.
    pub fn read(&mut self, memory: &impl Memory, runtime: &Runtime, thread_pointer: u64) -> (Vec<Activation>, bool) {
        let states = self.thread_states(memory, runtime, thread_pointer);
        let (mut activations, is_cut) = self.walk(memory, runtime).threads(&states);
        if states.len() == 1 && !activations.is_empty() {
            self.states.insert(thread_pointer, states[0]);
        } else {
            self.states.remove(&thread_pointer);
        }
        if states.len() > 1 {
            // With subinterpreters one thread has several states, which the C stack puts in order.
            activations.sort_by_key(|activation| activation.anchor);
        }
        (activations, is_cut)
    }

    /// Reads from copies that a thread has made itself. `None` unless they have all frames, and all code is known.
    pub fn read_copies(&mut self, copies: &impl Memory, runtime: &Runtime, state: u64) -> Option<Vec<Activation>> {
        let mut walk = self.walk(copies, runtime);
        let (activations, is_cut) = walk.threads(&[state]);
        (!is_cut && !walk.has_unread_code).then_some(activations)
    }

    fn walk<'a, M>(&'a mut self, memory: &'a M, runtime: &'a Runtime) -> Walk<'a, M> {
        self.last_codes.clear();
        let Self { codes, last_codes: codes_met, .. } = self;
        Walk { memory, runtime, codes, codes_met, steps_left: MOST_FRAMES, has_unread_code: false }
    }

    /// The state in which a thread was last found to have frames, if it has only that one.
    pub fn only_state(&self, thread_pointer: u64) -> Option<u64> {
        self.states.get(&thread_pointer).copied()
    }

    /// The code objects of the last thread that was read, as far as they can be recognised again.
    pub fn last_codes(&self) -> impl Iterator<Item = (u64, CodeIdentity, &Function)> {
        self.last_codes.iter().filter_map(|&address| {
            Some((address, self.codes.identity_of(address)?, &*self.codes.cached(address)?.function))
        })
    }

    /// Every thread's pointer, oldest first.
    pub fn threads(memory: &impl Memory, runtime: &Runtime) -> Vec<u64> {
        let states = all_states(memory, runtime, interpreters(memory, runtime));
        let mut pointers: Vec<u64> = states.map(|state| runtime.thread_pointer(memory, state)).collect();
        let mut seen = rustc_hash::FxHashSet::default();
        pointers.reverse();
        pointers.retain(|&pointer| seen.insert(pointer));
        pointers
    }

    /// Notes where all threads' states are, so that reading each thread does not search their list again.
    pub fn of_all_threads(memory: &impl Memory, runtime: &Runtime) -> Self {
        let mut states = FxHashMap::default();
        let mut with_several = Vec::new();
        for state in all_states(memory, runtime, interpreters(memory, runtime)) {
            let thread_pointer = runtime.thread_pointer(memory, state);
            if states.insert(thread_pointer, state).is_some() {
                with_several.push(thread_pointer);
            }
        }
        for thread_pointer in with_several {
            states.remove(&thread_pointer);
        }
        Self { states, ..Self::default() }
    }

    /// The addresses of all threads' states.
    pub fn states(memory: &impl Memory, runtime: &Runtime) -> Vec<u64> {
        all_states(memory, runtime, interpreters(memory, runtime)).collect()
    }

    fn thread_states(&mut self, memory: &impl Memory, runtime: &Runtime, thread_pointer: u64) -> Vec<u64> {
        let layout = &runtime.layout;
        let pointer = |base, offset| memory.read_field(base, offset).ok().filter(|&pointer| pointer != 0);
        let is_ours = |state: &u64| thread_pointer != 0 && runtime.thread_pointer(memory, *state) == thread_pointer;
        let is_listed = |&state: &u64| match pointer(state, layout.thread_previous) {
            Some(previous) => pointer(previous, layout.thread_next) == Some(state),
            None => {
                pointer(state, layout.thread_interpreter).and_then(|at| pointer(at, layout.interpreter_threads))
                    == Some(state)
            }
        };
        let interpreters = interpreters(memory, runtime);
        let known = self.states.get(&thread_pointer).copied().filter(|_| interpreters.len() == 1);
        if let Some(state) = known.filter(|state| is_ours(state) && is_listed(state)) {
            return vec![state];
        }
        if self.states.len() > MOST_THREADS {
            self.states.clear();
        }
        all_states(memory, runtime, interpreters).filter(is_ours).collect()
    }
}

fn list(memory: &impl Memory, first: u64, next: u64) -> impl Iterator<Item = u64> {
    let unless_null = |item: u64| (item != 0).then_some(item);
    std::iter::successors(unless_null(first), move |&item| unless_null(memory.peek(item, next)))
}

pub fn interpreters(memory: &impl Memory, runtime: &Runtime) -> Vec<u64> {
    let first = memory.peek(runtime.address, runtime.layout.runtime_interpreters);
    list(memory, first, runtime.layout.interpreter_next).take(MOST_INTERPRETERS).collect()
}

fn all_states(memory: &impl Memory, runtime: &Runtime, interpreters: Vec<u64>) -> impl Iterator<Item = u64> {
    let threads = |at| list(memory, memory.peek(at, runtime.layout.interpreter_threads), runtime.layout.thread_next);
    interpreters.into_iter().flat_map(threads).take(MOST_THREADS)
}

impl<M: Memory> Walk<'_, M> {
    fn field(&self, base: u64, offset: u64) -> Option<u64> {
        self.memory.read_field(base, offset).ok()
    }

    fn step(&mut self) -> Option<()> {
        self.steps_left = self.steps_left.checked_sub(1)?;
        Some(())
    }

    /// The flag says that a chain has broken off.
    fn threads(&mut self, states: &[u64]) -> (Vec<Activation>, bool) {
        let mut activations = Vec::new();
        let mut is_cut = false;
        for &state in states {
            is_cut |= self.thread(state, &mut activations).is_none();
        }
        // Where activations are paired by counting, an unreadable one must keep its place.
        activations.retain(|it| !it.frames.is_empty() || self.runtime.layout.nesting == Nesting::OneToOne);
        (activations, is_cut)
    }

    /// `None` if the chain breaks off; what was read until then is in `found`.
    fn thread(&mut self, state: u64, found: &mut Vec<Activation>) -> Option<()> {
        let layout = &self.runtime.layout;
        let mut at = self.field(state, layout.thread_frame)?;
        if layout.nesting == Nesting::EntryFrames {
            found.push(Activation::default());
        }
        while at != 0 {
            self.step()?;
            at = match layout.nesting {
                Nesting::OneToOne => {
                    found.push(Activation { anchor: None, frames: self.frame(at).into_iter().collect() });
                    self.field(at, layout.frame_previous)?
                }
                Nesting::CFrames { current_frame, previous } => {
                    let outer = self.field(at, previous)?;
                    let end = if outer == 0 { 0 } else { self.field(outer, current_frame)? };
                    let mut frame = self.field(at, current_frame)?;
                    found.push(Activation { anchor: (outer != 0).then_some(at), frames: Vec::new() });
                    while frame != end && frame != 0 {
                        self.step()?;
                        found.last_mut()?.frames.extend(self.frame(frame));
                        frame = self.field(frame, layout.frame_previous)?;
                    }
                    outer
                }
                Nesting::EntryFrames => {
                    if self.is_internal(at) {
                        found.last_mut()?.anchor = Some(at);
                        found.push(Activation::default());
                    } else {
                        found.last_mut()?.frames.extend(self.frame(at));
                    }
                    self.field(at, layout.frame_previous)?
                }
            };
        }
        Some(())
    }

    fn is_internal(&self, frame: u64) -> bool {
        let owner =
            self.runtime.layout.frame_owner.and_then(|offset| self.memory.read_array(frame.wrapping_add(offset)).ok());
        owner.is_some_and(|[owner]| owner >= FIRST_INTERNAL_OWNER)
    }

    /// `None` for frames that `traceback` would not show either.
    fn frame(&mut self, frame: u64) -> Option<PythonFrame> {
        let layout = &self.runtime.layout;
        if self.is_internal(frame) {
            return None;
        }
        let address = self.field(frame, layout.frame_code)? & !REFERENCE_TAGS;
        let position = self.field(frame, layout.frame_position)?;
        let offset = match layout.position {
            Position::Bytes => position as u32,
            Position::Instructions => (position as u32).wrapping_mul(2),
            Position::Pointer { bytecode } => position
                .wrapping_sub(self.own_bytecode(frame, address).unwrap_or(address.wrapping_add(bytecode)))
                as u32,
        };
        // A model's layers run the same few functions again and again, and each check of one is a system call.
        let is_checked = self.codes_met.iter().rev().take(RECENT_CODES).any(|&met| met == address);
        let code =
            if is_checked { self.codes.cached(address) } else { self.codes.get(self.memory, self.runtime, address) };
        if code.is_some() && !is_checked {
            self.codes_met.push(address);
        }
        self.has_unread_code |= code.is_none();
        let code = code?;
        // From 3.13, a specialised call of a class returns through this shim, which has no file of its own.
        if code.function.name == "__init__" && code.function.file == "__init__" {
            return None;
        }
        // Before its first instruction a frame's position is negative. In `co_lnotab` that would match the last line.
        let line = code.lines.at(offset).filter(|_| offset as i32 >= 0).unwrap_or(code.function.first_line);
        Some(PythonFrame { address: frame, code: address, function: code.function.clone(), line })
    }

    fn own_bytecode(&self, frame: u64, code: u64) -> Option<u64> {
        let copies = self.runtime.layout.bytecode_copies?;
        let index = u64::from(self.field(frame, copies.frame_index)? as u32);
        self.field(self.field(code, copies.code_array)?, FIRST_BYTECODE_COPY + WORD * index)
    }
}
