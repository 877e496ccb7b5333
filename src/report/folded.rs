//! Folded stacks: every frame, outermost first, then the bytes.

use super::printable;
use crate::analysis::{Analysis, Selection};
use crate::recording::Frame;
use std::collections::BTreeMap;

pub fn render(analysis: &Analysis, selection: &Selection) -> String {
    let recording = analysis.recording;
    let names: Vec<String> =
        recording.frames.iter().map(|frame| printable(&full_name(frame)).replace(';', ",")).collect();
    let mut lines = BTreeMap::<String, f64>::new();
    for process in &recording.processes {
        for (stack, amount) in selection.stacks(process) {
            let frames = recording.frames_of(&process.stacks[stack as usize]);
            let line = frames.iter().map(|&frame| names[frame as usize].as_str()).collect::<Vec<_>>().join(";");
            *lines.entry(line).or_default() += amount.bytes;
        }
    }
    lines.into_iter().map(|(line, bytes)| format!("{line} {bytes:.0}\n")).collect()
}

/// With the whole signature and path.
pub fn full_name(frame: &Frame) -> String {
    let inlined = if frame.inlined { " [inlined]" } else { "" };
    match (&frame.file, frame.line, &frame.module) {
        (Some(file), Some(line), _) => format!("{} ({file}:{line}){inlined}", frame.name),
        (_, _, Some(module)) => format!("{} ({module}){inlined}", frame.name),
        _ => frame.name.clone(),
    }
}
