//! Names the functions of stripped files through debuginfod, when a capture is over and the target waits for nothing.
//!
//! A nameless function is one frame for all of its calls, so it can get a name afterwards, but no line.

use crate::capture::allowance::Allowance;
use crate::interruption::Interruption;
use crate::recording::{Frame, FrameKind, Recording};
use crate::unwind::{FunctionNames, debuginfod, nameless_address};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

/// For all files together.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// The client runs under our limit, which may be the job's too.
const ROOM_FOR_CLIENT: u64 = 16 << 20;

struct StrippedFile {
    path: String,
    build_id: Vec<u8>,
}

/// Does nothing unless the user has set `DEBUGINFOD_URLS`. `announce` is told how many files will be asked for.
pub fn fetch_names(recording: &mut Recording, announce: impl FnOnce(usize)) {
    let files = if debuginfod::is_wanted() { stripped_files(recording) } else { Vec::new() };
    if files.is_empty() {
        return;
    }
    announce(files.len());
    if let Err(error) = name_functions(recording, &files) {
        let reason = match error.kind() {
            ErrorKind::NotFound => {
                "`debuginfod-find` is not installed. It is in the package debuginfod or elfutils".into()
            }
            ErrorKind::TimedOut => {
                format!("the wait, of at most {} s, ended before the answer", LONGEST_WAIT.as_secs())
            }
            ErrorKind::OutOfMemory => "there is too little memory under the limit".into(),
            _ => format!("`debuginfod-find` could not be run: {error}"),
        };
        let warning = format!("Some functions have no names from debuginfod, because {reason}.");
        recording.warnings.push(warning);
    }
}

fn name_functions(recording: &mut Recording, files: &[StrippedFile]) -> io::Result<()> {
    let (deadline, interruption) = (Instant::now() + LONGEST_WAIT, Interruption::from_now());
    for file in files {
        if Allowance::reread().left() < ROOM_FOR_CLIENT {
            return Err(ErrorKind::OutOfMemory.into());
        }
        let gives_up = || Instant::now() >= deadline || interruption.has_come();
        let Some(names) = debuginfod::fetch(&file.build_id, gives_up)?.map(FunctionNames::of) else { continue };
        let dumps = recording.processes.iter_mut().flat_map(|process| &mut process.thread_dump);
        let of_threads = dumps.flat_map(|(_, threads)| threads).flat_map(|thread| &mut thread.frames);
        for frame in
            recording.frames.iter_mut().chain(of_threads).filter(|frame| frame.module.as_ref() == Some(&file.path))
        {
            if let Some(name) = address_if_nameless(frame).and_then(|address| names.at(address)) {
                frame.name = name;
            }
        }
    }
    Ok(())
}

fn address_if_nameless(frame: &Frame) -> Option<u64> {
    nameless_address(&frame.name, frame.module.as_ref().filter(|_| frame.kind == FrameKind::Native)?)
}

/// Those with the most nameless frames first.
fn stripped_files(recording: &Recording) -> Vec<StrippedFile> {
    let threads = recording.processes.iter().flat_map(|process| &process.thread_dump).flat_map(|(_, threads)| threads);
    let frames = recording.frames.iter().chain(threads.flat_map(|thread| &thread.frames));
    let mut counts = BTreeMap::<&String, usize>::new();
    for path in frames.filter(|frame| address_if_nameless(frame).is_some()).flat_map(|frame| &frame.module) {
        *counts.entry(path).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| Reverse(count));
    let identify = |(path, _): (&String, usize)| {
        let modules = recording.processes.iter().flat_map(|process| process.modules.values());
        let mut ids: BTreeSet<_> = modules.filter(|it| it.path == *path).map(|it| &it.build_id).collect();
        // Where two builds had one path, a frame does not say which of them it is from.
        let build_id = ids.pop_first().filter(|id| !id.is_empty() && ids.is_empty())?;
        Some(StrippedFile { path: path.clone(), build_id: build_id.clone() })
    };
    counts.into_iter().filter_map(identify).collect()
}
