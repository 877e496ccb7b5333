//! How every capture ends: the files are written, and the summary is printed.

use super::capture_folder::{CaptureFolder, PAGE};
use super::terminal::{self, Stream};
use crate::analysis::{Analysis, Selection};
use crate::recording::{Record, Recording, Writer};
use crate::report::{self, Format};
use anyhow::{Result, anyhow};

pub fn conclude(folder: &CaptureFolder, mut writer: Writer, stream: Stream) -> Result<Recording> {
    let saved = writer.compact();
    let recording = writer.into_recording();
    let analysis = Analysis::new(&recording);
    let saved = saved.and(folder.write_reports(&analysis));
    stream.print(report::render(&analysis, Format::Text, &terminal::options_for(stream, Selection::LIVE)))?;
    saved.map_err(|error| {
        let folder = folder.path.display();
        anyhow!("cannot write everything into {folder}: {error}\nThe process runs on as before. Make room, then try `memattach report` on that folder.")
    })?;
    stream.name_file("Report", &folder.path.join(PAGE))?;
    Ok(recording)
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
