//! Reads one object as it is now, whether or not it existed when the heap was read.

use super::{BlockKind, Graph};
use crate::heap::objects::header::reference_count;
use crate::heap::objects::{Contents, Form, HEAD, Label, Object, ObjectPart, Shape, Span, Strength, Type, tensors};
use crate::pyframes::layout::fixed::WORD;
use crate::remote::Memory;
use crate::remote::memory::{read_in_stretches, word};
use crate::torch::{Class, TensorStorage};

/// Of a list's or a tuple's items, and of anything else, only this many are followed one by one.
const MOST_ITEMS: u64 = 32;
const MOST_ENTRIES: u64 = 1024;
/// No container is taken to be longer.
const LONGEST_CONTAINER: u64 = 1 << 24;
/// The gradient, the node that made the tensor, and the one that accumulates its gradient.
const GRADIENT_INFO_POINTERS: u64 = 3;
/// A node's list of the next nodes is found within this many bytes.
const NODE_HEAD: usize = 160;

/// Also reads what has been mapped since the graph was read.
pub struct LiveObjectReader<'g, 'a>(pub &'g Graph<'a>);

/// What a word must lead to, to count as a pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expected {
    Object,
    ObjectOrTensor,
    Torch,
    Node,
}

pub struct Link {
    /// The block that has the pointer, if that is not the object's own.
    pub table: Option<u64>,
    pub slot: u64,
    pub to: u64,
    pub expected: Expected,
}

/// The data of an array, a tensor or a string.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Buffer {
    pub address: u64,
    pub size: u64,
    pub kind: BlockKind,
}

pub struct LiveObject {
    pub kind: BlockKind,
    pub links: Vec<Link>,
    pub buffer: Option<Buffer>,
    /// Where a container has its entries, if they are too many to follow one by one.
    pub many_entries: Option<Span>,
}

impl Memory for LiveObjectReader<'_, '_> {
    fn read_some(&self, at: u64, into: &mut [u8]) -> usize {
        let reader = self.0.reader();
        let mappings = &reader.footprint.mappings;
        // A block may start in what was mapped then, and end in what the heap has gained since.
        read_in_stretches(at, into, |at, into| {
            let next = mappings.get(mappings.partition_point(|mapping| mapping.range.end <= at));
            match next.map_or(u64::MAX, |mapping| mapping.range.start.saturating_sub(at)) {
                0 => reader.read_some(at, into),
                gap => {
                    let length = gap.min(into.len() as u64) as usize;
                    reader.modules.subject.read(at, &mut into[..length])
                }
            }
        })
    }
}

impl LiveObjectReader<'_, '_> {
    /// `None` for what is not expected there, and for objects such as classes, which hold no data of a variable's.
    pub fn read(&self, address: u64, expected: Expected) -> Option<LiveObject> {
        self.read_with_head(address, expected, &self.head(address))
    }

    pub fn head(&self, address: u64) -> Vec<u8> {
        self.read_up_to(address, HEAD)
    }

    /// The same, with the first bytes at `address` read already.
    pub fn read_with_head(&self, address: u64, expected: Expected, head: &[u8]) -> Option<LiveObject> {
        let graph = self.0;
        if matches!(expected, Expected::Object | Expected::ObjectOrTensor)
            && reference_count(graph.layout(), head).is_some()
            && let Some(&Some(index)) = graph.known_types.get(&word(head, graph.layout().object_type))
        {
            return self.python_object(address, BlockKind::Object(index), &graph.types[index.get()], head);
        }
        let class = graph.class_with(word(head, 0))?;
        let is_expected = match expected {
            Expected::Object => false,
            Expected::ObjectOrTensor => class == Class::Tensor,
            Expected::Torch => true,
            Expected::Node => class == Class::Node,
        };
        is_expected.then(|| self.torch_object(address, class, head))
    }

    /// The references that may lead to a variable's data. Keys seldom do.
    fn links(&self, span: &Span, table: Option<u64>, expected: Expected) -> Vec<Link> {
        let mut links = Vec::new();
        for reference in span.read(self) {
            let to = reference.target;
            let may_be_block =
                to < crate::arch::ADDRESS_LIMIT && to.is_multiple_of(WORD) && !self.0.statics.contains(to);
            if may_be_block && reference.strength != Strength::Weak && reference.label != Label::Key {
                links.push(Link { table, slot: reference.slot, to, expected });
            }
        }
        links
    }

    fn torch_object(&self, address: u64, class: Class, head: &[u8]) -> LiveObject {
        let mut found =
            LiveObject { kind: BlockKind::Torch(class), links: Vec::new(), buffer: None, many_entries: None };
        match class {
            Class::Storage => {
                if let Some(storage) = TensorStorage::read(self, address).filter(TensorStorage::is_on_host) {
                    found.buffer =
                        Some(Buffer { address: storage.data, size: storage.bytes, kind: BlockKind::TensorData });
                }
            }
            Class::Tensor => found.links = self.links(&tensors::of_tensor(address), None, Expected::Torch),
            Class::GradientInfo => {
                let span = tensors::of_gradient_info(self, address, u64::MAX).first(GRADIENT_INFO_POINTERS);
                found.links = self.links(&span, None, Expected::Torch);
            }
            Class::Node => {
                if let Some(span) = tensors::next_nodes(&head[..head.len().min(NODE_HEAD)]) {
                    found.links = self.links(&span, None, Expected::Node);
                }
            }
        }
        found
    }

    fn python_object(&self, address: u64, kind: BlockKind, class: &Type, head: &[u8]) -> Option<LiveObject> {
        let layout = self.0.layout();
        let mut found = LiveObject { kind, links: Vec::new(), buffer: None, many_entries: None };
        match class.shape {
            Shape::Str | Shape::Bytes => {
                found.buffer = Some(Buffer { address, size: class.size_of(layout, head), kind });
                return Some(found);
            }
            Shape::List | Shape::Tuple | Shape::Dict | Shape::Cell | Shape::Array => {}
            Shape::TorchModule | Shape::Other => {}
            _ => return None,
        }
        let lead_size = if class.has_managed_dict() { class.lead } else { 0 };
        let lead = self.read_up_to(address - lead_size, lead_size as usize);
        let object = Object { layout, class, address, lead: &lead, head, block_end: None };
        object.each_part(self, |part| match part {
            // Those of an array are its shape and its type.
            ObjectPart::Span(Span { form: Form::Fields { .. }, .. }) if class.shape == Shape::Array => {}
            ObjectPart::Span(span) => self.add_span(&mut found, &object, span, None),
            ObjectPart::Storage(storage) => {
                if let Contents::ArrayData(_) = storage.contents {
                    let size = storage.size(self, layout);
                    found.buffer = Some(Buffer { address: storage.address, size, kind: BlockKind::ArrayData });
                } else if let Some(span) = storage.entries(self, layout) {
                    self.add_span(&mut found, &object, span, Some(storage.address));
                }
            }
        });
        Some(found)
    }

    fn add_span(&self, found: &mut LiveObject, object: &Object, span: Span, table: Option<u64>) {
        let (most, expected) = match span.form {
            Form::Items => (MOST_ITEMS, Expected::Object),
            // A tensor's Python object points to the C++ one.
            Form::Fields { .. } => (MOST_ENTRIES, Expected::ObjectOrTensor),
            _ => (MOST_ENTRIES, Expected::Object),
        };
        found.links.extend(self.links(&span.first(most), table, expected));
        if matches!(span.form, Form::Items | Form::DictEntries { .. })
            && (MOST_ITEMS..LONGEST_CONTAINER).contains(&object.length())
        {
            // A dictionary's removed entries are among them, but a damaged table must not make them endless.
            found.many_entries = Some(span.first(2 * object.length()));
        }
    }
}
