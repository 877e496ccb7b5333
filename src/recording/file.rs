//! The recording file: a header, then chunks that each stand alone. `docs/formats.md` describes it.

use super::{Record, Recording};
use anyhow::{Context, Result, bail};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub const FILE_NAME: &str = "recording.memattach";

const MAGIC: &[u8; 12] = b"\x89memattach\r\n";
const FORMAT: u32 = 1;
const HEADER_SIZE: usize = 32;
const LARGEST_CHUNK: u64 = 1 << 30;
/// The file is rewritten when it has grown to twice its compact size, and at least by this much.
const SLACK: u64 = 256 << 10;

/// Appends to the file, and keeps the whole recording in memory, so that a full disk loses nothing.
pub struct Writer {
    path: PathBuf,
    recording: Recording,
    /// `None` after a failed write, which may have left half a chunk.
    file: Option<File>,
    size: u64,
    compact_size: u64,
}

impl Writer {
    /// Fails if the file exists.
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut file = create_private(path)?;
        file.write_all(&header()).inspect_err(|_| drop(fs::remove_file(path)))?;
        let size = HEADER_SIZE as u64;
        Ok(Self { path: path.into(), recording: Recording::default(), file: Some(file), size, compact_size: size })
    }

    /// After an error the records are kept, and written by a later call that succeeds.
    pub fn append(&mut self, records: Vec<Record>) -> io::Result<()> {
        let chunk = encode(&records);
        for record in records {
            self.recording.apply(record).map_err(|_| io::Error::other("memattach made an inconsistent record"))?;
        }
        let chunk = chunk?;
        self.size += chunk.len() as u64;
        match self.file.take().filter(|_| self.size < 2 * self.compact_size + SLACK) {
            Some(mut file) => file.write_all(&chunk).map(|()| self.file = Some(file)),
            None => self.compact(),
        }
    }

    /// Replaces the file with its shortest form. A kill leaves either the old file or the new one.
    pub fn compact(&mut self) -> io::Result<()> {
        let bytes = [header().as_slice(), &encode(&self.recording.to_records())?].concat();
        let draft = self.path.with_extension("draft");
        let _ = fs::remove_file(&draft);
        let mut file = create_private(&draft)?;
        file.write_all(&bytes)
            .and_then(|()| fs::rename(&draft, &self.path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))?;
        (self.file, self.size, self.compact_size) = (Some(file), bytes.len() as u64, bytes.len() as u64);
        Ok(())
    }

    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    pub fn into_recording(self) -> Recording {
        self.recording
    }
}

fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

fn header() -> [u8; HEADER_SIZE] {
    let mut header = [0; HEADER_SIZE];
    let fields = [MAGIC.as_slice(), &FORMAT.to_le_bytes(), env!("CARGO_PKG_VERSION").as_bytes()].concat();
    header[..fields.len()].copy_from_slice(&fields);
    header
}

fn encode(records: &[Record]) -> io::Result<Vec<u8>> {
    let body = zstd::bulk::compress(&postcard::to_stdvec(records).map_err(io::Error::other)?, 3)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    Ok([length.to_le_bytes().as_slice(), &crc32fast::hash(&body).to_le_bytes(), &body].concat())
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

fn parse(bytes: &[u8]) -> Result<Recording> {
    let Some((header, mut rest)) =
        bytes.split_first_chunk::<HEADER_SIZE>().filter(|(header, _)| header.starts_with(MAGIC))
    else {
        bail!("it is not a memattach recording\nGive the folder that a capture wrote, or the {FILE_NAME} in it.");
    };
    let format = u32::from_le_bytes([header[12], header[13], header[14], header[15]]);
    if format != FORMAT {
        let writer = String::from_utf8_lossy(&header[16..]);
        bail!(
            "it is in format {format}, and this memattach ({}) reads format {FORMAT}\nInstall memattach {} or later.",
            env!("CARGO_PKG_VERSION"),
            writer.trim_end_matches('\0')
        );
    }
    let mut recording = Recording::default();
    while !rest.is_empty() {
        let Some(after) = apply_chunk(rest, &mut recording) else { break };
        rest = after;
    }
    if recording.processes.is_empty() {
        bail!("it is cut off or damaged before its first data\nCopy it again from where it was made, or record again.");
    }
    let seconds = recording.processes[0].progress.elapsed_ms as f64 / 1000.0;
    if !rest.is_empty() {
        recording.warnings.push(format!(
            "The recording file is cut off or damaged at byte {} of {}. This shows the {seconds:.1} s before that.",
            bytes.len() - rest.len(),
            bytes.len()
        ));
    } else if recording.processes.iter().any(|process| process.ending.is_none()) {
        recording.warnings.push(format!(
            "The recording has no end: memattach was killed or is still running, or the file is cut off. \
             This shows its first {seconds:.1} s."
        ));
    }
    Ok(recording)
}

/// Returns what follows the chunk.
fn apply_chunk<'a>(bytes: &'a [u8], recording: &mut Recording) -> Option<&'a [u8]> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    if crc32fast::hash(body) != u32::from_le_bytes(*checksum) {
        return None;
    }
    let mut encoded = Vec::new();
    zstd::Decoder::with_buffer(body).ok()?.take(LARGEST_CHUNK).read_to_end(&mut encoded).ok()?;
    let records: Vec<Record> = postcard::from_bytes(&encoded).ok()?;
    records.into_iter().try_for_each(|record| recording.apply(record)).ok().map(|()| rest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{damage, sample_recording};
    use proptest::prelude::*;

    fn in_chunks() -> Vec<u8> {
        let records = sample_recording().to_records();
        header().into_iter().chain(records.chunks(40).flat_map(|chunk| encode(chunk).unwrap())).collect()
    }

    #[test]
    fn chunks_and_their_compact_form_are_the_same_recording() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE_NAME);
        let mut writer = Writer::create(&path).unwrap();
        sample_recording().to_records().chunks(7).for_each(|chunk| writer.append(chunk.to_vec()).unwrap());
        assert_eq!(read(&path).unwrap(), sample_recording());
        writer.compact().unwrap();
        assert_eq!(read(&path).unwrap(), sample_recording());
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn damage_is_never_silent(bytes in damage(in_chunks(), HEADER_SIZE..in_chunks().len()), cut in 0..2000usize) {
            if let Ok(recording) = parse(&bytes[..bytes.len().saturating_sub(cut)]) {
                let whole = sample_recording();
                prop_assert!(recording == whole || recording.warnings.len() > whole.warnings.len());
            }
        }

        /// Damage behind a correct checksum reaches the decoder, the analysis and every renderer.
        #[test]
        fn whatever_decodes_can_be_reported(encoded in {
            let encoded = postcard::to_stdvec(&sample_recording().to_records()).unwrap();
            damage(encoded.clone(), encoded.len() / 2..encoded.len())
        }) {
            let mut recording = Recording::default();
            for record in postcard::from_bytes::<Vec<Record>>(&encoded).unwrap_or_default() {
                let _ = recording.apply(record);
            }
            for format in <crate::report::Format as clap::ValueEnum>::value_variants() {
                let analysis = crate::analysis::Analysis::new(&recording);
                let text = crate::report::render(&analysis, *format, &Default::default());
                prop_assert!(format.is_binary() || !text.contains(&0x1b));
            }
        }
    }
}
