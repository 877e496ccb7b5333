//! Growth that calls no allocator, and recording without probes.

use crate::support::*;
use serde_json::Value;
use std::path::Path;
use std::process::Command;

fn observe(program: &Program, recorder: &mut Command) -> Capture {
    Recorder::start(recorder.arg(program.pid.to_string()).args(["--duration", "3"])).finish()
}

fn rise(capture: &Capture) -> f64 {
    let rss = &capture.summary["processes"][0]["rss"];
    rss["end"].as_f64().unwrap() - rss["start"].as_f64().unwrap()
}

#[track_caller]
fn problem(capture: &Capture) -> &Value {
    assert!(capture.has_problem(), "{}", capture.text);
    &capture.summary["findings"][0]
}

/// A memattach to which `perf_event_open` is refused, as under Docker.
fn without_perf(sandbox: &Built) -> Command {
    let mut command = Command::new(&sandbox.path);
    command.args(["refuse", "perf_event_open"]).arg(memattach().get_program());
    command
}

#[test]
#[ignore = "needs scripts/test"]
fn first_touch_and_raw_mappings_are_charged_beside_a_leak() {
    let built = compile("silent_growth.c", &[]);
    let capture = observe(&Program::start(Command::new(&built.path).arg("old raw leak")), &mut memattach());
    let live = capture.live();
    for (function, innermost) in
        [("fill_old", "[first touch, estimated"), ("map_raw", "[new pages, estimated"), ("leak", "malloc")]
    {
        assert!((0.2..0.5).contains(&(live.bytes_in(function) / rise(&capture))), "{function}: {}", capture.text);
        assert!(live.largest_in(function).last().unwrap().starts_with(innermost), "{function}");
    }
    assert_eq!(capture.findings("first-touch")[0]["from_page_faults"], true);
}

/// How often polling catches a thread is up to the machine's load, so this takes a stored recording.
#[test]
fn without_probes_one_finding_has_the_holder_and_its_likely_line() {
    let sample = root().join("fixtures/recordings/format-2/polling.memattach");
    let summary: Value =
        serde_json::from_str(&run(memattach().arg("report").arg(sample).args(["-f", "json"]))).unwrap();
    let problems: Vec<_> =
        summary["findings"].as_array().unwrap().iter().filter(|it| it["severity"] == "problem").collect();
    let [finding] = problems[..] else { panic!("{problems:#?}") };
    assert!(finding["holder"] == "__main__.kept" && finding["certainty"] == "likely", "{finding:#}");
    assert!(finding["site"]["source"].as_str().unwrap().starts_with("kept.append("), "{finding:#}");
    assert_within(0.01, finding["bytes"].as_f64().unwrap(), 240.0 * MIB, "the holder's gain");
}

fn check_filled_reservation(python: &Path) {
    let program = Program::start(Command::new(python).arg(fixture("habits.py")).arg("fill"));
    let capture = observe(&program, &mut memattach());
    let finding = problem(&capture);
    assert!(
        finding["kind"] == "first-touch" && finding["site"]["line"] == line_of("habits.py", "# fills"),
        "{}",
        capture.text
    );
}

#[test]
#[ignore = "needs scripts/test"]
fn a_python_line_that_fills_an_old_reservation_is_named() {
    check_filled_reservation(python3());
}

#[test]
#[ignore = "needs scripts/test"]
fn without_probes_nothing_is_changed_and_a_leak_is_still_found() {
    let program = Program::start(Command::new(python("3.12")).arg(fixture("habits.py")).arg("leak"));
    let capture = observe(&program, memattach().arg("--no-probes"));
    assert!(program.was_never_touched() && capture.warnings().contains("estimated from page faults"));
    assert_eq!(problem(&capture)["site"]["line"], line_of("habits.py", "# leaks"));
    assert!((0.5..1.5).contains(&(capture.live().total() / rise(&capture))), "{}", capture.text);
}

#[test]
#[ignore = "needs scripts/test"]
fn without_probes_churn_is_no_leak() {
    for habit in ["churn", "sawtooth"] {
        let program = Program::start(Command::new(python("3.12")).arg(fixture("habits.py")).arg(habit));
        let capture = observe(&program, memattach().arg("--no-probes"));
        assert!(!capture.has_problem(), "{}", capture.text);
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn polling_stands_in_for_perf() {
    let (built, sandbox) = (compile("silent_growth.c", &[]), compile("sandbox.c", &["-lseccomp"]));
    for (way, kind, function) in [("old", "first-touch", "fill_old"), ("raw", "growth", "map_raw")] {
        let capture = observe(&Program::start(Command::new(&built.path).arg(way)), &mut without_perf(&sandbox));
        assert_eq!(problem(&capture)["kind"], kind, "{}", capture.text);
        assert!(capture.live().bytes_in(function) > 0.5 * capture.live().total(), "{}", capture.text);
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn a_stripped_static_program_falls_back() {
    let built = compile("silent_growth.c", &["-static", "-s"]);
    let capture = observe(&Program::start(Command::new(&built.path).arg("leak")), &mut memattach());
    assert!(capture.warnings().contains("no allocator that can be probed"), "{}", capture.text);
    assert!(problem(&capture)["site"]["function"].as_str().unwrap().starts_with("silent_growth+0x"));
}

#[test]
#[ignore = "needs scripts/test"]
fn pages_that_come_from_the_disk_are_charged() {
    // Not in /tmp, which may be in memory.
    let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut program = Program::python(python("3.12"), "orders.py");
    program.order(&format!("import mmap, resource, time; file = os.open({:?}, os.O_RDWR)", file.path()));
    program.order(
        "os.write(file, b'x' * (24 << 20)); os.fsync(file); os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)",
    );
    program.order("data = mmap.mmap(file, 0, prot=mmap.PROT_READ); data.madvise(mmap.MADV_RANDOM)");
    program.order("def read(start): return sum(data[at] for at in range(start << 20, (start + 1) << 20, 4096))");
    let recorder = Recorder::start(memattach().args([&program.pid.to_string(), "--no-probes"]));
    program.order("for start in range(24): read(start); time.sleep(0.05)");
    let capture = recorder.interrupt();
    if program.evaluate("resource.getrusage(resource.RUSAGE_SELF).ru_majflt").as_u64() < Some(6000) {
        return skip("this file system keeps its pages in memory");
    }
    assert_near(capture.live().measure("read"), 24.0 * MIB, "read from the disk");
}

#[test]
#[ignore = "needs scripts/test"]
fn pages_that_fault_again_after_each_fork_are_no_first_touches() {
    let mut program = Program::python(python("3.12"), "orders.py");
    program.order("import time; data = bytearray(b'x') * (32 << 20)");
    program.order("def rewrite(): data[::4096] = b'y' * 8192");
    program.order("def epoch(): os.waitpid(os.fork() or os._exit(0), 0); time.sleep(0.05); rewrite()");
    program.order("epoch()");
    program.tell("while True: epoch()");
    let capture = observe(&program, memattach().arg("--no-probes"));
    assert!(!capture.has_problem() && capture.live().bytes_in("rewrite") < MIB, "{}", capture.text);
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn the_line_that_fills_a_reservation_is_named_on_other_pythons() {
        for version in ["3.9", "3.14"] {
            check_filled_reservation(&python(version));
        }
    }
}
