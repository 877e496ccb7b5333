//! A container that is large although its job is small.

use super::Ruling;
use crate::analysis::CgroupPart;
use crate::analysis::evidence::ProcessEvidence;
use crate::analysis::findings::*;
use crate::analysis::thresholds::SMALLEST_HOLDING;
use crate::recording::Event;

pub fn filled_from_outside(evidence: &ProcessEvidence) -> Option<Ruling> {
    let (recording, process) = (evidence.recording, evidence.process);
    let usage = process.cgroup.as_ref()?;
    let was_killed = process.events.iter().any(|(_, event)| matches!(event, Event::OomKill(_)));
    if !was_killed && recording.cgroup()?.0 != evidence.number {
        return None;
    }
    let is_tight = was_killed || usage.is_nearly_full_with(usage.needed());
    // A cgroup that nobody has asked about may be a whole session's or a build machine's.
    if !is_tight && !usage.is_chosen && !usage.is_nearly_full_with(usage.working_set()) {
        return None;
    }
    let (part, bytes) =
        recording.outside_the_job(process, !is_tight).filter(|&(_, bytes)| bytes as f64 >= SMALLEST_HOLDING)?;
    let kind = if part == CgroupPart::SharedMemory { FindingKind::Mapped } else { FindingKind::Held };
    let finding = Finding::note(kind, evidence.number, bytes as f64, Detail::Cgroup(part));
    Some(Finding { severity: if is_tight { Severity::Problem } else { Severity::Note }, ..finding }.into())
}
