//! Decides when `watch` captures, and why a process died.

use crate::analysis::units::bytes;
use crate::capture::options::Triggers;
use crate::recording::{BlindSpot, Event, Limit, Trigger, TriggerKind, Unseen};
use crate::remote::Process;
use crate::remote::procfs::limits::{Kills, Limits, Nearest};
use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// A capture is due when less than this share of a limit is left, or less than this long at the present rate.
const LAST_SHARE: u64 = 10;
const LEAD: f64 = 3.0;
const CALM_LEAD: f64 = 3.0 * LEAD;
const RATE_WINDOW: Duration = Duration::from_millis(600);
const PRESSURE_PERCENT: f64 = 10.0;
/// The same cause does not trigger again for this long.
const REST: Duration = Duration::from_secs(60);
/// A victim may take this long to be gone.
const DYING: Duration = Duration::from_secs(10);
const SLOWEST: Duration = Duration::from_millis(200);
const FASTEST: Duration = Duration::from_millis(20);
/// No process is expected to grow faster than this, in bytes a second.
const STEEPEST: f64 = 8e9;

pub struct TriggerDetector {
    pub limits: Limits,
    /// The last reading of the tightest one that kills or fails, and of the tightest that only slows the job down.
    pub limit: Option<Limit>,
    soft_limit: Option<Limit>,
    is_near_soft_limit: bool,
    recent: VecDeque<(Instant, u64)>,
    /// When it last captured near the limit, and how much was left then.
    near_capture: Option<(Instant, u64)>,
    is_over_rss: bool,
    last_failure_capture: Option<Instant>,
    last_pressure_capture: Option<Instant>,
    kills: Kills,
    exhaustions: Vec<(Limit, u64)>,
    /// Kills that no death has been put down to yet, each with the limit that was reached.
    unclaimed: Vec<(Instant, Limit)>,
    deadliest: Option<Limit>,
    has_news_of_oom: bool,
}

impl TriggerDetector {
    /// The warning that goes with `blind_spot`.
    pub const HIDDEN_LIMIT_WARNING: &str = "The job's cgroup cannot be seen from here, so no capture is taken near its \
        memory limit, and a kill for memory may not be recognised. Give that limit with `watch --rss SIZE`, or run \
        memattach on the host.";

    pub fn new(pid: i32) -> Self {
        let limits = Limits::of(pid as u32);
        let kills = limits.kills();
        let exhaustions = limits.exhaustions();
        let Nearest { deadly: deadliest, hard: limit, soft: soft_limit, .. } = limits.nearest();
        Self {
            limits,
            limit,
            soft_limit,
            is_near_soft_limit: false,
            recent: VecDeque::new(),
            near_capture: None,
            is_over_rss: false,
            last_failure_capture: None,
            last_pressure_capture: None,
            kills,
            exhaustions,
            unclaimed: Vec::new(),
            deadliest,
            has_news_of_oom: false,
        }
    }

    /// If the job may have a limit that we cannot read.
    pub fn blind_spot(&self) -> Option<BlindSpot> {
        let sentence = "The job's memory limit, if it has one, cannot be seen from here.";
        self.limits.may_be_hidden().then(|| BlindSpot::new(Unseen::Limit, sentence))
    }

    /// How soon it must read again.
    pub fn period(&self) -> Duration {
        self.limit.as_ref().map_or(SLOWEST, |limit| {
            Duration::from_secs_f64(limit.headroom() as f64 / STEEPEST).clamp(FASTEST, SLOWEST)
        })
    }

    /// Whether every limit is far off, in bytes and at the present rate.
    pub fn is_calm(&self) -> bool {
        let is_far =
            |limit: &Limit| limit.headroom() as f64 > (self.rate() * CALM_LEAD).max(STEEPEST * SLOWEST.as_secs_f64());
        self.limit.as_ref().is_some_and(is_far)
    }

    /// `pid` is the process that matters most now. A wrapper may have moved it to another cgroup.
    pub fn read(&mut self, pid: i32) {
        let now = Instant::now();
        self.count_kills();
        if let Some(moved) = self.limits.if_changed(pid as u32) {
            if !moved.is_same_place(&self.limits) {
                (self.kills, self.exhaustions) = (moved.kills(), moved.exhaustions());
            }
            self.limits = moved;
        }
        let before = self.limit.take();
        let Nearest { deadly, hard: limit, soft, .. } = self.limits.nearest();
        self.soft_limit = soft;
        let is_same = before.zip(limit.as_ref()).is_some_and(|(before, now)| before.name == now.name);
        self.recent.retain(|(time, _)| is_same && now - *time <= RATE_WINDOW);
        self.recent.extend(limit.as_ref().map(|limit| (now, limit.used)));
        (self.limit, self.deadliest) = (limit, deadly);
    }

    fn count_kills(&mut self) {
        let kills = self.limits.kills();
        let new = kills.since(&self.kills);
        self.kills = kills;
        if new == 0 && self.limits.is_version_1() {
            return;
        }
        let exhaustions = self.limits.exhaustions();
        let has_run_out = |(limit, count): &&(Limit, u64)| {
            self.exhaustions.iter().any(|(it, before)| it.name == limit.name && count > before)
        };
        let reached = exhaustions.iter().find(has_run_out).map(|(limit, _)| limit.clone());
        self.has_news_of_oom |= reached.is_some();
        // Where the job's own limit is hidden, the machine's is not the one to blame.
        let limit = reached.or_else(|| self.deadliest.clone().filter(|_| new > 0 && !self.limits.may_be_hidden()));
        if let Some(limit) = limit {
            self.unclaimed.extend(std::iter::repeat_n((Instant::now(), limit), new.min(1024) as usize));
        }
        self.exhaustions = exhaustions;
    }

    /// For a process that has vanished.
    pub fn cause_of_death(&mut self, process: &Process) -> Option<Event> {
        self.count_kills();
        self.unclaimed.retain(|(time, _)| time.elapsed() < DYING);
        let signal = process.exit_status().map(|status| (status & 0x7f) as i32);
        if signal.is_none_or(|signal| signal == libc::SIGKILL)
            && let Some((_, limit)) = self.unclaimed.pop()
        {
            return Some(Event::OomKill(limit));
        }
        signal.filter(|&signal| signal != 0).map(Event::Signal)
    }

    fn rate(&self) -> f64 {
        let ends = self.recent.front().zip(self.recent.back());
        ends.map_or(0.0, |((then, before), (now, used))| {
            used.saturating_sub(*before) as f64 / (*now - *then).max(5 * FASTEST).as_secs_f64()
        })
    }

    /// Why to capture now.
    pub fn reason(&mut self, triggers: &Triggers, rss: u64, has_failed: bool) -> Option<Trigger> {
        let has_pressure = self.limits.pressure() >= PRESSURE_PERCENT;
        if triggers.asked.swap(false, SeqCst) {
            return Some(Trigger::new(TriggerKind::Requested, "memattach got SIGUSR1"));
        }
        if has_failed && may_repeat(&mut self.last_failure_capture) {
            return Some(Trigger::new(TriggerKind::AllocationFailed, "an allocation failed"));
        }
        if has_pressure && may_repeat(&mut self.last_pressure_capture) {
            return Some(Trigger::new(TriggerKind::Pressure, "the job was stalled waiting for memory"));
        }
        if std::mem::take(&mut self.has_news_of_oom) {
            return Some(Trigger::new(TriggerKind::CgroupOom, "its cgroup ran out of memory"));
        }
        if let Some(most) = triggers.rss {
            let was_over = self.is_over_rss;
            self.is_over_rss = rss >= if was_over { most - most / LAST_SHARE } else { most };
            if self.is_over_rss && !was_over {
                return Some(Trigger::new(TriggerKind::RssThreshold, format!("RSS reached {}", bytes(most as f64))));
            }
        }
        self.reason_near_limit().or_else(|| self.reason_near_soft_limit())
    }

    /// A job may stay there for good, so this comes once, until it has left it well behind.
    fn reason_near_soft_limit(&mut self) -> Option<Trigger> {
        let limit = self.soft_limit.as_ref()?;
        let was_near = self.is_near_soft_limit;
        let margin = limit.bytes / LAST_SHARE;
        self.is_near_soft_limit = limit.headroom() < if was_near { 2 * margin } else { margin };
        (self.is_near_soft_limit && !was_near).then(|| Trigger::new(TriggerKind::NearLimit, level(limit)))
    }

    fn reason_near_limit(&mut self) -> Option<Trigger> {
        let (limit, rate) = (self.limit.as_ref()?, self.rate());
        let (headroom, margin) = (limit.headroom(), limit.bytes / LAST_SHARE);
        let is_near = headroom < margin.max((rate * LEAD) as u64);
        self.near_capture =
            self.near_capture.filter(|&(at, then)| is_near || headroom < then + margin || at.elapsed() < REST);
        // It captures again each time that half of what was left has gone.
        if !is_near || self.near_capture.is_some_and(|(_, then)| headroom >= then / 2) {
            return None;
        }
        self.near_capture = Some((Instant::now(), headroom));
        let pace = if rate > 1e6 { format!(", and rising by {} a second", bytes(rate)) } else { String::new() };
        Some(Trigger::new(TriggerKind::NearLimit, level(limit) + &pace))
    }
}

/// Whether a cause that last triggered then may do so again. If so, that is noted.
fn may_repeat(last: &mut Option<Instant>) -> bool {
    if last.is_some_and(|last| last.elapsed() <= REST) {
        return false;
    }
    *last = Some(Instant::now());
    true
}

fn level(limit: &Limit) -> String {
    format!("memory was at {} of {}, {}", bytes(limit.used as f64), bytes(limit.bytes as f64), limit.name)
}
