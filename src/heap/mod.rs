//! What memory holds now. Nothing is run in the target, and everything read from it may be torn or corrupt.
//!
//! `account.rs` drives the steps: `allocators/` lists the blocks, `graph/` tells what each is and what it points to,
//! with the help of `objects/`, and `holders/` names what keeps each alive. `export/` saves the whole graph.

mod account;
mod allocators;
mod blocks;
mod caveats;
mod collector;
mod devices;
mod export;
mod graph;
mod holders;
pub mod notebook;
mod objects;
pub mod pickled;
mod regions;
mod samples;
mod tables;
#[cfg(test)]
mod tests;
pub mod training;

pub use account::take_account;
pub use allocators::glibc::heap_around;
pub use export::{ObjectGraph, write_heapsnapshot};
pub use objects::Member;
pub use samples::{DeviceSamples, Samples, WatchedObject};
