//! What processes, lines, views and stretches of time are called.

use crate::analysis::units::time;
use crate::analysis::{Analysis, Duty, Finding, Rise, Selection, Site, View};
use crate::recording::{DeviceIndex, Ending, Process};

/// Such as `rank 3` or `worker`. `None` for a program of its own.
pub fn role(analysis: &Analysis, process: &Process) -> Option<String> {
    let duty = analysis.duty(process).map(|duty| match duty {
        Duty::ResourceTracker => "resource tracker".into(),
        Duty::DataLoaderWorker => "DataLoader worker".into(),
        Duty::Worker => "worker".into(),
        Duty::WorkerOf(library) => format!("{library} worker"),
        Duty::ForkServer => "fork server".into(),
    });
    match (process.identity.rank, duty) {
        (Some(rank), Some(duty)) => Some(format!("{duty} of rank {rank}")),
        (Some(rank), None) => Some(format!("rank {rank}")),
        (None, duty) => duty,
    }
}

/// What tells a process from others of the same program, such as `rank 1, pid 1234`.
pub fn process_details(analysis: &Analysis, process: &Process, device: Option<DeviceIndex>) -> String {
    let mut details = Vec::from_iter(role(analysis, process));
    if let Some(index) = device {
        details.push(format!("cuda:{index}"));
    }
    if analysis.recording.processes.iter().any(|other| other.identity.host != process.identity.host) {
        details.push(format!("on {}", process.identity.host));
    }
    details.push(if process.is_imported() {
        "PyTorch's snapshot".into()
    } else {
        format!("pid {}", process.identity.pid)
    });
    details.join(", ")
}

/// Such as `train.py (rank 1, pid 1234)`.
pub fn process_name(analysis: &Analysis, number: usize) -> String {
    memory_name(analysis, number, analysis.recording.processes[number].viewed_device)
}

/// The same for what a process has on one GPU, or on the host.
pub fn memory_name(analysis: &Analysis, number: usize, device: Option<DeviceIndex>) -> String {
    let process = &analysis.recording.processes[number];
    format!("{} ({})", program_name(analysis, process), process_details(analysis, process, device))
}

/// A library's worker is called after the program that has started it, which says more than its own command line.
pub fn program_name(analysis: &Analysis, process: &Process) -> String {
    let parent = analysis.parent_of(process).filter(|_| matches!(analysis.duty(process), Some(Duty::WorkerOf(_))));
    parent.unwrap_or(process).identity.title()
}

/// What the total of that memory is called.
pub fn total_name(device: Option<DeviceIndex>) -> String {
    device.map_or("RSS".into(), |index| format!("allocated memory on cuda:{index}"))
}

/// Such as ` on cuda:0`, or nothing for the host.
pub fn on_device(device: Option<DeviceIndex>) -> String {
    device.map_or(String::new(), |index| format!(" on cuda:{index}"))
}

pub fn signal_name(signal: i32) -> String {
    nix::sys::signal::Signal::try_from(signal)
        .map_or_else(|_| format!("signal {signal}"), |known| known.as_str().into())
}

/// With its process, where there are several.
pub fn site_name(analysis: &Analysis, site: &Site) -> String {
    let label = analysis.labels[site.frame as usize].text();
    let processes = &analysis.recording.processes;
    match &processes[site.process] {
        _ if processes.len() == 1 => label,
        process if process.is_imported() => {
            format!("{label}  ({})", process.identity.title() + &on_device(process.viewed_device))
        }
        process => format!("{label}  (pid {})", process.identity.pid),
    }
}

/// The file and line of a finding, or its function where those are unknown.
pub fn place<'a>(analysis: &'a Analysis, finding: &Finding) -> Option<&'a str> {
    let label = analysis.site_label(finding.site?);
    Some(if label.place.is_empty() { &label.name } else { &label.place })
}

/// The site's line of source, where it is known.
pub fn source(analysis: &Analysis, site: &Site) -> Option<String> {
    let frame = &analysis.recording.frames[site.frame as usize];
    let caveat = if frame.source_is_newer { "   (file changed since the process started)" } else { "" };
    frame.source.as_ref().map(|source| format!("{source}{caveat}"))
}

/// Says which bytes a view shows.
pub fn view_title(analysis: &Analysis, selection: &Selection) -> String {
    let subject = match selection.view {
        View::Live if analysis.is_imported() => "Held when the snapshot was taken",
        View::Peak if analysis.is_imported() => "Held at the trace's peak",
        View::Allocated if analysis.is_imported() => "Allocated in the trace, freed or not",
        View::Live => "Allocated while recording and still held",
        View::Peak => "Allocated while recording and held at the peak",
        View::Allocated => "Allocated while recording, freed or not",
        View::Holders => "What keeps memory alive",
    };
    if analysis.is_of_devices() {
        format!("{subject} (bytes on the GPU)")
    } else if analysis.recording.processes.iter().any(|process| process.ending == Some(Ending::Dumped)) {
        format!("{subject} (bytes in the core)")
    } else {
        format!("{subject} ({} bytes)", selection.measure_name())
    }
}

/// The time over which a finding's amount built up, such as `60 s` or `the last 8.0 s`.
pub fn period(analysis: &Analysis, finding: &Finding) -> String {
    let elapsed_ms = analysis.recording.processes[finding.process].progress.elapsed_ms;
    match finding.rise {
        Some(rise) if rise.since_ms > 0 => format!("the last {}", time(elapsed_ms.saturating_sub(rise.since_ms))),
        _ => time(elapsed_ms),
    }
}

/// A sentence to append, if the rise began late.
pub fn late_start(rise: &Rise) -> String {
    if rise.since_ms == 0 { String::new() } else { format!(" That began {} into the recording.", time(rise.since_ms)) }
}

/// What a line of Python such as `self.table: Table = load()` assigns to.
pub fn assigned_variable(source: &str) -> Option<&str> {
    let (target, value) = source.split_once(" = ")?;
    let name = target.split(':').next()?.trim();
    let is_plain = name.chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter));
    // With a comma at its end, it is an argument of a call that spans lines.
    (is_plain && !name.is_empty() && name != "else" && !value.trim_end().ends_with(',')).then_some(name)
}
