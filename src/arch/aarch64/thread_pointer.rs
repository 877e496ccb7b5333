//! Finds the thread pointer of a running thread in its memory.

use crate::remote::Memory;
use crate::remote::memory::words;

const SEARCHED: usize = 4096;
/// The first block of thread-local variables starts this near behind the thread pointer, whatever its alignment.
const FARTHEST_BLOCK: u64 = 4096;
const TABLE_ENTRY: u64 = 16;

/// glibc keeps a thread's list of robust futexes inside a structure that ends at the thread pointer. There follow
/// the address of the thread's table of thread-local blocks, a zero, and the first block of that table.
pub fn thread_pointer_near(memory: &impl Memory, robust_list: u64) -> Option<u64> {
    let start = robust_list & !15;
    let behind: Vec<u64> = words(&memory.read_up_to(start, SEARCHED)).collect();
    let pairs = behind.as_chunks().0.iter().zip((start..).step_by(16));
    let mut candidates = pairs.filter(|&(&[table, zero], _)| table != 0 && zero == 0);
    let found = candidates.find(|&(&[table, _], address)| {
        (16..=FARTHEST_BLOCK).contains(&memory.peek(table, TABLE_ENTRY).wrapping_sub(address))
    });
    found.map(|(_, address)| address)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::MadeUpMemory;
    use proptest::prelude::*;

    fn thread() -> MadeUpMemory {
        let mut memory = MadeUpMemory::default();
        memory.put(0x10e0, &[0x10e0, 0]);
        memory.put(0x1740, &[0x9010, 0]);
        memory.put(0x9010, &[1, 0, 0x1750]);
        memory
    }

    #[test]
    fn it_is_told_from_other_pointers_in_the_threads_structure() {
        assert_eq!(thread_pointer_near(&&thread(), 0x10e0), Some(0x1740));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn it_is_never_far_from_the_list(memory in thread().damaged()) {
            prop_assert!(thread_pointer_near(&&memory, 0x10e0).is_none_or(|found| (0x10e0..0x20e0).contains(&found)));
        }
    }
}
