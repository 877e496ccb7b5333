//! A subject's memory over time, with its sections and training phases. `data.d.ts` describes it.

use super::stacks::Stacks;
use super::subject::{Scope, Subject};
use crate::analysis::{Analysis, Clock, Figure, Level};
use crate::recording::{Band, Ending, Process, StepMoment};
use crate::report::messages::training::phase_names;
use crate::report::printable;
use serde_json::{Value, json};

/// The timeline has no room for more.
const MOST_SECTIONS: usize = 2000;

/// A named stretch of time.
struct Stretch {
    name: String,
    start_us: u64,
    end_us: u64,
    /// A section's is above its start, and a phase's is that of all tensors.
    peak: u64,
    is_phase: bool,
}

/// `number` is the subject's among the processes of `stacks`.
pub fn data(scope: &Scope, stacks: &Stacks, number: Option<usize>) -> Value {
    let (clock, processes) = (&stacks.clock, &scope.analysis.recording.processes);
    let mut levels = clock.levels(processes);
    if number.is_none() {
        for (level, footprint) in levels.iter_mut().zip(scope.analysis.footprints(clock)) {
            level.rss = Band::at(footprint);
        }
    }
    let column = |field: fn(&Level) -> u64| levels.iter().map(field).collect::<Value>();
    json!({
        "total": match scope.subject {
            Subject::Job => "Memory of the job, with shared pages once and without short spikes",
            Subject::Process(_) => "Memory of the process (RSS)",
            Subject::Gpu(..) => "Allocated on the GPU",
        },
        "lengthMs": clock.length_ms,
        "widthMs": clock.interval_ms,
        "rss": {"low": column(|it| it.rss.low), "high": column(|it| it.rss.high)},
        "held": {"low": column(|it| it.held.low), "high": column(|it| it.held.high)},
        "rate": column(|it| it.rate as u64),
        "sections": on_rows(phases(scope.analysis, clock).into_iter().chain(sections(scope.analysis, clock))),
        "lastSeconds": last_seconds(processes, clock),
    })
}

/// The longest and the largest, outer ones first.
fn sections(analysis: &Analysis, clock: &Clock) -> Vec<Stretch> {
    let mut shown = analysis.ranked_sections(Figure::Peak);
    if let Some(smaller) = shown.get_mut(MOST_SECTIONS / 2..) {
        smaller.sort_by_key(|(_, section)| std::cmp::Reverse(section.end_us - section.start_us));
    }
    shown.truncate(MOST_SECTIONS);
    shown.sort_by_key(|(_, section)| section.depth);
    let mut stretches = Vec::new();
    for (process, section) in shown {
        let offset_us = 1000 * clock.start_of(&analysis.recording.processes[process]);
        stretches.push(Stretch {
            name: section.name.clone(),
            start_us: offset_us + section.start_us,
            end_us: offset_us + section.end_us,
            peak: section.amount(Figure::Peak).bytes as u64,
            is_phase: false,
        });
    }
    stretches
}

/// Of the one training step that was traced.
fn phases(analysis: &Analysis, clock: &Clock) -> Vec<Stretch> {
    let Some(view) = analysis.trainings().into_iter().next() else { return Vec::new() };
    let offset_us = 1000 * (clock.start_of(view.process) + view.training.time_ms);
    let runs: Vec<_> = view.training.phases().collect();
    let stretch = |(index, run): (usize, &&[StepMoment])| Stretch {
        name: phase_names(run[0].phase).0.into(),
        start_us: offset_us.saturating_add(run[0].time_us),
        end_us: offset_us.saturating_add(runs.get(index + 1).map_or(&run[run.len() - 1], |next| &next[0]).time_us),
        peak: run.iter().map(|moment| moment.bytes.total()).max().unwrap_or(0),
        is_phase: true,
    };
    runs.iter().enumerate().map(stretch).collect()
}

/// Puts each on a row where it overlaps no other.
fn on_rows(stretches: impl Iterator<Item = Stretch>) -> Value {
    let mut stretches: Vec<Stretch> = stretches.collect();
    stretches.sort_by_key(|stretch| stretch.start_us);
    let mut row_ends = Vec::<u64>::new();
    let entry = |Stretch { name, start_us, end_us, peak, is_phase }| {
        let row = row_ends.iter().position(|&busy_until| busy_until <= start_us).unwrap_or(row_ends.len());
        row_ends.resize(row_ends.len().max(row + 1), 0);
        row_ends[row] = end_us;
        json!({
            "name": printable(&name), "row": row, "startMs": start_us as f64 / 1000.0, "endMs": end_us as f64 / 1000.0,
            "peak": peak, "isPhase": is_phase,
        })
    };
    stretches.into_iter().map(entry).collect()
}

/// Of a process that died, where the timeline is too coarse to show them: how long before the end, and its RSS.
fn last_seconds(processes: &[Process], clock: &Clock) -> Option<Value> {
    let [process] = processes else { return None };
    let has_died = matches!(process.ending, None | Some(Ending::Vanished)) || !process.events.is_empty();
    let end = process.tail.back().filter(|_| has_died && clock.length_ms > 30_000)?.0;
    Some(process.tail.iter().map(|(time, interval)| json!([end.saturating_sub(*time), interval.rss.high])).collect())
}
