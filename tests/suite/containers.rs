//! Choosing a container, with a script in the runtime's place. `scripts/container-trials` uses the real ones.

use crate::listening::Address;
use crate::support::*;
use nix::sys::signal::{SIGINT, kill};
use nix::unistd::Pid;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// Its only runtime is a `docker` that runs this script.
fn with_docker(folder: &TempDir, script: &str) -> Command {
    // Another program writes it, since a file that one of our threads has had open for writing may refuse to run.
    let path = folder.path().join("docker");
    run(Command::new("sh").args(["-c", "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$0\""]).arg(&path).arg(script));
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = memattach();
    command.env("PATH", folder.path()).current_dir(folder);
    command
}

#[test]
fn each_reason_not_to_find_a_container_has_its_message() {
    let folder = TempDir::new().unwrap();
    let missing = refusal(memattach().env("PATH", folder.path()).args(["--container", "web"]), 1);
    assert!(missing.contains("none of docker, podman and ctr is installed here\nNothing was changed."), "{missing}");
    let listing = format!(
        "case $1$5 in ps*) printf 'ab1 web\\nab2 db\\ncd3 old\\n';; *cd3) echo 0;; *) echo {};; esac",
        std::process::id()
    );
    for (script, name, expected) in [
        (
            "echo Cannot connect to the daemon >&2; exit 1",
            "web",
            "docker could not be asked: Cannot connect to the daemon",
        ),
        (&listing, "wbe", "no container is called \"wbe\" in docker"),
        (&listing, "old", "the container \"old\" is not running"),
        (
            &listing,
            "ab",
            "2 containers match \"ab\"\nNothing was changed. Give the ID of one of them:\n  ab1  (docker)",
        ),
        (&listing, "containerd://ab1", "the processes of the container \"ab1\" cannot be seen from here"),
    ] {
        let message = refusal(with_docker(&folder, script).args(["watch", "--container", name]), 1);
        assert!(message.contains(expected), "{message}");
    }
    assert!(
        refusal(memattach().args(["--cgroup", "/no/such.service"]), 1).contains("there is no cgroup /no/such.service")
    );
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1, "a folder was left behind");
}

#[test]
fn a_job_that_is_chosen_by_name_is_awaited_and_followed_through_a_restart() {
    let (folder, name) = (TempDir::new().unwrap(), format!("followed-{}", std::process::id()));
    let start = || Program::start(Command::new(python3()).arg(fixture("orders.py")).arg(&name));
    let mut command = memattach();
    command
        .args(["watch", "--follow", "--name", &name, "--duration", "5m", "--listen", "0", "-o"])
        .arg(folder.path())
        .stdout(Stdio::null());
    let mut watcher = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(watcher.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut await_said = |start: &str| said.find(|line| line.starts_with(start)).expect(start);
    let mut address = None;
    await_said("Waiting, because no process matches");
    let pids = ["", "restart-1"].map(|life| {
        let program = start();
        let address = address.get_or_insert_with(|| Address::announced_in(&await_said("Serving")));
        await_said("Watching");
        let pid = program.pid;
        address.await_series("memattach_rss_bytes", &format!("pid=\"{pid}\""));
        drop(program);
        await_said("The job has ended");
        (life, pid)
    });
    kill(Pid::from_raw(watcher.id() as i32), SIGINT).unwrap();
    assert!(watcher.wait().unwrap().success());
    for (life, pid) in pids {
        let summary = std::fs::read(folder.path().join(life).join("summary.json")).unwrap();
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&summary).unwrap()["processes"][0]["pid"], pid);
    }
}
