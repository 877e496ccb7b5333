//! The recording file: a header, then chunks that each stand alone. `docs/formats.md` describes it.

mod stored;
#[cfg(test)]
mod tests;
mod v1;
mod v2;

use super::model::{Record, Recording};
use super::warnings::{Warning, WarningKind};
use anyhow::{Context, Result, bail};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use stored::{Load, UnknownValues, Unreadable};

pub const FILE_NAME: &str = "recording.memattach";

const MAGIC: &[u8; 12] = b"\x89memattach\r\n";
/// The oldest format whose reader will do. It rises only for a change that older readers would misread.
const FORMAT: u32 = 2;
const VERSION: &str = env!("CARGO_PKG_VERSION");
const HEADER_SIZE: usize = 32;
const LARGEST_CHUNK: u64 = 1 << 30;

pub(super) fn header() -> [u8; HEADER_SIZE] {
    let mut header = [0; HEADER_SIZE];
    let fields = [MAGIC.as_slice(), &FORMAT.to_le_bytes(), VERSION.as_bytes()].concat();
    header[..fields.len()].copy_from_slice(&fields);
    header
}

pub(super) fn encode(records: Vec<Record>) -> io::Result<Vec<u8>> {
    pack_chunk(&v2::encode(records))
}

fn pack_chunk(contents: &[u8]) -> io::Result<Vec<u8>> {
    let body = zstd::bulk::compress(contents, 3)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    Ok([length.to_le_bytes().as_slice(), &crc32fast::hash(&body).to_le_bytes(), &body].concat())
}

/// The contents of the first chunk, and what follows it. `None` if it is cut off or damaged.
fn unpack_chunk(bytes: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    if crc32fast::hash(body) != u32::from_le_bytes(*checksum) {
        return None;
    }
    let mut contents = Vec::new();
    zstd::Decoder::with_buffer(body).ok()?.take(LARGEST_CHUNK).read_to_end(&mut contents).ok()?;
    Some((contents, rest))
}

/// A cut or damaged file gives what precedes the damage, with a warning.
pub fn read(path: &Path) -> Result<Recording> {
    let mut bytes = Vec::new();
    let mut load = || {
        let mut file = File::open(path)?;
        // The rest of a large file that is no recording is never read.
        Read::by_ref(&mut file).take(HEADER_SIZE as u64).read_to_end(&mut bytes)?;
        if bytes.starts_with(MAGIC) { file.read_to_end(&mut bytes) } else { Ok(0) }
    };
    load().map_err(Into::into).and_then(|_| parse(&bytes)).with_context(|| format!("cannot read {}", path.display()))
}

pub(super) fn parse(bytes: &[u8]) -> Result<Recording> {
    let Some((header, mut rest)) =
        bytes.split_first_chunk::<HEADER_SIZE>().filter(|(header, _)| header.starts_with(MAGIC))
    else {
        bail!(
            "it is not a memattach recording\nGive the folder that a capture wrote, the {FILE_NAME} in it, or PyTorch's snapshot."
        );
    };
    let mut reader = Reader::new(header)?;
    while let Some((contents, after)) = unpack_chunk(rest) {
        if reader.apply_chunk(&contents).is_err() {
            break;
        }
        rest = after;
    }
    reader.finish(bytes.len() - rest.len(), bytes.len())
}

struct Reader {
    format: u32,
    /// The version of the memattach that wrote the file.
    writer: String,
    recording: Recording,
    skipped_records: u64,
    unknown_values: UnknownValues,
}

impl Reader {
    fn new(header: &[u8; HEADER_SIZE]) -> Result<Self> {
        let format = u32::from_le_bytes([header[12], header[13], header[14], header[15]]);
        let writer = String::from_utf8_lossy(&header[16..]).trim_end_matches('\0').to_owned();
        if !(1..=FORMAT).contains(&format) {
            bail!(
                "it is in format {format}, and this memattach ({VERSION}) reads formats 1 to {FORMAT}\n\
                 Install memattach {writer} or later."
            );
        }
        let recording = Recording::default();
        Ok(Self { format, writer, recording, skipped_records: 0, unknown_values: UnknownValues::default() })
    }

    fn has_met_something_unknown(&self) -> bool {
        self.skipped_records > 0 || self.unknown_values.0 > 0
    }

    fn is_from_newer_build(&self) -> bool {
        let numbers =
            |version: &str| version.split('.').map(|number| number.parse().unwrap_or(0)).collect::<Vec<u32>>();
        numbers(&self.writer) > numbers(VERSION) || self.has_met_something_unknown()
    }

    fn apply(&mut self, stored: impl Load<Record>) -> Result<(), Unreadable> {
        let record = stored.load(&mut self.unknown_values)?;
        Ok(self.recording.apply(record)?)
    }

    /// An error means damage.
    fn apply_chunk(&mut self, contents: &[u8]) -> Result<(), Unreadable> {
        if self.format == 1 {
            return v1::decode(contents)?.into_iter().try_for_each(|stored| self.apply(stored));
        }
        for stored in v2::decode(contents)? {
            match stored.and_then(|stored| self.apply(stored)) {
                Ok(()) => {}
                // A newer build's record may rest on one that was skipped, or pass a bound that has been raised.
                Err(Unreadable::Invalid) if !self.is_from_newer_build() => return Err(Unreadable::Invalid),
                Err(_) => self.skipped_records += 1,
            }
        }
        Ok(())
    }

    fn finish(mut self, read_bytes: usize, file_bytes: usize) -> Result<Recording> {
        if self.format == 1 {
            v1::restore_bucket_widths(&mut self.recording);
        }
        let advice = format!("Install memattach {} or later", self.writer);
        let Some(first) = self.recording.processes.first() else {
            if self.skipped_records > 0 {
                bail!(
                    "it was written by a newer memattach, and this one ({VERSION}) knows too little of it\n{advice}."
                );
            }
            bail!(
                "it is cut off or damaged before its first data\nCopy it again from where it was made, or record again."
            );
        };
        let seconds = first.progress.elapsed_ms as f64 / 1000.0;
        if self.has_met_something_unknown() {
            let text = format!(
                "The recording is from a newer memattach. This one ({VERSION}) does not know {} of its records and \
                 {} of its values, so parts are missing. {advice} to see all of it.",
                self.skipped_records, self.unknown_values.0
            );
            self.recording.warnings.push(Warning::new(WarningKind::NewerFile, text));
        }
        if read_bytes < file_bytes {
            let text = format!(
                "The recording file is cut off or damaged at byte {read_bytes} of {file_bytes}. \
                 This shows the {seconds:.1} s before that."
            );
            self.recording.warnings.push(Warning::new(WarningKind::FileDamaged, text));
        } else if self.recording.processes.iter().any(|process| process.ending.is_none()) {
            let text = format!(
                "The recording has no end: memattach was killed or is still running, or the file is cut off. \
                 This shows its first {seconds:.1} s."
            );
            self.recording.warnings.push(Warning::new(WarningKind::Unfinished, text));
        }
        Ok(self.recording)
    }
}
