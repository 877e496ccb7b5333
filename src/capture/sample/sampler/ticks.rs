//! What the sampler does at the end of each tick: it reads RSS, adds up the waits, and adjusts the intervals.

use super::{Sampler, TICKS_PER_SWEEP, high_water};
use crate::probe::channel::SampleStream;
use crate::recording::Ending;
use std::time::Instant;

impl Sampler<'_> {
    /// Returns the target's end, if that has come.
    pub fn end_tick(&mut self) -> Option<Ending> {
        let channel = &self.state.channel;
        self.catch_up();
        // In this order, an RSS that is already shrinking for the exit is never taken.
        let rss = self.state.target.process.rss();
        let ending = self.state.ending();
        if let (Some(rss), None) = (rss, ending) {
            self.batches.progress.rss_end = rss;
            self.sections.end_tick(&mut self.batches);
        }

        if ending.is_some() || self.ticks.is_multiple_of(TICKS_PER_SWEEP) {
            let high = high_water(self.state);
            if high > self.high_water_before && self.state.is_intact() {
                self.batches.progress.rss_high = high;
            }
        }
        let now = Instant::now();
        let waited = channel.waited().saturating_sub(self.waited_in_probes);
        self.waited_in_probes += waited;
        let seconds = (now - self.last_tick).as_secs_f64();
        let for_devices = self.devices.end_tick(&mut self.batches, &self.steps, seconds);
        let had_burst = self.losses.end_tick(&mut self.batches, waited, &mut self.watchpoints)
            | self.steps.end_tick(&mut self.batches, waited);
        let for_queue = channel.spent_on_queueing().saturating_sub(self.spent_on_queueing);
        self.spent_on_queueing += for_queue;
        let for_samples = if had_burst { 0.0 } else { waited.saturating_sub(for_queue).as_secs_f64() - for_devices };
        self.intervals.note_queueing_time(for_queue.as_secs_f64());
        self.intervals.advance(seconds, for_samples.max(0.0));
        if self.needs_waiting_threads() {
            self.queueing.close()
        } else {
            self.queueing.review()
        }
        let lost_before = self.batches.progress.lost;
        let last_ms = self.batches.progress.elapsed_ms;
        self.batches.progress.elapsed_ms = (now - self.began).as_millis() as u64;
        self.last_tick = now;
        self.ticks += 1;

        // A thread gave up on us. Frees were still followed, so the gap makes no false leak.
        let had_gap = !channel.set_sampling(true);
        self.dropped += channel.collect_abandoned();
        self.batches.progress.lost = self.dropped.saturating_add(channel.missed());
        let has_unanswered = had_gap || self.batches.progress.lost != lost_before;
        if has_unanswered {
            self.steps.end(&mut self.batches);
        }
        if has_unanswered || self.ticks.is_multiple_of(TICKS_PER_SWEEP) {
            self.renew_countdowns(has_unanswered);
        }
        self.batches.gap = had_gap.then_some((last_ms, self.batches.progress.elapsed_ms));
        self.batches.progress.waited_ns += waited.as_nanos() as u64;
        self.batches.progress.longest_wait_ns = channel.longest_wait().as_nanos() as u64;
        self.batches.progress.wait_histogram = channel.wait_histogram();
        ending
    }

    /// Narrows the intervals of streams that have gone quiet, and restarts countdowns that got no answer.
    pub(super) fn renew_countdowns(&mut self, restart: bool) {
        let channel = &self.state.channel;
        let process = &self.state.target.process;
        // A queued sample that is still in its slot must be weighed by the old interval.
        self.catch_up();
        let stale = self.intervals.stale_streams();
        if stale.is_empty() && !restart && !self.ticks.is_multiple_of(5 * TICKS_PER_SWEEP) {
            return;
        }
        let countdowns = channel.countdowns(process);
        for (stream, countdown) in SampleStream::all().filter_map(|s| Some((s, *countdowns.get(usize::from(s.0))?))) {
            // A countdown that has run out may have a sample on its way, which is weighted by the old interval.
            match (self.burst_with(stream), countdown) {
                (Some(_), _) if !restart => {}
                (Some(burst), _) => {
                    burst.leave(stream);
                    channel.set_countdown(process, stream, self.intervals.redraw(stream));
                }
                (None, None) => channel.set_countdown(process, stream, self.intervals.redraw(stream)),
                (None, Some(_)) if stale.contains(&stream) => {
                    self.queueing.set_mean(stream, None);
                    channel.set_countdown(process, stream, self.intervals.next_countdown(stream));
                }
                (None, Some(_)) => {}
            }
        }
    }
}
