//! The first sentence of every report.

use super::{findings, sections, training};
use crate::analysis::units::{bytes, time};
use crate::analysis::{Analysis, Conclusion, FindingKind, Limitation};

pub fn verdict(analysis: &Analysis) -> String {
    let verdict = analysis.verdict();
    let mut sentences = Vec::new();
    sentences.extend(verdict.conclusion.map(|it| conclusion(analysis, it)));
    let training = analysis.leading_training();
    // Of a job that trains, a large holder or line says less than the step does.
    let leading_finding =
        verdict.leading_finding.filter(|it| training.is_none() || it.kind != FindingKind::Held || it.is_in_doubt());
    sentences.extend(training.map(|view| training::headline(view.training)));
    sentences.extend(leading_finding.and_then(|finding| findings::describe(analysis, finding).headline));
    sentences.extend(verdict.limitations.iter().map(|it| limitation(analysis, it)));
    sentences.join(" ")
}

fn conclusion(analysis: &Analysis, conclusion: Conclusion) -> String {
    let size = bytes(analysis.footprint() as f64);
    let length = time(analysis.quality.elapsed_ms);
    match conclusion {
        Conclusion::NothingStandsOut => {
            format!("Nothing stands out in its {size}: no single holder is large, and little is kept free.")
        }
        Conclusion::MuchIsUnowned(unowned) => format!(
            "No single holder is large, but {} of its {size} is native memory whose owner one look cannot tell. \
             If the process is growing, record it to see who allocates.",
            bytes(unowned)
        ),
        Conclusion::ExplainedInPart => format!("Its {size} could be explained only in part."),
        Conclusion::LeakNotRuledOut => format!("A leak cannot be ruled out after {length}."),
        Conclusion::RoseWithoutLine(rise) => {
            format!("Memory rose by {} in {length}, but no line is growing steadily.", bytes(rise))
        }
        Conclusion::NothingSampled => why_empty(analysis),
        Conclusion::NoLeakSeen => format!("No leak was seen in {length}."),
        Conclusion::Snapshot => snapshot(analysis),
        Conclusion::Section => analysis.only_section().map(sections::figures).unwrap_or_default(),
    }
}

fn snapshot(analysis: &Analysis) -> String {
    let processes = analysis.recording.processes.iter();
    let devices =
        processes.flat_map(|it| it.account.iter().flat_map(|account| &account.devices).map(move |device| (it, device)));
    let Some((process, device)) = devices.max_by_key(|(process, device)| process.device_peak(device.index)) else {
        return String::new();
    };
    let [allocated, reserved, peak] =
        [device.allocated(), device.reserved(), process.device_peak(device.index)].map(|size| bytes(size as f64));
    let peak = if process.lacks_trace() { String::new() } else { format!(" Its peak was {peak}.") };
    format!("PyTorch had {allocated} in use on cuda:{}, of the {reserved} that it had reserved.{peak}", device.index)
}

pub fn limitation(analysis: &Analysis, limitation: &Limitation) -> String {
    match *limitation {
        Limitation::Noted(ref spot) => spot.sentence.clone(),
        Limitation::UnexplainedRise { process, rise, seen } => {
            let whose = match &analysis.recording.processes[..] {
                [_] => String::new(),
                several => format!(" in process {}", several[process].identity.pid),
            };
            format!("RSS rose by {}{whose}, and the samples explain only {} of that.", bytes(rise), bytes(seen))
        }
        Limitation::Gaps { missing_ms } => format!("Nothing was sampled for {} of the recording.", time(missing_ms)),
    }
}

/// Why no stack has any bytes.
pub fn why_empty(analysis: &Analysis) -> String {
    if !analysis.recording.was_recorded() {
        "Nothing was recorded, so only holders can be shown.".into()
    } else if analysis.quality.samples == 0 {
        let length = time(analysis.quality.elapsed_ms);
        format!("The process allocated next to nothing in {length}. Record it while it is doing its work.")
    } else {
        "Everything that was sampled was freed again, or never touched. Try the allocated view.".into()
    }
}
