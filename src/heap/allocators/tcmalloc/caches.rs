//! The freed blocks that wait in tcmalloc's caches. Their spans count them as handed out.

use crate::cancellation::Cancellation;
use crate::remote::Memory;
use crate::remote::memory::ranges::Ranges;
use crate::remote::memory::{Paged, Window, words};
use rustc_hash::FxHashSet;
use std::ops::Range;

// Each size class has a central list, which starts with the number of the class and has batches on their way between
// threads.
const CENTRAL_LIST_SIZE: u64 = 1216;
const BATCHES: u64 = 120;
const BATCH_SIZE: u64 = 16;
const MOST_BATCHES: u64 = 64;
const BATCHES_IN_USE: u64 = BATCHES + MOST_BATCHES * BATCH_SIZE;

// A thread's cache has a list for each size class, and behind those the addresses of its neighbours.
const THREAD_LIST_SIZE: u64 = 32;
const THREAD_LIST_LENGTH: u64 = 8;
const THREAD_LIST_BLOCK_SIZE: u64 = 24;
const THREAD_CACHE_SIZE: usize = 4352;

/// This many classes are compared before lists are believed.
const CLASSES_CHECKED: u64 = 8;
const MOST_BLOCKS: usize = 1 << 22;
const MOST_THREADS: usize = 1 << 14;

/// The blocks in ascending order. `sizes` has the size of each class.
pub fn cached_blocks(
    memory: impl Memory,
    resident: &Ranges,
    variables: Range<u64>,
    sizes: &[u32],
    cancellation: &Cancellation,
) -> Vec<u64> {
    let memory = &Paged::new(memory);
    let classes = || (1..).zip(sizes.iter().skip(1).take_while(|&&size| size > 0));
    let starts_central_lists =
        |address: u64| (0..CLASSES_CHECKED).all(|index| memory.peek(address, index * CENTRAL_LIST_SIZE) == index + 1);
    let is_thread_cache = |address: u64| {
        let block_size = |class: u64| memory.peek(address, class * THREAD_LIST_SIZE + THREAD_LIST_BLOCK_SIZE) as u32;
        resident.contains(address) && classes().take(CLASSES_CHECKED as _).all(|(it, &size)| block_size(it) == size)
    };
    let (mut central, mut threads) = (None, Vec::new());
    Window::new(&memory.memory, cancellation).scan(variables, resident, |address, value| {
        if value == 1 && starts_central_lists(address) {
            central = Some(address);
        } else if is_thread_cache(value) && !threads.contains(&value) {
            threads.push(value);
        }
    });

    let mut blocks = FxHashSet::default();
    let mut add_list = |head: u64, length: u64| {
        let list = std::iter::successors(Some(head), |&block| Some(memory.peek(block, 0)));
        for block in list.take(length as usize).take_while(|&block| resident.contains(block)) {
            if blocks.len() >= MOST_BLOCKS || !blocks.insert(block) {
                break;
            }
        }
    };
    for list in central.into_iter().flat_map(|first| classes().map(move |(it, _)| first + (it - 1) * CENTRAL_LIST_SIZE))
    {
        for batch in 0..u64::from(memory.peek(list, BATCHES_IN_USE) as u32).min(MOST_BATCHES) {
            add_list(memory.peek(list, BATCHES + batch * BATCH_SIZE), u64::MAX);
        }
    }
    for index in cancellation.cut(0..MOST_THREADS) {
        let Some(&cache) = threads.get(index) else { break };
        for list in classes().map(|(class, _)| cache + class * THREAD_LIST_SIZE) {
            add_list(memory.peek(list, 0), u64::from(memory.peek(list, THREAD_LIST_LENGTH) as u32));
        }
        for neighbour in words(&memory.read_up_to(cache, THREAD_CACHE_SIZE)).filter(|&it| is_thread_cache(it)) {
            if !threads.contains(&neighbour) {
                threads.push(neighbour);
            }
        }
    }
    let mut blocks = Vec::from_iter(blocks);
    blocks.sort_unstable();
    blocks
}
