//! Turns whatever holds a core into a file that can be read at any place. Its kind is told by its content.

use crate::target::PAGE;
use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::unix::fs::FileExt;

const START: u64 = 64;
/// An apport report holds a compressed core, and may be compressed itself.
const MOST_LAYERS: usize = 4;
const LONGEST_LINE: u64 = 64 << 20;
const STEP: u64 = 1 << 20;
const ZSTD_WINDOW_BITS: u32 = 31;

type Stream = Box<dyn Read>;

/// Also returns a warning, if the packing is damaged part-way.
pub fn unpack(file: File) -> Result<(File, Option<String>)> {
    let mut magic = [0; 4];
    if file.metadata()?.is_file() && file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"\x7fELF" {
        return Ok((file, None));
    }
    let stream = peel(Box::new(file))?;
    let folder = std::env::temp_dir();
    let failed =
        || format!("cannot unpack it into {}\nSet TMPDIR to a folder with room for the core.", folder.display());
    let copy = tempfile::tempfile_in(&folder).with_context(failed)?;
    let damage = copy_sparsely(stream, &copy).with_context(failed)?;
    Ok((copy, damage.map(|error| format!("The packed file is cut off or damaged ({error})."))))
}

/// The core itself. Anything else is refused after its first bytes.
fn peel(mut stream: Stream) -> Result<Stream> {
    for _ in 0..MOST_LAYERS {
        let mut start = Vec::new();
        stream.by_ref().take(START).read_to_end(&mut start).context("it is damaged from its start")?;
        let whole = BufReader::new(Cursor::new(start.clone()).chain(stream));
        stream = match start[..] {
            [0x7f, b'E', b'L', b'F', ..] => {
                return super::notes::check_header(&start).map(|()| Box::new(whole) as Stream);
            }
            [0x28, 0xb5, 0x2f, 0xfd, ..] => {
                let mut decoder = zstd::Decoder::with_buffer(whole)?;
                decoder.window_log_max(ZSTD_WINDOW_BITS)?;
                Box::new(decoder)
            }
            [0x04, 0x22, 0x4d, 0x18, ..] => Box::new(lz4_flex::frame::FrameDecoder::new(whole)),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(whole, true)),
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
            [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => Box::new(flate2::bufread::ZlibDecoder::new(whole)),
            _ if start.starts_with(b"ProblemType: ") => Box::new(Apport::open(whole)?),
            _ => break,
        };
    }
    bail!(super::notes::NO_CORE)
}

/// The inner error is the stream's, and what came before it has been copied.
fn copy_sparsely(mut stream: Stream, file: &File) -> io::Result<Option<io::Error>> {
    let (mut length, mut bytes) = (0, Vec::new());
    loop {
        bytes.clear();
        let outcome = stream.by_ref().take(STEP).read_to_end(&mut bytes);
        let pages: Vec<&[u8]> = bytes.chunks(PAGE as usize).collect();
        let mut at = 0;
        for run in pages.chunk_by(|a, b| is_empty(a) == is_empty(b)) {
            let size: usize = run.iter().map(|page| page.len()).sum();
            if !is_empty(run[0]) {
                file.write_all_at(&bytes[at..at + size], length + at as u64)?;
            }
            at += size;
        }
        length += bytes.len() as u64;
        if outcome.is_err() || bytes.is_empty() {
            return file.set_len(length).map(|()| outcome.err());
        }
    }
}

pub fn is_empty(page: &[u8]) -> bool {
    page == &[0; PAGE as usize][..page.len()]
}

/// The `CoreDump` field of Ubuntu's crash report: indented lines, each of them base64 by itself.
struct Apport<R> {
    report: R,
    decoded: Cursor<Vec<u8>>,
    has_ended: bool,
}

impl<R: BufRead> Apport<R> {
    fn open(report: R) -> Result<Self> {
        let mut this = Self { report, decoded: Cursor::default(), has_ended: false };
        loop {
            match this.line()? {
                line if line.trim_ascii_end() == b"CoreDump: base64" => return Ok(this),
                line if line.is_empty() => {
                    bail!("it is an apport report without a core\nGive the report of a crash, before it was sent.")
                }
                _ => {}
            }
        }
    }

    fn line(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        self.report.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).map(|_| line)
    }
}

impl<R: BufRead> Read for Apport<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while !self.has_ended && self.decoded.fill_buf()?.is_empty() {
            match self.line()?.strip_prefix(b" ") {
                Some(text) => {
                    self.decoded = Cursor::new(BASE64_STANDARD.decode(text.trim_ascii()).map_err(io::Error::other)?)
                }
                None => self.has_ended = true,
            }
        }
        self.decoded.read(into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::damage;
    use proptest::prelude::*;

    fn core() -> Vec<u8> {
        [super::super::save::header(0), vec![7; 3000]].concat()
    }

    fn report() -> Vec<u8> {
        let packed = zstd::bulk::compress(&core(), 1).unwrap();
        let lines: String = packed.chunks(10).map(|part| format!(" {}\n", BASE64_STANDARD.encode(part))).collect();
        format!("ProblemType: Crash\nCoreDump: base64\n{lines}Next: field\n").into_bytes()
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_damaged_report_is_refused_or_gives_a_core(bytes in damage(report(), 0..report().len())) {
            let unpacked = |bytes| {
                let mut core = Vec::new();
                let _ = peel(Box::new(Cursor::new(bytes))).ok()?.take(STEP).read_to_end(&mut core);
                Some(core)
            };
            prop_assert_eq!(unpacked(report()), Some(core()));
            prop_assert!(unpacked(bytes).is_none_or(|core| core.starts_with(b"\x7fELF")));
        }
    }
}
