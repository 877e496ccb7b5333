//! The countdowns that decide which allocations are sampled, by thread and size.

use crate::probe::layout::state;

/// One thread's requests of one size class, which share a countdown. Now and then two threads share a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SampleStream(pub u16);

impl SampleStream {
    pub const COUNT: usize = ((state::SIZE - state::ROWS) / 8) as usize;
    pub const SMALLEST_LARGE_BLOCK: u64 = 4096;
    /// A countdown that runs out at once.
    pub const NEXT_BLOCK: u64 = 1;

    /// Whether it counts what pymalloc hands out.
    pub fn is_of_small_objects(self) -> bool {
        u64::from(self.0) % state::COLUMNS == state::PYTHON_COLUMN
    }

    /// Whether it counts small Python objects, or heap blocks below 1 KiB.
    pub fn is_of_small_blocks(self) -> bool {
        self.is_of_small_objects() || self.has_heap_blocks_of(1, 1)
    }

    /// Whether it counts heap blocks of any size between these two.
    pub fn has_heap_blocks_of(self, smallest: u64, largest: u64) -> bool {
        (Self::heap_column(smallest)..=Self::heap_column(largest)).contains(&(u64::from(self.0) % state::COLUMNS))
    }

    fn heap_column(size: u64) -> u64 {
        (u64::from(size.max(512).ilog(4)) - 4).min(state::LAST_HEAP_COLUMN)
    }

    /// The streams in its row that count heap blocks of `SMALLEST_LARGE_BLOCK` or more.
    pub fn of_large_blocks_in_same_thread(self) -> impl Iterator<Item = Self> {
        let row = u64::from(self.0) - u64::from(self.0) % state::COLUMNS;
        (Self::heap_column(Self::SMALLEST_LARGE_BLOCK)..=state::LAST_HEAP_COLUMN).map(move |it| Self((row + it) as u16))
    }

    /// All the streams in its row.
    pub fn of_same_thread(self) -> impl Iterator<Item = Self> {
        let row = self.0 - self.0 % state::COLUMNS as u16;
        (row..row + state::IN_ARENA_COLUMN as u16).map(Self)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u16).filter(|&index| u64::from(index) % state::COLUMNS != state::IN_ARENA_COLUMN).map(Self)
    }
}
