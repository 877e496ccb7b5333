//! Which process the user means: one by its name, or the real job behind a launcher.

use super::status::Status;
use crate::remote::Process;
use std::fs;

/// Programs that only start the real job. Interpreted ones are known by their script's or module's name.
const LAUNCHERS: [&str; 24] = [
    "sh",
    "bash",
    "dash",
    "zsh",
    "fish",
    "sudo",
    "su",
    "timeout",
    "time",
    "make",
    "tini",
    "dumb-init",
    "uv",
    "uvx",
    "poetry",
    "pipenv",
    "pixi",
    "conda",
    "mamba",
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "deepspeed",
];
/// Any other native program this small, with a descendant several times its size, is taken for one too.
const LARGEST_STUB: u64 = 8 << 20;

#[derive(Clone, Debug)]
pub struct Candidate {
    pub pid: i32,
    parent: i32,
    name: String,
    pub command: Vec<String>,
    pub rss: u64,
}

impl Candidate {
    /// `None` for a process without memory, such as a kernel thread.
    fn read(pid: i32) -> Option<Self> {
        let folder = super::live_thread::live_folder(pid)?;
        let status = Status::read(format!("/proc/{pid}")).ok()?;
        let command = super::environment::command_line(&fs::read(folder.join("cmdline")).ok()?);
        let parent = status.number("PPid") as i32;
        let rss = Status::read(folder).ok()?.bytes("VmRSS");
        (rss > 0).then(|| Self { pid, parent, name: status.get("Name").into(), command, rss })
    }

    fn is_launcher(&self, largest_descendant: u64) -> bool {
        let is_python = self.command.first().is_some_and(|program| file_name(program).starts_with("python"));
        let script = self.command.iter().skip(1).find(|word| !word.starts_with('-')).filter(|_| is_python);
        let is_listed =
            LAUNCHERS.contains(&self.name.as_str()) || script.is_some_and(|path| LAUNCHERS.contains(&file_name(path)));
        is_listed || (!is_python && self.rss < LARGEST_STUB && largest_descendant >= 4 * self.rss)
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The jobs that `process` has started, largest first, if it is only a launcher.
pub fn jobs_behind(process: &Process) -> Vec<Candidate> {
    let ours = std::process::id() as i32;
    let descendants: Vec<_> =
        process.descendants().into_iter().filter(|&pid| pid != ours).filter_map(Candidate::read).collect();
    let largest = descendants.iter().map(|member| member.rss).max().unwrap_or(0);
    let children = |pid: i32| descendants.iter().filter(move |member| member.parent == pid);
    let launches = |member: &Candidate| member.is_launcher(largest) && children(member.pid).next().is_some();
    let mut pending = Vec::from_iter(Candidate::read(process.pid).filter(launches));
    let mut jobs = Vec::new();
    while let Some(launcher) = pending.pop() {
        for child in children(launcher.pid).cloned() {
            if launches(&child) { pending.push(child) } else { jobs.push(child) }
        }
    }
    // A script that is merely waiting for `sleep` or `cat` is the job itself.
    jobs.retain(|job| job.rss >= LARGEST_STUB / 2 || job.rss > process.rss().unwrap_or(0));
    jobs.sort_by_key(|job| std::cmp::Reverse(job.rss));
    jobs
}

/// Those of them that have memory, largest first. Another memattach is no part of a job.
pub fn among(pids: Vec<i32>) -> Vec<Candidate> {
    let mut found: Vec<_> = pids.into_iter().filter_map(Candidate::read).filter(|it| it.name != "memattach").collect();
    found.sort_by_key(|it| std::cmp::Reverse(it.rss));
    found
}

/// The processes with `text` in their name or command line, largest first. Left out are our own ancestors, launchers
/// of other matches, and workers that have the same command line as their parent.
pub fn named(text: &str) -> Vec<Candidate> {
    let all: Vec<Candidate> = super::pids::all_pids().into_iter().filter_map(Candidate::read).collect();
    let parent = |pid: &i32| all.iter().find(|other| other.pid == *pid).map(|other| other.parent);
    let ancestry = |pid: i32| std::iter::successors(Some(pid), parent).take(all.len()).collect::<Vec<_>>();
    let ours = ancestry(std::process::id() as i32);
    let matches = |it: &&Candidate| {
        (it.name.contains(text) || it.command.join(" ").contains(text))
            && !ours.contains(&it.pid)
            && it.name != "memattach"
    };
    let mut found: Vec<Candidate> = all.iter().filter(matches).cloned().collect();

    let every = found.clone();
    found.retain(|it| {
        let below =
            every.iter().filter(|other| ancestry(other.pid)[1..].contains(&it.pid)).map(|other| other.rss).max();
        !below.is_some_and(|largest| it.is_launcher(largest))
    });
    let jobs = found.clone();
    found.retain(|it| !jobs.iter().any(|job| job.pid == it.parent && job.command == it.command));
    found.sort_by_key(|it| std::cmp::Reverse(it.rss));
    found
}
