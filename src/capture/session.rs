//! One recording of one process, from planting the probes to removing them.

use super::attendants::{self, Schedule};
use super::governor::Governor;
use super::ledger::Ledger;
use super::sampler::Sampler;
use super::scene::{Scene, Stage};
use super::scribe::{Delivery, Scribe};
use crate::probe::{self, Kind, Probes};
use crate::pyframes::Runtime;
use crate::recording::{Identity, Progress, Update, Writer};
use crate::target::Process;
use crate::target::files::Files;
use crate::target::modules::{Modules, Target};
use crate::target::residency::Pagemap;
use anyhow::{Context, Result, anyhow, bail};
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub trait Observer {
    /// The probes are live.
    fn started(&mut self, identity: &Identity);
    fn progressed(&mut self, progress: &Progress);
}

/// A process that is ready to be recorded and has not been touched.
pub struct Session {
    scene: Scene,
    pagemap: Pagemap,
    warnings: Vec<String>,
    /// Keeps a second memattach away. The kernel releases it however we end.
    _lock: File,
}

impl Session {
    pub fn prepare(process: Process) -> Result<Self> {
        let lock = File::open(format!("/proc/{}", process.pid))?;
        if matches!(lock.try_lock(), Err(std::fs::TryLockError::WouldBlock)) {
            bail!("another memattach is recording it\nWait for that one, or end it with Ctrl-C.");
        }
        let pagemap = Pagemap::open(&process).context("cannot open its page map")?;
        let (files, mappings) = (Files::of(&process).context("cannot open its root folder")?, process.mappings()?);
        let modules = Modules::new(Arc::new(Target { process, files }), &mappings);
        let (python, warnings) = find_python(&modules);
        Ok(Self { scene: Scene { modules, python, probed_code: Vec::new() }, pagemap, warnings, _lock: lock })
    }

    pub fn identity(&self) -> Identity {
        identify(&self.scene)
    }

    /// An error means that nothing was recorded. Later trouble becomes a warning in the recording.
    pub fn record(
        mut self,
        duration: Option<Duration>,
        interrupted: &AtomicBool,
        writer: &mut Writer,
        observer: &mut impl Observer,
    ) -> Result<()> {
        let target = self.scene.modules.target.clone();
        let (mut identity, started) = (identify(&self.scene), target.process.started());
        let rss = target.process.rss().unwrap_or(0);
        crate::sys::keep_freed_memory();
        let mut governor = Governor::new();
        let mut probes =
            Probes::plant(&self.scene.modules, self.scene.python.as_deref(), &governor.first_countdowns())?;
        self.scene.set_probes(&probes);
        let stage = Stage::new(self.scene, probes.channel.clone());

        std::thread::scope(|scope| {
            let (to_ledger, batches) = mpsc::channel();
            let (to_scribe, deliveries) = mpsc::channel();
            let (to_us, reports) = mpsc::channel();
            let sampler = Sampler::new(&stage, governor, to_ledger, rss);
            let schedule = Schedule { duration, interrupted, reports: to_us };
            let sampler = scope.spawn(|| attendants::run(&stage.channel, sampler, schedule));
            let tell = |updates, warnings| drop(to_scribe.send(Delivery { updates, warnings, ..Delivery::default() }));
            tell(vec![Update::Identity(identity.clone())], [self.warnings, probes.plan.warnings.clone()].concat());
            let ledger = Ledger::new(&stage, self.pagemap, to_scribe.clone());
            let ledger = scope.spawn(|| ledger.run(batches));
            let scribe = scope.spawn(|| Scribe::new(&target, started).run(deliveries, writer));
            observer.started(&identity);

            let mut loader_events = 0;
            loop {
                match reports.recv_timeout(Duration::from_secs(1)) {
                    Ok(progress) => observer.progressed(&progress),
                    Err(RecvTimeoutError::Timeout) => continue,
                    Err(RecvTimeoutError::Disconnected) => break,
                }
                let hears_loader = probes.plan.families.iter().any(|family| family.hooks[0].kind == Kind::Loader);
                let seen = std::mem::replace(&mut loader_events, stage.channel.loader_events());
                if (seen != loader_events || !hears_loader) && stage.ending().is_none() {
                    let warnings = follow_new_modules(&stage, &mut probes);
                    identity.python = identify(&stage.scene()).python;
                    tell(vec![Update::Identity(identity.clone())], warnings);
                }
            }

            let ending = sampler.join();
            // The ledger's last weighing must not take our own removal for the target's end.
            let ledger = ledger.join();
            let warnings = remove_probes(&mut probes, &target.process);
            let stops = probes.pauses.iter().map(|pause| Update::Stop(pause.as_nanos() as u64));
            tell(stops.chain(ending.as_ref().ok().map(|&ending| Update::Ending(ending))).collect(), warnings);
            drop(to_scribe);
            scribe.join().and(ledger).and(ending).map(drop).map_err(|_| anyhow!("memattach has a bug; see above"))
        })
    }
}

fn find_python(modules: &Modules) -> (Option<Arc<Runtime>>, Vec<String>) {
    Runtime::find(modules).map_or_else(|warning| (None, vec![warning]), |runtime| (runtime.map(Arc::new), Vec::new()))
}

/// A library that was just loaded may bring an interpreter or an allocator. Returns warnings.
fn follow_new_modules(stage: &Stage, probes: &mut Probes) -> Vec<String> {
    stage.reread_modules();
    let scene = stage.scene();
    let (python, mut warnings) =
        scene.python.clone().map_or_else(|| find_python(&scene.modules), |known| (Some(known), vec![]));
    match probes.extend(&scene.modules, python.as_deref()) {
        Ok(()) => warnings.extend(probes.plan.warnings.iter().cloned()),
        Err(_) if stage.ending().is_some() => {}
        Err(error) => {
            warnings.push(format!("An allocator that was loaded during the recording is not covered: {error:#}"))
        }
    }
    stage.change_scene(|scene| {
        scene.python = python;
        scene.set_probes(probes);
    });
    warnings
}

/// Returns warnings.
fn remove_probes(probes: &mut Probes, process: &Process) -> Vec<String> {
    let left_behind = |whose: String, error: anyhow::Error| {
        format!(
            "The probes could not be removed from {whose}: {error:#}. They are switched off and harmless; the next attach removes them."
        )
    };
    let mut warnings = Vec::from_iter(probes.remove().err().map(|error| left_behind("the process".into(), error)));
    let children: Vec<Process> = process.descendants().into_iter().filter_map(|pid| Process::open(pid).ok()).collect();
    for child in &children {
        // A child that is being recorded in its own right has its own probes.
        let is_unwatched = File::open(format!("/proc/{}", child.pid)).ok().filter(|lock| lock.try_lock().is_ok());
        if let Some(Err(error)) = is_unwatched.map(|_lock| probe::remove_from(child)).filter(|_| child.rss().is_some())
        {
            warnings.push(left_behind(format!("its child {}", child.pid), error));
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
