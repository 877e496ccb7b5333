//! The file systems whose files take memory and nothing else.

use crate::remote::Process;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::Mode;
use nix::sys::statvfs::fstatvfs;
use procfs_core::process::MountInfo;
use std::path::{Path, PathBuf};

const MOST_MOUNTS: usize = 64;

pub struct MemoryMount {
    pub path: PathBuf,
    /// The major and minor number.
    pub device: (u32, u32),
}

/// Ours are listed too, since a process may have been handed a file that is mounted only where we are.
pub fn in_memory(process: &Process) -> Vec<MemoryMount> {
    [process.path("mountinfo"), "/proc/self/mountinfo".into()].iter().flat_map(|path| listed_in(path)).collect()
}

fn listed_in(mountinfo: &Path) -> Vec<MemoryMount> {
    let mut mounts = Vec::new();
    let text = std::fs::read(mountinfo).unwrap_or_default();
    for mount in String::from_utf8_lossy(&text).lines().flat_map(MountInfo::from_line) {
        if ["tmpfs", "ramfs"].contains(&mount.fs_type.as_str())
            && let Some((major, minor)) = mount.majmin.split_once(':')
            && let (Ok(major), Ok(minor)) = (major.parse(), minor.parse())
        {
            mounts.push(MemoryMount { path: mount.mount_point, device: (major, minor) });
        }
    }
    mounts
}

/// The process's tmpfs mounts, each with the bytes of its files.
pub fn fillings(process: &Process) -> Vec<(String, u64)> {
    let Ok(root) = open(&process.path("root"), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) else {
        return Vec::new();
    };
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_SYMLINKS);
    let filling = |mount: MemoryMount| {
        let figures = fstatvfs(openat2(&root, &mount.path, how).ok()?).ok()?;
        let bytes = figures.blocks().saturating_sub(figures.blocks_free()).saturating_mul(figures.fragment_size());
        Some((mount.path.to_string_lossy().into_owned(), bytes))
    };
    listed_in(&process.path("mountinfo")).into_iter().take(MOST_MOUNTS).filter_map(filling).collect()
}
