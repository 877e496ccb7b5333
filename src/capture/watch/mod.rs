//! Follows limits and the kernel's counters during a recording, and decides when to capture.

pub mod cgroup;
pub mod late_attach;
pub mod monitor;
mod splits;
mod triggers;
