//! Several processes in one report: what each is for, and which rank differs.

use super::thresholds::*;
use super::{Analysis, Selection, Site};
use crate::recording::Process;

/// A worker's library, by the start of a path in its stacks. Each may run the later ones' code, but not the reverse.
const WORKER_LIBRARIES: [(&str, &str); 5] = [
    ("xdist/remote.py", "pytest-xdist"),
    ("distributed/", "Dask"),
    ("celery/", "Celery"),
    ("billiard/", "Celery"),
    ("joblib/", "joblib"),
];
const STACKS_SEARCHED: usize = 200;

/// What a helper process does for its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    ResourceTracker,
    DataLoaderWorker,
    Worker,
    /// Of joblib, Dask, Celery or pytest-xdist.
    WorkerOf(&'static str),
    ForkServer,
}

/// A rank of a distributed job that takes much more than the others.
pub struct OddRank<'a> {
    pub rank: u32,
    pub peak: u64,
    pub usual_peak: u64,
    /// The line that explains most of the difference, with how much more it has in this rank.
    pub line: Option<(&'a Site, f64)>,
}

impl Analysis<'_> {
    pub fn parent_of(&self, process: &Process) -> Option<&Process> {
        let is_parent = |other: &&Process| {
            other.identity.pid == process.identity.parent && other.identity.host == process.identity.host
        };
        self.recording.processes.iter().rfind(is_parent).filter(|_| !process.is_imported())
    }

    pub fn duty(&self, process: &Process) -> Option<Duty> {
        let own = &process.identity;
        let mentions = |text: &str| own.command.iter().any(|word| word.contains(text));
        if mentions("multiprocessing.resource_tracker") || mentions("loky.backend.resource_tracker") {
            Some(Duty::ResourceTracker)
        } else if own.name.starts_with("pt_data_worker") {
            Some(Duty::DataLoaderWorker)
        } else if mentions("joblib.externals.loky.backend.popen_loky") {
            Some(Duty::WorkerOf("joblib"))
        } else if mentions("--multiprocessing-fork") || self.is_fork(process) {
            Some(self.library_of_worker(process).map_or(Duty::Worker, Duty::WorkerOf))
        } else if mentions("exec(eval(sys.stdin.readline()))") {
            // That is how execnet starts any program.
            self.library_of_worker(process).map(Duty::WorkerOf)
        } else if mentions("multiprocessing.forkserver") {
            Some(Duty::ForkServer)
        } else {
            None
        }
    }

    fn library_of_worker(&self, process: &Process) -> Option<&'static str> {
        let frames = process.stacks.iter().take(STACKS_SEARCHED).flat_map(|stack| self.recording.frames_of(stack));
        let paths = frames.filter_map(|frame| self.recording.frames[frame as usize].library_path());
        let places = paths.filter_map(|path| WORKER_LIBRARIES.iter().position(|(start, _)| path.starts_with(start)));
        places.min().map(|place| WORKER_LIBRARIES[place].1)
    }

    pub fn odd_rank(&self) -> Option<OddRank<'_>> {
        // A rank's workers inherit its number.
        let is_rank = |process: &Process| {
            process.identity.rank.is_some()
                && self.parent_of(process).is_none_or(|parent| parent.identity.rank != process.identity.rank)
        };
        let mut ranks: Vec<_> =
            self.recording.processes.iter().enumerate().filter(|(_, process)| is_rank(process)).collect();
        ranks.sort_by_key(|(_, process)| process.rss_peak());
        let (&(odd_number, odd), others) = ranks.split_last()?;
        let &(usual_number, usual) = others.get(others.len() / 2)?;
        let excess = (odd.rss_peak() - usual.rss_peak()) as f64;
        if excess < (ODD_RANK_SHARE * usual.rss_peak() as f64).clamp(SMALLEST_RANK_EXCESS, CLEAR_RANK_EXCESS) {
            return None;
        }
        Some(OddRank {
            rank: odd.identity.rank?,
            peak: odd.rss_peak(),
            usual_peak: usual.rss_peak(),
            line: self.line_with_more(odd_number, usual_number, LINK_SHARE * excess),
        })
    }

    /// The line whose peak in `process` exceeds that in `other` by most, and by more than `least`.
    fn line_with_more(&self, process: usize, other: usize, least: f64) -> Option<(&Site, f64)> {
        let label = |site: &Site| &self.labels[site.frame as usize];
        let size = |site: &Site| site.amount(self.recording, &Selection::PEAK).bytes;
        let size_in_other = |site: &Site| -> f64 {
            self.sites.iter().filter(|same| same.process == other && label(same) == label(site)).map(size).sum()
        };
        let large = self.sites.iter().filter(|site| site.process == process && size(site) > least);
        let excesses = large.map(|site| (site, size(site) - size_in_other(site)));
        excesses.filter(|(_, excess)| *excess > least).max_by(|a, b| a.1.total_cmp(&b.1))
    }
}
