//! Chooses each stream's mean interval between samples, to learn the most for the time that threads spend waiting.
//!
//! A sample that stays allocated says who holds memory; one that is freed at once says little. So a stream
//! whose blocks survive is sampled in proportion to what it holds, and the rest share the time budget.

mod sections;
#[cfg(test)]
mod tests;

use crate::probe::channel::SampleStream;
use rustc_hash::FxHashMap;
use sections::SectionDemands;

/// The share of wall time that samples may take.
const BUDGET: f64 = 0.004;
/// What a sample costs after its thread has gone on, in seconds.
const COST_AFTER_RELEASE: f64 = 15e-6;
/// What a queued sample costs the recorder, and a guess at what it costs its thread.
const COST_OF_UNQUEUEING: f64 = 4e-6;
const FIRST_COST_OF_QUEUEING: f64 = 5e-6;
/// A thread that took longer was stopped or displaced meanwhile.
const LONGEST_QUEUEING: f64 = 100e-6;
/// Samples are queued once the process has had so many lately, unless too few of a stream's attempts succeed.
const FEWEST_SAMPLES_FOR_QUEUE: f64 = 16.0;
const ATTEMPTS_ON_TRUST: f64 = 16.0;
const LEAST_SHARE_QUEUED: f64 = 0.4;
/// Small blocks that stay may be few among many that go. So a queued stream of them has this many times the budget,
/// for a while after its start, and after the least that it held during a period was more than ever before.
const DENSE_BOOST: f64 = 5.0;
const DENSE_SECONDS: f64 = 2.0;
const FLOOR_PERIOD: f64 = 0.5;
const FINEST_INTERVAL: f64 = 65536.0;
/// No sample stands for more bytes than this, or its own.
const MOST_STOOD_FOR: f64 = 1e12;
/// Each stream keeps about this many live samples, so what it holds is known to about ±9%.
const SAMPLES_PER_HOLDING: f64 = 256.0;
/// Where more streams than this are busy, they share those samples: each thread's temporaries seem to survive at first.
const MOST_FAVOURED_STREAMS: f64 = 32.0;
/// The live samples of the whole process, which bounds the table of live samples.
const SAMPLES_IN_ALL: f64 = 4096.0;
/// One such block may be most of a process, and filling it takes far longer than a sample. A stream of them gets so
/// many samples a second, whatever has been spent.
const HUGE_BLOCK: u64 = 16 << 20;
const HUGE_RATE: f64 = 50.0;
/// Blocks of so many intervals would be missed so rarely that no range could describe it. All of them are sampled.
const CERTAIN_INTERVALS: f64 = 2.0;
/// Rates are averaged over about this many seconds.
const AVERAGING_SECONDS: f64 = 3.0;
const RECENT: f64 = 0.4;
/// Unspent time that may be saved up, and the debt that surviving blocks may run up, in seconds.
const MOST_CREDIT: f64 = 0.02;
const TOLERATED_DEBT: f64 = 0.25;
/// Beyond that, intervals double with each of these, up to so many times. More would blind a recording for minutes.
const DEBT_PER_DOUBLING: f64 = 0.05;
const MOST_DEBT: f64 = TOLERATED_DEBT + 5.0 * DEBT_PER_DOUBLING;

/// At a section's start, no more streams of other threads get a new countdown.
const MOST_NARROWED: usize = 256;

#[derive(Clone, Copy)]
struct StreamStatistics {
    /// The mean with which the running countdown was drawn.
    interval: f64,
    /// Whether the running countdown ends with the next block instead.
    is_certain: bool,
    held: f64,
    /// Of the last sample, or 0 if that call failed.
    last_size: u64,
    /// These fade with time. `high_water` is the most that was still held after a free.
    high_water: f64,
    freed: f64,
    samples: f64,
    seconds: f64,
    /// So do these: the samples that were queued, and those that were to be but had to wait.
    queued: f64,
    not_queued: f64,
    /// The least that it has held during this period, and the most of that in any earlier one.
    floor: f64,
    highest_floor: f64,
    dense_seconds_left: f64,
}

pub struct IntervalController {
    streams: FxHashMap<SampleStream, StreamStatistics>,
    held: f64,
    /// The sum of the streams' high_waters.
    high_waters: f64,
    /// Fading sums, whose ratio is the cost of a sample.
    spent: f64,
    samples: f64,
    new_samples: f64,
    /// The same for queued samples.
    spent_on_queueing: f64,
    queued: f64,
    newly_queued: f64,
    /// Of those, the ones that the budget pays for.
    queued_to_charge: f64,
    since_floors: f64,
    credit: f64,
    /// Fades with `RECENT`.
    lately_spent: f64,
    /// Samples a second for each busy stream.
    fair_rate: f64,
    busy_streams: f64,
    boost: f64,
    /// The share of wall time that samples may take here.
    budget: f64,
    random: fastrand::Rng,
    pub sections: SectionDemands,
    /// The seconds that sections have cost during this tick, and the part of those that their own budget pays for.
    spent_on_sections: f64,
    charged_to_sections: f64,
}

impl IntervalController {
    pub fn new() -> Self {
        Self {
            streams: FxHashMap::default(),
            held: 0.0,
            high_waters: 0.0,
            spent: 10.0 * 50e-6,
            samples: 10.0,
            new_samples: 0.0,
            spent_on_queueing: 0.0,
            queued: 0.0,
            newly_queued: 0.0,
            queued_to_charge: 0.0,
            since_floors: 0.0,
            credit: MOST_CREDIT,
            lately_spent: 0.0,
            fair_rate: 20.0,
            busy_streams: 1.0,
            boost: 1.0,
            budget: BUDGET,
            random: fastrand::Rng::new(),
            sections: SectionDemands::new(),
            spent_on_sections: 0.0,
            charged_to_sections: 0.0,
        }
    }

    pub fn first_countdowns(&mut self) -> Vec<u64> {
        (0..SampleStream::COUNT).map(|_| self.exponential(FINEST_INTERVAL)).collect()
    }

    fn exponential(&mut self, mean: f64) -> u64 {
        (-mean * (1.0 - self.random.f64()).ln()).min((1u64 << 60) as f64) as u64
    }

    fn statistics(&mut self, stream: SampleStream) -> &mut StreamStatistics {
        self.streams.entry(stream).or_insert(StreamStatistics {
            interval: FINEST_INTERVAL,
            is_certain: false,
            held: 0.0,
            last_size: 0,
            high_water: 0.0,
            freed: 0.0,
            samples: 0.0,
            seconds: 0.0,
            queued: 0.0,
            not_queued: 0.0,
            floor: 0.0,
            highest_floor: 0.0,
            dense_seconds_left: if stream.is_of_small_blocks() { DENSE_SECONDS } else { 0.0 },
        })
    }

    fn count_sample(&mut self, stream: SampleStream) -> &mut StreamStatistics {
        self.new_samples += 1.0;
        let statistics = self.statistics(stream);
        statistics.samples += 1.0;
        statistics
    }

    /// Counts a sample, and returns how many blocks like it it stands for.
    pub fn sampled(&mut self, stream: SampleStream, size: u64) -> f64 {
        if self.is_narrowed(stream) {
            self.spend_on_section(self.cost_of_waiting());
        }
        self.weigh_sample(stream, size)
    }

    /// Whether a section has it sampled more densely than usual.
    fn is_narrowed(&self, stream: SampleStream) -> bool {
        let widest = self.sections.widest_interval(stream);
        widest.is_finite() && self.streams.get(&stream).is_some_and(|it| widest < self.usual_interval(it))
    }

    fn spend_on_section(&mut self, seconds: f64) {
        self.spent_on_sections += seconds;
        self.charged_to_sections += if self.sections.has_limit() { 0.0 } else { seconds };
    }

    /// The thread has waited as for a sample, at the program's own wish.
    pub fn note_mark(&mut self) {
        self.new_samples += 1.0;
        self.spent_on_sections += self.cost_of_waiting();
    }

    /// The thread has waited while a section's block was weighed.
    pub fn note_unmap(&mut self) {
        self.new_samples += 1.0;
        self.spend_on_section(self.cost_of_waiting());
    }

    /// The streams whose running countdown is too wide for a section that has just begun in the thread of `own`.
    pub fn too_wide_for_section(&mut self, own: SampleStream) -> Vec<SampleStream> {
        let is_too_wide = |stream: SampleStream, least: f64| {
            let (interval, is_certain) =
                self.streams.get(&stream).map_or((FINEST_INTERVAL, false), |it| (it.interval, it.is_certain));
            !is_certain && interval > 2.0 * self.sections.widest_interval(stream).max(least)
        };
        let mut streams: Vec<SampleStream> = own.of_same_thread().filter(|&stream| is_too_wide(stream, 0.0)).collect();
        let least = if self.sections.has_limit() { 0.0 } else { FINEST_INTERVAL };
        let others =
            self.streams.keys().copied().filter(|&stream| is_too_wide(stream, least) && !streams.contains(&stream));
        streams.extend(others.take(MOST_NARROWED).collect::<Vec<_>>());
        streams
    }

    fn weigh_sample(&mut self, stream: SampleStream, size: u64) -> f64 {
        let statistics = self.count_sample(stream);
        let chance = if statistics.is_certain { 1.0 } else { -(-(size.max(1) as f64) / statistics.interval).exp_m1() };
        let scale = chance.recip().min(MOST_STOOD_FOR / size.max(1) as f64).max(1.0);
        statistics.last_size = size;
        statistics.held += scale * size as f64;
        self.held += scale * size as f64;
        self.sections.note_sample(stream, scale * size as f64);
        scale
    }

    /// The same for a sample that was queued, and whose thread has drawn the next countdown with this mean.
    pub fn queued(&mut self, stream: SampleStream, size: u64, next_mean: u64) -> f64 {
        let is_narrowed = self.is_narrowed(stream);
        let scale = self.weigh_sample(stream, size);
        self.new_samples -= 1.0;
        self.queued += 1.0;
        self.newly_queued += 1.0;
        let statistics = self.statistics(stream);
        statistics.queued += 1.0;
        statistics.interval = next_mean as f64;
        statistics.is_certain = false;
        let is_dense = statistics.dense_seconds_left > 0.0;
        self.queued_to_charge += if is_dense && !is_narrowed { DENSE_BOOST.recip() } else { 1.0 };
        if is_narrowed {
            self.spend_on_section(self.cost_of_queueing());
        }
        scale
    }

    pub fn note_not_queued(&mut self, stream: SampleStream) {
        self.statistics(stream).not_queued += 1.0;
    }

    pub fn note_queueing_time(&mut self, seconds: f64) {
        self.spent_on_queueing += seconds.min(std::mem::take(&mut self.newly_queued) * LONGEST_QUEUEING);
    }

    /// The mean for the countdowns that a thread draws itself. `None` if the stream's samples should wait.
    pub fn mean_for_queue(&self, stream: SampleStream) -> Option<u64> {
        let statistics = self.streams.get(&stream)?;
        let attempts = statistics.queued + statistics.not_queued;
        let is_worthwhile = self.samples + self.new_samples + self.queued >= FEWEST_SAMPLES_FOR_QUEUE
            && (attempts < ATTEMPTS_ON_TRUST || statistics.queued >= LEAST_SHARE_QUEUED * attempts);
        let interval = self.wanted_interval(stream, statistics);
        // A stream's blocks differ by a factor of four, and the largest must not be among those that are all sampled.
        let may_be_certain = 4.0 * statistics.last_size as f64 >= CERTAIN_INTERVALS * interval;
        (is_worthwhile && !may_be_certain).then_some(interval as u64)
    }

    /// The samples a second that a stream may have if it is busy.
    fn rate_for(&self, statistics: &StreamStatistics) -> f64 {
        let queued = (statistics.queued / statistics.samples.max(1.0)).min(1.0);
        let waiting = self.cost_of_waiting();
        let gain = waiting / (queued * self.cost_of_queueing().min(waiting) + (1.0 - queued) * waiting);
        // Waits are paid from the ordinary budget, so only a stream that hardly ever waits is made dense.
        let is_dense = statistics.dense_seconds_left > 0.0 && queued > 0.9;
        self.fair_rate * gain * if is_dense { self.boost.max(DENSE_BOOST) } else { self.boost }
    }

    fn cost_of_queueing(&self) -> f64 {
        (self.spent_on_queueing + FIRST_COST_OF_QUEUEING) / (self.queued + 1.0) + COST_OF_UNQUEUEING
    }

    fn cost_of_waiting(&self) -> f64 {
        (self.spent + 50e-6) / (self.samples + 1.0)
    }

    /// Whether a block would have been sampled, had its stream's countdown been running as usual.
    pub fn would_sample(&mut self, stream: SampleStream, size: u64) -> bool {
        self.redraw(stream) < size
    }

    /// A loop of failed calls must not wait every time, so they count as churn. But one absurd size must not widen
    /// the interval at once: that would blind the stream, and inflate a sample that another thread has on its way.
    pub fn failed(&mut self, stream: SampleStream, size: u64) {
        let statistics = self.count_sample(stream);
        statistics.last_size = 0;
        statistics.freed += (size as f64).clamp(statistics.interval, 4.0 * statistics.interval);
    }

    /// `bytes` is the freed size times its sample's scale.
    pub fn freed(&mut self, stream: SampleStream, bytes: f64) {
        let statistics = self.statistics(stream);
        statistics.held = (statistics.held - bytes).max(0.0);
        statistics.floor = statistics.floor.min(statistics.held);
        let rise = (statistics.held - statistics.high_water).max(0.0);
        statistics.high_water += rise;
        statistics.freed += bytes;
        self.high_waters += rise;
        self.held = (self.held - bytes).max(0.0);
        self.sections.note_free(stream, bytes);
    }

    fn overdraft(&self) -> f64 {
        (-self.credit - TOLERATED_DEBT).max(0.0)
    }

    fn wanted_interval(&self, stream: SampleStream, statistics: &StreamStatistics) -> f64 {
        self.usual_interval(statistics).min(self.sections.widest_interval(stream))
    }

    fn usual_interval(&self, statistics: &StreamStatistics) -> f64 {
        // The newest sample has had no chance to be freed.
        let survived = (statistics.held - statistics.interval).max(0.0);
        let share_of = |held: f64| held / (held + statistics.freed).max(1.0);
        // A holding that has just been released is no churn, and may well be built again.
        let survival = share_of(survived).max(0.5 * share_of(statistics.high_water));
        let for_survivors = SAMPLES_PER_HOLDING * survival * (MOST_FAVOURED_STREAMS / self.busy_streams).min(1.0);
        // A new stream starts with a little allowance, so that a short burst is seen.
        let allowance = self.rate_for(statistics) * (statistics.seconds + 0.25) + for_survivors;
        let widening = (self.overdraft() / DEBT_PER_DOUBLING).exp2();
        // However dear samples are on a busy machine, the whole process gets as many as one stream otherwise does.
        let for_holding = (statistics.held / SAMPLES_PER_HOLDING).max(FINEST_INTERVAL) * widening;
        let for_holding = for_holding.min(self.held / SAMPLES_PER_HOLDING).max(FINEST_INTERVAL);
        // That goes for what is held again after a release too. Streams share those samples by how much they held.
        let for_refill = SAMPLES_PER_HOLDING * survival * statistics.high_water / self.high_waters.max(1.0);
        let was_huge = statistics.last_size >= HUGE_BLOCK;
        let for_huge = if was_huge { HUGE_RATE * self.budget / BUDGET * (statistics.seconds + 0.25) } else { 0.0 };
        let assured = for_refill.max(for_huge);
        (statistics.freed / (allowance / widening).max(assured)).max(for_holding).max(self.held / SAMPLES_IN_ALL)
    }

    /// The bytes until the stream's next sample.
    pub fn next_countdown(&mut self, stream: SampleStream) -> u64 {
        let statistics = *self.statistics(stream);
        let interval = self.wanted_interval(stream, &statistics);
        let is_certain = statistics.last_size as f64 >= CERTAIN_INTERVALS * interval;
        *self.statistics(stream) = StreamStatistics { interval, is_certain, ..statistics };
        self.redraw(stream)
    }

    /// A new countdown with the same mean. Exponential intervals have no memory, so this adds no bias.
    pub fn redraw(&mut self, stream: SampleStream) -> u64 {
        match self.streams.get(&stream) {
            Some(statistics) if statistics.is_certain => SampleStream::NEXT_BLOCK,
            statistics => self.exponential(statistics.map_or(FINEST_INTERVAL, |it| it.interval)),
        }
    }

    /// Streams whose interval dates from busier times, and that may not be sampled soon enough to get a new one.
    pub fn stale_streams(&self) -> Vec<SampleStream> {
        self.streams
            .iter()
            .filter(|(_, statistics)| statistics.interval > 2.0 * self.usual_interval(statistics))
            .map(|(&stream, _)| stream)
            .collect()
    }

    /// Processes that compete for the same processors must share one budget.
    pub fn share_budget(&mut self, part: f64) {
        self.budget = BUDGET * part;
    }

    /// Lets samples take this share of the time from now on.
    pub fn spend(&mut self, share: f64) {
        self.boost = (share / BUDGET).max(1.0);
    }

    /// `waited` is what threads really waited during the last `elapsed` seconds.
    pub fn advance(&mut self, elapsed: f64, waited: f64) {
        let fade = (-elapsed / AVERAGING_SECONDS).exp();
        let samples = std::mem::take(&mut self.new_samples);
        // A thread that job control stopped in a probe reports a wait that was not our doing.
        // Threads that wait side by side cannot lose the job more time than has passed.
        let spent = waited.min(samples * 0.01).min(elapsed) + samples * COST_AFTER_RELEASE;
        self.spent = self.spent * fade + spent;
        self.samples = self.samples * fade + samples;
        let spent = spent + std::mem::take(&mut self.queued_to_charge) * self.cost_of_queueing();
        let spent = (spent - std::mem::take(&mut self.spent_on_sections)).max(0.0);
        self.sections.advance(elapsed, std::mem::take(&mut self.charged_to_sections));
        self.credit = (self.credit + self.budget * self.boost * elapsed - spent).clamp(-MOST_DEBT, MOST_CREDIT);

        // Once a burst such as a program's imports is over, repaying it from the budget would take a minute.
        let forgetting = (-elapsed / RECENT).exp();
        self.lately_spent = self.lately_spent * forgetting + spent;
        if self.lately_spent < self.budget * RECENT {
            self.credit += self.overdraft() * (1.0 - forgetting);
        }

        self.high_waters *= fade;
        self.spent_on_queueing *= fade;
        self.queued *= fade;
        self.follow_floors(elapsed);
        for statistics in self.streams.values_mut() {
            statistics.high_water *= fade;
            statistics.freed *= fade;
            statistics.samples *= fade;
            statistics.queued *= fade;
            statistics.not_queued *= fade;
            statistics.seconds = statistics.seconds * fade + AVERAGING_SECONDS * (1.0 - fade);
        }
        // Quiet streams leave what they do not use to the busy ones.
        let claim =
            |it: &StreamStatistics| (it.samples * self.boost / (it.seconds + 0.25) / self.rate_for(it)).min(1.0);
        self.busy_streams = self.streams.values().map(claim).sum::<f64>().max(1.0);
        let thrift = (self.credit / DEBT_PER_DOUBLING).exp2().clamp(0.3, 1.0);
        self.fair_rate = thrift * self.budget / self.cost_of_waiting() / self.busy_streams;
    }

    fn follow_floors(&mut self, elapsed: f64) {
        self.since_floors += elapsed;
        if self.since_floors < FLOOR_PERIOD {
            return;
        }
        let period = std::mem::take(&mut self.since_floors);
        for (stream, statistics) in &mut self.streams {
            let floor = std::mem::replace(&mut statistics.floor, statistics.held);
            let is_growing = floor > statistics.highest_floor && stream.is_of_small_blocks();
            statistics.highest_floor = statistics.highest_floor.max(floor);
            statistics.dense_seconds_left =
                if is_growing { DENSE_SECONDS } else { statistics.dense_seconds_left - period };
        }
    }
}
