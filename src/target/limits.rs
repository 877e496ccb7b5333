//! The limits on a process's memory, and what the kernel has done about them. Nothing here changes one.

use super::process::Status;
use crate::recording::Limit;
use std::fs;
use std::path::{Path, PathBuf};

/// Version 1 writes "no limit" as a number near this.
const UNLIMITED: u64 = 1 << 62;

struct Group {
    folder: PathBuf,
    name: String,
}

pub struct Limits {
    pid: u32,
    memberships: String,
    /// Its own cgroup, and then every ancestor.
    groups: Vec<Group>,
    is_version_1: bool,
}

/// The number after `key` in a file of such lines.
fn entry(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.trim().parse().ok())
}

fn text_of(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn memberships(pid: u32) -> String {
    text_of(&format!("/proc/{pid}/cgroup"))
}

/// The limits with the least room left.
pub struct Nearest {
    /// Of those that the OOM killer enforces.
    pub deadly: Option<Limit>,
    pub any: Option<Limit>,
}

impl Group {
    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.folder.join(file)).unwrap_or_default()
    }
}

impl Limits {
    pub fn of(pid: u32) -> Self {
        let memberships = memberships(pid);
        let (groups, is_version_1) = locate(&memberships, &text_of("/proc/self/mountinfo")).unwrap_or_default();
        Self { pid, memberships, groups, is_version_1 }
    }

    /// Those of a live process, if it is another one or has moved to another cgroup.
    pub fn if_changed(&self, pid: u32) -> Option<Self> {
        let is_alive = |_: &Self| Status::read(format!("/proc/{pid}")).is_ok_and(|status| status.bytes("VmRSS") > 0);
        (pid != self.pid || memberships(pid) != self.memberships).then(|| Self::of(pid)).filter(is_alive)
    }

    fn of_group(&self, group: &Group) -> Option<Limit> {
        let (limit, usage, prefix) = match self.is_version_1 {
            true => ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            false => ("memory.max", "memory.current", ""),
        };
        let bytes = group.read(limit).trim().parse().ok().filter(|&bytes| bytes < UNLIMITED)?;
        let statistics = group.read("memory.stat");
        let cache = ["active_file", "inactive_file", "slab_reclaimable"]
            .map(|key| entry(&statistics, &format!("{prefix}{key}")));
        let used = cache.into_iter().flatten().fold(group.read(usage).trim().parse().ok()?, u64::saturating_sub);
        Some(Limit { name: format!("the limit of cgroup {}", group.name), bytes, used })
    }

    fn of_machine() -> Option<Limit> {
        let memory = Status::from_file("/proc/meminfo").ok()?;
        let bytes = memory.bytes("MemTotal") + memory.bytes("SwapTotal");
        let used = bytes.saturating_sub(memory.bytes("MemAvailable") + memory.bytes("SwapFree"));
        Some(Limit { name: "the machine's memory".into(), bytes, used })
    }

    fn of_address_space(&self) -> Option<Limit> {
        let limits = fs::read_to_string(format!("/proc/{}/limits", self.pid)).ok()?;
        let bytes = limits
            .lines()
            .find_map(|line| line.strip_prefix("Max address space")?.split_whitespace().next()?.parse().ok())?;
        let used = Status::read(format!("/proc/{}", self.pid)).ok()?.bytes("VmSize");
        Some(Limit { name: "its limit on address space (ulimit -v)".into(), bytes, used })
    }

    pub fn nearest(&self) -> Nearest {
        let deadly = self
            .groups
            .iter()
            .filter_map(|group| self.of_group(group))
            .chain(Self::of_machine())
            .min_by_key(Limit::headroom);
        Nearest { any: deadly.clone().into_iter().chain(self.of_address_space()).min_by_key(Limit::headroom), deadly }
    }

    /// How many processes the OOM killer has ended: in the process's cgroup, and on the whole machine.
    pub fn kills(&self) -> (Option<u64>, u64) {
        let file = if self.is_version_1 { "memory.oom_control" } else { "memory.events" };
        let own = self.groups.iter().find_map(|group| entry(&group.read(file), "oom_kill"));
        (own, entry(&text_of("/proc/vmstat"), "oom_kill").unwrap_or(0))
    }

    /// How often each cgroup has run out, by its limit.
    pub fn exhaustions(&self) -> Vec<(Limit, u64)> {
        let count = |group: &Group| match self.is_version_1 {
            true => group.read("memory.failcnt").trim().parse().ok(),
            false => {
                entry(&group.read("memory.events.local"), "oom").or_else(|| entry(&group.read("memory.events"), "oom"))
            }
        };
        self.groups.iter().filter_map(|group| self.of_group(group).zip(count(group))).collect()
    }

    /// The percentage of the last ten seconds in which everything waited for memory.
    pub fn pressure(&self) -> f64 {
        let own = self.groups.iter().map(|group| group.read("memory.pressure")).find(|text| !text.is_empty());
        let text = own.or_else(|| fs::read_to_string("/proc/pressure/memory").ok()).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix("full avg10=")?.split(' ').next()?.parse().ok()).unwrap_or(0.0)
    }

    pub fn is_same_place(&self, other: &Self) -> bool {
        self.groups.first().map(|group| &group.folder) == other.groups.first().map(|group| &group.folder)
    }

    pub fn is_version_1(&self) -> bool {
        self.is_version_1
    }
}

/// Also returns whether they are of version 1.
fn locate(memberships: &str, mounts: &str) -> Option<(Vec<Group>, bool)> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let entries = || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let old = entries().find(|(controllers, _)| has_memory(controllers));
    let (_, path) = old.or_else(|| entries().find(|(controllers, _)| controllers.is_empty()))?;
    let groups = |line: &str| {
        let (place, kind) = line.split_once(" - ")?;
        let (place, kind): (Vec<_>, Vec<_>) = (place.split(' ').collect(), kind.split(' ').collect());
        let is_right =
            if old.is_some() { kind[0] == "cgroup" && has_memory(kind.get(2)?) } else { kind[0] == "cgroup2" };
        // A container sees only its own part of the tree.
        let (root, mounted) = (Path::new(place.get(3)?), Path::new(place.get(4)?));
        let inside = Path::new(path).strip_prefix(root).ok().filter(|inside| is_right && !inside.starts_with(".."))?;
        Some(
            inside
                .ancestors()
                .map(|it| Group {
                    folder: mounted.join(it),
                    name: root.join(it).components().as_path().display().to_string(),
                })
                .collect(),
        )
    };
    Some((mounts.lines().rev().find_map(groups)?, old.is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn the_tightest_ancestor_counts_without_its_page_cache_in_either_version() {
        for (membership, kind, files) in [
            ("0::/job/step", "cgroup2 none rw", ["memory.max", "memory.current", "inactive_file"]),
            (
                "0::/\n4:cpu,memory:/job/step",
                "cgroup none rw,cpu,memory",
                ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
            ),
        ] {
            let tree = tempfile::tempdir().unwrap();
            fs::create_dir_all(tree.path().join("job/step")).unwrap();
            for (group, limit) in [("job", "1000"), ("job/step", "5000")] {
                let texts = [
                    (files[0], limit.to_owned()),
                    (files[1], "900".into()),
                    ("memory.stat", format!("{} 300", files[2])),
                ];
                texts.iter().for_each(|(file, text)| fs::write(tree.path().join(group).join(file), text).unwrap());
            }
            let (groups, is_version_1) =
                locate(membership, &format!("1 2 0:3 / {} rw - {kind}", tree.path().display())).unwrap();
            let limit = Limits { pid: 0, memberships: membership.into(), groups, is_version_1 }.nearest().any.unwrap();
            assert_eq!(limit, Limit { name: "the limit of cgroup /job".into(), bytes: 1000, used: 600 });
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_text_leads_only_to_ancestors(memberships in "([0-9]:(memory)?:[/a.]{0,6}\n){0,3}", mounts in "((1 2 3 )?[/a ]{0,7}( - cgroup2?( x memory)?)?\n){0,3}") {
            prop_assert!(locate(&memberships, &mounts).is_none_or(|(groups, _)| groups.len() <= 4));
        }
    }
}
