//! What the threads of a recording tell each other. Samples go by `sample/events.rs`, and records by `write/sender.rs`.

use super::requests::Request;
use super::state::SessionState;
use super::write::sender::{Key, RecordSender};
use crate::heap::Samples;
use crate::recording::{DeviceIndex, Ending, Identity, Progress, RootLayout, TraceEntry};
use crate::remote::Target;
use crate::remote::memory::ranges::Ranges;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

/// To a session's sampler, which reads these at the end of each tick.
pub enum Command {
    /// End at once and without an account, since memattach needs the memory back.
    Shed,
    SetPace(Pace),
    /// Has the aggregator deliver what it has, and answer with its live samples.
    AskForSamples(Sender<Samples>),
    SetCopied(Copied),
    /// The pages that another process has too, or `None` once that is out of date.
    SetSharedPages(Option<Ranges>),
    /// The pages that the process had at about its last fork.
    SetResidentPages(Ranges),
    /// A snapshot has found lost references to objects like these.
    LookForLost(Vec<RootLayout>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    /// The part of the usual sampling budget that each process gets.
    pub budget_part: f64,
    /// The job is being watched, and is far from any limit.
    pub is_calm: bool,
}

/// How many bytes a process had copied at some time, of the pages that `fork` shared.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Copied {
    pub bytes: u64,
    pub time_ms: u64,
}

/// To the thread that samples page faults.
pub enum FaultHint {
    /// RSS has risen this much further than allocations explain.
    Unexplained(u64),
    Copied(u64),
    /// The process copies enough shared pages to ask where.
    CopiesMatter,
    Stop,
}

/// To the thread that runs the process tree.
pub enum Notice {
    Progress(Key, Progress),
    /// Whether nothing has happened in this process for a while.
    Idle(Key, bool),
    AllocationFailed(Key),
    /// A request for device memory has failed, and its thread is being held.
    CudaOom(Key, DeviceIndex, TraceEntry),
    /// Page faults are sampled from now on, and so many resident bytes were listed for that.
    SamplingFaults(Key, u64),
    /// A thread waits to run the program whose path is at this address.
    Exec {
        state: Arc<SessionState>,
        tid: i32,
        path: u64,
    },
    /// An attempt to record this process is over. It has an identity if it has a session now.
    Tried(i32, Option<Identity>),
    /// This process cannot be recorded, for this reason.
    Refused(i32, String),
    /// There is no ending if the session has run into a bug.
    Ended(SessionHandle, Option<Ending>),
    /// A capture is over. It has a reason if `watch` is to report it.
    Captured(Option<String>),
    Request(Request),
}

/// How other threads reach a running session.
#[derive(Clone)]
pub struct SessionHandle {
    pub state: Arc<SessionState>,
    pub sender: RecordSender,
    pub commands: Sender<Command>,
    /// False once its sampler has stopped, while it removes the probes and takes its account.
    pub answers_probes: bool,
}

impl SessionHandle {
    pub fn key(&self) -> Key {
        self.sender.key
    }

    pub fn pid(&self) -> i32 {
        self.state.target.process.pid
    }

    /// Does nothing if its sampler has stopped.
    pub fn send(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    /// `None` if the recording ends first, or the aggregator is too far behind.
    pub fn ask_for_samples(&self) -> Option<Samples> {
        const PATIENCE: Duration = Duration::from_secs(5);
        let (asker, answer) = mpsc::channel();
        self.send(Command::AskForSamples(asker));
        answer.recv_timeout(PATIENCE).ok()
    }

    pub fn followed(&self) -> Followed {
        Followed { target: self.state.target.clone(), sender: self.sender.clone(), began: self.state.began }
    }
}

/// A process in the recording, with or without a session, and where its records go.
#[derive(Clone)]
pub struct Followed {
    pub target: Arc<Target>,
    pub sender: RecordSender,
    pub began: Instant,
}

impl Followed {
    pub fn pid(&self) -> i32 {
        self.target.process.pid
    }

    pub fn elapsed_ms(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }
}
