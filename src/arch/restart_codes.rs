//! The results of interrupted system calls. They have the same values everywhere, and only a tracer ever sees them.

/// "Make this call again", unless a signal handler without `SA_RESTART` runs first.
pub const ERESTARTSYS: i64 = -512;
/// "Make this call again", in any case.
#[cfg(target_arch = "x86_64")]
pub const ERESTARTNOINTR: i64 = -513;
/// "Make this call again", unless any signal handler runs first.
pub const ERESTARTNOHAND: i64 = -514;
/// "Go on with this timed wait through `restart_syscall`."
pub const ERESTART_RESTARTBLOCK: i64 = -516;
