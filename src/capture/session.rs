//! One recording of one process, from planting the probes to removing them.

use super::arrivals::{Arrivals, find_python};
use super::attendants::{self, Schedule};
use super::governor::Governor;
use super::journal::Journal;
use super::ledger::Ledger;
use super::sampler::Sampler;
use super::scene::{Scene, Stage};
use super::scribe::{Delivery, Scribe};
use super::territory::Territory;
use crate::probe::channel::Channel;
use crate::probe::{self, Probes};
use crate::recording::{Identity, Progress, Update, Writer};
use crate::target::Process;
use crate::target::files::Files;
use crate::target::modules::{Modules, Target};
use crate::target::process::Refusal;
use crate::target::residency::Pagemap;
use crate::target::seccomp::{self, Verdict};
use anyhow::{Context, Result, anyhow, bail};
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub trait Observer {
    /// The probes are live.
    fn started(&mut self, identity: &Identity);
    fn progressed(&mut self, progress: &Progress);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probing {
    WhereSafe,
    Never,
    /// Also under a seccomp filter that cannot be read.
    Forced,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub duration: Option<Duration>,
    pub probing: Probing,
}

/// A process that is ready to be recorded and has not been touched.
pub struct Session {
    pub(super) scene: Scene,
    pagemap: Pagemap,
    pub(super) warnings: Vec<String>,
    _lock: File,
}

impl Session {
    pub fn prepare(process: Process) -> Result<Self> {
        let lock = lock(&process)?;
        let pagemap = Pagemap::open(&process).context("cannot open its page map")?;
        let (files, mappings) = (Files::of(&process).context("cannot open its root folder")?, process.mappings()?);
        let modules = Modules::new(Arc::new(Target { process, files }), &mappings);
        let (python, warnings) = find_python(&modules);
        Ok(Self { scene: Scene { modules, python, probed_code: Vec::new() }, pagemap, warnings, _lock: lock })
    }

    pub fn identity(&self) -> Identity {
        identify(&self.scene)
    }

    /// `None` where only page faults can be sampled; a warning then says why.
    fn plant(&mut self, probing: Probing, governor: &mut Governor) -> Result<Option<Probes>> {
        let Scene { modules, python, .. } = &self.scene;
        let reason = match reason_against_probes(&modules.target.process, probing) {
            Some(reason) => reason,
            None => match Probes::plant(modules, python.as_deref(), &governor.first_countdowns()) {
                Ok(probes) => return Ok(Some(probes)),
                Err(error) if !modules.target.process.has_memory() => {
                    return Err(error.context("it has just exited or run another program"));
                }
                Err(error) if error.is::<Refusal>() => return Err(error),
                Err(error) => format!("planting them failed: {error:#}"),
            },
        };
        self.warnings
            .push(format!("Sizes are estimated from page faults alone. No probes were planted, because {reason}."));
        Ok(None)
    }

    /// An error means that nothing was recorded. Later trouble becomes a warning in the recording.
    pub fn record(
        mut self,
        options: Options,
        interrupted: &AtomicBool,
        writer: &mut Writer,
        observer: &mut impl Observer,
    ) -> Result<()> {
        let target = self.scene.modules.target.clone();
        let process = &target.process;
        let (mut identity, started, rss) = (identify(&self.scene), process.started(), process.rss().unwrap_or(0));
        crate::sys::keep_freed_memory();
        let (mut governor, mappings) = (Governor::new(), process.mappings()?);
        let mut probes = self.plant(options.probing, &mut governor)?;
        let mapping_count = mappings.len();
        let territory = Territory::new(mappings, process.heap_start(), probes.is_some());
        let channel = match &probes {
            Some(probes) => {
                self.scene.set_probes(probes);
                self.warnings.extend(probes.plan.warnings.iter().cloned());
                probes.channel.clone()
            }
            None => Arc::new(Channel::unconnected()?),
        };
        let stage = Stage::new(self.scene, channel, rss, mapping_count);

        let mut arrivals = Arrivals::new(&stage, options.probing);

        std::thread::scope(|scope| {
            let (to_ledger, batches) = mpsc::channel();
            let (to_scribe, deliveries) = mpsc::channel();
            let (to_us, reports) = mpsc::channel();
            let sampler = Sampler::new(&stage, Journal::new(&stage, to_ledger), governor, territory);
            let schedule = Schedule { duration: options.duration, interrupted, reports: to_us };
            let sampler = scope.spawn(|| attendants::run(&stage, sampler, schedule));
            let tell = |updates, warnings| drop(to_scribe.send(Delivery { updates, warnings, ..Delivery::default() }));
            tell(vec![Update::Identity(identity.clone())], self.warnings);
            let ledger = Ledger::new(&stage, self.pagemap, to_scribe.clone());
            let ledger = scope.spawn(|| ledger.run(batches));
            let scribe = scope.spawn(|| Scribe::new(&target, started).run(deliveries, writer));
            observer.started(&identity);

            for progress in reports {
                observer.progressed(&progress);
                if let Some(warnings) = arrivals.follow(probes.as_mut()) {
                    identity.python = identify(&stage.scene()).python;
                    tell(vec![Update::Identity(identity.clone())], warnings);
                }
            }

            let ending = sampler.join();
            // The ledger's last weighing must not take our own removal for the target's end.
            let ledger = ledger.join();
            let warnings = leave(probes.as_mut(), process);
            let stops =
                probes.iter().flat_map(|probes| &probes.pauses).map(|pause| Update::Stop(pause.as_nanos() as u64));
            tell(stops.chain(ending.as_ref().ok().map(|&ending| Update::Ending(ending))).collect(), warnings);
            drop(to_scribe);
            scribe.join().and(ledger).and(ending).map(drop).map_err(|_| anyhow!("memattach has a bug; see above"))
        })
    }
}

/// Keeps a second memattach away. The kernel releases it however we end.
fn lock(process: &Process) -> Result<File> {
    let folder = File::open(format!("/proc/{}", process.pid))?;
    if matches!(folder.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
        bail!("another memattach is recording it\nWait for that one, or end it with Ctrl-C.");
    }
    Ok(folder)
}

/// Completes the sentence "No probes were planted, because …".
pub(super) fn reason_against_probes(process: &Process, probing: Probing) -> Option<String> {
    if probing == Probing::Never {
        return Some("--no-probes was given".into());
    }
    if process.status().is_ok_and(|status| status.get("x86_Thread_features").contains("shstk")) {
        return Some("it runs with a shadow stack, which would take them for an attack".into());
    }
    match seccomp::judge(process, &probe::SYSTEM_CALLS) {
        Verdict::Forbidden(call) => Some(format!("its seccomp filter forbids {call}")),
        Verdict::Unknown if probing != Probing::Forced => Some(
            "its seccomp filter might kill it for them. Run memattach in the same container, or as root on the host, where it \
             can check the filter. If you know the filter to be a container runtime's default, add --force-probes"
                .into(),
        ),
        _ => None,
    }
}

/// Removes the probes, also from children that have inherited them. Returns warnings.
fn leave(probes: Option<&mut Probes>, process: &Process) -> Vec<String> {
    let mut warnings = Vec::new();
    let children: Vec<Process> = process.descendants().into_iter().filter_map(|pid| Process::open(pid).ok()).collect();
    if let Some(probes) = probes {
        let left_behind = |whose: &str, error: anyhow::Error| {
            let cause = format!("{error:#}").lines().next().unwrap_or_default().to_owned();
            format!(
                "The probes could not be removed from {whose}: {cause}. They are switched off and harmless; the next attach removes them."
            )
        };
        warnings.extend(probes.remove().err().map(|error| left_behind("the process", error)));
        let filters = |process: &Process| process.status().map_or(0, |status| status.number("Seccomp_filters"));
        // A child with a filter of its own might not survive a stop, and one that is being recorded has its own probes.
        for child in children.iter().filter(|child| filters(child) <= filters(process)) {
            if let Ok(Err(error)) = lock(child).map(|_lock| probe::remove_from(child))
                && child.has_memory()
            {
                warnings.push(left_behind(&format!("its child {}", child.pid), error));
            }
        }
    }
    if let Some(largest) = children.iter().max_by_key(|child| child.rss()) {
        warnings.push(format!(
            "Its child processes ({}) were not recorded. The largest is {} (pid {}); attach to it separately.",
            children.len(),
            largest.name(),
            largest.pid
        ));
    }
    warnings
}

fn identify(scene: &Scene) -> Identity {
    let Target { process, files } = &*scene.modules.target;
    let text = |path: &std::path::Path| path.to_string_lossy().into_owned();
    Identity {
        pid: process.pid,
        name: process.name(),
        command: process.command(),
        executable: scene.modules.executable().map(|module| text(&module.path)).unwrap_or_default(),
        working_directory: text(&files.working_directory),
        python: scene.python.as_ref().map(|python| (python.version.clone(), text(&python.module.path))),
        began_unix_ms: SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64),
    }
}
