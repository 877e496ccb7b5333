//! The words for what a job's cgroup is charged for.

use super::Wording;
use crate::analysis::units::bytes;
use crate::analysis::{Analysis, CgroupPart, Finding};
use crate::recording::CgroupUsage;

const PROCESSES_ADVICE: &str = "Record them all, with --container or --cgroup in place of the PID.";
const SHARED_ADVICE: &str = "Files in a tmpfs, such as /dev/shm or an emptyDir with `medium: Memory`, count towards the \
    limit until they are deleted and closed. Delete them, or write them to a disk.";
const CACHE_ADVICE: &str = "The kernel drops page cache before it kills, so this is no leak. Kubernetes counts the part \
    that was used lately, and may evict the pod for it. posix_fadvise(POSIX_FADV_DONTNEED) drops a file's pages.";
const KERNEL_ADVICE: &str = "Look for many open pipes, sockets, files or threads, with `ls /proc/PID/fd /proc/PID/task`. \
    The cgroup's memory.stat has the kinds.";

/// Its key in `summary.json`, and what it is in plain words.
pub fn part_names(part: CgroupPart) -> (&'static str, &'static str) {
    match part {
        CgroupPart::Processes => ("processes", "processes"),
        CgroupPart::SharedMemory => ("shared_memory", "tmpfs and shared memory"),
        CgroupPart::PageCache => ("page_cache", "page cache"),
        CgroupPart::Kernel => ("kernel", "the kernel's own memory"),
        CgroupPart::Other => ("other", "other charges"),
    }
}

/// Such as `190 MiB of its limit of 200 MiB`.
fn level(usage: &CgroupUsage) -> String {
    let limit = usage.limit.map_or(String::new(), |limit| format!(" of its limit of {}", bytes(limit as f64)));
    bytes(usage.total as f64) + &limit
}

/// The reading that a report shows. One that nobody has asked for and that is far from its limit says little.
pub fn worth_showing<'a>(analysis: &'a Analysis) -> Option<&'a CgroupUsage> {
    let (_, usage) = analysis.recording.cgroup()?;
    Some(usage).filter(|usage| usage.is_chosen || usage.limit.is_some_and(|limit| usage.working_set() >= limit / 2))
}

/// It has no closing full stop.
pub fn heading(usage: &CgroupUsage) -> String {
    format!("Its cgroup is charged {}", level(usage))
}

pub fn working_set(usage: &CgroupUsage) -> String {
    format!("Its working set, which Kubernetes goes by, is {}.", bytes(usage.working_set() as f64))
}

/// Such as `170 MiB of page cache`.
pub fn outside(part: CgroupPart, size: f64) -> String {
    match part {
        CgroupPart::Processes => format!("{} in processes that were not looked at", bytes(size)),
        _ => format!("{} of {}", bytes(size), part_names(part).1),
    }
}

pub fn advice(part: CgroupPart) -> &'static str {
    match part {
        CgroupPart::Processes => PROCESSES_ADVICE,
        CgroupPart::SharedMemory => SHARED_ADVICE,
        CgroupPart::PageCache => CACHE_ADVICE,
        CgroupPart::Kernel | CgroupPart::Other => KERNEL_ADVICE,
    }
}

pub(super) fn describe(analysis: &Analysis, finding: &Finding, part: CgroupPart) -> Wording {
    let usage = analysis.recording.processes[finding.process].cgroup.as_ref().expect("its rule has read that");
    let (level, outside) = (level(usage), outside(part, finding.amount.bytes));
    let tmpfs = usage.fullest_tmpfs.as_ref().filter(|_| part == CgroupPart::SharedMemory);
    let tmpfs =
        tmpfs.map_or(String::new(), |(path, size)| format!(" The files in {path} take {}.", bytes(*size as f64)));
    let message = format!(
        "The cgroup {} is charged {level}, and most of that is outside the job's own memory. It has {outside}.{tmpfs} {}",
        usage.name,
        working_set(usage)
    );
    let headline = format!("Its cgroup is at {level}, mostly outside the job's own memory: {outside}.");
    Wording::new(message, advice(part)).with_headline(headline)
}
