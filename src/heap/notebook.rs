//! Finds the text and the number of a notebook's cell, which has no file, in the memory of its kernel.

use super::allocators::foreign::interpreter_states;
use super::objects::{Member, MemberReader, Shape};
use crate::pyframes::Runtime;
use crate::remote::Memory;
use crate::remote::memory::words;

const MOST_ENTRIES: u64 = 1 << 16;
const MOST_LINES: u64 = 10_000;
/// `sys.modules` starts with these two.
const FIRST_MODULES: [&str; 2] = ["sys", "builtins"];
/// An entry of `linecache.cache` has a size, a time, the lines and a path.
const LINES_IN_ENTRY: &str = "2";

pub struct Cell {
    pub text: String,
    /// As in `In[12]`. Cells that are run silently have none.
    pub number: Option<usize>,
}

/// Whether IPython has made this name up.
pub fn is_cell(file: &str) -> bool {
    let folder = file.rsplit('/').nth(1).unwrap_or_default();
    file.starts_with("<ipython-input-") || folder.starts_with("ipykernel_")
}

/// IPython leaves each cell in `linecache`, for tracebacks, and in the list `In`.
pub fn cell(memory: &impl Memory, runtime: &Runtime, file: &str) -> Option<Cell> {
    let reader = MemberReader::new(memory, &runtime.layout);
    cell_among(&reader, module_table(&reader, runtime)?, file)
}

/// `sys.modules`. Its place in the interpreter's state changes between releases.
pub(super) fn module_table<M: Memory>(reader: &MemberReader<M>, runtime: &Runtime) -> Option<u64> {
    let state = interpreter_states(reader.memory, runtime).pop()?;
    let bytes = reader.memory.read_up_to(state.start, (state.end - state.start) as usize);
    let is_module_table = |&object: &u64| {
        reader.shape_of(object) == Some(Shape::Dict)
            && reader.members(object, 2).iter().map(|it| &it.name).eq(FIRST_MODULES)
    };
    words(&bytes).filter(|&word| word != 0).find(is_module_table)
}

fn cell_among<M: Memory>(reader: &MemberReader<M>, modules: u64, file: &str) -> Option<Cell> {
    let entry = |object, name: &str| {
        reader.members(object, MOST_ENTRIES).into_iter().find(|it| it.name == name).map(|it| it.object)
    };
    let lines = ["linecache", "cache", file, LINES_IN_ENTRY].into_iter().try_fold(modules, entry)?;
    let text: String = reader.members(lines, MOST_LINES).iter().map(|line| reader.text(line.object)).collect();
    let in_name = file.strip_prefix("<ipython-input-").and_then(|rest| rest.split('-').next()?.parse().ok());
    let in_history = || {
        let inputs = ["__main__", "_ih"].into_iter().try_fold(modules, entry)?;
        // Only the start of a long string is read.
        let is_same = |input: &Member| {
            let input = reader.text(input.object);
            input.trim() == text.trim()
                || (input.chars().count() >= crate::pyframes::LONGEST_STRING as usize && text.starts_with(&input))
        };
        reader.members(inputs, MOST_ENTRIES).into_iter().rfind(is_same)?.name.parse().ok()
    };
    Some(Cell { number: in_name.or_else(in_history), text })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pyframes::layout::Layout;
    use crate::remote::memory::Snapshot;
    use proptest::prelude::*;

    const START: u64 = 0x20000;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_words_give_no_cell(words in crate::testing::words_like_objects(START)) {
            let memory = Snapshot { start: START, bytes: words };
            let layout = Layout::of(12, &memory, 0).unwrap();
            let reader = MemberReader::new(&memory, &layout);
            prop_assert!((0..200).all(|n| cell_among(&reader, START + 8 * n, "<ipython-input-1-a>").is_none()));
        }
    }
}
