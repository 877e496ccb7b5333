//! Reads what a job's cgroup is charged for.

use crate::recording::CgroupUsage;
use crate::remote::Process;
use crate::remote::procfs::group::Group;
use crate::remote::procfs::limits::Limits;
use crate::remote::procfs::mounts;

/// Less is not worth a look at the mounts.
const SMALLEST_SHARED_MEMORY: u64 = 16 << 20;

/// `None` if no group was chosen and no cgroup has a limit.
pub fn usage(process: &Process, limits: &Limits, chosen: Option<&Group>) -> Option<CgroupUsage> {
    let mut usage = limits.usage(chosen.and_then(Group::folder))?;
    if usage.shared_memory >= SMALLEST_SHARED_MEMORY {
        // One with much more is charged to others too.
        let plausible = usage.shared_memory / 10..=usage.shared_memory.saturating_add(usage.shared_memory / 10);
        let fillings = mounts::fillings(process).into_iter().filter(|(_, bytes)| plausible.contains(bytes));
        usage.fullest_tmpfs = fillings.max_by_key(|(_, bytes)| *bytes);
    }
    Some(usage)
}

/// The same for one look.
pub fn usage_now(process: &Process, chosen: Option<&Group>) -> Option<CgroupUsage> {
    usage(process, &Limits::of(process.pid as u32), chosen)
}
