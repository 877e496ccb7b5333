//! Finds the folders of a process's memory cgroup and its ancestors, from inside or outside its container.

use crate::recording::CgroupUsage;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use procfs_core::process::MountInfo;
use procfs_core::{FromBufRead, ProcessCGroups};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

const LONGEST_FILE: u64 = 64 << 10;

/// The number after `key` in a file of such lines.
pub(super) fn entry(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.trim().parse().ok())
}

pub struct Cgroup {
    /// Set where the cgroups are read through the target's own mount. `folder` is then relative to that.
    mount: Option<Arc<OwnedFd>>,
    pub folder: PathBuf,
    pub name: String,
}

impl Cgroup {
    /// Empty if there is no such file, or the cgroup has been removed.
    pub fn read(&self, file: &str) -> String {
        let path = self.folder.join(file);
        let Some(mount) = &self.mount else { return fs::read_to_string(path).unwrap_or_default() };
        // The target may have mounted anything there, so nothing may lead elsewhere or keep us waiting.
        let how = OpenHow::new()
            .flags(OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_NO_XDEV);
        let mut text = String::new();
        if let Ok(file) = openat2(mount, &path, how) {
            let _ = File::from(file).take(LONGEST_FILE).read_to_string(&mut text);
        }
        text
    }

    /// Reads a file that holds one number. `None` for `max`.
    pub fn number(&self, file: &str) -> Option<u64> {
        self.read(file).trim().parse().ok()
    }

    /// `None` once it has been removed, and for the machine's topmost cgroup.
    pub fn usage(&self, is_version_1: bool) -> Option<CgroupUsage> {
        let total = self.number(if is_version_1 { "memory.usage_in_bytes" } else { "memory.current" })?;
        let statistics = self.read("memory.stat");
        let sum = |keys: &[&str]| keys.iter().filter_map(|key| entry(&statistics, key)).fold(0, u64::saturating_add);
        let keys = if is_version_1 {
            ["total_rss", "total_cache", "total_shmem", "total_inactive_file"]
        } else {
            ["anon", "file", "shmem", "inactive_file"]
        };
        let [processes, of_files, shared_memory, inactive_cache] = keys.map(|key| sum(&[key]));
        let kernel = match entry(&statistics, "kernel") {
            _ if is_version_1 => self.number("memory.kmem.usage_in_bytes").unwrap_or(0),
            Some(_) => sum(&["kernel", "sock"]),
            // Linux has added these up since 5.18.
            None => sum(&["kernel_stack", "pagetables", "percpu", "slab", "vmalloc", "sock"]),
        };
        Some(CgroupUsage {
            name: self.name.clone(),
            total,
            processes,
            shared_memory,
            page_cache: of_files.saturating_sub(shared_memory),
            kernel,
            inactive_cache,
            kernel_cache: sum(&["slab_reclaimable"]),
            ..CgroupUsage::default()
        })
    }
}

#[derive(Default)]
pub struct Cgroups {
    /// The process's own, and then every ancestor that can be seen.
    pub groups: Vec<Cgroup>,
    pub is_version_1: bool,
    /// Our own mounts do not show its cgroup. If there are groups, they are only those inside its container.
    pub is_foreign: bool,
}

impl Cgroups {
    /// `process` is its folder in `/proc`, and `memberships` the file `cgroup` there.
    pub fn of(process: &Path, memberships: &[u8]) -> Self {
        let Some(membership) = Membership::parse(memberships) else { return Self::default() };
        let is_version_1 = membership.is_version_1;
        let ours = membership.places(&fs::read("/proc/self/mountinfo").unwrap_or_default());
        if let Some(place) = ours.iter().find(|place| place.mount_point.join(&place.inside).is_dir()) {
            return Self { groups: place.groups(&place.mount_point, None), is_version_1, is_foreign: false };
        }
        let theirs = membership.places(&fs::read(process.join("mountinfo")).unwrap_or_default());
        let groups = theirs.iter().find_map(|place| place.groups_inside(process)).unwrap_or_default();
        // The topmost cgroup is either the machine's, which has no limit, or one that we are inside too.
        Self { groups, is_version_1, is_foreign: membership.path != Path::new("/") }
    }
}

/// Where a process is in the hierarchy that limits its memory.
struct Membership {
    path: PathBuf,
    is_version_1: bool,
}

/// A mount that shows a cgroup.
struct CgroupMount {
    mount_point: PathBuf,
    /// The cgroup that is mounted there, and the way from that one to the process's.
    root: PathBuf,
    inside: PathBuf,
}

impl Membership {
    fn parse(memberships: &[u8]) -> Option<Self> {
        let text = escaped(memberships, |byte| byte == b'\\' || !byte.is_ascii());
        let entries = ProcessCGroups::from_buf_read(text.as_bytes()).ok()?.0;
        let old = entries.iter().find(|entry| entry.controllers.iter().any(|name| name == "memory"));
        let entry = old.or_else(|| entries.iter().find(|entry| entry.hierarchy == 0))?;
        Some(Self { path: unescaped(&entry.pathname), is_version_1: old.is_some() })
    }

    /// The latest mount comes first. The kernel writes both paths relative to the reader's cgroup namespace.
    fn places(&self, mountinfo: &[u8]) -> Vec<CgroupMount> {
        let mut places = Vec::new();
        for line in escaped(mountinfo, |byte| !byte.is_ascii()).lines().rev() {
            let Ok(mount) = MountInfo::from_line(line) else { continue };
            let is_right = if self.is_version_1 {
                mount.fs_type == "cgroup" && mount.super_options.contains_key("memory")
            } else {
                mount.fs_type == "cgroup2"
            };
            let root = unescaped(&mount.root);
            let Ok(inside) = self.path.strip_prefix(&root) else { continue };
            if is_right && !inside.components().any(|part| part == Component::ParentDir) {
                let mount_point = unescaped(&mount.mount_point.to_string_lossy());
                places.push(CgroupMount { mount_point, inside: inside.into(), root });
            }
        }
        places
    }
}

impl CgroupMount {
    fn groups(&self, top: &Path, mount: Option<Arc<OwnedFd>>) -> Vec<Cgroup> {
        let group = |inside: &Path| Cgroup {
            mount: mount.clone(),
            folder: top.join(inside),
            name: self.root.join(inside).components().as_path().display().to_string(),
        };
        self.inside.ancestors().map(group).collect()
    }

    /// For a mount of the target's. It stays open, because the way through `/proc` ends with the target.
    fn groups_inside(&self, process: &Path) -> Option<Vec<Cgroup>> {
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_SYMLINKS);
        let root =
            nix::fcntl::open(&process.join("root"), OFlag::O_PATH | OFlag::O_CLOEXEC, nix::sys::stat::Mode::empty());
        let mount = openat2(root.ok()?, &self.mount_point, how).ok()?;
        Some(self.groups(Path::new(""), Some(Arc::new(mount))))
    }
}

/// Writes these bytes as mountinfo writes a space, `\040`, since the parsers take only UTF-8.
fn escaped(bytes: &[u8], needs_escape: fn(u8) -> bool) -> String {
    let mut text = String::with_capacity(bytes.len());
    for &byte in bytes {
        if needs_escape(byte) {
            text += &format!("\\{byte:03o}");
        } else {
            text.push(char::from(byte));
        }
    }
    text
}

fn unescaped(text: &str) -> PathBuf {
    let mut pieces = text.split('\\');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.get(..3).and_then(|digits| u8::from_str_radix(digits, 8).ok()) {
            Some(byte) => {
                bytes.push(byte);
                bytes.extend(piece[3..].bytes());
            }
            None => {
                bytes.push(b'\\');
                bytes.extend(piece.bytes());
            }
        }
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
impl Cgroups {
    /// Mock files below `top`.
    pub fn below(top: &Path, inside: &str, is_version_1: bool) -> Self {
        let place = CgroupMount { mount_point: top.into(), root: "/".into(), inside: inside.into() };
        Self { groups: place.groups(top, None), is_version_1, is_foreign: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::os::unix::ffi::OsStrExt;

    #[test]
    fn odd_names_are_found_in_either_version() {
        let mounts = b"7 1 0:9 / /\xff rw - ext4 /dev/a rw\n\
            8 1 0:3 /a\\040b\\134x2d /new\\040\xfe rw - cgroup2 none rw\n\
            9 1 0:4 /a\\040b\\134x2d /old\\011 rw shared:1 - cgroup none rw,cpu,memory\n";
        for (memberships, mount_point) in [
            (&b"0::/a b\\x2d/\xff\\101"[..], &b"/new \xfe"[..]),
            (b"0::/\n4:cpu,memory:/a b\\x2d/\xff\\101", b"/old\t"),
        ] {
            let places = Membership::parse(memberships).unwrap().places(mounts);
            assert_eq!(places.len(), 1);
            assert_eq!(places[0].mount_point.as_os_str().as_bytes(), mount_point);
            assert_eq!(places[0].inside.as_os_str().as_bytes(), b"\xff\\101");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_name_survives_its_escapes(name in prop::collection::vec(prop_oneof![Just(b'\\'), b'0'..b'8', any::<u8>()], 0..12)) {
            let text = escaped(&name, |byte| byte == b'\\' || !byte.is_ascii());
            prop_assert_eq!(unescaped(&text).into_os_string().into_vec(), name);
        }

        #[test]
        fn any_text_stays_below_the_mount(memberships in "([0-4]:(memory)?:[/a.]{0,6}\n){0,3}", mounts in r"((1 2 3 )?[/a.\\0é]{0,4} /[a\\1]{0,4}( rw - cgroup2?( x memory)?)?\n){0,3}") {
            if let Some(membership) = Membership::parse(memberships.as_bytes()) {
                for place in membership.places(mounts.as_bytes()) {
                    prop_assert!(place.inside.components().all(|part| part != Component::ParentDir));
                    prop_assert_eq!(place.root.join(place.inside), membership.path.clone());
                }
            }
        }
    }
}
