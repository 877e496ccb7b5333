//! GPU memory on the simulated driver, against PyTorch's own snapshot and counters.

use crate::support::*;
use serde_json::{Value, json};
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

impl Simulator {
    fn torch(&self, python: &Path, settings: &str) -> Program {
        let mut command = self.command(python);
        command.env("LD_PRELOAD", self.file("libcudart-sim.so")).env("PYTORCH_CUDA_ALLOC_CONF", settings);
        Program::start(command.arg(fixture("on_gpu.py")))
    }

    fn record(&self, program: &mut Program, options: &[&str], order: &str) -> Capture {
        let recorder = Recorder::start(self.memattach().arg(program.pid.to_string()).args(options));
        program.order(order);
        recorder.interrupt()
    }

    /// Returns the kinds of events and blocks that were compared.
    fn compare(&self, program: &mut Program, capture: &Capture, with_trace: &str) -> String {
        let path = self.file("ours.pickle");
        capture.report(&["--format", "torch-snapshot", "-o", path.to_str().unwrap()]);
        program.evaluate(&format!("compare({path:?}, {with_trace})")).to_string()
    }
}

fn check_against_snapshots(python: &Path, settings: &str, segment_events: [&str; 2]) {
    let simulator = Simulator::new();
    let mut program = simulator.torch(python, settings);
    program.order("start(); shuffle(1, 200); torch.cuda.memory._record_memory_history(context=None, stacks='python')");
    let capture = simulator.record(
        &mut program,
        &[],
        "shuffle(2, 300); torch.cuda.memory._snapshot(); shuffle(3, 300); truth = torch.cuda.memory._snapshot()",
    );
    let seen = simulator.compare(&mut program, &capture, "True");
    assert!(
        ["free_completed", "snapshot", "active_pending_free"]
            .iter()
            .chain(&segment_events)
            .all(|kind| seen.contains(kind)),
        "{seen}"
    );
    for (index, device) in capture.process()["cuda"].as_array().unwrap().iter().enumerate() {
        let truth = program.evaluate(&format!(
            "[torch.cuda.memory_allocated({index}), torch.cuda.memory_reserved({index}), (1 << 30) - torch.cuda.mem_get_info({index})[0], \
             sum(it.numel() for it in kept if it.device.index == {index})]"
        ));
        assert_eq!(
            json!([device["allocated"], device["reserved"], device["process_total"], device["account"]["tensor_data"]]),
            truth
        );
        let parts: u64 = device["account"].as_object().unwrap().values().filter_map(Value::as_u64).sum();
        assert_eq!((json!(parts), &device["account"]["context"]), (truth[2].clone(), &json!(64 << 20)));
    }
    assert!(
        capture
            .report(&["--format", "trace"])
            .contains(&format!("empty  on_gpu.py:{}", line_of("on_gpu.py", "# allocates")))
    );
    assert_eq!(capture.warnings(), "[]");
}

#[test]
#[ignore = "needs scripts/test"]
fn segments_blocks_and_events_equal_pytorchs_own() {
    check_against_snapshots(&python_with_torch(), "", ["segment_alloc", "segment_free"]);
}

#[test]
#[ignore = "needs scripts/test"]
fn the_same_with_expandable_segments() {
    check_against_snapshots(&python_with_torch(), "expandable_segments:True", ["segment_map", "segment_unmap"]);
}

#[test]
#[ignore = "needs scripts/test"]
fn an_oom_is_captured_before_anything_is_freed_and_a_retry_is_none() {
    let simulator = Simulator::new();
    let mut program = simulator.torch(&python_with_torch(), "");
    let retry = "empty(600 * MIB); empty(700 * MIB); assert torch.cuda.memory_stats()['num_alloc_retries'] == 1; torch.cuda.empty_cache()";
    assert!(simulator.record(&mut program, &["--no-account"], retry).findings("oom").is_empty());

    let mut watcher = Recorder::start(simulator.memattach().args(["watch", &program.pid.to_string()]));
    program.order("survive()");
    assert!(watcher.await_message("Captured").contains("cuda:0 ran out of memory"));
    let capture = watcher.interrupt();
    let (first, device) = (&capture.summary["findings"][0], &capture.process()["cuda"][0]);
    assert!(
        first["kind"] == "oom" && first["device"] == 0 && first["site"]["line"] == line_of("on_gpu.py", "# allocates"),
        "{}",
        capture.text
    );
    assert!(
        first["message"].to_string().contains("fragment.<locals>.pieces")
            && first["advice"].to_string().contains("expandable_segments"),
        "{}",
        capture.text
    );
    let figures = ["request", "largest_free_block", "external_fragmentation", "allocated"]
        .map(|key| device["oom"][key].as_u64().unwrap() >> 20);
    assert_eq!((figures, &device["allocated"]), ([40, 5, 480, 480], &json!(0)));
    assert_eq!(capture.findings("cuda-fragmentation").len(), 1);
    capture.assert_fits_the_schema();
}

#[test]
#[ignore = "needs scripts/test"]
fn each_kind_of_oom_gets_its_own_remedy_with_and_without_nvml() {
    let simulator = Simulator::new();
    let mut program = simulator.torch(&python_with_torch(), "");
    program.order("empty(1)");
    let holes = "kept.extend(empty(5 * MIB) for _ in range(184)); del kept[::2]; fail(200 * MIB)";
    let limit = "torch.cuda.set_per_process_memory_fraction(0.2); fail(300 * MIB); torch.cuda.set_per_process_memory_fraction(1.0)";
    let mut check = |order: &str, remedies: [&str; 2]| {
        let [nvml, hidden] = ["libnvidia-ml.so.1", "hidden"].map(|name| simulator.file(name));
        for (remedy, (from, to)) in remedies.into_iter().zip([(&nvml, &hidden), (&hidden, &nvml)]) {
            // As under `sudo`, the libraries are found only beside the target's.
            let mut command = memattach();
            command.env("CUDA_SIM_BOOKS", simulator.file("books"));
            program.order("kept.clear(); torch.cuda.empty_cache()");
            let recorder = Recorder::start(command.args([&program.pid.to_string(), "--no-account"]));
            program.order(order);
            let capture = recorder.interrupt();
            assert!(capture.findings("oom")[0]["advice"].to_string().contains(remedy), "{order}: {}", capture.text);
            std::fs::rename(from, to).unwrap();
        }
    };
    check("kept.append(empty(800 * MIB)); fail(200 * MIB)", ["tensors in use fill"; 2]);
    check(holes, ["expandable_segments"; 2]);
    check("fail(5000 * MIB)", ["larger than the GPU", "could have had only 960 MiB"]);
    check(limit, ["set_per_process_memory_fraction"; 2]);
    check("free_in_private_pool(800 * MIB); fail(200 * MIB)", ["800 MiB were free in private pools"; 2]);
    check("empty(800 * MIB); fail_in_driver(300 * MIB)", ["kept 800 MiB of the GPU unused"; 2]);
    check("kept.clear(); torch.cuda.empty_cache(); fail(1000 * MIB)", ["could have had only 960 MiB"; 2]);
    let mut other = simulator.torch(&python_with_torch(), "");
    other.order("kept.append(empty(600 * MIB))");
    check("fail(500 * MIB)", ["without the other processes", "what else uses the GPU"]);
}

#[test]
#[ignore = "needs scripts/test"]
fn a_training_steps_peak_is_pytorchs_own_and_its_backward_pass_has_a_line() {
    let simulator = Simulator::new();
    let mut program = simulator.torch(&python_with_torch(), "");
    let capture = simulator.record(&mut program, &["--no-account"], "train(60)");
    let (device, peak) = (&capture.process()["cuda"][0], program.evaluate("torch.cuda.max_memory_allocated()"));
    assert_eq!(device["peak"], peak, "{}", capture.text);
    let training = &device["training"];
    let by_purpose = training["peak"].as_object().expect(&capture.text).values().filter_map(Value::as_f64).sum();
    assert_within(0.01, by_purpose, peak.as_f64().unwrap(), "the step's peak");
    assert_eq!([&training["peak"]["parameters"], &training["peak"]["optimizer"]], [3 << 20, 6 << 20]);
    assert!(training["peak_phase"] == "backward" && training["modules"][2]["name"] == "model[1]", "{training}");
    let stacks = capture.report(&["--memory", "cuda", "--view", "allocated", "--format", "folded"]);
    let in_backward: Vec<_> = stacks.lines().filter(|stack| stack.contains("Backward")).collect();
    let line = format!("on_gpu.py:{}", line_of("on_gpu.py", "# backward"));
    assert!(!in_backward.is_empty() && in_backward.iter().all(|stack| stack.contains(&line)), "{stacks}");
    capture.assert_fits_the_schema();
    let paths = ["forward pass > model > model[1] > aten::mul", "backward pass > model > model[2] > MulBackward0"];
    crate::page::browse("modules", &capture.path.join("report-cuda.html"), &paths);

    // An earlier and higher peak is not this recording's.
    program.order("empty(700 * MIB); torch.cuda.empty_cache()");
    let capture = simulator.record(&mut program, &["--no-account"], "train(60)");
    assert_within(0.01, capture.figure("cuda/0/peak"), peak.as_f64().unwrap(), "the later peak");
}

#[test]
#[ignore = "needs scripts/test"]
fn a_leak_is_seen_where_pytorchs_cache_is_off_and_a_pinned_one_is_no_shared_memory() {
    let simulator = Simulator::new();
    let mut command = simulator.command(python_with_torch());
    command.env("LD_PRELOAD", simulator.file("libcudart-sim.so")).env("PYTORCH_NO_CUDA_MEMORY_CACHING", "1");
    let mut program = Program::start(command.arg(fixture("on_gpu.py")));
    program.order("empty(1)");
    let capture = simulator.record(&mut program, &["--no-account"], "leak()");
    assert_eq!(capture.stacks(&["--memory", "cuda"]).bytes_in("leak"), 300.0 * MIB);

    let capture = simulator.record(&mut program, &["--no-account"], "leak_pinned()");
    let first = &capture.summary["findings"][0];
    assert!(first["kind"] == "growth" && first["site"]["line"] == line_of("on_gpu.py", "# pins"), "{}", capture.text);
    assert!(capture.findings("mapped").is_empty(), "{}", capture.text);
}

#[test]
fn the_driver_is_asked_only_after_a_paused_process_has_gone_on() {
    let (simulator, built) = (Simulator::new(), compile("driver_calls.c", &[]));
    let mut program = Program::start(&mut simulator.command(&built.path));
    simulator.record(&mut program, &["--no-account"], "go");
    let status = simulator.file("status");
    let mut command = simulator.memattach();
    command.env("CUDA_SIM_ON_INIT", format!("cp /proc/{}/status {}", program.pid, status.display()));
    Capture::of(command.args(["inspect", "--pause", &program.pid.to_string()]));
    assert!(std::fs::read_to_string(&status).unwrap().contains("TracerPid:\t0\n"));

    // A process that has only loaded the driver is not worth asking about.
    std::fs::remove_file(&status).unwrap();
    let idle = Program::start(simulator.command(&built.path).env("LD_PRELOAD", "libcuda.so.1"));
    let mut command = simulator.memattach();
    command.env("CUDA_SIM_ON_INIT", format!("touch {}", status.display()));
    Capture::of(command.args(["inspect", &idle.pid.to_string()]));
    assert!(!status.exists());
}

#[test]
#[ignore = "needs scripts/test"]
fn a_leak_on_a_chosen_card_has_its_line_and_holder_in_every_format() {
    let simulator = Simulator::new();
    let mut program = simulator.torch(&python_with_torch(), "");
    program.order("os.environ['CUDA_VISIBLE_DEVICES'] = '1'; model = torch.nn.Linear(512, 512).cuda(); staging = torch.ones(5 * MIB).pin_memory()");
    let capture = simulator.record(&mut program, &["--cuda-trace", "20"], "leak()");
    let (first, device) = (&capture.summary["findings"][0], &capture.process()["cuda"][0]);
    assert!(
        first["kind"] == "growth" && first["holder"] == "__main__.kept" && first["bytes"] == 300 << 20,
        "{}",
        capture.text
    );
    assert!(
        device["device"] == 0 && device["uuid"].as_str().unwrap().ends_with("002") && device["trace"]["kept"] == 20,
        "{device}"
    );
    assert_eq!(capture.entry("tensors", "name", "model.weight")["device"], "cuda:0");
    // PyTorch pins the next power of two.
    assert_eq!(capture.figure("account/pinned_host"), 32.0 * MIB);
    capture.assert_everything_is_explained();
    assert!(capture.findings("reserved").is_empty() && capture.live().total() < 20.0 * MIB);
    for format in ["text", "svg", "json", "folded", "lines", "markdown", "speedscope", "inferno", "trace"] {
        assert!(capture.report(&["--memory", "cuda:0", "--format", format]).contains("gpu.py"), "{format}");
    }
    assert!(
        capture
            .report(&["--memory", "cuda", "--view", "holders", "--format", "folded"])
            .contains("__main__.kept;[tensor data] 314572800")
    );
    assert!(
        refusal(memattach().arg("report").arg(&capture.path).args(["--memory", "cuda:1"]), 1)
            .contains("nothing on cuda:1")
    );
    let check = |most| {
        memattach().arg("check").arg(&capture.path).args(["--max-cuda-peak", most]).output().unwrap().status.code()
    };
    assert_eq!([check("310M"), check("290M")], [Some(0), Some(3)]);
    crate::page::browse("labels", &capture.path.join("report-cuda.html"), &["5"]);

    // The allocator's state is in host memory, so a core has it too.
    let core = simulator.file("core");
    program.order("truth = torch.cuda.memory._snapshot()");
    let inspection =
        Capture::of(simulator.memattach().args(["inspect", &program.pid.to_string(), "--save-core"]).arg(&core));
    for capture in [inspection, Capture::of(memattach().arg("core").arg(&core))] {
        simulator.compare(&mut program, &capture, "False");
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn a_torrent_keeps_every_event_and_a_ring_that_wraps_says_so() {
    let simulator = Simulator::new();
    let mut program = simulator.torch(&python_with_torch(), "");
    program.order("empty(1)");
    let trace = |capture: &Capture, key: &str| capture.process()["cuda"][0]["trace"][key].as_u64().unwrap();
    let capture =
        simulator.record(&mut program, &["--no-account"], "for _ in range(50_000): empty(100); time.sleep(0)");
    assert_eq!(trace(&capture, "events") + trace(&capture, "lost"), 150_000);
    assert!(capture.summary["sampling"]["samples"].as_u64().unwrap() < 30_000);

    let recorder = Recorder::start(simulator.memattach().env_remove("MEMATTACH_MAX_WAIT").arg(program.pid.to_string()));
    program.order("kept.append(empty(50 * MIB))");
    recorder.signal(nix::sys::signal::Signal::SIGSTOP);
    await_state(recorder.pid(), 'T');
    program.order("kept.clear(); [empty(100) is None for _ in range(10_000)]");
    recorder.signal(nix::sys::signal::Signal::SIGCONT);
    let capture = recorder.interrupt();
    assert!(trace(&capture, "lost") >= 30_000 && capture.warnings().contains("were lost"), "{}", capture.text);
    assert_eq!(capture.report(&["--memory", "cuda", "--format", "folded"]), "");
}

#[test]
fn every_driver_call_is_seen_in_a_driver_that_is_loaded_later() {
    let (simulator, built) = (Simulator::new(), compile("driver_calls.c", &[]));
    let mut program = Program::start(&mut simulator.command(&built.path));
    let capture = simulator.record(&mut program, &[], "go");
    let on = |memory| capture.stacks(&["--memory", memory]);
    let held =
        ["plain", "managed", "pooled", "pitched", "given_back"].map(|function| on("cuda:0").bytes_in(function) / MIB);
    assert_eq!((held, on("cuda:1").bytes_in("mapped") / MIB), ([10.0, 20.0, 30.0, 40.0, 0.0], 60.0));
    assert_eq!((on("host").bytes_in("pinned") / MIB, capture.figure("account/pinned_host") / MIB), (50.0, 58.0));
    assert_eq!((on("host").bytes_in("mapped_on_host") / MIB, capture.figure("account/gpu_driver") / MIB), (8.0, 4.0));
    // Managed memory is no part of what the driver counts.
    assert_eq!(capture.figure("cuda/0/account/context"), 64.0 * MIB);
    assert!(capture.warnings().contains("managed memory"));
    assert!(
        capture.findings("reserved").is_empty() && capture.process()["cuda"][0]["process_total"] == 144 << 20,
        "{}",
        capture.text
    );
    assert!(run(simulator.memattach().arg("doctor")).contains("Simulated GPU"));
}

fn after_driver_calls(order: &str) -> Capture {
    let (simulator, built) = (Simulator::new(), compile("driver_calls.c", &[]));
    simulator.record(&mut Program::start(&mut simulator.command(&built.path)), &["--no-account"], order)
}

#[test]
fn a_driver_call_is_on_its_contexts_device_and_ends_with_that_context() {
    let held = |capture: &Capture, memory, function| capture.stacks(&["--memory", memory]).bytes_in(function) / MIB;
    let capture = after_driver_calls("contexts");
    assert_eq!(["host", "cuda"].map(|memory| held(&capture, memory, "ended_with_context")), [0.0; 2]);
    assert_eq!(["cuda:0", "cuda:1"].map(|memory| held(&capture, memory, "released")), [0.0, 10.0]);
    assert_eq!([held(&capture, "cuda:0", "plain"), held(&capture, "cuda:1", "mapped")], [10.0, 60.0]);
    assert_eq!(held(&after_driver_calls("last release"), "cuda", "released"), 0.0);
}

#[test]
#[ignore = "needs scripts/test"]
fn a_driver_call_that_fails_is_an_oom_unless_a_smaller_one_succeeds() {
    assert!(after_driver_calls("back off").findings("oom").is_empty());
    let capture = after_driver_calls("refusal");
    let first = &capture.summary["findings"][0];
    assert!(first["kind"] == "oom" && first["bytes"] == 500 << 20 && first["device"] == 0, "{}", capture.text);
    assert_eq!(first["site"]["function"], "refused");
    capture.assert_fits_the_schema();
}

#[test]
#[ignore = "needs scripts/test"]
fn a_stripped_allocator_gives_less_and_says_so() {
    let (simulator, folder) = (Simulator::new(), TempDir::new().unwrap());
    let (libraries, stripped) =
        (installed("tools/lib/python3.12/site-packages/torch/lib"), folder.path().join("libc10_cuda.so"));
    run(Command::new("strip").arg(libraries.join("libc10_cuda.so")).arg("-o").arg(&stripped));
    let mut command = simulator.command("unshare");
    let script = r#"mount --bind "$0" "$1" && LD_PRELOAD=$2 exec "$3" "$4""#;
    command
        .args(["-Urm", "sh", "-c", script])
        .arg(stripped)
        .arg(libraries.join("libc10_cuda.so"))
        .arg(simulator.file("libcudart-sim.so"));
    let mut program = Program::start(command.arg(python_with_torch()).arg(fixture("on_gpu.py")));
    let capture = simulator.record(&mut program, &[], "kept.append(empty(8 * MIB)); survive()");
    assert!(
        capture.warnings().contains("hides its allocator's trace") && capture.findings("oom").len() == 1,
        "{}",
        capture.text
    );
    assert_eq!(capture.stacks(&["--memory", "cuda"]).total(), 8.0 * MIB);
}

#[test]
#[ignore = "needs scripts/test"]
fn the_gpu_check_passes_on_the_simulated_driver() {
    let simulator = Simulator::new();
    let mut command = simulator.command(python_with_torch());
    command.env("LD_PRELOAD", simulator.file("libcudart-sim.so")).arg(root().join("scripts/gpu_check.py"));
    let said =
        run(command.arg(memattach().get_program()).args(["--simulated", "--output"]).arg(simulator.file("captures")));
    assert!(said.contains("Every check has passed"), "{said}");
}

mod extended {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test --all"]
    fn segments_blocks_and_events_equal_those_of_an_older_pytorch() {
        check_against_snapshots(&installed("torch2.5/bin/python"), "", ["segment_alloc", "segment_free"]);
    }
}
