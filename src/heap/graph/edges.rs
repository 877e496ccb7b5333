//! The second reading: which block points to which. What is known to be stale or weak is left out.

use super::classify::LARGEST_READ_AHEAD;
use super::{BlockKind, Graph, NO_SLOT};
use crate::arch::SMALLEST_PAGE;
use crate::heap::allocators::foreign::interpreter_states;
use crate::heap::blocks::{BlockFormat, BlockId, Run};
use crate::heap::objects::{Contents, Form, HEAD, Keys, Object, ObjectPart, Span, Strength, locals, tensors};
use crate::pyframes::layout::fixed::{WORD, keys};
use crate::remote::Memory;
use crate::remote::memory::Window;
use crate::remote::memory::non_faulting::NonFaultingReader;
use crate::remote::memory::words;
use crate::torch::{Class, TensorStorage};
use std::io;
use std::ops::Range;

/// An unknown block above this size is most likely data, and is only scanned if a few samples of it have a pointer.
const LARGEST_ALWAYS_SCANNED: u64 = 64 << 10;
const SAMPLES: u64 = 8;
const SAMPLE_SIZE: usize = 1024;
/// Beyond this many in a row, further pointers to one block say nothing new, as in `[row] * 10_000_000`.
const MOST_REPEATS: usize = 16;
/// A larger tensor is of a subclass, whose own fields may be pointers too.
const LARGEST_PLAIN_TENSOR: u64 = 256;

/// Reads the block whose edges are being added.
struct BlockReader<'a> {
    window: Window<'a, NonFaultingReader<'a>>,
    /// How far it is worth reading ahead.
    horizon: u64,
    /// Where the block starts.
    start: u64,
}

/// Which word of the block at `start` is at this address, or [`NO_SLOT`] if that is too far.
#[inline]
fn slot_number(start: u64, address: u64) -> u16 {
    (address.wrapping_sub(start) / WORD).min(NO_SLOT.into()) as u16
}

fn is_object(kind: BlockKind) -> bool {
    matches!(kind, BlockKind::Object(_))
}

fn is_anything(_: BlockKind) -> bool {
    true
}

fn horizon_for(run: &Run) -> u64 {
    match run.format {
        _ if run.is_foreign() => (run.start + 1).next_multiple_of(SMALLEST_PAGE),
        BlockFormat::Bare => run.end(),
        BlockFormat::Chunk if run.stride < LARGEST_READ_AHEAD => u64::MAX,
        BlockFormat::Chunk | BlockFormat::MappedChunk => 0,
    }
}

impl Graph<'_> {
    pub(super) fn link_all(&mut self) -> io::Result<()> {
        let mut reader = BlockReader { window: Window::new(self.reader(), self.cancellation), horizon: 0, start: 0 };
        self.memory.forget();
        if self.discovers {
            self.discover_roots(&mut reader.window);
        }
        // Discovery adds runs as this goes.
        let mut index = 0;
        while let Some(&run) = self.blocks.runs.get(index)
            && !self.cancellation.is_set()
        {
            self.share_room()?;
            reader.horizon = horizon_for(&run);
            for id in run.ids() {
                self.starts.push(self.targets.len() as u32);
                self.link(&mut reader, &run, id);
            }
            index += 1;
        }
        self.starts.push(self.targets.len() as u32);
        self.targets.shrink_to_fit();
        self.slots.shrink_to_fit();
        self.cancellation.check()?;
        self.share_room()
    }

    /// Finds the foreign objects that frames and the interpreter point to. The others are found through those.
    fn discover_roots(&mut self, window: &mut Window<NonFaultingReader>) {
        let memory = self.reader();
        for frame in locals::running_frames(memory, self.runtime) {
            for local in locals::of_frame(memory, self.layout(), &frame) {
                self.discover(locals::target_at(memory, local.slot));
            }
        }
        for range in self.runtime.module.data_ranges().chain(interpreter_states(memory, self.runtime)) {
            window.scan(range, &memory.footprint.present, |_, pointer| {
                self.discover(pointer);
            });
        }
    }

    fn link(&mut self, reader: &mut BlockReader, run: &Run, id: BlockId) {
        let block = run.usable(id);
        reader.start = block.start;
        // Where Python's own data starts.
        let start = (block.start + self.padding_in(run)).min(block.end);
        match self.kind(id) {
            BlockKind::Free | BlockKind::Bytes | BlockKind::ArrayData | BlockKind::TensorData => {}
            BlockKind::Object(index) if self.types[index.get()].refers_to_nothing() => {}
            BlockKind::Object(index) => self.link_object(reader, index.get(), start..block.end),
            BlockKind::Items(count) => {
                let items = Span::of_entries(start, count.get() as u64, Form::Items);
                self.scan(reader, &items.up_to(block.end), is_object);
            }
            BlockKind::Keys => {
                let header = reader.window.get(start..block.end.min(start + keys::LONGEST_HEADER), reader.horizon);
                if let Some(keys) = Keys::parse(self.layout(), header) {
                    self.scan(reader, &keys.entries_at(start).up_to(block.end), is_object);
                }
            }
            BlockKind::SetEntries => self.scan(reader, &Span::new(start..block.end, Form::SetEntries), is_object),
            BlockKind::Table => self.scan(reader, &Span::unknown(block), is_object),
            BlockKind::Torch(Class::Storage) => {
                if let Some(storage) = TensorStorage::read(self.memory, block.start).filter(TensorStorage::is_on_host) {
                    self.add_edge(NO_SLOT, storage.data, |kind| kind.is_data() || is_object(kind));
                }
            }
            BlockKind::Torch(Class::Tensor) if block.end - block.start < LARGEST_PLAIN_TENSOR => {
                self.scan(reader, &tensors::of_tensor(block.start).up_to(block.end), is_anything);
            }
            BlockKind::Torch(Class::GradientInfo) => {
                self.scan(reader, &tensors::of_gradient_info(self.memory, block.start, block.end), is_anything);
            }
            BlockKind::Raw if !self.may_hold_pointers(&block) => {}
            BlockKind::Raw | BlockKind::Torch(_) => {
                self.scan(reader, &Span::unknown(block), |kind| !kind.is_storage() && kind != BlockKind::TensorData);
            }
        }
    }

    fn may_hold_pointers(&self, block: &Range<u64>) -> bool {
        let size = block.end - block.start;
        if size <= LARGEST_ALWAYS_SCANNED {
            return true;
        }
        let distance = size / SAMPLES / WORD * WORD;
        let has_pointer = |at: u64| {
            self.footprint().present.contains(at)
                && words(&self.reader().read_up_to(at, SAMPLE_SIZE)).any(|value| self.resolve(value).is_some())
        };
        (0..SAMPLES).any(|number| has_pointer(block.start + distance * number))
    }

    fn link_object(&mut self, reader: &mut BlockReader, type_index: usize, block: Range<u64>) {
        let (memory, layout) = (self.memory, self.layout());
        let class = self.types[type_index].clone();
        // The window may move on during the walk, so the head is copied out of it.
        let mut head = [0; HEAD];
        let bytes = reader.window.get(block.start..block.end.min(block.start + HEAD as u64), reader.horizon);
        let head = &mut head[..bytes.len()];
        head.copy_from_slice(bytes);
        Object::in_block(layout, &class, block, head).each_part(memory, |part| match part {
            ObjectPart::Span(span) => self.scan(reader, &span, is_anything),
            // Its own entries are scanned when its block's turn comes.
            ObjectPart::Storage(storage) => {
                let slot = storage.slot.map_or(NO_SLOT, |slot| slot_number(reader.start, slot));
                self.add_edge(slot, storage.address, is_anything);
                // But only the deque knows which entries of its blocks are in use.
                if let Contents::DequeBlock { .. } = storage.contents
                    && !self.cancellation.is_set()
                    && let Some(entries) = storage.entries(memory, layout)
                {
                    for reference in entries.read(memory) {
                        self.add_edge(NO_SLOT, reference.target, is_object);
                    }
                }
            }
        });
    }

    /// Adds an edge for each reference in a span of the current block, if it leads to a kind that `accepts` allows.
    #[inline]
    fn scan(&mut self, reader: &mut BlockReader, span: &Span, accepts: impl Fn(BlockKind) -> bool + Copy) {
        if span.range.is_empty() {
            return;
        }
        let start = reader.start;
        let present = &self.footprint().present;
        let mut visit = |slot: u64, value: u64| {
            if span.reference(slot, value).is_some_and(|reference| reference.strength != Strength::Weak) {
                self.add_edge(slot_number(start, slot), value, accepts);
            }
        };
        // Its allocator has written beside its start, so a block that has no page there is newer than the count of pages.
        let length = span.range.end - span.range.start;
        if length > SMALLEST_PAGE && (length > LARGEST_ALWAYS_SCANNED || present.contains(start)) {
            return reader.window.scan(span.range.clone(), present, visit);
        }
        let mut slot = span.range.start;
        for value in words(reader.window.get(span.range.clone(), reader.horizon)) {
            visit(slot, value);
            slot += WORD;
        }
    }

    #[inline]
    fn is_repeated(&self, target: BlockId) -> bool {
        let own = &self.targets[self.starts.last().map_or(0, |&start| start as usize)..];
        own.last_chunk::<MOST_REPEATS>().is_some_and(|last| last.iter().all(|&other| other == target))
    }

    #[inline]
    fn add_edge(&mut self, slot: u16, pointer: u64, accepts: impl Fn(BlockKind) -> bool) {
        if !self.may_be_address(pointer) {
            return;
        }
        let mut target = self.resolve(pointer);
        if target.is_none() && self.discovers {
            // From 3.14 the lowest bit may be a tag.
            target = self.discover(pointer & !1);
        }
        let Some(target) = target else {
            return self.note_loose_pointer(self.starts.len() as BlockId - 1, slot, pointer);
        };
        if accepts(self.kind(target)) && self.targets.len() < self.most_edges && !self.is_repeated(target) {
            self.targets.push(target);
            self.slots.push(slot);
        }
    }
}
