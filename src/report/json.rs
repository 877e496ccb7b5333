//! `summary.json`. Its keys are a released interface: add, never rename.

use crate::analysis::{Amount, Analysis, Finding, Selection, Site};
use crate::recording::{Ending, Process};
use serde_json::{Value, json};

/// For each view.
const MOST_SITES: usize = 20;

pub fn render(analysis: &Analysis) -> String {
    let quality = &analysis.quality;
    let seconds = |nanoseconds: u64| nanoseconds as f64 / 1e9;
    let processes = analysis.recording.processes.iter().enumerate();
    let summary = json!({
        "schema": 1,
        "verdict": analysis.verdict(),
        "processes": processes.map(|(index, process)| describe(analysis, index, process)).collect::<Value>(),
        "findings": analysis.findings.iter().map(|found| finding(analysis, found)).collect::<Value>(),
        "sampling": {
            "samples": quality.samples,
            "lost": quality.lost,
            "overhead": quality.overhead,
            "whole_stacks": quality.whole_stacks,
            "longest_pause_seconds": seconds(quality.longest_pause_ns),
            "p999_pause_seconds": seconds(quality.usual_pause_ns),
        },
        "warnings": analysis.warnings,
    });
    // JSON leaves these characters as they are, and the text may end up in a terminal.
    let steers = |c: char| c.is_control() && c != '\n';
    let escaped = |c: char| if steers(c) { format!("\\u{:04x}", c as u32) } else { c.to_string() };
    format!("{:#}\n", without_nulls(summary)).chars().map(escaped).collect()
}

/// A key is absent when its part was not captured.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(map) => {
            map.into_iter().filter(|(_, v)| !v.is_null()).map(|(key, v)| (key, without_nulls(v))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn describe(analysis: &Analysis, index: usize, process: &Process) -> Value {
    let view = |selection: Selection| {
        let total: Amount = selection.stacks(process).map(|(_, amount)| amount).sum();
        let ranked = analysis.ranked_sites(&selection).into_iter().filter(|(site, _)| site.process == index);
        let entry = |(own, amount): (&Site, Amount)| {
            json!({
                "site": site(analysis, own),
                "calls": own.calls(analysis, &selection),
                "bytes": amount.bytes as u64,
                "error": amount.error() as u64,
                "blocks": own.blocks(analysis.recording, &selection),
            })
        };
        json!({
            "bytes": total.bytes as u64,
            "error": total.error() as u64,
            "unweighed": selection.is_resident().then(|| selection.unweighed(process) as u64),
            "sites": ranked.take(MOST_SITES).map(entry).collect::<Value>(),
        })
    };
    let identity = &process.identity;
    json!({
            "pid": identity.pid,
            "command": identity.command,
            "python": identity.python.as_ref().map(|(version, _)| version),
            "seconds": process.progress.elapsed_ms as f64 / 1000.0,
            "ended": process.ending.map(|ending| match ending {
                Ending::TimeUp => "duration",
                Ending::Interrupted => "interrupt",
                Ending::Exiting => "exit",
                Ending::Vanished => "death",
                Ending::Replaced => "exec",
                Ending::TakenOver => "takeover",
    Ending::Sandboxed => "seccomp",
            }),
            "rss": {"start": process.progress.rss_start, "peak": process.rss_peak(), "end": process.progress.rss_end},
            "live": view(Selection::LIVE),
            "peak": view(Selection::PEAK),
            "allocated": view(Selection::ALLOCATED),
        })
}

fn site(analysis: &Analysis, site: &Site) -> Value {
    let frame = &analysis.recording.frames[site.frame as usize];
    json!({"file": frame.file, "line": frame.line, "function": frame.name, "module": frame.module, "source": frame.source})
}

fn finding(analysis: &Analysis, finding: &Finding) -> Value {
    let own = &analysis.sites[finding.site];
    json!({
        "kind": finding.kind.name(),
        "severity": finding.severity.name(),
        "pid": analysis.recording.processes[own.process].identity.pid,
        "bytes": finding.amount.bytes as u64,
        "error": finding.amount.error() as u64,
        "site": site(analysis, own),
        "from_page_faults": finding.is_from_faults.then_some(true),
        "calls": own.calls(analysis, &finding.kind.evidence()),
        "message": finding.message,
        "advice": finding.advice,
    })
}
