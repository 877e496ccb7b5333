//! A live process as a `Subject`.

use super::modules::elf::Elf;
use super::modules::files::Files;
use super::pages::footprint::{Footprint, SearchBudget};
use super::procfs::maps::Mapping;
use super::subject::{Subject, auxiliary_entry};
use super::{Memory, Process};
use crate::arch::Platform;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

/// A live process together with the way to its files.
pub struct Target {
    pub process: Process,
    pub files: Files,
}

impl Subject for Target {
    fn read(&self, at: u64, into: &mut [u8]) -> usize {
        self.process.read_some(at, into)
    }

    fn platform(&self) -> Platform {
        self.process.platform
    }

    fn files(&self) -> &Files {
        &self.files
    }

    fn auxiliary(&self, key: u64) -> Option<u64> {
        auxiliary_entry(&self.process.auxiliary_vector(), key)
    }

    fn open_module(&self, path: &Path, code: &Mapping, loaded: &[u8]) -> Option<Arc<Elf>> {
        let matching = |file: io::Result<File>| Elf::map(&file.ok()?).filter(|elf| elf.bytes().starts_with(loaded));
        let link = format!("map_files/{:x}-{:x}", code.range.start, code.range.end);
        // The last two reach deleted files. The mapping's own link needs CAP_SYS_ADMIN.
        matching(self.files.open(path))
            .or_else(|| matching(File::open(self.process.path(&link))))
            .or_else(|| matching(File::open(self.process.path("exe"))).filter(|_| !loaded.is_empty()))
            .map(Arc::new)
    }

    fn footprint(&self) -> io::Result<Footprint> {
        Footprint::of(&self.process)
    }

    fn footprint_within(&self, budget: SearchBudget) -> io::Result<Footprint> {
        Footprint::within(&self.process, budget)
    }

    fn run_time_at_rest(&self) -> Option<Duration> {
        self.process.run_time_at_rest()
    }

    fn refresh(&self, footprint: &mut Footprint, budget: SearchBudget) -> io::Result<bool> {
        footprint.refresh(&self.process, budget)
    }
}
