//! The graph's edges, each with what it is called, in four bytes.

use super::names::NameId;
use crate::heap::blocks::BlockId;
use crate::heap::graph::{Graph, NO_SLOT};
use std::ops::Range;

const NUMBER_BITS: u32 = 30;
const NO_NUMBER: u32 = (1 << NUMBER_BITS) - 1;
const WIDENED_AT_ONCE: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Not named so far. It is the word with this number in its block, if that is known.
    Word(Option<u64>),
    Name(NameId),
    Index(u64),
    /// To a list's items or a dictionary's table, which then counts as a part of its object.
    Storage,
}

impl Link {
    /// A number that is too large leaves the edge without a name.
    fn pack(self) -> u32 {
        let (tag, number) = match self {
            Self::Word(word) => (0, word.unwrap_or(u64::MAX)),
            Self::Name(name) => (1, name.into()),
            Self::Index(index) => (2, index),
            Self::Storage => (3, 0),
        };
        if number < NO_NUMBER.into() { tag << NUMBER_BITS | number as u32 } else { NO_NUMBER }
    }

    fn unpack(packed: u32) -> Self {
        let number = packed & NO_NUMBER;
        match packed >> NUMBER_BITS {
            0 => Self::Word((number != NO_NUMBER).then_some(number.into())),
            1 => Self::Name(number),
            2 => Self::Index(number.into()),
            _ => Self::Storage,
        }
    }
}

pub struct Links {
    starts: Vec<u32>,
    targets: Vec<BlockId>,
    packed: Vec<u32>,
}

impl Links {
    /// The graph has no edges afterwards.
    pub fn take_from(graph: &mut Graph) -> Self {
        let (starts, targets, mut slots) = graph.take_edges();
        // Its pages are touched only as those of the slots are given back, so the two are never whole at once.
        let mut packed = vec![0; slots.len()];
        while !slots.is_empty() {
            let rest = slots.len().saturating_sub(WIDENED_AT_ONCE);
            for (link, slot) in packed[rest..].iter_mut().zip(slots.drain(rest..)) {
                *link = Link::Word((slot != NO_SLOT).then_some(slot.into())).pack();
            }
            slots.shrink_to_fit();
        }
        Self { starts, targets, packed }
    }

    /// The numbers of the block's edges.
    pub fn of(&self, id: BlockId) -> Range<usize> {
        self.starts[id as usize] as usize..self.starts[id as usize + 1] as usize
    }

    pub fn target(&self, edge: usize) -> BlockId {
        self.targets[edge]
    }

    pub fn get(&self, edge: usize) -> Link {
        Link::unpack(self.packed[edge])
    }

    pub fn set(&mut self, edge: usize, link: Link) {
        self.packed[edge] = link.pack();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_comes_back_as_it_was_or_without_a_name() {
        for link in [Link::Word(None), Link::Word(Some(0)), Link::Name(7), Link::Index(1 << 29), Link::Storage] {
            assert_eq!(Link::unpack(link.pack()), link);
        }
        assert_eq!(Link::unpack(Link::Index(1 << 30).pack()), Link::Word(None));
    }
}
