//! Blocked transfers lose no byte.

use crate::support::*;
use nix::sys::signal::Signal;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

const BLOCKING: [&str; 8] = ["write", "writev", "terminal", "send", "sendmsg", "sendfile", "recv", "recvmsg"];

fn transfers() -> Built {
    compile("../../torture/transfers.c", &["-lutil"])
}

/// The peer takes nothing until the first line of input.
fn blocked(built: &Built, kind: &str) -> Program {
    let program = Program::start(Command::new(&built.path).args([kind, "held"]));
    program.await_state('S');
    program
}

#[test]
#[ignore = "needs scripts/test"]
fn a_thread_that_is_blocked_in_a_transfer_is_not_stopped() {
    let built = transfers();
    for kind in BLOCKING {
        let mut program = blocked(&built, kind);
        let capture = record(&mut program, |_| {});
        assert!(capture.warnings().contains("a stop would cut that short"), "{kind}: {}", capture.text);
        assert!(program.was_never_touched());
        assert_eq!(program.ask(""), "OK 0", "{kind}");
    }
}

/// Job control cuts a transfer short exactly as our own stop would, if it met one unseen.
#[test]
fn a_transfer_that_a_stop_has_cut_short_is_completed_without_memattach() {
    let built = transfers();
    for kind in BLOCKING {
        for is_attached in [false, true] {
            let mut program = blocked(&built, kind);
            program.signal(Signal::SIGSTOP);
            program.await_state('T');
            if is_attached {
                assert!(!record(&mut program, |_| {}).warnings().contains("No probes"), "{kind}");
            }
            program.signal(Signal::SIGCONT);
            assert_eq!(program.ask(""), if is_attached { "OK 0" } else { "OK 1" }, "{kind}");
        }
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn a_python_job_with_a_full_pipe_is_recorded_inspected_and_watched_and_keeps_its_output() {
    let mut command = Command::new(python("3.12"));
    command.arg("-u").arg(fixture("short_write.py"));
    let mut job = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut said, pid) = (BufReader::new(job.stderr.take().unwrap()).lines(), job.id().to_string());
    assert!(said.next().unwrap().unwrap().starts_with("READY"));
    let mut output = job.stdout.take().unwrap();
    output.read_exact(&mut [0]).unwrap();

    let mut recorder = Recorder::start(memattach().args(["watch", &pid]));
    writeln!(job.stdin.as_mut().unwrap()).unwrap();
    assert_eq!(said.next().unwrap().unwrap(), "OK");
    recorder.signal(Signal::SIGUSR1);
    recorder.await_message("Captured");
    let capture = recorder.interrupt();
    assert_near(capture.live().measure("leak"), 48.0 * MIB, "from page faults");

    let folder = tempfile::tempdir().unwrap();
    let core = folder.path().join("core");
    let paused = Capture::of(memattach().args(["inspect", &pid, "--save-core"]).arg(&core));
    assert!(paused.warnings().contains("was not paused"), "{}", paused.text);
    for capture in [paused, Capture::of(memattach().arg("core").arg(&core))] {
        assert!(capture.process()["threads"].to_string().contains("<module>"), "{}", capture.text);
        capture.entry("holders", "path", "__main__.kept");
    }

    drop(job.stdin.take());
    assert_eq!(1 + output.read_to_end(&mut Vec::new()).unwrap(), 1_000_001);
    assert!(job.wait().unwrap().success());
}

#[test]
fn a_thread_in_vfork_is_named_and_the_recording_goes_on() {
    let built = compile("awkward.c", &[]);
    let mut program = Program::start(Command::new(&built.path).arg("vfork"));
    let capture = record(&mut program, |_| {});
    assert!(capture.warnings().contains("is blocked in vfork"), "{}", capture.text);
    assert!(program.ask("").starts_with("OK"));
}

#[test]
fn the_probes_are_not_removed_through_a_child_of_vfork_whose_parent_cannot_be_stopped() {
    let built = compile("awkward.c", &[]);
    let mut program = Program::start(Command::new(&built.path).arg("later_vfork"));
    let recorder = Recorder::attach(program.pid);
    let probed = code_bytes(program.pid);
    assert_eq!(program.ask(""), "CHILD");
    let capture = recorder.interrupt();
    assert!(capture.warnings().contains("could not be removed"), "{}", capture.text);
    assert_eq!(code_bytes(program.pid), probed);
    program.order("");
}

#[test]
fn a_child_that_exits_during_a_stop_interrupts_no_other_thread() {
    let built = compile("busy_parent.c", &[]);
    let mut program = Program::native(&built.path);
    for _ in 0..10 {
        Recorder::start(memattach().args([&program.pid.to_string(), "--no-account"])).interrupt();
    }
    assert_eq!(program.ask(""), "0");
}
