//! The observed process: its memory, mappings, files and threads.

pub mod choice;
pub mod elf;
pub mod files;
pub mod maps;
pub mod memory;
pub mod modules;
pub mod page_faults;
pub mod permission;
pub mod process;
pub mod residency;
pub mod seccomp;
pub mod shared_words;
pub mod signal_frames;
pub mod stop;

pub use memory::{Fault, Memory};
pub use process::Process;

pub const PAGE: u64 = 4096;
