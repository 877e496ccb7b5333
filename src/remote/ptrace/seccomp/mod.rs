//! Finds out whether a process's seccomp filters allow certain system calls, without letting it try them.

mod bpf;

use super::stop;
use crate::remote::Process;
use crate::remote::procfs::permission;
use crate::remote::procfs::status::Status;
use bpf::allows;
use std::fs;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// A system call. `None` is an argument that cannot be known beforehand, such as an address.
#[derive(Clone, Copy, Debug)]
pub struct PlannedCall {
    pub name: &'static str,
    pub number: i64,
    pub arguments: [Option<u64>; 6],
    /// It can be done without. Such calls come last in a list.
    pub is_optional: bool,
}

/// Best first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    NoFilter,
    Allowed,
    AllowedExceptOptional,
    Unknown,
    /// Names the call.
    Forbidden(String),
}

impl Verdict {
    fn forbidding(call: &PlannedCall) -> Self {
        if call.is_optional { Self::AllowedExceptOptional } else { Self::Forbidden(call.name.into()) }
    }
}

/// The kernel makes a thread call this after a stop in a timed wait.
pub const RESTART: PlannedCall = PlannedCall {
    name: "restart_syscall",
    number: libc::SYS_restart_syscall,
    arguments: [None; 6],
    is_optional: false,
};
/// The hidden command that makes the probes' calls in a child of ours.
pub const REHEARSAL: &str = "rehearse-probes";
const MOST_ANCESTORS: usize = 64;

/// `is_held` if the calling thread has stopped the process.
pub fn judge(process: &Process, calls: &[PlannedCall], is_held: bool) -> Verdict {
    let verdict = find_verdict(process, calls, is_held);
    // Standard error may block, which must not keep a thread stopped.
    if !is_held {
        log::debug!("process {}: the check of its seccomp filters gives {verdict:?}", process.pid);
    }
    verdict
}

fn find_verdict(process: &Process, calls: &[PlannedCall], is_held: bool) -> Verdict {
    let threads = process.threads().into_iter().filter_map(|tid| Some((tid, process.thread_status(tid).ok()?)));
    let filtered: Vec<(i32, Status)> = threads.filter(|(_, status)| status.number("Seccomp") != 0).collect();
    let Ok(ours) = Status::read("/proc/self") else { return Verdict::Unknown };
    if filtered.is_empty() {
        Verdict::NoFilter
    } else if filtered.iter().any(|(_, status)| status.number("Seccomp") == libc::SECCOMP_MODE_STRICT) {
        Verdict::Forbidden("nearly every call".into())
    } else if ours.number("Seccomp") == 0 && permission::holds(permission::CAP_SYS_ADMIN) {
        let mut worst = Verdict::Allowed;
        for (tid, _) in &filtered {
            worst = worst.max(read_and_judge(process, *tid, calls, is_held));
            if worst >= Verdict::Unknown {
                break;
            }
        }
        worst
    } else if filtered.iter().all(|(_, theirs)| share_filters(process, &ours, theirs)) {
        static REHEARSED: OnceLock<Verdict> = OnceLock::new();
        REHEARSED.get_or_init(|| rehearse(calls)).clone()
    } else {
        Verdict::Unknown
    }
}

fn read_and_judge(process: &Process, tid: i32, calls: &[PlannedCall], is_held: bool) -> Verdict {
    let read = |thread: &mut stop::Thread| {
        let filters = crate::sys::seccomp_filters(thread.tid);
        let may_restart = filters.as_ref().is_ok_and(|filters| filters.iter().all(|filter| allows(filter, &RESTART)));
        if thread.needs_restart_call() && !may_restart {
            thread.repeat_call()?;
        }
        Ok(filters?)
    };
    let filters = if is_held {
        crate::sys::seccomp_filters(nix::unistd::Pid::from_raw(tid)).map_err(Into::into)
    } else {
        stop::while_one_is_stopped(process, tid, read)
    };
    match filters {
        Ok(filters) => {
            let forbidden = calls.iter().find(|call| !filters.iter().all(|filter| allows(filter, call)));
            forbidden.map_or(Verdict::Allowed, Verdict::forbidding)
        }
        Err(_) if process.thread_status(tid).is_ok_and(|status| !status.is_dead()) => Verdict::Unknown,
        // The thread has ended, and its filter with it.
        Err(_) => Verdict::Allowed,
    }
}

/// Filters are only ever added. So an equal count means equal filters if both inherited them all,
/// from a common ancestor or from the container that both were started in.
fn share_filters(process: &Process, ours: &Status, theirs: &Status) -> bool {
    let count = |status: &Status| status.number("Seccomp_filters");
    let status = |pid: u32| Status::read(format!("/proc/{pid}")).ok();
    let ancestry =
        |first: u32| std::iter::successors(Some(first), |&pid| Some(status(pid)?.number("PPid")).filter(|&up| up != 0));
    let our_ancestry: Vec<u32> = ancestry(std::process::id()).take(MOST_ANCESTORS).collect();
    let common = ancestry(process.pid as u32).take(MOST_ANCESTORS).find(|pid| our_ancestry.contains(pid));
    let same_namespace =
        |kind: &str| fs::read_link(process.path(kind)).ok() == fs::read_link(format!("/proc/self/{kind}")).ok();
    let container = (same_namespace("ns/mnt") && same_namespace("ns/pid")).then_some(1);
    let source = common.or(container).and_then(status);
    count(ours) > 0 && count(ours) == count(theirs) && source.is_some_and(|source| count(&source) == count(ours))
}

fn rehearse(calls: &[PlannedCall]) -> Verdict {
    let child = Command::new("/proc/self/exe").arg(REHEARSAL).stdin(Stdio::null()).stderr(Stdio::null()).output();
    match child {
        Ok(output) if output.status.success() => Verdict::Allowed,
        // It names each call before making it.
        Ok(output) => String::from_utf8_lossy(&output.stdout)
            .lines()
            .last()
            .and_then(|name| calls.iter().find(|call| call.name == name))
            .map_or(Verdict::Unknown, Verdict::forbidding),
        Err(_) => Verdict::Unknown,
    }
}
