//! Probes work under a harmless filter, and a filter that kills is never tripped.

use crate::support::*;
use std::process::Command;

/// Some of what Docker's default profile refuses.
const LIKE_DOCKER: [&str; 2] =
    ["refuse", "perf_event_open,bpf,mount,umount2,unshare,setns,keyctl,userfaultfd,reboot,swapon"];
const NEEDED: [&str; 5] = ["memfd_create", "madvise", "gettid", "futex", "restart_syscall"];

struct Setup {
    sandbox: Built,
    program: Built,
}

impl Setup {
    fn new() -> Self {
        Self { sandbox: compile("sandbox.c", &["-lseccomp"]), program: compile("allocators.c", &[]) }
    }

    fn under(&self, filter: [&str; 2]) -> Command {
        let mut command = Command::new(&self.sandbox.path);
        command.args(filter);
        command
    }

    fn start(&self, filter: [&str; 2]) -> Program {
        Program::start(self.under(filter).arg(&self.program.path))
    }
}

/// Returns the warnings. The program must still answer afterwards.
fn record_with(program: &mut Program, recorder: &mut Command) -> String {
    let recorder = Recorder::start(recorder.arg(program.pid.to_string()));
    program.order("by_calloc");
    let capture = recorder.interrupt();
    program.order("by_calloc");
    if !program.was_never_touched() {
        assert_near(capture.live().measure_all(), 64.0 * MIB, "with probes");
    }
    capture.warnings()
}

#[test]
#[ignore = "needs scripts/test"]
fn a_filter_that_can_be_read_is_evaluated() {
    if !is_privileged() {
        return skip("reading a seccomp filter takes CAP_SYS_ADMIN");
    }
    let setup = Setup::new();
    assert_eq!(record_with(&mut setup.start(LIKE_DOCKER), &mut memattach()), "[]");
    for call in NEEDED {
        let mut program = setup.start(["kill", call]);
        let warnings = record_with(&mut program, memattach().arg("--force-probes"));
        assert!(
            warnings.contains(&format!("its seccomp filter forbids {call}")) && program.was_never_touched(),
            "{warnings}"
        );
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn samples_wait_where_a_filter_would_kill_for_queueing_them() {
    if !is_privileged() {
        return skip("reading a seccomp filter takes CAP_SYS_ADMIN");
    }
    let setup = Setup::new();
    let queued_under =
        |filter| crate::queued_samples::record_churn(setup.under(filter).arg(python("3.12"))).share_queued;
    assert_eq!(queued_under(["kill", "process_vm_readv"]), 0.0);
    assert!(queued_under(LIKE_DOCKER) > 0.5);
}

#[test]
#[ignore = "needs scripts/test"]
fn a_shared_filter_is_rehearsed() {
    let setup = Setup::new();
    // The shell plays the container: it runs the program, and memattach on it.
    let script =
        r#"exec 3<&0; "$0" <&3 | { read -r _ pid; "$1" $pid --duration 0.1 -o "$2" >&2; echo READY $pid; cat; }"#;
    for (filter, is_probed) in
        [(LIKE_DOCKER, true), (["kill", "process_vm_readv"], true), (["kill", "restart_syscall"], false)]
    {
        let folder = tempfile::tempdir().unwrap();
        let mut shell = setup.under(filter);
        shell.args(["sh", "-c", script]).arg(&setup.program.path).arg(memattach().get_program()).arg(folder.path());
        let mut program = Program::start(shell.stderr(std::process::Stdio::null()));
        program.order("by_calloc");
        let summary = std::fs::read_to_string(folder.path().join("summary.json")).unwrap();
        assert_eq!(
            (!program.was_never_touched(), !summary.contains("forbids restart_syscall")),
            (is_probed, is_probed),
            "{summary}"
        );
    }
}

#[test]
#[ignore = "needs scripts/test"]
fn an_unknown_filter_is_not_risked_unless_forced() {
    let setup = Setup::new();
    let elsewhere = || {
        let mut command = setup.under(["refuse", "swapon"]);
        command.arg(memattach().get_program());
        command
    };
    let mut program = setup.start(["kill", "gettid"]);
    assert!(record_with(&mut program, &mut elsewhere()).contains("--force-probes") && program.was_never_touched());
    assert_eq!(record_with(&mut setup.start(LIKE_DOCKER), elsewhere().arg("--force-probes")), "[]");
}

#[test]
#[ignore = "needs scripts/test"]
fn a_filter_installed_meanwhile_switches_the_probes_off() {
    let mut program = Program::python(python("3.12"), "orders.py");
    let recorder = Recorder::attach(program.pid);
    program.order("forbid_gettid(); hold()");
    assert_eq!(recorder.finish().summary["processes"][0]["ended"], "seccomp");
    program.order("hold()");
}
