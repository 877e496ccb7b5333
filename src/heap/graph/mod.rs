//! All blocks, what each is, and which points to which.
//!
//! The heap is read twice from end to end, which is far quicker than following pointers: first to tell what each
//! block is, then for its pointers. Any word that leads to a block counts, so types that we have never heard of work.

mod afresh;
mod classify;
mod edges;
mod moved;

pub use afresh::{Afresh, Buffer, Expected, Link};

use super::blocks::{Blocks, Id, Run, Source};
use super::python::types::{Shape, Type};
use crate::pyframes::Runtime;
use crate::pyframes::layout::Layout;
use crate::recording::Part;
use crate::target::PAGE;
use crate::target::ranges::Ranges;
use crate::target::reader::{Gentle, Paged};
use crate::torch::Class;
use rustc_hash::FxHashMap;
use std::ops::Range;

const NO_SLOT: u16 = u16::MAX;

/// A number below 2²⁴, which keeps a `Kind` to four bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Small([u8; 3]);

impl Small {
    fn new(number: u64) -> Option<Self> {
        let [a, b, c, ..] = number.to_le_bytes();
        (number < 1 << 24).then_some(Self([a, b, c]))
    }

    pub fn get(self) -> usize {
        u32::from_le_bytes([self.0[0], self.0[1], self.0[2], 0]) as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Free,
    /// Nothing is known of it.
    Raw,
    /// With the index of its type.
    Object(Small),
    /// Starts with this many pointers to objects.
    Items(Small),
    /// Pointers to objects, among other things, all through.
    Table,
    Keys,
    /// An object's, with nothing in it to follow.
    Bytes,
    ArrayData,
    TensorData,
    Torch(Class),
}

impl Kind {
    /// Whether it is a part of the object that points to it.
    pub fn is_storage(self) -> bool {
        matches!(self, Self::Items(_) | Self::Table | Self::Keys | Self::Bytes)
    }

    pub fn is_data(self) -> bool {
        matches!(self, Self::ArrayData | Self::TensorData)
    }

    pub fn part(self) -> Option<Part> {
        match self {
            Self::ArrayData => Some(Part::ArrayData),
            Self::TensorData => Some(Part::TensorData),
            Self::Object(_) => Some(Part::PythonObjects),
            _ => self.is_storage().then_some(Part::PythonObjects),
        }
    }
}

pub struct Graph<'a> {
    pub memory: Paged<Gentle<'a>>,
    pub runtime: &'a Runtime,
    pub blocks: Blocks,
    pub kinds: Vec<Kind>,
    pub types: Vec<Type>,
    /// For an array that others are views of, their bytes.
    pub viewed: FxHashMap<Id, u64>,
    /// Objects on the cycle collector's lists.
    pub tracked: u64,
    /// The edges of block `n` are `targets[starts[n]..starts[n + 1]]`.
    starts: Vec<u32>,
    targets: Vec<Id>,
    /// For each edge, which word of its block held the pointer, or `NO_SLOT`.
    slots: Vec<u16>,
    statics: Ranges,
    /// Memory that no understood allocator hands out.
    foreign: Ranges,
    /// Objects may be there too, and are then found through pointers to them.
    discovers: bool,
    /// Python's debugging allocator puts this many bytes before every block.
    padding: u64,
    known_types: FxHashMap<u64, Option<Small>>,
    known_classes: FxHashMap<u64, Option<classify::Native>>,
}

impl<'a> Graph<'a> {
    /// `freed` are blocks that are not live after all.
    pub fn read(
        memory: Gentle<'a>,
        runtime: &'a Runtime,
        blocks: Blocks,
        freed: &[u64],
        foreign: Ranges,
        discovers: bool,
    ) -> Self {
        let mut kinds = vec![Kind::Raw; blocks.count as usize];
        freed.iter().filter_map(|&address| blocks.find(address)).for_each(|(id, _)| kinds[id as usize] = Kind::Free);
        let mut graph = Self {
            statics: super::regions::static_data(memory.modules),
            memory: Paged::new(memory),
            runtime,
            starts: Vec::with_capacity(kinds.len() + 1),
            blocks,
            kinds,
            types: Vec::new(),
            viewed: FxHashMap::default(),
            tracked: 0,
            targets: Vec::new(),
            slots: Vec::new(),
            foreign,
            discovers,
            padding: 0,
            known_types: FxHashMap::default(),
            known_classes: FxHashMap::default(),
        };
        graph.classify_all();
        graph.link_all();
        graph.memory.forget();
        graph
    }

    pub fn layout(&self) -> &'a Layout {
        &self.runtime.layout
    }

    pub fn kind(&self, id: Id) -> Kind {
        self.kinds[id as usize]
    }

    pub fn edges(&self, id: Id) -> &[Id] {
        &self.targets[self.starts[id as usize] as usize..self.starts[id as usize + 1] as usize]
    }

    /// Where the block had its pointers when it was read, as far as that is noted. A variable may have changed since.
    pub fn slots(&self, id: Id) -> impl Iterator<Item = (u64, Id)> {
        let (start, slots) = (self.blocks.usable(id).start, &self.slots[self.starts[id as usize] as usize..]);
        let noted = slots.iter().zip(self.edges(id)).filter(|(slot, _)| **slot != NO_SLOT);
        noted.map(move |(&slot, &to)| (start + 8 * u64::from(slot), to))
    }

    /// The end of a block that is too long for `slots`.
    pub fn beyond_slots(&self, id: Id) -> Range<u64> {
        let block = self.blocks.usable(id);
        block.end.min(block.start + 8 * u64::from(NO_SLOT))..block.end
    }

    pub fn type_of(&self, id: Id) -> Option<&Type> {
        self.type_by(self.kind(id))
    }

    pub fn type_by(&self, kind: Kind) -> Option<&Type> {
        if let Kind::Object(index) = kind { Some(&self.types[index.get()]) } else { None }
    }

    pub fn shape_of(&self, id: Id) -> Option<Shape> {
        self.type_of(id).map(|it| it.shape)
    }

    /// Where the object in a block starts, or else the block itself.
    pub fn address(&self, id: Id) -> u64 {
        self.address_in(self.blocks.run_of(id), id)
    }

    fn address_in(&self, run: &Run, id: Id) -> u64 {
        let padding = if run.source == Source::Foreign { 0 } else { self.padding };
        run.usable(id).start + self.type_of(id).map_or(0, |it| it.lead + padding)
    }

    /// The block that a pointer leads to, unless it points where no pointer to such a block would.
    #[inline]
    pub fn resolve(&self, pointer: u64) -> Option<Id> {
        let (id, offset) = self.blocks.find(pointer)?;
        let is_fitting = match self.kind(id) {
            Kind::Free => false,
            // From 3.14 the lowest bit may be a tag.
            Kind::Object(index) => {
                [0, self.padding].contains(&(offset & !1).wrapping_sub(self.types[index.get()].lead))
            }
            // Alignment, or a shared pointer's counts, may come first.
            kind => offset <= if kind.is_data() { PAGE } else { 64 },
        };
        is_fitting.then_some(id)
    }

    /// Each live block, with its resident bytes and its size.
    pub fn each_block(&self, mut visit: impl FnMut(Id, u64, u64)) {
        let present = &self.memory.memory.footprint.present;
        for run in &self.blocks.runs {
            for id in run.ids().filter(|&id| self.kind(id) != Kind::Free) {
                visit(id, if run.stride <= PAGE { run.stride } else { present.bytes_in(run.whole(id)) }, run.stride);
            }
        }
    }

    /// For each part of the account that objects tell apart: its bytes in glibc's heap, and where the rest is.
    pub fn parts(&self) -> [(Part, (u64, Ranges)); 3] {
        let anonymous = &self.memory.memory.footprint.anonymous;
        [Part::TensorData, Part::ArrayData, Part::PythonObjects].map(|part| {
            let runs = self.blocks.runs.iter().filter(|run| run.source != Source::Pool);
            let blocks = runs
                .flat_map(|run| run.ids().filter(|&id| self.kind(id).part() == Some(part)).map(move |id| (run, id)));
            let (mut in_malloc, mut elsewhere) = (0, Vec::new());
            for (run, id) in blocks {
                match run.source {
                    Source::Foreign => elsewhere.push(run.whole(id)),
                    _ => in_malloc += anonymous.bytes_in(run.whole(id)),
                }
            }
            (part, (in_malloc, elsewhere.into_iter().collect()))
        })
    }
}
