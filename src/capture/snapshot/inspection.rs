//! One look at a process: its account, and its threads' stacks.

use super::account::{self, with_caveat};
use super::thread_dump::{StoppedThread, ThreadDumper};
use crate::capture::identity::{describe_module, provenance};
use crate::capture::loaded_modules::LoadedModules;
use crate::capture::watch::cgroup;
use crate::heap::{ObjectGraph, Samples};
use crate::interruption::Interruption;
use crate::phase::Phase;
use crate::recording::{
    Account, CgroupUsage, Ending, Identity, Progress, Record, SnapshotReason, ThreadStack, Update, Warning, WarningKind,
};
use crate::remote::Process;
use crate::remote::modules::Modules;
use crate::remote::procfs::group::Group;
use crate::remote::ptrace::stop::{Blocked, Thread, while_stopped};
use anyhow::{Context, Result};
use rustc_hash::FxHashSet;
use std::fs::File;

/// The whole recording of something that was only read.
pub fn records(
    modules: &Modules,
    identity: Identity,
    account: Account,
    threads: Vec<ThreadStack>,
    ending: Ending,
) -> Vec<Record> {
    let paths: FxHashSet<String> =
        threads.iter().flat_map(|thread| &thread.frames).filter_map(|frame| frame.module.clone()).collect();
    let progress = Progress { rss_start: account.rss(), rss_end: account.rss(), ..Progress::default() };
    let mut updates = vec![Update::Identity(identity), Update::Progress(progress), Update::ThreadDump(0, threads)];
    updates.push(Update::Provenance(provenance(modules.subject.platform(), ending != Ending::Dumped)));
    let with_frames = modules.iter().filter(|module| module.path.to_str().is_some_and(|path| paths.contains(path)));
    updates.push(Update::Modules(with_frames.map(|module| describe_module(module)).collect()));
    updates.push(Update::Account(Box::new(Account { time_ms: 0, reason: SnapshotReason::Inspection, ..account })));
    updates.push(Update::Ending(ending));
    updates.into_iter().map(|update| Record::Process(0, update)).collect()
}

/// A process that has been opened for `inspect`.
pub struct Inspection {
    loaded: LoadedModules,
    warnings: Vec<String>,
    /// Read before we take any memory, which the cgroup may be charged for.
    cgroup: Option<CgroupUsage>,
}

impl Inspection {
    pub fn open(process: Process, group: Option<&Group>) -> Result<Self> {
        crate::capture::allowance::set_job(Some(process.pid));
        let cgroup = cgroup::usage_now(&process, group);
        LoadedModules::of(process).map(|(loaded, warnings)| Self { loaded, warnings, cgroup })
    }

    pub fn identity(&self) -> Identity {
        self.loaded.identity()
    }

    pub fn has_python(&self) -> bool {
        self.loaded.python.is_some()
    }

    /// With `pauses`, or a file for its `core`, the process stands still meanwhile.
    pub fn take(
        mut self,
        pauses: bool,
        core: Option<&File>,
        wants_graph: bool,
    ) -> Result<(Vec<Record>, Option<ObjectGraph>)> {
        let LoadedModules { target, modules, python, .. } = &self.loaded;
        let identity = self.identity();
        let process = &target.process;
        let python = python.as_deref();
        let interruption = Interruption::from_the_start();
        let account = || {
            account::take_with_graph(&self.loaded, Samples::default(), true, wants_graph, interruption)
                .context("cannot read its memory")
        };
        let reader = || ThreadDumper::new(modules, python, process.started()).of_process(process.pid);
        let mut warnings = Vec::new();
        let mut look = |threads: &mut [Thread]| {
            // They stop in any order, and gdb shows a core's first thread.
            threads.sort_by_key(|thread| (thread.tid.as_raw() != process.pid, thread.tid));
            let mut reader = reader();
            if let Some(file) = core {
                let _phase = Phase::begin("Saving the core");
                if let Err(error) = crate::remote::core::save(file, modules, process, threads) {
                    let text = format!("The core could not be written whole: {error}.");
                    warnings.push(Warning::new(WarningKind::CoreIncomplete, text));
                }
            }
            Ok((account()?, threads.iter().map(|thread| reader.whole(StoppedThread::of(process, thread))).collect()))
        };
        let (((account, graph), threads), pause) = match (pauses || core.is_some())
            .then(|| while_stopped(process, &mut look))
        {
            None => ((account()?, reader().python_only()), None),
            Some(Ok((seen, pause))) => (seen, Some(pause)),
            Some(Err(error)) if error.is::<Blocked>() => {
                self.warnings.push(format!(
                    "The process was not paused, because {error}. It was read as it ran, so native stacks may be incomplete."
                ));
                let mut threads: Vec<_> =
                    process.threads().into_iter().map(|tid| Thread::unstopped(process, tid)).collect();
                (look(&mut threads)?, None)
            }
            Some(Err(error)) => return Err(error),
        };
        let account = account::with_cards(with_caveat(account, process.has_memory()), &self.loaded);
        let mut records = records(modules, identity, account, threads, Ending::Inspected);
        records.extend(pause.map(|pause| Record::Process(0, Update::Stop(pause.as_nanos() as u64))));
        records.extend(self.cgroup.map(|usage| Record::Process(0, Update::Cgroup(usage))));
        records.extend(children_left_out(process).map(Record::warning));
        records.extend(self.warnings.into_iter().map(Record::warning));
        records.extend(warnings.into_iter().map(Record::Warning));
        Ok((records, graph))
    }
}

/// A server's or a job's memory is often in its workers.
fn children_left_out(process: &Process) -> Option<String> {
    let own = process.rss()?;
    let children = process.descendants().into_iter().filter_map(|pid| Some((Process::open(pid).ok()?.rss()?, pid)));
    let (rss, pid) = children.max().filter(|&(rss, _)| rss >= own / 2)?;
    Some(format!(
        "Its child processes were not inspected. The largest has {}: try `memattach inspect {pid}`, or record them \
         all with `memattach {}`.",
        crate::analysis::units::bytes(rss as f64),
        process.pid
    ))
}
