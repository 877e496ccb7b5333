//! When a leak will reach the limit, if it goes on as it has.

use super::thresholds::LONGEST_FORECAST_FACTOR;
use super::{Amount, Analysis, Finding, FindingKind, Rise};
use crate::recording::{Ending, Limit, Process, Unseen};

pub struct Deadline<'a> {
    pub limit: &'a Limit,
    /// From the end of the recording.
    pub seconds: u64,
    /// Whether the same leak in other processes is part of the rate.
    pub counts_others: bool,
}

fn runs_on(process: &Process) -> bool {
    matches!(process.ending, None | Some(Ending::TimeUp | Ending::Interrupted | Ending::TakenOver))
}

fn is_steady(rise: &Rise) -> bool {
    rise.shows_in_rss && !rise.is_slowing
}

impl<'a> Analysis<'a> {
    pub fn deadline(&self, finding: &Finding) -> Option<Deadline<'a>> {
        let processes = &self.recording.processes;
        let (own, rise) = (&processes[finding.process], finding.rise.filter(is_steady)?);
        let is_on_host = finding.device.is_none() && own.viewed_device.is_none();
        // The kernel takes back the pages of mapped files before a limit is reached.
        let fills_the_limit = finding.is_problem() && is_on_host && finding.kind != FindingKind::Mapped;
        let may_be_tighter = self.recording.blind_spots.iter().any(|spot| spot.unseen == Unseen::Limit);
        if !fills_the_limit || may_be_tighter || !runs_on(own) {
            return None;
        }
        let is_neighbour = |other: &Process| runs_on(other) && other.identity.host == own.identity.host;
        // The limit is read for the largest process, so what another has is from an earlier time.
        let largest = processes.iter().filter(|it| is_neighbour(it)).max_by_key(|it| it.progress.rss_end)?;
        let limit = largest.limit.as_ref()?;
        let is_shared = !limit.is_of_address_space();
        let is_under_it = is_shared && own.limit.as_ref().is_none_or(|its| its.name == limit.name);
        if !is_under_it && !std::ptr::eq(own, largest) {
            return None;
        }
        let adds_to_it =
            |(number, rise): &&(usize, Rise)| is_shared && is_neighbour(&processes[*number]) && is_steady(rise);
        let others = finding.rises_elsewhere.iter().filter(adds_to_it).map(|(_, rise)| rise.per_second);
        let counts_others = others.clone().next().is_some();
        let rate: Amount = others.chain([rise.per_second]).sum();
        let seconds = limit.headroom() as f64 / rate.bytes;
        let seen_for = rise.until_ms.saturating_sub(rise.since_ms) as f64 / 1000.0;
        let is_supported = rate.at_least() > 0.0 && seconds <= LONGEST_FORECAST_FACTOR * seen_for;
        is_supported.then_some(Deadline { limit, seconds: seconds as u64, counts_others })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::thresholds::MIB;
    use crate::recording::builder::{SimulatedProcess, SimulatedSite, simulate};
    use crate::recording::{BlindSpot, Recording, Update};

    /// Each worker leaks 10 MiB a second for 20 s.
    fn job(workers: usize, limit: &str, headroom_mib: u64) -> Recording {
        let limit = Limit { name: limit.into(), bytes: (1000 + headroom_mib) << 20, used: 1000 << 20 };
        simulate((0..workers).map(|_| {
            let site = SimulatedSite::python("app.py", 1, "work").holding(|time| 10.0 * MIB * time);
            SimulatedProcess::python("app.py", 20.0).site(site).update(Update::Limit(limit.clone()))
        }))
    }

    /// To the nearest ten.
    fn seconds(recording: &Recording) -> Option<u64> {
        let analysis = Analysis::new(recording);
        assert!(analysis.findings[0].is_getting_worse());
        analysis.deadline(&analysis.findings[0]).map(|deadline| (deadline.seconds + 5) / 10 * 10)
    }

    #[test]
    fn workers_that_run_fill_a_shared_limit_together() {
        assert_eq!(seconds(&job(1, "a cgroup's", 1200)), Some(120));
        let mut recording = job(4, "a cgroup's", 1200);
        assert_eq!(seconds(&recording), Some(30));
        recording.processes[2].ending = Some(Ending::Exiting);
        recording.processes[3].identity.host = "another".into();
        assert_eq!(seconds(&recording), Some(60));
        let mut recording = job(4, Limit::ADDRESS_SPACE, 1200);
        recording.processes[0].progress.rss_end += 1;
        assert_eq!(seconds(&recording), Some(120));
    }

    #[test]
    fn no_time_is_given_without_evidence_for_it() {
        assert_eq!(seconds(&job(1, "a cgroup's", 1 << 20)), None, "too far ahead");
        let changes: [fn(&mut Recording); 3] = [
            |it| it.processes[0].limit = None,
            |it| it.processes[0].ending = Some(Ending::Vanished),
            |it| it.blind_spots.push(BlindSpot::new(Unseen::Limit, "A limit may be hidden.")),
        ];
        for change in changes {
            let mut recording = job(1, "a cgroup's", 1200);
            change(&mut recording);
            assert_eq!(seconds(&recording), None);
        }
    }
}
