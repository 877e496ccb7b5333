//! What can be examined: a live process, or a core.

use super::Memory;
use super::modules::elf::Elf;
use super::modules::files::Files;
use super::pages::footprint::{Footprint, SearchBudget};
use super::procfs::maps::Mapping;
use crate::arch::Platform;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub trait Subject: Send + Sync {
    /// As [`Memory::read_some`].
    fn read(&self, at: u64, into: &mut [u8]) -> usize;

    fn platform(&self) -> Platform;

    fn files(&self) -> &Files;

    /// An entry of the auxiliary vector, such as `AT_ENTRY`.
    fn auxiliary(&self, key: u64) -> Option<u64>;

    /// The file behind a module's `code`, if one can be found that starts with the bytes that were `loaded`.
    fn open_module(&self, path: &Path, code: &Mapping, loaded: &[u8]) -> Option<Arc<Elf>>;

    fn footprint(&self) -> io::Result<Footprint>;

    /// The same, where finding the pages has a cost that can be limited.
    fn footprint_within(&self, _: SearchBudget) -> io::Result<Footprint> {
        self.footprint()
    }

    /// The processor time that it has used, unless a thread is running. While this stays the same, so does its memory.
    fn run_time_at_rest(&self) -> Option<Duration> {
        Some(Duration::ZERO)
    }

    /// As [`Footprint::refresh`].
    fn refresh(&self, _: &mut Footprint, _: SearchBudget) -> io::Result<bool> {
        Ok(false)
    }
}

pub fn auxiliary_entry(vector: &[u64], key: u64) -> Option<u64> {
    vector.chunks_exact(2).find(|entry| entry[0] == key).map(|entry| entry[1])
}

impl Memory for Arc<dyn Subject> {
    fn read_some(&self, at: u64, into: &mut [u8]) -> usize {
        self.read(at, into)
    }
}
