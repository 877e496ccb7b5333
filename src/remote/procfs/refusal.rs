//! Why a process cannot be opened or traced.

use super::permission;
use super::pids::stat;
use super::status::Status;
use procfs_core::process::StatFlags;
use std::io;

/// Each message ends with the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "there is no such process\nCheck the PID with `ps`; inside a container, use the PID that the container sees."
    )]
    Missing,
    #[error(
        "it has already exited (a zombie that its parent {parent} has not collected)\nIts memory is gone. Start it again, and attach while it runs."
    )]
    Zombie { parent: String },
    #[error("it is exiting, and has already given its memory back\nStart it again, and attach while it runs.")]
    Exiting,
    #[error("this is a gVisor sandbox\n{}", permission::GVISOR_FIX)]
    Gvisor,
    #[error("it is a kernel thread, which has no memory of its own\nGive the PID of a program.")]
    KernelThread,
    #[error("it is a 32-bit program\nmemattach records only 64-bit programs; use a 64-bit build.")]
    Not64Bit,
    #[error("that is memattach itself\nGive the PID of the program to record.")]
    Ourselves,
    #[error("{name} (pid {pid}) is already tracing it\nDetach {name}, then retry.")]
    Traced { name: String, pid: i32 },
    #[error("permission denied\n{0}")]
    Denied(String),
    #[error("{0}\nCheck that /proc is mounted and that the process is still running.")]
    Other(io::Error),
}

/// For a process of which no thread has memory.
pub(super) fn why_without_memory(pid: i32) -> Refusal {
    let Some(main) = stat(pid) else { return Refusal::Missing };
    if main.flags & StatFlags::PF_KTHREAD.bits() != 0 {
        Refusal::KernelThread
    } else if matches!(main.state, 'Z' | 'X') && main.num_threads <= 1 {
        Refusal::Zombie { parent: main.ppid.to_string() }
    } else {
        Refusal::Exiting
    }
}

/// Names the debugger that holds a thread, if one does.
pub fn tracer(thread: &Status) -> Option<Refusal> {
    let pid = Some(thread.number("TracerPid") as i32).filter(|&pid| pid != 0)?;
    let name = Status::read(format!("/proc/{pid}")).map_or("a debugger".into(), |status| status.get("Name").into());
    Some(Refusal::Traced { name, pid })
}
