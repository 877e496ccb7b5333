//! Whether a budget was kept, in words.

use super::names::process_name;
use super::verdict::limitation;
use super::{findings, sections};
use crate::analysis::budget::{Budget, BudgetResult, Culprit, Missing, Outcome};
use crate::analysis::units::{bytes, signed};
use crate::analysis::{Analysis, Change, Figure};
use crate::recording::Section;

/// The option that set it.
pub fn name(budget: Budget) -> String {
    match budget {
        Budget::Peak => "--max-peak".into(),
        Budget::Growth => "--max-growth".into(),
        Budget::CudaPeak => "--max-cuda-peak".into(),
        Budget::FailOn(kind) => format!("--fail-on {}", kind.name()),
        Budget::Baseline => "--baseline".into(),
        Budget::CudaBaseline => "--baseline (GPU)".into(),
    }
}

pub fn message(outcome: &Outcome) -> String {
    let analysis = outcome.analysis;
    let is_kept = outcome.is_kept() == Some(true);
    match &outcome.result {
        BudgetResult::Size { process, size, most, culprit } => format!(
            "{} {} {}, {} {}.{}{}",
            process_name(analysis, *process),
            if outcome.budget == Budget::Growth { "grew by" } else { "peaked at" },
            bytes(*size as f64),
            if is_kept { "within" } else { "above" },
            bytes(*most as f64),
            sections::place(culprit.as_ref().and_then(|culprit| section_of(outcome, *process, culprit))),
            culprit.as_ref().map_or(String::new(), |culprit| blame(analysis, culprit))
        ),
        BudgetResult::Compared { before, after, allowed, culprit } => format!(
            "The peak went from {} to {}: {:+.1}%, with {:+.1}% allowed.{}",
            bytes(*before),
            bytes(*after),
            100.0 * (after / before.max(1.0) - 1.0),
            100.0 * allowed,
            culprit.as_ref().filter(|_| !is_kept).map_or(String::new(), largest_increase)
        ),
        &BudgetResult::OfSection { process, section, figure, most } => {
            let mut sentences = vec![sections::against_budget(section, figure, most)];
            if outcome.is_kept() == Some(false) {
                let account =
                    analysis.recording.processes[process].account.as_ref().filter(|_| figure == Figure::Growth);
                // The line's source has no full stop, so it comes last.
                sentences.extend(sections::blame(analysis, process, section, figure, account).into_iter().rev());
            }
            sentences.join(" ")
        }
        BudgetResult::Found(finding) => {
            format!("{}: {}", findings::title(analysis, finding).text(), findings::describe(analysis, finding).message)
        }
        BudgetResult::NotFound(limitations) => {
            let mut sentences = vec!["There is no such finding.".to_owned()];
            sentences.extend(limitations.iter().map(|it| limitation(analysis, it)));
            sentences.join(" ")
        }
        BudgetResult::Unknown(missing) => cannot_be_checked(outcome, missing),
    }
}

fn section_of<'a>(outcome: &Outcome<'a>, process: usize, culprit: &Culprit) -> Option<(&'a Section, usize)> {
    match (outcome.budget, culprit) {
        (Budget::Peak, _) => Some((outcome.analysis.section_at_peak(process)?, 0)),
        (Budget::Growth, Culprit::Line(site, amount)) => {
            outcome.analysis.section_of_line(site, Figure::Growth, amount.bytes)
        }
        _ => None,
    }
}

fn blame(analysis: &Analysis, culprit: &Culprit) -> String {
    match culprit {
        Culprit::Line(site, amount) => {
            let source = analysis.recording.frames[site.frame as usize].source.as_ref();
            let source = source.map_or(String::new(), |text| format!(": {text}"));
            format!(" The largest line, with {amount}, is {}{source}", analysis.labels[site.frame as usize].text())
        }
        Culprit::Holder { path, bytes: size } => {
            format!(" The largest holder is {path}, with {}.", bytes(*size as f64))
        }
    }
}

fn largest_increase(change: &Change) -> String {
    let source = change.source.as_ref().map_or(".".into(), |text| format!(": {text}"));
    format!(" The largest increase, {}, is in {}{source}", signed(change.difference()), change.name)
}

fn cannot_be_checked(outcome: &Outcome, missing: &Missing) -> String {
    let reason = match missing {
        Missing::Recording if outcome.budget == Budget::Growth => "one look cannot show growth; record the job",
        Missing::Recording => "one look cannot show that; record the job",
        Missing::RecordingOnOneSide => {
            "only one of the two captures is a recording, so their peaks mean different things"
        }
        Missing::Ending => "the recording has no end",
        Missing::Account => "it has no account",
        Missing::PythonObjects => "it has no account of Python's objects",
        Missing::Gpu if outcome.budget == Budget::CudaBaseline => "only the baseline has GPU memory",
        Missing::Gpu => "the capture has no GPU memory",
        Missing::CudaAllocator => "it has no state of PyTorch's CUDA allocator",
        Missing::Host => "PyTorch's snapshot tells only of its allocator on the GPU; try --max-cuda-peak",
        Missing::WholeTrace => {
            "a snapshot's trace is missing or has lost its start, so memory may have been higher before"
        }
        Missing::Times => "the snapshot's events have no times",
        Missing::WholeSection => "the section was recorded only in part",
        Missing::Precision => {
            "the section's peak rose by more than is allowed, but that is within the error of its samples"
        }
        Missing::Section(name) => {
            return format!("Cannot be checked: no section is called {name}. summary.json lists them.");
        }
        Missing::Allocations(unseen) => return format!("Cannot be checked. {}", limitation(outcome.analysis, unseen)),
    };
    format!("Cannot be checked: {reason}.")
}
