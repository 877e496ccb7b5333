//! The ring in which the probes note every `mmap` and `munmap`.

use super::Channel;
use crate::probe::layout::channel::{CHANGE_COUNT, CHANGE_SLOTS, CHANGES};
use std::ops::Range;

pub struct MappingChanges<'a> {
    channel: &'a Channel,
    next: u64,
}

pub enum Change {
    Mapped(Range<u64>),
    /// `number` counts the changes that began before this one.
    Unmapped {
        number: u64,
        range: Range<u64>,
    },
    /// The ring wrapped before we read it.
    Overrun,
}

impl<'a> MappingChanges<'a> {
    pub fn new(channel: &'a Channel) -> Self {
        Self { channel, next: 0 }
    }

    /// How many changes have begun. None of them can end a mapping that exists now and is new.
    pub fn begun(&self) -> u64 {
        self.channel.get(CHANGE_COUNT)
    }

    /// What is queued now; no more than one ring's worth.
    pub fn take(&mut self) -> Vec<Change> {
        let (first, begun) = (self.next, self.begun());
        let mut taken = Vec::new();
        while self.next != begun && begun.wrapping_sub(first) <= CHANGE_SLOTS {
            let slot = CHANGES + self.next % CHANGE_SLOTS * 32;
            if self.channel.get(slot + 16) != self.next.wrapping_add(1) {
                break;
            }
            let start = self.channel.get(slot);
            let range = start..start.saturating_add(self.channel.get(slot + 8));
            let is_new = self.channel.get(slot + 24) != 0;
            taken.push(if is_new { Change::Mapped(range) } else { Change::Unmapped { number: self.next, range } });
            self.next = self.next.wrapping_add(1);
        }
        let begun = self.begun();
        if begun.wrapping_sub(first) > CHANGE_SLOTS {
            self.next = begun;
            return vec![Change::Overrun];
        }
        taken
    }
}
