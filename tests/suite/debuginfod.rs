//! Names for stripped files, from a real debuginfod. It and memattach share a network that has no way out.

use crate::support::*;
use nix::sys::signal::Signal;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use tempfile::TempDir;

struct SymbolServer {
    server: Program,
    stripped: Built,
    folder: TempDir,
}

impl SymbolServer {
    fn start() -> Self {
        let (stripped, folder) = (compile("stripped.c", &["-Wl,--build-id"]), TempDir::new().unwrap());
        let served = folder.path().join("served");
        fs::create_dir(&served).unwrap();
        run(Command::new("objcopy").arg("--only-keep-debug").arg(&stripped.path).arg(served.join("stripped.debug")));
        run(Command::new("strip").arg(&stripped.path));
        let mut command = Command::new("unshare");
        command.arg("-Urn").arg(fixture("symbol_server.sh")).arg(served).stderr(Stdio::null());
        let this = Self { server: Program::start(&mut command), stripped, folder };
        await_that("debuginfod to find the file", || {
            // The client remembers a miss.
            let cache = TempDir::new().unwrap();
            let mut find = this.beside("debuginfod-find");
            find.arg("debuginfo").arg(&this.stripped.path).env("DEBUGINFOD_CACHE_PATH", cache.path());
            find.output().unwrap().status.success()
        });
        this
    }

    fn beside(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("/usr/bin/nsenter");
        command.args(["--target", &self.server.pid.to_string(), "-U", "-n", "--preserve-credentials"]).arg(program);
        command.env("DEBUGINFOD_URLS", "http://127.0.0.1:8002").env("no_proxy", "*").env("MEMATTACH_MAX_WAIT", "3s");
        command.env("DEBUGINFOD_CACHE_PATH", self.folder.path().join("cache"));
        command
    }

    fn memattach(&self) -> Command {
        self.beside(memattach().get_program())
    }

    fn program(&self) -> Program {
        Program::start(&mut self.beside(&self.stripped.path))
    }

    fn record(&self, mut memattach: Command) -> Capture {
        let mut program = self.program();
        let recorder = Recorder::start(memattach.arg(program.pid.to_string()));
        program.order("hold");
        recorder.interrupt()
    }
}

fn blamed_function(capture: &Capture) -> &str {
    capture.process()["live"]["sites"][0]["site"]["function"].as_str().unwrap()
}

#[test]
#[ignore = "needs scripts/test"]
fn stripped_functions_get_names_only_when_the_user_has_named_a_server() {
    let server = SymbolServer::start();
    let (mut unasked, mut without_client) = (server.memattach(), server.memattach());
    unasked.env_remove("DEBUGINFOD_URLS");
    assert!(blamed_function(&server.record(unasked)).starts_with("stripped+0x"));
    assert!(!server.folder.path().join("cache").exists());

    without_client.env("PATH", server.folder.path());
    let capture = server.record(without_client);
    assert!(capture.warnings().contains("`debuginfod-find` is not installed"), "{}", capture.text);

    let capture = server.record(server.memattach());
    assert_eq!(blamed_function(&capture), "hidden_holder");
    assert!(capture.report(&["--format", "folded"]).contains(";hidden_holder ("), "the file has the name too");

    let (program, core) = (server.program(), server.folder.path().join("core"));
    program.await_state('S');
    let paused = Capture::of(server.memattach().args(["inspect", &program.pid.to_string(), "--save-core"]).arg(&core));
    for capture in [paused, Capture::of(server.memattach().arg("core").arg(&core))] {
        assert!(capture.process()["threads"].to_string().contains("hidden_waiter"), "{}", capture.text);
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn a_server_that_never_answers_holds_no_target_and_costs_only_the_names() {
    let server = SymbolServer::start();
    server.server.signal(Signal::SIGSTOP);
    let await_asking = |child: &mut std::process::Child| {
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().starts_with("Asking debuginfod")));
        lines
    };
    let folders = [(); 2].map(|()| TempDir::new().unwrap());
    let path = |index: usize| folders[index].path().join("capture");

    let mut running = server.memattach();
    running.args(["run", "-o"]).arg(path(0)).arg(&server.stripped.path).stderr(Stdio::piped());
    let mut job = Program::start(&mut running);
    job.order("hold");
    drop(job.child.stdin.take());
    let of_run = await_asking(&mut job.child);
    job.await_state('Z');
    assert!(!path(0).join("summary.json").exists(), "the job has ended while memattach still waits");

    let (mut program, mut inspecting) = (server.program(), server.memattach());
    inspecting.args(["inspect", &program.pid.to_string(), "--pause", "-o"]).arg(path(1));
    let mut inspection = inspecting.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let of_inspection = await_asking(&mut inspection);
    program.order("hold");
    assert!(!path(1).join("summary.json").exists(), "the program has answered while memattach still waits");

    assert!(job.child.wait().unwrap().success() && inspection.wait().unwrap().success());
    drop((of_run, of_inspection));
    for folder in folders {
        let capture = Capture::read(String::new(), folder);
        assert!(capture.warnings().contains("no names from debuginfod, because the wait"), "{}", capture.warnings());
    }
}
