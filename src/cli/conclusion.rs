//! How every capture ends: the files are written, and the summary is printed.

use super::capture_folder::{CaptureFolder, PAGE};
use super::terminal;
pub use super::terminal::Stream;
use crate::analysis::{Analysis, Selection};
use crate::recording::{Recording, Writer};
use crate::report::{self, Format, printable};
use anyhow::{Result, anyhow};

pub fn conclude(folder: &CaptureFolder, mut writer: Writer, stream: Stream) -> Result<Recording> {
    let saved = writer.compact();
    let recording = writer.into_recording();
    let analysis = Analysis::new(&recording);
    let saved = saved.and(folder.write_reports(&analysis));
    stream.print(&report::render(&analysis, Format::Text, &terminal::options_for(stream, Selection::LIVE)))?;
    saved.map_err(|error| {
        let folder = folder.path.display();
        anyhow!("cannot write everything into {folder}: {error}\nThe process runs on as before. Make room, then try `memattach report` on that folder.")
    })?;
    stream.print(&format!("Report: {}\n", printable(&folder.path.join(PAGE).to_string_lossy())))?;
    Ok(recording)
}
