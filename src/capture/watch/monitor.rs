//! Watches the whole job's memory while it is recorded, and captures when a trigger says so.

use super::cgroup;
use super::splits::Splits;
use super::triggers::TriggerDetector;
use crate::capture::context::RecorderContext;
use crate::capture::messages::{Followed, Notice, SessionHandle};
use crate::capture::options::Triggers;
use crate::capture::sample::clock::CALM_TICK;
use crate::capture::snapshot::captures;
use crate::capture::write::sender::Key;
use crate::recording::{CgroupUsage, DeviceIndex, Ending, Event, Limit, TraceEntry, Trigger, TriggerKind, Update};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::Scope;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(50);
/// Without triggers, the limit is only read for the report.
const IDLE_READING: Duration = Duration::from_millis(250);
/// The cgroup's usage is read this often, and as often as the limit while that is near.
const CGROUP_PERIOD: Duration = Duration::from_millis(500);
/// A reading goes into the recording if a part has changed by one in so many of all bytes.
const SMALLEST_CGROUP_CHANGE: u64 = 200;
/// After attaching late, the capture waits this long for samples.
const FIRST_SAMPLES: Duration = Duration::from_secs(2);
/// Naming the tensors holds a thread for seconds, so a program that runs out of GPU memory again is spared that.
const NAMING_REST: Duration = Duration::from_secs(30);

pub struct MemoryMonitor<'scope, 'env> {
    context: &'scope RecorderContext<'env>,
    scope: &'scope Scope<'scope, 'env>,
    detector: TriggerDetector,
    next_reading: Instant,
    /// The limit that was last put into the recording, and for which process.
    noted_limit: Option<(Key, Limit)>,
    has_noted_hidden_limit: bool,
    /// The same for the cgroup's usage, and when that was last read.
    noted_cgroup: Option<(Key, CgroupUsage)>,
    cgroup_read: Option<Instant>,
    splits: FxHashMap<Key, Splits>,
    /// The sessions that have reported a failure, which no capture has dealt with yet.
    failed_allocations: BTreeSet<Key>,
    cuda_ooms: BTreeMap<Key, (DeviceIndex, TraceEntry)>,
    /// A reason to capture, and when.
    pending: Option<(Trigger, Instant)>,
    is_capturing: bool,
    is_calm: bool,
    last_naming: Option<Instant>,
}

impl<'scope, 'env> MemoryMonitor<'scope, 'env> {
    pub fn new(context: &'scope RecorderContext<'env>, scope: &'scope Scope<'scope, 'env>) -> Self {
        let now = Instant::now();
        let earlier_reason = context.options.triggers.as_ref().and_then(|triggers| triggers.pending.clone());
        Self {
            context,
            scope,
            detector: TriggerDetector::new(context.root.pid),
            next_reading: now,
            noted_limit: None,
            has_noted_hidden_limit: false,
            noted_cgroup: None,
            cgroup_read: None,
            splits: FxHashMap::default(),
            failed_allocations: BTreeSet::new(),
            cuda_ooms: BTreeMap::new(),
            pending: earlier_reason.map(|reason| (reason, now + FIRST_SAMPLES)),
            is_capturing: false,
            is_calm: false,
            last_naming: None,
        }
    }

    /// How soon it must look again.
    pub fn period(&self) -> Duration {
        self.detector.period().min(if self.is_calm { CALM_TICK } else { PERIOD })
    }

    /// It is watching, and no limit is near.
    pub fn is_calm(&self) -> bool {
        self.is_calm
    }

    pub fn is_capturing(&self) -> bool {
        self.is_capturing
    }

    pub fn end_capture(&mut self) {
        self.is_capturing = false;
        if self.context.options.triggers.as_ref().is_some_and(|triggers| triggers.once) {
            self.context.close();
        }
    }

    pub fn note_failed_allocation(&mut self, key: Key) {
        self.failed_allocations.insert(key);
    }

    pub fn note_cuda_oom(&mut self, key: Key, device: DeviceIndex, request: TraceEntry) {
        self.cuda_ooms.insert(key, (device, request));
    }

    pub fn note_fault_sampling(&mut self, key: Key, listed_bytes: u64) {
        self.splits.entry(key).or_insert_with(Splits::new).listed_bytes = Some(listed_bytes);
    }

    pub fn note_end(&mut self, followed: &Followed, ending: Option<Ending>) {
        let key = followed.sender.key;
        self.splits.remove(&key);
        self.failed_allocations.remove(&key);
        self.cuda_ooms.remove(&key);
        if ending != Some(Ending::Vanished) {
            return;
        }
        let Some(cause) = self.detector.cause_of_death(&followed.target.process) else { return };
        if matches!(cause, Event::OomKill(_)) {
            let text = format!("process {} was killed for memory", followed.pid());
            self.pending = Some((Trigger::new(TriggerKind::CgroupOom, text), Instant::now()));
        }
        followed.sender.update([Update::Event(followed.elapsed_ms(), cause)]);
    }

    /// `counted` are the processes without a session, each with its RSS.
    pub fn look<'a>(&mut self, counted: impl Iterator<Item = (u64, &'a Followed)>) {
        let now = Instant::now();
        let sessions = self.context.sessions().clone();
        self.capture_cuda_oom(&sessions);
        if now < self.next_reading {
            return;
        }
        let probed =
            sessions.iter().map(|session| (session.state.target.process.rss().unwrap_or(0), session.followed()));
        let counted = counted.map(|(rss, followed)| (rss, followed.clone()));
        let Some((rss, largest)) = probed.chain(counted).max_by_key(|(rss, _)| *rss) else { return };
        let triggers = self.context.options.triggers.as_ref();
        self.detector.read(largest.pid());
        self.next_reading = now + if triggers.is_some() { self.detector.period() } else { IDLE_READING };
        self.is_calm = triggers.is_some() && self.detector.is_calm();
        self.note_limit(&largest);
        self.note_cgroup(&largest);
        for session in &sessions {
            let splits = self.splits.entry(session.key()).or_insert_with(Splits::new);
            if let Some(split) = splits.read(session, sessions.len()) {
                session.sender.update([Update::Split(session.state.elapsed_ms(), split)]);
            }
        }
        if let Some(triggers) = triggers {
            self.note_hidden_limit(&largest);
            self.capture_if_triggered(triggers, &sessions, largest, rss);
        }
    }

    fn capture_cuda_oom(&mut self, sessions: &[SessionHandle]) {
        if self.is_capturing {
            return;
        }
        let Some((key, (device, request))) = self.cuda_ooms.pop_first() else { return };
        let Some(session) = sessions.iter().find(|session| session.key() == key).cloned() else { return };
        let names_tensors = self.last_naming.is_none_or(|last| last.elapsed() > NAMING_REST);
        if names_tensors {
            self.last_naming = Some(Instant::now());
        }
        let context = self.context;
        let reason = context.options.triggers.is_some().then(|| captures::cuda_oom_trigger(device));
        self.start(reason, move || captures::capture_cuda_oom(&session, device, request, names_tensors, context));
    }

    fn capture_if_triggered(&mut self, triggers: &Triggers, sessions: &[SessionHandle], largest: Followed, rss: u64) {
        if self.is_capturing {
            return;
        }
        let session_of = |key: Key| sessions.iter().find(|session| session.key() == key);
        let failed = self.failed_allocations.pop_first().and_then(session_of);
        let mut reason = self.detector.reason(triggers, rss, failed.is_some());
        // What has led to attaching late is still true, and no news.
        if reason.is_none() || reason.as_ref() == self.pending.as_ref().map(|(pending, _)| pending) {
            reason = self.pending.take_if(|(_, due)| *due <= Instant::now()).map(|(reason, _)| reason);
        }
        let Some(reason) = reason else { return };
        let session = failed.or_else(|| session_of(largest.sender.key)).cloned();
        let context = self.context;
        self.start(Some(reason.clone()), move || match session {
            Some(session) => captures::capture(&session, reason, context),
            None => captures::capture_counters(&largest, reason),
        });
    }

    /// Runs a capture on a thread of its own. It has a `reason` if `watch` is to report it.
    fn start(&mut self, reason: Option<Trigger>, capture: impl FnOnce() + Send + 'scope) {
        log::info!("capturing: {reason:?}");
        let context = self.context;
        let work = move || {
            let _ = catch_unwind(AssertUnwindSafe(capture));
            context.notify(Notice::Captured(reason.map(|trigger| trigger.text)));
        };
        self.is_capturing = std::thread::Builder::new().spawn_scoped(self.scope, work).is_ok();
    }

    fn note_hidden_limit(&mut self, followed: &Followed) {
        if !self.has_noted_hidden_limit
            && let Some(spot) = self.detector.blind_spot()
        {
            self.has_noted_hidden_limit = true;
            followed.sender.warn(TriggerDetector::HIDDEN_LIMIT_WARNING);
            followed.sender.note_blind_spot(spot);
        }
    }

    fn note_cgroup(&mut self, followed: &Followed) {
        let is_near = self.detector.limit.as_ref().is_some_and(|limit| limit.headroom() < limit.bytes / 5);
        if !is_near && self.cgroup_read.is_some_and(|read| read.elapsed() < CGROUP_PERIOD) {
            return;
        }
        self.cgroup_read = Some(Instant::now());
        let process = &followed.target.process;
        let usage = cgroup::usage(process, &self.detector.limits, self.context.options.group.as_ref());
        // A reading from while it died would hide what led to that.
        let Some(usage) = usage.filter(|_| process.is_alive()) else { return };
        let figures = |it: &CgroupUsage| [it.total, it.processes, it.shared_memory, it.kernel, it.inactive_cache];
        let is_news = self.noted_cgroup.as_ref().is_none_or(|(key, noted)| {
            let mut pairs = figures(noted).into_iter().zip(figures(&usage));
            *key != followed.sender.key
                || pairs.any(|(then, now)| then.abs_diff(now) > usage.total / SMALLEST_CGROUP_CHANGE)
        });
        if is_news {
            followed.sender.update([Update::Cgroup(CgroupUsage { time_ms: followed.elapsed_ms(), ..usage.clone() })]);
            self.noted_cgroup = Some((followed.sender.key, usage));
        }
    }

    fn note_limit(&mut self, followed: &Followed) {
        let Some(limit) = &self.detector.limit else { return };
        let is_news = self.noted_limit.as_ref().is_none_or(|(key, noted)| {
            *key != followed.sender.key
                || noted.name != limit.name
                || noted.used.abs_diff(limit.used) > (limit.bytes / 50).min(limit.headroom() / 20).max(1 << 20)
        });
        if is_news {
            followed.sender.update([Update::Limit(limit.clone())]);
            self.noted_limit = Some((followed.sender.key, limit.clone()));
        }
    }
}
