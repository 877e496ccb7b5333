//! Why a suspect did not become a finding, for `report --explain`.

use super::names::{on_device, process_name, site_name};
use crate::analysis::findings::{Dismissal, DismissalReason};
use crate::analysis::{Analysis, NoRise};

pub const HEADING: &str = "Suspects that were dismissed";
pub const NONE: &str = "No suspect was dismissed.";

/// Such as `growth`, or `growth on cuda:0`.
pub fn suspicion(dismissal: &Dismissal) -> String {
    dismissal.kind.name() + &on_device(dismissal.device)
}

/// Its line, or else its holder, or else its process.
pub fn suspect(analysis: &Analysis, dismissal: &Dismissal) -> String {
    match (dismissal.site, &dismissal.holder_path) {
        (Some(site), _) => site_name(analysis, &analysis.sites[site]),
        (None, Some(path)) => path.clone(),
        (None, None) => process_name(analysis, dismissal.process),
    }
}

/// Its key in the JSON, and the sentence.
pub fn reason(dismissal: &Dismissal) -> (&'static str, String) {
    let (key, sentence) = match dismissal.reason {
        DismissalReason::NotRising(NoRise::TooShort) => ("too-short", "It was read too few times to show a trend."),
        DismissalReason::NotRising(NoRise::Flat) => ("flat", "It came all at once, or its floor hardly rose."),
        DismissalReason::NotRising(NoRise::WithinNoise) => {
            ("within-noise", "Its rise may be sampling noise, and RSS does not confirm it.")
        }
        DismissalReason::NotRising(NoRise::Uneven) => {
            ("uneven", "It rose for a part of the time only, and not steadily up to the end.")
        }
        DismissalReason::NotRising(NoRise::LevelledOff) => {
            ("levelled-off", "It rose and then levelled off, as a warm-up or a cache that fills does.")
        }
        DismissalReason::NotRising(NoRise::SawTooth) => {
            ("saw-tooth", "It was rising at the end, but has been about as high before and come down again.")
        }
        DismissalReason::StartUp => ("start-up", "It rose only briefly, as every step of a starting program does."),
        DismissalReason::FewBlocks => ("few-blocks", "A few blocks in a short while look like one result being built."),
        DismissalReason::TestResults => ("test-results", "pytest keeps a little for each test until its run ends."),
        DismissalReason::Import => ("import", "It was importing modules, which happens once."),
        DismissalReason::JudgedAsCopies => {
            ("copies", "These are copies of pages that fork had shared, which are judged for the whole process.")
        }
        DismissalReason::GetsFilled => {
            ("gets-filled", "The line has filled as much before, so this is a temporary that was caught half-way.")
        }
        DismissalReason::LibraryCode => {
            ("library-code", "Most of it is the code of libraries, loaded as it first ran.")
        }
        DismissalReason::StayedHigh => ("stayed-high", "Memory stayed high for too long to call that a spike."),
        DismissalReason::DeviceHasRoom => ("device-has-room", "The GPU was not seen to be nearly full."),
        DismissalReason::NoTrend => {
            ("no-trend", "It is larger than at the start, but neither RSS nor further snapshots show a steady rise.")
        }
        DismissalReason::Outranked => ("outranked", "There are too many larger findings like it."),
        DismissalReason::CoveredBy(kind) => {
            return ("covered", format!("A finding of the kind {} is about the same memory.", kind.name()));
        }
    };
    (key, sentence.into())
}
