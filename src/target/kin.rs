//! Finds a process's descendants again and again, cheaply.

use super::process::descendants;
use std::fs;
use std::time::{Duration, Instant};

/// A container may be shown a made-up `/proc/loadavg`, so that is trusted for no longer.
const LONGEST_TRUST: Duration = Duration::from_secs(1);

pub struct Kin {
    ancestor: i32,
    found: Vec<i32>,
    /// When they were looked for, and the newest PID just before.
    searched: Option<(Instant, u32)>,
}

fn newest_pid() -> Option<u32> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().nth(4)?.parse().ok().filter(|&pid| pid != 0)
}

impl Kin {
    pub fn of(ancestor: i32) -> Self {
        Self { ancestor, found: Vec::new(), searched: None }
    }

    /// May include some that have just ended. The search reads a file for every process on the machine,
    /// so it is skipped while none has been started.
    pub fn descendants(&mut self) -> &[i32] {
        let newest = newest_pid();
        if self.searched.is_none_or(|(time, pid)| Some(pid) != newest || time.elapsed() > LONGEST_TRUST) {
            self.searched = newest.map(|pid| (Instant::now(), pid));
            self.found = descendants(self.ancestor);
        }
        &self.found
    }
}
