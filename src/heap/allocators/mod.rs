//! Allocators' heaps: which blocks are in use, and how much is kept free.
//!
//! To read another allocator, implement [`AllocatorHeap`] in a file of its own and add its `find` to [`FINDERS`].

pub mod foreign;
mod free_list;
pub mod glibc;
mod heaps;
mod jemalloc;
mod mimalloc;
mod page_map;
mod page_scan;
mod pymalloc;
mod size_classes;
mod tcmalloc;
#[cfg(test)]
mod tests;

pub use heaps::{HeapUsage, Heaps};
pub use page_scan::Page;

use super::blocks::{HeapBlocks, Run};
use crate::cancellation::Cancellation;
use crate::pyframes::Runtime;
use crate::recording::{Account, StackId};
use crate::remote::memory::Window;
use crate::remote::memory::non_faulting::NonFaultingReader;
use crate::remote::memory::ranges::Ranges;
use std::ops::Range;

/// Gives every heap of one allocator that the process has. Several libraries may each have a copy of it.
type Finder = for<'a> fn(Context<'a>) -> Vec<Box<dyn AllocatorHeap + 'a>>;

/// A page belongs to the first heap that recognises it.
const FINDERS: &[Finder] = &[glibc::find, pymalloc::find, jemalloc::find, mimalloc::find, tcmalloc::find];

/// What a heap is found and read with.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub memory: NonFaultingReader<'a>,
    pub python: Option<&'a Runtime>,
    /// Sampled blocks that have been freed, in address order and without overlap.
    pub freed: &'a [(StackId, Range<u64>)],
    pub newest_chunks: &'a glibc::NewestChunks,
    pub cancellation: &'a Cancellation<'a>,
}

/// The parts of `range` in which sampled blocks have been freed, with their stacks.
fn freed_within(freed: &[(StackId, Range<u64>)], range: Range<u64>) -> impl Iterator<Item = (StackId, Range<u64>)> {
    let later = &freed[freed.partition_point(|(_, block)| block.end <= range.start)..];
    let common =
        later.iter().map(move |(stack, block)| (*stack, block.start.max(range.start)..block.end.min(range.end)));
    common.take_while(move |(_, part)| part.start < range.end)
}

/// What a heap's blocks are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Anything. The allocator is in the module with this ID, if that is known.
    Malloc { module: Option<u32> },
    /// Only Python's objects, and their tables and buffers.
    PythonObjects,
}

/// The resident bytes of a heap, by how they were found.
#[derive(Clone, Copy, Debug)]
pub struct Resident {
    pub walked: u64,
    pub recognised: u64,
}

/// How those bytes divide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub live: u64,
    pub free: u64,
    /// What changed while it was being read, or is corrupt.
    pub torn: u64,
}

/// One allocator's heap. Its methods are called in the order in which they stand here.
///
/// A heap finds its memory by following its own lists, by recognising pages that no list leads to, or both.
pub trait AllocatorHeap {
    fn role(&self) -> Role;

    /// Follows the allocator's lists and adds the blocks in use. Returns all the address space that it has found.
    fn walk(&mut self, _blocks: &mut HeapBlocks) -> Ranges {
        Ranges::default()
    }

    /// Is shown, in address order, the resident pages that nothing explains yet. If something of its own starts with
    /// the page, it adds the blocks there and returns the length.
    fn recognise(&mut self, _page: &mut Page, _blocks: &mut HeapBlocks) -> Option<u64> {
        None
    }

    /// The result must add up to what is `resident`.
    fn usage(&mut self, resident: Resident) -> Usage;

    /// `None` for glibc and pymalloc, which have parts of their own in the account.
    fn name(&self) -> Option<String> {
        None
    }

    /// Where in its address space it cannot tell the blocks.
    fn not_understood(&self) -> &[Range<u64>] {
        &[]
    }

    /// Adds its own figures and warnings.
    fn describe(&self, _account: &mut Account) {}

    /// The addresses of blocks that it has added, and then found free after all, such as in a thread's cache.
    fn cached_blocks(&self) -> &[u64] {
        &[]
    }

    /// Marks the free blocks, by their number, in a run that it has added whole. It is asked just before the run's
    /// blocks are read through the same window, so that both are from one instant.
    fn mark_free_blocks(&self, _run: &Run, _window: &mut Window<NonFaultingReader>, _mark: &mut dyn FnMut(u64)) {}

    /// Whether a large block is known to have been freed since. `read_word` gives memory as it is now, or 0.
    fn has_freed(&self, _block: &Run, _read_word: &dyn Fn(u64) -> u64) -> bool {
        false
    }

    /// A closer look at a block of any size, for when it is about to be called lost.
    fn is_free_now(&self, _address: u64, _stride: u64, _read_word: &dyn Fn(u64) -> u64) -> bool {
        false
    }

    /// The usable size of the block that starts at this address now, if one does and is in use.
    fn size_of_new_block(&self, _address: u64, _read_word: &dyn Fn(u64) -> u64) -> Option<u64> {
        None
    }
}
