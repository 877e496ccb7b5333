//! A finding in words.

use super::names::{memory_name, on_device};
use super::{Wording, cgroup, gpu, holders, leaks, lines, processes, remedies, retained, sections, tables, training};
use crate::analysis::findings::{Cause, Detail, Finding, FindingKind};
use crate::analysis::{Analysis, Label, units};
use crate::recording::Ending;

pub struct FindingText {
    /// The verdict, should the finding come first.
    pub headline: Option<String>,
    pub message: String,
    pub advice: String,
    /// Further sentences, for the page and the JSON.
    pub facts: Vec<String>,
}

pub fn describe(analysis: &Analysis, finding: &Finding) -> FindingText {
    let mut wording = match &finding.detail {
        Detail::LineGrowth(growth) => lines::growth(analysis, finding, growth),
        Detail::Leak(leak) => leaks::describe(analysis, finding, leak),
        Detail::LineHolding { blocks, is_import, .. } => lines::holding(finding, *blocks, *is_import),
        Detail::LineReservation { requested, resident } => lines::reservation(*requested, *resident),
        Detail::Churn { blocks, per_second } => lines::churn(finding, *blocks, *per_second),
        Detail::LargeHolder { share, contents } => holders::large_holder(finding, *share, *contents),
        Detail::HolderReservation => holders::reservation(analysis, finding),
        Detail::Garbage(garbage) => holders::garbage(garbage),
        Detail::Retained(kept) => retained::describe(analysis, finding, kept),
        Detail::Pool => retained::pool(finding),
        Detail::Copies => processes::copies(analysis, finding),
        Detail::Mapped { part, regions } => processes::mapped(analysis, finding, *part, regions),
        Detail::Spike(spike) => processes::spike(analysis, finding, spike),
        Detail::Cgroup(part) => cgroup::describe(analysis, finding, *part),
        Detail::Killed(killed) => processes::killed(analysis, finding, killed),
        Detail::FailedAllocation { at_ms, limit } => processes::failure(analysis, finding, *at_ms, limit.as_ref()),
        Detail::DeviceOom(oom) => gpu::out_of_memory(analysis, finding, oom),
        Detail::NoPieceFits { available, request, is_expandable } => {
            gpu::no_piece_fits(finding, *available, *request, *is_expandable)
        }
        Detail::Fragmented { reserved, fragments } => gpu::fragmented(finding, *reserved, fragments),
    };
    if matches!(finding.detail, Detail::LargeHolder { .. }) {
        tables::add_to(analysis, finding, &mut wording);
    }
    if finding.kind == FindingKind::Oom {
        add_training(analysis, finding, &mut wording);
    }
    if let Some(advice) = remedies::for_finding(analysis, finding, &wording.advice) {
        wording.advice = advice;
    }
    let message = wording.message
        + &sections::place(sections::of_finding(analysis, finding))
        + &elsewhere(analysis, finding)
        + &deadline(analysis, finding);
    FindingText { headline: wording.headline, message, advice: wording.advice, facts: wording.facts }
}

/// A step that went well says what would help. Otherwise the last snapshot says what there was.
fn add_training(analysis: &Analysis, finding: &Finding, wording: &mut Wording) {
    let Some(training) = analysis.recording.processes[finding.process].training_on(finding.device) else { return };
    wording.message += &match training.peak_phase() {
        Some(_) => format!(" {}", training::headline(training)),
        None => format!(" At the last snapshot, its tensors were mostly {}.", training::shares(training)),
    };
    wording.facts.extend(training::advice(training));
}

fn elsewhere(analysis: &Analysis, finding: &Finding) -> String {
    let name = memory_name(analysis, finding.process, finding.device);
    let Some(elsewhere) = finding.elsewhere else {
        let processes = &analysis.recording.processes;
        let has_others = processes.iter().any(|other| other.identity != processes[finding.process].identity);
        // Without a line or a holder, and for a kill, the process is named already.
        let is_named =
            matches!(finding.detail, Detail::Killed(_)) || (finding.site.is_none() && finding.holder.is_none());
        return if has_others && !is_named { format!(" That is in {name}.") } else { String::new() };
    };
    let others = match elsewhere.processes {
        1 => "1 other process".into(),
        processes => format!("{processes} other processes"),
    };
    let more = elsewhere.amount.map_or(String::new(), |amount| format!(", with {amount} more"));
    format!(" That is in {name}; the same goes for {others}{more}.")
}

fn deadline(analysis: &Analysis, finding: &Finding) -> String {
    let Some(deadline) = analysis.deadline(finding) else { return String::new() };
    let rate = if deadline.counts_others { "their joint rate" } else { "this rate" };
    let (size, time) = (units::bytes(deadline.limit.bytes as f64), units::rough_time(deadline.seconds));
    format!(" At {rate}, {}, {size}, is reached in about {time}.", deadline.limit.name)
}

/// Such as `growth`, `growth on cuda:0` or `lost reference`.
pub fn subject(finding: &Finding) -> String {
    if matches!(finding.detail, Detail::Cgroup(_)) {
        return "outside the job".into();
    }
    if matches!(finding.detail, Detail::Leak(_)) && !matches!(finding.cause, Cause::Container | Cause::Unknown) {
        return finding.cause.name().replace('-', " ");
    }
    finding.kind.name() + &on_device(finding.device)
}

/// Its line, or else its holder, or else its process.
pub fn title(analysis: &Analysis, finding: &Finding) -> Label {
    match (finding.site, &finding.holder) {
        (Some(site), _) => analysis.site_label(site).clone(),
        (None, Some(holder)) => Label::marker(&holder.path),
        (None, None) => Label::marker(super::names::process_name(analysis, finding.process)),
    }
}

/// What kind of bytes a finding's amount is.
pub fn measure(analysis: &Analysis, finding: &Finding) -> &'static str {
    if finding.is_failed_request() || matches!(finding.kind, FindingKind::Reserved | FindingKind::Churn) {
        "requested"
    } else if matches!(finding.detail, Detail::Cgroup(_)) {
        "in its cgroup"
    } else if finding.device.is_some() {
        "on the GPU"
    } else if analysis.recording.processes[finding.process].ending == Some(Ending::Dumped) {
        "in the core"
    } else {
        "resident"
    }
}
