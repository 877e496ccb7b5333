//! `record()` and `section()`, against sections whose sizes are known.

use crate::support::*;
use serde_json::Value;
use std::process::Command;
use tempfile::TempDir;

fn figure(section: &Value, name: &str) -> Estimate {
    Estimate { bytes: section[name].as_f64().unwrap(), error: section[format!("{name}_error")].as_f64().unwrap() }
}

fn assert_true_sizes(capture: &Capture) {
    let section = |name| capture.entry("sections", "name", name);
    for (name, peak, growth) in
        [("outer", 220.0, 20.0), ("short", 6.0, 0.0), ("large", 200.0, 0.0), ("release", 0.0, -20.0)]
    {
        for (key, expected) in [("peak", peak), ("growth", growth)] {
            assert!((figure(section(name), key).bytes / MIB - expected).abs() < 0.2, "{key} of {:#}", section(name));
        }
    }
    assert_near(figure(section("small objects"), "peak"), 20_000.0 * 416.0, "small objects");
    assert!(figure(section("small objects"), "peak").error < 2.0 * MIB, "{:#}", section("small objects"));
    // Of 1,400 MiB, it touches four, and perhaps a few huge pages.
    assert!((4.0..16.0).contains(&(figure(section("untouched"), "peak").bytes / MIB)), "{:#}", section("untouched"));
    assert_eq!([&section("outer")["depth"], &section("short")["depth"]], [0, 1]);
    assert_eq!(section("short")["peak_site"]["line"], line_of("package/sections.py", "# brief"));
    assert_eq!(section("outer")["growth_site"]["line"], line_of("package/sections.py", "# keeps"));
}

fn record_itself(version: &str) -> Capture {
    let folder = TempDir::new().unwrap();
    let text = run(in_folder(version, folder.path(), &["sections.py"]).args(["-W", "error", "sections.py", "capture"]));
    let capture = Capture::read(text, folder);
    assert_true_sizes(&capture);
    capture
}

#[test]
fn under_run_each_section_gets_its_true_peak_and_growth() {
    let mut command = memattach();
    command.env("PYTHONPATH", root().join("python")).arg("run");
    let folder = TempDir::new().unwrap();
    run(command
        .arg("-o")
        .arg(folder.path().join("capture"))
        .arg(python3())
        .arg("-B")
        .arg(fixture("package/sections.py")));
    let capture = Capture::read(String::new(), folder);
    assert_true_sizes(&capture);

    let short = capture.report(&["--section", "short", "--view", "peak", "--format", "folded"]);
    let largest = short.lines().max_by_key(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).unwrap();
    assert!(largest.contains(&format!("sections.py:{}", line_of("package/sections.py", "# brief"))), "{short}");
    let steps = unwrapped(&capture.report(&["--section", "<b>é\x1b step"]));
    assert!(
        steps.contains("6.00 MiB") && steps.contains("the one with the highest peak") && !steps.contains('\x1b'),
        "{steps}"
    );
    let unknown = refusal(memattach().arg("report").arg(&capture.path).args(["--section", "Small"]), 1);
    assert!(unknown.contains("no section called Small\nIt has small objects, "), "{unknown}");

    let check = |options: &[&str]| {
        let output = memattach().arg("check").arg(&capture.path).args(options).output().unwrap();
        (output.status.code().unwrap(), unwrapped(&String::from_utf8_lossy(&output.stdout)))
    };
    assert_eq!(check(&["--section", "short", "--max-peak", "7M", "--max-growth", "1M"]).0, 0);
    assert_eq!(check(&["--section", "absent", "--max-peak", "7M"]).0, 1);
    assert_eq!(check(&["--section", "large", "--baseline", capture.path.to_str().unwrap()]).0, 0);
    let (status, text) = check(&["--section", "outer", "--max-growth", "16M"]);
    assert!(status == 3 && text.contains("section outer grew by 20.0 MiB") && text.contains("kept.append("), "{text}");
    let (status, text) = check(&["--max-peak", "100M"]);
    assert!(status == 3 && text.contains("That was in the section large."), "{text}");

    let diff = run(memattach().arg("diff").args([&capture.path, &capture.path]).args(["--format", "json"]));
    let diff: Value = serde_json::from_str(&diff).unwrap();
    assert!(diff["by"]["section"].as_array().unwrap().iter().any(|change| change["name"] == "large"), "{diff}");
}

#[test]
fn with_nobody_recording_sections_do_nothing() {
    let mut command = Command::new(python3());
    assert_eq!(run(command.env("PYTHONPATH", root().join("python")).arg("-B").arg(fixture("package/sections.py"))), "");
}

#[test]
#[ignore = "needs scripts/test"]
fn a_program_records_itself_and_its_sections_are_on_the_timeline() {
    let capture = record_itself("3.12");
    capture.assert_fits_the_schema();
    crate::page::browse("sections", &capture.path.join("report.html"), &["outer", "large"]);
    assert!(run(in_folder("3.12", &capture.path, &[]).args(["-m", "memattach", "report", "."])).contains("outer"));
}

#[test]
#[ignore = "needs scripts/test"]
fn a_recorder_that_fails_costs_one_warning_and_nothing_else() {
    let folder = TempDir::new().unwrap();
    let output = run(in_folder("3.12", folder.path(), &["failures.py"]).args(["failures.py", "."]));
    let expected = [
        "killed 1999000 False 1 memattach has no report: the recorder died of signal 9",
        "forked 1999000 True 0",
        "nested 1999000 True 1 memattach is not recording: cannot attach",
        "forked 1999000 True 1 memattach: forked already holds a capture. This one goes into memattach-failures.py-",
    ];
    assert!(
        output.lines().count() == 4 && output.lines().zip(expected).all(|(line, start)| line.starts_with(start)),
        "{output}"
    );
}

mod extended {
    #[test]
    #[ignore = "needs scripts/test --all"]
    fn the_oldest_and_the_newest_python_record_themselves() {
        for version in ["3.8", "3.15"] {
            super::record_itself(version);
        }
    }
}
