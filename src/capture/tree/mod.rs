//! Records a process and its descendants: each in a session of its own, or by its counters where there is no room.

mod admission;
mod counters;
mod coverage;
mod discovery;
mod pacing;
mod rationing;

use super::context::{RecorderContext, Root, SMALLEST_CHILD};
use super::heartbeat;
use super::messages::{Followed, Notice, SessionHandle};
use super::options::Options;
use super::requests::{Request, Requests};
use super::session::{Session, start};
use super::snapshot::captures;
use super::watch::monitor::MemoryMonitor;
use super::write::record_writer::RecordWriter;
use super::write::sender::{Key, Message};
use crate::recording::{Ending, Identity, Progress, Update, Writer};
use crate::remote::procfs::children::ChildScanner;
use admission::Growths;
use anyhow::{Result, anyhow, ensure};
use counters::{Counted, Counters};
use coverage::Coverage;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pacing::Pacing;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, Receiver};
use std::thread::Scope;
use std::time::Instant;

/// After so many notices, the limits are looked at again.
const MOST_NOTICES: usize = 256;

pub trait Observer {
    /// The probes are live.
    fn started(&mut self, identity: &Identity);
    /// Comes right before that.
    fn connect(&mut self, _requests: Requests) {}
    /// Of the first process, but with everyone's samples. `others` has each further process's RSS.
    fn progressed(&mut self, _progress: &Progress, _others: &[u64]) {}
    /// The recording file now holds what a trigger has captured.
    fn captured(&mut self, _reason: &str) {}
}

pub enum Start {
    Attach(Box<Session>),
    /// A child of ours, which runs its program when `gate` is closed. Without one, it is not traced for its start.
    Launch {
        pid: i32,
        gate: Option<std::io::PipeWriter>,
    },
}

/// An error means that nothing was recorded, or a bug. Other trouble becomes a warning in the recording.
pub fn record(
    start: Start,
    options: &Options,
    interrupted: &AtomicBool,
    writer: &mut Writer,
    observer: &mut impl Observer,
) -> Result<()> {
    crate::sys::keep_freed_memory();
    // Each process takes a few descriptors.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    let (to_writer, messages) = mpsc::channel();
    let (to_us, notices) = mpsc::channel();
    let root = match &start {
        Start::Attach(session) => Root { pid: session.loaded.target.process.pid, is_launched: false },
        Start::Launch { pid, .. } => Root { pid: *pid, is_launched: true },
    };
    if !root.is_launched {
        super::allowance::set_job(Some(root.pid));
    }
    let context = RecorderContext::new(options, interrupted, root, to_us, to_writer);
    std::thread::scope(|outer| {
        let writing = outer.spawn(|| RecordWriter::run(writer, root.pid, messages));
        let outcome = std::thread::scope(|scope| {
            let context = &context;
            let (_keep_beating, stop) = mpsc::channel();
            scope.spawn(|| heartbeat::run(context, stop));
            let mut tree = ProcessTree::new(context, scope);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                tree.begin(start)?;
                tree.run(notices, observer)
            }));
            context.close();
            outcome
        });
        // The writer ends when its last sender is gone.
        drop(context);
        writing.join().and(outcome).map_err(|_| anyhow!("memattach has a bug; see above"))?
    })
}

struct ProcessTree<'scope, 'env> {
    context: &'scope RecorderContext<'env>,
    scope: &'scope Scope<'scope, 'env>,
    monitor: MemoryMonitor<'scope, 'env>,
    /// Processes that are followed or cannot be, and those that are being tried.
    known: FxHashSet<i32>,
    trying: FxHashSet<i32>,
    /// Those that we may not trace yet, with the reason. Only a program that drives us can still allow it.
    denied: BTreeMap<i32, String>,
    /// Those that the last scan had no time for.
    deferred: Vec<i32>,
    /// By process. There are two for a moment after an `exec`.
    session_counts: FxHashMap<i32, usize>,
    /// The sessions that were told to end because their memory is needed.
    shedding: FxHashSet<Key>,
    pacing: Pacing,
    counters: Counters,
    /// Those that are being tried after their counters have shown growth.
    promoted: FxHashMap<i32, Counted>,
    growths: Growths,
    /// By executable, what an identity says of its Python.
    pythons: FxHashMap<String, Option<(String, String)>>,
    coverage: Coverage,
    progress: BTreeMap<Key, Progress>,
    children: ChildScanner,
    next_scan: Instant,
    next_tidying: Instant,
    exhausted_since: Option<Instant>,
    first: Option<Identity>,
    has_bug: bool,
}

impl<'scope, 'env> ProcessTree<'scope, 'env> {
    fn new(context: &'scope RecorderContext<'env>, scope: &'scope Scope<'scope, 'env>) -> Self {
        Self {
            context,
            scope,
            monitor: MemoryMonitor::new(context, scope),
            known: FxHashSet::default(),
            trying: FxHashSet::default(),
            denied: BTreeMap::new(),
            deferred: Vec::new(),
            session_counts: FxHashMap::default(),
            shedding: FxHashSet::default(),
            pacing: Pacing::new(),
            counters: Counters::new(),
            promoted: FxHashMap::default(),
            growths: Growths::default(),
            pythons: FxHashMap::default(),
            coverage: Coverage::default(),
            progress: BTreeMap::new(),
            // Orphans of a command that we have started come back to us.
            children: ChildScanner::of(if context.root.is_launched {
                std::process::id() as i32
            } else {
                context.root.pid
            }),
            next_scan: Instant::now(),
            next_tidying: Instant::now(),
            exhausted_since: None,
            first: None,
            has_bug: false,
        }
    }

    fn spawn(&mut self, pid: i32, work: impl FnOnce() + Send + 'scope) {
        if std::thread::Builder::new().spawn_scoped(self.scope, work).is_ok() {
            self.trying.insert(pid);
        }
    }

    fn begin(&mut self, start: Start) -> Result<()> {
        let context = self.context;
        match start {
            Start::Attach(session) if self.admits(context.root.pid) => {
                let planted = session.plant(context, None)?;
                self.spawn(context.root.pid, move || start::record_planted(context, planted, None));
            }
            Start::Attach(session) => self.count(&session.loaded),
            Start::Launch { pid, gate: Some(gate) } if self.admits(pid) => {
                self.spawn(pid, move || start::record_from_exec(context, pid, || drop(gate)));
            }
            Start::Launch { .. } => {}
        }
        Ok(())
    }

    fn run(&mut self, notices: Receiver<Notice>, observer: &mut impl Observer) -> Result<()> {
        let context = self.context;
        let mut has_started = false;
        while !(context.is_over() && self.has_finished()) {
            let first_key = self.progress.keys().next().copied();
            let mut has_progressed = false;
            let next = notices.recv_timeout(self.monitor.period());
            for notice in next.into_iter().chain(notices.try_iter().take(MOST_NOTICES)) {
                match notice {
                    Notice::Progress(key, progress) => {
                        self.progress.insert(key, progress);
                        has_progressed |= first_key.is_none_or(|first| key <= first);
                    }
                    Notice::Idle(key, is_idle) => self.pacing.note_idle(key, is_idle),
                    Notice::AllocationFailed(key) => self.monitor.note_failed_allocation(key),
                    Notice::CudaOom(key, device, request) => self.monitor.note_cuda_oom(key, device, request),
                    Notice::SamplingFaults(key, listed) => self.monitor.note_fault_sampling(key, listed),
                    Notice::Exec { state, tid, path } => self.follow_exec(state, tid, path),
                    Notice::Tried(pid, identity) => self.note_attempt(pid, identity),
                    Notice::Refused(pid, reason) => self.note_refusal(pid, &reason),
                    Notice::Ended(session, ending) => self.end_session(&session, ending),
                    Notice::Request(request) => self.take_request(request),
                    Notice::Captured(reason) => {
                        if let Some(reason) = reason {
                            observer.captured(&reason);
                        }
                        self.monitor.end_capture();
                    }
                }
            }
            has_progressed |= self.read_counters().is_some_and(|key| Some(key) == first_key);
            if has_started && has_progressed {
                self.report_progress(observer);
            }
            if !context.is_over() {
                // The first session must have the first place, so children wait for it.
                if Instant::now() >= self.next_scan && !self.trying.contains(&context.root.pid) {
                    self.scan_children();
                }
                self.keep_within_allowance();
                self.monitor.look(self.counters.processes.values().map(|counted| (counted.rss, &counted.followed)));
                self.pacing.update(&context.sessions(), self.monitor.is_calm());
            }
            if !has_started
                && self.trying.is_empty()
                && let Some(first) = &self.first
            {
                has_started = true;
                if let Some(duration) = context.options.duration {
                    let _ = context.deadline.set(Instant::now() + duration);
                }
                let notices = context.notices.clone();
                observer.connect(Requests(Box::new(move |request| drop(notices.send(Notice::Request(request))))));
                observer.started(first);
            }
        }
        for &pid in &self.deferred {
            self.coverage.note_unrecorded(pid);
        }
        for (pid, reason) in std::mem::take(&mut self.denied) {
            self.note_refusal(pid, &reason);
        }
        self.remove_inherited_probes();
        self.note_coverage();
        ensure!(!self.has_bug, "memattach has a bug; see above");
        Ok(())
    }

    fn take_request(&mut self, request: Request) {
        let context = self.context;
        match request {
            Request::Follow(pid) => {
                if self.denied.remove(&pid).is_some() {
                    self.known.remove(&pid);
                }
                self.next_scan = Instant::now();
            }
            Request::Read { pid, wants_account, reader } => {
                let is_wanted = |session: &&SessionHandle| session.pid() == pid && session.answers_probes;
                let Some(session) = context.sessions().iter().find(is_wanted).cloned() else { return };
                let read = move || captures::read(&session, wants_account, reader, context);
                // Without a thread the reader is dropped, which its asker notices.
                let _ = std::thread::Builder::new().spawn_scoped(self.scope, read);
            }
        }
    }

    fn has_finished(&self) -> bool {
        self.follows_nothing() && !self.monitor.is_capturing()
    }

    fn follows_nothing(&self) -> bool {
        self.session_counts.is_empty() && self.trying.is_empty() && self.counters.processes.is_empty()
    }

    fn write(&self, message: Message) {
        let _ = self.context.writer.send(message);
    }

    fn note_coverage(&mut self) {
        if let Some(spot) = self.coverage.take_news() {
            self.write(Message::BlindSpot(spot));
        }
    }

    fn report_progress(&self, observer: &mut impl Observer) {
        let mut all = self.progress.values();
        let Some(first) = all.next() else { return };
        let samples = self.progress.values().map(|progress| progress.samples).sum();
        let others: Vec<u64> = all.map(|progress| progress.rss_end).collect();
        observer.progressed(&Progress { samples, ..first.clone() }, &others);
    }

    fn note_attempt(&mut self, pid: i32, identity: Option<Identity>) {
        self.trying.remove(&pid);
        let counted = self.promoted.remove(&pid);
        let Some(identity) = identity else {
            // It goes on as it was, and is not tried again until it has grown further.
            self.growths.forget(pid);
            return self.counters.processes.extend(counted.map(|counted| (pid, counted)));
        };
        // A session that has taken its counters' place has replaced them.
        if let Some(counted) = counted.filter(|counted| counted.has_samples) {
            self.close(&counted.followed, Some(Ending::Interrupted));
        }
        self.known.insert(pid);
        *self.session_counts.entry(pid).or_default() += 1;
        self.first.get_or_insert(identity);
    }

    fn note_refusal(&mut self, pid: i32, reason: &str) {
        self.write(Message::Warning(format!("Process {pid} was not recorded: {reason}.")));
        if !self.promoted.contains_key(&pid) {
            self.coverage.note_unrecorded(pid);
        }
    }

    fn end_session(&mut self, session: &SessionHandle, ending: Option<Ending>) {
        let followed = session.followed();
        self.has_bug |= ending.is_none();
        self.session_counts.entry(followed.pid()).and_modify(|count| *count -= 1);
        self.session_counts.retain(|_, count| *count > 0);
        self.pacing.forget(session.key());
        if self.shedding.remove(&session.key()) && ending == Some(Ending::Interrupted) {
            self.coverage.note_counted(followed.pid(), 0);
            self.counters.processes.insert(followed.pid(), Counted::new(followed, true));
            self.next_tidying = Instant::now();
        } else {
            self.end(&followed, ending);
        }
    }

    /// Ends a process's part of the recording.
    fn close(&mut self, followed: &Followed, ending: Option<Ending>) {
        self.progress.remove(&followed.sender.key);
        self.monitor.note_end(followed, ending);
        followed.sender.update(ending.map(Update::Ending));
        let is_wanted_if_alone = followed.pid() == self.context.root.pid && ending != Some(Ending::Replaced);
        self.write(Message::Close { key: followed.sender.key, is_wanted_if_alone });
    }

    fn end(&mut self, followed: &Followed, ending: Option<Ending>) {
        let context = self.context;
        let pid = followed.pid();
        self.close(followed, ending);
        self.growths.forget(pid);
        match ending {
            Some(Ending::Replaced) if !self.session_counts.contains_key(&pid) => {
                self.known.remove(&pid);
                self.next_scan = Instant::now();
            }
            Some(Ending::Replaced) => {}
            Some(Ending::TimeUp | Ending::Interrupted) if context.is_over() => {}
            _ if context.options.group.is_some() => self.next_scan = Instant::now(),
            _ if pid == context.root.pid && !context.root.is_launched => context.close(),
            _ => {}
        }
    }

    /// A daemon has left the tree, and outlives the process that was asked for.
    fn remove_inherited_probes(&mut self) {
        let removal = self.context.plantings.remove_inherited();
        for warning in removal.warnings {
            self.write(Message::Warning(warning));
        }
        if self.context.was_ended_by_user() {
            return;
        }
        for process in removal.survivors {
            let pid = process.pid;
            if !self.known.contains(&pid) && process.rss() >= Some(SMALLEST_CHILD) {
                let reason = format!("it was forked just before its parent ended, and runs on. Try `memattach {pid}`");
                self.note_refusal(pid, &reason);
            }
        }
    }
}
