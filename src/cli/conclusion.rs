//! How every capture ends: the files are written, and the summary is printed.

use super::capture_folder::{CaptureFolder, ELSEWHERE, PAGE};
use super::terminal::{self, Stream};
use crate::analysis::{Analysis, Selection};
use crate::recording::{Ending, Record, Recording, Writer};
use crate::report::{self, Format};
use crate::write_errors;
use anyhow::{Result, anyhow};
use std::io;

/// The target must be waiting for nothing by now.
pub fn conclude(folder: &CaptureFolder, mut writer: Writer, stream: Stream) -> Result<Recording> {
    fetch_names(writer.recording_mut());
    save(folder, writer, stream).announce(folder)
}

/// It may wait for the network, so it is no part of `save`, for which a program that records itself waits.
fn fetch_names(recording: &mut Recording) {
    crate::capture::fetch_names(recording, |count| {
        let files = if count == 1 { "file" } else { "files" };
        terminal::tell(&format!("Asking debuginfod for the symbols of {count} {files}, since DEBUGINFOD_URLS is set."));
    });
}

/// The same for a capture that has no file yet.
pub fn with_fetched_names(records: Vec<Record>) -> Vec<Record> {
    let mut recording = Recording::default();
    // The writer reports a record that does not fit.
    if records.iter().any(|record| recording.apply(record.clone()).is_err()) {
        return records;
    }
    fetch_names(&mut recording);
    recording.to_records()
}

/// A capture whose files are written, as far as they could be.
pub struct Saved {
    recording: Recording,
    summary: Vec<u8>,
    stream: Stream,
    outcome: io::Result<()>,
    is_recording_whole: bool,
}

pub fn save(folder: &CaptureFolder, mut writer: Writer, stream: Stream) -> Saved {
    let compacted = writer.compact();
    let is_recording_whole = writer.is_whole();
    let mut recording = writer.into_recording();
    recording.count_as_own(&folder.own_packages);
    let analysis = Analysis::new(&recording);
    let outcome = compacted.and(folder.write_reports(&analysis));
    let summary = report::render(&analysis, Format::Text, &terminal::options_for(stream, Selection::LIVE));
    Saved { recording, summary, stream, outcome, is_recording_whole }
}

impl Saved {
    pub fn announce(self, folder: &CaptureFolder) -> Result<Recording> {
        let printed = self.stream.print(&self.summary);
        if let Some(sentence) = folder.what_befell_it() {
            terminal::tell(&sentence);
        }
        self.check(folder)?;
        printed?;
        self.stream.name_file("Report", &folder.current_path().join(PAGE))?;
        Ok(self.recording)
    }

    pub fn into_summary(self, folder: &CaptureFolder) -> Result<String> {
        self.check(folder).map(|()| String::from_utf8_lossy(&self.summary).into_owned())
    }

    fn check(&self, folder: &CaptureFolder) -> Result<()> {
        let Err(error) = &self.outcome else { return Ok(()) };
        let (path, cause) = (folder.current_path(), write_errors::cause(error));
        Err(anyhow!("cannot write everything into {}: {cause}\n{}", path.display(), self.advice(error)))
    }

    fn advice(&self, error: &io::Error) -> String {
        let mut sentences = Vec::new();
        let ending = self.recording.processes.first().and_then(|process| process.ending);
        if matches!(ending, Some(Ending::TimeUp | Ending::Interrupted | Ending::Inspected)) {
            sentences.push("The process runs on as before.");
        }
        let remedy = write_errors::remedy(error, ELSEWHERE);
        sentences.push(&remedy);
        sentences.push(if self.is_recording_whole {
            "The recording is whole, and `memattach report` makes any report from it."
        } else {
            "The recording is cut off; `memattach report` shows what there is of it."
        });
        sentences.join(" ")
    }
}

/// The same for a capture that was made all at once, or has failed.
pub fn conclude_look(folder: CaptureFolder, mut writer: Writer, records: Result<Vec<Record>>) -> Result<Recording> {
    match records {
        // A failed write is tried again, and reported, with the rest.
        Ok(records) => drop(writer.append(records)),
        Err(error) => {
            folder.abandon();
            return Err(error);
        }
    }
    conclude(&folder, writer, Stream::Output)
}
