//! Samples for which no thread waits have the same stacks and sums as the others.

use crate::support::*;
use serde_json::Value;
use std::path::Path;
use std::process::Command;

pub struct Churn {
    capture: Capture,
    routes: Value,
    pub share_queued: f64,
}

pub fn record_churn(command: &mut Command) -> Churn {
    let mut program = Program::start(command.arg(fixture("churn.py")));
    let mut recorder = Recorder::start(memattach().args([&program.pid.to_string(), "--no-account", "-v"]));
    let routes: Value = serde_json::from_str(&program.ask("go")).unwrap();
    recorder.signal(nix::sys::signal::Signal::SIGINT);
    let log = recorder.await_log("samples were queued");
    let numbers: Vec<f64> = log.rsplit(':').next().unwrap().split(' ').filter_map(|word| word.parse().ok()).collect();
    Churn { capture: recorder.finish(), routes, share_queued: numbers[0] / numbers[1] }
}

fn check_interpreter(python: &Path) {
    let Churn { capture, routes, share_queued } = record_churn(&mut Command::new(python));
    assert!(share_queued > 0.5, "{python:?} queued {share_queued} of its samples");
    assert_eq!((capture.warnings().as_str(), capture.summary["sampling"]["lost"].as_u64()), ("[]", Some(0)));
    assert_eq!(capture.summary["sampling"]["whole_stacks"], 1.0);

    let (live, allocated) = (capture.stacks(&["--measure", "requested"]), capture.stacks(&["--view", "allocated"]));
    let line = format!("churn.py:{})", line_of("churn.py", "# MAKES"));
    let mut kept = 0.0;
    for (route, truth) in routes.as_object().unwrap() {
        let is_of_route = |frames: &[String]| frames.iter().any(|frame| frame.contains(&format!("{route} (")));
        let stacks = allocated.all.iter().filter(|it| is_of_route(&it.frames));
        let stacks: Vec<_> = stacks.filter(|it| it.frames.iter().any(|frame| frame.ends_with(&line))).collect();
        assert!(!stacks.is_empty(), "no stack for {route}");
        for stack in stacks {
            let ours: Vec<_> = stack.frames.iter().filter(|frame| frame.contains(".py:")).collect();
            let callers = truth["callers"].as_array().unwrap();
            assert_eq!(ours.len(), callers.len() + 1, "{route}: {ours:#?}");
            for (ours, theirs) in ours.iter().zip(callers) {
                let (name, line) = (theirs[0].as_str().unwrap(), &theirs[1]);
                assert!(
                    ours.contains(&format!("{name} (")) && ours.ends_with(&format!(":{line})")),
                    "{ours}: {theirs}"
                );
            }
        }
        kept += truth["bytes"].as_f64().unwrap() * (1.0 + 8.0 / 256.0);
    }
    assert_near(live.measure("make"), kept, "what is kept, with its lists");
    assert_eq!(live.bytes_in("keeps_nothing"), 0.0);

    let passing: Vec<_> =
        allocated.all.iter().flat_map(|it| &it.frames).filter(|it| it.starts_with("passing_")).collect();
    assert!(!passing.is_empty());
    for frame in passing {
        let (name, place) = frame.split_once(" (").unwrap();
        assert!(place.starts_with(&format!("{name}.py:")), "{frame}");
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn most_samples_of_churn_are_queued() {
    check_interpreter(&python("3.12"));
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn each_way_of_linking_frames_is_followed() {
        for version in ["3.8", "3.10", "3.11", "3.13", "3.15"] {
            check_interpreter(&python(version));
        }
    }
}
