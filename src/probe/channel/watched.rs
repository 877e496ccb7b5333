//! The table of sampled addresses, and the list on which the probes hand freed ones back.

use super::Channel;
use crate::probe::layout::channel::*;
use crate::remote::memory::shared_words::SharedWords;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The sampled heap blocks whose `free` the probes look out for, each with a note of the caller's.
pub struct Watched<'a, T> {
    words: &'a SharedWords,
    entries: FxHashMap<u64, Entry<T>>,
    filter_counts: FxHashMap<u64, u32>,
    /// Entries that a probe has made, and that were freed before their samples arrived.
    freed_early: FxHashSet<u64>,
}

struct Entry<T> {
    address: u64,
    note: T,
    /// The probes count such a block in the filter themselves.
    is_queued: bool,
}

/// The place at which a probe has put a block into the table.
#[derive(Clone, Copy)]
pub struct TableEntry(pub(super) u64);

/// The first link of a list of freed entries.
#[derive(Clone, Copy)]
pub struct FreedList(pub(super) u32);

impl<'a, T> Watched<'a, T> {
    pub fn new(channel: &'a Channel) -> Self {
        Self {
            words: &channel.words,
            entries: FxHashMap::default(),
            filter_counts: FxHashMap::default(),
            freed_early: FxHashSet::default(),
        }
    }

    fn window(address: u64) -> Range<u64> {
        let first = address.wrapping_mul(TABLE_HASH) >> (64 - TABLE_BITS);
        first..first + TABLE_WINDOW
    }

    fn filter_byte(address: u64) -> u64 {
        FILTER + (address >> FILTER_SHIFT) % FILTER_SIZE
    }

    /// False if there is no room.
    pub fn insert(&mut self, address: u64, note: T) -> bool {
        let take = |index: &u64| {
            !self.entries.contains_key(index)
                && self.words.u64(TABLE + 8 * index).compare_exchange(0, address, SeqCst, SeqCst).is_ok()
        };
        let Some(index) = Self::window(address).find(take) else { return false };
        self.words.u32(LINKS + 4 * index).store(0, SeqCst);
        self.entries.insert(index, Entry { address, note, is_queued: false });
        let count = self.filter_counts.entry(Self::filter_byte(address)).or_default();
        *count += 1;
        if *count == 1 {
            self.words.u8(Self::filter_byte(address)).fetch_add(1, SeqCst);
        }
        true
    }

    /// Takes over a block that a probe has put into the table. False if that cannot be its entry.
    pub fn adopt(&mut self, TableEntry(index): TableEntry, address: u64, note: T) -> bool {
        if !Self::window(address).contains(&index) || self.entries.contains_key(&index) {
            return false;
        }
        self.entries.insert(index, Entry { address, note, is_queued: true });
        true
    }

    /// The note of a block that was freed before it was adopted.
    pub fn take_if_freed(&mut self, TableEntry(index): TableEntry) -> Option<T> {
        self.freed_early.remove(&index).then(|| self.release(index))?
    }

    /// Stops watching the block at `address`, unless a thread is freeing it just now.
    pub fn remove(&mut self, address: u64) -> Option<T> {
        let take = |&index: &u64| {
            self.entries.get(&index).is_some_and(|entry| entry.address == address)
                && self.words.u64(TABLE + 8 * index).compare_exchange(address, 0, SeqCst, SeqCst).is_ok()
        };
        let index = Self::window(address).find(take)?;
        if self.entries[&index].is_queued {
            self.words.u8(Self::filter_byte(address)).fetch_sub(1, SeqCst);
        }
        self.forget(index)
    }

    fn forget(&mut self, index: u64) -> Option<T> {
        let Entry { address, note, is_queued } = self.entries.remove(&index)?;
        if is_queued {
            return Some(note);
        }
        let byte = Self::filter_byte(address);
        match self.filter_counts.get_mut(&byte) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                self.filter_counts.remove(&byte);
                self.words.u8(byte).fetch_sub(1, SeqCst);
            }
        }
        Some(note)
    }

    fn release(&mut self, index: u64) -> Option<T> {
        self.words.u64(TABLE + 8 * index).compare_exchange(FREED, 0, SeqCst, SeqCst).ok()?;
        self.forget(index)
    }

    /// The frees since the last call, or since the last queued sample, which has those before it.
    pub fn newly_freed(&self) -> FreedList {
        FreedList(self.words.u32(FREED_LIST).swap(0, SeqCst))
    }

    /// The notes of the blocks on a list.
    pub fn take_freed(&mut self, FreedList(mut link): FreedList) -> Vec<T> {
        let mut freed = Vec::new();
        // Each step clears an entry, so even a cyclic list ends.
        while let Some(index) = u64::from(link).checked_sub(1).filter(|&index| index < TABLE_ENTRIES) {
            link = self.words.u32(LINKS + 4 * index).swap(0, Relaxed);
            if self.entries.contains_key(&index) {
                freed.extend(self.release(index));
            } else {
                self.freed_early.insert(index);
            }
        }
        freed
    }
}
