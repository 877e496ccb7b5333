//! The walk over one object's references. It allocates nothing, and for most objects reads nothing beyond their head.

use super::arrays::{self, Array};
use super::containers::each_deque_block;
use super::references::{Form, Label, Span, Strength};
use super::storage::{Contents, Storage};
use super::types::{Shape, Type};
use crate::pyframes::layout::fixed::{WORD, body, free_threaded, lead, set, values};
use crate::pyframes::layout::{AttributeStorage, Layout};
use crate::remote::Memory;
use crate::remote::memory::word;
use std::ops::Range;

/// This many bytes from the start of an object's block are enough for the walk.
pub const HEAD: usize = 192;

/// An object, with a copy of its first bytes.
pub struct Object<'a> {
    pub layout: &'a Layout,
    pub class: &'a Type,
    pub address: u64,
    /// What comes before the object in its block. Without it, attribute values in a block of their own are not found.
    pub lead: &'a [u8],
    /// From `address` on.
    pub head: &'a [u8],
    /// The end of its block. Without it, the end of a frame or a generator is a guess.
    pub block_end: Option<u64>,
}

pub enum ObjectPart {
    /// References in the object's own block.
    Span(Span),
    /// Another block, which may have more.
    Storage(Storage),
}

impl<'a> Object<'a> {
    /// `block` is without any padding of the debugging hooks, and `bytes` is a copy of its start.
    #[inline]
    pub fn in_block(layout: &'a Layout, class: &'a Type, block: Range<u64>, bytes: &'a [u8]) -> Self {
        let (lead, head) = bytes.split_at(bytes.len().min(class.lead as usize));
        Self { layout, class, address: block.start + class.lead, lead, head, block_end: Some(block.end) }
    }

    /// Visits all that may hold references, in the order of the object's words. Words that are known to be numbers or
    /// stale are left out, and so is the pointer to its type.
    pub fn each_part(&self, memory: &impl Memory, mut visit: impl FnMut(ObjectPart)) {
        if self.class.refers_to_nothing() {
            return;
        }
        let walk = &mut Walk { object: self, visit: &mut visit };
        if self.class.has_managed_dict() {
            walk.preheader();
        }
        let known_end = walk.built_in_fields(memory);
        walk.unknown_fields(self.slot(known_end)..self.fields_end());
        if self.class.has_inline_values() {
            walk.inline_values();
        }
    }

    /// Visits each span of its references, with the address of the storage that the span is in, if any.
    pub fn each_span(&self, memory: &impl Memory, mut visit: impl FnMut(Span, Option<u64>)) {
        self.each_part(memory, |part| match part {
            ObjectPart::Span(span) => visit(span, None),
            ObjectPart::Storage(storage) => {
                if let Some(span) = storage.entries(memory, self.layout) {
                    visit(span, Some(storage.address));
                }
            }
        });
    }

    /// What the object calls the pointer at `slot`, which may be in its storage.
    pub fn label_at(&self, memory: &impl Memory, slot: u64) -> Option<Label> {
        let mut found = None;
        self.each_span(memory, |span, _| {
            if found.is_none() && span.range.contains(&slot) {
                found = span.describe(slot);
            }
        });
        found.map(|(label, _)| label)
    }

    /// The number of entries, for a list, a tuple or a dictionary.
    pub fn length(&self) -> u64 {
        self.field(body::SIZE)
    }

    /// Whether it is on the cycle collector's lists.
    pub fn is_tracked(&self) -> bool {
        if self.layout.free_threaded {
            word(self.head, free_threaded::COLLECTOR_BITS) as u8 & free_threaded::IS_TRACKED != 0
        } else {
            self.class.has_gc() && word(self.lead, self.class.lead - lead::COLLECTOR_LINKS) != 0
        }
    }

    /// For an array that is a view: its base, and the bytes that it shows of that.
    pub fn view(&self, memory: &impl Memory) -> Option<(u64, u64)> {
        if self.class.shape != Shape::Array {
            return None;
        }
        let array = Array::parse(self.body());
        if self.owns_data(memory, &array) { None } else { Some((array.base, array.bytes(memory, self.layout))) }
    }

    /// A capsule as its base hides the data from us, so the array is then taken as the owner.
    fn owns_data(&self, memory: &impl Memory, array: &Array) -> bool {
        array.owns_data || Type::is_capsule(memory, self.layout, memory.peek(array.base, self.layout.object_type))
    }

    fn body(&self) -> &[u8] {
        self.head.get(self.layout.header() as usize..).unwrap_or_default()
    }

    /// The word at this offset in the body.
    #[inline]
    fn field(&self, offset: u64) -> u64 {
        word(self.head, self.layout.header() + offset)
    }

    /// The address of that word.
    #[inline]
    fn slot(&self, offset: u64) -> u64 {
        self.address + self.layout.header() + offset
    }

    fn size(&self) -> u64 {
        self.class.size_of(self.layout, self.head)
    }

    fn fields_end(&self) -> u64 {
        match (self.class.shape, self.block_end) {
            (Shape::Frame, Some(end)) if self.is_running_frame(end) => self.slot(body::RUNNING_FRAME_END),
            (Shape::Frame | Shape::Generator, Some(end)) => end,
            // Its bytecode follows.
            (Shape::Code, _) => self.address + self.class.basic_size,
            _ if self.class.has_inline_values() => self.address + self.class.basic_size,
            // Such items are numbers, as in a compiled pattern, and may stop short of the size that its type gives.
            _ if (2..WORD).contains(&self.class.item_size) && self.class.dict_offset >= 0 => {
                self.address + self.class.basic_size
            }
            _ => self.address + self.size(),
        }
    }

    /// Its room for the frame's data is then unused, and has stale words.
    fn is_running_frame(&self, block_end: u64) -> bool {
        self.layout.body_frame_data.is_some_and(|data| !(self.address..block_end).contains(&self.field(data)))
    }

    /// The field that points to its dictionary.
    fn dict_slot(&self) -> Option<u64> {
        match self.class.dict_offset {
            _ if self.class.shape == Shape::Type => Some(self.slot(body::TYPE_DICT)),
            _ if self.class.has_managed_dict() => None,
            0 => None,
            // In an object of varying size it counts from the end.
            offset @ ..0 => (self.address + self.size().next_multiple_of(WORD)).checked_add_signed(offset),
            offset => self.address.checked_add_signed(offset),
        }
    }
}

struct Walk<'a, V> {
    object: &'a Object<'a>,
    visit: &'a mut V,
}

impl<V: FnMut(ObjectPart)> Walk<'_, V> {
    #[inline]
    fn span(&mut self, span: Span) {
        let span = span.up_to(self.object.block_end.unwrap_or(u64::MAX));
        if !span.range.is_empty() {
            (self.visit)(ObjectPart::Span(span));
        }
    }

    fn pointer(&mut self, slot: u64, label: Label, strength: Strength) {
        self.span(Span::new(slot..slot + WORD, Form::Each(label, strength)));
    }

    fn storage(&mut self, slot: Option<u64>, address: u64, contents: Contents) {
        if address != 0 {
            (self.visit)(ObjectPart::Storage(Storage { slot, address, contents }));
        }
    }

    /// The block that the field at this offset in the body points to.
    fn storage_in_field(&mut self, offset: u64, contents: Contents) {
        self.storage(Some(self.object.slot(offset)), self.object.field(offset), contents);
    }

    fn unknown_fields(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            let form = Form::Fields { object: self.object.address, dict_slot: self.object.dict_slot() };
            self.span(Span::new(range, form));
        }
    }

    fn preheader(&mut self) {
        let object = self.object;
        let start = object.address - object.class.lead;
        let (first_slot, dict_slot) = (start + lead::FIRST_WORD, start + lead::DICT);
        let values = Contents::AttributeValues { class: object.class.address };
        let dict_or_values = word(object.lead, lead::DICT);
        match object.layout.attributes {
            AttributeStorage::Dict => {}
            AttributeStorage::SeparateValues => {
                self.storage(Some(first_slot), word(object.lead, lead::FIRST_WORD), values);
                self.pointer(dict_slot, Label::Dict, Strength::Strong);
            }
            AttributeStorage::TaggedValues if dict_or_values & 1 == 1 => {
                self.pointer(first_slot, Label::WeakReferences, Strength::Weak);
                self.storage(Some(dict_slot), dict_or_values.wrapping_add(1), values);
            }
            AttributeStorage::TaggedValues | AttributeStorage::InlineValues => {
                self.pointer(first_slot, Label::WeakReferences, Strength::Weak);
                self.pointer(dict_slot, Label::Dict, Strength::Strong);
            }
        }
    }

    fn inline_values(&mut self) {
        let Object { layout, class, address, head, .. } = *self.object;
        let capacity = word(head, class.basic_size + values::CAPACITY) as u8;
        let are_stale = head.get((class.basic_size + values::IS_VALID) as usize) == Some(&0);
        let first = address + class.basic_size + layout.values_header;
        self.span(Span::of_entries(first, capacity.into(), Form::Attributes { are_stale }));
    }

    /// Visits the fields of the built-in type that the object derives from. Returns where in its body they end.
    fn built_in_fields(&mut self, memory: &impl Memory) -> u64 {
        let object = self.object;
        match object.class.shape {
            Shape::List => {
                let capacity = object.field(body::LIST_CAPACITY);
                self.storage_in_field(body::LIST_ITEMS, Contents::ListItems { length: object.length(), capacity });
                body::LIST_END
            }
            Shape::Tuple => {
                let items = Span::of_entries(object.slot(object.layout.body_tuple_items), object.length(), Form::Items);
                let end = items.range.end.saturating_sub(object.slot(0));
                self.span(items);
                end
            }
            Shape::Dict => {
                let are_shared = object.field(body::DICT_VALUES) != 0;
                self.storage_in_field(body::DICT_KEYS, Contents::DictKeys { are_shared });
                self.storage_in_field(body::DICT_VALUES, Contents::DictValues { keys: object.field(body::DICT_KEYS) });
                body::DICT_END
            }
            Shape::Set => {
                // The small table inside it is stale once it has a large one.
                let count = object.field(body::SET_MASK).saturating_add(1);
                if count > set::SMALL_TABLE_ENTRIES {
                    self.storage_in_field(body::SET_TABLE, Contents::SetEntries { count });
                } else {
                    self.span(Span::of_entries(object.slot(body::SET_SMALL_TABLE), count, Form::SetEntries));
                }
                self.pointer(object.slot(body::SET_WEAK_REFERENCES), Label::WeakReferences, Strength::Weak);
                body::SET_END
            }
            Shape::Deque => {
                each_deque_block(memory, object.body(), |block, in_use| {
                    self.storage(None, block, Contents::DequeBlock { in_use });
                });
                object.layout.body_deque_end
            }
            Shape::Cell => {
                self.pointer(object.slot(body::CELL_CONTENTS), Label::CellContents, Strength::Strong);
                body::CELL_CONTENTS + WORD
            }
            Shape::WeakReference => {
                let callback = Label::Field(object.layout.header() + body::WEAKREF_CALLBACK);
                self.pointer(object.slot(body::WEAKREF_OBJECT), Label::Referent, Strength::Weak);
                self.pointer(object.slot(body::WEAKREF_CALLBACK), callback, Strength::Strong);
                body::WEAKREF_END
            }
            Shape::ByteArray if object.layout.bytearray_has_own_buffer => {
                let size = object.field(body::BYTEARRAY_CAPACITY);
                self.storage_in_field(body::BYTEARRAY_DATA, Contents::Bytes { size });
                body::BYTEARRAY_DATA + WORD
            }
            Shape::MemoryMap => {
                self.storage_in_field(body::MMAP_DATA, Contents::Mapping { size: object.field(body::MMAP_SIZE) });
                body::MMAP_SIZE + WORD
            }
            Shape::Array => {
                let array = Array::parse(object.body());
                if object.owns_data(memory, &array) {
                    self.storage(Some(object.slot(arrays::DATA)), array.data, Contents::ArrayData(array));
                } else {
                    // A view holds its base, and only through that the data.
                    self.pointer(object.slot(arrays::DATA), Label::ViewedData, Strength::Weak);
                }
                self.unknown_fields(object.slot(arrays::DATA + WORD)..object.slot(arrays::BASE));
                self.pointer(object.slot(arrays::BASE), Label::Base, Strength::Strong);
                arrays::BASE + WORD
            }
            _ => 0,
        }
    }
}
