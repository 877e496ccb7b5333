//! Reads what other tools have written: PyTorch's snapshots. Other profilers' files are only recognised.

mod pickle;
mod replay;
mod torch_snapshot;

use crate::analysis::units::bytes;
use crate::recording::{self, Recording};
use anyhow::{Context, Result, bail, ensure};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

const LARGEST_PICKLE: u64 = 1 << 30;
const HEAD_SIZE: u64 = 16;

/// A recording of ours, or a snapshot of PyTorch's.
pub fn read(path: &Path) -> Result<Recording> {
    // A pipe can be read only once. Whatever keeps a file from being read, the reader of recordings says.
    let foreign = if path.is_file() { read_foreign(path) } else { Ok(None) };
    foreign.with_context(|| format!("cannot read {}", path.display()))?.map_or_else(|| recording::read(path), Ok)
}

/// memray and heaptrack compress their files, and people compress snapshots to send them.
fn unpacked(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        [0x04, 0x22, 0x4d, 0x18, ..] => Box::new(lz4_flex::frame::FrameDecoder::new(file)),
        _ => Box::new(file),
    })
}

fn read_foreign(path: &Path) -> Result<Option<Recording>> {
    let Ok(mut file) = unpacked(path) else { return Ok(None) };
    let mut content = Vec::new();
    if file.by_ref().take(HEAD_SIZE).read_to_end(&mut content).is_err() {
        return Ok(None);
    }
    match &content[..] {
        [0x80, 2..=5, ..] => {}
        [b'm', b'e', b'm', b'r', b'a', b'y', 0, ..] => {
            bail!("it is a capture of memray\n`memray flamegraph FILE` opens it.")
        }
        [b'v', b' ', rest @ ..] if rest.iter().take(5).all(u8::is_ascii_hexdigit) && rest.get(5) == Some(&b' ') => {
            bail!("it is a capture of heaptrack\n`heaptrack --analyze FILE` opens it.")
        }
        _ => return Ok(None),
    }
    let too_large = || format!("it is a pickle of more than {}\n{}", bytes(LARGEST_PICKLE as f64), pickle::SHORTER);
    ensure!(path.metadata()?.len() <= LARGEST_PICKLE, too_large());
    file.take(LARGEST_PICKLE).read_to_end(&mut content).context("it is cut off or damaged")?;
    ensure!(content.len() as u64 <= LARGEST_PICKLE, too_large());
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    torch_snapshot::read(&content, &name).map(Some)
}
