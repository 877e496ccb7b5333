//! What a stop does to each system call that a thread can be in.
//!
//! To the kernel a stop is a signal. Most waits are restarted after it, and some fail with `EINTR` without having had
//! any effect. A transfer that has moved some bytes returns their number, and many programs then drop the rest.

use crate::arch::{ThreadRegisters, system_calls};
use crate::remote::procfs::status::Status;
use libc::*;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

const SYS_IO_PGETEVENTS: i64 = system_calls::IO_PGETEVENTS;
const SYS_FUTEX_WAIT: i64 = 455;

/// Waits that the kernel restarts by itself.
const RESTARTED: [i64; 19] = [
    SYS_futex,
    SYS_futex_waitv,
    SYS_FUTEX_WAIT,
    SYS_nanosleep,
    SYS_clock_nanosleep,
    SYS_restart_syscall,
    SYS_ppoll,
    SYS_pselect6,
    SYS_rt_sigsuspend,
    SYS_wait4,
    SYS_waitid,
    SYS_flock,
    SYS_fcntl,
    SYS_msgrcv,
    SYS_msgsnd,
    SYS_mq_timedsend,
    SYS_mq_timedreceive,
    SYS_syslog,
    // Drivers, such as those of GPUs, keep threads waiting in here for good.
    SYS_ioctl,
];

/// Waits that fail with `EINTR`, and that we can make again.
const REPEATABLE: [i64; 7] =
    [SYS_epoll_pwait, SYS_epoll_pwait2, SYS_semop, SYS_semtimedop, SYS_rt_sigtimedwait, SYS_accept, SYS_accept4];

/// Transfers that fail with `EINTR` if they have moved nothing yet, as on a socket with a timeout.
const REPEATABLE_IF_UNBEGUN: [i64; 18] = [
    SYS_read,
    SYS_readv,
    SYS_preadv2,
    SYS_write,
    SYS_writev,
    SYS_pwritev2,
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_recvmmsg,
    SYS_sendto,
    SYS_sendmsg,
    SYS_sendmmsg,
    system_calls::SENDFILE,
    SYS_splice,
    SYS_connect,
    SYS_io_getevents,
    SYS_IO_PGETEVENTS,
    SYS_io_uring_enter,
];

fn is_restarted(number: i64) -> bool {
    RESTARTED.contains(&number) || system_calls::RESTARTED.contains(&number)
}

fn is_repeatable_wait(number: i64) -> bool {
    REPEATABLE.contains(&number) || system_calls::REPEATABLE.contains(&number)
}

/// What would come of stopping a thread that waits in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Harmless,
    /// It would return early. The text completes "a thread is blocked …".
    CutShort(&'static str),
    /// Such as a request to a file system in user space, which may fail if it is interrupted.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descriptor {
    Pipe,
    Socket,
    Terminal,
    /// `/dev/zero` and its like, which fill any buffer unless a signal comes.
    Generator,
    /// Any other device, or an `eventfd` and its like.
    Device,
    File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SystemCall {
    pub tid: i32,
    pub number: i64,
    pub arguments: [u64; 6],
}

impl SystemCall {
    pub fn of(tid: i32, registers: &ThreadRegisters) -> Self {
        Self { tid, number: registers.call_number(), arguments: registers.call_arguments() }
    }

    /// Whether it has had no effect if it fails with `EINTR`.
    pub fn is_repeatable(&self) -> bool {
        let drains_a_terminal = self.number == SYS_ioctl && self.arguments[1] as u32 == TCSBRK as u32;
        drains_a_terminal || is_repeatable_wait(self.number) || REPEATABLE_IF_UNBEGUN.contains(&self.number)
    }

    /// Whether a stop that is already on its way could make it fail, or move less than it would.
    pub fn may_end_early(&self) -> bool {
        is_repeatable_wait(self.number) || matches!(self.effect_of_a_stop(), Effect::CutShort(_))
    }

    /// The `MSG_` flags of a call on a socket.
    pub fn socket_flags(&self) -> i32 {
        match self.number {
            number if [SYS_sendmsg, SYS_recvmsg].contains(&number) => self.arguments[2] as i32,
            number if [SYS_sendto, SYS_recvfrom, SYS_sendmmsg, SYS_recvmmsg].contains(&number) => {
                self.arguments[3] as i32
            }
            _ => 0,
        }
    }

    #[allow(non_upper_case_globals)]
    pub fn effect_of_a_stop(&self) -> Effect {
        use Descriptor::*;
        let [_, second, third, ..] = self.arguments;
        let cut_short_if = |holds: bool, doing| if holds { Effect::CutShort(doing) } else { Effect::Harmless };
        match self.number {
            number if is_restarted(number) || is_repeatable_wait(number) => Effect::Harmless,
            // These wait only while they have nothing, and may always return less than was asked for.
            SYS_read | SYS_readv | SYS_preadv2 if self.descriptor(0) != File => Effect::Harmless,
            SYS_tee | SYS_vmsplice => Effect::Harmless,
            SYS_write | SYS_writev | SYS_pwritev2 | SYS_sendto | SYS_sendmsg => match self.descriptor(0) {
                Pipe => cut_short_if(self.number != SYS_write || third > PIPE_BUF as u64, "writing to a full pipe"),
                Socket => cut_short_if(!self.protocol().starts_with("UDP"), "sending on a full socket"),
                Terminal => Effect::CutShort("writing to a terminal"),
                Generator | Device | File => Effect::Unknown,
            },
            SYS_recvfrom | SYS_recvmsg => cut_short_if(
                self.socket_flags() & MSG_WAITALL != 0 && !self.protocol().starts_with("UDP"),
                "receiving a whole buffer (MSG_WAITALL)",
            ),
            system_calls::SENDFILE | SYS_splice => match self.descriptor(if self.number == SYS_splice { 2 } else { 0 })
            {
                Pipe => Effect::Harmless,
                Socket | Terminal => Effect::CutShort("sending a file or a pipe's content"),
                Generator | Device | File => Effect::Unknown,
            },
            SYS_sendmmsg => Effect::CutShort("sending several messages"),
            SYS_recvmmsg => cut_short_if(self.socket_flags() & MSG_WAITFORONE == 0, "receiving several messages"),
            // Made again, it would report its timeout as EALREADY.
            SYS_connect => Effect::CutShort("connecting a socket"),
            SYS_io_getevents | SYS_IO_PGETEVENTS => cut_short_if(second > 1, "waiting for several I/O events"),
            SYS_io_uring_enter => cut_short_if(second as u32 > 0 || third as u32 > 1, "waiting for io_uring requests"),
            _ => Effect::Unknown,
        }
    }

    fn descriptor_path(&self, folder: &str, argument: usize) -> PathBuf {
        format!("/proc/{}/{folder}/{}", self.tid, self.arguments[argument] as i32).into()
    }

    /// What the descriptor in this argument leads to.
    pub fn descriptor(&self, argument: usize) -> Descriptor {
        let path = self.descriptor_path("fd", argument);
        if fs::read_link(&path).is_ok_and(|link| link.to_string_lossy().starts_with("anon_inode:")) {
            return Descriptor::Device;
        }
        let Ok(file) = fs::metadata(&path) else { return Descriptor::File };
        let kind = file.file_type();
        if kind.is_fifo() {
            return Descriptor::Pipe;
        }
        if kind.is_socket() {
            return Descriptor::Socket;
        }
        if !kind.is_char_device() {
            return Descriptor::File;
        }
        // The numbers are from the kernel's list of devices.
        match (major(file.rdev()), minor(file.rdev())) {
            (1, 5 | 7 | 8 | 9) => Descriptor::Generator,
            (2..=5 | 128..=143 | 166 | 188 | 204 | 229, _) => Descriptor::Terminal,
            _ => Descriptor::Device,
        }
    }

    /// The protocol of the socket in the first argument, such as `TCP` or `UNIX-STREAM`.
    pub fn protocol(&self) -> String {
        let name = crate::sys::attribute(&self.descriptor_path("fd", 0), c"system.sockprotoname");
        String::from_utf8_lossy(&name.unwrap_or_default()).trim_end_matches('\0').to_owned()
    }

    /// Whether it waits for the descriptor in its first argument.
    pub fn is_blocking(&self) -> bool {
        let Ok(details) = Status::from_file(self.descriptor_path("fdinfo", 0)) else { return false };
        let waits = i32::from_str_radix(details.get("flags"), 8).is_ok_and(|flags| flags & O_NONBLOCK == 0);
        let never_waits = self.number == SYS_pwritev2 && self.arguments[5] as i32 & RWF_NOWAIT != 0;
        waits && !never_waits && self.socket_flags() & MSG_DONTWAIT == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsRawFd;

    #[test]
    fn only_transfers_that_may_be_partly_done_are_cut_short() {
        let (pipe, _writer) = std::io::pipe().unwrap();
        let (stream, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
        let datagrams = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let file = tempfile::tempfile().unwrap();
        let effect = |number, descriptor: &dyn AsRawFd, length, flags: i32| {
            let arguments = [descriptor.as_raw_fd() as u64, 0, length, flags as u64, 0, 0];
            SystemCall { tid: std::process::id() as i32, number, arguments }.effect_of_a_stop()
        };
        assert_eq!(effect(SYS_write, &pipe, 4096, 0), Effect::Harmless);
        assert!(matches!(effect(SYS_write, &pipe, 4097, 0), Effect::CutShort(_)));
        assert_eq!(effect(SYS_read, &pipe, 1 << 20, 0), Effect::Harmless);
        assert_eq!(effect(SYS_recvfrom, &stream, 100, 0), Effect::Harmless);
        assert!(matches!(effect(SYS_recvfrom, &stream, 100, MSG_WAITALL), Effect::CutShort(_)));
        assert_eq!(effect(SYS_recvfrom, &datagrams, 100, MSG_WAITALL), Effect::Harmless);
        assert_eq!(effect(SYS_read, &file, 100, 0), Effect::Unknown);
    }
}
