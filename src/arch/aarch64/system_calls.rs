//! What 64-bit Arm has of the system calls that differ between architectures. It lacks all of the old ones.

use libc::*;

/// How a seccomp filter sees this architecture.
pub const AUDIT_ARCH: u32 = 0xc000_00b7;

pub const IO_PGETEVENTS: i64 = 292;
pub const SENDFILE: i64 = 71;

/// Waits that the kernel restarts by itself after a stop.
pub const RESTARTED: &[i64] = &[];
/// Waits that fail with `EINTR` after a stop, and that can be made again.
pub const REPEATABLE: &[i64] = &[];
/// Calls in which a parent can wait until its child runs a program.
pub const VFORKS: &[i64] = &[SYS_clone, SYS_clone3];
/// Calls that a dynamic loader makes.
pub const OF_LOADER: &[i64] = &[SYS_faccessat, SYS_faccessat2];
/// Calls that only this architecture's probes make.
pub const OF_PROBES: &[(&str, i64)] = &[("getcpu", SYS_getcpu)];
/// Whether a call's result takes the place of its first argument.
pub const LOSES_FIRST_ARGUMENT: bool = true;
