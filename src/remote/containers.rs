//! Finds a container by its name or ID, through the command of each runtime that is installed.

use super::procfs::group::Group;
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::io::{ErrorKind, Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const LONGEST_WAIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(10);
/// Under these, containerd keeps the names that Kubernetes and nerdctl give.
const NAME_LABELS: [&str; 2] = ["io.kubernetes.container.name", "nerdctl/name"];
/// Docker's containers are containerd's too.
const DOCKERS_NAMESPACE: &str = "moby";

#[derive(Debug, PartialEq, Eq)]
struct Container {
    runtime: &'static str,
    id: String,
    /// It is called so, and has not only an ID that starts so.
    is_exact: bool,
    /// Its first process, while it runs.
    init: Option<i32>,
}

/// What the command prints, or `None` if it is not installed.
fn ask(program: &str, arguments: &[&str]) -> Result<Option<String>> {
    // Files, since a helper that the command leaves behind would keep a pipe open.
    let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(errors.try_clone()?);
    let mut child = match command.spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        spawned => spawned?,
    };
    let began = Instant::now();
    while child.try_wait()?.is_none() && began.elapsed() < LONGEST_WAIT {
        std::thread::sleep(POLL);
    }
    let Some(status) = child.try_wait()? else {
        let _ = child.kill().and_then(|()| child.wait());
        bail!("no answer in {} s", LONGEST_WAIT.as_secs());
    };
    let (mut file, mut bytes) = (if status.success() { output } else { errors }, Vec::new());
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    ensure!(status.success(), "{}", text.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("it failed"));
    Ok(Some(text.into_owned()))
}

/// The IDs in lines of an ID and its names that match, each with whether it does so exactly.
fn matching<'a>(listing: &'a str, wanted: &str) -> Vec<(&'a str, bool)> {
    let judge = |(id, names): (&'a str, &str)| {
        let is_exact = id == wanted || names.split(',').any(|name| name == wanted);
        (is_exact || id.starts_with(wanted)).then_some((id, is_exact))
    };
    listing.lines().filter_map(|line| line.split_once(' ')).filter_map(judge).collect()
}

/// Docker and Podman have the same commands.
fn of_docker(runtime: &'static str, wanted: &str) -> Result<Option<Vec<Container>>> {
    let Some(listing) = ask(runtime, &["ps", "--all", "--no-trunc", "--format", "{{.ID}} {{.Names}}"])? else {
        return Ok(None);
    };
    let mut found = Vec::new();
    for (id, is_exact) in matching(&listing, wanted) {
        let pid = ask(runtime, &["container", "inspect", "--format", "{{.State.Pid}}", id])?.unwrap_or_default();
        found.push(Container {
            runtime,
            id: id.into(),
            is_exact,
            init: pid.trim().parse().ok().filter(|&pid| pid > 0),
        });
    }
    Ok(Some(found))
}

/// From the lines of `ctr tasks list`.
fn running_task(tasks: &str, id: &str) -> Option<i32> {
    tasks.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [own, pid, "RUNNING" | "PAUSED"] if own == id => pid.parse().ok(),
        _ => None,
    })
}

fn of_containerd(wanted: &str) -> Result<Option<Vec<Container>>> {
    // By default it tries for ten seconds to reach a containerd that does not run.
    let Some(namespaces) = ask("ctr", &["--connect-timeout", "1s", "namespaces", "list", "--quiet"])? else {
        return Ok(None);
    };
    let by_name = NAME_LABELS.map(|label| format!("labels.{label:?}=={wanted:?}"));
    let mut found = Vec::new();
    for namespace in namespaces.lines().filter(|&namespace| namespace != DOCKERS_NAMESPACE) {
        let list =
            |words: &[&str]| ask("ctr", &[&["--namespace", namespace], words].concat()).map(Option::unwrap_or_default);
        let (all, tasks) = (list(&["containers", "list", "--quiet"])?, list(&["tasks", "list"])?);
        let named = list(&["containers", "list", "--quiet", &by_name[0], &by_name[1]])?;
        for id in all.lines() {
            let is_exact = id == wanted || named.lines().any(|other| other == id);
            if is_exact || id.starts_with(wanted) {
                found.push(Container {
                    runtime: "containerd",
                    id: id.into(),
                    is_exact,
                    init: running_task(&tasks, id),
                });
            }
        }
    }
    Ok(Some(found))
}

/// The one that is meant, with its first process. Kubernetes keeps a container's earlier lives under the same name.
fn choose(mut found: Vec<Container>, wanted: &str) -> Result<(Container, i32)> {
    if found.iter().any(|it| it.is_exact) {
        found.retain(|it| it.is_exact);
    }
    // Podman may also be installed under Docker's name.
    found.sort_by(|a, b| a.id.cmp(&b.id));
    found.dedup_by(|a, b| a.id == b.id);
    let mut running: Vec<_> = found.into_iter().filter_map(|it| it.init.map(|init| (it, init))).collect();
    if running.len() > 1 {
        let lines: Vec<_> = running.iter().map(|(it, _)| format!("  {}  ({})", it.id, it.runtime)).collect();
        bail!("{} containers match {wanted:?}\nGive the ID of one of them:\n{}", running.len(), lines.join("\n"));
    }
    running.pop().with_context(|| format!("the container {wanted:?} is not running\nStart it first."))
}

pub fn find(wanted: &str) -> Result<Group> {
    // kubectl prints `containerd://ID`, and `docker inspect` prints `/NAME`.
    let wanted = wanted.trim().rsplit_once('/').map_or(wanted.trim(), |(_, rest)| rest);
    ensure!(!wanted.is_empty(), "the container's name is empty\nGive --container a name or an ID.");
    let answers = [
        ("docker", of_docker("docker", wanted)),
        ("podman", of_docker("podman", wanted)),
        ("ctr", of_containerd(wanted)),
    ];
    let (mut found, mut asked, mut failures) = (Vec::new(), Vec::new(), Vec::new());
    for (program, answer) in answers {
        match answer {
            Ok(None) => {}
            Ok(Some(containers)) => {
                found.extend(containers);
                asked.push(program);
            }
            Err(error) => failures.push(format!(" {program} could not be asked: {error:#}")),
        }
    }
    if found.is_empty() {
        let failures = failures.join(";");
        return Err(match (asked.is_empty(), failures.is_empty()) {
            (true, true) => anyhow!(
                "none of docker, podman and ctr is installed here\nRun memattach on the container's host, or give it --cgroup or a PID."
            ),
            (true, false) => anyhow!("no container runtime answers\nCheck that it runs, or use sudo.{failures}"),
            _ => anyhow!(
                "no container is called {wanted:?} in {}\nA rootless one is found only without sudo.{failures}",
                asked.join(" or ")
            ),
        });
    }
    let (container, init) = choose(found, wanted)?;
    Group::of_container(&container.id, init).with_context(|| {
        format!(
            "the processes of the container {wanted:?} cannot be seen from here\nUse sudo, on the machine that runs it."
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_name_beats_the_start_of_an_id_and_a_running_life_an_ended_one() {
        assert_eq!(matching("db12 web\n77 db,old\n78 db2\n", "db"), [("db12", false), ("77", true)]);
        let container = |id: &str, is_exact, init| Container { runtime: "docker", id: id.into(), is_exact, init };
        let found =
            vec![container("db12", false, Some(1)), container("76", true, None), container("77", true, Some(2))];
        assert_eq!(choose(found, "db").unwrap().1, 2);
        assert_eq!(
            ["a", "b"].map(|id| running_task("TASK PID STATUS\na  7  RUNNING\nb  8  STOPPED", id)),
            [Some(7), None]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_listing_gives_only_what_it_has(listing in "([ab7é, ]{0,6}( RUNNING)?\n){0,5}", wanted in "[ab7é]{1,2}") {
            prop_assert!(matching(&listing, &wanted).iter().all(|(id, _)| listing.contains(id)));
            prop_assert!(running_task(&listing, &wanted).is_none_or(|pid| listing.contains(&pid.to_string())));
        }
    }
}
