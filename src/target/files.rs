//! Opens files by the names that the target knows them by, with no more rights than the target has.

use super::Process;
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat, openat2};
use nix::sys::stat::Mode;
use nix::unistd::{Gid, Uid, geteuid, setfsgid, setfsuid};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// Stays usable after the target has exited.
pub struct Files {
    root: OwnedFd,
    /// Where the target's root is as seen from ours; not `/` in a chroot.
    root_path: PathBuf,
    pub working_directory: PathBuf,
    owner: Owner,
}

struct Owner {
    user: u32,
    group: u32,
    groups: Vec<u32>,
}

impl Files {
    pub fn of(process: &Process) -> io::Result<Self> {
        let status = process.status()?;
        let for_files = |key| status.numbers(key).last().copied().unwrap_or(u32::MAX - 1);
        let mut files = Self {
            root: open(&process.path("root"), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?,
            root_path: fs::read_link(process.path("root"))?,
            working_directory: PathBuf::new(),
            owner: Owner { user: for_files("Uid"), group: for_files("Gid"), groups: status.numbers("Groups") },
        };
        files.working_directory = files.inside_root(&fs::read_link(process.path("cwd"))?);
        Ok(files)
    }

    /// For a core: the files below `root`, opened with our own rights.
    pub fn below(root: &Path, working_directory: PathBuf) -> io::Result<Self> {
        let root = open(root, OFlag::O_PATH | OFlag::O_CLOEXEC | OFlag::O_DIRECTORY, Mode::empty())?;
        let owner = Owner { user: geteuid().as_raw(), group: 0, groups: Vec::new() };
        Ok(Self { root, root_path: "/".into(), working_directory, owner })
    }

    /// Turns a path that the kernel printed for us into the one that the target would use.
    pub fn inside_root(&self, path: &Path) -> PathBuf {
        Path::new("/").join(path.strip_prefix(&self.root_path).unwrap_or(path))
    }

    /// Only regular files open: the name comes from the target, and a pipe or a device could hang us.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        self.as_owner(|| {
            let handle = File::from(self.resolve(path)?);
            if !handle.metadata()?.is_file() {
                return Err(io::Error::other("not a regular file"));
            }
            File::open(link_to(&handle))
        })
    }

    /// The names of a folder's first entries.
    pub fn list(&self, folder: &Path, most: usize) -> io::Result<Vec<OsString>> {
        self.as_owner(|| {
            let handle = self.resolve(folder)?;
            fs::read_dir(link_to(&handle))?.take(most).map(|entry| Ok(entry?.file_name())).collect()
        })
    }

    fn as_owner<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        if geteuid().as_raw() == self.owner.user {
            return work();
        }
        // These credentials are per thread, and this one ends with them.
        let as_owner = || self.owner.assume().and_then(|()| work());
        std::thread::scope(|scope| scope.spawn(as_owner).join()).unwrap_or_else(|_| Err(io::Error::other("panicked")))
    }

    /// The content and the time of its last change. Files longer than `limit` are refused.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<(Vec<u8>, SystemTime)> {
        let mut bytes = Vec::new();
        let file = self.open(path)?;
        let metadata = file.metadata()?;
        let length = metadata.len();
        if length > limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        // By its stated length, so that endless files such as /proc/kmsg read as empty.
        file.take(length).read_to_end(&mut bytes)?;
        Ok((bytes, metadata.modified()?))
    }

    fn resolve(&self, path: &Path) -> nix::Result<OwnedFd> {
        let (path, flags) = (&self.working_directory.join(path), OFlag::O_PATH | OFlag::O_CLOEXEC);
        match openat2(&self.root, path, OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT)) {
            // Before Linux 5.6, or under an old container runtime's filter.
            Err(Errno::ENOSYS | Errno::EPERM | Errno::EAGAIN) => {
                openat(&self.root, path.strip_prefix("/").unwrap_or(path), flags, Mode::empty())
            }
            result => result,
        }
    }
}

fn link_to(handle: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

impl Owner {
    /// Makes this thread open files as the owner would.
    fn assume(&self) -> io::Result<()> {
        // Without CAP_SETGID our groups stay; we then hold no privilege over files either.
        let _ = crate::sys::set_thread_groups(&self.groups);
        setfsgid(Gid::from_raw(self.group));
        setfsuid(Uid::from_raw(self.user));
        // The call reports the previous value, and is the only way to learn whether the first one worked.
        if setfsuid(Uid::from_raw(self.user)).is_root() && self.user != 0 {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(())
    }
}
