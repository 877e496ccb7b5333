//! Finds a process's descendants again and again, cheaply, also after their parents have gone.

use super::pids::{all_pids, descendants};
use rustc_hash::FxHashSet;
use std::fs;
use std::time::{Duration, Instant};

/// A container may be shown a made-up `/proc/loadavg`, so that is trusted for no longer until it has changed.
const FIRST_TRUST: Duration = Duration::from_secs(1);
const LONGEST_TRUST: Duration = Duration::from_secs(20);

pub struct ChildScanner {
    ancestor: i32,
    found: Vec<i32>,
    /// Every process on the machine at the last search.
    seen: FxHashSet<i32>,
    /// When they were looked for, and the newest PID just before.
    searched: Option<(Instant, u32)>,
    first_newest: Option<u32>,
}

fn newest_pid() -> Option<u32> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().nth(4)?.parse().ok().filter(|&pid| pid != 0)
}

impl ChildScanner {
    pub fn of(ancestor: i32) -> Self {
        Self {
            ancestor,
            found: Vec::new(),
            seen: all_pids().into_iter().collect(),
            searched: None,
            first_newest: newest_pid(),
        }
    }

    /// May include some that have just ended. The search reads a file for every process on the machine,
    /// so it is skipped while none has been started. `is_orphan` is asked of each new process that is not in the tree.
    pub fn descendants(&mut self, is_orphan: impl Fn(i32) -> bool) -> &[i32] {
        let newest = newest_pid();
        let trust = if newest == self.first_newest { FIRST_TRUST } else { LONGEST_TRUST };
        if self.searched.is_none_or(|(time, pid)| Some(pid) != newest || time.elapsed() > trust) {
            self.searched = newest.map(|pid| (Instant::now(), pid));
            let all = all_pids();
            let before: FxHashSet<i32> =
                std::mem::replace(&mut self.found, descendants(self.ancestor)).into_iter().collect();
            let in_tree: FxHashSet<i32> = self.found.iter().copied().collect();
            let is_descendant = |pid: &i32| before.contains(pid) || (!self.seen.contains(pid) && is_orphan(*pid));
            let orphans: Vec<i32> =
                all.iter().copied().filter(|pid| !in_tree.contains(pid) && is_descendant(pid)).collect();
            self.found.extend(orphans);
            self.seen = all.into_iter().collect();
        }
        &self.found
    }
}
