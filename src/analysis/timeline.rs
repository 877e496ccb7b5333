//! All processes of a recording on one clock.

use super::evidence::curve::Curve;
use super::{Analysis, Site};
use crate::recording::{Band, Ending, Epoch, Interval, Process, Recording, Series};

/// Rates are taken over about this long.
const RECENT_MS: u64 = 5000;

const SAME_END_MS: u64 = 1000;
const SAMPLES_AVERAGED: usize = 100;

pub struct Clock {
    /// When the first process began, in milliseconds since 1970.
    pub began_unix_ms: u64,
    pub length_ms: u64,
    pub interval_ms: u64,
    pub epoch_ms: u64,
}

impl Clock {
    pub fn of(recording: &Recording) -> Self {
        let processes = || recording.processes.iter();
        let began_unix_ms = processes().map(|process| process.identity.began_unix_ms).min().unwrap_or(0);
        let end = |process: &Process| process.identity.began_unix_ms - began_unix_ms + process.progress.elapsed_ms;
        let length_ms = processes().map(end).max().unwrap_or(0);
        let (interval_ms, epoch_ms) = (Series::<Interval>::width_for(length_ms), Series::<Epoch>::width_for(length_ms));
        Self { began_unix_ms, length_ms, interval_ms, epoch_ms }
    }

    pub fn start_of(&self, process: &Process) -> u64 {
        process.identity.began_unix_ms - self.began_unix_ms
    }

    pub fn interval_count(&self) -> usize {
        self.length_ms.div_ceil(self.interval_ms) as usize
    }

    pub fn epoch_count(&self) -> usize {
        self.length_ms.div_ceil(self.epoch_ms).max(1) as usize
    }

    /// The process's epochs, by number.
    pub fn epochs(&self, process: &Process) -> Vec<(usize, Epoch)> {
        let number = |start: u64| ((start / self.epoch_ms) as usize).min(self.epoch_count() - 1);
        let shifted = process.history.epochs.shifted(self.start_of(process), self.epoch_ms);
        shifted.buckets().iter().map(|(start, epoch)| (number(*start), epoch.clone())).collect()
    }

    /// The sum over the processes, in every interval.
    pub fn levels<'a>(&self, processes: impl IntoIterator<Item = &'a Process>) -> Vec<Level> {
        let mut sums = vec![Level::default(); self.interval_count()];
        let add = |a: Band, b: Band| Band { low: a.low.saturating_add(b.low), high: a.high.saturating_add(b.high) };
        for process in processes {
            let first = (self.start_of(process) / self.interval_ms) as usize;
            let levels = self.levels_of(process);
            // Recordings that time has ended stop a few ticks apart, and that is no fall.
            let lives_on = matches!(process.ending, None | Some(Ending::TimeUp | Ending::Interrupted))
                && self.start_of(process) + process.progress.elapsed_ms + SAME_END_MS >= self.length_ms;
            let last = levels.last().copied().filter(|_| lives_on);
            let levels = levels.into_iter().chain(std::iter::from_fn(|| last));
            for (sum, level) in sums.iter_mut().skip(first).zip(levels) {
                *sum = Level {
                    rss: add(sum.rss, level.rss),
                    held: add(sum.held, level.held),
                    rate: sum.rate + level.rate,
                };
            }
        }
        sums
    }

    /// What is sure keeps its full detail. What sampling makes noisy is averaged over enough samples.
    fn levels_of(&self, process: &Process) -> Vec<Level> {
        let (start, width) = (self.start_of(process), self.interval_ms);
        let shifted = process.history.timeline.shifted(start, width);
        let (mut buckets, mut current) = (shifted.buckets().iter().peekable(), Interval::default());
        let fill = |time| {
            // Where the recorder noted nothing, the last level stands.
            let standing = Interval { allocated: 0, doubtful_ms: 0, ..current };
            current = buckets.next_if(|(start, _)| *start <= time).map_or(standing, |(_, interval)| *interval);
            current
        };
        let times = (start - start % width..start + process.progress.elapsed_ms).step_by(width as usize);
        let intervals: Vec<Interval> = times.map(fill).collect();
        let reach = SAMPLES_AVERAGED * intervals.len() / process.progress.samples.max(1) as usize / 2;
        let per_ms = |index: usize, field: fn(&Interval) -> u64| {
            let reach = reach.min(intervals.len() / 20);
            let near = &intervals[index.saturating_sub(reach)..intervals.len().min(index + reach + 1)];
            near.iter().map(|interval| field(interval) as f64).sum::<f64>() / (near.len() as u64 * width) as f64
        };
        let level = |(index, interval): (usize, &Interval)| {
            let held = |sure: u64| sure.saturating_add(per_ms(index, |it| it.doubtful_ms) as u64);
            let held = Band { low: held(interval.tracked.low), high: held(interval.tracked.high) };
            Level { rss: interval.rss, held, rate: 1000.0 * per_ms(index, |it| it.allocated) }
        };
        intervals.iter().enumerate().map(level).collect()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Level {
    pub rss: Band,
    pub held: Band,
    /// Requested bytes a second.
    pub rate: f64,
}

/// What a site has been doing lately, in bytes a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rates {
    pub growth: f64,
    pub allocation: f64,
}

impl Analysis<'_> {
    pub fn rates(&self, site: &Site) -> Rates {
        let process = &self.recording.processes[site.process];
        let epochs = &process.history.epochs;
        let wanted_ms = process.progress.elapsed_ms.saturating_sub(RECENT_MS);
        let from_ms = epochs.spans().find(|(span, _)| span.end > wanted_ms).map_or(0, |(span, _)| span.start);
        let seconds = process.progress.elapsed_ms.saturating_sub(from_ms).max(1) as f64 / 1000.0;
        let recent = epochs.spans().filter(|(span, _)| span.start >= from_ms);
        let changes = recent.flat_map(|(_, epoch)| site.stacks.iter().filter_map(|stack| epoch.changes.get(stack)));
        let held = Curve::of_groups(process, &[&site.stacks]).remove(0);
        let before = held.within(&(0.0..from_ms as f64)).last().map_or(0.0, |point| point.bytes);
        Rates {
            growth: (held.last().bytes - before) / seconds,
            allocation: changes.map(|change| change.allocated as f64).sum::<f64>() / seconds,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_falls_when_a_process_exits_and_not_when_its_recording_ends() {
        let process = |elapsed_ms, ending| {
            let mut process = Process { ending: Some(ending), ..Process::default() };
            process.progress.elapsed_ms = elapsed_ms;
            process.history.timeline.push(0, Interval { rss: Band::at(100), ..Interval::default() });
            process
        };
        let last_sum = |ending| {
            let processes = vec![process(2000, Ending::TimeUp), process(1800, ending)];
            let recording = Recording { processes, ..Recording::default() };
            Clock::of(&recording).levels(&recording.processes).last().unwrap().rss.low
        };
        assert_eq!([Ending::TimeUp, Ending::Exiting].map(last_sum), [200, 100]);
    }
}
