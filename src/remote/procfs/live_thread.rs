//! Finds a thread through whose `/proc` folder a process's memory can be seen.

use super::pids::thread_ids;
use crate::arch::PageSize;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// In bytes.
#[derive(Clone, Copy, Default)]
pub struct Resident {
    pub all: u64,
    /// What belongs to no file.
    pub anonymous: u64,
}

/// A thread that has the process's memory. The `/proc` folder of one that has ended, even the main one, shows none.
pub(super) struct LiveThread {
    pub tid: i32,
    statm: File,
}

impl LiveThread {
    /// The main thread, or else the oldest.
    pub fn find(pid: i32) -> Option<Self> {
        Self::open(pid, pid).or_else(|| thread_ids(pid).into_iter().find_map(|tid| Self::open(pid, tid)))
    }

    fn open(pid: i32, tid: i32) -> Option<Self> {
        let thread = Self { tid, statm: File::open(format!("/proc/{pid}/task/{tid}/statm")).ok()? };
        thread.resident().map(|_| thread)
    }

    /// `None` once it has ended.
    pub fn resident(&self) -> Option<Resident> {
        let mut text = [0; 128];
        let length = self.statm.read_at(&mut text, 0).ok()?;
        let mut pages = std::str::from_utf8(&text[..length]).ok()?.split(' ').map(str::parse::<u64>);
        let mapped = pages.next()?.ok()?;
        let resident = pages.next()?.ok()?;
        let of_files = pages.next()?.ok()?;
        let page = PageSize::of_host().bytes();
        (mapped > 0).then_some(Resident { all: resident * page, anonymous: resident.saturating_sub(of_files) * page })
    }
}

/// The `/proc` folder that shows a process's memory. `None` if it has none.
pub fn live_folder(pid: i32) -> Option<PathBuf> {
    LiveThread::find(pid).map(|thread| PathBuf::from(format!("/proc/{}", thread.tid)))
}
