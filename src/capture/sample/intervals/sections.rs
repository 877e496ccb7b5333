//! The narrower intervals that open sections ask for.
//!
//! A stream's usual interval follows the whole process, and may be far more than a short section ever holds. So in each
//! section it starts small again, and widens with what the section holds and with the samples that it has had.

use crate::probe::channel::SampleStream;
use rustc_hash::FxHashMap;

const FINEST_INTERVAL: f64 = 16384.0;
const SAMPLES_PER_HOLDING: f64 = 256.0;
const SAMPLES_PER_DOUBLING: f64 = 256.0;
/// A section with a budget gets this many samples for so many bytes, which tells them to about ±7%, whatever that costs.
const SAMPLES_PER_LIMIT: f64 = 1024.0;
const FINEST_FOR_LIMIT: f64 = 64.0;
const SAMPLES_PER_DOUBLING_FOR_LIMIT: f64 = 32768.0;
/// The others share this part of the time, and may save up so many seconds.
const BUDGET: f64 = 0.02;
const MOST_CREDIT: f64 = 0.1;
/// They get half as many samples with each of these debts. Blocks of a mebibyte are still sampled at their start.
const DEBT_PER_DOUBLING: f64 = 0.02;
const MOST_DEBT: f64 = 8.0 * DEBT_PER_DOUBLING;
const WIDEST_START: f64 = 524_288.0;
/// Beyond so many live samples, intervals double with each further thousand, since their table has room for 65,536.
const MOST_LIVE_SAMPLES: f64 = 24_000.0;

#[derive(Clone, Copy, Default)]
struct StreamInSection {
    gained: f64,
    samples: f64,
}

struct Demand {
    number: u32,
    limit: Option<u64>,
    streams: FxHashMap<SampleStream, StreamInSection>,
}

pub struct SectionDemands {
    open: Vec<Demand>,
    /// In seconds.
    credit: f64,
    live_samples: f64,
}

impl SectionDemands {
    pub fn new() -> Self {
        Self { open: Vec::new(), credit: MOST_CREDIT, live_samples: 0.0 }
    }

    pub fn begin(&mut self, number: u32, limit: Option<u64>) {
        self.open.push(Demand { number, limit, streams: FxHashMap::default() });
    }

    /// Returns the widest interval that it has come to ask for.
    pub fn end(&mut self, number: u32) -> u64 {
        let Some(index) = self.open.iter().position(|demand| demand.number == number) else { return 0 };
        let demand = self.open.remove(index);
        let used = demand.streams.values().copied().chain([StreamInSection::default()]);
        used.map(|stream| self.interval_for(demand.limit, StreamInSection { gained: 0.0, ..stream }) as u64)
            .max()
            .unwrap_or(0)
    }

    pub(super) fn has_limit(&self) -> bool {
        self.open.iter().any(|demand| demand.limit.is_some())
    }

    pub(super) fn note_sample(&mut self, stream: SampleStream, bytes: f64) {
        self.live_samples += 1.0;
        for demand in &mut self.open {
            let own = demand.streams.entry(stream).or_default();
            own.gained += bytes;
            own.samples += 1.0;
        }
    }

    pub(super) fn note_free(&mut self, stream: SampleStream, bytes: f64) {
        self.live_samples = (self.live_samples - 1.0).max(0.0);
        for own in self.open.iter_mut().filter_map(|demand| demand.streams.get_mut(&stream)) {
            own.gained = (own.gained - bytes).max(0.0);
        }
    }

    /// Infinite outside any section.
    pub(super) fn widest_interval(&self, stream: SampleStream) -> f64 {
        let of =
            |demand: &Demand| self.interval_for(demand.limit, demand.streams.get(&stream).copied().unwrap_or_default());
        self.open.iter().map(of).fold(f64::INFINITY, f64::min)
    }

    fn interval_for(&self, limit: Option<u64>, stream: StreamInSection) -> f64 {
        let thrift = ((-self.credit).max(0.0) / DEBT_PER_DOUBLING).exp2();
        let (finest, per_holding, per_doubling) = match limit {
            Some(limit) => {
                let finest = (limit as f64 / SAMPLES_PER_LIMIT).max(FINEST_FOR_LIMIT);
                (finest, SAMPLES_PER_LIMIT, SAMPLES_PER_DOUBLING_FOR_LIMIT)
            }
            None => ((FINEST_INTERVAL * thrift).min(WIDEST_START), SAMPLES_PER_HOLDING, SAMPLES_PER_DOUBLING / thrift),
        };
        let crowding = ((self.live_samples - MOST_LIVE_SAMPLES).max(0.0) / 1000.0).exp2();
        (finest * (stream.samples / per_doubling).exp2()).max(stream.gained / per_holding) * crowding
    }

    pub(super) fn advance(&mut self, elapsed: f64, spent: f64) {
        self.credit = (self.credit + BUDGET * elapsed - spent).clamp(-MOST_DEBT, MOST_CREDIT);
    }
}
