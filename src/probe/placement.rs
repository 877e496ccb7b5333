//! Chooses free addresses for our mappings.

use crate::arch::{PageSize, USER_SPACE_END, detour};
use crate::remote::procfs::maps::Mapping;
use std::ops::Range;

const LOWEST: u64 = 0x10_0000;
/// A stack's limit is unknown to us, so stay this far below one.
const ROOM_FOR_STACK: u64 = 64 << 20;

pub struct FreeSpace(Vec<Gap>);

struct Gap {
    range: Range<u64>,
    /// False where the heap may grow into the gap's start.
    may_use_start: bool,
    may_use_end: bool,
}

impl FreeSpace {
    /// `heap_start` is where `brk` grows from, even if the heap is still empty.
    pub fn new(mappings: &[Mapping], heap_start: u64) -> Self {
        let mut gaps = Vec::new();
        let mut start = LOWEST;
        let mut after_heap = false;
        for mapping in mappings.iter().filter(|mapping| mapping.range.end <= USER_SPACE_END) {
            let before_stack = mapping.is_named("[stack]");
            let end = mapping.range.start.saturating_sub(if before_stack { ROOM_FOR_STACK } else { 0 });
            if start < end {
                let may_use_start = start != LOWEST && !after_heap && !(start..=end).contains(&heap_start);
                gaps.push(Gap {
                    range: start..end,
                    may_use_start,
                    may_use_end: !before_stack && !mapping.is_named("[heap]"),
                });
            }
            start = start.max(mapping.range.end);
            after_heap = mapping.is_named("[heap]");
        }
        Self(gaps)
    }

    /// Takes `size` bytes at the edge of a gap, as close to `near` as possible.
    pub fn take(&mut self, size: u64, near: u64) -> Option<u64> {
        // A free page on each side keeps an overrun by the target's own code the fault that it would have been.
        let page = PageSize::of_host().bytes();
        let padded = size.next_multiple_of(page) + 2 * page;
        let roomy = self.0.iter().enumerate().filter(|(_, gap)| gap.range.end - gap.range.start >= padded);
        let edges = roomy.flat_map(|(index, gap)| {
            let edges = [(gap.may_use_start, gap.range.start), (gap.may_use_end, gap.range.end - padded)];
            edges.into_iter().filter(|(usable, _)| *usable).map(move |(_, address)| (index, address))
        });
        let (index, address) = edges.min_by_key(|(_, address)| address.abs_diff(near))?;
        let gap = &mut self.0[index].range;
        *gap = if address == gap.start { address + padded..gap.end } else { gap.start..address };
        Some(address + page)
    }
}

/// The kernel places new mappings below the old ones, so what is freed near the stack stays free.
pub const NEAR_THE_STACK: u64 = USER_SPACE_END;

pub fn is_within_reach(address: u64, of: u64) -> bool {
    address.abs_diff(of) < detour::REACH
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::procfs::maps::parse;

    #[test]
    fn neither_the_heap_nor_the_stack_is_hemmed_in() {
        let maps = b"400000-500000 r-xp 0 0:1 5 /exe\n600000-700000 rw-p 0 0:0 0 [heap]\n\
                     7f0000000000-7f0000100000 r-xp 0 0:1 6 /libc\n7f0010000000-7f0010010000 rw-p 0 0:0 0 [stack]";
        let mut space = FreeSpace::new(&parse(maps), 0x600000);
        assert_eq!(space.take(0x1000, 0x700000), Some(0x3fe000));
        assert_eq!(space.take(0x200000, 0x700000), Some(0x1fc000));
        assert_eq!(space.take(0x1000, 0x7f0010000000), Some(0x7f0000101000));
        assert_eq!(space.take(0x1000, 0x7f0010000000), Some(0x7f0000104000));
    }
}
