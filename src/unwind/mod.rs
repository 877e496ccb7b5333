//! Native stacks: from registers and stack bytes to addresses, and from addresses to names and lines.

mod debug_files;
pub mod debuginfod;
mod demangle;
mod stable_bytes;
mod symbols;
mod tables;
mod walk;

pub use debug_files::has_debug_file;
pub use symbols::{FunctionNames, SourceLocation, Symbolizer, nameless_address};
pub use tables::Tables;
pub use walk::{End, NativeFrame, Unwinder};
