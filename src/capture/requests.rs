//! What the Python package may ask of a recording while it runs.

use crate::recording::{Account, Recording};
use std::sync::mpsc::{self, Sender};

/// Gets the recording so far, and the process's account if one was asked for and could be taken.
pub type Reader = Box<dyn FnOnce(&Recording, Option<Account>) + Send>;

pub enum Request {
    /// Tries again to record a process that may have refused so far.
    Follow(i32),
    Read {
        pid: i32,
        wants_account: bool,
        reader: Reader,
    },
}

/// Passes requests on to the recording.
pub struct Requests(pub(super) Box<dyn Fn(Request) + Send + Sync>);

impl Requests {
    pub fn follow(&self, pid: i32) {
        self.0(Request::Follow(pid));
    }

    /// Runs `read` once all that the process has done so far is in the recording. `None` if it is not being recorded.
    pub fn read<T: Send + 'static>(
        &self,
        pid: i32,
        wants_account: bool,
        read: impl FnOnce(&Recording, Option<Account>) -> T + Send + 'static,
    ) -> Option<T> {
        let (to_us, answer): (Sender<T>, _) = mpsc::channel();
        let reader: Reader = Box::new(move |recording, account| drop(to_us.send(read(recording, account))));
        self.0(Request::Read { pid, wants_account, reader });
        answer.recv().ok()
    }
}
