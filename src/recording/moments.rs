//! What is noted once: limits, triggers, deaths, and where each thread stood.

use super::{Frame, StackId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    /// Such as `the limit of cgroup /job`.
    pub name: String,
    pub bytes: u64,
    /// Without the page cache that the kernel would give up first.
    pub used: u64,
}

impl Limit {
    pub fn headroom(&self) -> u64 {
        self.bytes.saturating_sub(self.used)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// Why `watch` took a capture, to follow the word "because".
    Trigger(String),
    /// An allocation got no memory.
    Failure { stack: StackId, bytes: u64 },
    /// With the limit that was reached.
    OomKill(Limit),
    /// It died of this signal, and not for memory as far as can be told.
    Signal(i32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThreadStack {
    /// 0 where only Python's frames were read.
    pub tid: u32,
    pub name: String,
    /// Outermost first.
    pub frames: Vec<Frame>,
}
