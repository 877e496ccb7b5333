//! The local variables of frames.

use crate::pyframes::layout::Layout;
use crate::pyframes::layout::fixed::frame::REFERENCE_TAGS;
use crate::pyframes::layout::fixed::{WORD, body};
use crate::pyframes::{FrameReader, PythonFrame, Runtime, read_string};
use crate::remote::Memory;

const MOST_LOCALS: u64 = 4096;

/// A place in a running frame for a pointer to an object.
pub struct Local {
    /// `None` for a temporary, which may be stale.
    pub name: Option<String>,
    pub slot: u64,
}

/// The object that the pointer at `slot` leads to, without the tags that a frame may have given it.
pub fn target_at(memory: &impl Memory, slot: u64) -> u64 {
    memory.peek(slot, 0) & !REFERENCE_TAGS
}

/// Each thread's, outermost first.
pub fn running_frames(memory: &impl Memory, runtime: &Runtime) -> Vec<PythonFrame> {
    frames_by_thread(memory, runtime).concat()
}

pub fn frames_by_thread(memory: &impl Memory, runtime: &Runtime) -> Vec<Vec<PythonFrame>> {
    let mut reader = FrameReader::of_all_threads(memory, runtime);
    let mut threads = Vec::new();
    for thread in FrameReader::threads(memory, runtime) {
        let (activations, _) = reader.read(memory, runtime, thread);
        threads.push(activations.into_iter().flat_map(|activation| activation.frames).rev().collect());
    }
    threads
}

/// In the order in which a frame of this code keeps them.
fn names(memory: &impl Memory, layout: &Layout, code: u64) -> Vec<String> {
    let mut names = Vec::new();
    for offset in layout.body_code_local_names {
        let tuple = memory.peek(code, layout.header() + offset);
        for index in 0..memory.peek(tuple, layout.header() + body::SIZE).min(MOST_LOCALS) {
            let name = memory.peek(tuple, layout.header() + layout.body_tuple_items + WORD * index);
            names.push(read_string(memory, layout, name).unwrap_or_default());
        }
    }
    names
}

/// A frame's variables, and then its stack of temporaries.
pub fn of_frame(memory: &impl Memory, layout: &Layout, frame: &PythonFrame) -> Vec<Local> {
    let stack_size = memory.peek(frame.code, layout.header() + layout.body_code_stack_size) as u32;
    let temporaries = std::iter::repeat_n(None, stack_size.min(MOST_LOCALS as u32) as usize);
    let names = names(memory, layout, frame.code).into_iter().map(Some).chain(temporaries);
    let slot = |index: u64| frame.address.wrapping_add(layout.frame_locals + WORD * index);
    names.zip(0..).map(|(name, index)| Local { name, slot: slot(index) }).collect()
}

/// The last pointer to code in the fixed part of a frame object or a generator: its offset, and that code.
pub fn code_in_object(memory: &impl Memory, runtime: &Runtime, object: u64, basic_size: u64) -> Option<(u64, u64)> {
    let mut fields =
        (0..basic_size / WORD).rev().map(|index| (WORD * index, target_at(memory, object.wrapping_add(WORD * index))));
    fields.find(|&(_, code)| memory.peek(code, runtime.layout.object_type) == runtime.code_type)
}

/// The bytes of the variables and temporaries that follow that part. Only its code tells how many there are.
pub fn bytes_in_object(memory: &impl Memory, runtime: &Runtime, object: u64, basic_size: u64) -> u64 {
    let Some((_, code)) = code_in_object(memory, runtime, object, basic_size) else { return 0 };
    let layout = &runtime.layout;
    let field = |object: u64, offset: u64| memory.peek(object, layout.header() + offset);
    let variables = layout.body_code_local_names.iter().map(|&names| field(field(code, names), body::SIZE));
    let temporaries = u64::from(field(code, layout.body_code_stack_size) as u32);
    WORD * variables.chain([temporaries]).map(|count| count.min(MOST_LOCALS)).sum::<u64>()
}

/// The name of the local at `offset` in a frame object or a generator, whose fixed part has `basic_size` bytes.
/// Its frame starts at a known distance from the pointer to its code.
pub fn name_in_object(
    memory: &impl Memory,
    runtime: &Runtime,
    object: u64,
    basic_size: u64,
    offset: u64,
) -> Option<String> {
    let layout = &runtime.layout;
    let (code_offset, code) = code_in_object(memory, runtime, object, basic_size)?;
    let first_local = code_offset.checked_sub(layout.frame_code)? + layout.frame_locals;
    let index = offset.checked_sub(first_local)? / WORD;
    names(memory, layout, code).into_iter().nth(index as usize)
}
