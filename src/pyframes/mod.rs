//! CPython from outside: finding it, reading a thread's frames, and placing them in the native stack.

mod allocator_tables;
mod code;
mod frames;
pub mod layout;
mod lines;
mod qualname;
mod rewind;
mod runtime;
#[cfg(test)]
pub mod test_interpreter;
mod weave;

pub use allocator_tables::{AllocatorTables, ObjectAllocator};
pub use code::{CodeCache, CodeIdentity, Function, LONGEST_STRING, read_string};
pub use frames::{Activation, FrameReader, PythonFrame, interpreters};
pub use qualname::Scopes;
pub use rewind::rewind;
pub use runtime::Runtime;
pub use weave::{Woven, weave};
