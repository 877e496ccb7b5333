//! Unwinds the samples and adds them up by stack. Only this file and `live.rs` know of threads or a real process.

mod aggregator;
mod device_tracker;
mod heap_tracker;
mod live;
mod pending_stack;
mod pinned_memory;
mod process_view;
mod reference_tracker;
mod refusals;
mod residency;
mod section_tracker;
mod stacks;
mod step_profile;
mod step_tracker;
mod sums;
#[cfg(test)]
mod tests;
mod waiter;

pub use heap_tracker::HeapTracker;
pub use sums::Block;

use super::context::RecorderContext;
use super::messages::{FaultHint, Notice};
use super::sample::events::{Batch, CopiedStack};
use super::state::SessionState;
use super::write::sender::RecordSender;
use crate::heap::Samples;
use crate::probe::channel::Hold;
use crate::remote::pages::residency::Pagemap;
use aggregator::{Aggregator, Output};
use live::LiveProcess;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};

/// Where the aggregator's results go.
pub struct Senders<'a> {
    pub context: &'a RecorderContext<'a>,
    pub records: &'a RecordSender,
    pub faults: Sender<FaultHint>,
}

/// Returns the live samples when the sampler hangs up.
pub fn run(state: &SessionState, pagemap: Pagemap, inbox: Receiver<Batch<CopiedStack>>, senders: Senders) -> Samples {
    let process = LiveProcess::new(state, pagemap, senders.records);
    let mut aggregator = Aggregator::new(process, state.rss_start, senders.context.options.trace_length);
    while let Ok(first) = inbox.recv() {
        let mut batches: Vec<_> = [first].into_iter().chain(inbox.try_iter()).collect();
        let askers: Vec<_> = batches.iter_mut().flat_map(|batch| std::mem::take(&mut batch.askers)).collect();
        aggregator.replay(batches);
        if !askers.is_empty() {
            aggregator.deliver();
        }
        senders.forward(state, &mut aggregator);
        for asker in askers {
            let _ = asker.send(aggregator.samples());
        }
    }
    aggregator.finish();
    senders.forward(state, &mut aggregator);
    aggregator.samples()
}

impl Senders<'_> {
    fn forward(&self, state: &SessionState, aggregator: &mut Aggregator<LiveProcess>) {
        let key = self.records.key;
        state.has_extensions_reference.store(aggregator.references.has_extensions_reference(), Relaxed);
        for output in aggregator.take_outputs() {
            match output {
                Output::Updates(updates) => {
                    self.records.deliver(aggregator.process.take_new_stacks(), updates, Vec::new());
                }
                Output::Warning(warning) => self.records.warn(warning),
                Output::BlindSpot(spot) => self.records.note_blind_spot(spot),
                Output::AllocationFailed => self.context.notify(Notice::AllocationFailed(key)),
                Output::CudaOom(failed) if failed.is_plan_search => state.channel.hold(Hold::CudaOom, false),
                Output::CudaOom(failed) => {
                    if state.channel.is_holding(Hold::CudaOom) {
                        self.context.notify(Notice::CudaOom(key, failed.device, failed.request));
                    }
                }
                Output::Unexplained(bytes) => {
                    let _ = self.faults.send(FaultHint::Unexplained(bytes));
                }
            }
        }
    }
}
