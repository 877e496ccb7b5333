//! Samples page faults through `perf_event_open`, with a counter for each thread on each processor.

use super::hints::Hints;
use super::pausing::Pausing;
use crate::capture::sample::pool::{SamplerPool, pin_to};
use crate::capture::write::sender::RecordSender;
use crate::common::locked;
use crate::remote::perf::event::{PerfEvent, PerfRing, PerfSample};
use crate::remote::perf::page_faults::{FaultKind, open_counter, open_ring};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};

/// Threads are looked for this often.
const PERIOD: Duration = Duration::from_millis(200);
/// For each kind of fault.
const MOST_COUNTERS: usize = 8192;
/// All counters together take about this many samples in `AVERAGING_SECONDS` seconds.
const SAMPLES: f64 = 64.0;
const AVERAGING_SECONDS: f64 = 2.0;

const UNWATCHED_WARNING: &str = "The page faults of some threads could not be sampled: there are too many threads, or \
    too few descriptors (`ulimit -n`). Memory that they filled without allocating it is missing.";

/// One kind of fault, of one thread on one processor.
struct FaultSource {
    counter: PerfEvent,
    id: u64,
    count: u64,
    period: u64,
    /// Faults, fading with time.
    recent: f64,
}

#[derive(Default)]
struct FaultSources {
    by_place: FxHashMap<(i32, usize, FaultKind), FaultSource>,
    busy: usize,
}

pub struct PerfSampler<'a, 'b> {
    sender: &'a RecordSender,
    warned: Once,
    pool: &'a SamplerPool<'b>,
    rings: Vec<(usize, PerfRing)>,
    sources: Mutex<FaultSources>,
}

/// Whether this kernel lets us sample the thread's faults.
pub fn check_perf(tid: i32) -> io::Result<()> {
    open_counter(tid, processors(tid).first().copied().unwrap_or(0), FaultKind::Minor).map(drop)
}

fn processors(tid: i32) -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(tid)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&processor| allowed.is_set(processor) == Ok(true)).collect()
}

impl<'a, 'b> PerfSampler<'a, 'b> {
    pub fn open(pool: &'a SamplerPool<'b>, sender: &'a RecordSender) -> io::Result<Self> {
        let state = pool.state;
        let threads = state.target.process.threads();
        check_perf(threads.last().copied().unwrap_or(state.target.process.pid))
            .or_else(|_| check_perf(state.target.process.live_thread()))?;
        let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
        let used: FxHashSet<usize> = threads.into_iter().flat_map(processors).collect();
        let rings =
            used.into_iter().map(|processor| Ok((processor, open_ring(processor)?))).collect::<io::Result<_>>()?;
        Ok(Self { sender, warned: Once::new(), pool, rings, sources: Mutex::default() })
    }

    fn sources(&self) -> MutexGuard<'_, FaultSources> {
        locked(&self.sources)
    }

    fn warn_of_unwatched(&self) {
        self.warned.call_once(|| self.sender.warn(UNWATCHED_WARNING));
    }

    /// Returns when it is told to stop.
    pub fn run(&self, mut hints: Hints) {
        let Ok((closing, open)) = io::pipe() else { return };
        let closing = &closing;
        std::thread::scope(|scope| {
            for (processor, ring) in &self.rings {
                // On the same processor, it wakes before the thread has left the Python line that faulted.
                let work = move || {
                    pin_to(*processor);
                    let mut waits = [ring.descriptor(), closing.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
                    while waits[1].any() != Some(true) {
                        let _ = poll(&mut waits, PollTimeout::NONE);
                        for fault in ring.take() {
                            self.note(*processor, fault);
                        }
                    }
                };
                let _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            let mut last = Instant::now();
            let mut pausing = Pausing::new();
            let state = self.pool.state;
            let switches = || state.target.process.context_switches();
            loop {
                pausing.note_peak(std::mem::take(&mut hints.highest_unexplained));
                let may_pause = state.has_probes() && !hints.copies_matter;
                let goes_on = if may_pause && pausing.is_paused(state.began.elapsed(), hints.unexplained, switches) {
                    let closed = std::mem::take(&mut *self.sources());
                    drop(closed);
                    hints.await_next()
                } else {
                    self.follow_threads();
                    self.fade(std::mem::replace(&mut last, Instant::now()).elapsed());
                    hints.sleep(PERIOD)
                };
                if !goes_on {
                    break drop(open);
                }
            }
        });
    }

    fn follow_threads(&self) {
        let process = &self.pool.state.target.process;
        let mut threads = process.threads();
        let most = MOST_COUNTERS / self.rings.len().max(1);
        if threads.len() > most {
            // Those that have faulted most so far are the likeliest to go on.
            threads.sort_by_cached_key(|&tid| std::cmp::Reverse(process.thread_faults(tid)));
            threads.truncate(most);
            self.warn_of_unwatched();
        }
        let wanted: FxHashSet<i32> = threads.iter().copied().collect();
        // Closing and opening counters is slow, so it happens outside the lock.
        let ended: Vec<_> = self.sources().by_place.extract_if(|(tid, ..), _| !wanted.contains(tid)).collect();
        drop(ended);
        // Minor faults come first, since they matter more where descriptors run out.
        for kind in FaultKind::ALL {
            for &tid in &threads {
                let has_failed =
                    self.rings.iter().any(|(processor, ring)| self.count(tid, *processor, kind, ring).is_err());
                if has_failed && process.thread_status(tid).is_ok_and(|status| !status.get("VmSize").is_empty()) {
                    self.warn_of_unwatched();
                }
            }
        }
    }

    /// Does nothing if these faults are counted already.
    fn count(&self, tid: i32, processor: usize, kind: FaultKind, ring: &PerfRing) -> io::Result<()> {
        if self.sources().by_place.contains_key(&(tid, processor, kind)) {
            return Ok(());
        }
        let counter = open_counter(tid, processor, kind)?;
        let id = counter.id()?;
        let mut sources = self.sources();
        counter.report_to(ring)?;
        sources.by_place.insert((tid, processor, kind), FaultSource { counter, id, count: 0, period: 1, recent: 0.0 });
        Ok(())
    }

    fn fade(&self, elapsed: Duration) {
        let mut sources = self.sources();
        let busy = sources.by_place.values().filter(|source| source.period > 1).count();
        sources.busy = busy;
        for source in sources.by_place.values_mut() {
            source.recent *= (-elapsed.as_secs_f64() / AVERAGING_SECONDS).exp();
            source.adjust(busy);
        }
    }

    fn note(&self, processor: usize, fault: PerfSample) {
        let mut sources = self.sources();
        let busy = sources.busy;
        let is_its_kind = |kind: &FaultKind| {
            sources.by_place.get(&(fault.tid, processor, *kind)).is_some_and(|it| it.id == fault.counter)
        };
        let Some(kind) = FaultKind::ALL.into_iter().find(is_its_kind) else { return };
        let Some(source) = sources.by_place.get_mut(&(fault.tid, processor, kind)) else { return };
        let faults = fault.count.saturating_sub(std::mem::replace(&mut source.count, fault.count));
        source.recent += faults as f64;
        source.adjust(busy);
        drop(sources);
        self.pool.sampler().note_fault(fault, kind, faults.max(1));
    }
}

impl FaultSource {
    fn adjust(&mut self, busy_sources: usize) {
        let wanted = (self.recent * busy_sources.max(1) as f64 / SAMPLES).min(self.recent).max(1.0);
        if !(0.5..2.0).contains(&(wanted / self.period as f64)) {
            // Odd, so as not to fall into step with blocks whose size is a power of two.
            self.period = wanted as u64 | 1;
            self.counter.set_period(self.period);
        }
    }
}
