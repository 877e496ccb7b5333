//! Each cause of a leak, from a small faulty package. The program knows exactly how many things it has leaked.

use crate::support::*;
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

const STEPS: u64 = 2000;

struct Leaking {
    program: Program,
    _folder: TempDir,
}

/// Installs the package as pip would, and starts the program.
fn start(python: &Path, leak: &str) -> Leaking {
    let headers = run(Command::new(python).args(["-c", "import sysconfig; print(sysconfig.get_path('include'))"]));
    let Built { path, folder } = compile("faulty/faulty.c", &["-shared", "-fPIC", "-I", headers.trim()]);
    let packages = folder.path().join("site-packages");
    fs::create_dir_all(packages.join("faulty-1.2.3.dist-info")).unwrap();
    fs::rename(path, packages.join("faulty.so")).unwrap();
    fs::copy(fixture("faulty/careless.py"), packages.join("careless.py")).unwrap();
    fs::write(packages.join("faulty-1.2.3.dist-info/RECORD"), "faulty.so,,\ncareless.py,,\n").unwrap();
    let program = Program::start(Command::new(python).arg(fixture("leaks.py")).arg(leak).env("PYTHONPATH", packages));
    Leaking { program, _folder: folder }
}

impl Leaking {
    fn attach(&mut self) -> Recorder {
        let mut recorder = Recorder::start(memattach().args([&self.program.pid.to_string(), "-v"]));
        recorder.await_log("a snapshot took");
        recorder
    }

    /// The leak has been going on when the recording starts.
    fn record(&mut self, steps: u64) -> Capture {
        self.program.evaluate(&format!("at_once({})", steps / 4));
        let recorder = self.attach();
        self.program.evaluate(&format!("work({steps})"));
        recorder.interrupt()
    }

    fn inspect_after(&mut self, steps: u64) -> Capture {
        self.program.evaluate(&format!("at_once({steps})"));
        inspect(&self.program, &[])
    }
}

fn first(capture: &Capture) -> &Value {
    &capture.summary["findings"][0]
}

/// The only problem has these keys, and lies on the line that is marked with the leak's name.
fn assert_diagnosis(capture: &Capture, leak: &str, expected: Value) {
    capture.assert_fits_the_schema();
    let problems = capture.summary["findings"].as_array().unwrap().iter().filter(|it| it["severity"] == "problem");
    assert!(problems.count() == 1 && first(capture)["kind"] == "growth", "{}", capture.text);
    // Before 3.11, a watchpoint's line cannot be exact, and the report says so.
    let is_old = ["3.8.", "3.10."].iter().any(|old| capture.text.contains(&format!("Python {old}")));
    let admits_doubt = first(capture)["message"].to_string().contains("read a moment later");
    let is_exact = first(capture)["site"]["line"] == line_of("leaks.py", &format!("# {leak}")) && !admits_doubt;
    assert!(is_exact || (is_old && admits_doubt), "{}", capture.text);
    assert_keys(capture, expected);
}

fn assert_keys(capture: &Capture, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        match (key.as_str(), value.as_f64()) {
            ("count", Some(count)) => assert_exact(first(capture)[key].as_f64().unwrap_or(0.0), count, &capture.text),
            _ => assert_eq!(&first(capture)[key], value, "{key}: {}", capture.text),
        }
    }
}

fn diagnose(python: &Path, leak: &str, expected: Value) -> Capture {
    let capture = start(python, leak).record(STEPS);
    assert_diagnosis(&capture, leak, expected);
    capture
}

fn package() -> Value {
    json!({"name": "faulty", "version": "1.2.3"})
}

fn lost_references(python: &Path) {
    for (leak, type_name, function) in
        [("kept_argument", "dict", "keep_argument"), ("forgotten_result", "list", "forget_result")]
    {
        let expected = json!({
            "cause": "lost-reference", "type": type_name, "count": STEPS, "package": package(), "function": function,
            "certainty": "measured",
        });
        let capture = diagnose(python, leak, expected);
        assert!(capture.text.contains("faulty 1.2.3 loses references"), "{}", capture.text);
    }
}

fn interpreters_tables(python: &Path) {
    for (leak, holder) in [("at_fork", "[at-fork handlers]"), ("at_exit", "[at-exit handlers]")] {
        let expected = json!({"cause": "interpreter-state", "holder": holder, "type": "Worker", "package": package()});
        diagnose(python, leak, expected);
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn a_watchpoint_finds_the_function_that_loses_references_and_the_line_that_calls_it() {
    lost_references(&python("3.12"));
}

#[test]
#[ignore = "needs scripts/test"]
fn a_watched_object_is_lost_although_a_list_of_free_objects_still_points_to_it() {
    let mut leaking = start(&python("3.12"), "kept_argument");
    leaking.program.evaluate("at_once(500)");
    let mut recorder = leaking.attach();
    recorder.await_log("the search for lost memory begins");
    // These get the watchpoints, and die. The first steps then use them again.
    leaking.program.evaluate("len([{} for _ in range(50)])");
    leaking.program.evaluate(&format!("work({STEPS})"));
    assert_diagnosis(&recorder.interrupt(), "kept_argument", json!({"function": "keep_argument"}));
}

#[test]
#[ignore = "needs scripts/test"]
fn the_interpreters_handlers_are_named() {
    interpreters_tables(&python("3.12"));
}

#[test]
#[ignore = "needs scripts/test"]
fn cycles_that_the_collector_cannot_see_are_never_promised_to_it() {
    for (leak, type_name) in [("hidden_cycle", "faulty.Box"), ("half_seen_cycle", "faulty.TrackedBox")] {
        let mut leaking = start(&python("3.12"), leak);
        let expected = json!({"cause": "hidden-cycle", "type": type_name, "count": STEPS, "package": package()});
        assert_diagnosis(&leaking.record(STEPS), leak, expected);
        let look = leaking.inspect_after(3 * STEPS);
        assert!(look.text.contains(type_name) && !look.text.contains("frees them"), "{}", look.text);
        assert!(leaking.program.evaluate("freed_by('gc.collect()')").as_f64() < Some(MIB));
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn native_blocks_are_lost_only_if_no_pointer_of_any_kind_leads_to_them() {
    let python = &python("3.12");
    let lost = json!({"cause": "lost-block", "count": STEPS, "package": package(), "function": "lose_block"});
    diagnose(python, "lost_block", lost);
    diagnose(python, "native_cache", json!({"cause": "library-state", "package": package()}));
    diagnose(
        python,
        "native_owner",
        json!({"cause": "native-owner", "holder": "__main__.arena", "package": package()}),
    );
}

#[test]
#[ignore = "needs scripts/test"]
fn what_piles_up_in_a_package_is_the_packages_unless_that_is_the_users_own() {
    let python = &python("3.12");
    let inside =
        json!({"cause": "library-state", "holder": "__main__.session._state['history']", "package": package()});
    diagnose(python, "library_object", inside);
    let cache = json!({"cause": "library-state", "holder": "careless._seen", "count": STEPS, "package": package()});
    let capture = diagnose(python, "library_cache", cache);
    assert!(!capture.text.contains("maxlen"), "{}", capture.text);
    for name in ["Faulty", "careless"] {
        let summary: Value = serde_json::from_str(&capture.report(&["--own", name, "--format", "json"])).unwrap();
        let own = &summary["findings"][0];
        assert!(
            own["cause"] == "container" && own["site"]["line"] == line_of("faulty/careless.py", "# caches"),
            "{own:#}"
        );
    }
    assert!(capture.report(&["--own", "nonesuch"]).contains("changes nothing"));
}

fn look_at_shared_tables(function: &str) -> Capture {
    inspect(&Program::start(Command::new(python3()).arg(fixture("shared_tables.py")).arg(function)), &[])
}

#[test]
fn the_table_of_loggers_is_not_blamed_on_a_library_that_has_a_logger() {
    let capture = look_at_shared_tables("loggers");
    assert_keys(&capture, json!({"holder": "logging.Logger.manager.loggerDict"}));
    assert!(first(&capture)["advice"].to_string().contains("getLogger()"), "{}", capture.text);
    let mended = look_at_shared_tables("one_logger");
    assert!(!mended.summary["findings"].to_string().contains("loggerDict"), "{}", mended.text);
}

#[test]
fn the_unused_end_of_a_compiled_pattern_holds_nothing() {
    let capture = look_at_shared_tables("patterns");
    assert_exact(capture.figure("object_totals/garbage_bytes"), 40.0 * MIB, "the cycle");
}

#[test]
#[ignore = "needs scripts/test"]
fn a_stray_word_does_not_take_a_native_chain_from_the_object_that_owns_it() {
    let mut program = Program::python(python("3.12"), "orders.py");
    program.order("in_native_chain()");
    let capture = inspect(&program, &[]);
    let bytes = capture.entry("holders", "path", "__main__.owner")["bytes"].as_f64().unwrap();
    assert_within(0.01, bytes, f64::from(32 << 20), &capture.text);
}

#[test]
#[ignore = "needs scripts/test"]
fn a_chain_is_folded() {
    let capture =
        diagnose(&python("3.12"), "chain", json!({"holder": "__main__.head", "type": "Node", "count": STEPS}));
    assert!(first(&capture)["message"].to_string().contains("by .next"), "{}", capture.text);
}

#[test]
#[ignore = "needs scripts/test"]
fn threads_and_tasks_that_pile_up_are_counted_by_their_function() {
    let python = &python("3.12");
    diagnose(python, "tasks", json!({"cause": "threads", "function": "wait_for_reply", "count": STEPS}));
    let mut leaking = start(python, "threads");
    let expected = json!({"cause": "threads", "function": "wait_for_ever", "count": 400});
    assert_diagnosis(&leaking.record(400), "threads", expected);
    assert_keys(&leaking.inspect_after(500), json!({"cause": "threads", "count": 1000}));
}

#[test]
#[ignore = "needs scripts/test"]
fn fragmentation_that_goes_on_is_a_problem_and_trimming_gives_back_what_is_promised() {
    let mut leaking = start(&python("3.12"), "fragmentation");
    // Without the first snapshot, ten samples of the blocks that stay are needed. These steps give about 27.
    let capture = leaking.record(STEPS);
    assert_diagnosis(&capture, "fragmentation", json!({"cause": "fragmentation"}));
    let without_first_snapshot = capture.report(&["--from", "1s", "--format", "json"]);
    let summary: Value = serde_json::from_str(&without_first_snapshot).unwrap();
    assert_eq!(summary["findings"][0]["cause"], "fragmentation", "{}", summary["verdict"]);
    let before = leaking.program.size("status", "VmRSS");
    leaking.program.evaluate("libc.malloc_trim(0)");
    let given_back = before - leaking.program.size("status", "VmRSS");
    assert_within(0.1, capture.figure("malloc/trimmable"), given_back, "what malloc_trim gives back");
}

#[test]
#[ignore = "needs scripts/test"]
fn one_look_gives_every_cause_that_needs_no_stack_and_two_give_the_growth() {
    for (leak, expected) in [
        ("kept_argument", json!({"cause": "lost-reference", "type": "dict", "count": 3 * STEPS})),
        ("lost_block", json!({"cause": "lost-block", "count": 3 * STEPS})),
        ("at_fork", json!({"cause": "interpreter-state", "package": package()})),
        ("library_cache", json!({"cause": "library-state", "package": package(), "count": 3 * STEPS})),
        ("native_owner", json!({"cause": "native-owner", "holder": "__main__.arena"})),
    ] {
        let mut leaking = start(&python("3.12"), leak);
        let before = leaking.inspect_after(3 * STEPS);
        assert_keys(&before, expected.clone());
        leaking.program.evaluate(&format!("work({STEPS})"));
        let after = inspect(&leaking.program, &[]);
        let difference = run(memattach().arg("diff").args([&before.path, &after.path]).args(["--format", "json"]));
        let difference: Value = serde_json::from_str(&difference).unwrap();
        assert_eq!(difference["findings"][0]["cause"], expected["cause"], "{leak}: {:#}", difference["findings"]);
        let advice = difference["findings"][0].to_string();
        assert!(leak != "lost_block" || advice.contains("Record the process while it works"), "{advice}");
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn dropping_a_holder_frees_what_was_promised() {
    for (leak, path, statement) in [
        ("library_cache", "careless._seen", "del careless._seen"),
        ("library_object", "__main__.session", "del session"),
        ("native_owner", "__main__.arena", "del arena"),
        ("plain_cycle", "[unreachable cycles]", "gc.collect()"),
    ] {
        let mut leaking = start(&python("3.12"), leak);
        let promised = leaking.inspect_after(3 * STEPS).entry("holders", "path", path)["exclusive"].as_f64().unwrap();
        let freed = leaking.program.evaluate(&format!("freed_by('{statement}')")).as_f64().unwrap();
        assert_within(0.1, promised, freed, statement);
    }

    for (sharing, second) in
        [("rows.append(arena)", "__main__.rows[0]"), ("globals().update(twin=arena)", "__main__.twin")]
    {
        let mut leaking = start(&python("3.12"), "native_owner");
        leaking.program.evaluate(sharing);
        let look = leaking.inspect_after(3 * STEPS);
        let holder = look.entry("holders", "path", "__main__.arena");
        assert!(holder["exclusive"] == 0 && holder["second_path"] == second, "{holder:#}");
        assert!(leaking.program.evaluate("freed_by('del arena')").as_f64() < Some(MIB));
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn objects_that_are_replaced_during_the_reading_are_not_lost() {
    let mut leaking = start(&python("3.12"), "busy");
    leaking.program.evaluate("work_in_background(300)");
    for _ in 0..20 {
        let look = inspect(&leaking.program, &[]);
        assert!(!look.has_problem() && !look.summary.to_string().contains("[lost references"), "{}", look.text);
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn what_grows_during_the_reading_keeps_its_holder() {
    for (leak, steps, expected) in [
        ("native_owner", 3 * STEPS, json!({"holder": "__main__.arena"})),
        ("chain", 3 * STEPS, json!({"holder": "__main__.head"})),
        ("threads", 200, json!({"function": "wait_for_ever"})),
    ] {
        let mut leaking = start(&python("3.12"), leak);
        leaking.program.evaluate(&format!("at_once({steps}) or work_in_background(30, 0.01)"));
        for _ in 0..5 {
            assert_keys(&inspect(&leaking.program, &[]), expected.clone());
        }
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn a_target_goes_on_unharmed_when_memattach_is_killed_while_it_has_watchpoints() {
    let mut leaking = start(&python("3.12"), "kept_argument");
    leaking.program.evaluate("at_once(500)");
    for _ in 0..5 {
        let recorder = leaking.attach();
        let descriptors = format!("/proc/{}/fd", recorder.pid());
        await_that("a watchpoint is set", || {
            leaking.program.evaluate("at_once(10)");
            let links = fs::read_dir(&descriptors).unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
            links.filter(|link| link.to_string_lossy().contains("perf_event")).count() >= 4
        });
        drop(recorder);
        let done = leaking.program.evaluate("done").as_u64().unwrap();
        assert_eq!(leaking.program.evaluate("at_once(1000) or done"), done + 1000);
    }
    let done = leaking.program.evaluate("done");
    assert_keys(&inspect(&leaking.program, &[]), json!({"cause": "lost-reference", "count": done}));
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn lost_references_and_handlers_are_found_in_other_versions() {
        for version in ["3.8", "3.10", "3.11", "3.13", "3.14"] {
            lost_references(&python(version));
            interpreters_tables(&python(version));
        }
    }
}
