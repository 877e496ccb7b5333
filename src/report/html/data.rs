//! What the page's scripts sum and draw. `data.d.ts` describes it.

use super::findings::view_name;
use crate::analysis::{Amount, Analysis, Clock, Figure, Label, Level, Measure, Selection, Shown, View};
use crate::recording::{Ending, FrameId, Process, Section, Stack, StackId, Tally};
use crate::report::messages::names::process_name;
use crate::report::messages::names::view_title;
use crate::report::messages::verdict::why_empty;
use crate::report::printable;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::{Value, json};

/// Smaller stacks than the largest this many are merged by line, to keep the page small and quick.
const MOST_STACKS: usize = 20_000;
/// The timeline has no room for more.
const MOST_SECTIONS: usize = 2000;
const CONTEXT: u32 = 6;
const COLUMNS: [Selection; 5] = [
    Selection::LIVE,
    Selection::LIVE_REQUESTED,
    Selection::PEAK,
    Selection { view: View::Peak, measure: Measure::Requested },
    Selection::ALLOCATED,
];

#[derive(Serialize)]
struct Caption {
    name: String,
    place: String,
    role: usize,
    full: String,
    source: String,
}

/// Every path that the flame graph can draw, as one tree.
#[derive(Default, Serialize)]
struct Paths {
    labels: Vec<Caption>,
    parent: Vec<i64>,
    label: Vec<usize>,
    #[serde(skip)]
    by_look: FxHashMap<(Label, Option<String>), usize>,
    #[serde(skip)]
    by_frame: FxHashMap<(Shown, bool), usize>,
    #[serde(skip)]
    nodes: FxHashMap<(i64, usize), i64>,
}

impl Paths {
    /// Labels that differ only in `full` are one, unless `is_exact`.
    fn add_label(&mut self, label: Label, full: String, source: &str, is_exact: bool) -> usize {
        *self.by_look.entry((label.clone(), is_exact.then(|| full.clone()))).or_insert_with(|| {
            let [name, place, full, source] = [&label.name, &label.place, &full, source].map(printable);
            self.labels.push(Caption { name, place, role: label.role as usize, full, source });
            self.labels.len() - 1
        })
    }

    fn marker(&mut self, text: String) -> usize {
        self.add_label(Label::marker(&text), text, "", false)
    }

    fn frame(&mut self, analysis: &Analysis, shown: Shown, is_exact: bool) -> usize {
        if let Some(&known) = self.by_frame.get(&(shown, is_exact)) {
            return known;
        }
        let source = analysis.source(shown);
        let label = self.add_label(analysis.label(shown), analysis.full_name(shown), source.unwrap_or(""), is_exact);
        self.by_frame.insert((shown, is_exact), label);
        label
    }

    fn add(&mut self, labels: Vec<usize>) -> i64 {
        labels.into_iter().fold(-1, |parent, label| {
            *self.nodes.entry((parent, label)).or_insert_with(|| {
                self.parent.push(parent);
                self.label.push(label);
                self.label.len() as i64 - 1
            })
        })
    }
}

/// A stack as the page knows it. Several small ones may share one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Row {
    folded: i64,
    whole: i64,
    process: usize,
    thread: usize,
    /// The path of its phase and module, or -1.
    layer: i64,
    /// -1 for a holder's path.
    line: i64,
}

#[derive(Default)]
struct Rows {
    rows: Vec<Row>,
    /// By process and stack.
    index: FxHashMap<(usize, StackId), usize>,
    merged: usize,
    /// For the last rows, which are holders' paths.
    held: Vec<Tally>,
}

pub fn of(analysis: &Analysis, first: &Selection) -> Value {
    let (recording, clock) = (analysis.recording, Clock::of(analysis.recording));
    let listings = analysis.listings(CONTEXT, |_| true);
    let lines = || listings.iter().flat_map(|listing| &listing.rows).enumerate();
    let line_of = lines().flat_map(|(line, row)| row.sites.iter().map(move |&site| (site, line))).collect();
    let mut paths = Paths::default();
    let rows = rows(analysis, &line_of, &mut paths);
    let column = |field: fn(&Row) -> i64| rows.rows.iter().map(field).collect::<Value>();
    let processes: Vec<_> =
        (0..recording.processes.len()).map(|number| paths.marker(process_name(analysis, number))).collect();
    let no_layer = rows.rows.iter().any(|row| row.layer >= 0).then(|| paths.marker("[no phase known]".into()));
    let files = listings.iter().map(|listing| {
        let lines = listing.rows.iter().map(|row| json!({"number": row.number, "text": printable(&row.text)}));
        json!({"title": printable(&listing.title), "isNewer": listing.is_newer, "lines": lines.collect::<Value>()})
    });
    json!({
        "first": {"view": view_name(first.view), "measure": first.measure_name()},
        "whyEmpty": why_empty(analysis),
    "total": if analysis.is_of_devices() { "Allocated on the GPU" } else { "Memory of the process (RSS)" },
        "mergedStacks": rows.merged,
        "paths": paths,
        "processes": processes,
        "noLayer": no_layer,
        "files": files.collect::<Value>(),
        "stacks": {
            "folded": column(|row| row.folded),
            "whole": column(|row| row.whole),
            "process": column(|row| row.process as i64),
            "thread": column(|row| row.thread as i64),
            "layer": column(|row| row.layer),
            "line": column(|row| row.line),
        },
        "sums": COLUMNS.iter().chain([&Selection::HOLDERS]).map(|selection| sums(analysis, &rows, selection)).collect::<Value>(),
        "history": history(&recording.processes, &clock, &rows),
        "timeline": timeline(&clock, &clock.levels(&recording.processes)),
        "sections": sections(analysis, &clock),
        "lastSeconds": last_seconds(analysis, &clock),
    })
}

fn rows(analysis: &Analysis, line_of: &FxHashMap<usize, usize>, paths: &mut Paths) -> Rows {
    let recording = analysis.recording;
    let amounts = |process: usize, stack| COLUMNS.map(|it| it.amount(&recording.processes[process], stack).bytes);
    let sites = analysis.sites.iter().enumerate();
    let mut stacks: Vec<_> =
        sites.flat_map(|(index, site)| site.stacks.iter().map(move |&id| (index, site, id))).collect();
    let add = |sums: [f64; 5], more: [f64; 5]| std::array::from_fn(|column| sums[column] + more[column]);
    let totals = stacks.iter().map(|(_, site, id)| amounts(site.process, *id)).fold([1.0; 5], add);
    stacks.sort_by_cached_key(|(_, site, id)| {
        let shares = amounts(site.process, *id).into_iter().zip(totals).map(|(bytes, total)| bytes / total);
        std::cmp::Reverse(shares.fold(0.0, f64::max).to_bits())
    });

    let (mut result, mut known) =
        (Rows { merged: stacks.len().saturating_sub(MOST_STACKS), ..Rows::default() }, FxHashMap::default());
    for (rank, (index, site, id)) in stacks.into_iter().enumerate() {
        let process = &recording.processes[site.process];
        let (stack, is_kept) = (&process.stacks[id as usize], rank < MOST_STACKS);
        let frames = if is_kept { recording.frames_of(stack) } else { vec![site.frame] };
        let mut path = |shown: Vec<Shown>, is_exact| {
            let mut labels: Vec<_> = shown.into_iter().map(|shown| paths.frame(analysis, shown, is_exact)).collect();
            labels.splice(..0, (!is_kept).then(|| paths.marker("[small stacks, merged by line]".into())));
            paths.add(labels)
        };
        let folded = path(analysis.fold(&frames), false);
        let whole = path(frames.into_iter().map(Shown::Frame).collect(), true);
        let thread = &process.threads[stack.thread as usize];
        let thread = paths.marker(format!("thread {} {}", thread.tid, thread.name));
        let layer = stack.layer.filter(|_| is_kept).map(|node| recording.frames_of(&Stack { node, ..*stack }));
        let name = |frame: FrameId| paths.marker(recording.frames[frame as usize].name.clone());
        let layer = layer.unwrap_or_default().into_iter().map(name).collect();
        let layer = paths.add(layer);
        let row = Row { folded, whole, process: site.process, thread, layer, line: line_of[&index] as i64 };
        let number = *known.entry(row).or_insert_with(|| {
            result.rows.push(row);
            result.rows.len() - 1
        });
        result.index.insert((site.process, id), number);
    }
    let mut holders: Vec<_> = (0..recording.processes.len())
        .flat_map(|process| analysis.holder_paths(process).into_iter().map(move |it| (process, it)))
        .collect();
    holders.sort_by_key(|(_, (_, tally))| std::cmp::Reverse(tally.bytes));
    for (rank, (process, (path, tally))) in holders.into_iter().enumerate() {
        let labels = if rank < MOST_STACKS {
            path.into_iter().map(|shown| paths.frame(analysis, shown, true)).collect()
        } else {
            vec![paths.marker("[small holders]".into())]
        };
        let node = paths.add(labels);
        result.rows.push(Row {
            folded: node,
            whole: node,
            process,
            thread: paths.marker("all threads".into()),
            layer: -1,
            line: -1,
        });
        result.held.push(tally);
    }
    result
}

fn sums(analysis: &Analysis, rows: &Rows, selection: &Selection) -> Value {
    let mut sums = vec![(Amount::default(), 0u64); rows.rows.len()];
    for (number, process) in analysis.recording.processes.iter().enumerate() {
        for (stack, amount) in selection.stacks(process) {
            let (sum, blocks) = &mut sums[rows.index[&(number, stack)]];
            *sum += amount;
            *blocks = blocks.saturating_add(selection.blocks(process, stack));
        }
    }
    if selection.view == View::Holders {
        for (sum, tally) in sums.iter_mut().rev().zip(rows.held.iter().rev()) {
            *sum = (Amount::from(tally.bytes as f64), tally.count);
        }
    }
    json!({
        "view": view_name(selection.view),
        "measure": selection.measure_name(),
        "title": view_title(analysis, selection),
        "bytes": sums.iter().map(|(sum, _)| sum.bytes as u64).collect::<Value>(),
        "deviation": sums.iter().map(|(sum, _)| sum.variance.sqrt() as u64).collect::<Value>(),
        "blocks": sums.iter().map(|(_, blocks)| *blocks).collect::<Value>(),
    })
}

/// As differences, which add up the same way however stacks are merged.
fn history(processes: &[Process], clock: &Clock, rows: &Rows) -> Value {
    let mut epochs = Vec::new();
    for (number, process) in processes.iter().enumerate() {
        let mut held = FxHashMap::default();
        for (index, epoch) in clock.epochs(process) {
            let mut columns: [Vec<i64>; 4] = Default::default();
            for (stack, change) in epoch.changes {
                let before = held.insert(stack, change.resident).unwrap_or(0);
                let rise = |to: u64| to.wrapping_sub(before) as i64;
                let row = rows.index[&(number, stack)] as i64;
                let values = [row, rise(change.resident), change.at_peak.map_or(0, rise), change.allocated as i64];
                for (column, value) in columns.iter_mut().zip(values) {
                    column.push(value);
                }
            }
            let [stack, gained, to_peak, allocated] = columns;
            epochs.push(json!({
                "process": number, "index": index, "peak": epoch.peak,
                "stack": stack, "gained": gained, "toPeak": to_peak, "allocated": allocated,
            }));
        }
    }
    json!({"widthMs": clock.epoch_ms, "count": clock.epoch_count(), "epochs": epochs})
}

/// The longest and the largest, each on a row of the timeline where it overlaps no other.
fn sections(analysis: &Analysis, clock: &Clock) -> Value {
    let mut shown = analysis.ranked_sections(Figure::Peak);
    if let Some(smaller) = shown.get_mut(MOST_SECTIONS / 2..) {
        smaller.sort_by_key(|(_, section)| std::cmp::Reverse(section.end_us - section.start_us));
    }
    shown.truncate(MOST_SECTIONS);
    let offset_us = |process: usize| 1000 * clock.start_of(&analysis.recording.processes[process]);
    shown.sort_by_key(|&(process, section)| (offset_us(process) + section.start_us, section.depth));
    let mut row_ends = Vec::<u64>::new();
    let entry = |(process, section): (usize, &Section)| {
        let [start, end] = [section.start_us, section.end_us].map(|time| offset_us(process) + time);
        let row = row_ends.iter().position(|&busy_until| busy_until <= start).unwrap_or(row_ends.len());
        row_ends.resize(row_ends.len().max(row + 1), 0);
        row_ends[row] = end;
        json!({
            "name": printable(&section.name), "row": row, "startMs": start as f64 / 1000.0, "endMs": end as f64 / 1000.0,
            "peak": section.amount(Figure::Peak).bytes as u64,
        })
    };
    shown.into_iter().map(entry).collect()
}

/// Of a process that died, where the timeline is too coarse to show them: how long before the end, and its RSS.
fn last_seconds(analysis: &Analysis, clock: &Clock) -> Option<Value> {
    let has_died =
        |process: &&Process| matches!(process.ending, None | Some(Ending::Vanished)) || !process.events.is_empty();
    let process = analysis.recording.processes.iter().filter(has_died).max_by_key(|process| process.rss_peak())?;
    let end = process.tail.back().filter(|_| clock.length_ms > 30_000)?.0;
    Some(process.tail.iter().map(|(time, interval)| json!([end.saturating_sub(*time), interval.rss.high])).collect())
}

fn timeline(clock: &Clock, levels: &[Level]) -> Value {
    let column = |field: fn(&Level) -> u64| levels.iter().map(field).collect::<Value>();
    json!({
        "lengthMs": clock.length_ms,
        "widthMs": clock.interval_ms,
        "rss": {"low": column(|it| it.rss.low), "high": column(|it| it.rss.high)},
        "held": {"low": column(|it| it.held.low), "high": column(|it| it.held.high)},
        "rate": column(|it| it.rate as u64),
    })
}
