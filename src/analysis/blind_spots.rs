//! What a capture could not see: what the recorder has noted, and what the kernel's counters give away.

use super::evidence::curve::Curve;
use super::thresholds::*;
use super::{Analysis, Selection};
use crate::recording::{BlindSpot, Process, Unseen};

#[derive(Clone, Debug)]
pub enum Limitation {
    /// The recorder has noted it.
    Noted(BlindSpot),
    /// RSS rose by `rise`, and the samples explain only `seen`.
    UnexplainedRise { process: usize, rise: f64, seen: f64 },
    /// Nothing was sampled for this long.
    Gaps { missing_ms: u64 },
}

impl Limitation {
    pub fn unseen(&self) -> Unseen {
        match self {
            Self::Noted(spot) => spot.unseen,
            Self::UnexplainedRise { .. } | Self::Gaps { .. } => Unseen::Allocations,
        }
    }
}

impl Analysis<'_> {
    /// At most one for each thing that was not seen.
    pub fn limitations(&self) -> Vec<Limitation> {
        let processes = &self.recording.processes;
        let of_accounts = processes.iter().flat_map(|process| &process.account).flat_map(|it| &it.blind_spots);
        let noted = self.recording.blind_spots.iter().chain(of_accounts);
        let mut limitations: Vec<Limitation> = noted.cloned().map(Limitation::Noted).collect();
        if !self.is_of_devices() && !self.is_imported() {
            limitations.extend((0..processes.len()).find_map(|number| self.unexplained_rise(number)));
        }
        limitations.extend(processes.iter().find_map(long_gaps));
        limitations.sort_by_key(Limitation::unseen);
        limitations.dedup_by_key(|limitation| limitation.unseen());
        limitations
    }

    /// A lasting rise in RSS that neither samples, nor mapped files, nor a finding account for.
    fn unexplained_rise(&self, number: usize) -> Option<Limitation> {
        let process = &self.recording.processes[number];
        let is_explained = self.findings.iter().any(|finding| finding.process == number && finding.can_lead());
        if !process.was_recorded() || is_explained {
            return None;
        }
        let rss = Curve::of_rss(process);
        let mapped = Curve::of_split(process, |split| split.files.saturating_add(split.shared_memory));
        let rise = rss.lasting_rise(&rss.span()) - mapped.highest(&mapped.span());
        let total = |selection: &Selection| selection.stacks(process).map(|(_, amount)| amount.bytes).sum::<f64>();
        // What was freed again may have stayed with the allocator.
        let seen = total(&Selection::PEAK).max(total(&Selection::LIVE));
        let margin = UNSEEN_SAMPLES * total(&Selection::ALLOCATED) / process.progress.samples.max(1) as f64;
        if rise < SMALLEST_UNEXPLAINED_RISE || seen + margin >= LEAST_EXPLAINED_SHARE * rise {
            return None;
        }
        Some(Limitation::UnexplainedRise { process: number, rise, seen })
    }
}

fn long_gaps(process: &Process) -> Option<Limitation> {
    let missing_ms = process.unsampled_ms();
    let are_long = missing_ms as f64 > MOST_IN_GAPS_SHARE * process.progress.elapsed_ms as f64;
    are_long.then_some(Limitation::Gaps { missing_ms })
}

impl Process {
    /// For how long the recorder was stopped or starved.
    pub fn unsampled_ms(&self) -> u64 {
        self.gaps.iter().map(|(from, to)| to - from).fold(0, u64::saturating_add)
    }
}
