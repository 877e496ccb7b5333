//! The latest that the other threads have said about growth without allocations.

use crate::capture::messages::FaultHint;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

pub struct Hints {
    inbox: Receiver<FaultHint>,
    pub unexplained: u64,
    /// The most of that since it was last taken.
    pub highest_unexplained: u64,
    pub copied: u64,
    pub copies_matter: bool,
}

impl Hints {
    pub fn new(inbox: Receiver<FaultHint>) -> Self {
        Self { inbox, unexplained: 0, highest_unexplained: 0, copied: 0, copies_matter: false }
    }

    /// False if the recording is over.
    pub fn await_next(&mut self) -> bool {
        self.inbox.recv().is_ok_and(|hint| self.take(hint))
    }

    /// Sleeps, and takes in what comes meanwhile. False if the recording is over.
    pub fn sleep(&mut self, length: Duration) -> bool {
        let deadline = Instant::now() + length;
        loop {
            match self.inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(hint) => {
                    if !self.take(hint) {
                        return false;
                    }
                }
                Err(error) => return error == RecvTimeoutError::Timeout,
            }
        }
    }

    fn take(&mut self, hint: FaultHint) -> bool {
        match hint {
            FaultHint::Unexplained(bytes) => {
                self.unexplained = bytes;
                self.highest_unexplained = self.highest_unexplained.max(bytes);
            }
            FaultHint::Copied(bytes) => self.copied = bytes,
            FaultHint::CopiesMatter => self.copies_matter = true,
            FaultHint::Stop => return false,
        }
        true
    }
}
