//! ptrace's register sets, as bytes. nix knows only the first two.
#![allow(unsafe_code)]

use nix::errno::Errno;
use nix::unistd::Pid;

pub const GENERAL: usize = 1;
pub const VECTORS: usize = 2;
pub const THREAD_POINTER: usize = 0x401;
pub const CALL_NUMBER: usize = 0x404;
pub const SCALABLE_VECTORS: usize = 0x405;
pub const STREAMING_VECTORS: usize = 0x40b;

/// Returns at most `room` bytes.
pub fn read(tid: Pid, set: usize, room: usize) -> nix::Result<Vec<u8>> {
    let mut bytes = vec![0u8; room];
    let mut buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: room };
    // SAFETY: the kernel writes at most `iov_len` bytes, and then that length.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_GETREGSET, tid.as_raw(), set, &mut buffer) })?;
    bytes.truncate(buffer.iov_len);
    Ok(bytes)
}

pub fn write(tid: Pid, set: usize, bytes: &[u8]) -> nix::Result<()> {
    let mut buffer = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    // SAFETY: the kernel only reads the bytes, and writes `iov_len`.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_SETREGSET, tid.as_raw(), set, &mut buffer) }).map(drop)
}

/// The signals that the thread blocks, apart from those that only a running `ppoll` or its like does.
pub fn signal_mask(tid: Pid) -> nix::Result<u64> {
    const PTRACE_GETSIGMASK: libc::c_uint = 0x420a;
    let mut mask = 0u64;
    // SAFETY: the kernel writes as many bytes as it is told.
    Errno::result(unsafe { libc::ptrace(PTRACE_GETSIGMASK as _, tid.as_raw(), size_of::<u64>(), &mut mask) })?;
    Ok(mask)
}
