//! Breakpoints that decide inside the target: choosing them, planting and removing them, and hearing from them.

mod allocators;
mod bootstrap;
pub mod channel;
mod detour;
mod entry_points;
mod island;
mod layout;
mod placement;
mod plant;
mod system_calls;
mod text;

pub use entry_points::Plan;
pub use plant::{Probes, remove_from};
pub use system_calls::{SYSTEM_CALLS, rehearse};
pub use text::Kind;
