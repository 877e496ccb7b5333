//! One stretch of a recording, as a recording of its own.
//!
//! A recording does not keep single blocks, only what each stack held at the end of each epoch. So the stretch is
//! widened to whole epochs, and a stack counts as holding what it has gained since the stretch began.

mod section;

use super::account::Account;
use super::device::Device;
use super::history::{Band, BlockSizeTrend, Change, Epoch, Interval};
use super::memory_history::MemoryHistory;
use super::model::Recording;
use super::process::{Ending, Identity, Process, Progress};
use super::sections::{Section, Sections};
use super::series::{Merge, Series};
use super::stacks::StackId;
use super::training::Training;
use super::usage::{Estimate, Held, Usage};
use super::warnings::{Warning, WarningKind};
use std::collections::BTreeMap;
use std::ops::Range;

impl Recording {
    /// Times count from when the first process began. The result's times count from the start of the stretch.
    /// `None` if no process was recorded in it.
    pub fn between(&self, from_ms: u64, to_ms: u64) -> Option<Self> {
        let began_unix_ms = self.processes.iter().map(|process| process.identity.began_unix_ms).min()?;
        let mut excerpt = Self { processes: Vec::new(), ..self.clone() };
        let mut covered_from_ms = u64::MAX;
        let mut covered_to_ms = 0;
        for process in &self.processes {
            let offset_ms = process.identity.began_unix_ms - began_unix_ms;
            let end_ms = offset_ms + process.progress.elapsed_ms;
            let is_instant_inside = offset_ms == end_ms && (from_ms..=to_ms).contains(&end_ms);
            if from_ms.max(offset_ms) >= to_ms.min(end_ms) && !is_instant_inside {
                continue;
            }
            let stretch = Stretch::of(process, from_ms.saturating_sub(offset_ms), to_ms - offset_ms);
            covered_from_ms = covered_from_ms.min(offset_ms + stretch.from_ms);
            covered_to_ms = covered_to_ms.max(offset_ms + stretch.to_ms);
            excerpt.processes.push(stretch.process(process));
        }
        if excerpt.processes.is_empty() {
            return None;
        }
        if excerpt.processes != self.processes {
            let text = format!(
                "This shows only the stretch from {:.1} s to {:.1} s, as closely as the history allows, and times count \
                 from its start. \"Held\" is what each stack gained in it, so blocks that only replaced older ones do \
                 not show. Counts of blocks, requested bytes and the cost of sampling are scaled from the whole recording.",
                covered_from_ms as f64 / 1000.0,
                covered_to_ms as f64 / 1000.0
            );
            excerpt.warnings.push(Warning::new(WarningKind::Excerpt, text));
        }
        Some(excerpt)
    }
}

/// The part of one process's recording that is kept, on that process's clock.
struct Stretch {
    from_ms: u64,
    to_ms: u64,
    /// Whether it reaches the end, and so has whatever was noted after that too, such as the closing account.
    has_end: bool,
}

impl Stretch {
    fn of(process: &Process, from_ms: u64, to_ms: u64) -> Self {
        let mut wanted = from_ms..to_ms;
        for (span, _) in process.history.epochs.spans() {
            if span.start < to_ms && span.end > from_ms {
                wanted = wanted.start.min(span.start)..wanted.end.max(span.end);
            }
        }
        let end_ms = process.progress.elapsed_ms;
        Self { from_ms: wanted.start, to_ms: wanted.end.min(end_ms), has_end: wanted.end >= end_ms }
    }

    fn length_ms(&self) -> u64 {
        self.to_ms - self.from_ms
    }

    /// On the excerpt's clock, if it lies inside.
    fn time(&self, time_ms: u64) -> Option<u64> {
        if time_ms >= self.to_ms && !self.has_end {
            return None;
        }
        time_ms.checked_sub(self.from_ms)
    }

    /// The part that lies inside, on the excerpt's clock.
    fn clip(&self, span: Range<u64>) -> Option<Range<u64>> {
        let start = self.time(span.start.max(self.from_ms))?;
        let end = if self.has_end { span.end } else { span.end.min(self.to_ms) };
        Some(start..end.checked_sub(self.from_ms)?).filter(|clipped| !clipped.is_empty())
    }

    fn series<T, U>(&self, series: &Series<T>, mut convert: impl FnMut(&T) -> U) -> Series<U> {
        let spans = series.spans().filter_map(|(span, value)| Some((self.clip(span)?, convert(value))));
        // Clipping keeps spans in order, so this cannot fail.
        Series::from_spans(spans).unwrap_or_default()
    }

    fn process(&self, whole: &Process) -> Process {
        if self.from_ms == 0 && self.has_end {
            return whole.clone();
        }
        let in_time = |account: &Account| Some(Account { time_ms: self.time(account.time_ms)?, ..account.clone() });
        let mut earlier_accounts: Vec<Account> = whole.snapshots().filter_map(in_time).collect();
        let last = earlier_accounts.iter().rposition(|account| !account.reason.is_for_comparison());
        let account = last.map(|index| earlier_accounts.remove(index));
        let gaps = whole.gaps.iter().filter_map(|&(from, to)| self.clip(from..to));
        let step_in_time = |step: &Training| Some(Training { time_ms: self.time(step.time_ms)?, ..step.clone() });
        // Stops have no times, so the stretch gets its share of them all.
        let stopped_ns = whole.stops_ns.iter().copied().fold(whole.other_stops_ns, u64::saturating_add);
        Process {
            identity: Identity {
                began_unix_ms: whole.identity.began_unix_ms + self.from_ms,
                missed_ms: whole.identity.missed_ms.saturating_add(self.from_ms),
                ..whole.identity.clone()
            },
            provenance: whole.provenance.clone(),
            modules: whole.modules.clone(),
            frame_addresses: whole.frame_addresses.clone(),
            threads: whole.threads.clone(),
            stacks: whole.stacks.clone(),
            history: self.history(&whole.history),
            devices: whole.devices.iter().map(|(&index, device)| (index, self.device(device))).collect(),
            viewed_device: whole.viewed_device,
            progress: self.progress(whole),
            stops_ns: Vec::new(),
            other_stops_ns: scaled(stopped_ns, self.length_ms(), whole.progress.elapsed_ms),
            gaps: gaps.map(|gap| (gap.start, gap.end)).collect(),
            ending: if self.has_end { whole.ending } else { Some(Ending::TimeUp) },
            account,
            earlier_accounts,
            thread_dump: self.timed(&whole.thread_dump).next(),
            splits: self.series(&whole.splits, |split| *split),
            tail: self.timed(&whole.tail).collect(),
            limit: whole.limit.clone().filter(|_| self.has_end),
            cgroup: whole.cgroup.clone().filter(|_| self.has_end),
            events: self.timed(&whole.events).collect(),
            training: whole.training.iter().filter_map(step_in_time).collect(),
            sections: Sections {
                list: whole.sections.list.iter().filter_map(|it| self.section(it)).collect(),
                omitted: 0,
            },
        }
    }

    /// On the excerpt's clock, if all of it lies inside.
    fn section(&self, section: &Section) -> Option<Section> {
        let start_us = section.start_us.checked_sub(1000 * self.from_ms)?;
        let is_inside = self.has_end || section.end_us <= 1000 * self.to_ms;
        is_inside.then(|| Section { start_us, end_us: section.end_us - 1000 * self.from_ms, ..section.clone() })
    }

    fn timed<'a, T: Clone + 'a>(&self, all: impl IntoIterator<Item = &'a (u64, T)>) -> impl Iterator<Item = (u64, T)> {
        all.into_iter().filter_map(|(time_ms, item)| Some((self.time(*time_ms)?, item.clone())))
    }

    fn progress(&self, whole: &Process) -> Progress {
        let progress = &whole.progress;
        let share = |total: u64| scaled(total, self.length_ms(), progress.elapsed_ms);
        let rss_at = |time_ms| level_at(&whole.history.timeline, time_ms, |interval| interval.rss);
        let rss_start = if self.from_ms == 0 { None } else { rss_at(self.from_ms) };
        let rss_end = if self.has_end { None } else { rss_at(self.to_ms) };
        Progress {
            elapsed_ms: self.length_ms(),
            rss_start: rss_start.unwrap_or(progress.rss_start),
            rss_end: rss_end.unwrap_or(progress.rss_end),
            rss_high: 0,
            samples: share(progress.samples),
            lost: share(progress.lost),
            waited_ns: share(progress.waited_ns),
            longest_wait_ns: progress.longest_wait_ns,
            wait_histogram: progress.wait_histogram.iter().copied().map(share).collect(),
        }
    }

    fn device(&self, whole: &Device) -> Device {
        let mut device = Device {
            history: self.history(&whole.history),
            reserved: self.series(&whole.reserved, |band| *band),
            events: whole.events,
            lost: whole.lost,
            refusal: whole.refusal.and_then(|it| Some(super::Refusal { time_ms: self.time(it.time_ms)?, ..it })),
            ..Device::default()
        };
        for mut entry in whole.trace.iter().copied() {
            if let Some(time_ms) = self.time(entry.time_ms) {
                entry.time_ms = time_ms;
                device.trace.push_back(entry);
            }
        }
        if let Some(mut oom) = whole.oom.clone()
            && let Some(time_ms) = self.time(oom.request.time_ms)
        {
            oom.request.time_ms = time_ms;
            device.oom = Some(oom);
        }
        device
    }

    fn history(&self, whole: &MemoryHistory) -> MemoryHistory {
        let mut gains = Gains::default();
        for (_, epoch) in whole.epochs.spans().take_while(|(span, _)| span.end <= self.from_ms) {
            gains.held_before.extend(epoch.changes.iter().map(|(&stack, change)| (stack, change.resident)));
        }
        let epochs = self.series(&whole.epochs, |epoch| gains.rebase(epoch));
        let mut history = MemoryHistory { timeline: self.timeline(&whole.timeline), ..MemoryHistory::default() };

        let mut all = Epoch::default();
        let mut peak_span = 0..0;
        for (span, epoch) in epochs.spans() {
            if epoch.peak > all.peak {
                peak_span = span;
            }
            all.merge(epoch.clone());
        }
        for (&stack, change) in &all.changes {
            let scale = StackScale::of(whole, stack);
            let held = |gained: u64| scale.held(gained, gains.held_before(stack), change.allocated);
            let (allocated, allocated_blocks) = scale.allocated(change.allocated);
            history.usage.insert(stack, Usage { held: held(change.resident), allocated, allocated_blocks });
            if let Some(at_peak) = change.at_peak.filter(|&bytes| bytes > 0) {
                history.peak.insert(stack, held(at_peak));
            }
        }
        let in_peak_epoch = history.timeline.spans().filter(|(span, _)| peak_span.contains(&span.start));
        let highest = in_peak_epoch.rev().max_by_key(|(_, interval)| interval.tracked.high);
        history.peak_ms = highest.map_or(peak_span.start, |(span, _)| span.start);

        for (&stack, trend) in &whole.size_trends {
            if let (Some(first_ms), Some(last_ms)) = (self.time(trend.first.0), self.time(trend.last.0)) {
                let trend =
                    BlockSizeTrend { first: (first_ms, trend.first.1), last: (last_ms, trend.last.1), ..*trend };
                history.size_trends.insert(stack, trend);
            }
        }
        MemoryHistory { epochs, ..history }
    }

    fn timeline(&self, whole: &Series<Interval>) -> Series<Interval> {
        let mut tracked_before = 0;
        let mut doubtful_before = 0;
        if let Some((span, before)) = whole.spans().rfind(|(span, _)| span.start < self.from_ms) {
            tracked_before = level_at(whole, self.from_ms, |interval| interval.tracked).unwrap_or(0);
            doubtful_before = before.doubtful_ms / (span.end - span.start);
        }
        let gained = |bytes: u64| bytes.saturating_sub(tracked_before);
        let spans = whole.spans().filter_map(|(span, interval)| {
            let clipped = self.clip(span.clone())?;
            let clipped_ms = clipped.end - clipped.start;
            let share = |total: u64| scaled(total, clipped_ms, span.end - span.start);
            let interval = Interval {
                rss: interval.rss,
                tracked: Band { low: gained(interval.tracked.low), high: gained(interval.tracked.high) },
                doubtful_ms: share(interval.doubtful_ms).saturating_sub(doubtful_before.saturating_mul(clipped_ms)),
                allocated: share(interval.allocated),
            };
            Some((clipped, interval))
        });
        Series::from_spans(spans).unwrap_or_default()
    }
}

/// `total` times `part / whole`, rounded up so that something never becomes nothing.
fn scaled(total: u64, part: u64, whole: u64) -> u64 {
    let scaled = (u128::from(total) * u128::from(part)).div_ceil(u128::from(whole.max(1)));
    u64::try_from(scaled).unwrap_or(u64::MAX)
}

/// The best guess at a value at one moment: the middle of where the bands before and after that moment meet.
fn level_at(timeline: &Series<Interval>, time_ms: u64, band_of: impl Fn(&Interval) -> Band) -> Option<u64> {
    let before = timeline.spans().rfind(|(span, _)| span.start < time_ms).map(|(_, interval)| band_of(interval));
    let after = timeline.spans().find(|(span, _)| span.end > time_ms).map(|(_, interval)| band_of(interval));
    let before = before.or(after)?;
    let after = after.unwrap_or(before);
    // Where they do not meet, the value leapt after that moment.
    let meeting = before.low.max(after.low).midpoint(before.high.min(after.high));
    Some(meeting.clamp(before.low.min(before.high), before.high))
}

/// Turns what stacks hold into what they have gained since the stretch began.
#[derive(Default)]
struct Gains {
    held_before: BTreeMap<StackId, u64>,
    /// At the end of the last epoch that was rebased, and their sum.
    gained: BTreeMap<StackId, u64>,
    total: u128,
}

impl Gains {
    fn held_before(&self, stack: StackId) -> u64 {
        self.held_before.get(&stack).copied().unwrap_or(0)
    }

    /// Must be called for each epoch of the stretch in turn.
    fn rebase(&mut self, epoch: &Epoch) -> Epoch {
        let mut changes = BTreeMap::new();
        let mut total_at_peak = self.total;
        for (&stack, change) in &epoch.changes {
            let held_before = self.held_before(stack);
            let resident = change.resident.saturating_sub(held_before);
            let at_peak = change.at_peak.map(|bytes| bytes.saturating_sub(held_before));
            let previous = self.gained.insert(stack, resident).unwrap_or(0);
            self.total = self.total + u128::from(resident) - u128::from(previous);
            total_at_peak = total_at_peak + u128::from(at_peak.unwrap_or(previous)) - u128::from(previous);
            changes.insert(stack, Change { resident, at_peak, allocated: change.allocated });
        }
        // Stacks that gave older memory back count for nothing here, so the gains may be highest at the epoch's end.
        if self.total > total_at_peak {
            for change in changes.values_mut() {
                change.at_peak = Some(change.resident);
            }
        }
        Epoch { changes, peak: u64::try_from(total_at_peak.max(self.total)).unwrap_or(u64::MAX) }
    }
}

/// One stack's figures for the whole recording. Epochs have only bytes, so the rest is scaled from these.
struct StackScale {
    /// When it held most, at the end or at the peak.
    held: Held,
    usage: Usage,
}

impl StackScale {
    fn of(history: &MemoryHistory, stack: StackId) -> Self {
        let usage = history.usage.get(&stack).copied().unwrap_or_default();
        let at_peak = history.peak.get(&stack).copied().unwrap_or_default();
        let mut held = std::cmp::max_by_key(usage.held, at_peak, |held| held.resident.bytes);
        if held.resident.bytes == 0 {
            let allocated = usage.allocated;
            held = Held { resident: allocated, requested: allocated, unweighed: 0, blocks: usage.allocated_blocks };
        }
        Self { held, usage }
    }

    /// Samples that are held all through the stretch cancel out of a gain. Those that came or went add to its variance.
    fn held(&self, gained: u64, held_before: u64, allocated: u64) -> Held {
        if gained == 0 {
            return Held::default();
        }
        let came = allocated.min(held_before.saturating_add(gained)).max(gained);
        let went = came - gained;
        let known = self.held.resident.bytes;
        let variance_share = came.saturating_add(went) as f32 / known.max(1) as f32;
        let requested = if known == 0 { gained } else { scaled(self.held.requested.bytes, gained, known) };
        Held {
            resident: Estimate { bytes: gained, variance: self.held.resident.variance * variance_share },
            requested: Estimate {
                bytes: requested.max(gained),
                variance: self.held.requested.variance * variance_share,
            },
            unweighed: scaled(self.held.unweighed, gained, known),
            blocks: scaled(self.held.blocks, gained, known),
        }
    }

    /// The estimate, and the number of blocks.
    fn allocated(&self, bytes: u64) -> (Estimate, u64) {
        let whole = self.usage.allocated;
        let variance = whole.variance * (bytes as f32 / whole.bytes.max(1) as f32);
        (Estimate { bytes, variance }, scaled(self.usage.allocated_blocks, bytes, whole.bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::builder::{SimulatedProcess, SimulatedSite, simulate};
    use crate::recording::{Event, Update};
    use proptest::prelude::*;

    const MB: f64 = 1e6;

    /// A cache that fills in 2 s, a leak from 4 s on, a spike around 7 s, and churn.
    fn ten_seconds() -> SimulatedProcess<'static> {
        let site = |line| SimulatedSite::python("app.py", line, "work");
        let account = |time_ms| Update::Account(Box::new(Account { time_ms, ..Account::default() }));
        SimulatedProcess::python("app.py", 10.0)
            .site(site(1).holding(|seconds| 50.0 * MB * seconds.min(2.0)))
            .site(site(2).holding(|seconds| MB * (seconds - 4.0)).with_error(0.1))
            .site(site(3).holding(|seconds| if (7.01..7.05).contains(&seconds) { 30.0 * MB } else { 0.0 }))
            .site(site(4).churning(8.0 * MB))
            .update(account(6000))
            .update(account(10_000))
            .update(Update::Event(10_001, Event::Signal(9)))
            .update(Update::Ending(Ending::Vanished))
    }

    fn megabytes(bytes: u64) -> f64 {
        (bytes as f64 / 1e4).round() / 100.0
    }

    #[test]
    fn a_stretch_has_its_own_live_peak_and_allocated_bytes() {
        let whole = ten_seconds().record();
        let excerpt = whole.between(5030, 7950).unwrap();
        let [warning] = excerpt.warnings.typed() else { panic!("{:?}", excerpt.warnings) };
        assert!(warning.kind == WarningKind::Excerpt && warning.text.contains("from 5.0 s to 8.0 s"), "{warning:?}");

        let process = &excerpt.processes[0];
        let usage = |stack| process.history.usage.get(&stack).copied().unwrap_or_default();
        let at_peak = |stack| process.history.peak.get(&stack).map_or(0, |held| held.resident.bytes);
        assert_eq!([0, 1, 2, 3].map(|stack| megabytes(usage(stack).held.resident.bytes)), [0.0, 3.0, 0.0, 0.0]);
        assert_eq!([0, 1, 2, 3].map(|stack| megabytes(usage(stack).allocated.bytes)), [0.0, 3.0, 30.0, 24.0]);
        assert_eq!([0, 1, 2, 3].map(|stack| megabytes(at_peak(stack))), [0.0, 2.04, 30.0, 0.0]);
        assert!((2000..2060).contains(&process.history.peak_ms));
        // Half of the leak's samples have half of its variance.
        let variance = whole.processes[0].history.usage[&1].held.resident.variance;
        assert_eq!(usage(1).held.resident.variance, variance / 2.0);

        assert_eq!(megabytes(process.progress.rss_end - process.progress.rss_start), 3.0);
        assert_eq!((process.progress.elapsed_ms, process.ending), (3000, Some(Ending::TimeUp)));
        assert_eq!(process.snapshots().map(|account| account.time_ms).collect::<Vec<_>>(), [1000]);
        assert_eq!(process.signal(), None);
    }

    #[test]
    fn the_last_stretch_keeps_the_death_and_the_closing_account() {
        let excerpt = ten_seconds().record().between(9000, u64::MAX).unwrap();
        let process = &excerpt.processes[0];
        assert_eq!((process.ending, process.signal()), (Some(Ending::Vanished), Some(9)));
        assert_eq!(process.snapshots().map(|account| account.time_ms).collect::<Vec<_>>(), [1000]);
    }

    #[test]
    fn processes_outside_the_stretch_are_left_out() {
        let mut late = ten_seconds();
        late.identity.pid += 1;
        late.identity.began_unix_ms += 20_000;
        let whole = simulate([ten_seconds(), late]);
        assert_eq!(whole.between(0, u64::MAX).unwrap(), whole);
        assert_eq!(whole.between(15_000, 40_000).unwrap().processes, whole.processes[1..]);
        for (from_ms, to_ms) in [(10_000, 20_000), (30_000, 40_000), (5000, 5000), (6000, 5000)] {
            assert!(whole.between(from_ms, to_ms).is_none(), "{from_ms} to {to_ms}");
        }
    }

    #[test]
    fn every_stretch_of_a_long_recording_is_consistent_and_shows_its_own_rise() {
        let whole = SimulatedProcess::python("app.py", 3600.0)
            .site(SimulatedSite::python("app.py", 1, "leak").holding(|seconds| 1000.0 * seconds))
            .rss(|_| 100.0 * MB)
            .record();
        let config = ProptestConfig { cases: 32, ..crate::testing::seeded() };
        proptest!(config, |(from_ms in 0..3_600_000u64, length_ms in 1..3_600_000u64)| {
            let excerpt = whole.between(from_ms, from_ms + length_ms).unwrap();
            let covered_from_ms = excerpt.processes[0].identity.began_unix_ms - whole.processes[0].identity.began_unix_ms;
            let covered_to_ms = covered_from_ms + excerpt.processes[0].progress.elapsed_ms;
            prop_assert!(covered_from_ms <= from_ms && covered_to_ms >= (from_ms + length_ms).min(3_600_000));
            let usage = excerpt.processes[0].history.usage[&0];
            prop_assert_eq!(usage.held.resident.bytes, covered_to_ms - covered_from_ms);

            let mut copy = Recording::default();
            for record in excerpt.to_records() {
                prop_assert_eq!(copy.apply(record), Ok(()));
            }
            prop_assert_eq!(copy, excerpt);
        });
    }
}
