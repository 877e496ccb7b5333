//! What is noted at one moment: limits, triggers, deaths and each thread's stack.

use super::stacks::{Frame, StackId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    /// Such as `the limit of cgroup /job`.
    pub name: String,
    pub bytes: u64,
    /// Without the page cache that the kernel would give up first.
    pub used: u64,
}

impl Limit {
    /// The name of the only limit that each process has to itself. Recordings hold it, so it stays.
    pub const ADDRESS_SPACE: &str = "its limit on address space (ulimit -v)";

    pub fn is_of_address_space(&self) -> bool {
        self.name == Self::ADDRESS_SPACE
    }

    pub fn headroom(&self) -> u64 {
        self.bytes.saturating_sub(self.used)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TriggerKind {
    Other,
    /// The user asked for it, by a signal.
    Requested,
    AllocationFailed,
    /// The job was stalled waiting for memory.
    Pressure,
    CgroupOom,
    /// RSS reached the size that the user gave.
    RssThreshold,
    /// Memory came close to a limit, hard or soft.
    NearLimit,
    CudaOom,
}

/// Why `watch` took a capture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trigger {
    pub kind: TriggerKind,
    /// For people, to follow the word "because".
    pub text: String,
}

impl Trigger {
    pub fn new(kind: TriggerKind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into() }
    }
}

impl From<String> for Trigger {
    fn from(text: String) -> Self {
        Self::new(TriggerKind::Other, text)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Trigger(Trigger),
    /// An allocation got no memory.
    Failure {
        stack: StackId,
        bytes: u64,
    },
    /// With the limit that was reached.
    OomKill(Limit),
    /// It died of this signal, and not for memory as far as can be told.
    Signal(i32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadStack {
    /// 0 where only Python's frames were read.
    pub tid: u32,
    pub name: String,
    /// Outermost first.
    pub frames: Vec<Frame>,
}
