//! Verdicts on built recordings, whose true shape is known.

use super::findings::Cause;
use super::thresholds::MIB;
use super::{Analysis, FindingKind};
use crate::recording::builder::{SimulatedProcess, SimulatedSite};
use crate::recording::{Account, Action, DeviceUpdate, Frame, FrameKind, Part, Recording, TraceEntry, Update};
use fastrand::Rng;

const TRIALS: u64 = 1000;

/// The part of its size that a line holds, by the part of the recording that has passed.
type Shape = Box<dyn Fn(f64) -> f64>;

fn between(random: &mut Rng, low: f64, high: f64) -> f64 {
    low + (high - low) * random.f64()
}

/// Each order of magnitude is equally likely.
fn magnitude_between(random: &mut Rng, low: f64, high: f64) -> f64 {
    between(random, low.ln(), high.ln()).exp()
}

/// Normally distributed, and 19 times in 20 within `range` of zero. It forgets its past in about `memory` seconds.
fn noise(mut random: Rng, range: f64, memory: f64) -> impl FnMut(f64) -> f64 {
    let mut value = 0.0;
    let mut before = f64::NEG_INFINITY;
    move |seconds| {
        let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
        let kept = ((before - seconds) / memory).exp();
        before = seconds;
        value = kept * value + (1.0 - kept * kept).sqrt() * normal * range / 2.0;
        value
    }
}

/// One line holds `size` times the shape. Its estimate and RSS each have noise of their own, of `noise_share` of `size`.
fn record(random: &mut Rng, shape: Shape, noise_share: f64) -> Recording {
    let seconds = magnitude_between(random, 10.0, 600.0);
    let size = magnitude_between(random, 8.0, 2000.0) * MIB;
    let memory = magnitude_between(random, 0.0001, 0.01) * seconds;
    let mut in_estimate = noise(random.fork(), noise_share * size, memory);
    let mut in_rss = noise(random.fork(), noise_share * size, memory);
    let truth = |time: f64| size * shape(time / seconds);
    let site = SimulatedSite::python("app.py", 1, "work")
        .holding(|time| if truth(time) > 0.0 { truth(time) + in_estimate(time) } else { 0.0 })
        .with_error((noise_share / shape(1.0)).min(1.0));
    SimulatedProcess::python("app.py", seconds).site(site).rss(|time| 2.0 * size + truth(time) + in_rss(time)).record()
}

/// In how many of the trials a problem was reported.
fn count_alarms(noise_shares: [f64; 2], new_shape: fn(&mut Rng) -> Shape) -> u64 {
    let is_alarm = |seed: &u64| {
        let mut random = Rng::with_seed(*seed);
        let shape = new_shape(&mut random);
        let noise_share = between(&mut random, noise_shares[0], noise_shares[1]);
        Analysis::new(&record(&mut random, shape, noise_share)).has_problem()
    };
    let alarms = (0..TRIALS).filter(is_alarm).count() as u64;
    println!("{alarms} alarms in {TRIALS} trials");
    alarms
}

#[track_caller]
fn assert_healthy(new_shape: fn(&mut Rng) -> Shape) {
    let false_alarms = count_alarms([0.0, 0.2], new_shape);
    assert!(100 * false_alarms < TRIALS, "{false_alarms} false alarms");
}

/// The shape must rise by 1 in all, which is three times the noise.
#[track_caller]
fn assert_leaks(new_shape: fn(&mut Rng) -> Shape) {
    let found = count_alarms([1.0 / 3.0; 2], new_shape);
    assert!(100 * found > 95 * TRIALS, "only {found} were found");
}

#[test]
fn a_flat_line_with_noise_is_healthy() {
    assert_healthy(|_| Box::new(|_| 1.0));
}

#[test]
fn a_saw_tooth_is_healthy() {
    assert_healthy(|random| {
        let teeth = magnitude_between(random, 2.0, 50.0);
        let phase = random.f64();
        Box::new(move |time| (teeth * time + phase).fract())
    });
}

#[test]
fn a_warm_up_is_healthy() {
    assert_healthy(|random| {
        let end = between(random, 0.02, 0.6);
        Box::new(move |time| (time / end).min(1.0))
    });
}

#[test]
fn one_step_is_healthy() {
    assert_healthy(|random| {
        let before = between(random, -0.5, 0.5).max(0.0);
        let at = random.f64();
        Box::new(move |time| if time < at { before } else { 1.0 })
    });
}

#[test]
fn a_cache_that_fills_is_healthy() {
    assert_healthy(|random| {
        let time_constant = between(random, 0.02, 0.25);
        Box::new(move |time| 1.0 - (-time / time_constant).exp())
    });
}

#[test]
fn a_steady_leak_is_found() {
    assert_leaks(|random| {
        let base = between(random, -1.0, 2.0).max(0.0);
        Box::new(move |time| base + time)
    });
}

#[test]
fn a_leak_in_stairs_is_found() {
    assert_leaks(|random| {
        let stairs = magnitude_between(random, 5.0, 40.0);
        let phase = random.f64();
        Box::new(move |time| (stairs * time + phase).floor() / stairs)
    });
}

#[test]
fn a_late_leak_is_found() {
    assert_leaks(|random| {
        let base = between(random, -1.0, 2.0).max(0.0);
        let start = between(random, 0.3, 0.8);
        Box::new(move |time| base + (time - start).max(0.0) / (1.0 - start))
    });
}

#[test]
fn a_leak_beside_churn_is_found() {
    assert_leaks(|random| {
        let temporary = between(random, 0.5, 5.0);
        let rounds = magnitude_between(random, 20.0, 200.0);
        // A temporary comes and goes at uneven times, since a job's rounds differ in length.
        let mut changes: Vec<f64> = (0..2 * rounds as usize).map(|_| random.f64()).collect();
        changes.sort_by(f64::total_cmp);
        let is_alive = move |time: f64| changes.partition_point(|&change| change < time) % 2 == 1;
        Box::new(move |time| time + if is_alive(time) { temporary } else { 0.0 })
    });
}

#[test]
fn a_leak_in_the_last_ten_minutes_of_a_day_or_a_week_has_its_start_and_its_rate() {
    for (days, seed) in [1.0, 7.0].into_iter().flat_map(|days| (0..5).map(move |seed| (days, seed))) {
        let length = days * 86_400.0;
        let start = length - 600.0;
        let rate = 0.5 * MIB;
        let held = move |time: f64| 200.0 * MIB + rate * (time - start).max(0.0);
        let mut in_estimate = noise(Rng::with_seed(seed), 0.09, 5.0);
        let mut in_rss = noise(Rng::with_seed(100 + seed), 10.0 * MIB, 5.0);
        let site = SimulatedSite::python("app.py", 1, "work").with_error(0.09);
        let recording = SimulatedProcess::python("app.py", length)
            .site(site.holding(|time| held(time) * (1.0 + in_estimate(time))))
            .rss(|time| 100.0 * MIB + held(time) + in_rss(time))
            .record();
        let finding = Analysis::new(&recording).findings.remove(0);
        assert!(finding.kind == FindingKind::Growth && finding.is_problem(), "{finding:?}");
        let rise = finding.rise.unwrap();
        println!(
            "{days} days: {:+.0} s, {:.2} of the rate",
            rise.since_ms as f64 / 1000.0 - start,
            rise.per_second.bytes / rate
        );
        assert!((rise.since_ms as f64 / 1000.0 - start).abs() < 60.0, "{rise:?}");
        assert!((rise.per_second.bytes / rate - 1.0).abs() < 0.2, "{rise:?}");
    }
}

#[test]
fn freed_memory_is_fragmentation_only_where_blocks_stay_and_no_peak_needed_it() {
    let causes = |held: fn(f64) -> f64| {
        let parts = [(Part::MallocFree, 430 << 20), (Part::MallocLive, 20 << 20)].into();
        let recording = SimulatedProcess::python("app.py", 10.0)
            .site(SimulatedSite::python("app.py", 1, "work").holding(held))
            .rss(|time| (50.0 + 40.0 * time) * MIB)
            .update(Update::Account(Box::new(Account { time_ms: 10_000, parts, ..Account::default() })))
            .record();
        let problems = Analysis::new(&recording).findings.into_iter().filter(|finding| finding.is_problem());
        problems.map(|finding| finding.cause).collect::<Vec<_>>()
    };
    assert_eq!(causes(|_| MIB), [Cause::Fragmentation]);
    assert_eq!(causes(|_| 8192.0), []);
    assert!(!causes(|time| if time < 9.9 { 40.0 * MIB * time } else { MIB }).contains(&Cause::Fragmentation));
}

#[test]
fn code_that_torch_compile_has_written_is_not_the_users_line() {
    let generated = "/cache/ab/cab4wvn2sy7qfc3dkgz6xjm5tlhr2pe7uioa3bvn4wsy6qfc2dkz.py";
    let site = SimulatedSite::python(generated, 80, "call").called_from("app.py", 12, "main");
    let recording = SimulatedProcess::python("app.py", 10.0).site(site.holding(|time| 20.0 * MIB * time)).record();
    let analysis = Analysis::new(&recording);
    assert_eq!(analysis.site_label(analysis.findings[0].site.unwrap()).place, "app.py:12");
}

#[test]
fn a_workspace_that_cudnn_only_tried_is_no_problem_and_hides_no_real_failure() {
    let site = |function| {
        let frames = [(FrameKind::Native, function), (FrameKind::Device, "allocate")];
        SimulatedSite::with_frames(frames.map(|(kind, name)| Frame::named(kind, name)).into())
    };
    let first_finding = |stacks: &[u32]| {
        let failure = |&stack| TraceEntry {
            time_ms: 1,
            action: Action::Oom,
            address: 0,
            size: 1 << 30,
            stream: 0,
            stack: Some(stack),
        };
        let trace = DeviceUpdate::Trace { entries: stacks.iter().map(failure).collect(), kept: 10, events: 2, lost: 0 };
        let process =
            SimulatedProcess::python("app.py", 1.0).site(site("at::native::try_configs(int)")).site(site("mm"));
        let finding = Analysis::new(&process.update(Update::Device(0, trace)).record()).findings.remove(0);
        (finding.kind, finding.is_problem())
    };
    assert_eq!([first_finding(&[0]), first_finding(&[1, 0])], [(FindingKind::Oom, false), (FindingKind::Oom, true)]);
}

#[test]
fn a_line_is_named_by_its_function_and_not_by_a_generator_on_it() {
    let site = |function| SimulatedSite::python("app.py", 1, function).holding(|_| MIB);
    let process = SimulatedProcess::python("app.py", 10.0).site(site("work.<locals>.<genexpr>")).site(site("work"));
    let recording = process.rss(|_| 8.0 * MIB).record();
    let analysis = Analysis::new(&recording);
    let names: Vec<_> = (0..analysis.sites.len()).map(|site| analysis.site_label(site).name.as_str()).collect();
    assert_eq!(names, ["work"]);
}
