//! PyTorch's own snapshots as input, against its counters and the statistics of its viewer.

use crate::support::*;
use serde_json::{Value, json};
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

/// As `_memory_viz` prints a size.
fn as_viewer(bytes: &Value) -> String {
    format!("{:.1}MiB", bytes.as_f64().unwrap() / MIB)
}

/// `path` gives the file for each of the snapshots that `takes_snapshot.py` has described in `truths`.
fn check_snapshots(truths: &Value, path: impl Fn(&str) -> std::path::PathBuf) {
    let summary = |name: &str| -> Value {
        serde_json::from_str(&run(memattach().arg("report").arg(path(name)).args(["--format", "json"]))).unwrap()
    };
    for (name, truth) in truths.as_object().unwrap() {
        let device = &summary(name)["processes"][0]["cuda"][0];
        assert_eq!([&device["allocated"], &device["reserved"]], [&truth["allocated"], &truth["reserved"]], "{name}");
        let ours = [&device["account"]["tensor_data"], &device["reserved"]].map(as_viewer);
        assert_eq!(
            json!(ours),
            json!([truth["viewer"]["total_allocated:"], truth["viewer"]["total_reserved:"]]),
            "{name}"
        );
    }
    let line = |mark| line_of("takes_snapshot.py", mark);
    let whole = summary("whole");
    let process = &whole["processes"][0];
    assert_eq!([&process["cuda"][0]["peak"], &process["peak"]["bytes"]], [&truths["whole"]["peak"]; 2]);
    assert_eq!(process["peak"]["sites"][0]["site"]["line"], line("# spikes"));
    assert_eq!(process["live"]["sites"][0]["site"]["line"], line("# keeps"));
    assert!(!whole["warnings"].to_string().contains("wrapped"), "{}", whole["warnings"]);

    let failed = summary("oom");
    let (finding, state) = (&failed["findings"][0], &failed["processes"][0]["cuda"][0]["oom"]);
    assert_eq!(
        json!([finding["kind"], finding["cause"], finding["site"]["line"]]),
        json!(["oom", "fragmentation", line("# fails")])
    );
    assert_eq!(json!({"allocated": state["allocated"], "reserved": state["reserved"]}), truths["oom"]["at_oom"]);

    assert!(summary("wrapped")["warnings"].to_string().contains("cuda:0 has wrapped"));
    assert!(!summary("wrapped").to_string().contains("kept no stacks"));
    let bare = summary("no-history");
    assert_eq!(
        bare["processes"][0]["live"]["sites"][0]["site"]["function"],
        "[allocated while PyTorch kept no stacks]"
    );
    assert!(
        bare["processes"][0]["cuda"][0].get("peak").is_none()
            && bare["warnings"].to_string().contains("peak is unknown")
    );

    let check = |name: &str, budget: &[&str]| {
        memattach().arg("check").arg(path(name)).args(budget).output().unwrap().status.code()
    };
    assert_eq!(["200M", "1G"].map(|most| check("whole", &["--max-cuda-peak", most])), [Some(3), Some(0)]);
    assert_eq!(["wrapped", "no-history"].map(|name| check(name, &["--max-cuda-peak", "1G"])), [Some(1); 2]);
    assert_eq!([check("whole", &["--max-peak", "1G"]), check("oom", &["--fail-on", "oom"])], [Some(1), Some(3)]);
    assert_eq!(check("oom", &["--baseline", path("whole").to_str().unwrap()]), Some(3));
    assert_eq!(check("oom", &["--baseline", path("wrapped").to_str().unwrap()]), Some(1));
    if whole["processes"][0].get("seconds").is_none() {
        assert_eq!(check("whole", &["--fail-on", "growth"]), Some(1));
    }
    let diff = run(memattach().arg("diff").args([path("whole"), path("oom")]).args(["--view", "peak"]));
    assert!(unwrapped(&diff).contains("takes_snapshot.py:21 grew most, by 920 MiB"), "{diff}");
    for format in ["text", "html", "svg", "markdown", "lines", "trace", "folded"] {
        assert!(
            run(memattach().arg("report").arg(path("oom")).args(["--format", format])).contains("snapshot.py"),
            "{format}"
        );
    }
}

fn check_release(python: &Path, stacks: &str) {
    let simulator = Simulator::new();
    let mut command = simulator.command(python);
    command.env("LD_PRELOAD", simulator.file("libcudart-sim.so")).arg(fixture("takes_snapshot.py"));
    let truths = serde_json::from_str(&run(command.arg(simulator.0.path()).arg(stacks))).unwrap();
    check_snapshots(&truths, |name| simulator.file(&format!("{name}.pickle")));
    for name in ["oom", "no-history"] {
        let summary = simulator.file("summary.json");
        run(memattach()
            .arg("report")
            .arg(simulator.file(&format!("{name}.pickle")))
            .args(["-f", "json", "-o"])
            .arg(&summary));
        validate(&summary, &root().join("docs/summary.schema.json"));
    }
}

#[test]
fn the_stored_snapshots_of_the_oldest_release_equal_its_own_figures() {
    let folder = root().join("fixtures/snapshots/torch-2.1");
    let truths = serde_json::from_slice(&std::fs::read(folder.join("truths.json")).unwrap()).unwrap();
    check_snapshots(&truths, |name| folder.join(format!("{name}.pickle.gz")));
}

#[test]
#[ignore = "needs scripts/test"]
fn the_same_for_the_newest() {
    check_release(&python_with_torch(), "python");
}

#[test]
fn a_pickle_that_is_no_snapshot_is_refused_and_never_run() {
    let folder = TempDir::new().unwrap();
    let script = "import os, pickle
class Maker:
    def __reduce__(self): return os.mkdir, ('made',)
whole = pickle.dumps({'segments': [{'address': n} for n in range(99)]})
files = {'objects': pickle.dumps(Maker()), 'cut': whole[:300], 'other': pickle.dumps({'a': 1}), 'huge': whole}
files['deep'] = b'\\x80\\x04' + b']' * 99999 + b'a' * 99998 + b'.'
for name, content in files.items(): open(name, 'wb').write(content)
os.truncate('huge', 2 << 30)";
    run(Command::new(python3()).args(["-c", script]).current_dir(&folder));
    for (name, cause) in [
        ("objects", "Nothing in it was run"),
        ("cut", "cut off"),
        ("other", "not one of PyTorch's memory snapshots"),
        ("deep", "nested more than 100 deep"),
        ("huge", "more than 1.00 GiB"),
    ] {
        let message = refusal(memattach().args(["report", name]).current_dir(&folder), 1);
        assert!(message.contains(cause), "{message}");
    }
    assert!(!folder.path().join("made").exists());
}

#[test]
#[ignore = "needs scripts/test"]
fn the_files_of_memray_and_heaptrack_are_recognised() {
    let folder = TempDir::new().unwrap();
    run(Command::new(python_with_torch())
        .args(["-m", "memray", "run", "-o", "memray.bin", "-c", "pass"])
        .current_dir(&folder));
    run(Command::new("heaptrack").args(["--raw", "-o", "heaptrack", "/bin/true"]).current_dir(&folder));
    let names: Vec<_> = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(names.len(), 2);
    for path in names {
        let tool = path.file_name().unwrap().to_str().unwrap().split('.').next().unwrap();
        let message = refusal(memattach().arg("report").arg(&path), 1);
        assert!(message.contains(&format!("a capture of {tool}\n`{tool} ")), "{message}");
    }
}

mod extended {
    use crate::support::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn the_same_for_a_release_between_them_with_native_frames() {
        super::check_release(&installed("torch2.5/bin/python"), "all");
    }
}
