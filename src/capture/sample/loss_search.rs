//! Looks at every new block of some sizes for a moment, to meet those that will be lost. They may be so tiny a share
//! of the bytes that ordinary sampling never does.

use super::batch_builder::BatchBuilder;
use super::burst::Burst;
use super::watchpoints::Watchpoints;
use crate::capture::state::SessionState;
use crate::probe::channel::SampleStream;
use crate::recording::RootLayout;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const MOST_REPORTS: u32 = 16_000;
const MOST_WAITING: Duration = Duration::from_millis(400);
/// The objects of one round may all be innocent, and on a busy machine it sees few blocks.
const MOST_ROUNDS: u32 = 4;
const ROUND_LENGTH: Duration = Duration::from_secs(2);
const ENOUGH_REPORTS: u64 = 4000;

pub struct LossSearch<'a> {
    state: &'a SessionState,
    pub burst: Burst,
    suspects: Vec<RootLayout>,
    rounds: u32,
    round_began: Instant,
}

impl<'a> LossSearch<'a> {
    pub fn new(state: &'a SessionState) -> Self {
        let burst = Burst::new(MOST_REPORTS, MOST_WAITING);
        Self { state, burst, suspects: Vec::new(), rounds: 0, round_began: Instant::now() }
    }

    pub fn begin(&mut self, batches: &mut BatchBuilder, suspects: Vec<RootLayout>, watchpoints: &mut Watchpoints) {
        self.suspects = suspects;
        self.begin_round(batches, watchpoints);
    }

    fn begin_round(&mut self, batches: &mut BatchBuilder, watchpoints: &mut Watchpoints) {
        let (objects, native): (Vec<_>, Vec<_>) = self.suspects.iter().partition(|it| it.is_of_objects());
        let is_wanted = |stream: &SampleStream| {
            (stream.is_of_small_objects() && !objects.is_empty())
                || native.iter().any(|it: &RootLayout| stream.has_heap_blocks_of(it.smallest, it.largest))
        };
        self.burst.start(self.state, SampleStream::all().filter(is_wanted));
        if !self.state.has_extensions_reference.load(Relaxed) {
            watchpoints.release_all(batches);
        }
        watchpoints.look_for(objects);
        self.rounds += 1;
        log::info!(
            "process {}: the search for lost memory begins round {}",
            self.state.target.process.pid,
            self.rounds
        );
        self.round_began = Instant::now();
    }

    /// Whether a block of this size may become a lost one.
    pub fn is_suspect(&self, size: u64) -> bool {
        self.suspects.iter().any(|it| it.fits(size))
    }

    /// Returns whether the waits of this tick were the search's.
    pub fn end_tick(&mut self, batches: &mut BatchBuilder, waited: Duration, watchpoints: &mut Watchpoints) -> bool {
        let had_reports = self.burst.end_tick(waited);
        let lacks_evidence = |suspect: &RootLayout| match suspect.is_of_objects() {
            true => watchpoints.is_available() && !self.state.has_extensions_reference.load(Relaxed),
            false => self.burst.reports() < ENOUGH_REPORTS,
        };
        if self.rounds < MOST_ROUNDS
            && self.round_began.elapsed() > ROUND_LENGTH
            && self.suspects.iter().any(lacks_evidence)
        {
            self.begin_round(batches, watchpoints);
        }
        had_reports
    }
}
