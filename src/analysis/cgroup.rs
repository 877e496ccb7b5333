//! A container's figure beside the job's: what its cgroup is charged for that the recorded processes do not hold.

use super::thresholds::{FULL_CGROUP_SHARE, OUTSIDE_SHARE};
use crate::recording::{CgroupUsage, Process, Recording};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CgroupPart {
    /// In a finding, those that were not recorded.
    Processes,
    SharedMemory,
    PageCache,
    Kernel,
    Other,
}

impl CgroupUsage {
    pub fn parts(&self) -> [(CgroupPart, u64); 5] {
        use CgroupPart::*;
        [
            (Processes, self.processes),
            (SharedMemory, self.shared_memory),
            (PageCache, self.page_cache),
            (Kernel, self.kernel),
            (Other, self.other()),
        ]
    }

    pub fn is_nearly_full_with(&self, bytes: u64) -> bool {
        self.limit.is_some_and(|limit| bytes as f64 >= FULL_CGROUP_SHARE * limit as f64)
    }
}

impl Recording {
    /// The latest reading, with the number of the process that has it.
    pub fn cgroup(&self) -> Option<(usize, &CgroupUsage)> {
        let readings = self.processes.iter().enumerate().filter_map(|(number, it)| Some((number, it.cgroup.as_ref()?)));
        readings.max_by_key(|&(number, usage)| self.processes[number].identity.began_unix_ms + usage.time_ms)
    }

    /// The largest part of a process's reading that is not the job's RSS, if such parts are most of it. The page cache
    /// is left out unless it `counts_cache`.
    pub fn outside_the_job(&self, process: &Process, counts_cache: bool) -> Option<(CgroupPart, u64)> {
        let usage = process.cgroup.as_ref()?;
        let read_ms = process.identity.began_unix_ms + usage.time_ms;
        let was_alive = |other: &&Process| {
            std::ptr::eq(*other, process) || other.identity.began_unix_ms + other.progress.elapsed_ms >= read_ms
        };
        let job = self.processes.iter().filter(was_alive).map(Process::peak).fold(0, u64::saturating_add);
        let mut parts = vec![
            (CgroupPart::Processes, usage.processes.saturating_sub(job)),
            // Whatever the job has beyond the anonymous pages may be this.
            (CgroupPart::SharedMemory, usage.shared_memory.saturating_sub(job.saturating_sub(usage.processes))),
            (CgroupPart::Kernel, usage.kernel.saturating_sub(if counts_cache { 0 } else { usage.kernel_cache })),
        ];
        parts.extend(counts_cache.then_some((CgroupPart::PageCache, usage.page_cache)));
        let whole = if counts_cache { usage.total } else { usage.needed() };
        let outside: f64 = parts.iter().map(|&(_, bytes)| bytes as f64).sum();
        let (part, bytes) =
            parts.into_iter().max_by_key(|&(_, bytes)| bytes).filter(|_| outside > OUTSIDE_SHARE * whole as f64)?;
        Some((part, if part == CgroupPart::SharedMemory { usage.shared_memory } else { bytes }))
    }
}
