//! CPython from outside: finding it, reading a thread's frames, and placing them in the native stack.

mod allocator_tables;
mod code;
mod frames;
mod layout;
mod lines;
mod qualname;
mod runtime;
mod weave;
mod x86_64;

pub use allocator_tables::AllocatorTables;
pub use code::Function;
pub use frames::{Activation, Frame, FrameReader};
pub use qualname::Scopes;
pub use runtime::Runtime;
pub use weave::{Woven, weave};
