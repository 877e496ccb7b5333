//! Processes that make one job although they need not be related: those of a cgroup, or of a container.

use super::cgroups::Cgroups;
use super::live_thread::live_folder;
use super::pids::{all_pids, descendants};
use anyhow::{Result, bail};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MOST_CGROUPS: usize = 4096;
/// Where the hierarchy that limits memory is mounted, in version 1 and in version 2.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup/memory", "/sys/fs/cgroup"];

#[derive(Clone, Debug)]
pub enum Group {
    /// One that is made anew under the same name is another, which its inode tells.
    Cgroup { folder: PathBuf, inode: u64 },
    /// It ends with its first process. Without a cgroup of its own, it is that process's PID namespace.
    Container { init: i32, cgroup: Option<PathBuf> },
}

fn pid_namespace(pid: i32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/pid")).ok()
}

/// Those of the cgroups below it too.
fn members(top: &Path) -> Vec<i32> {
    let (mut pending, mut pids) = (vec![top.to_owned()], Vec::new());
    for _ in 0..MOST_CGROUPS {
        let Some(folder) = pending.pop() else { break };
        let listed = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
        // A process outside our PID namespace is listed as 0.
        pids.extend(listed.lines().flat_map(str::parse::<i32>).filter(|&pid| pid > 0));
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        pending.extend(entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir())).map(|entry| entry.path()));
    }
    pids
}

impl Group {
    /// `path` is its folder, or its name as `/proc/PID/cgroup` and `systemctl status` give it.
    pub fn of_cgroup(path: &Path) -> Result<Self> {
        let name = path.strip_prefix("/").unwrap_or(path);
        let is_cgroup = |folder: &PathBuf| folder.join("cgroup.procs").exists();
        let folders = [path.to_owned()].into_iter().chain(MOUNTS.map(|mount| Path::new(mount).join(name)));
        let Some(folder) = folders.filter(is_cgroup).find_map(|folder| folder.canonicalize().ok()) else {
            bail!(
                "there is no cgroup {}\n`cat /proc/PID/cgroup` and `systemctl status UNIT` give the name.",
                path.display()
            );
        };
        Ok(Self::Cgroup { inode: folder.metadata()?.ino(), folder })
    }

    /// `None` if that process is not this container's, as where the runtime is on another machine.
    pub fn of_container(id: &str, init: i32) -> Option<Self> {
        let folder = live_folder(init)?;
        let cgroups = Cgroups::of(&folder, &fs::read(folder.join("cgroup")).ok()?);
        let is_own = |folder: &Path| folder.file_name().is_some_and(|name| name.to_string_lossy().contains(id));
        let cgroup =
            cgroups.groups.into_iter().map(|group| group.folder).rfind(|folder| folder.is_absolute() && is_own(folder));
        let has_namespace =
            pid_namespace(init).is_some_and(|own| Some(own) != pid_namespace(std::process::id() as i32));
        (cgroup.is_some() || has_namespace).then_some(Self::Container { init, cgroup })
    }

    pub fn folder(&self) -> Option<&Path> {
        match self {
            Self::Cgroup { folder, .. } => Some(folder),
            Self::Container { cgroup, .. } => cgroup.as_deref(),
        }
    }

    /// Without memattach and its own children. It is empty once the group has ended.
    pub fn pids(&self) -> Vec<i32> {
        let mut pids = match self {
            Self::Cgroup { folder, inode } if folder.metadata().is_ok_and(|it| it.ino() == *inode) => members(folder),
            Self::Cgroup { .. } => Vec::new(),
            Self::Container { init, .. } if live_folder(*init).is_none() => Vec::new(),
            Self::Container { cgroup: Some(folder), .. } => members(folder),
            Self::Container { init, cgroup: None } => {
                let own = pid_namespace(*init);
                all_pids().into_iter().filter(|&pid| own.is_some() && pid_namespace(pid) == own).collect()
            }
        };
        let us = std::process::id() as i32;
        if pids.contains(&us) {
            let ours = descendants(us);
            pids.retain(|pid| *pid != us && !ours.contains(pid));
        }
        pids
    }
}
