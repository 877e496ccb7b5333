//! Walks a stretch of chunks that may change meanwhile, or be corrupt.

use crate::target::Memory;
use crate::target::memory::word;
use crate::target::ranges::Ranges;
use crate::target::reader::Window;
use std::collections::VecDeque;
use std::ops::Range;

const PREVIOUS_IN_USE: u64 = 1;
pub const IS_MAPPED: u64 = 2;
/// Chunks are reported this late, so that the walk can take them back if they were merged under it.
const PENDING: usize = 256;
const RETREATS: [usize; 5] = [1, 4, 16, 64, PENDING];
/// This many sound chunks in a row show where the heap goes on after damage.
const CONVINCING: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    InUse,
    Free,
    Top,
    Torn,
}

pub struct Walk<'a, M, T> {
    pub window: Window<'a, M>,
    pub present: &'a Ranges,
    pub range: Range<u64>,
    /// Where the arena's last chunk is now.
    pub top: T,
}

impl<M: Memory, T: Fn() -> u64> Walk<'_, M, T> {
    /// Reports all of the range, in order.
    pub fn run(mut self, mut report: impl FnMut(Range<u64>, State)) {
        let (mut at, end, first_top) = (self.range.start, self.range.end, (self.top)());
        let (mut pending, mut retreats, mut furthest) = (VecDeque::new(), RETREATS.iter(), at);
        while at < end {
            let is_last = at == first_top && at == (self.top)();
            let (next, state) = match self.chunk(at).filter(|_| !is_last) {
                Some(chunk) => chunk,
                None if (self.range.start..=at).contains(&(self.top)()) => (end, State::Top),
                // A stretch that its arena has outgrown ends in a header of no size.
                None if end - at <= 32 => (end, State::Free),
                None => match retreats.next() {
                    Some(&steps) => {
                        let taken_back = pending.drain(pending.len().saturating_sub(steps)..).next();
                        at = taken_back.map_or(at, |(chunk, _): (Range<u64>, State)| chunk.start);
                        self.window.forget();
                        continue;
                    }
                    None => (self.next_sound(at.max(furthest)), State::Torn),
                },
            };
            pending.push_back((at..next.min(end), state));
            if next > furthest {
                (furthest, retreats) = (next, RETREATS.iter());
            }
            // There is no going back over damage.
            let kept = if state == State::Torn { 0 } else { PENDING };
            pending.drain(..pending.len().saturating_sub(kept)).for_each(|(chunk, state)| report(chunk, state));
            at = next;
        }
        pending.into_iter().for_each(|(chunk, state)| report(chunk, state));
    }

    fn header(&mut self, at: u64) -> (u64, u64) {
        let bytes = self.window.get(at..at + 16, self.range.end);
        (word(bytes, 0), word(bytes, 8))
    }

    /// Where the chunk ends. Only its successor's header tells whether it is in use.
    fn chunk(&mut self, at: u64) -> Option<(u64, State)> {
        let (_, tagged) = self.header(at);
        let size = Some(tagged & !7)
            .filter(|size| (16..1 << 47).contains(size) && size % 16 == 0 && tagged & IS_MAPPED == 0)?;
        if at + size >= self.range.end {
            // The heap has grown past what is being accounted for, unless this is its last chunk.
            return (at + size <= (self.top)() && (self.top)() - at < 1 << 40).then_some((at + size, State::InUse));
        }
        match self.header(at + size) {
            (_, next) if next & PREVIOUS_IN_USE != 0 => Some((at + size, State::InUse)),
            (previous_size, _) => (previous_size == size).then_some((at + size, State::Free)),
        }
    }

    fn next_sound(&mut self, damage: u64) -> u64 {
        let (present, end, top) = (self.present, self.range.end, (self.top)());
        let is_sound = |&start: &u64| {
            let mut at = start;
            (0..CONVINCING).all(|_| {
                at == top
                    || self
                        .chunk(at)
                        .is_some_and(|(next, _)| std::mem::replace(&mut at, next) + 32 <= next && next < end)
            })
        };
        present.within(damage + 16..end).flat_map(|run| run.step_by(16)).find(is_sound).unwrap_or(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::memory::Snapshot;
    use crate::testing::damage;
    use proptest::prelude::*;

    const START: u64 = 0x10000;
    const CHUNKS: u64 = 400;

    /// Chunks of 48 bytes, all in use, and then the top one.
    fn heap() -> Vec<u8> {
        (0..=CHUNKS).flat_map(|_| [0u64, 49, 7, 7, 7, 7]).flat_map(u64::to_le_bytes).collect()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn damage_costs_only_its_surroundings(bytes in damage(heap(), 0..2400)) {
            let memory = Snapshot { start: START, bytes };
            let (range, mut found) = (START..memory.end(), Vec::new());
            let present = &Ranges::from_iter([range.clone()]);
            let walk = Walk { window: Window::new(&memory), present, range: range.clone(), top: || START + 48 * CHUNKS };
            walk.run(|chunk, state| found.push((chunk, state)));
            prop_assert!(found.windows(2).all(|pair| pair[0].0.end == pair[1].0.start));
            prop_assert_eq!((found[0].0.start, found.last().cloned()), (START, Some((range.end - 48..range.end, State::Top))));
        }
    }
}
