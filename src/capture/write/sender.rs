//! How records get to the one thread that writes them.

use crate::capture::raw_stacks::NewStacks;
use crate::recording::{BlindSpot, Recording, Update};
use crate::remote::Target;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

/// Names one program's time in one process.
pub type Key = u64;

pub enum Message {
    /// For a key that is open, what it has so far is replaced.
    Open {
        key: Key,
        target: Arc<Target>,
        is_wanted: bool,
    },
    Delivery {
        key: Key,
        stacks: NewStacks,
        updates: Vec<Update>,
        warnings: Vec<String>,
    },
    Close {
        key: Key,
        is_wanted_if_alone: bool,
    },
    /// Of the whole job, so it is kept even if its process is left out.
    BlindSpot(BlindSpot),
    Warning(String),
    /// Memory is short, so caches are to be dropped.
    Shrink,
    /// Answered when everything before it is written.
    Flush(Sender<()>),
    /// Run at that same moment.
    Read(Box<dyn FnOnce(&Recording) + Send>),
}

/// Sends one process's records. The writer only hangs up by panicking, which the process tree reports.
#[derive(Clone)]
pub struct RecordSender {
    pub key: Key,
    writer: Sender<Message>,
}

impl RecordSender {
    pub fn new(key: Key, writer: Sender<Message>) -> Self {
        Self { key, writer }
    }

    pub fn deliver(&self, stacks: NewStacks, updates: Vec<Update>, warnings: Vec<String>) {
        let _ = self.writer.send(Message::Delivery { key: self.key, stacks, updates, warnings });
    }

    pub fn update(&self, updates: impl IntoIterator<Item = Update>) {
        self.deliver(NewStacks::default(), updates.into_iter().collect(), Vec::new());
    }

    pub fn warn(&self, warning: impl Into<String>) {
        self.deliver(NewStacks::default(), Vec::new(), vec![warning.into()]);
    }

    /// Notes a time for which the process was held.
    pub fn note_stop(&self, length: Duration) {
        if !length.is_zero() {
            self.update([Update::Stop(length.as_nanos() as u64)]);
        }
    }

    pub fn note_blind_spot(&self, spot: BlindSpot) {
        let _ = self.writer.send(Message::BlindSpot(spot));
    }

    pub fn read(&self, reader: impl FnOnce(&Recording) + Send + 'static) {
        let _ = self.writer.send(Message::Read(Box::new(reader)));
    }

    /// Returns when everything so far is in the file.
    pub fn flush(&self) {
        let (done, waiting) = mpsc::channel();
        if self.writer.send(Message::Flush(done)).is_ok() {
            let _ = waiting.recv();
        }
    }
}
