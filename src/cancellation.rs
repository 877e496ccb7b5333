//! Lets long work ask very often, and cheaply, whether it is still wanted.

use std::cell::Cell;
use std::io;
use std::time::{Duration, Instant};

/// The question itself may read files, so it is put no more often than this.
const PERIOD: Duration = Duration::from_millis(10);
const STEPS_PER_LOOK: u32 = 128;

/// Once it is set, it stays so.
pub struct Cancellation<'a> {
    is_cancelled: &'a dyn Fn() -> bool,
    steps: Cell<u32>,
    due: Cell<Instant>,
    is_set: Cell<bool>,
}

impl<'a> Cancellation<'a> {
    pub fn new(is_cancelled: &'a dyn Fn() -> bool) -> Self {
        Self { is_cancelled, steps: Cell::new(0), due: Cell::new(Instant::now()), is_set: Cell::new(false) }
    }

    pub fn never() -> Self {
        Self::new(&|| false)
    }

    /// For a loop whose steps take less than a millisecond each. It seldom even reads the clock.
    #[inline]
    pub fn is_set(&self) -> bool {
        self.steps.set(self.steps.get().wrapping_add(1));
        if self.steps.get().is_multiple_of(STEPS_PER_LOOK) {
            self.ask_if_due();
        }
        self.is_set.get()
    }

    /// For after a longer step, or after one that may have stopped early.
    pub fn check(&self) -> io::Result<()> {
        self.ask_if_due();
        if self.is_set.get() { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
    }

    /// The items, for as long as the work is wanted.
    pub fn cut<I: IntoIterator>(&self, items: I) -> impl Iterator<Item = I::Item> {
        items.into_iter().take_while(|_| !self.is_set())
    }

    fn ask_if_due(&self) {
        if !self.is_set.get() && Instant::now() >= self.due.get() {
            self.is_set.set((self.is_cancelled)());
            self.due.set(Instant::now() + PERIOD);
        }
    }
}
