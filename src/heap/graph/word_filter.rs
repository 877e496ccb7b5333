//! Rules out at once most of the words that lead to no block: numbers, text, and pointers into modules.

use crate::arch::SMALLEST_PAGE;
use crate::remote::memory::ranges::Ranges;
use crate::remote::procfs::maps::{self, Mapping};
use std::cell::Cell;

/// Some libraries keep a tag in the bits above these.
pub const ADDRESS_BITS: u64 = (1 << 48) - 1;
/// New memory lies next to what was mapped before.
pub const FURTHEST_NEW_MEMORY: u64 = 1 << 30;
const LOWEST_ADDRESS: u64 = 0x10000;
const STRETCHES: u64 = ADDRESS_BITS / FURTHEST_NEW_MEMORY + 1;
const PAGES_REMEMBERED: usize = 4096;

pub struct WordFilter {
    /// A bit for each stretch of `FURTHEST_NEW_MEMORY` that has a mapping in it or beside it.
    near_mappings: Vec<u64>,
    /// The numbers of pages that were found to be a file's or a module's.
    outside_heaps: Vec<Cell<u64>>,
}

impl WordFilter {
    pub fn new(mappings: &[Mapping]) -> Self {
        let mut near_mappings = vec![0; STRETCHES.div_ceil(64) as usize];
        for Mapping { range, .. } in mappings {
            let first = (range.start / FURTHEST_NEW_MEMORY).saturating_sub(1);
            for stretch in first..STRETCHES.min(range.end / FURTHEST_NEW_MEMORY + 2) {
                near_mappings[(stretch / 64) as usize] |= 1 << (stretch % 64);
            }
        }
        Self { near_mappings, outside_heaps: vec![Cell::new(0); PAGES_REMEMBERED] }
    }

    #[inline]
    pub fn may_be_address(&self, word: u64) -> bool {
        let stretch = (word & ADDRESS_BITS) / FURTHEST_NEW_MEMORY;
        word & ADDRESS_BITS >= LOWEST_ADDRESS && self.near_mappings[(stretch / 64) as usize] >> (stretch % 64) & 1 != 0
    }

    /// Whether it points into a file or a module's variables. `statics` must be whole pages.
    #[inline]
    pub fn is_outside_heaps(&self, word: u64, mappings: &[Mapping], statics: &Ranges) -> bool {
        let address = word & ADDRESS_BITS;
        let page = address / SMALLEST_PAGE;
        let remembered = &self.outside_heaps[page as usize % PAGES_REMEMBERED];
        if remembered.get() == page {
            return true;
        }
        let is_outside =
            statics.contains(address) || maps::find(mappings, address).is_some_and(|it| !it.is_anonymous());
        if is_outside {
            remembered.set(page);
        }
        is_outside
    }
}
