//! Verdicts on sick and healthy programs.

use crate::support::*;
use std::path::Path;
use std::process::Command;

fn observe(habit: &str) -> Capture {
    let folder = tempfile::tempdir().unwrap();
    let go = folder.path().join("go");
    let program = Program::start(Command::new(python3()).arg(fixture("habits.py")).arg(habit).arg(&go));
    let recorder = Recorder::start(memattach().arg(program.pid.to_string()).args(["--duration", "4"]));
    std::fs::write(go, "").unwrap();
    recorder.finish()
}

#[test]
fn a_leak_of_small_objects_leads_the_report() {
    let capture = observe("leak");
    let (first, line) = (&capture.summary["findings"][0], line_of("habits.py", "# leaks"));
    assert!(
        first["kind"] == "growth" && first["severity"] == "problem" && first["site"]["line"] == line,
        "{}",
        capture.text
    );
    assert!(
        capture.text.starts_with(&format!("Memory is growing: habits.py:{line} "))
            && capture.text.contains("kept.append([")
    );
    let rss = &capture.summary["processes"][0]["rss"];
    assert_near(first, rss["end"].as_f64().unwrap() - rss["start"].as_f64().unwrap(), "the leak");
}

#[test]
fn a_cached_method_is_named_and_the_advice_ends_the_leak() {
    let record_for_a_while = |script: &std::path::Path| {
        let program = Program::start(Command::new(python3()).arg(script));
        Capture::of(memattach().arg(program.pid.to_string()).args(["--duration", "4"]))
    };
    let leaking = record_for_a_while(&fixture("invoices.py"));
    let advice = leaking.summary["findings"][0]["advice"].to_string();
    assert!(advice.contains("functools caches the calls of __main__.Invoice.total,"), "{}", leaking.text);

    let source = std::fs::read_to_string(fixture("invoices.py")).unwrap();
    let script = tempfile::NamedTempFile::new().unwrap();
    let mended = source.replace("@functools.cache", "@functools.cached_property").replace(".total()", ".total");
    std::fs::write(&script, mended).unwrap();
    let mended = record_for_a_while(script.path());
    assert!(mended.text.starts_with("No leak was seen"), "{}", mended.text);
}

#[test]
fn a_buffer_that_grows_by_being_copied_is_growth() {
    let capture = observe("recopy");
    let (first, line) = (&capture.summary["findings"][0], line_of("habits.py", "# copies"));
    assert!(first["kind"] == "growth" && first["site"]["line"] == line && capture.has_problem(), "{}", capture.text);
    assert!(first["message"].to_string().contains("replacing a block"), "{}", capture.text);
}

#[test]
fn healthy_habits_raise_no_alarm() {
    for habit in ["sawtooth", "warm_up", "full_cache"] {
        let capture = observe(habit);
        assert!(capture.stacks(&["--view", "peak"]).bytes_in(habit) > 4.0 * MIB, "{}", capture.text);
        assert!(!capture.has_problem(), "{habit}: {}", capture.text);
    }
}

#[test]
fn churn_is_a_note() {
    let capture = observe("churn");
    assert!(!capture.has_problem(), "{}", capture.text);
    assert_eq!(capture.findings("churn")[0]["site"]["line"], line_of("habits.py", "# churns"));
}

#[test]
#[ignore = "needs scripts/test"]
fn pytorch_training_is_traced_from_the_users_line_to_the_allocator() {
    let mut program = Program::python(python_with_torch(), "training.py");
    let capture = record(&mut program, |program| program.order("train(300)"));
    let held = &capture.summary["processes"][0]["live"]["sites"][0];
    assert_eq!(held["site"]["line"], line_of("training.py", "# keeps the graph"), "{}", capture.text);
    assert_near(held, 310.0 * MIB, "the saved activations");
    let calls = held["calls"].to_string();
    assert!(["aten::tanh", "c10::alloc_cpu", "posix_memalign"].iter().all(|call| calls.contains(call)), "{calls}");
    assert!(capture.summary["sampling"]["whole_stacks"].as_f64().unwrap() > 0.99);
}

#[test]
#[ignore = "needs scripts/test"]
fn an_untouched_numpy_array_is_reserved_and_not_used() {
    let mut program = Program::python(python_with_torch(), "training.py");
    let capture = record(&mut program, |program| program.order("reserve()"));
    let reserved = capture.findings("reserved")[0];
    assert!(reserved["severity"] == "note" && reserved["site"]["line"] == line_of("training.py", "# never touched"));
    assert_near(reserved, 5120.0 * MIB, "the reservation");
    assert!(capture.live().total() < 8.0 * MIB && capture.stacks(&["--view", "peak"]).total() < 8.0 * MIB);
}

fn check_demo(path: &Path, leaking_file: &str) {
    let capture = Recorder::start(memattach().args(["demo", "--duration", "3"]).env("PATH", path)).finish();
    assert!(capture.has_problem(), "{}", capture.text);
    let blamed = capture.summary["findings"][0]["site"]["file"].as_str().unwrap();
    assert!(blamed.ends_with(leaking_file), "{}", capture.text);
}

#[test]
fn the_demo_finds_its_leak_with_and_without_python() {
    check_demo(python3().parent().unwrap(), "thumbnail_service.py");
    check_demo(Path::new("/nonexistent"), "demo.rs");
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn the_demo_finds_its_leak_on_the_oldest_python() {
        check_demo(&installed("python3.8/bin"), "thumbnail_service.py");
    }
}
