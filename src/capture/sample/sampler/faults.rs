//! Turns page faults into samples.

use super::Sampler;
use crate::arch::ThreadState;
use crate::capture::sample::address_classifier::RegionKind;
use crate::capture::sample::batch_builder::ThreadContext;
use crate::capture::sample::events::Origin;
use crate::remote::perf::event::PerfSample;
use crate::remote::perf::page_faults::FaultKind;
use crate::remote::ptrace::stop::Thread;
use std::time::Instant;

impl Sampler<'_> {
    /// `count` is how many faults this one stands for.
    pub fn note_fault(&mut self, fault: PerfSample, kind: FaultKind, count: u64) {
        let began = Instant::now();
        let process = &self.state.target.process;
        self.catch_up();
        let is_copy = self.shared_pages.as_ref().is_some_and(|shared| shared.contains(fault.address));
        let is_repeated =
            !is_copy && self.resident_pages.as_ref().is_some_and(|resident| resident.contains(fault.address));
        let region_kind =
            if is_copy { RegionKind::Shared } else { self.classifier.region_kind(process, fault.address) };
        // Old memory that has to be read from a disk was touched before: it comes back from swap.
        let is_swapped_in = kind == FaultKind::Major && region_kind == RegionKind::Old;
        if region_kind != RegionKind::Probed && !is_repeated && !is_swapped_in {
            let thread = ThreadContext {
                thread_pointer: process.thread_pointer(fault.tid).unwrap_or(0),
                tid: fault.tid as u32,
                registers: fault.registers,
                stack: Some(fault.stack),
            };
            let page = fault.address - fault.address % fault.page_size;
            let sample = self.batches.take_sample(
                thread,
                Origin::Fault(region_kind),
                page..page.saturating_add(fault.page_size),
                count as f64,
            );
            self.batches.allocated(sample);
        }
        self.batches.progress.waited_ns += began.elapsed().as_nanos() as u64;
    }

    pub fn note_faulting_thread(&mut self, thread: &Thread, bytes: u64, region_kind: RegionKind) {
        let began = Instant::now();
        let page = self.state.page_size().bytes();
        let ThreadState { registers, thread_pointer } = thread.state();
        let thread = ThreadContext { tid: thread.tid.as_raw() as u32, thread_pointer, registers, stack: None };
        let sample =
            self.batches.take_sample(thread, Origin::Polled(region_kind), 0..page, (bytes / page).max(1) as f64);
        self.batches.allocated(sample);
        self.batches.progress.waited_ns += began.elapsed().as_nanos() as u64;
    }
}
