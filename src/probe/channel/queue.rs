//! The recorder's end of the queue, in which threads leave their samples without waiting. `queue.s` has the other.

use super::{Channel, FreedList, Mailbox, Purpose, SampleStream, SampledCall, TableEntry};
use crate::probe::layout::channel::*;
use crate::probe::layout::{ALIGNMENT, frame_chain, mailbox, permit, slot, state};
use crate::pyframes::CodeIdentity;
use crate::pyframes::layout::{Layout, Nesting};
use crate::remote::memory::Snapshot;
use rustc_hash::FxHashMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// The slots are the target's memory too, so fewer are used where samples are large.
const RESIDENT_BYTES: u64 = 512 << 10;
/// A mean times a variate must fit in a word.
const LARGEST_MEAN: u64 = 1 << 40;
/// From 3.11 about six frames lie within so many words.
const WORDS_BEFORE_FRAME: u64 = 96;

/// Lets one thread queue its samples.
#[derive(Clone, Copy)]
pub struct Permit {
    pub thread_pointer: u64,
    pub tid: u32,
    pub stack_top: u64,
    /// 0 in a program without Python.
    pub thread_state: u64,
    /// Its samples wait unless they have a frame of the user's own code.
    pub needs_own_code: bool,
}

/// How a probe follows the frames of one version of Python.
pub struct FrameChain(Vec<u8>);

impl FrameChain {
    /// `None` if reading a frame takes more than the probes copy.
    pub fn of(layout: &Layout) -> Option<Self> {
        let (cframe_frame, words_before) = match layout.nesting {
            Nesting::OneToOne => (0, 0),
            Nesting::CFrames { current_frame, .. } => (current_frame + 1, WORDS_BEFORE_FRAME),
            Nesting::EntryFrames => (0, WORDS_BEFORE_FRAME),
        };
        let owner = layout.frame_owner.unwrap_or(0);
        let identity = CodeIdentity::offsets(layout);
        let in_frame = [layout.frame_previous, layout.frame_code, layout.frame_position, owner];
        let is_copied = in_frame.iter().all(|offset| offset + 8 <= slot::FRAME_COPY)
            && identity.iter().all(|offset| offset + 8 <= slot::CODE_COPY);
        if !is_copied || layout.bytecode_copies.is_some() {
            return None;
        }
        let mut fields = [0; (frame_chain::IDENTITY + frame_chain::IDENTITY_COUNT) as usize];
        for (place, value) in [
            (frame_chain::THREAD_ID, layout.thread_id),
            (frame_chain::THREAD_FRAME, layout.thread_frame),
            (frame_chain::CFRAME_FRAME, cframe_frame),
            (frame_chain::PREVIOUS, layout.frame_previous),
            (frame_chain::CODE, layout.frame_code),
            (frame_chain::OWNER, owner),
            (frame_chain::WORDS_BEFORE, words_before),
        ] {
            fields[place as usize] = value;
        }
        fields[frame_chain::IDENTITY as usize..].copy_from_slice(&identity);
        fields.into_iter().map(|value| value.try_into().ok()).collect::<Option<_>>().map(Self)
    }
}

pub struct QueuedSample {
    pub call: SampledCall,
    pub stream: SampleStream,
    pub address: u64,
    pub entry: TableEntry,
    /// The mean with which the thread has drawn its next countdown.
    pub next_mean: u64,
    pub stack: Snapshot,
    /// The address of its Python thread state, with copies of that, of its frames and of their code objects.
    pub python: Option<(u64, Vec<Snapshot>)>,
}

pub struct Queue<'a> {
    channel: &'a Channel,
    /// The address of the code object that each place of `KNOWN_CODE` is for.
    known_code: FxHashMap<u64, u64>,
    /// The bytes that the largest sample took of its slot.
    largest: u64,
    has_variates: bool,
}

impl Channel {
    fn slots_in(&self, wanted: u32) -> impl Iterator<Item = u64> {
        (0..SLOT_COUNT).filter(move |index| self.words.u32(SLOT_STATES + 4 * index).load(SeqCst) == wanted)
    }

    /// Whether so many samples are queued that the last one has rung the doorbell.
    pub fn is_queue_filling(&self) -> bool {
        self.slots_in(mailbox::READY).any(|index| index >= self.get(RINGING_SLOT))
    }

    pub(super) fn is_sample_being_queued(&self) -> bool {
        self.slots_in(mailbox::CLAIMED).next().is_some()
    }

    pub fn queued_count(&self) -> u64 {
        self.get(QUEUED_COUNT)
    }

    /// The part of `waited` that queued samples took.
    pub fn spent_on_queueing(&self) -> Duration {
        Duration::from_nanos(self.get(QUEUED_NS))
    }
}

impl<'a> Queue<'a> {
    pub fn new(channel: &'a Channel) -> Self {
        Self { channel, known_code: FxHashMap::default(), largest: 0, has_variates: false }
    }

    fn set(&self, offset: u64, value: u64) {
        self.channel.words.u64(offset).store(value, SeqCst);
    }

    /// It closes by itself once the loader has been at work more often than this.
    pub fn open(&mut self, loader_events: u64, chain: Option<&FrameChain>) {
        if !std::mem::replace(&mut self.has_variates, true) {
            (0..VARIATE_COUNT).for_each(|number| self.draw_variate(number));
            self.use_slots(RESIDENT_BYTES / slot::SIZE);
        }
        for (&byte, offset) in chain.iter().flat_map(|chain| &chain.0).zip(FRAME_CHAIN..) {
            self.channel.words.u8(offset).store(byte, Relaxed);
        }
        self.set(QUEUE_OPEN, loader_events.wrapping_add(1));
    }

    pub fn close(&self) {
        self.set(QUEUE_OPEN, 0);
    }

    fn use_slots(&self, count: u64) {
        let count = count.min(SLOT_COUNT);
        self.set(USABLE_SLOTS, count);
        self.set(RINGING_SLOT, count * 3 / 4);
    }

    fn draw_variate(&self, number: u64) {
        let variate = -(1.0 - fastrand::f64()).ln() * f64::from(1 << VARIATE_SHIFT);
        self.channel.words.u32(VARIATES + 4 * (number % VARIATE_COUNT)).store(variate.round() as u32, Relaxed);
    }

    /// It replaces that of any other thread with the same row of streams. `None` takes it away.
    pub fn set_permit(&self, stream: SampleStream, given: Option<Permit>) {
        let at = PERMITS + u64::from(stream.0) / state::COLUMNS * permit::SIZE;
        self.set(at + permit::THREAD_POINTER, 0);
        if let Some(Permit { thread_pointer, tid, stack_top, thread_state, needs_own_code }) = given {
            self.channel.words.u32(at + permit::TID).store(tid, SeqCst);
            self.channel.words.u32(at + permit::NEEDS_OWN_CODE).store(needs_own_code.into(), SeqCst);
            self.set(at + permit::STACK_TOP, stack_top);
            self.set(at + permit::THREAD_STATE, thread_state);
            self.set(at + permit::THREAD_POINTER, thread_pointer);
        }
    }

    /// `None` has the stream's samples wait.
    pub fn set_mean(&self, stream: SampleStream, mean: Option<u64>) {
        self.set(MEANS + 8 * u64::from(stream.0), mean.filter(|&mean| mean < LARGEST_MEAN).unwrap_or(0));
    }

    /// Tells the probes that this code object has been read. `is_own` is asked only if that is news.
    pub fn add_known_code(&mut self, address: u64, identity: CodeIdentity, is_own: impl FnOnce() -> bool) {
        let hash = address.wrapping_mul(TABLE_HASH);
        let fingerprint = identity.0.iter().fold(hash, |sum, word| (sum ^ word).wrapping_mul(TABLE_HASH));
        let first = hash >> (64 - KNOWN_CODE_BITS);
        let with = |wanted: Option<&u64>| [first, first ^ 1].into_iter().find(|it| self.known_code.get(it) == wanted);
        let place = with(Some(&address)).or_else(|| with(None)).unwrap_or_else(|| first ^ fastrand::u64(..2));
        self.known_code.insert(place, address);
        if self.channel.get(KNOWN_CODE + 8 * place) ^ fingerprint > 1 {
            self.set(KNOWN_CODE + 8 * place, fingerprint ^ u64::from(is_own()));
        }
    }

    pub fn forget_known_code(&mut self) {
        for place in std::mem::take(&mut self.known_code).into_keys() {
            self.set(KNOWN_CODE + 8 * place, 0);
        }
    }

    /// Empties the slots. Each sample comes after the frees that were before it, and is `None` if it is nonsense.
    pub fn take(&mut self) -> Vec<(FreedList, Option<QueuedSample>)> {
        let channel = self.channel;
        let start = |index: u64| SLOTS + index * slot::SIZE;
        let number = |index: u64| channel.get(start(index) + slot::NUMBER);
        let mut ready: Vec<(u64, u64)> = channel.slots_in(mailbox::READY).map(|it| (number(it), it)).collect();
        ready.sort_unstable();
        let mut taken = Vec::new();
        for (number, index) in ready {
            taken.push((FreedList(channel.get(start(index) + slot::FREED_BEFORE) as u32), self.read(start(index))));
            self.draw_variate(number);
            channel.words.u32(SLOT_STATES + 4 * index).store(mailbox::FREE, SeqCst);
        }
        taken
    }

    fn read(&mut self, at: u64) -> Option<QueuedSample> {
        let channel = self.channel;
        let call = channel.read(Mailbox(at)).filter(|call| !call.kind.is_mapping())?;
        let Purpose::Sample(stream) = call.purpose else { return None };
        let mut used = slot::DATA;
        let mut copies = |list: u64, count: u64, most: u64| {
            let count = Some(channel.get(at + count)).filter(|&count| count <= most)?;
            let copy = |index: u64| {
                let [start, length] = [0, 8].map(|field| channel.get(at + list + 16 * index + field));
                let from = used;
                used = used.checked_add(length).filter(|&end| end <= slot::DATA_END)?;
                Some(Snapshot { start, bytes: channel.words.copy(at + from, length as usize) })
            };
            (0..count).map(copy).collect::<Option<Vec<_>>>()
        };
        let mut pieces = copies(slot::PIECES, slot::PIECE_COUNT, slot::MOST_PIECES)?.into_iter();
        let codes = copies(slot::CODES, slot::CODE_COUNT, slot::MOST_FRAMES)?;
        if used > self.largest {
            self.largest = used.next_multiple_of(ALIGNMENT);
            self.use_slots(RESIDENT_BYTES / self.largest);
        }
        let stack = pieces.next()?;
        let state = pieces.as_slice().first().map(|state| state.start);
        Some(QueuedSample {
            stream,
            address: call.address?,
            entry: TableEntry(channel.get(at + slot::ENTRY)),
            next_mean: channel.get(at + mailbox::NEXT_COUNTDOWN).clamp(1, LARGEST_MEAN),
            // What was copied along with a frame may end inside a code object, so those come first.
            python: state.map(|state| (state, codes.into_iter().chain(pieces).collect())),
            stack,
            call,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::ProbeKind;
    use proptest::prelude::*;

    const STATE: u64 = 0x1000;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_scribbled_slot_gives_no_more_than_it_holds(
            scribbles in prop::collection::vec(
                (slot::NUMBER / 8..slot::PIECES / 8 + 8, prop_oneof![0..4u64, 0..40_000u64, any::<u64>()]),
                0..12,
            ),
        ) {
            let file = tempfile::tempfile().unwrap();
            file.set_len(SIZE).unwrap();
            let channel = Channel::new(file, STATE).unwrap();
            let last = SLOTS + (SLOT_COUNT - 1) * slot::SIZE;
            let mut queue = Queue::new(&channel);
            channel.words.u32(last + mailbox::PROBE).store(ProbeKind::Malloc.resume() as u32, SeqCst);
            queue.set(last + mailbox::COUNTDOWN_ADDRESS, STATE + state::ROWS);
            for field in [mailbox::ADDRESS, mailbox::REQUESTED] {
                queue.set(last + field, 64);
            }
            queue.set(last + slot::PIECE_COUNT, 1);
            let is_whole = scribbles.is_empty();
            for (word, value) in scribbles {
                queue.set(last + 8 * word, value);
            }
            channel.words.u32(SLOT_STATES + 4 * (SLOT_COUNT - 1)).store(mailbox::READY, SeqCst);

            let (_, sample) = queue.take().pop().unwrap();
            prop_assert!(sample.is_some() || !is_whole);
            if let Some(QueuedSample { stack, python, .. }) = sample {
                let copies = python.into_iter().flat_map(|(_, copies)| copies).chain([stack]);
                prop_assert!(copies.map(|copy| copy.bytes.len() as u64).sum::<u64>() < slot::SIZE);
            }
            prop_assert!(queue.take().is_empty());
        }
    }
}
