//! Puts watchpoints on the reference counts of new objects that look like those which a snapshot has found lost.
//!
//! An object is watched from its allocation, while its thread still waits. The closing account
//! then tells whether it was lost too.

use super::batch_builder::{BatchBuilder, ThreadContext};
use super::events::{BlockId, Event, Origin};
use crate::arch::{CODE_BEFORE_STORE, last_store};
use crate::capture::state::SessionState;
use crate::recording::RootLayout;
use crate::remote::Memory;
use crate::remote::perf::watchpoint::Watchpoint;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A processor has four watchpoints for a thread.
const PER_THREAD: usize = 4;
const MOST_WATCHPOINTS: usize = 12;
/// An object whose count changes more often is in use, and is let go.
const MOST_HITS_FOR_ONE: u64 = 1000;
/// A search takes no more objects after so many hits.
const MOST_HITS: u64 = 4000;
/// What a hit costs its thread in the kernel, generously.
const COST_OF_HIT: Duration = Duration::from_micros(15);
/// An object has its type and count by the time of the second sample after its own.
const SAMPLES_UNTIL_SET_UP: u32 = 2;

struct Slot {
    /// As the target knows the thread, and as we do.
    own_tid: u32,
    tid: i32,
    watchpoint: Watchpoint,
    object: Option<WatchedBlock>,
    /// The event's count at the last hit that was read.
    count: u64,
}

struct WatchedBlock {
    id: BlockId,
    address: u64,
    type_address: u64,
    thread_pointer: u64,
    age: u32,
    hits: u64,
}

pub struct Watchpoints<'a> {
    state: &'a SessionState,
    suspects: Vec<RootLayout>,
    slots: Vec<Slot>,
    /// Wakes the thread that reads hits. It exists once there are suspects.
    pub hits_arrived: Option<Arc<Epoll>>,
    /// Where the last object was allocated.
    pub processor: Option<usize>,
    hits: u64,
    /// Why no watchpoint can be had.
    pub refusal: Option<io::Error>,
    is_refused: bool,
}

impl<'a> Watchpoints<'a> {
    pub fn new(state: &'a SessionState) -> Self {
        let (suspects, slots) = (Vec::new(), Vec::new());
        Self { state, suspects, slots, hits_arrived: None, processor: None, hits: 0, refusal: None, is_refused: false }
    }

    pub fn look_for(&mut self, suspects: Vec<RootLayout>) {
        self.suspects = suspects;
        self.hits = 0;
        if self.hits_arrived.is_none() {
            self.hits_arrived = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok().map(Arc::new);
        }
    }

    /// Whether a thread's watchpoints all have objects that have lasted.
    pub fn is_satisfied(&self) -> bool {
        let objects = self.slots.iter().filter_map(|slot| slot.object.as_ref());
        objects.filter(|object| object.age > SAMPLES_UNTIL_SET_UP).count() >= PER_THREAD
    }

    pub fn has_objects(&self) -> bool {
        self.slots.iter().any(|slot| slot.object.is_some())
    }

    pub fn is_available(&self) -> bool {
        !self.is_refused
    }

    /// Makes room for other objects. What has been seen of these is kept.
    pub fn release_all(&mut self, batches: &mut BatchBuilder) {
        for slot in &mut self.slots {
            slot.release(batches);
        }
    }

    /// Is told of each allocation that a probe reports, by when the earlier ones have become objects.
    pub fn note_allocation(&mut self, batches: &mut BatchBuilder) {
        if self.has_objects() {
            self.release_innocents(batches);
            self.read_hits(batches);
        }
    }

    /// Is shown each sampled block while its thread waits. `thread` is that thread's ID and its thread pointer.
    pub fn offer(&mut self, id: BlockId, block: Range<u64>, thread: (u32, u64), processor: usize) {
        let layout = self.suspects.iter().copied().find(|it| it.fits(block.end - block.start));
        let Some(layout) = layout.filter(|_| !self.is_refused && self.hits < MOST_HITS) else { return };
        let (own_tid, thread_pointer) = thread;
        let address = block.start + layout.offset;
        match self.arm(own_tid, address) {
            Ok(Some(slot)) => {
                let type_address = layout.type_address;
                slot.object = Some(WatchedBlock { id, address, type_address, thread_pointer, age: 0, hits: 0 });
                self.processor = Some(processor);
            }
            Ok(None) => {}
            Err(error) => {
                self.is_refused = true;
                self.refusal = Some(error).filter(|_| self.slots.is_empty());
            }
        }
    }

    /// `None` if the thread has no watchpoint left.
    fn arm(&mut self, own_tid: u32, address: u64) -> io::Result<Option<&mut Slot>> {
        if let Some(index) = self.slots.iter().position(|slot| slot.own_tid == own_tid && slot.object.is_none()) {
            let slot = &mut self.slots[index];
            // Its last object may have had the same address.
            slot.count = slot.watchpoint.ring.take().last().map_or(slot.count, |hit| hit.count);
            slot.watchpoint.move_to(address)?;
            return Ok(Some(&mut self.slots[index]));
        }
        let of_thread = self.slots.iter().filter(|slot| slot.own_tid == own_tid).count();
        let Some(epoll) =
            self.hits_arrived.as_ref().filter(|_| of_thread < PER_THREAD && self.slots.len() < MOST_WATCHPOINTS)
        else {
            return Ok(None);
        };
        let process = &self.state.target.process;
        let mut candidates = [own_tid as i32].into_iter().chain(process.threads());
        let Some(tid) = candidates.find(|&tid| process.own_tid(tid) == Some(own_tid)) else { return Ok(None) };
        let watchpoint = Watchpoint::open(tid, address)?;
        // Edge-triggered, or a thread that has ended would wake the reader for ever.
        epoll.add(watchpoint.ring.descriptor(), EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        self.slots.push(Slot { own_tid, tid, watchpoint, object: None, count: 0 });
        Ok(self.slots.last_mut())
    }

    /// Lets go of what has turned out to be of another type. A dead object may come back from a free list.
    fn release_innocents(&mut self, batches: &mut BatchBuilder) {
        let loaded = self.state.loaded();
        let Some(python) = &loaded.python else { return };
        let process = &self.state.target.process;
        for slot in &mut self.slots {
            let Some(object) = &mut slot.object else { continue };
            object.age = object.age.saturating_add(1);
            let type_address = || process.peek(object.address, python.layout.object_type);
            if object.age == SAMPLES_UNTIL_SET_UP && type_address() != object.type_address {
                slot.release(batches);
            } else if object.age == SAMPLES_UNTIL_SET_UP {
                log::debug!("block {} has a watchpoint on its reference count", object.id);
            }
        }
    }

    pub fn note_free(&mut self, batches: &mut BatchBuilder, id: BlockId) {
        if let Some(slot) = self.slots.iter_mut().find(|slot| slot.object.as_ref().is_some_and(|it| it.id == id)) {
            slot.release(batches);
        }
    }

    /// Turns each hit into a sample. The thread has gone on, so its Python frames are read as soon as can be.
    pub fn read_hits(&mut self, batches: &mut BatchBuilder) {
        let process = &self.state.target.process;
        for slot in &mut self.slots {
            for hit in slot.watchpoint.ring.take() {
                let began = Instant::now();
                let has_gap = hit.count != std::mem::replace(&mut slot.count, hit.count) + 1;
                self.hits += 1;
                batches.progress.waited_ns += COST_OF_HIT.as_nanos() as u64;
                let Some(object) = slot.object.as_mut().filter(|object| object.address == hit.address) else {
                    continue;
                };
                let code =
                    process.read_up_to(hit.registers.pc().saturating_sub(CODE_BEFORE_STORE as u64), CODE_BEFORE_STORE);
                let store = last_store(if has_gap { &[] } else { &code }, &hit.register_values);
                let (tid, thread_pointer) = (slot.tid as u32, object.thread_pointer);
                let thread = ThreadContext { tid, thread_pointer, registers: hit.registers, stack: Some(hit.stack) };
                let sample = batches.take_sample(thread, Origin::CountChange { object: object.id, store }, 0..0, 0.0);
                batches.allocated(sample);
                batches.progress.waited_ns += began.elapsed().as_nanos() as u64;
                object.hits += 1;
                if object.hits >= MOST_HITS_FOR_ONE {
                    slot.release(batches);
                }
            }
        }
    }
}

impl Slot {
    fn release(&mut self, batches: &mut BatchBuilder) {
        self.watchpoint.disable();
        if let Some(object) = self.object.take() {
            batches.note(Event::WatchpointReleased(object.id));
        }
    }
}
