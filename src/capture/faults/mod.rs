//! Finds out who makes pages resident without calling an allocator.

pub mod forks;
mod hints;
mod pausing;
pub mod perf;
mod polling;

pub use hints::Hints;

use super::messages::Notice;
use super::sample::pool::SamplerPool;
use super::write::sender::RecordSender;
use crate::remote::memory::ranges::Ranges;
use perf::PerfSampler;

/// Beside probes, faults are only sampled once RSS has risen by this much more than allocations explain.
pub const SMALLEST_UNEXPLAINED: u64 = 4 << 20;

/// Returns when it is told to stop.
pub fn run(pool: &SamplerPool, mut hints: Hints, sender: &RecordSender) {
    while pool.state.has_probes() && hints.unexplained < SMALLEST_UNEXPLAINED && !hints.copies_matter {
        if !hints.await_next() {
            return;
        }
    }
    let process = &pool.state.target.process;
    match PerfSampler::open(pool, sender) {
        Ok(sampler) => {
            log::info!("process {}: sampling page faults", process.pid);
            let resident =
                if forks::may_have_forked(process) { forks::resident_pages(process) } else { Ranges::default() };
            let listed = resident.total();
            pool.sampler().resident_pages = Some(resident);
            // From here on, `watch/splits.rs` keeps that list up to date.
            pool.context.notify(Notice::SamplingFaults(sender.key, listed));
            sampler.run(hints);
        }
        Err(error) => {
            log::info!("process {}: polling for page faults, since perf_event_open fails: {error}", process.pid);
            polling::run(pool, hints);
        }
    }
}
