use super::*;

/// Feeds the controller blocks as a probe would, and adds up what the samples stand for.
struct Simulation {
    intervals: IntervalController,
    countdowns: Vec<u64>,
    waited: f64,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut intervals = IntervalController { random: fastrand::Rng::with_seed(seed), ..IntervalController::new() };
        Self { countdowns: intervals.first_countdowns(), intervals, waited: 0.0 }
    }

    /// Returns the estimate and its variance.
    fn allocate(&mut self, stream: u16, size: u64, count: u64, keep: bool) -> (f64, f64) {
        let (mut left, mut estimate, mut variance) = (count, 0.0, 0.0);
        let countdown = &mut self.countdowns[usize::from(stream)];
        while *countdown / size < left {
            left -= *countdown / size + 1;
            let scale = self.intervals.sampled(SampleStream(stream), size);
            estimate += scale * size as f64;
            variance += (scale * scale - scale) * (size as f64).powi(2);
            *countdown = self.intervals.next_countdown(SampleStream(stream));
            self.waited += 100e-6;
            if !keep {
                self.intervals.freed(SampleStream(stream), scale * size as f64);
            }
        }
        *countdown -= left * size;
        (estimate, variance)
    }

    fn tick(&mut self) -> f64 {
        self.intervals.advance(0.02, self.waited);
        std::mem::take(&mut self.waited)
    }
}

#[test]
fn churn_stays_within_the_budget_and_is_counted_without_bias() {
    let (mut simulation, mut waited, mut estimate) = (Simulation::new(1), 0.0, 0.0);
    for _ in 0..3000 {
        estimate += (0..8).map(|stream| simulation.allocate(stream, 1 << 18, 100, false).0).sum::<f64>();
        waited += simulation.tick();
    }
    assert!((0.5 * BUDGET..1.2 * BUDGET).contains(&(waited / 60.0)), "{waited}");
    assert!((estimate / (3000.0 * 800.0 * f64::from(1 << 18)) - 1.0).abs() < 0.08);
}

/// Ten seconds of queued samples from one stream of small objects. Returns the estimate of those that are kept, its
/// variance, and the time that the samples took.
fn queue_churn(seed: u64, objects_per_tick: u64, kept_per_tick: u64) -> (f64, f64, f64) {
    const SIZE: u64 = 64;
    const COST: f64 = 6e-6;
    let Simulation { mut intervals, .. } = Simulation::new(seed);
    let stream = SampleStream::all().find(|stream| stream.is_of_small_objects()).unwrap();
    let mut random = fastrand::Rng::with_seed(!seed);
    let (mut countdown, mut estimate, mut variance, mut spent) = (intervals.redraw(stream), 0.0, 0.0, 0.0);
    for _ in 0..500 {
        let (mut left, mut samples) = (objects_per_tick, 0.0);
        while countdown / SIZE < left {
            left -= countdown / SIZE + 1;
            let mean = intervals.mean_for_queue(stream).unwrap_or(FINEST_INTERVAL as u64);
            let scale = intervals.queued(stream, SIZE, mean);
            (countdown, samples) = (intervals.redraw(stream), samples + 1.0);
            if random.u64(..objects_per_tick) < kept_per_tick {
                estimate += scale * SIZE as f64;
                variance += (scale * SIZE as f64).powi(2);
            } else {
                intervals.freed(stream, scale * SIZE as f64);
            }
        }
        countdown -= left * SIZE;
        spent += samples * COST;
        intervals.note_queueing_time(samples * COST);
        intervals.advance(0.02, 0.0);
    }
    (estimate, variance, spent)
}

#[test]
fn a_small_leak_in_queued_churn_is_known_without_bias_and_churn_alone_stays_cheap() {
    let truth = 500.0 * 330.0 * 64.0;
    let runs: Vec<_> = (0..40).map(|seed| queue_churn(seed, 40_000, 330)).collect();
    let mean = runs.iter().map(|run| run.0).sum::<f64>() / 40.0;
    assert!((mean / truth - 1.0).abs() < 0.05, "{mean}");
    let is_good = |(estimate, variance, spent): &&(f64, f64, f64)| {
        (estimate - truth).abs() <= 2.0 * variance.sqrt()
            && 2.0 * variance.sqrt() < 0.2 * truth
            && spent / 10.0 < DENSE_BOOST * BUDGET
    };
    assert!(runs.iter().filter(is_good).count() >= 34, "{runs:?}");
    let (.., spent) = queue_churn(0, 400_000, 0);
    let with_dense_start = BUDGET * (10.0 + (DENSE_BOOST - 1.0) * DENSE_SECONDS);
    assert!(spent < with_dense_start, "{spent}");
}

#[test]
fn a_crowd_at_the_start_does_not_hide_a_later_leak() {
    let mut simulation = Simulation::new(1);
    for stream in 0..500 {
        let _ = simulation.allocate(stream, 100_000, 1, false);
    }
    simulation.waited = 20.0;
    simulation.tick();
    let (estimate, variance) = simulation.allocate(500, 4096, 25_600, true);
    assert!(estimate > 0.0 && 2.0 * variance.sqrt() < 0.2 * estimate, "{estimate} {variance}");
}

#[test]
fn a_holding_beside_churn_is_known_to_a_fifth_and_its_range_is_honest() {
    const HELD: u64 = 200 << 20;
    for size in [64, 4096, 8 << 20] {
        let covered = (0..100).filter(|&seed| {
            let (mut simulation, mut estimate, mut variance) = (Simulation::new(seed), 0.0, 0.0);
            for tick in 0..100 {
                simulation.allocate(1, 8 << 20, 20, false);
                if tick >= 75 {
                    let (bytes, spread) = simulation.allocate(2, size, HELD / size / 25, true);
                    (estimate, variance) = (estimate + bytes, variance + spread);
                }
                simulation.tick();
            }
            assert!(2.0 * variance.sqrt() < 0.2 * HELD as f64);
            (estimate - HELD as f64).abs() <= 2.0 * variance.sqrt() + 1.0
        });
        assert!(covered.count() >= 88, "{size}");
    }
}

#[test]
fn blocks_that_would_rarely_be_missed_are_counted_exactly() {
    for seed in 0..100 {
        assert_eq!(Simulation::new(seed).allocate(0, 1 << 20, 100, true).0.round() as u64 >> 10, 100 << 10);
    }
}

#[test]
fn where_samples_are_dear_holdings_are_still_known_and_their_cost_is_bounded() {
    let (mut simulation, mut estimate, mut variance, mut waited) = (Simulation::new(1), 0.0, 0.0, 0.0);
    for tick in 0..400 {
        simulation.intervals.credit = -MOST_DEBT;
        let (bytes, spread) = simulation.allocate(tick % 40, 4096, 256, true);
        (estimate, variance, waited) = (estimate + bytes, variance + spread, waited + simulation.tick());
    }
    assert!(2.0 * variance.sqrt() < 0.12 * estimate, "{estimate} {variance}");
    assert!(waited < 1200.0 * 100e-6, "{waited}");
}

#[test]
fn huge_blocks_are_seen_where_samples_are_dear_and_a_loop_of_them_costs_little() {
    let (mut simulation, mut seen, mut waited) = (Simulation::new(1), 0, 0.0);
    for tick in 0..500 {
        simulation.intervals.credit = -MOST_DEBT;
        seen += u32::from(tick % 5 == 0 && simulation.allocate(0, 200 << 20, 1, false).0 > 0.0);
        simulation.allocate(1, 200 << 20, 2000, false);
        waited += simulation.tick();
    }
    assert!(seen >= 95, "{seen}");
    assert!(waited / 10.0 < 0.01, "{waited}");
}

#[test]
fn a_holding_that_is_built_again_is_known_again() {
    let mut simulation = Simulation::new(1);
    let (first, _) = simulation.allocate(0, 4096, 16_384, true);
    for _ in 0..256 {
        simulation.intervals.freed(SampleStream(0), first / 256.0);
    }
    simulation.tick();
    simulation.countdowns[0] = simulation.intervals.next_countdown(SampleStream(0));
    let (estimate, variance) = simulation.allocate(0, 4096, 16_384, true);
    assert!(2.0 * variance.sqrt() < 0.25 * estimate, "{estimate} {variance}");
}

#[test]
fn a_refill_is_known_where_samples_are_dear_and_endless_refills_cost_little() {
    const HELD: u64 = 64 << 20;
    for seed in 0..20 {
        let mut simulation = Simulation::new(seed);
        let mut waited = 0.0;
        for round in 0..200 {
            simulation.intervals.credit = -MOST_DEBT;
            let (estimate, variance) = simulation.allocate(0, 64, HELD / 64, true);
            if round == 1 {
                assert!(estimate > 0.0 && 2.0 * variance.sqrt() < 0.3 * estimate, "{estimate} {variance}");
            }
            for _ in 0..64 {
                simulation.intervals.freed(SampleStream(0), estimate / 64.0);
            }
            let spent = simulation.tick();
            if round >= 100 {
                waited += spent;
            }
        }
        assert!(waited / 2.0 < BUDGET, "{waited}");
    }
}

#[test]
fn a_burst_does_not_blind_what_follows() {
    let (mut intervals, stream) = (IntervalController::new(), SampleStream::all().next().unwrap());
    for _ in 0..100 {
        for _ in 0..50 {
            let _ = intervals.sampled(stream, 64);
        }
        intervals.advance(0.02, 0.02);
    }
    assert!(intervals.overdraft() > 4.0 * DEBT_PER_DOUBLING);
    for _ in 0..200 {
        intervals.advance(0.02, 0.0);
    }
    assert!(intervals.overdraft() < 0.2 * DEBT_PER_DOUBLING);
}

#[test]
fn one_absurd_request_changes_little_and_a_loop_of_them_is_thinned_out() {
    let (mut intervals, stream) = (IntervalController::new(), SampleStream(0));
    let mut fail = || {
        intervals.failed(stream, 1 << 50);
        intervals.next_countdown(stream);
        intervals.statistics(stream).interval
    };
    assert!(fail() <= 4.0 * FINEST_INTERVAL);
    assert!((0..200).any(|_| fail() > (1u64 << 52) as f64));
}
