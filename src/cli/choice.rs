//! The arguments that say which process to look at.

use super::{terminal, values};
use crate::analysis::units::bytes;
use crate::remote::procfs::choice::{self, Candidate};
use crate::remote::procfs::group::Group;
use crate::remote::{Process, containers};
use crate::report::printable;
use anyhow::{Context, Result, bail};
use std::path::PathBuf;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// The process, or one of its threads. For a shell or launcher, the job that it runs
    #[arg(value_parser = values::pid)]
    pub pid: Option<i32>,
    /// Choose the process by a part of its name or command line
    #[arg(short, long, value_name = "TEXT", conflicts_with = "pid", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub name: Option<String>,
    /// Choose all processes of a container of Docker, Podman or containerd
    #[arg(long, value_name = "NAME_OR_ID", conflicts_with_all = ["pid", "name"])]
    container: Option<String>,
    /// Choose all processes of a cgroup, such as a systemd unit's or a Slurm job's
    #[arg(long, value_name = "PATH", conflicts_with_all = ["pid", "name", "container"])]
    cgroup: Option<PathBuf>,
    /// Take the process as given, even if it is only a launcher
    #[arg(long)]
    exact: bool,
}

pub struct Choice {
    /// In a group, its largest process.
    pub pid: i32,
    pub group: Option<Group>,
}

impl Arguments {
    pub fn is_given(&self) -> bool {
        self.pid.is_some() || self.name.is_some() || self.names_a_group()
    }

    pub fn names_a_group(&self) -> bool {
        self.container.is_some() || self.cgroup.is_some()
    }

    /// `None` if no process was asked for. One that cannot be opened is returned all the same.
    /// A launcher of several jobs stays the choice, since they are recorded with it.
    pub fn resolve(&self) -> Result<Option<Choice>> {
        let choice = self.choose(false)?;
        if let Some(pid) =
            choice.as_ref().map(|it| it.pid).filter(|&pid| Process::open(pid).is_ok_and(|process| process.is_stopped()))
        {
            terminal::tell(&format!(
                "Process {pid} is stopped, and allocates nothing until it is continued: `kill -CONT {pid}`, or `fg`."
            ));
        }
        Ok(choice)
    }

    /// The same for a command that looks at one process only.
    pub fn resolve_one(&self) -> Result<Option<Choice>> {
        self.choose(true)
    }

    fn choose(&self, takes_largest: bool) -> Result<Option<Choice>> {
        let group = match (&self.container, &self.cgroup) {
            (Some(container), _) => containers::find(container)?,
            (_, Some(path)) => Group::of_cgroup(path)?,
            _ => return Ok(self.choose_process(takes_largest)?.map(|pid| Choice { pid, group: None })),
        };
        let members = choice::among(group.pids());
        let largest = members.first().context("no process runs there\nCheck that its job has started.")?;
        Ok(Some(Choice { pid: largest.pid, group: Some(group) }))
    }

    fn choose_process(&self, takes_largest: bool) -> Result<Option<i32>> {
        let Some(pid) = self.name.as_deref().map(by_name).transpose()?.or(self.pid) else { return Ok(None) };
        let Some(process) = Process::open(pid).ok().filter(|_| !self.exact) else { return Ok(Some(pid)) };
        let jobs = choice::jobs_behind(&process);
        let Some((job, others)) = jobs.split_first().filter(|(_, others)| takes_largest || others.is_empty()) else {
            return Ok(Some(pid));
        };
        let launcher = printable(&process.name());
        terminal::tell(&format!(
            "{launcher} (pid {pid}) only launches the job, so taking this one (--exact would not):\n{}",
            list(&jobs[..1])
        ));
        if !others.is_empty() {
            terminal::tell(&format!("It also runs these:\n{}", list(others)));
        }
        Ok(Some(job.pid))
    }
}

fn by_name(text: &str) -> Result<i32> {
    let found = choice::named(text);
    if found.len() > 1 {
        bail!("{} processes match {text:?}\nGive the PID of one of them:\n{}", found.len(), list(&found));
    }
    Ok(found.first().with_context(|| format!("no process matches {text:?}\nCheck with `ps -ef` that it runs."))?.pid)
}

fn list(candidates: &[Candidate]) -> String {
    let line =
        |it: &Candidate| format!("{:>9}  {:>9}  {}", it.pid, bytes(it.rss as f64), printable(&it.command.join(" ")));
    candidates.iter().map(line).collect::<Vec<_>>().join("\n")
}
