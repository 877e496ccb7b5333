//! The columns of Arrow's, pandas's and polars's tables. Names and sizes are read; of the values, only their sizes.

pub mod arrow;
mod object_column;
pub mod pandas;
pub mod polars;

use std::ops::Range;

/// Of a wider table, only this many columns are read.
const MOST_COLUMNS: usize = 2000;

#[derive(Default)]
pub struct FoundTable {
    pub rows: u64,
    pub columns: Vec<FoundColumn>,
}

#[derive(Clone, Default)]
pub struct FoundColumn {
    pub name: String,
    pub dtype: String,
    /// All that it keeps alive, of which it may show only a part.
    pub buffers: Vec<Range<u64>>,
    pub shown: u64,
    /// An estimate for the Python objects that it refers to.
    pub in_objects: u64,
    /// A type that would take much less, and how much.
    pub smaller_as: Option<(&'static str, u64)>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::objects::{MemberReader, arrays};
    use crate::pyframes::layout::Layout;
    use crate::remote::memory::Snapshot;
    use proptest::prelude::*;

    const START: u64 = 0x20000;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_words_give_a_bounded_frame(words in crate::testing::words_like_objects(START)) {
            let memory = Snapshot { start: START, bytes: words };
            let layout = Layout::of(12, &memory, 0).unwrap();
            let (objects, arrow) = (MemberReader::new(&memory, &layout), arrow::ArrowReader::new(&memory));
            for address in (0..50).map(|n| START + 8 * n) {
                let frame = pandas::FrameReader::new(&objects, &arrow).read(address).unwrap_or_default();
                prop_assert!(frame.columns.len() <= MOST_COLUMNS);
                for array in [arrays::of_numpy(&objects, address), arrays::of_jax(&objects, address)].iter().flatten() {
                    prop_assert!(array.shape.len() <= 64);
                }
                let estimate = object_column::estimate(&objects, address, 8, 20, 20);
                prop_assert!(estimate.smaller_as.is_none_or(|(_, bytes)| bytes <= estimate.bytes + 8 * 20));
            }
        }
    }
}
