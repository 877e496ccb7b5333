//! A buffer for reads that mostly move forward.

use super::Memory;
use super::ranges::Ranges;
use super::snapshot::Snapshot;
use crate::cancellation::Cancellation;
use std::ops::Range;

const WINDOW: u64 = 64 << 10;
/// Tables and reserves are mostly empty, and are passed over in steps of this size.
const ZEROS: [u8; 512] = [0; 512];

pub struct Window<'a, M> {
    memory: &'a M,
    cancellation: &'a Cancellation<'a>,
    copy: Snapshot,
}

impl<'a, M: Memory> Window<'a, M> {
    /// Its scans end early once `cancellation` is set.
    pub fn new(memory: &'a M, cancellation: &'a Cancellation<'a>) -> Self {
        Self { memory, cancellation, copy: Snapshot::default() }
    }

    /// Fewer bytes, or none, where they cannot be read. It reads ahead, but not past `horizon`.
    pub fn get(&mut self, wanted: Range<u64>, horizon: u64) -> &[u8] {
        if wanted.start < self.copy.start || wanted.end > self.copy.end() {
            let end = wanted.start.saturating_add(WINDOW).min(horizon).max(wanted.end);
            self.copy.start = wanted.start;
            self.copy.bytes.resize(end.saturating_sub(wanted.start) as usize, 0);
            let read = self.memory.read_some(wanted.start, &mut self.copy.bytes);
            self.copy.bytes.truncate(read);
        }
        let rest = &self.copy.bytes[(wanted.start - self.copy.start) as usize..];
        &rest[..rest.len().min(wanted.end.saturating_sub(wanted.start) as usize)]
    }

    pub fn forget(&mut self) {
        self.copy.bytes.clear();
    }

    /// Visits the address and value of each word of `range` that is `present` and not 0.
    pub fn scan(&mut self, range: Range<u64>, present: &Ranges, mut visit: impl FnMut(u64, u64)) {
        for run in present.within(range.start.next_multiple_of(8)..range.end) {
            for start in run.clone().step_by(WINDOW as usize) {
                if self.cancellation.check().is_err() {
                    return;
                }
                let bytes = self.get(start..run.end.min(start + WINDOW), run.end);
                for (piece, piece_start) in bytes.chunks(ZEROS.len()).zip((start..).step_by(ZEROS.len())) {
                    if piece == ZEROS {
                        continue;
                    }
                    for (index, word) in super::words(piece).enumerate().filter(|&(_, word)| word != 0) {
                        visit(piece_start + 8 * index as u64, word);
                    }
                }
            }
        }
    }
}
