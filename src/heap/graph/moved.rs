//! A last look at lists, dictionaries and sets. One that is growing, which is the one that matters, may have moved
//! its entries to a new block since the heap was first read.

use super::Graph;
use crate::heap::blocks::BlockId;
use crate::heap::objects::header::reference_count;
use crate::heap::objects::{Contents, Object, ObjectPart, Shape, Span, Storage};
use crate::pyframes::layout::fixed::{WORD, body};
use crate::remote::Memory;
use crate::remote::memory::Window;
use crate::remote::memory::ranges::Ranges;
use crate::remote::memory::word;
use crate::remote::procfs::maps;

const LARGEST_TABLE: u64 = 1 << 30;

impl Graph<'_> {
    /// Visits each such container with each object that it has now.
    pub fn each_moved_entry(&self, mut visit: impl FnMut(BlockId, BlockId)) {
        if self.is_unchanged() {
            return;
        }
        let layout = self.layout();
        let mut containers = Window::new(self.reader(), self.cancellation);
        // The new blocks may lie in memory that is newer than what we know to be resident.
        let mut tables = Window::new(&self.reader().modules.subject, self.cancellation);
        let head_size = layout.header() + body::LIST_END.max(body::DICT_END).max(body::SET_TABLE + WORD);
        // A container that is freed while it is read may seem to have any size.
        let mut bytes_left = self.footprint().anonymous.total();
        for run in self.cancellation.cut(&self.blocks.runs) {
            for id in run.ids() {
                let Some(class) = self.type_of(id) else { continue };
                if !matches!(class.shape, Shape::List | Shape::Dict | Shape::Set) {
                    continue;
                }
                let address = self.address_in(run, id);
                let head = containers.get(address..address + head_size, run.end());
                if word(head, layout.object_type) != class.address || reference_count(layout, head).is_none() {
                    continue;
                }
                let object = Object { layout, class, address, lead: &[], head, block_end: None };
                object.each_part(self.memory, |part| {
                    let ObjectPart::Storage(storage) = part else { return };
                    let Some(span) = self.entries_if_moved(id, &storage) else { return };
                    let Some(left) = bytes_left.checked_sub(span.range.end - span.range.start) else { return };
                    bytes_left = left;
                    let readable = Ranges::from_iter([span.range.clone()]).without(&self.footprint().swapped);
                    tables.scan(span.range.clone(), &readable, |slot, value| {
                        if span.reference(slot, value).is_some()
                            && let Some(entry) = self.resolve(value)
                            && self.type_of(entry).is_some()
                        {
                            visit(id, entry);
                        }
                    });
                });
            }
        }
    }

    /// `None` if the graph has this storage of the container already.
    fn entries_if_moved(&self, container: BlockId, storage: &Storage) -> Option<Span> {
        let can_grow = matches!(
            storage.contents,
            Contents::ListItems { .. } | Contents::DictKeys { .. } | Contents::SetEntries { .. }
        );
        let is_known = |(block, _)| self.kind(block).is_storage() && self.edges(container).contains(&block);
        if !can_grow
            || self.statics.contains(storage.address)
            || self.blocks.find(storage.address).is_some_and(is_known)
        {
            return None;
        }
        // Reading a page of a file or of shared memory could bring it in.
        if maps::find(&self.footprint().mappings, storage.address).is_some_and(|mapping| !mapping.is_anonymous()) {
            return None;
        }
        let subject = &self.reader().modules.subject;
        let span = storage.entries(subject, self.layout())?;
        // If the container has moved on, what was just read there is another block's.
        let is_current = storage.slot.is_none_or(|slot| subject.peek(slot, 0) == storage.address);
        is_current.then(|| span.up_to(span.range.start + LARGEST_TABLE))
    }
}
