//! The limits on a process's memory, and what the kernel has done about them. Nothing here changes one.

use super::cgroups::{Cgroup, Cgroups, entry};
use super::live_thread::live_folder;
use super::status::Status;
use crate::recording::{CgroupUsage, Limit};
use procfs_core::FromRead;
use procfs_core::process::LimitValue;
use std::fs;
use std::path::Path;

/// Version 1 writes "no limit" as a number near this.
const UNLIMITED: u64 = 1 << 62;

pub struct Limits {
    pid: u32,
    memberships: Vec<u8>,
    cgroups: Cgroups,
}

/// The limits with the least room left.
pub struct Nearest {
    /// Among the limits that the OOM killer enforces. Swap that the job may use counts.
    pub deadly: Option<Limit>,
    /// Among those, and the limit on address space, at which allocations fail.
    pub hard: Option<Limit>,
    /// Among the limits beyond which the job is only slowed down: it is throttled, or starts to swap.
    pub soft: Option<Limit>,
    /// Among all limits. Room below this one is truly spare.
    pub any: Option<Limit>,
}

fn tightest(limits: impl IntoIterator<Item = Limit>) -> Option<Limit> {
    limits.into_iter().min_by_key(Limit::headroom)
}

/// How many processes the OOM killer had ended at one moment.
pub struct Kills {
    /// From the process's cgroup outwards. `None` where there is no such count, or no longer.
    by_group: Vec<Option<u64>>,
    on_machine: Option<u64>,
}

impl Kills {
    /// By the narrowest count that both have. A cgroup may be removed with its last process.
    pub fn since(&self, before: &Self) -> u64 {
        let mut pairs = self.by_group.iter().zip(&before.by_group).chain([(&self.on_machine, &before.on_machine)]);
        pairs.find_map(|(&now, &before)| Some(now?.saturating_sub(before?))).unwrap_or(0)
    }
}

impl Limits {
    pub fn of(pid: u32) -> Self {
        let folder = live_folder(pid as i32).unwrap_or_else(|| format!("/proc/{pid}").into());
        let memberships = fs::read(folder.join("cgroup")).unwrap_or_default();
        Self { pid, cgroups: Cgroups::of(&folder, &memberships), memberships }
    }

    /// The limits of a live process, if it is another one or has moved to another cgroup.
    pub fn if_changed(&self, pid: u32) -> Option<Self> {
        let memberships = fs::read(live_folder(pid as i32)?.join("cgroup")).ok()?;
        if pid == self.pid && memberships == self.memberships {
            return None;
        }
        let changed = Self::of(pid);
        // It may have ended meanwhile.
        live_folder(pid as i32).map(|_| changed)
    }

    /// Whether it may have a cgroup's limit that cannot be seen from here.
    pub fn may_be_hidden(&self) -> bool {
        self.cgroups.is_foreign && self.cgroups.groups.iter().all(|group| self.maximum(group).is_none())
    }

    fn maximum(&self, group: &Cgroup) -> Option<u64> {
        let file = if self.is_version_1() { "memory.limit_in_bytes" } else { "memory.max" };
        group.number(file).filter(|&bytes| bytes < UNLIMITED)
    }

    /// What the cgroup uses, without the caches that the kernel would drop before it kills.
    fn used(&self, group: &Cgroup) -> Option<u64> {
        let (file, prefix) =
            if self.is_version_1() { ("memory.usage_in_bytes", "total_") } else { ("memory.current", "") };
        let mut used = group.number(file)?;
        let statistics = group.read("memory.stat");
        for key in ["active_file", "inactive_file", "slab_reclaimable"] {
            used = used.saturating_sub(entry(&statistics, &format!("{prefix}{key}")).unwrap_or(0));
        }
        Some(used)
    }

    /// Its limit on what is in memory.
    fn of_group(&self, group: &Cgroup) -> Option<Limit> {
        let bytes = self.maximum(group)?;
        Some(Limit { name: format!("the limit of cgroup {}", group.name), bytes, used: self.used(group)? })
    }

    fn throttling(&self, group: &Cgroup) -> Option<Limit> {
        let bytes = group.number("memory.high")?;
        let name = format!("the level at which cgroup {} is throttled (memory.high)", group.name);
        Some(Limit { name, bytes, used: self.used(group)? })
    }

    /// How much more the process may put into swap. Any of its cgroups may limit that.
    fn swap_room(&self, machine: &Status) -> u64 {
        let mut room = machine.bytes("SwapFree");
        let Some(own) = self.cgroups.groups.first().filter(|_| room > 0) else { return 0 };
        // At this setting a cgroup that is at its limit does not swap at all.
        let global = || fs::read_to_string("/proc/sys/vm/swappiness").ok()?.trim().parse().ok();
        if own.number("memory.swappiness").or_else(global) == Some(0) {
            return 0;
        }
        for group in &self.cgroups.groups {
            if let Some(most) = group.number("memory.swap.max") {
                room = room.min(most.saturating_sub(group.number("memory.swap.current").unwrap_or(0)));
            }
        }
        room
    }

    /// `limit` is the group's own, and `room` what may still go into swap.
    fn with_swap(&self, group: &Cgroup, limit: &Limit, room: u64) -> Limit {
        let swapped = if self.is_version_1() {
            entry(&group.read("memory.stat"), "total_swap")
        } else {
            group.number("memory.swap.current")
        };
        let swapped = swapped.unwrap_or(0);
        // Version 1 limits the sum.
        let both = group.number("memory.memsw.limit_in_bytes").unwrap_or(UNLIMITED);
        let bytes = limit.bytes.saturating_add(swapped).saturating_add(room).min(both);
        let name = if bytes > limit.bytes { format!("{} with its swap", limit.name) } else { limit.name.clone() };
        Limit { name, bytes, used: limit.used.saturating_add(swapped) }
    }

    fn of_machine(machine: &Status) -> Limit {
        let bytes = machine.bytes("MemTotal") + machine.bytes("SwapTotal");
        let used = bytes.saturating_sub(machine.bytes("MemAvailable") + machine.bytes("SwapFree"));
        Limit { name: "the machine's memory".into(), bytes, used }
    }

    fn of_address_space(&self) -> Option<Limit> {
        let limits = procfs_core::process::Limits::from_file(format!("/proc/{}/limits", self.pid)).ok()?;
        let LimitValue::Value(bytes) = limits.max_address_space.soft_limit else { return None };
        let used = Status::read(live_folder(self.pid as i32)?).ok()?.bytes("VmSize");
        Some(Limit { name: Limit::ADDRESS_SPACE.into(), bytes, used })
    }

    pub fn nearest(&self) -> Nearest {
        self.nearest_on(Status::from_file("/proc/meminfo").ok())
    }

    fn nearest_on(&self, machine: Option<Status>) -> Nearest {
        let swap_room = machine.as_ref().map_or(0, |machine| self.swap_room(machine));
        let mut deadly = Vec::new();
        let mut soft = Vec::new();
        for group in &self.cgroups.groups {
            soft.extend(self.throttling(group));
            let Some(limit) = self.of_group(group) else { continue };
            let with_swap = self.with_swap(group, &limit, swap_room);
            if with_swap.bytes > limit.bytes {
                soft.push(limit);
            }
            deadly.push(with_swap);
        }
        deadly.extend(machine.as_ref().map(Self::of_machine));
        let deadly = tightest(deadly);
        let hard = tightest(deadly.clone().into_iter().chain(self.of_address_space()));
        let soft = tightest(soft);
        let any = tightest(hard.clone().into_iter().chain(soft.clone()));
        Nearest { deadly, hard, soft, any }
    }

    /// Of the cgroup in the folder `chosen`, or else of the one whose limit is nearest.
    pub fn usage(&self, chosen: Option<&Path>) -> Option<CgroupUsage> {
        let groups = &self.cgroups.groups;
        let chosen = groups.iter().position(|group| Some(&*group.folder) == chosen);
        let room = |index: usize| Some((self.of_group(&groups[index])?.headroom(), index));
        let index = chosen.or_else(|| Some((0..groups.len()).filter_map(room).min()?.1))?;
        let limit = groups[index..].iter().filter_map(|group| self.maximum(group)).min();
        Some(CgroupUsage { is_chosen: chosen.is_some(), limit, ..groups[index].usage(self.is_version_1())? })
    }

    pub fn kills(&self) -> Kills {
        let groups = self.cgroups.groups.iter();
        // In version 1 a cgroup does not count the kills below it.
        let by_group = if self.is_version_1() {
            groups.take(1).map(|group| entry(&group.read("memory.oom_control"), "oom_kill")).collect()
        } else {
            groups.map(|group| entry(&group.read("memory.events"), "oom_kill")).collect()
        };
        let on_machine = entry(&fs::read_to_string("/proc/vmstat").unwrap_or_default(), "oom_kill");
        Kills { by_group, on_machine }
    }

    /// How often each cgroup has run out, by its limit.
    pub fn exhaustions(&self) -> Vec<(Limit, u64)> {
        let swap_room = Status::from_file("/proc/meminfo").map_or(0, |machine| self.swap_room(&machine));
        let mut exhaustions = Vec::new();
        for group in &self.cgroups.groups {
            let Some(limit) = self.of_group(group) else { continue };
            let count = if self.is_version_1() {
                let of_both = group.number("memory.memsw.failcnt").unwrap_or(0);
                group.number("memory.failcnt").map(|count| count.saturating_add(of_both))
            } else {
                entry(&group.read("memory.events.local"), "oom").or_else(|| entry(&group.read("memory.events"), "oom"))
            };
            if let Some(count) = count {
                // The name stays as it is, since readings are paired by it.
                exhaustions
                    .push((Limit { name: limit.name.clone(), ..self.with_swap(group, &limit, swap_room) }, count));
            }
        }
        exhaustions
    }

    /// The percentage of the last ten seconds in which everything waited for memory.
    pub fn pressure(&self) -> f64 {
        let own = self.cgroups.groups.iter().map(|group| group.read("memory.pressure")).find(|text| !text.is_empty());
        let text = own.or_else(|| fs::read_to_string("/proc/pressure/memory").ok()).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix("full avg10=")?.split(' ').next()?.parse().ok()).unwrap_or(0.0)
    }

    pub fn is_same_place(&self, other: &Self) -> bool {
        let place =
            |limits: &Self| limits.cgroups.groups.first().map(|group| (group.name.clone(), group.folder.clone()));
        place(self) == place(other)
    }

    pub fn is_version_1(&self) -> bool {
        self.cgroups.is_version_1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a process in `job/step`, on a machine with so many KiB of free swap.
    fn nearest(is_version_1: bool, swap: u64, files: &[(&str, &str)]) -> Nearest {
        let tree = tempfile::tempdir().unwrap();
        fs::create_dir_all(tree.path().join("job/step")).unwrap();
        let meminfo = format!("MemTotal: 900 kB\nMemAvailable: 800 kB\nSwapTotal: {swap} kB\nSwapFree: {swap} kB");
        for (file, text) in [("meminfo", meminfo.as_str()), ("job/step/memory.swappiness", "60")].iter().chain(files) {
            fs::write(tree.path().join(file), text).unwrap();
        }
        let cgroups = Cgroups::below(tree.path(), "job/step", is_version_1);
        Limits { pid: 0, memberships: Vec::new(), cgroups }
            .nearest_on(Status::from_file(tree.path().join("meminfo")).ok())
    }

    fn limit(name: &str, bytes: u64, used: u64) -> Option<Limit> {
        Some(Limit { name: format!("the limit of cgroup {name}"), bytes, used })
    }

    const OLD: [(&str, &str); 5] = [
        ("job/memory.limit_in_bytes", "1000"),
        ("job/memory.usage_in_bytes", "900"),
        ("job/memory.stat", "total_inactive_file 300"),
        ("job/step/memory.limit_in_bytes", "5000"),
        ("job/step/memory.usage_in_bytes", "900"),
    ];
    const NEW: [(&str, &str); 5] = [
        ("job/memory.max", "1000"),
        ("job/memory.current", "900"),
        ("job/memory.stat", "inactive_file 300"),
        ("job/step/memory.max", "5000"),
        ("job/step/memory.current", "900"),
    ];

    #[test]
    fn the_tightest_ancestor_counts_without_its_page_cache_in_either_version() {
        for found in [nearest(true, 0, &OLD), nearest(false, 0, &NEW)] {
            assert_eq!(found.any, limit("/job", 1000, 600));
            assert_eq!(found.deadly, found.any);
            assert_eq!(found.soft, None);
        }
    }

    #[test]
    fn the_usage_is_split_alike_in_either_version() {
        let old = "total_rss 100\ntotal_cache 700\ntotal_shmem 200\ntotal_inactive_file 300";
        let new = "anon 100\nfile 700\nshmem 200\ninactive_file 300\nkernel 60\nsock 30";
        let before_5_18 = "anon 100\nfile 700\nshmem 200\ninactive_file 300\nslab 40\npagetables 20\nsock 30";
        for (files, statistics) in [(OLD, old), (NEW, new), (NEW, before_5_18)] {
            let tree = tempfile::tempdir().unwrap();
            fs::create_dir_all(tree.path().join("job/step")).unwrap();
            let more = [("job/step/memory.stat", statistics), ("job/step/memory.kmem.usage_in_bytes", "90")];
            for (file, text) in files.iter().chain(&more) {
                fs::write(tree.path().join(file), text).unwrap();
            }
            let cgroups = Cgroups::below(tree.path(), "job/step", statistics == old);
            let limits = Limits { pid: 0, memberships: Vec::new(), cgroups };
            let it = limits.usage(Some(&tree.path().join("job/step"))).unwrap();
            assert_eq!([it.processes, it.shared_memory, it.page_cache, it.kernel, it.other()], [100, 200, 500, 90, 10]);
            assert_eq!((it.working_set(), it.limit, it.is_chosen), (600, Some(1000), true));
            assert_eq!(limits.usage(None).unwrap().name, "/job");
        }
    }

    #[test]
    fn swap_puts_the_kill_off_as_far_as_it_is_allowed() {
        let old = [
            ("job/memory.memsw.limit_in_bytes", "1500"),
            ("job/memory.stat", "total_inactive_file 300\ntotal_swap 100"),
        ];
        let new = [
            ("job/step/memory.swap.max", "500"),
            ("job/step/memory.swap.current", "100"),
            ("job/memory.swap.current", "100"),
        ];
        for found in [nearest(true, 8, &[&OLD[..], &old].concat()), nearest(false, 8, &[&NEW[..], &new].concat())] {
            assert_eq!(found.deadly, limit("/job with its swap", 1500, 700));
            assert_eq!(found.any, limit("/job", 1000, 600));
        }
        assert_eq!(nearest(false, 2, &NEW).deadly, limit("/job with its swap", 1000 + 2048, 600));
        for forbidding in ["job/memory.swap.max", "job/step/memory.swappiness"] {
            assert_eq!(nearest(false, 8, &[&NEW[..], &[(forbidding, "0")]].concat()).deadly, limit("/job", 1000, 600));
        }
    }
}
