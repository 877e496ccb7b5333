//! What several processes take together. Pages that they share count once.

use super::{Analysis, Clock};
use crate::recording::{Ending, Process};

/// Recordings that end within this time of each other have ended together.
const SAME_END_MS: u64 = 1000;
/// PIDs are used again, so a line of parents may lead in a circle.
const MOST_ANCESTORS: usize = 16;

impl Process {
    /// Its own pages, and its share of those that others map too.
    pub fn share(&self) -> Option<u64> {
        let last_split = || self.splits.spans().next_back().map(|(_, split)| split.share);
        self.closing_account().and_then(|account| account.share).or_else(last_split)
    }

    /// The last reading by then. One from before the `last_fork` still has the pages that the new process now
    /// counts too, so the next one stands in for it.
    fn share_at(&self, time_ms: u64, last_fork_ms: Option<u64>) -> Option<u64> {
        let readings = || self.splits.spans().map(|(span, split)| (span.start, split.share));
        let before = readings().rfind(|&(at_ms, _)| at_ms <= time_ms);
        let is_current = before.is_some_and(|(at_ms, _)| last_fork_ms.is_none_or(|fork_ms| fork_ms < at_ms));
        let after = readings().find(|&(at_ms, _)| at_ms > time_ms).filter(|_| !is_current);
        before.into_iter().chain(after).map(|(_, share)| share).min().or(self.share())
    }
}

impl Analysis<'_> {
    /// Whether it runs its parent's program, and so began with its parent's memory.
    pub fn is_fork(&self, process: &Process) -> bool {
        self.parent_of(process).is_some_and(|parent| parent.identity.command == process.identity.command)
    }

    /// What it adds to the job at the end. `None` if it has ended before a process that it descends from, or has
    /// made way for another program.
    pub fn closing_share(&self, process: &Process) -> Option<u64> {
        let end = |process: &Process| process.identity.began_unix_ms + process.progress.elapsed_ms;
        let mut ancestors =
            std::iter::successors(self.parent_of(process), |it| self.parent_of(it)).take(MOST_ANCESTORS);
        let is_successor = |other: &Process| {
            let (own, other) = (&process.identity, &other.identity);
            (other.pid, &other.host) == (own.pid, &own.host) && other.began_unix_ms > own.began_unix_ms
        };
        let was_replaced =
            process.ending == Some(Ending::Replaced) && self.recording.processes.iter().any(is_successor);
        let outlives = |other: &Process| end(other) > end(process) + SAME_END_MS;
        // The processes of a container need not be related.
        let is_of_group =
            self.recording.cgroup().is_some_and(|(_, usage)| usage.is_chosen) && process.identity.rank.is_none();
        let has_left_group = is_of_group && self.recording.processes.iter().any(outlives);
        let has_lasted = !was_replaced && !has_left_group && !ancestors.any(outlives);
        let share = process.share().filter(|_| self.recording.processes.len() > 1);
        has_lasted.then(|| share.unwrap_or(process.rss_end()))
    }

    /// What the processes that lived to the end take together.
    pub fn footprint(&self) -> u64 {
        self.recording.processes.iter().filter_map(|process| self.closing_share(process)).fold(0, u64::saturating_add)
    }

    /// The same in each of the clock's intervals.
    pub fn footprints(&self, clock: &Clock) -> Vec<u64> {
        let processes = &self.recording.processes;
        let birth_ms = |process: &Process| clock.start_of(process).saturating_sub(process.identity.missed_ms);
        let mut forks: Vec<u64> = processes.iter().filter(|process| self.is_fork(process)).map(birth_ms).collect();
        forks.sort_unstable();
        let mut sums = vec![0u64; clock.interval_count()];
        for process in processes {
            let (start_ms, is_fork) = (clock.start_of(process), self.is_fork(process));
            let mut sizes: Vec<u64> = clock.levels([process]).iter().map(|level| level.rss.high).collect();
            // A process is found a while after its birth, and had its memory meanwhile too.
            if let Some(first) = sizes.iter().position(|&size| size > 0) {
                let (born, size) = ((birth_ms(process) / clock.interval_ms) as usize, sizes[first]);
                sizes[born.min(first)..first].fill(size);
            }
            for (index, (sum, rss)) in (0..).zip(sums.iter_mut().zip(sizes)).filter(|(_, (_, rss))| *rss > 0) {
                let time_ms = index * clock.interval_ms;
                let last_fork = forks[..forks.partition_point(|&fork| fork < time_ms + clock.interval_ms)].last();
                let last_fork = last_fork.and_then(|fork| fork.checked_sub(start_ms));
                // A fork that ended before its first reading had little but its parent's pages.
                let unread = if is_fork { 0 } else { rss };
                let share = process.share_at(time_ms.saturating_sub(start_ms), last_fork).unwrap_or(unread);
                *sum = sum.saturating_add(share.min(rss));
            }
        }
        sums
    }
}
