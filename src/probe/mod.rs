//! Breakpoints that decide inside the target: choosing them, planting and removing them, and hearing from them.

mod bootstrap;
pub mod channel;
mod detour;
pub mod entry_points;
mod island;
pub mod layout;
mod placement;
mod plant;
mod shared_words;
mod text;

pub use plant::{Probes, remove_from};
pub use text::Kind;
