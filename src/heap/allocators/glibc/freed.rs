//! Tells whether a chunk that the walk found in use has been freed since. A freed chunk keeps most of its bytes, and
//! nothing points to it, so it looks like a lost one.

use super::HEADER;
use super::chunks::{IS_MAPPED, PREVIOUS_IN_USE};

/// `read_word` gives memory as it is now, or 0.
pub fn is_free(block: u64, size: u64, read_word: &dyn Fn(u64) -> u64) -> bool {
    let chunk = block.wrapping_sub(HEADER);
    let field_of = |chunk: u64| read_word(chunk.wrapping_add(8));
    let size_of = |chunk: u64| field_of(chunk) & !7;
    if field_of(chunk) & IS_MAPPED != 0 {
        return false;
    }
    let has_swallowed_next = size_of(chunk) != size;
    let is_marked_by_next = field_of(chunk.wrapping_add(size)) & PREVIOUS_IN_USE == 0;
    let previous_size = read_word(chunk);
    let is_swallowed =
        field_of(chunk) & PREVIOUS_IN_USE == 0 && size_of(chunk.wrapping_sub(previous_size)) != previous_size;
    // A thread's cache links blocks and a fast bin links chunks. From 2.32 a link is mixed with its own address.
    let next = read_word(block) ^ (block >> 12);
    let is_listed = next == 0 || (next.is_multiple_of(HEADER) && [next - HEADER, next].map(size_of).contains(&size));
    has_swallowed_next || is_marked_by_next || is_swallowed || is_listed
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::os::unix::fs::FileExt;

    #[test]
    fn what_glibc_has_freed_is_free_and_nothing_else() {
        let memory = std::fs::File::open("/proc/self/mem").unwrap();
        let read_word = |address| {
            let mut word = [0; 8];
            memory.read_exact_at(&mut word, address).map_or(0, |()| u64::from_le_bytes(word))
        };
        // The sizes go to fast bins, to small bins and to large ones, once the thread's cache is full.
        for length in [24, 600, 3000] {
            let mut blocks: Vec<_> = (0..300).map(|_| Some(vec![7u8; length])).collect();
            let addresses = blocks.iter().flatten().map(|block| block.as_ptr() as u64);
            let chunks: Vec<_> = addresses.map(|address| (address, read_word(address - 8) & !7)).collect();
            // In this order, freed chunks merge with the one before, the one after, both, and none.
            for place in [1, 3, 2, 6, 5, 8, 9, 11] {
                blocks.iter_mut().skip(place).step_by(13).for_each(|block| *block = None);
            }
            for (number, (block, (address, size))) in blocks.iter().zip(chunks).enumerate() {
                assert_eq!(is_free(address, size, &read_word), block.is_none(), "{length} bytes, number {number}");
            }
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_chunk_of_another_size_is_free_whatever_its_neighbours_hold(block: u64, size: u64, words: [u64; 5]) {
            let read_word = |address: u64| words[(address % 5) as usize] & !IS_MAPPED;
            let is_resized = read_word(block.wrapping_sub(8)) & !7 != size;
            prop_assert!(is_free(block, size, &read_word) || !is_resized);
        }
    }
}
