//! Writes the core of a process that stands still, with a hole for every page that takes no memory.

use super::notes::{Notes, register_words};
use crate::target::maps::Mapping;
use crate::target::modules::Modules;
use crate::target::reader::Gentle;
use crate::target::stop::Thread;
use crate::target::{Memory, PAGE, Process};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const STEP: u64 = 1 << 20;
const MOST_SEGMENTS: usize = 0xfffd;

pub(super) fn header(segments: u16) -> Vec<u8> {
    let halves = |halves: &[u16]| halves.iter().flat_map(|half| half.to_le_bytes()).collect::<Vec<u8>>();
    let places = [0, 64, 0].map(u64::to_le_bytes);
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        &halves(&[4, 62, 1, 0])[..],
        places.as_flattened(),
        &halves(&[0, 0, 64, 56, segments, 0, 0, 0]),
    ]
    .concat()
}

/// All that comes before the memory. Each mapping is given with how much of it follows.
pub(super) fn outline(notes: &Notes, parts: &[(Mapping, u64)]) -> Vec<u8> {
    let (notes, notes_at) = (notes.to_bytes(), 64 + 56 * (parts.len() as u64 + 1));
    let start = (notes_at + notes.len() as u64).next_multiple_of(PAGE);
    let (mut headers, mut offset) = (vec![[4, notes_at, 0, 0, notes.len() as u64, 0, 4]], start);
    for (Mapping { range, writable, executable, .. }, dumped) in parts {
        let flags = 4 | u64::from(*writable) << 1 | u64::from(*executable);
        headers.push([1 | flags << 32, offset, range.start, 0, *dumped, range.end - range.start, PAGE]);
        offset += dumped;
    }
    let mut bytes = header(headers.len() as u16);
    bytes.extend(headers.into_iter().flatten().flat_map(u64::to_le_bytes).chain(notes));
    bytes.resize(start as usize, 0);
    bytes
}

pub fn save(file: &File, modules: &Modules, process: &Process, threads: &[Thread]) -> io::Result<()> {
    let footprint = &modules.subject.footprint()?;
    let memory = Gentle { modules: &modules.updated(&footprint.mappings), footprint };
    // The same choice as the kernel's.
    let dumped = |mapping: &Mapping| {
        let (range, size) = (&mapping.range, mapping.range.end - mapping.range.start);
        let is_written = footprint.anonymous.bytes_in(range.clone()) + footprint.swapped.bytes_in(range.clone()) > 0;
        match () {
            _ if mapping.is_device() => 0,
            _ if is_written || mapping.is_shared_memory() || mapping.is_named("[vdso]") => size,
            _ if mapping.inode != 0 && mapping.offset == 0 && memory.read_array(range.start) == Ok(*b"\x7fELF") => PAGE,
            _ => 0,
        }
    };
    let parts: Vec<_> = footprint.mappings.iter().map(|mapping| (mapping.clone(), dumped(mapping))).collect();
    if parts.len() > MOST_SEGMENTS {
        return Err(io::Error::other("the process has too many mappings"));
    }
    let files = footprint.mappings.iter().filter(|mapping| !mapping.is_anonymous());
    let notes = Notes {
        pid: process.pid,
        parent: process.status()?.number("PPid") as i32,
        name: process.name(),
        arguments: process.command().join(" "),
        signal: 0,
        threads: threads.iter().map(|thread| (thread.tid.as_raw() as u32, register_words(thread.registers))).collect(),
        auxiliary: process.auxiliary_vector(),
        files: files.map(|it| (it.range.clone(), it.offset, modules.subject.files().inside_root(&it.path))).collect(),
    };
    let outline = outline(&notes, &parts);
    file.write_all_at(&outline, 0)?;
    let mut offset = outline.len() as u64;
    for (mapping, dumped) in parts {
        let range = mapping.range.start..mapping.range.start + dumped;
        let copy = |from: &dyn Fn(u64, usize) -> Vec<u8>, run: std::ops::Range<u64>| {
            let step =
                |at: u64| file.write_all_at(&from(at, STEP.min(run.end - at) as usize), offset + (at - range.start));
            run.clone().step_by(STEP as usize).try_for_each(step)
        };
        let (gently, directly) =
            (|at, length| memory.read_up_to(at, length), |at, length| process.read_up_to(at, length));
        match mapping.is_named("[vdso]") || !(mapping.is_anonymous() || mapping.is_shared_memory()) {
            // A hole would read as zeros, where the file has its content.
            true if memory.modules.iter().any(|module| mapping.inode != 0 && module.is_behind(&mapping)) => {
                copy(&gently, range.clone())?
            }
            true => copy(&directly, range.clone())?,
            false => footprint.present.within(range.clone()).try_for_each(|run| copy(&gently, run))?,
        }
        footprint.swapped.within(range.clone()).try_for_each(|run| copy(&directly, run))?;
        offset += dumped;
    }
    file.set_len(offset)
}
