//! What the user has asked of a recording.

use crate::recording::Trigger;
use crate::remote::procfs::group::Group;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub struct Options {
    pub duration: Option<Duration>,
    pub probing: Probing,
    /// Whether each process's recording ends with an account of its memory.
    pub accounts: bool,
    /// How long a sampled thread waits for a recorder that does not answer.
    pub max_wait: Duration,
    /// How many of each device's latest events are kept.
    pub trace_length: usize,
    /// The target has started us itself, through the Python package.
    pub is_driven: bool,
    /// The container or cgroup whose processes all belong to the job. The recording lasts as long as it does.
    pub group: Option<Group>,
    /// Only under `watch`.
    pub triggers: Option<Triggers>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probing {
    WhereSafe,
    Never,
    /// Also under a seccomp filter that cannot be read.
    Forced,
}

#[derive(Clone)]
pub struct Triggers {
    pub rss: Option<u64>,
    /// A signal handler sets this to ask for a capture.
    pub asked: Arc<AtomicBool>,
    /// The recording ends with its first capture.
    pub once: bool,
    /// What has triggered already, before attaching.
    pub pending: Option<Trigger>,
}
