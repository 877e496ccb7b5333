//! Finding the real job behind a launcher, or by its name.

use crate::support::*;
use std::process::Command;

fn recorded_pid(arguments: &[&str]) -> i64 {
    let capture = Recorder::start(memattach().args(arguments).args(["--duration", "0.1"])).finish();
    capture.summary["processes"][0]["pid"].as_i64().unwrap()
}

#[test]
fn a_launchers_pid_means_its_job() {
    let (python, uv) = (python_with_torch(), installed("tools/bin/uv"));
    let mut launchers = [Command::new("sh"), Command::new(uv), Command::new(installed("tools/bin/torchrun"))];
    launchers[0].args(["-c", r#"timeout 600 "$@"; true"#, "sh"]).arg(&python);
    launchers[1].args(["run", "--no-project", "--offline", "--no-cache", "--python"]).arg(&python);
    launchers[2].args(["--master-addr=127.0.0.1", "--master-port=0"]);
    for mut launcher in launchers {
        let mut program = Program::start(launcher.arg(fixture("orders.py")));
        let outer = program.child.id().to_string();
        assert_eq!(recorded_pid(&[&outer]), i64::from(program.pid), "{launcher:?}");
        assert_eq!(recorded_pid(&[&outer, "--exact"]).to_string(), outer);
        program.tell("sys.exit()");
        assert!(program.child.wait().unwrap().success());
    }
}

#[test]
fn a_name_chooses_one_process_or_lists_several() {
    let name = format!("job-{}", std::process::id());
    let start = || {
        Program::start(
            Command::new("sh")
                .args(["-c", r#""$@"; true"#, "sh"])
                .arg(python("3.12"))
                .arg(fixture("orders.py"))
                .arg(&name),
        )
    };
    assert!(refusal(memattach().args(["--name", &name]), 1).contains("no process matches"));
    let mut first = start();
    // A forked worker has the same command line.
    first.order("gone, alive = os.pipe(); os.fork() or (os.close(alive), os.read(gone, 1), os._exit(0))");
    assert_eq!(recorded_pid(&["--name", &name]), i64::from(first.pid));

    let second = start();
    let message = refusal(memattach().args(["--name", &name]), 1);
    assert!(
        message.contains("2 processes match")
            && [first.pid, second.pid].iter().all(|pid| message.contains(&format!(" {pid} "))),
        "{message}"
    );
}
