//! Breakpoints that decide inside the target: choosing them, planting and removing them, and hearing from them.

mod allocators;
mod bootstrap;
pub mod channel;
mod entry_points;
mod gpu;
mod headroom;
mod hook;
mod installed;
mod kind;
pub mod layout;
mod memory_file;
mod padding;
mod patch;
mod placement;
mod plant;
mod preparation;
mod probes;
mod removal;
mod shared_region;
mod system_calls;
mod trampoline;
mod upkeep;

pub use entry_points::ProbePlan;
pub use kind::ProbeKind;
pub use padding::CodePadding;
pub use probes::Probes;
pub use removal::remove_from;
pub use system_calls::{planned_calls, rehearse};
pub use upkeep::Hooks;

/// Whether this is the path of the memory that holds the probes.
pub fn is_probe_file(path: &std::path::Path) -> bool {
    path.to_str().and_then(|path| path.strip_prefix("/memfd:")) == Some(layout::FILE_NAME)
}
