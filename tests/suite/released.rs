//! Recordings that a released memattach wrote open with the same figures for ever.
//! `fixtures/recordings/README.md` says how they were made.

use crate::support::*;
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Sentences and diagnoses, which a later release may correct.
const JUDGEMENTS: [&str; 5] = ["/verdict", "/findings", "/blind_spots", "/warnings", "/odd_rank/message"];

fn samples() -> Vec<PathBuf> {
    let folders = ["format-1", "format-2"].map(|format| root().join("fixtures/recordings").join(format));
    let files = folders.iter().flat_map(|folder| fs::read_dir(folder).unwrap()).map(|entry| entry.unwrap().path());
    let mut samples: Vec<_> = files.filter(|path| path.extension().is_some_and(|it| it == "memattach")).collect();
    samples.sort();
    assert!(!samples.is_empty());
    samples
}

fn report(sample: &Path, options: &[&str]) -> Command {
    let mut command = memattach();
    command.arg("report").arg(sample).args(options);
    command
}

fn summary_then(sample: &Path) -> Value {
    serde_json::from_slice(&fs::read(sample.with_extension("summary.json")).unwrap()).unwrap()
}

fn summary_now(sample: &Path) -> Value {
    serde_json::from_str(&run(&mut report(sample, &["--format", "json"]))).unwrap()
}

/// Notes each released value that is missing or has changed. New keys are welcome.
fn compare(path: &str, then: &Value, now: &Value, changes: &mut Vec<String>) {
    // Which calls are worth naming is a judgement too.
    if JUDGEMENTS.contains(&path) || path.ends_with("/calls") {
        return;
    }
    match (then, now) {
        (Value::Object(then), Value::Object(_)) => {
            for (key, value) in then {
                compare(&format!("{path}/{key}"), value, &now[key], changes);
            }
        }
        (Value::Array(then), Value::Array(now)) if then.len() == now.len() => {
            for (index, (then, now)) in then.iter().zip(now).enumerate() {
                compare(&format!("{path}/{index}"), then, now, changes);
            }
        }
        _ if then == now => {}
        _ => changes.push(format!("{path} was {then}, and is {now}")),
    }
}

#[test]
fn every_figure_is_what_it_was() {
    for sample in samples() {
        let (mut changes, mut then) = (Vec::new(), summary_then(&sample));
        // A correction: the total had also counted the program that `exec` has replaced.
        if sample.ends_with("processes.memattach") {
            then["total"] = then["processes"][3]["pss"].clone();
        }
        compare("", &then, &summary_now(&sample), &mut changes);
        assert!(changes.is_empty(), "{}:\n{}", sample.display(), changes.join("\n"));
    }
}

#[test]
fn none_is_called_damaged_and_a_missing_end_is_still_told() {
    for sample in samples() {
        let warnings = summary_now(&sample)["warnings"].to_string();
        let had_no_end = summary_then(&sample)["warnings"].to_string().contains("has no end");
        assert!(!warnings.contains("damaged"), "{}: {warnings}", sample.display());
        assert_eq!(warnings.contains("has no end"), had_no_end, "{}: {warnings}", sample.display());
    }
}

/// The programs behind these samples are known to have these faults, so no correction can change the diagnosis.
#[test]
fn the_known_fault_leads_the_findings() {
    for (name, kind, source) in [
        ("long", "growth", "kept.append("),
        ("gpu-leak", "growth", "# leaks"),
        ("gpu-killed-recorder", "held", "# leaks"),
        ("cuda-oom", "oom", "# allocates"),
        ("oom-kill", "oom", "# slow"),
    ] {
        let summary = summary_now(&root().join(format!("fixtures/recordings/format-1/{name}.memattach")));
        let first = &summary["findings"][0];
        assert_eq!(first["device"] == 0, name.starts_with("gpu") || name.starts_with("cuda"), "{name}: {first:#}");
        assert!(first["kind"] == kind && first["site"]["source"].to_string().contains(source), "{name}: {first:#}");
    }
}

#[test]
fn every_format_renders_every_sample() {
    const FORMATS: [&str; 9] = ["text", "html", "svg", "folded", "lines", "markdown", "pprof", "speedscope", "inferno"];
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("report");
    for sample in samples() {
        let mut choices: Vec<Vec<&str>> = FORMATS.iter().map(|format| vec!["--format", format]).collect();
        let gpu = &summary_then(&sample)["processes"][0]["cuda"][0];
        if gpu.is_object() {
            choices.extend(FORMATS.iter().map(|format| vec!["--memory", "cuda", "--format", format]));
        }
        if gpu["trace"]["kept"].as_u64() > Some(0) {
            choices.push(vec!["--format", "trace"]);
        }
        if gpu["reserved"].is_number() {
            choices.push(vec!["--format", "torch-snapshot"]);
        }
        for options in choices {
            run(report(&sample, &options).arg("-o").arg(&output));
            // A view in which nothing is held has no folded stacks.
            assert!(
                output.metadata().unwrap().len() > 0 || options.contains(&"folded"),
                "{} {options:?}",
                sample.display()
            );
            fs::remove_file(&output).unwrap();
        }
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn every_summary_fits_the_schema() {
    let folder = tempfile::tempdir().unwrap();
    let (today, schema) = (folder.path().join("summary.json"), root().join("docs/summary.schema.json"));
    for sample in samples() {
        fs::write(&today, summary_now(&sample).to_string()).unwrap();
        validate(&today, &schema);
    }
}
