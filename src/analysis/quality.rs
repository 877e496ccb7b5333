//! How far a recording can be trusted, and what it cost the target.

use super::Selection;
use super::thresholds::{LEAST_WHOLE_STACKS_SHARE, MOST_LOST_SHARE};
use crate::recording::{Process, Recording};

pub struct Quality {
    pub elapsed_ms: u64,
    pub samples: u64,
    pub lost: u64,
    /// All threads' waits and stops. Those at the start and for the closing account lie outside `elapsed_ms`.
    pub paused_ns: u64,
    /// The same as a share of the recording's length.
    pub overhead: f64,
    /// The share of sampled bytes whose stack reaches its thread's start.
    pub whole_stacks: f64,
    pub longest_pause_ns: u64,
    /// An upper bound on all but one in a thousand pauses.
    pub usual_pause_ns: u64,
    /// An upper bound on half of them.
    pub median_pause_ns: u64,
}

impl Quality {
    pub fn of(recording: &Recording) -> Self {
        let processes = || recording.processes.iter();
        let sum = |field: fn(&Process) -> u64| processes().map(field).fold(0, u64::saturating_add);
        let elapsed_ms = processes().map(|process| process.progress.elapsed_ms).max().unwrap_or(0);
        let stops = || processes().flat_map(|process| process.stops_ns.iter().copied());
        let (mut whole, mut all) = (0.0, 0.0);
        for process in processes() {
            for (stack, amount) in Selection::ALLOCATED.stacks(process) {
                all += amount.bytes;
                whole += if process.stacks[stack as usize].is_whole { amount.bytes } else { 0.0 };
            }
        }
        let longest_pause_ns =
            processes().map(|process| process.progress.longest_wait_ns).chain(stops()).max().unwrap_or(0);
        let waits = processes()
            .flat_map(|process| process.progress.wait_histogram.iter().zip(1..).map(|(&count, bit)| (1 << bit, count)));
        let pauses: Vec<(u64, u64)> = waits.chain(stops().map(|stop| (stop, 1))).collect();
        let paused_ns = stops().fold(
            sum(|process| process.progress.waited_ns.saturating_add(process.other_stops_ns)),
            u64::saturating_add,
        );
        Self {
            elapsed_ms,
            samples: sum(|process| process.progress.samples),
            lost: sum(|process| process.progress.lost),
            paused_ns,
            overhead: paused_ns as f64 / 1e6 / sum(|process| process.progress.elapsed_ms).max(1) as f64,
            whole_stacks: if all > 0.0 { whole / all } else { 1.0 },
            longest_pause_ns,
            usual_pause_ns: all_but_one_in(1000, pauses.clone()).min(longest_pause_ns),
            median_pause_ns: all_but_one_in(2, pauses).min(longest_pause_ns),
        }
    }

    pub fn has_lost_many_samples(&self) -> bool {
        self.lost as f64 > MOST_LOST_SHARE * self.samples as f64
    }

    pub fn has_many_broken_stacks(&self) -> bool {
        self.whole_stacks < LEAST_WHOLE_STACKS_SHARE
    }
}

/// `pauses` are pairs of a length and how often it occurred.
fn all_but_one_in(part: u64, mut pauses: Vec<(u64, u64)>) -> u64 {
    pauses.sort_unstable();
    let mut excused = pauses.iter().map(|&(_, count)| count).fold(0, u64::saturating_add) / part;
    for (length, count) in pauses.into_iter().rev() {
        if count > excused {
            return length;
        }
        excused -= count;
    }
    0
}
