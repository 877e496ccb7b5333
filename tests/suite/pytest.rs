//! Real pytest and pytest-xdist, with the plug-in and without. `BUDGETS=50` tries more budgets.

use crate::support::*;
use std::collections::BTreeMap;
use tempfile::TempDir;

struct Run {
    /// By the name of the test.
    outcomes: BTreeMap<String, String>,
    text: String,
    folder: TempDir,
}

fn pytest(version: &str, suite: &str, before: &[&str], options: &[&str]) -> Run {
    let folder = TempDir::new().unwrap();
    let mut command = in_folder(version, folder.path(), &[suite]);
    let output = command.args(before).args(["-m", "pytest", "-rA"]).args(options).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let outcome = |line: &str| {
        let (outcome, rest) = line.split_once(&format!(" {suite}::"))?;
        ["PASSED", "FAILED", "ERROR"]
            .contains(&outcome)
            .then(|| (rest.split(' ').next().unwrap().into(), outcome.into()))
    };
    Run { outcomes: text.lines().filter_map(outcome).collect(), text: unwrapped(&text), folder }
}

fn check_budgets(version: &str, options: &[&str]) {
    let run = pytest(version, "test_budgets.py", &[], options);
    let each: usize = std::env::var("BUDGETS").map_or(5, |count| count.parse().unwrap());
    assert_eq!(run.outcomes.len(), 2 * each + 3, "{}", run.text);
    for (name, outcome) in &run.outcomes {
        let expected = match name.as_str() {
            "test_with_a_bad_size" => "ERROR",
            _ if name.starts_with("test_over") => "FAILED",
            _ => "PASSED",
        };
        assert_eq!(outcome, expected, "{name}: {}", run.text);
    }
    for sentence in [
        &format!("test_budgets.py:{}: return [b", line_of("package/test_budgets.py", "# makes")),
        "It is held by test_budgets.CACHE",
        "That line assigns it to data.",
        "which assigns it to rows.",
        "give a size such as 512M",
        "Highest peak above the test's start 150 MiB test_budgets.py::test_without_a_marker",
        "Most still held at the test's end",
    ] {
        assert!(run.text.contains(sentence), "{sentence}: {}", run.text);
    }
    let capture = if options.contains(&"--memattach=capture") { "capture" } else { ".pytest_cache/d/memattach" };
    assert!(run.folder.path().join(capture).join("report.html").exists(), "{}", run.text);
}

fn check_without_plugin(version: &str) {
    let recorder = ["-m", "memattach", "run", "-o", "capture", "--max-peak", "200M"];
    let python = installed(&format!("package{version}/bin/python"));
    let before = [&recorder[..], &["--", python.to_str().unwrap()]].concat();
    let run = pytest(version, "test_plain.py", &before, &["-p", "no:memattach"]);
    let named = "That was in the test test_plain.py::test_make[300].";
    assert!(run.text.split("EXCEEDED").map(|part| part.contains(named)).eq([true, true]), "{}", run.text);
}

#[test]
#[ignore = "needs scripts/test"]
fn budgets_a_fifth_from_the_truth_give_the_right_outcome() {
    check_budgets("3.12", &["--memattach", "test_budgets.py"]);
}

#[test]
#[ignore = "needs scripts/test"]
fn the_same_under_xdist() {
    check_budgets("3.12", &["--memattach=capture", "-n", "2"]);
}

#[test]
#[ignore = "needs scripts/test"]
fn without_its_option_the_plugin_does_nothing_and_without_a_recorder_no_budget_passes() {
    let plain = pytest("3.12", "test_budgets.py", &[], &[]);
    assert!(
        plain.outcomes.values().all(|it| it == "PASSED") && !plain.text.contains("= memattach ="),
        "{}",
        plain.text
    );

    // Another memattach has the process already.
    let python = installed("package3.12/bin/python");
    let outer = ["-m", "memattach", "run", "--no-account", "--", python.to_str().unwrap()];
    let run = pytest("3.12", "test_budgets.py", &outer, &["--memattach"]);
    assert_eq!(run.outcomes.len(), plain.outcomes.len(), "{}", run.text);
    for (name, outcome) in &run.outcomes {
        assert_eq!(outcome, if name == "test_without_a_marker" { "PASSED" } else { "ERROR" }, "{}", run.text);
    }
    assert_eq!(run.text.matches("Warning: there is no memory report").count(), 1, "{}", run.text);
}

#[test]
#[ignore = "needs scripts/test"]
fn under_run_the_finding_and_the_budget_name_the_test() {
    check_without_plugin("3.12");
}

#[test]
#[ignore = "needs scripts/test"]
fn what_pytest_keeps_for_each_test_is_no_leak_and_what_the_tests_keep_is() {
    for leaks in [false, true] {
        let folder = TempDir::new().unwrap();
        let mut command = in_folder("3.12", folder.path(), &["test_many.py"]);
        let text =
            run(command.envs(leaks.then_some(("LEAK", "1"))).args(["-m", "pytest", "-q", "--memattach=capture"]));
        let capture = Capture::read(text, folder);
        assert_eq!(capture.has_problem(), leaks, "{}", capture.report(&["--explain"]));
        assert!(!leaks || capture.summary["findings"][0]["holder"] == "test_many.SEEN", "{}", capture.report(&[]));
    }
}

mod extended {
    #[test]
    #[ignore = "needs scripts/test --all"]
    fn the_oldest_and_the_newest_python() {
        for version in ["3.8", "3.15"] {
            super::check_budgets(version, &["--memattach", "-n", "1"]);
        }
        // It sets its variables through another function.
        super::check_without_plugin("3.8");
    }
}
