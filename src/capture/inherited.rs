//! Finds the processes that have inherited the probes through `fork`, wherever they are in the tree by now.

use super::lock;
use crate::common::{cause, locked};
use crate::interruption::Interruption;
use crate::phase::Phase;
use crate::probe::{self, CodePadding, Probes};
use crate::remote::Process;
use crate::remote::procfs::pids::all_pids;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::SystemTime;

/// One that is being cleaned may just have forked again.
const MOST_ROUNDS: usize = 8;
/// A job that starts programs for days must not make us grow.
const MOST_PLANTINGS: usize = 4096;

#[derive(Clone)]
struct Planting {
    pid: i32,
    filters: (u32, u32),
    padding: CodePadding,
}

/// The probes that this recording has planted, by the inode of their channel.
pub struct Plantings {
    began: SystemTime,
    by_inode: Mutex<(FxHashMap<u64, Planting>, VecDeque<u64>)>,
}

/// What the removal has come across.
#[derive(Default)]
pub struct Removal {
    /// The processes that still run.
    pub survivors: Vec<Process>,
    pub warnings: Vec<String>,
}

fn seccomp_filters(process: &Process) -> (u32, u32) {
    process.status().map_or((0, 0), |status| (status.number("Seccomp"), status.number("Seccomp_filters")))
}

/// Its memory is then its parent's, whose threads would run on while the probes were taken from under them.
fn is_in_vfork(process: &Process) -> bool {
    process.status().is_ok_and(|status| crate::sys::share_memory(process.pid, status.number("PPid") as i32))
}

pub fn left_behind(whose: &str, error: &anyhow::Error) -> String {
    format!(
        "The probes could not be removed from {whose}: {}. They are switched off and harmless; the next attach removes them.",
        cause(error)
    )
}

impl Plantings {
    pub fn new() -> Self {
        Self { began: SystemTime::now(), by_inode: Mutex::default() }
    }

    pub fn note(&self, process: &Process, probes: &Probes) {
        let planting =
            Planting { pid: process.pid, filters: seccomp_filters(process), padding: probes.padding.clone() };
        let (by_inode, order) = &mut *locked(&self.by_inode);
        by_inode.insert(probes.channel.inode(), planting);
        order.push_back(probes.channel.inode());
        // The first is the job's own process, which may fork at any time.
        if order.len() > MOST_PLANTINGS
            && let Some(oldest) = order.remove(1)
        {
            by_inode.remove(&oldest);
        }
    }

    /// The process, if it has the probes of another, and those.
    fn inherited_by(&self, pid: i32) -> Option<(Process, Planting)> {
        let process = Process::open(pid).ok().filter(|it| it.is_forked() && it.started() >= self.began)?;
        let mappings = process.mappings().ok()?;
        let channels = mappings.iter().filter(|mapping| mapping.shared && probe::is_probe_file(&mapping.path));
        let plantings = locked(&self.by_inode);
        let planting = channels.filter_map(|mapping| plantings.0.get(&mapping.inode)).find(|it| it.pid != pid)?;
        Some((process, planting.clone()))
    }

    pub fn are_inherited_by(&self, pid: i32) -> bool {
        self.inherited_by(pid).is_some()
    }

    /// For when every session has ended.
    pub fn remove_inherited(&self) -> Removal {
        let (mut removal, mut seen) = (Removal::default(), FxHashSet::default());
        if locked(&self.by_inode).0.is_empty() {
            return removal;
        }
        let (_phase, interruption) =
            (Phase::begin("Removing the probes from forked processes"), Interruption::from_now());
        for _ in 0..MOST_ROUNDS {
            let new = all_pids().into_iter().filter(|&pid| seen.insert(pid));
            let found: Vec<_> =
                new.filter_map(|pid| self.inherited_by(pid)).filter(|(it, _)| !is_in_vfork(it)).collect();
            // A parent that has gone since the list was made may have left a child that is not on it.
            if found.is_empty() && all_pids().iter().all(|pid| seen.contains(pid)) {
                break;
            }
            for (process, planting) in found {
                let outcome = match lock::exclusive(&process) {
                    // Another memattach has probes of its own there.
                    Err(_) => Ok(()),
                    Ok(_) if interruption.has_come() => Err(anyhow::anyhow!("memattach was interrupted")),
                    Ok(_) if seccomp_filters(&process) > planting.filters => {
                        Err(anyhow::anyhow!("it has a seccomp filter of its own, and might not survive a stop"))
                    }
                    Ok(_lock) => probe::remove_from(&process, Some(&planting.padding)).map(drop),
                };
                if process.is_alive() {
                    let whose = format!("the forked process {}", process.pid);
                    removal.warnings.extend(outcome.err().map(|error| left_behind(&whose, &error)));
                    removal.survivors.push(process);
                }
            }
        }
        removal
    }
}
