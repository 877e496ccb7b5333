//! GPUs on the page: a list of them, and for one its totals over time, a map of its segments, and its trace.

use super::chart::Plot;
use super::subject::{Scope, Subject};
use super::table::{Cell, ROWS_SHOWN, folded, plain};
use crate::analysis::Analysis;
use crate::analysis::units::bytes;
use crate::recording::{BlockState, Device, DeviceAccount, DeviceIndex, Segment, StackId};
use crate::report::escape::markup;
use crate::report::export::trace;
use crate::report::messages::account::device_heading;
use crate::report::messages::names::memory_name;

const SEGMENTS_SHOWN: usize = 200;
const EVENTS_SHOWN: usize = 200;
/// Narrower neighbours in the same state are drawn as one.
const NARROWEST_SHARE: u64 = 300;
const STATES: [(&str, &str); 3] =
    [("used", "in use"), ("pending", "freed, waiting for another stream"), ("free", "free")];

/// Those of the job or of one process, each as a way to its own view.
pub fn list(scope: &Scope) -> String {
    let mut rows = Vec::new();
    for (number, process) in scope.whole.recording.processes.iter().enumerate() {
        for index in
            process.device_indexes().into_iter().filter(|_| scope.subject.process().is_none_or(|own| own == number))
        {
            let link =
                scope.link(Subject::Gpu(number, index), "verdict", &[], &memory_name(scope.whole, number, Some(index)));
            let state = process.device_account(index).map_or(String::new(), device_heading);
            rows.push(vec![Cell::Size(process.device_peak(index)), Cell::Markup(link), state.into()]);
        }
    }
    rows.truncate(ROWS_SHOWN);
    if rows.is_empty() {
        return String::new();
    }
    format!(
        "<section id=\"gpu\"><h2>On the GPU</h2>{}</section>",
        plain("gpus", &["Its peak", "GPU", "At the end"], &rows)
    )
}

/// `analysis` is of this GPU alone.
pub fn details(analysis: &Analysis, index: DeviceIndex) -> String {
    let (process, place) = (&analysis.recording.processes[0], trace::places(analysis, 0));
    let (account, recorded) = (process.device_account(index), process.devices.get(&index));
    let mut content = String::new();
    content.extend(recorded.and_then(|device| chart(device, process.progress.elapsed_ms)));
    let oom = recorded.and_then(|device| device.oom.as_ref());
    content.extend(oom.map(|it| map("Segments and blocks when the request failed", &it.account, &place)));
    content.extend(account.map(|account| map("Segments and blocks", account, &place)));
    content.extend(recorded.map(|device| {
        let latest = device.trace.iter().skip(device.trace.len().saturating_sub(EVENTS_SHOWN));
        let lines: String = latest.map(|entry| markup(&trace::line(entry, place(entry.stack))) + "\n").collect();
        let help = format!(
            "{} <code>memattach report --format trace</code> prints all that were kept.",
            trace::summary(device)
        );
        folded("The allocator's last events", device.trace.len().min(1), || {
            format!("<p class=\"help\">{help}</p><pre>{lines}</pre>")
        })
    }));
    content
}

fn chart(device: &Device, length_ms: u64) -> Option<String> {
    let reserved = device.reserved.buckets();
    let most = reserved.iter().map(|(_, band)| band.high).max().filter(|_| reserved.len() > 1)?;
    let plot = Plot::new(960.0, 170.0, length_ms as f64, most.max(device.history.highest()) as f64);
    let allocated = device.history.timeline.buckets().iter().map(|(at, it)| (*at as f64, it.rss.high as f64));
    let shapes = plot.steps("free", reserved.iter().map(|(at, band)| (*at as f64, band.high as f64)))
        + &plot.steps("used", allocated);
    Some(format!(
        "{}<ul class=\"legend\"><li><i class=\"used\"></i>allocated</li><li><i class=\"free\"></i>reserved beyond that</li></ul>",
        plot.finish("Allocated and reserved memory over time", &shapes)
    ))
}

fn map(title: &str, account: &DeviceAccount, place: &impl Fn(Option<StackId>) -> String) -> String {
    let mut segments: Vec<&Segment> = account.segments.iter().flatten().collect();
    segments.sort_by_key(|segment| std::cmp::Reverse(segment.size()));
    let row = |segment: &&Segment| {
        let is_narrow = |size: u64| size < segment.size() / NARROWEST_SHARE;
        let runs = segment.blocks.chunk_by(|a, b| a.state == b.state && is_narrow(a.size) && is_narrow(b.size));
        let blocks = runs.map(|run| {
            let (size, (look, state)) =
                (run.iter().map(|block| block.size as f64).sum::<f64>(), STATES[run[0].state as usize]);
            let what = if let [block] = run {
                format!("{} {}", block.tensor.as_deref().unwrap_or_default(), place(block.stack))
            } else {
                format!("{} blocks", run.len())
            };
            let label = markup(format!("{} {state} {}", bytes(size), what.trim()).trim());
            format!("<i class=\"{look}\" style=\"flex:{size}\" role=\"img\" title=\"{label}\"></i>")
        });
        let (size, free) = (bytes(segment.size() as f64), bytes(segment.bytes_that_are(BlockState::Free) as f64));
        let stream = if segment.stream == 0 { String::new() } else { format!(", stream {:#x}", segment.stream) };
        let pool = if segment.pool == 0 { String::new() } else { format!(", private pool {}", segment.pool) };
        format!("<span>{size}</span><div>{}</div><span>{free} free{stream}{pool}</span>", blocks.collect::<String>())
    };
    let legend: String =
        STATES.iter().map(|(look, state)| format!("<li><i class=\"{look}\"></i>{state}</li>")).collect();
    folded(title, segments.len(), || {
        format!(
            "<p class=\"help\">Each row is one segment, stretched to the full width. A request fits only into one free block. \
             Point at a block, or move with the arrow keys, for its tensor and line.</p><ul class=\"legend\">{legend}</ul>\
             <p class=\"readout\"></p><div class=\"segments\">{}</div>",
            // The first block takes the keyboard's focus.
            segments.iter().take(SEGMENTS_SHOWN).map(row).collect::<String>().replacen("<i ", "<i tabindex=\"0\" ", 1)
        )
    })
}
