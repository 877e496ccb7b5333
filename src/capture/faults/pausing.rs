//! An open counter makes each switch of its thread dearer. So a process that switches much has none while it is flat.

use super::SMALLEST_UNEXPLAINED;
use std::time::Duration;

/// From so many switches a second, the counters take about half a percent of the time.
const MANY_SWITCHES: f64 = 2000.0;
const FIRST_PERIOD: Duration = Duration::from_secs(1);
/// After each pause that growth has ended, the periods are this many times as long, so that slow growth is still seen.
const LENGTHENING: u32 = 4;
/// A process that has grown by less in one period is flat.
const SMALLEST_GROWTH: u64 = 512 << 10;

pub struct Pausing {
    period: Duration,
    /// The most by which a flat period has risen and fallen again. Temporaries do that, and are no growth.
    swing: u64,
    state: State,
}

enum State {
    Starting,
    /// With the figures at the start of this period, and the highest since.
    Sampling {
        since: Duration,
        unexplained: u64,
        switches: u64,
        highest: u64,
    },
    Paused {
        lowest: u64,
    },
}

impl Pausing {
    pub fn new() -> Self {
        Self { period: FIRST_PERIOD, swing: 0, state: State::Starting }
    }

    /// For a figure from between two calls of `is_paused`.
    pub fn note_peak(&mut self, unexplained: u64) {
        if let State::Sampling { highest, .. } = &mut self.state {
            *highest = unexplained.max(*highest);
        }
    }

    /// `count_switches` is asked only once in a period.
    pub fn is_paused(&mut self, now: Duration, unexplained: u64, count_switches: impl Fn() -> u64) -> bool {
        let new_period = |switches| State::Sampling { since: now, unexplained, switches, highest: unexplained };
        match self.state {
            State::Starting => self.state = new_period(count_switches()),
            State::Sampling { since, .. } if now < since + self.period => self.note_peak(unexplained),
            State::Sampling { since, unexplained: before, switches: switches_before, highest } => {
                let switches = count_switches();
                let rate = switches.saturating_sub(switches_before) as f64 / (now - since).as_secs_f64();
                let pauses = rate >= MANY_SWITCHES && unexplained < before + SMALLEST_GROWTH;
                if pauses {
                    self.swing = highest.saturating_sub(unexplained);
                }
                self.state = if pauses { State::Paused { lowest: unexplained } } else { new_period(switches) };
            }
            State::Paused { lowest } if unexplained >= lowest + self.swing + SMALLEST_UNEXPLAINED => {
                self.period = self.period.saturating_mul(LENGTHENING);
                self.state = new_period(count_switches());
            }
            State::Paused { lowest } => self.state = State::Paused { lowest: lowest.min(unexplained) },
        }
        matches!(self.state, State::Paused { .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of ten minutes for which the counters are open.
    fn share_sampled(bytes_a_second: u64, switches_a_second: u64) -> f64 {
        let mut pausing = Pausing::new();
        let is_sampled = |&second: &u64| {
            !pausing.is_paused(Duration::from_secs(second), second * bytes_a_second, || second * switches_a_second)
        };
        (0..600).filter(is_sampled).count() as f64 / 600.0
    }

    #[test]
    fn only_a_flat_process_that_switches_much_goes_without_counters() {
        assert!(share_sampled(0, 20_000) < 0.01);
        assert_eq!(share_sampled(0, 100), 1.0);
        assert_eq!(share_sampled(1 << 20, 20_000), 1.0);
        assert!(share_sampled(100 << 10, 20_000) > 0.8);
    }

    #[test]
    fn temporaries_do_not_end_a_pause_for_long() {
        let (mut pausing, mut random) = (Pausing::new(), fastrand::Rng::with_seed(1));
        let is_sampled =
            |&tick: &u64| !pausing.is_paused(Duration::from_millis(200 * tick), random.u64(..10 << 20), || tick * 4000);
        assert!((0..3000).filter(is_sampled).count() < 600);
    }
}
