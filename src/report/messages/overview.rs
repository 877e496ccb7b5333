//! The lines below the verdict, and the small print.

use super::names::{process_details, program_name, signal_name, total_name};
use crate::analysis::units::{bytes, count, time};
use crate::analysis::{Analysis, OddRank};
use crate::recording::{Ending, Process};

const PROCESSES_SHOWN: usize = 2;

/// Which process it was, and what its RSS did.
pub fn overview(analysis: &Analysis, number: usize) -> String {
    let process = &analysis.recording.processes[number];
    let details = process_details(analysis, process, process.viewed_device);
    let python = process.identity.python.as_ref().map_or(String::new(), |(version, _)| format!(", Python {version}"));
    let total = process.viewed_device.map_or("memory (RSS)".into(), |index| total_name(Some(index)));
    let sizes = [process.progress.rss_start, process.rss_end(), process.peak()];
    let [start, end, peak] = sizes.map(|size| bytes(size as f64));
    let figures = match process.ending {
        Some(Ending::Dumped) => "a core dump".into(),
        Some(Ending::Inspected) => format!("{total} is {end}"),
        _ if process.lacks_trace() => format!("{total} is {end}"),
        _ if process.lacks_times() => format!("{total} is {end}, peak {peak}"),
        _ => format!("{total} went from {start} to {end}, peak {peak}"),
    };
    let fate = process.signal().map_or(String::new(), |signal| format!(" It died of {}.", signal_name(signal)));
    format!("{} ({details}{python}): {figures}.{fate}", program_name(analysis, process))
}

/// What all take together, the first process and the largest, and then the `remarks`.
pub fn overviews(analysis: &Analysis) -> Vec<String> {
    let processes = &analysis.recording.processes;
    let mut numbers: Vec<usize> = (0..processes.len()).collect();
    numbers.sort_by_key(|&number| (number > 0, std::cmp::Reverse(processes[number].rss_peak())));
    let own = numbers.into_iter().take(PROCESSES_SHOWN).map(|number| overview(analysis, number));
    job_overview(analysis).into_iter().chain(own).chain(remarks(analysis)).collect()
}

pub fn job_overview(analysis: &Analysis) -> Option<String> {
    let count = analysis.recording.processes.len();
    let size = bytes(analysis.footprint() as f64);
    (count > 1 && !analysis.is_of_devices()).then(|| {
        format!("There are {count} processes. At the end they took {size} together, with shared pages counted once.")
    })
}

/// Which rank differs, and why `watch` captured.
pub fn remarks(analysis: &Analysis) -> Vec<String> {
    let processes = &analysis.recording.processes;
    let mut lines = Vec::new();
    if let Some(odd) = analysis.odd_rank() {
        lines.push(odd_rank(analysis, &odd));
    }
    if let Some((at_ms, reason)) = processes.iter().flat_map(Process::triggers).max() {
        lines.push(format!("The last capture was at {}, because {reason}.", time(at_ms)));
    }
    lines
}

pub fn odd_rank(analysis: &Analysis, odd: &OddRank) -> String {
    let line = odd.line.map_or(String::new(), |(site, excess)| {
        format!(" {} has {} more there.", analysis.labels[site.frame as usize].text(), bytes(excess))
    });
    let [peak, usual] = [odd.peak, odd.usual_peak].map(|size| bytes(size as f64));
    format!("Rank {} differs: its peak is {peak}, against {usual} for a usual rank.{line}", odd.rank)
}

pub fn small_print(analysis: &Analysis) -> String {
    let quality = &analysis.quality;
    if analysis.is_imported() {
        return "This is PyTorch's own snapshot. It has no source text, no holders, and nothing of the host or of other libraries.".into();
    }
    let Some(first) = analysis.recording.processes.iter().find(|process| process.was_recorded()) else {
        return "This is one look. To see what grows, and which line allocates it, record with `memattach PID`.".into();
    };
    let cover = match first.identity.missed_ms {
        0 => "It was recorded from its first instruction".into(),
        missed => format!("Recording began {} into its life", time(missed)),
    };
    let omitted = match analysis.recording.omitted {
        0 => String::new(),
        omitted => format!(" Small processes left out: {}.", count(omitted)),
    };
    format!(
        "{cover}.{omitted} {} samples in {}, and the stops, made threads wait {} ms in all. ± is a 95% range.",
        count(quality.samples),
        time(quality.elapsed_ms),
        count(quality.paused_ns.div_ceil(1_000_000))
    )
}
