//! The observed process: its memory, mappings, files and threads.

pub mod containers;
pub mod core;
pub mod memory;
pub mod modules;
pub mod pages;
pub mod perf;
pub mod procfs;
pub mod ptrace;
pub mod subject;
mod target;

pub use memory::Memory;
pub use procfs::process::Process;
pub use subject::Subject;
pub use target::Target;
