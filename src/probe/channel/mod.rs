//! The recorder's end of the memory shared with the probes. The target can write anything there.

mod device_events;
mod holds;
mod mapping_changes;
mod queue;
mod ring;
mod stream;
mod watched;

pub use device_events::{DeviceEvent, DeviceEvents, DeviceOp};
pub use holds::Hold;
pub use mapping_changes::{MappingChange, MappingChanges};
pub use queue::{FrameChain, Permit, Queue, QueuedSample};
pub use stream::SampleStream;
pub use watched::{FreedList, TableEntry, Watched};

use super::ProbeKind;
use super::layout::{channel::*, mailbox, state};
use crate::arch::{self, FrameRegisters};
use crate::remote::memory::shared_words::SharedWords;
use crate::remote::memory::words;
use crate::remote::{Memory, Process};
use crate::sys;
use nix::fcntl::{FallocateFlags, fallocate};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

pub const SHORTEST_PATIENCE: Duration = Duration::from_nanos(mailbox::PATIENCE_NS);

/// A countdown that runs out wraps around to more than this.
const RUN_OUT: u64 = 1 << 62;

pub struct Channel {
    /// `None` where no probes are planted.
    file: Option<File>,
    words: SharedWords,
    /// The address of the private state in the target, or 0 where no probes are planted.
    state: u64,
    token: u64,
}

#[derive(Clone, Copy)]
pub enum Purpose {
    /// This stream's countdown has run out.
    Sample(SampleStream),
    /// It wants a stack for the event that it queues next.
    Device(DeviceOp),
    /// The call's range is about to be unmapped.
    Unmap,
    /// A section begins or ends. `stream` is one of the thread's own, and `value` the call's second argument.
    Mark { stream: SampleStream, value: u64 },
}

/// A sampled call, whose thread is waiting.
pub struct SampledCall {
    pub kind: ProbeKind,
    pub purpose: Purpose,
    /// `None` if the call failed.
    pub address: Option<u64>,
    pub size: u64,
    /// Whether it is an `mmap` of a file or of shared memory.
    pub maps_a_file: bool,
    /// In the target's PID namespace.
    pub tid: u32,
    pub processor: usize,
    pub thread_pointer: u64,
    pub caller: FrameRegisters,
}

#[derive(Clone, Copy)]
pub struct Mailbox(u64);

#[derive(Clone, Copy)]
pub struct Doorbell(u64);

impl Doorbell {
    pub const COMMON: Self = Self(DOORBELL);

    pub fn of(processor: usize) -> Self {
        Self(PROCESSOR_DOORBELLS + 4 * (processor as u64 % PROCESSORS))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    Ours,
    /// The program has called `exit`.
    Exited,
    /// The program is installing a seccomp filter.
    Sandboxed,
    /// The address space is gone, by death or by `exec`.
    Gone,
    /// Another recorder has replaced us.
    TakenOver,
}

impl Channel {
    pub(super) fn new(file: File, state: u64) -> io::Result<Self> {
        // These pages are all touched soon. Whoever allocates one pays for it, and that should not be the target.
        let _ = fallocate(&file, FallocateFlags::empty(), 0, TABLE as i64);
        Ok(Self::over(SharedWords::map(&file, SIZE)?, Some(file), state))
    }

    /// A channel on which nothing ever arrives, for a recording without probes.
    pub fn unconnected() -> io::Result<Self> {
        Ok(Self::over(SharedWords::unshared(SIZE)?, None, 0))
    }

    fn over(words: SharedWords, file: Option<File>, state: u64) -> Self {
        words.u64(SAMPLING).store(1, SeqCst);
        Self { file, words, state, token: fastrand::u64(1..) }
    }

    /// The inode of the memory file. A process that is forked from the target maps the same one.
    pub fn inode(&self) -> u64 {
        self.file.as_ref().and_then(|file| file.metadata().ok()).map_or(0, |file| file.ino())
    }

    pub fn is_connected(&self) -> bool {
        self.state != 0
    }

    fn get(&self, offset: u64) -> u64 {
        self.words.u64(offset).load(SeqCst)
    }

    pub(super) fn write_state(&self, process: &Process, offset: u64, values: &[u64]) -> io::Result<()> {
        process.write(self.state + offset, &values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
    }

    pub(super) fn set_switch(&self, process: &Process, on: bool) -> io::Result<()> {
        self.write_state(process, state::SWITCH, &[if on { self.token } else { 0 }])
    }

    pub fn switch(&self, process: &Process) -> Switch {
        if !self.is_connected() {
            return if process.has_memory() { Switch::Ours } else { Switch::Gone };
        }
        match process.read_u64(self.state + state::SWITCH) {
            _ if self.get(EXITED) != 0 => Switch::Exited,
            _ if self.get(SANDBOXED) != 0 => Switch::Sandboxed,
            Ok(token) if token == self.token => Switch::Ours,
            Ok(_) => Switch::TakenOver,
            Err(_) => Switch::Gone,
        }
    }

    /// Each stream's countdown. One that has run out and was not renewed reads as `None`.
    pub fn countdowns(&self, process: &Process) -> Vec<Option<u64>> {
        let bytes =
            process.read_up_to(self.state + state::ROWS, if self.is_connected() { SampleStream::COUNT * 8 } else { 0 });
        words(&bytes).map(|left| (left < RUN_OUT).then_some(left)).collect()
    }

    /// False once it has run out, until it is renewed.
    pub fn is_counting_down(&self, process: &Process, stream: SampleStream) -> bool {
        process.read_u64(self.state + state::ROWS + u64::from(stream.0) * 8).is_ok_and(|left| left < RUN_OUT)
    }

    /// A failure means that the target is gone, which `switch` reports.
    pub fn set_countdown(&self, process: &Process, stream: SampleStream, bytes: u64) {
        let _ = self.write_state(process, state::ROWS + u64::from(stream.0) * 8, &[bytes]);
    }

    pub fn rings(&self, doorbell: Doorbell) -> u32 {
        self.words.u32(doorbell.0).load(SeqCst)
    }

    /// Sleeps until the doorbell has been rung more often than `rings`.
    pub fn wait(&self, doorbell: Doorbell, rings: u32, timeout: Duration) {
        sys::futex_wait(self.words.u32(doorbell.0), rings, timeout);
    }

    /// From its first ring on, the probes use a processor's own doorbell.
    pub fn ring(&self, doorbell: Doorbell) {
        self.words.u32(doorbell.0).fetch_add(1, SeqCst);
        sys::futex_wake(self.words.u32(doorbell.0));
    }

    /// Returns whether sampling was on. A thread that waits in vain turns it off.
    pub fn set_sampling(&self, on: bool) -> bool {
        self.words.u64(SAMPLING).swap(on.into(), SeqCst) != 0
    }

    /// How long a sampled thread waits before it gives up. It is never less than `SHORTEST_PATIENCE`.
    pub fn set_patience(&self, patience: Duration) {
        let extra = patience.saturating_sub(SHORTEST_PATIENCE);
        self.words.u64(EXTRA_PATIENCE_NS).store(extra.as_nanos() as u64, SeqCst);
    }

    /// Whether a thread is to wait before it unmaps a large range.
    pub fn weigh_unmaps(&self, on: bool) {
        if self.get(WEIGHS_UNMAPS) != u64::from(on) {
            self.words.u64(WEIGHS_UNMAPS).store(on.into(), SeqCst);
        }
    }

    pub fn loader_events(&self) -> u64 {
        self.get(LOADER_EVENTS)
    }

    pub fn missed(&self) -> u64 {
        self.get(MISSED)
    }

    pub fn waited(&self) -> Duration {
        Duration::from_nanos(self.get(WAITED_NS))
    }

    pub fn longest_wait(&self) -> Duration {
        Duration::from_nanos(self.get(LONGEST_WAIT_NS))
    }

    /// Entry `n` counts the waits of 2^n to 2^(n+1) nanoseconds.
    pub fn wait_histogram(&self) -> Vec<u64> {
        (0..40).map(|bit| self.get(WAIT_HISTOGRAM + 8 * bit)).collect()
    }

    fn mailboxes_in(&self, wanted: impl Fn(u32) -> bool) -> impl Iterator<Item = Mailbox> {
        let count = if self.get(CROWDED) == 0 { FEW_MAILBOXES } else { MAILBOX_COUNT };
        let all = (0..count).map(|index| Mailbox(MAILBOXES + index * mailbox::SIZE));
        all.filter(move |at| wanted(self.words.u32(at.0 + mailbox::STATE).load(SeqCst)))
    }

    pub fn waiting(&self) -> impl Iterator<Item = Mailbox> {
        self.mailboxes_in(|state| state == mailbox::READY)
    }

    /// Whether a thread waits or is about to.
    pub fn has_callers(&self) -> bool {
        self.mailboxes_in(|state| matches!(state, mailbox::CLAIMED | mailbox::READY)).next().is_some()
            || self.is_sample_being_queued()
    }

    /// Frees the mailboxes of threads that gave up waiting, and counts them.
    pub fn collect_abandoned(&self) -> u64 {
        let mut count = 0;
        for Mailbox(at) in self.mailboxes_in(|state| state == mailbox::ABANDONED) {
            self.words.u32(at + mailbox::STATE).store(mailbox::FREE, SeqCst);
            count += 1;
        }
        count
    }

    /// `None` if the mailbox holds nonsense.
    pub fn read(&self, Mailbox(at): Mailbox) -> Option<SampledCall> {
        let kind = ProbeKind::from_resume(self.words.u32(at + mailbox::PROBE).load(SeqCst).into())?;
        let stream_at = |field: u64| {
            let index = self.get(at + field).wrapping_sub(self.state + state::ROWS) / 8;
            (index < SampleStream::COUNT as u64).then_some(SampleStream(index as u16))
        };
        let purpose = if kind.is_for_gpu() {
            Purpose::Device(DeviceOp::numbered(self.get(at + mailbox::MMAP_FLAGS))?)
        } else if kind == ProbeKind::Munmap {
            Purpose::Unmap
        } else if kind.is_mark() {
            Purpose::Mark { stream: stream_at(mailbox::REQUESTED)?, value: self.get(at + mailbox::MMAP_FLAGS) }
        } else {
            Purpose::Sample(stream_at(mailbox::COUNTDOWN_ADDRESS)?)
        };
        let address = self.get(at + mailbox::ADDRESS);
        let size = self.get(at + mailbox::REQUESTED);
        Some(SampledCall {
            kind,
            purpose,
            address: (address > FREED && size > 0 && address.saturating_add(size) < 1 << 57).then_some(address),
            size,
            maps_a_file: kind == ProbeKind::Mmap
                && self.get(at + mailbox::MMAP_FLAGS) as i32 & (libc::MAP_ANONYMOUS | libc::MAP_SHARED)
                    != libc::MAP_ANONYMOUS,
            tid: self.words.u32(at + mailbox::TID).load(SeqCst),
            processor: self.words.u32(at + mailbox::PROCESSOR).load(SeqCst) as usize,
            thread_pointer: self.get(at + mailbox::THREAD_POINTER),
            caller: arch::registers_from_probe(std::array::from_fn(|n| {
                self.get(at + mailbox::REGISTERS + 8 * n as u64)
            })),
        })
    }

    /// Lets the thread go on. False if it had left already, in which case what was read of it may be torn.
    pub fn answer(&self, Mailbox(at): Mailbox, next_countdown: u64) -> bool {
        self.words.u64(at + mailbox::NEXT_COUNTDOWN).store(next_countdown, SeqCst);
        self.words.u32(at + mailbox::STATE).compare_exchange(mailbox::READY, mailbox::ANSWERED, SeqCst, SeqCst).is_ok()
    }

    /// Must follow an answer, in case the thread has gone to sleep.
    pub fn wake(&self, Mailbox(at): Mailbox) {
        sys::futex_wake(self.words.u32(at + mailbox::STATE));
    }

    pub fn is_waiting(&self, Mailbox(at): Mailbox) -> bool {
        self.words.u32(at + mailbox::STATE).load(SeqCst) == mailbox::READY
    }

    /// Gives the tables' memory back. Where they are still mapped, they read as empty.
    pub(super) fn release_tables(&self) {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if let Some(file) = &self.file {
            let _ = fallocate(file, mode, FILTER as i64, (SIZE - FILTER) as i64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_scribbled_channel_frees_nothing_that_was_not_watched(
            scribbles in prop::collection::vec(
                (prop_oneof![0..0x220u64, LINKS / 8..LINKS / 8 + 4], prop_oneof![0..9u64, any::<u64>()]),
                0..400,
            ),
        ) {
            let file = tempfile::tempfile().unwrap();
            file.set_len(SIZE).unwrap();
            let channel = Channel::new(file, 0x1000).unwrap();
            let mut watched = Watched::new(&channel);
            prop_assert!(watched.insert(0x7000_0010, "block"));
            for (word, value) in scribbles {
                channel.words.u64(word * 8).store(value, SeqCst);
            }
            for mailbox in channel.waiting() {
                let _ = channel.read(mailbox);
            }
            prop_assert!(MappingChanges::new(&channel).take().len() as u64 <= CHANGE_SLOTS);
            prop_assert!(DeviceEvents::new(&channel).take().unwrap_or_default().len() as u64 <= DEVICE_SLOTS);
            let list = watched.newly_freed();
            prop_assert!(watched.take_freed(list).is_empty());
            prop_assert_eq!(watched.remove(0x7000_0010), Some("block"));
        }
    }
}
