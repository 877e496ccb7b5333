//! Finds the file of a function that a process has pickled for its workers. cloudpickle sends only its name and lines.

use super::notebook::module_table;
use super::objects::{MemberReader, Shape, locals};
use crate::pyframes::{CodeCache, Function, Runtime};
use crate::recording::is_installed;
use crate::remote::Memory;
use rustc_hash::FxHashSet;
use std::collections::VecDeque;
use std::sync::Arc;

/// What cloudpickle puts in the place of the file.
pub const NO_FILE: &str = "<dynamic-code>";
const MOST_OBJECTS: usize = 20_000;
const MOST_ENTRIES: u64 = 4096;

/// The user's functions that cannot be imported by name, and so are pickled whole: those of `__main__` and its
/// classes, and those inside them or inside any running function.
pub fn functions(memory: &impl Memory, runtime: &Runtime) -> Vec<Arc<Function>> {
    let reader = MemberReader::new(memory, &runtime.layout);
    let members = |object| reader.members(object, MOST_ENTRIES).into_iter();
    let main = module_table(&reader, runtime).and_then(|modules| members(modules).find(|it| it.name == "__main__"));
    let variables = main.into_iter().flat_map(|main| members(main.object)).map(|it| it.object);
    let is_definition = |object: &u64| matches!(reader.shape_of(*object), Some(Shape::Function | Shape::Type));
    let running = locals::running_frames(memory, runtime).into_iter().map(|frame| frame.code);
    let mut queue: VecDeque<u64> = running.chain(variables.filter(is_definition)).collect();

    let (mut seen, mut codes, mut found) = (FxHashSet::default(), CodeCache::default(), Vec::new());
    while let Some(object) = queue.pop_front().filter(|_| seen.len() < MOST_OBJECTS) {
        let Some(shape) = reader.shape_of(object).filter(|_| seen.insert(object)) else { continue };
        let targets = |wanted| {
            let targets = reader.references(object, MOST_ENTRIES).into_iter().map(|reference| reference.target);
            targets.filter(|&target| reader.shape_of(target) == Some(wanted)).collect::<Vec<_>>()
        };
        match shape {
            Shape::Type => queue.extend(members(object).map(|it| it.object).filter(is_definition)),
            Shape::Function | Shape::Tuple => queue.extend(targets(Shape::Code)),
            Shape::Code => {
                let code = codes.get(memory, runtime, object).filter(|code| !is_installed(&code.function.file));
                if let Some(code) = code {
                    found.push(code.function.clone());
                    // One of these has its constants.
                    queue.extend(targets(Shape::Tuple));
                }
            }
            _ => {}
        }
    }
    found
}
