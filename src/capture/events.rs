//! What the sampler tells the ledger, in the order in which it happened.

use super::scene::Scene;
use crate::probe::channel::Call;
use crate::pyframes::Activation;
use crate::recording::Progress;
use crate::target::memory::Snapshot;
use std::ops::Range;
use std::sync::Arc;

/// Names a sampled block. Unlike an address, it is never used twice.
pub type BlockId = u64;

pub struct Sample {
    pub id: BlockId,
    pub range: Range<u64>,
    /// How many such blocks it stands for.
    pub scale: f64,
    pub call: Call,
    pub stack: Vec<Snapshot>,
    pub python: Vec<Activation>,
    pub python_is_cut: bool,
    pub scene: Arc<Scene>,
}

pub enum Event {
    Allocated(Box<Sample>),
    /// `remains` are the parts of a mapping that stay.
    Freed {
        id: BlockId,
        remains: Vec<(BlockId, Range<u64>)>,
    },
}

/// What happened during one tick.
pub struct Batch {
    pub events: Vec<Event>,
    /// As of the end of the tick.
    pub progress: Progress,
    /// From when to when nothing was sampled, in milliseconds.
    pub gap: Option<(u64, u64)>,
    pub stack_bytes: usize,
}
