//! The system calls that x86-64 has and newer architectures lack, or number differently.

use libc::*;

/// How a seccomp filter sees this architecture.
pub const AUDIT_ARCH: u32 = 0xc000_003e;

pub const IO_PGETEVENTS: i64 = 333;
pub const SENDFILE: i64 = SYS_sendfile;

/// Waits that the kernel restarts by itself after a stop.
pub const RESTARTED: &[i64] = &[SYS_poll, SYS_select, SYS_pause];
/// Waits that fail with `EINTR` after a stop, and that can be made again.
pub const REPEATABLE: &[i64] = &[SYS_epoll_wait];
/// Calls in which a parent can wait until its child runs a program.
pub const VFORKS: &[i64] = &[SYS_vfork, SYS_clone, SYS_clone3];
/// Calls that a dynamic loader makes.
pub const OF_LOADER: &[i64] = &[SYS_access, SYS_open, SYS_stat, SYS_readlink, SYS_arch_prctl];
/// Calls that only this architecture's probes make.
pub const OF_PROBES: &[(&str, i64)] = &[];
/// Whether a call's result takes the place of its first argument.
pub const LOSES_FIRST_ARGUMENT: bool = false;
