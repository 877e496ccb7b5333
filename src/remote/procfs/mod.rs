//! What `/proc` and the cgroup files say of a live process. Nothing here changes it.

pub mod cgroups;
pub mod children;
pub mod choice;
pub mod environment;
pub mod group;
pub mod limits;
pub mod live_thread;
pub mod maps;
pub mod mounts;
pub mod permission;
pub mod pids;
pub mod process;
pub mod refusal;
pub mod smaps;
pub mod status;
