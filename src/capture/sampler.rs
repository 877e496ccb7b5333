//! Answers the probes. Target threads wait for this, so it only copies, and opens no file of theirs.

use super::events::{Batch, BlockId, Event, Sample};
use super::governor::Governor;
use super::mappings::{Mappings, Note};
use super::scene::Stage;
use super::stack_copy;
use crate::probe::channel::{Call, Mailbox, Stream, Unmap, Unmaps, Watched};
use crate::pyframes::FrameReader;
use crate::recording::{Ending, Progress};
use crate::target::memory::Cached;
use crate::target::{PAGE, maps};
use rustc_hash::FxHashSet;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

const TICKS_PER_SWEEP: u64 = 10;
/// Beyond this many bytes of copied stacks, samples come without their native frames.
const MOST_BACKLOG: usize = 48 << 20;

pub struct Sampler<'a> {
    stage: &'a Stage,
    ledger: Sender<Batch>,
    governor: Governor,
    watched: Watched<'a, Note>,
    mappings: Mappings,
    unmaps: Unmaps<'a>,
    frames: FrameReader,
    main_stack_top: u64,
    loader_events: u64,
    last_id: BlockId,
    events: Vec<Event>,
    stack_bytes: usize,
    gap: Option<(u64, u64)>,
    processors: FxHashSet<usize>,
    progress: Progress,
    /// Lost on our side; the probes count their own.
    dropped: u64,
    began: Instant,
    last_tick: Instant,
    ticks: u64,
}

impl<'a> Sampler<'a> {
    pub fn new(stage: &'a Stage, governor: Governor, ledger: Sender<Batch>, rss: u64) -> Self {
        let began = Instant::now();
        Self {
            stage,
            ledger,
            governor,
            watched: Watched::new(&stage.channel),
            mappings: Mappings::default(),
            unmaps: Unmaps::new(&stage.channel),
            frames: FrameReader::default(),
            main_stack_top: stage.target.process.stack_start(),
            loader_events: 0,
            last_id: 0,
            events: Vec::new(),
            stack_bytes: 0,
            gap: None,
            processors: FxHashSet::default(),
            progress: Progress { rss_start: rss, rss_end: rss, ..Progress::default() },
            dropped: 0,
            began,
            last_tick: began,
            ticks: 0,
        }
    }

    /// Lets samples take this share of the time from now on.
    pub fn spend(&mut self, share: f64) {
        self.governor.spend(share);
        self.renew_countdowns(false);
    }

    /// The processors that samples have come from since the last call.
    pub fn take_processors(&mut self) -> FxHashSet<usize> {
        std::mem::take(&mut self.processors)
    }

    pub fn serve(&mut self, mailbox: Mailbox) {
        let channel = &self.stage.channel;
        // Another attendant may have been quicker.
        if !channel.is_waiting(mailbox) {
            return;
        }
        let Some(call) = channel.read(mailbox) else {
            self.dropped += 1;
            channel.answer(mailbox, u64::MAX);
            return;
        };
        let Some(address) = call.address else {
            // Failed calls too must count against the budget, or a loop of them would wait every time.
            let bytes = self.governor.sampled(call.stream, call.size) * call.size as f64;
            self.governor.freed(call.stream, bytes);
            channel.answer(mailbox, self.governor.next_countdown(call.stream));
            return;
        };
        self.collect_frees();
        self.processors.insert(call.processor);
        let (stream, is_mapping) = (call.stream, call.kind.is_mapping());
        let size = if is_mapping { call.size.next_multiple_of(PAGE) } else { call.size };
        let note = Note { id: self.new_id(), stream, scale: self.governor.sampled(stream, call.size), size };
        let is_watched = if is_mapping { self.watch_mapping(address, note) } else { self.watch_block(address, note) };
        let mut sample = self.copy_stacks(call, address, note);

        let countdown = self.governor.next_countdown(stream);
        if !channel.answer(mailbox, countdown) {
            // The thread has moved on, and may have freed the block before we began to watch it.
            if !is_mapping && self.watched.remove(address).is_some() {
                self.governor.freed(stream, note.scale * size as f64);
            }
            return;
        }
        if !is_watched {
            self.governor.freed(stream, note.scale * size as f64);
            self.dropped += 1;
            return;
        }
        if self.stage.backlog.load(Relaxed) + self.stack_bytes > MOST_BACKLOG {
            sample.stack.clear();
        }
        self.stack_bytes += sample.stack.iter().map(|copy| copy.bytes.capacity()).sum::<usize>();
        self.progress.samples += 1;
        self.events.push(Event::Allocated(sample));
    }

    fn new_id(&mut self) -> BlockId {
        self.last_id += 1;
        self.last_id
    }

    fn watch_block(&mut self, address: u64, note: Note) -> bool {
        // An allocator inside this one has reported the same block.
        if let Some(inner) = self.watched.remove(address) {
            self.note_free(inner, Vec::new());
        }
        self.watched.insert(address, note)
    }

    fn watch_mapping(&mut self, address: u64, note: Note) -> bool {
        // What we still list there was unmapped behind our back, or the news is still on its way.
        self.unmap(address..address + note.size, u64::MAX);
        self.mappings.insert(address, note, self.unmaps.begun());
        true
    }

    fn copy_stacks(&mut self, call: Call, address: u64, note: Note) -> Box<Sample> {
        let loader_events = self.stage.channel.loader_events();
        if std::mem::replace(&mut self.loader_events, loader_events) != loader_events {
            self.stage.reread_modules();
        }
        let (scene, process) = (self.stage.scene(), &self.stage.target.process);
        let stack = stack_copy::copy(process, call.caller.sp(), call.thread_pointer, self.main_stack_top);
        let (python, python_is_cut) = match &scene.python {
            Some(runtime) => self.frames.read(&Cached::new(process, &stack), runtime, call.thread_pointer),
            None => Default::default(),
        };
        let range = address..address + note.size;
        Box::new(Sample { id: note.id, range, scale: note.scale, call, stack, python, python_is_cut, scene })
    }

    fn collect_frees(&mut self) {
        for note in self.watched.take_freed() {
            self.note_free(note, Vec::new());
        }
        for unmap in self.unmaps.take() {
            match unmap {
                Unmap::Range { number, range } => self.unmap(range, number),
                Unmap::Overrun => self.forget_vanished_mappings(),
            }
        }
    }

    fn unmap(&mut self, range: Range<u64>, number: u64) {
        let last_id = &mut self.last_id;
        let new_id = || {
            *last_id += 1;
            *last_id
        };
        for cut in self.mappings.unmap(range, number, new_id) {
            self.note_free(cut.note, cut.remains);
        }
    }

    fn forget_vanished_mappings(&mut self) {
        let ranges = self.mappings.ranges();
        let Some(Ok(current)) = (!ranges.is_empty()).then(|| self.stage.target.process.mappings()) else { return };
        for range in ranges.into_iter().filter(|range| maps::find(&current, range.start).is_none()) {
            self.unmap(range, u64::MAX);
        }
    }

    fn note_free(&mut self, note: Note, remains: Vec<(BlockId, Range<u64>)>) {
        let kept: u64 = remains.iter().map(|(_, range)| range.end - range.start).sum();
        self.governor.freed(note.stream, note.scale * (note.size - kept) as f64);
        self.events.push(Event::Freed { id: note.id, remains });
    }

    /// Returns the target's end, if that has come.
    pub fn end_tick(&mut self) -> Option<Ending> {
        let channel = &self.stage.channel;
        self.collect_frees();
        // In this order, an RSS that is already shrinking for the exit is never taken.
        let rss = self.stage.target.process.rss();
        let ending = self.stage.ending();
        self.progress.rss_end = rss.filter(|_| ending.is_none()).unwrap_or(self.progress.rss_end);

        let now = Instant::now();
        let waited = channel.waited().saturating_sub(Duration::from_nanos(self.progress.waited_ns));
        self.governor.advance((now - self.last_tick).as_secs_f64(), waited.as_secs_f64());
        let (lost_before, last_ms) = (self.progress.lost, self.progress.elapsed_ms);
        self.progress.elapsed_ms = (now - self.began).as_millis() as u64;
        (self.last_tick, self.ticks) = (now, self.ticks + 1);

        // A thread gave up on us. Frees were still followed, so the gap makes no false leak.
        let had_gap = !channel.set_sampling(true);
        self.dropped += channel.collect_abandoned();
        self.progress.lost = self.dropped.saturating_add(channel.missed());
        let has_resting = had_gap || self.progress.lost != lost_before;
        if has_resting || self.ticks.is_multiple_of(TICKS_PER_SWEEP) {
            self.renew_countdowns(has_resting);
        }
        self.gap = had_gap.then_some((last_ms, self.progress.elapsed_ms));
        self.progress.waited_ns += waited.as_nanos() as u64;
        self.progress.longest_wait_ns = channel.longest_wait().as_nanos() as u64;
        self.progress.wait_histogram = channel.wait_histogram();
        ending
    }

    /// Narrows the gaps of streams that have gone quiet, and restarts countdowns that got no answer.
    fn renew_countdowns(&mut self, restart: bool) {
        let (channel, process) = (&self.stage.channel, &self.stage.target.process);
        let stale = self.governor.stale_streams();
        if stale.is_empty() && !restart && !self.ticks.is_multiple_of(5 * TICKS_PER_SWEEP) {
            return;
        }
        let countdowns = channel.countdowns(process);
        for (stream, countdown) in Stream::all().filter_map(|s| Some((s, *countdowns.get(usize::from(s.0))?))) {
            // A resting stream may have a sample on its way, which must find the gap that it was drawn with.
            match countdown {
                None => channel.set_countdown(process, stream, self.governor.redraw(stream)),
                Some(_) if stale.contains(&stream) => {
                    channel.set_countdown(process, stream, self.governor.next_countdown(stream));
                }
                Some(_) => {}
            }
        }
    }

    /// Everything since the last call.
    pub fn take_batch(&mut self) -> Parcel {
        let (events, stack_bytes) = (std::mem::take(&mut self.events), std::mem::take(&mut self.stack_bytes));
        self.stage.backlog.fetch_add(stack_bytes, Relaxed);
        let batch = Batch { events, progress: self.progress.clone(), gap: self.gap.take(), stack_bytes };
        Parcel { batch, ledger: self.ledger.clone() }
    }
}

/// A batch that can be sent after the sampler has been let go of: sending wakes a thread, which may displace ours.
pub struct Parcel {
    batch: Batch,
    ledger: Sender<Batch>,
}

impl Parcel {
    pub fn progress(&self) -> Progress {
        self.batch.progress.clone()
    }

    pub fn send(self) {
        // The ledger only hangs up by panicking, which the session reports.
        let _ = self.ledger.send(self.batch);
    }
}
