//! 64-bit Arm. The first modules read a process or a core, and need no Arm host. The others control a process.

pub mod code_scan;
pub mod core_notes;
mod instruction;
pub mod unwinding;

// These only compute, so their tests run on any machine.
#[cfg(any(target_arch = "aarch64", test))]
#[cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]
pub mod detour;
#[cfg(any(target_arch = "aarch64", test))]
pub mod thread_pointer;

#[cfg(target_arch = "aarch64")]
pub mod bootstrap;
#[cfg(target_arch = "aarch64")]
pub mod completion;
#[cfg(target_arch = "aarch64")]
mod ended_call;
#[cfg(target_arch = "aarch64")]
pub mod limits;
#[cfg(target_arch = "aarch64")]
pub mod other_registers;
#[cfg(target_arch = "aarch64")]
mod register_sets;
#[cfg(target_arch = "aarch64")]
pub mod signal_frames;
#[cfg(target_arch = "aarch64")]
pub mod stores;
#[cfg(target_arch = "aarch64")]
pub mod system_calls;
#[cfg(target_arch = "aarch64")]
pub mod thread_registers;
