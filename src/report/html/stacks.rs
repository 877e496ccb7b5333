//! The stacks of the host's memory or of the GPUs', which the page's scripts sum and draw. `data.d.ts` describes them.

use super::paths::Paths;
use super::subject::view_name;
use crate::analysis::{Amount, Analysis, Clock, Measure, Selection, View};
use crate::recording::{FrameId, FrameKind, Process, Stack, StackId};
use crate::report::messages::names::{process_name, view_title};
use crate::report::printable;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};

/// Smaller stacks than the largest this many are merged by line, to keep the page small and quick.
const MOST_STACKS: usize = 20_000;
const CONTEXT: u32 = 6;
const COLUMNS: [Selection; 5] = [
    Selection::LIVE,
    Selection::LIVE_REQUESTED,
    Selection::PEAK,
    Selection { view: View::Peak, measure: Measure::Requested },
    Selection::ALLOCATED,
];

/// A stack as the page knows it. Several small ones may share one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Row {
    folded: i64,
    whole: i64,
    process: usize,
    thread: usize,
    /// The path of its phase and module, or -1.
    layer: i64,
    line: usize,
}

#[derive(Default)]
struct Rows {
    rows: Vec<Row>,
    /// By process and stack.
    index: FxHashMap<(usize, StackId), usize>,
    merged: usize,
}

pub struct Stacks<'a> {
    pub analysis: &'a Analysis<'a>,
    pub clock: Clock,
    pub paths: Paths,
    files: Value,
    rows: Rows,
}

impl<'a> Stacks<'a> {
    pub fn new(analysis: &'a Analysis<'a>) -> Self {
        let used: Vec<_> = analysis.recording.processes.iter().map(stacks_in_use).collect();
        let is_used = |site: usize| {
            let site = &analysis.sites[site];
            site.stacks.iter().any(|stack| used[site.process].contains(stack))
        };
        let listings = analysis.listings(CONTEXT, is_used);
        let lines = listings.iter().flat_map(|listing| &listing.rows).enumerate();
        let line_of = lines.flat_map(|(line, row)| row.sites.iter().map(move |&site| (site, line))).collect();
        let mut paths = Paths::default();
        let rows = rows(analysis, &used, &line_of, &mut paths);
        let files = listings.iter().map(|listing| {
            let lines = listing.rows.iter().map(|row| json!({"number": row.number, "text": printable(&row.text)}));
            json!({"title": printable(&listing.title), "isNewer": listing.is_newer, "lines": lines.collect::<Value>()})
        });
        Self { analysis, clock: Clock::of(analysis.recording), paths, files: files.collect(), rows }
    }

    /// Counted through the lines of all files. `None` for a stack that has only copied pages after a fork.
    pub fn allocating_line(&self, process: usize, stack: StackId) -> Option<usize> {
        let recording = self.analysis.recording;
        let node = recording.nodes[recording.processes[process].stacks[stack as usize].node as usize];
        let has_allocated = recording.frames[node.frame as usize].kind != FrameKind::CopyOnWrite;
        self.rows.index.get(&(process, stack)).filter(|_| has_allocated).map(|&row| self.rows.rows[row].line)
    }

    pub fn into_data(self) -> Value {
        let Self { analysis, clock, mut paths, files, rows } = self;
        let processes = &analysis.recording.processes;
        let column = |field: fn(&Row) -> i64| rows.rows.iter().map(field).collect::<Value>();
        let names: Vec<_> = (0..processes.len()).map(|number| paths.marker(process_name(analysis, number))).collect();
        let no_layer = rows.rows.iter().any(|row| row.layer >= 0).then(|| paths.marker("[no phase known]".into()));
        json!({
            "isOfGpus": analysis.is_of_devices(),
            "mergedStacks": rows.merged,
            "paths": paths,
            "processes": names,
            "noLayer": no_layer,
            "files": files,
            "stacks": {
                "folded": column(|row| row.folded),
                "whole": column(|row| row.whole),
                "process": column(|row| row.process as i64),
                "thread": column(|row| row.thread as i64),
                "layer": column(|row| row.layer),
                "line": column(|row| row.line as i64),
            },
            "sums": COLUMNS.iter().map(|selection| sums(analysis, &rows, selection)).collect::<Value>(),
            "history": history(processes, &clock, &rows),
        })
    }
}

/// A process has one list of stacks for the host and all its GPUs. These are the ones of the memory in view.
fn stacks_in_use(process: &Process) -> FxHashSet<StackId> {
    let history = &process.history;
    let in_epochs = history.epochs.spans().flat_map(|(_, epoch)| epoch.changes.keys());
    history.usage.keys().chain(history.peak.keys()).chain(in_epochs).copied().collect()
}

fn rows(
    analysis: &Analysis,
    used: &[FxHashSet<StackId>],
    line_of: &FxHashMap<usize, usize>,
    paths: &mut Paths,
) -> Rows {
    let recording = analysis.recording;
    let amounts = |process: usize, stack| COLUMNS.map(|it| it.amount(&recording.processes[process], stack).bytes);
    let sites = analysis.sites.iter().enumerate();
    let mut stacks: Vec<_> =
        sites.flat_map(|(index, site)| site.stacks.iter().map(move |&id| (index, site, id))).collect();
    stacks.retain(|(_, site, id)| used[site.process].contains(id));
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
        let top = (!is_kept).then(|| paths.marker("[small stacks, merged by line]".into()));
        let [folded, whole] = paths.stack(analysis, &frames, top);
        let thread = &process.threads[stack.thread as usize];
        let thread = paths.marker(format!("thread {} {}", thread.tid, thread.name));
        let layer = stack.layer.filter(|_| is_kept).map(|node| recording.frames_of(&Stack { node, ..*stack }));
        let name = |frame: FrameId| paths.marker(recording.frames[frame as usize].name.clone());
        let layer = layer.unwrap_or_default().into_iter().map(name).collect();
        let layer = paths.add(layer);
        let row = Row { folded, whole, process: site.process, thread, layer, line: line_of[&index] };
        let number = *known.entry(row).or_insert_with(|| {
            result.rows.push(row);
            result.rows.len() - 1
        });
        result.index.insert((site.process, id), number);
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
