//! Records a process and its descendants, each in a session of its own.

use super::house::{House, Member, Notice, Options, SMALLEST};
use super::lookout::Lookout;
use super::scribe::{Message, Scribe};
use super::session::Session;
use super::stage::Stage;
use crate::probe::channel::Switch;
use crate::recording::{Ending, Identity, Progress, Update, Writer};
use crate::target::kin::Kin;
use crate::target::{Memory, Process, launch};
use anyhow::{Result, anyhow, ensure};
use rustc_hash::{FxHashMap, FxHashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::thread::Scope;
use std::time::{Duration, Instant, SystemTime};

/// Children are looked for this often, in at most one part in so many of the time.
const CENSUS: Duration = Duration::from_millis(100);
const CENSUS_RATIO: u32 = 300;
/// A child that is gone sooner is never touched.
const YOUNGEST: Duration = Duration::from_millis(100);
const MOST_SESSIONS: usize = 128;

pub trait Observer {
    /// The probes are live.
    fn started(&mut self, identity: &Identity);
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
    let ((to_scribe, messages), (to_us, notices)) = (mpsc::channel(), mpsc::channel());
    let (root, is_launch) = match &start {
        Start::Attach(session) => (session.scene.target.process.pid, false),
        Start::Launch { pid, .. } => (*pid, true),
    };
    let house = House::new(options, interrupted, (root, is_launch), to_us, to_scribe);
    std::thread::scope(|outer| {
        let scribe = outer.spawn(|| Scribe::run(writer, messages));
        let is_done = AtomicBool::new(false);
        let outcome = std::thread::scope(|scope| {
            let house = &house;
            scope.spawn(|| house.pulse(&is_done));
            let (known, trying, sessions) = Default::default();
            let mut family = Family {
                house,
                scope,
                known,
                trying,
                sessions,
                // Orphans of a command that we have started come back to us.
                kin: Kin::of(if is_launch { std::process::id() as i32 } else { root }),
                next_census: Instant::now(),
                first: None,
                has_bug: false,
            };
            let run = std::panic::AssertUnwindSafe(|| family.begin(start).and_then(|()| family.run(notices, observer)));
            let outcome = std::panic::catch_unwind(run);
            house.close();
            is_done.store(true, SeqCst);
            outcome
        });
        drop(house);
        scribe.join().and(outcome).map_err(|_| anyhow!("memattach has a bug; see above"))?
    })
}

struct Family<'scope, 'env> {
    house: &'scope House<'env>,
    scope: &'scope Scope<'scope, 'env>,
    /// Processes that have a session or cannot have one, and those that are being tried.
    known: FxHashSet<i32>,
    trying: FxHashSet<i32>,
    /// By process. There are two for a moment after an `exec`.
    sessions: FxHashMap<i32, usize>,
    kin: Kin,
    next_census: Instant,
    first: Option<Identity>,
    has_bug: bool,
}

impl<'scope> Family<'scope, '_> {
    fn spawn(&mut self, pid: i32, work: impl FnOnce() + Send + 'scope) {
        if std::thread::Builder::new().spawn_scoped(self.scope, work).is_ok() {
            self.trying.insert(pid);
        }
    }

    fn begin(&mut self, start: Start) -> Result<()> {
        let house = self.house;
        match start {
            Start::Attach(session) => {
                let planted = session.plant(house, None)?;
                self.spawn(house.root, move || house.record(house.root, Some(planted)));
            }
            Start::Launch { pid, gate: Some(gate) } => self.spawn(pid, move || house.follow(pid, || drop(gate))),
            Start::Launch { .. } => {}
        }
        Ok(())
    }

    fn run(&mut self, notices: Receiver<Notice>, observer: &mut impl Observer) -> Result<()> {
        let (house, mut has_started) = (self.house, false);
        let (mut lookout, mut progress) = (Lookout::new(house), FxHashMap::default());
        while !(house.is_over() && self.sessions.is_empty() && self.trying.is_empty() && !lookout.is_capturing()) {
            match notices.recv_timeout(lookout.patience()) {
                Ok(Notice::Progress(key, own)) => {
                    progress.insert(key, own);
                    if has_started && progress.keys().min() == Some(&key) {
                        let samples = progress.values().map(|it| it.samples).sum();
                        let others: Vec<u64> =
                            progress.iter().filter(|(other, _)| **other != key).map(|(_, it)| it.rss_end).collect();
                        observer.progressed(&Progress { samples, ..progress[&key].clone() }, &others);
                    }
                }
                Ok(Notice::Exec { stage, tid, path }) => self.follow_exec(stage, tid, path),
                Ok(Notice::Tried(pid, identity)) => {
                    self.trying.remove(&pid);
                    if let Some(identity) = identity {
                        self.known.insert(pid);
                        *self.sessions.entry(pid).or_default() += 1;
                        self.first.get_or_insert(identity);
                    }
                }
                Ok(Notice::Ended(member, ending)) => {
                    progress.remove(&member.outlet.key);
                    lookout.note_end(&member, ending);
                    self.end(member, ending);
                }
                Ok(Notice::Captured(reason)) => {
                    reason.iter().for_each(|reason| observer.captured(reason));
                    lookout.end_capture();
                }
                Err(_) => {}
            }
            if !house.is_over() {
                // The first session must have the first place, so children wait for it.
                if Instant::now() >= self.next_census && !self.trying.contains(&house.root) {
                    self.take_census();
                }
                lookout.look(self.scope);
            }
            if let Some(first) = self.first.as_ref().filter(|_| !has_started && self.trying.is_empty()) {
                has_started = true;
                house.options.duration.iter().for_each(|&duration| _ = house.deadline.set(Instant::now() + duration));
                observer.started(first);
            }
        }
        ensure!(!self.has_bug, "memattach has a bug; see above");
        Ok(())
    }

    fn end(&mut self, Member { stage, outlet }: Member, ending: Option<Ending>) {
        let (house, pid) = (self.house, stage.target.process.pid);
        self.has_bug |= ending.is_none();
        outlet.tell(Vec::from_iter(ending.map(Update::Ending)), Vec::new());
        let _ = house.scribe.send(Message::Close {
            key: outlet.key,
            is_wanted_if_alone: pid == house.root && ending != Some(Ending::Replaced),
        });
        self.sessions.entry(pid).and_modify(|count| *count -= 1);
        self.sessions.retain(|_, count| *count > 0);
        match ending {
            Some(Ending::Replaced) if !self.sessions.contains_key(&pid) => {
                self.known.remove(&pid);
                self.next_census = Instant::now();
            }
            Some(Ending::Replaced) => {}
            _ if pid == house.root && !house.is_launch => house.close(),
            _ => {}
        }
    }

    fn follow_exec(&mut self, stage: Arc<Stage>, tid: i32, path: u64) {
        let house = self.house;
        // Only a process's main thread, outside any PID namespace of its own, can be followed.
        let process = Process::open(tid).ok().filter(|it| {
            it.pid == tid
                && stage.target.process.own_tid(stage.target.process.pid) == Some(stage.target.process.pid as u32)
        });
        let program = process.and_then(|process| {
            let path = PathBuf::from(process.read_text(path, 4095)?);
            Some(
                path.strip_prefix("/")
                    .map_or_else(|_| process.path("cwd").join(&path), |inside| process.path("root").join(inside)),
            )
        });
        let is_worthwhile = house.follows_exec()
            && !house.is_over()
            && self.sessions.len() < MOST_SESSIONS
            && !self.trying.contains(&tid);
        match program.is_some_and(|program| is_worthwhile && program.is_file() && !launch::grants_privileges(&program))
        {
            true => self.spawn(tid, move || house.follow(tid, || stage.channel.allow_exec(tid))),
            false => stage.channel.allow_exec(tid),
        }
    }

    fn take_census(&mut self) {
        let (house, began) = (self.house, Instant::now());
        let family: FxHashSet<i32> = self.kin.descendants().iter().copied().chain([house.root]).collect();
        self.known.retain(|pid| family.contains(pid) || self.sessions.contains_key(pid));
        let members = house.members().clone();

        for pid in
            family.into_iter().filter(|pid| !self.known.contains(pid) && !self.trying.contains(pid)).collect::<Vec<_>>()
        {
            let is_heir = pid == house.root && !house.is_launch;
            let Ok(process) = Process::open(pid) else {
                if is_heir {
                    house.close();
                }
                continue;
            };
            let is_old_enough = SystemTime::now().duration_since(process.started()).is_ok_and(|age| age >= YOUNGEST);
            // Until its `exec`, the child of a `vfork` is its parent's memory.
            let is_borrowed =
                || members.iter().any(|it| it.stage.has_probes() && it.stage.channel.switch(&process) == Switch::Ours);
            if (is_heir || (is_old_enough && process.rss() >= Some(SMALLEST)))
                && !is_borrowed()
                && (is_heir || !process.runs_memattach())
            {
                self.known.insert(pid);
                match self.sessions.len() + self.trying.len() < MOST_SESSIONS {
                    true => self.spawn(pid, move || house.adopt(process)),
                    false => members[..1].iter().for_each(|it| {
                        it.stage.warn("There are more than 128 processes, and the rest are not recorded.")
                    }),
                }
            }
        }
        if self.sessions.is_empty() && self.trying.is_empty() && !house.is_launch {
            house.close();
        }
        self.next_census = began + CENSUS.max(began.elapsed() * CENSUS_RATIO).min(20 * CENSUS);
    }
}
