//! How much of an address range takes memory, from `/proc/PID/pagemap`.

use super::memory::words;
use super::ranges::Ranges;
use super::{Memory, PAGE, Process};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_OR_SHARED: u64 = 1 << 61;
const GUARD: u64 = 1 << 58;
const EXCLUSIVE: u64 = 1 << 56;

/// A range too long to read whole is judged from this many windows.
const WINDOWS: u64 = 64;

pub struct Pagemap(File);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Page {
    Absent,
    Swapped,
    /// In memory, and a file's or shared memory's.
    Named,
    /// In memory, with no file behind it.
    Anonymous,
}

impl Pagemap {
    pub fn open(process: &Process) -> io::Result<Self> {
        File::open(process.path("pagemap")).map(Self)
    }

    /// The share of `range`, from 0 to 1, that is in memory or in swap. Looks at `most_pages` pages at most.
    pub fn share(&self, process: &Process, range: Range<u64>, most_pages: u64) -> io::Result<f64> {
        let length = range.end - range.start;
        if length <= most_pages * PAGE {
            return Ok(self.resident_bytes(process, range)? as f64 / length.max(1) as f64);
        }
        let (stride, window) = (length / WINDOWS, most_pages / WINDOWS * PAGE);
        let mut resident = 0.0;
        for stratum in (0..WINDOWS).map(|index| range.start + index * stride) {
            let first = self.resident_bytes(process, stratum..stratum + window)?;
            let last = self.resident_bytes(process, stratum + stride - window..stratum + stride)?;
            // Where a stratum's two ends disagree, a filled part ends inside it: find out where.
            resident += match first.abs_diff(last) == window {
                true => self.filled_from_one_end(process, stratum..stratum + stride, first > last)?,
                false => (first + last) as f64 / (2 * window) as f64,
            };
        }
        Ok(resident / WINDOWS as f64)
    }

    fn filled_from_one_end(&self, process: &Process, range: Range<u64>, from_start: bool) -> io::Result<f64> {
        let mut edge = range.clone();
        while edge.end - edge.start > PAGE {
            let middle = edge.start.midpoint(edge.end);
            match (self.resident_bytes(process, middle..middle + 1)? > 0) == from_start {
                true => edge.start = middle,
                false => edge.end = middle,
            }
        }
        let before = (edge.start - range.start) as f64 / (range.end - range.start) as f64;
        Ok(if from_start { before } else { 1.0 - before })
    }

    fn resident_bytes(&self, process: &Process, range: Range<u64>) -> io::Result<u64> {
        let mut resident = 0;
        self.visit(process, range.clone(), true, |page, state| {
            resident += if state == Page::Absent { 0 } else { range.end.min(page + PAGE) - range.start.max(page) };
        })?;
        Ok(resident)
    }

    /// The private memory that another process maps too, since a `fork`.
    pub fn shared_pages(&self, process: &Process) -> io::Result<Ranges> {
        const STEP: u64 = 256 << 20;
        let (mut shared, mut steps_left) = (Ranges::default(), 4096);
        for mapping in process.mappings()?.into_iter().filter(|mapping| mapping.writable && !mapping.shared) {
            for start in mapping.range.clone().step_by(STEP as usize).take(steps_left) {
                let entries = self.entries(start..mapping.range.end.min(start + STEP))?;
                let pages = words(&entries).zip((start..).step_by(PAGE as usize));
                pages
                    .filter(|(entry, _)| entry & (PRESENT | EXCLUSIVE | FILE_OR_SHARED) == PRESENT)
                    .for_each(|(_, at)| shared.push(at..at + PAGE));
                steps_left -= usize::from(entries.len() as u64 == STEP / PAGE * 8);
            }
        }
        Ok(shared)
    }

    fn entries(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut entries = vec![0; (range.end.div_ceil(PAGE) - range.start / PAGE) as usize * 8];
        self.0.read_exact_at(&mut entries, range.start / PAGE * 8).map(|()| entries)
    }

    /// With `doubts`, what looks like the kernel's zero page counts as absent.
    pub fn visit(
        &self,
        process: &Process,
        range: Range<u64>,
        doubts: bool,
        mut visit: impl FnMut(u64, Page),
    ) -> io::Result<()> {
        let (first_page, entries) = (range.start / PAGE, self.entries(range)?);
        let mut run_is_zero = None;
        for (entry, page) in words(&entries).zip((first_page..).map(|number| number * PAGE)) {
            // The kernel's zero page looks just like a page shared by fork. Tell a run of either by its content.
            let doubtful = doubts && entry & (PRESENT | EXCLUSIVE | FILE_OR_SHARED) == PRESENT;
            run_is_zero = doubtful.then(|| run_is_zero.unwrap_or_else(|| is_zero(process, page)));
            let state = match (entry & PRESENT != 0 && run_is_zero != Some(true), entry & FILE_OR_SHARED != 0) {
                (true, true) => Page::Named,
                (true, false) => Page::Anonymous,
                _ if entry & (SWAPPED | GUARD) == SWAPPED => Page::Swapped,
                _ => Page::Absent,
            };
            visit(page, state);
        }
        Ok(())
    }
}

fn is_zero(process: &Process, page: u64) -> bool {
    process.read_array::<{ PAGE as usize }>(page).is_ok_and(|bytes| bytes.iter().all(|&byte| byte == 0))
}
