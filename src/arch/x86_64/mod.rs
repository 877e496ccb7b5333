//! x86-64. The first three modules read a process or a core, and need no x86-64 host. The others control a process.

pub mod code_scan;
pub mod core_notes;
pub mod unwinding;

#[cfg(target_arch = "x86_64")]
pub mod bootstrap;
#[cfg(target_arch = "x86_64")]
pub mod completion;
#[cfg(target_arch = "x86_64")]
pub mod detour;
#[cfg(target_arch = "x86_64")]
pub mod limits;
#[cfg(target_arch = "x86_64")]
pub mod other_registers;
#[cfg(target_arch = "x86_64")]
pub mod signal_frames;
#[cfg(target_arch = "x86_64")]
pub mod stores;
#[cfg(target_arch = "x86_64")]
pub mod system_calls;
#[cfg(target_arch = "x86_64")]
pub mod thread_pointer;
#[cfg(target_arch = "x86_64")]
pub mod thread_registers;
