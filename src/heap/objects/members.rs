//! The attributes and entries of single objects, for a walk that needs no graph of the whole heap.

use super::containers::Keys;
use super::header::{self, reference_count};
use super::object::{HEAD, Object};
use super::references::{Label, Reference, Strength};
use super::types::{Shape, Type};
use crate::pyframes::layout::Layout;
use crate::pyframes::layout::fixed::WORD;
use crate::pyframes::read_string;
use crate::remote::Memory;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::rc::Rc;

const MOST_ATTRIBUTES: u64 = 64;

pub struct MemberReader<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
    types: RefCell<FxHashMap<u64, Option<Rc<Type>>>>,
}

pub struct Member {
    /// An attribute's name, a key that is a string, or an index. Otherwise it is empty.
    pub name: String,
    pub object: u64,
}

impl<'a, M: Memory> MemberReader<'a, M> {
    pub fn new(memory: &'a M, layout: &'a Layout) -> Self {
        Self { memory, layout, types: RefCell::default() }
    }

    /// `None` if there is no live object at this address.
    pub fn class_of(&self, object: u64) -> Option<Rc<Type>> {
        reference_count(self.layout, &self.memory.read_up_to(object, header::LONGEST))?;
        self.class_at(self.memory.peek(object, self.layout.object_type))
    }

    /// The class that is itself at this address.
    pub fn class_at(&self, address: u64) -> Option<Rc<Type>> {
        let read = || Type::read(self.memory, self.layout, address).map(Rc::new);
        self.types.borrow_mut().entry(address).or_insert_with(read).clone()
    }

    pub fn shape_of(&self, object: u64) -> Option<Shape> {
        Some(self.class_of(object)?.shape)
    }

    /// From each of its tables, no more than the first `most`.
    pub fn references(&self, address: u64, most: u64) -> Vec<Reference> {
        let Some(class) = self.class_of(address) else { return Vec::new() };
        let Some(start) = address.checked_sub(class.lead) else { return Vec::new() };
        let bytes = self.memory.read_up_to(start, HEAD);
        let (lead, head) = bytes.split_at(bytes.len().min(class.lead as usize));
        let object = Object { layout: self.layout, class: &class, address, lead, head, block_end: None };
        let mut found = Vec::new();
        object.each_span(self.memory, |span, _| found.extend(span.first(most).read(self.memory)));
        found
    }

    /// An instance's attributes, a container's entries or a cell's contents.
    pub fn members(&self, object: u64, most: u64) -> Vec<Member> {
        let (memory, layout) = (self.memory, self.layout);
        let Some(class) = self.class_of(object) else { return Vec::new() };
        let mut found = Vec::new();
        for reference in self.references(object, most).into_iter().filter(|it| it.strength == Strength::Strong) {
            let key_in = |keys, index| self.text(Keys::key(memory, layout, keys, index).unwrap_or(0));
            let name = match reference.label {
                Label::Dict if class.shape != Shape::Dict && self.shape_of(reference.target) == Some(Shape::Dict) => {
                    found.extend(self.members(reference.target, most));
                    continue;
                }
                Label::Attribute(index) => key_in(Keys::of_class(memory, layout, class.address), index),
                Label::ValueOfSharedKey { keys, index } => key_in(keys, index),
                Label::Value => self.text(memory.peek(reference.slot - WORD, 0)),
                Label::Index(index) => index.to_string(),
                Label::CellContents => String::new(),
                _ => continue,
            };
            found.push(Member { name, object: reference.target });
        }
        found
    }

    pub fn attribute(&self, object: u64, name: &str) -> Option<u64> {
        self.members(object, MOST_ATTRIBUTES).into_iter().find(|it| it.name == name).map(|it| it.object)
    }

    /// Empty for anything but a string.
    pub fn text(&self, object: u64) -> String {
        let is_text = self.shape_of(object) == Some(Shape::Str);
        is_text.then(|| read_string(self.memory, self.layout, object)).flatten().unwrap_or_default()
    }
}
