//! One recording of one process, from planting the probes to removing them.

mod dlopen_watcher;
mod planted;
pub mod probing;
pub mod start;

use super::context::RecorderContext;
use super::loaded_modules::LoadedModules;
use super::lock;
use super::sample::address_classifier::AddressClassifier;
use super::sample::intervals::IntervalController;
use super::state::SessionState;
use crate::probe::Probes;
use crate::probe::channel::{Channel, Hold};
use crate::recording::Identity;
use crate::remote::Process;
use crate::remote::pages::residency::Pagemap;
use crate::remote::procfs::refusal::Refusal;
use crate::remote::ptrace::stop::{Blocked, Thread};
use anyhow::{Context, Result};
use planted::Planted;
use probing::{because_of, clear_for_probes};
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

/// A process that is ready to be recorded and has not been touched.
pub struct Session {
    pub(super) loaded: LoadedModules,
    pagemap: Pagemap,
    pub(super) warnings: Vec<String>,
    lock: Arc<File>,
}

impl Session {
    pub fn prepare(process: Process) -> Result<Self> {
        let lock = lock::for_session(&process)?;
        let pagemap = Pagemap::open(&process).context("cannot open its page map")?;
        let (loaded, warnings) = LoadedModules::of(process)?;
        Ok(Self { loaded, pagemap, warnings, lock })
    }

    pub fn identity(&self) -> Identity {
        self.loaded.identity()
    }

    /// `held` is its only thread, if the caller has stopped that at the program's start.
    pub(super) fn plant(self, context: &RecorderContext, held: Option<&mut Thread>) -> Result<Planted> {
        let Self { mut loaded, pagemap, mut warnings, lock } = self;
        let target = loaded.target.clone();
        let process = &target.process;
        let mut identity = loaded.identity();
        if held.is_some() {
            identity.missed_ms = 0;
        }
        let rss = process.rss().unwrap_or(0);
        let stop_at_start = process.job_stop();
        let mappings = process.mappings()?;
        let mut intervals = IntervalController::new();
        let clearance = clear_for_probes(process, context.options.probing, held.is_some());
        // A job that is watched may have no memory to spare for a queue, and is sampled too seldom to need one.
        let may_queue = clearance.as_ref().is_ok_and(|it| it.may_queue) && context.options.triggers.is_none();
        let probes = match clearance {
            Err(reason) => Err(reason),
            Ok(_) => plant_probes(&loaded, &intervals.first_countdowns(), held)?,
        };
        let channel = match &probes {
            Ok(probes) => {
                context.plantings.note(process, probes);
                loaded.set_probes(probes);
                warnings.extend(probes.plan.warnings.iter().cloned());
                probes.channel.set_patience(context.options.max_wait);
                probes.channel.hold(Hold::End, context.options.accounts);
                probes.channel.follow_exec(context.follows_exec());
                probes.channel.clone()
            }
            Err(reason) => {
                warnings.push(format!(
                    "Sizes are estimated from page faults alone. No probes were planted, because {reason}."
                ));
                Arc::new(Channel::unconnected()?)
            }
        };
        Ok(Planted {
            state: Arc::new(SessionState::new(loaded, channel, rss, stop_at_start, mappings.len(), may_queue)),
            classifier: AddressClassifier::new(mappings, process.heap_start(), probes.is_ok()),
            identity,
            held_at_start: Duration::ZERO,
            probes: probes.ok(),
            intervals,
            pagemap,
            warnings,
            _lock: lock,
        })
    }
}

/// The outer error means that the process cannot be recorded at all. The inner one says why it has no probes.
fn plant_probes(
    loaded: &LoadedModules,
    countdowns: &[u64],
    held: Option<&mut Thread>,
) -> Result<Result<Probes, String>> {
    match Probes::plant(&loaded.target, &loaded.modules, loaded.python.as_deref(), countdowns, held) {
        Ok(probes) => Ok(Ok(probes)),
        Err(error) if !loaded.target.process.has_memory() => {
            Err(error.context("it has just exited or run another program"))
        }
        Err(error) if error.is::<Refusal>() => Err(error),
        Err(error) => match error.downcast_ref::<Blocked>() {
            Some(blocked) => Ok(Err(because_of(blocked))),
            None => Ok(Err(format!("planting them failed: {error:#}"))),
        },
    }
}
