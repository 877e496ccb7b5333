//! The observed process: its memory, mappings, files and threads.

pub mod elf;
pub mod files;
pub mod maps;
pub mod memory;
pub mod modules;
pub mod permission;
pub mod process;
pub mod residency;
pub mod stop;

pub use memory::{Fault, Memory};
pub use process::Process;

pub const PAGE: u64 = 4096;
