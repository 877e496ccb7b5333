//! Finds a moment at which no thread is in a call that a stop would cut short. It only reads `/proc`.

use super::activity::Activity;
use super::calls::{Effect, SystemCall};
use crate::arch::{Wait, system_calls};
use crate::remote::Process;
use rustc_hash::{FxHashMap, FxHashSet};
use std::time::{Duration, Instant};

/// A running thread may be between two waits of one transfer. So it is watched for this long first.
const FIRST_WATCH: Duration = Duration::from_millis(10);
/// It is watched for this long once it has been seen in a transfer.
const LATER_WATCH: Duration = Duration::from_millis(150);
const BETWEEN_LOOKS: Duration = Duration::from_micros(300);

/// A thread that must not be stopped, or cannot be.
#[derive(Clone, Debug, thiserror::Error)]
#[error("its thread {tid} is blocked {doing}")]
pub struct Blocked {
    tid: i32,
    doing: String,
}

pub struct Obstacles<'a> {
    process: &'a Process,
    began: Instant,
    /// When each thread was last seen blocked.
    seen: FxHashMap<i32, Instant>,
    /// The last call of each thread that we would have to repeat, where its registers will not tell all of it.
    waits: FxHashMap<i32, Wait>,
    /// The threads that were asked to stop, and stayed in the kernel.
    unresponsive: FxHashSet<i32>,
    last: Option<Blocked>,
    /// Whether `await_clear` says under `-v` what it waits for.
    pub(super) logs: bool,
}

impl<'a> Obstacles<'a> {
    pub fn new(process: &'a Process) -> Self {
        Self {
            process,
            began: Instant::now(),
            seen: FxHashMap::default(),
            waits: FxHashMap::default(),
            unresponsive: FxHashSet::default(),
            last: None,
            logs: false,
        }
    }

    pub fn note_unresponsive(&mut self, tid: i32) {
        self.unresponsive.insert(tid);
    }

    pub(super) fn last_wait(&self, tid: i32) -> Option<Wait> {
        self.waits.get(&tid).copied()
    }

    fn look_at(&mut self, tid: i32) -> Activity {
        let mut sleeps = None;
        if let Some(earlier) = self.waits.get_mut(&tid) {
            earlier.is_current = false;
            sleeps = self.process.thread_status(tid).ok().map(|status| status.number("voluntary_ctxt_switches"));
        }
        let activity = Activity::of(tid);
        if let Activity::Waiting { call: Some(call), sp, pc } = activity
            && system_calls::LOSES_FIRST_ARGUMENT
            && call.is_repeatable()
        {
            let SystemCall { number, arguments, .. } = call;
            self.waits.insert(tid, Wait { number, arguments, sp, pc, sleeps, is_current: true });
        }
        activity
    }

    /// One look at one thread.
    pub fn check(&mut self, tid: i32) -> Result<Activity, Blocked> {
        let activity = self.look_at(tid);
        let Activity::Waiting { call, .. } = activity else { return Ok(activity) };
        let effect = call.map_or(Effect::Unknown, |call| call.effect_of_a_stop());
        if effect == Effect::Harmless {
            return Ok(activity);
        }
        let state = self.process.thread_status(tid).ok().and_then(|status| status.get("State").chars().next());
        let doing = match (effect, state, call.map(|call| call.number)) {
            // Job control has had the same effect already.
            (_, Some('T' | 't') | None, _) => return Ok(activity),
            (Effect::CutShort(doing), ..) => format!("{doing}, and a stop would cut that short"),
            (_, Some('S'), Some(number)) => format!("in system call {number}, which a stop might make fail"),
            // No signal ends an uninterruptible wait, so it is harmless to try.
            _ if state != Some('D') || !self.unresponsive.contains(&tid) => return Ok(activity),
            (.., Some(number)) if system_calls::VFORKS.contains(&number) => {
                "in vfork, and cannot be stopped until its child runs a program".into()
            }
            _ => "in the kernel, and cannot be stopped".into(),
        };
        let blocked = Blocked { tid, doing };
        self.seen.insert(tid, Instant::now());
        self.last = Some(blocked.clone());
        Err(blocked)
    }

    /// One look at all threads. True if none is blocked, or may be without showing it.
    pub fn look(&mut self) -> bool {
        let mut is_clear = true;
        for tid in self.process.threads() {
            is_clear &= match (self.check(tid), self.seen.get(&tid)) {
                (Ok(Activity::Running), Some(seen)) => seen.elapsed() >= LATER_WATCH,
                (Ok(Activity::Running), None) => self.began.elapsed() >= FIRST_WATCH,
                (outcome, _) => outcome.is_ok(),
            };
        }
        is_clear
    }

    /// Whether any thread has been seen blocked within this time.
    pub fn was_blocked_within(&self, time: Duration) -> bool {
        self.seen.values().any(|seen| seen.elapsed() < time)
    }

    /// Gives up when `patience` has passed since this was made.
    pub fn await_clear(&mut self, patience: Duration) -> Result<(), Blocked> {
        let mut has_logged = false;
        loop {
            let began = Instant::now();
            if self.look() {
                return Ok(());
            }
            if let Some(blocked) = self.last.as_ref().filter(|_| self.began.elapsed() >= patience) {
                return Err(blocked.clone());
            }
            if let Some(blocked) = self.last.as_ref().filter(|_| self.logs && !has_logged) {
                log::info!("process {}: the stop waits, because {blocked}", self.process.pid);
                has_logged = true;
            }
            std::thread::sleep(BETWEEN_LOOKS.max(began.elapsed()));
        }
    }
}
