//! A core's headers and notes, as Linux and gdb write them for x86-64.

use crate::target::memory::{word, words};
use anyhow::{Result, bail, ensure};
use libc::user_regs_struct as Registers;
use std::ffi::{CStr, OsStr};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub const NO_CORE: &str =
    "it is not a core dump\nGive an ELF core, plain or packed with zstd, lz4, xz or gzip, or an apport report.";
const STATUS: u32 = 1;
const PROCESS: u32 = 3;
const AUXILIARY: u32 = 6;
const FILES: u32 = 0x4649_4c45;

/// In `elf_prstatus`.
mod status {
    pub const SIGNAL: usize = 12;
    pub const TID: usize = 32;
    pub const REGISTERS: usize = 112;
    pub const SIZE: usize = 336;
}

/// In `elf_prpsinfo`.
mod process {
    use std::ops::Range;
    pub const PID: usize = 24;
    pub const PARENT: usize = 28;
    pub const NAME: Range<usize> = 40..56;
    pub const ARGUMENTS: Range<usize> = 56..136;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Notes {
    pub pid: i32,
    pub parent: i32,
    pub name: String,
    /// Cut off at 80 bytes.
    pub arguments: String,
    pub signal: i32,
    /// The one that took the signal comes first.
    pub threads: Vec<(u32, [u64; 27])>,
    pub auxiliary: Vec<u64>,
    /// Each mapping of a file, with its offset there.
    pub files: Vec<(Range<u64>, u64, PathBuf)>,
}

pub fn check_header(header: &[u8]) -> Result<()> {
    ensure!(header.len() >= 64 && header.starts_with(b"\x7fELF"), NO_CORE);
    let half = |at: usize| {
        (if header[5] == 2 { u16::from_be_bytes } else { u16::from_le_bytes })([header[at], header[at + 1]])
    };
    let architecture = match (half(16), half(18), header[4]) {
        (4, 62, 2) => return Ok(()),
        (4, 3 | 62, _) => "32-bit x86",
        (4, 183, _) => "ARM64",
        (4, ..) => "another architecture",
        _ => bail!("it is a program or a library, not a core dump\nGive the core, and this file with --exe."),
    };
    bail!(
        "it is a core from {architecture}\nmemattach reads only those of 64-bit x86-64 programs; open this one with gdb."
    )
}

macro_rules! register_order {
    ($($name:ident)*) => {
        pub fn registers([$($name),*]: [u64; 27]) -> Registers {
            Registers { $($name),* }
        }

        pub fn register_words(Registers { $($name),* }: Registers) -> [u64; 27] {
            [$($name),*]
        }
    };
}
register_order!(r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss fs_base gs_base ds es fs gs);

impl Notes {
    /// Takes in one segment of notes, as far as it makes sense.
    pub fn add(&mut self, mut bytes: &[u8]) {
        let half = |bytes: &[u8], at: usize| {
            bytes.get(at..).and_then(|rest| rest.first_chunk()).map_or(0, |it| u32::from_le_bytes(*it))
        };
        while bytes.len() >= 12 {
            let start = 12 + (half(bytes, 0) as usize).next_multiple_of(4);
            let Some(body) = bytes.get(start..start + half(bytes, 4) as usize) else { return };
            let text = |range: Range<usize>| {
                let field = &body[range];
                String::from_utf8_lossy(CStr::from_bytes_until_nul(field).map_or(field, CStr::to_bytes))
                    .trim_end()
                    .to_owned()
            };
            match half(bytes, 8) {
                _ if !bytes[12..].starts_with(b"CORE") => {}
                STATUS if body.len() >= status::SIZE => {
                    let registers = std::array::from_fn(|index| word(body, (status::REGISTERS + 8 * index) as u64));
                    self.signal = if self.threads.is_empty() { body[status::SIGNAL].into() } else { self.signal };
                    self.threads.push((half(body, status::TID), registers));
                }
                PROCESS if body.len() >= process::ARGUMENTS.end => {
                    (self.pid, self.parent) = (half(body, process::PID) as i32, half(body, process::PARENT) as i32);
                    (self.name, self.arguments) = (text(process::NAME), text(process::ARGUMENTS));
                }
                AUXILIARY => self.auxiliary = words(body).collect(),
                FILES => self.files = files(body),
                _ => {}
            }
            bytes = bytes.get(start + body.len().next_multiple_of(4)..).unwrap_or_default();
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let of_words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
        let filled = |size: usize, fields: &[(usize, &[u8])]| {
            let mut body = vec![0; size];
            fields.iter().for_each(|(at, bytes)| body[*at..][..bytes.len()].copy_from_slice(bytes));
            body
        };
        let cut = |text: &str, room: Range<usize>| text.bytes().take(room.len() - 1).collect::<Vec<u8>>();
        let mut notes = vec![(
            PROCESS,
            filled(
                process::ARGUMENTS.end,
                &[
                    (process::PID, &self.pid.to_le_bytes()),
                    (process::PARENT, &self.parent.to_le_bytes()),
                    (process::NAME.start, &cut(&self.name, process::NAME)),
                    (process::ARGUMENTS.start, &cut(&self.arguments, process::ARGUMENTS)),
                ],
            ),
        )];
        for (tid, registers) in &self.threads {
            notes.push((
                STATUS,
                filled(status::SIZE, &[(status::TID, &tid.to_le_bytes()), (status::REGISTERS, &of_words(registers))]),
            ));
        }
        let places = self.files.iter().flat_map(|(range, offset, _)| [range.start, range.end, *offset]);
        let mut files = of_words(&[self.files.len() as u64, 1].into_iter().chain(places).collect::<Vec<_>>());
        files.extend(self.files.iter().flat_map(|(.., path)| [path.as_os_str().as_bytes(), &[0]].concat()));
        notes.extend([(AUXILIARY, of_words(&self.auxiliary)), (FILES, files)]);
        let note = |(kind, body): (u32, Vec<u8>)| {
            let (header, padding) =
                ([5, body.len() as u32, kind].map(u32::to_le_bytes), body.len().next_multiple_of(4) - body.len());
            [header.as_flattened(), b"CORE\0\0\0\0", &body, &[0; 3][..padding]].concat()
        };
        notes.into_iter().flat_map(note).collect()
    }
}

fn files(body: &[u8]) -> Vec<(Range<u64>, u64, PathBuf)> {
    let (count, unit) = (word(body, 0).min(body.len() as u64 / 24), word(body, 8));
    let paths = body.get(16 + 24 * count as usize..).unwrap_or_default().split(|&byte| byte == 0);
    let entry = |(at, path): (u64, &[u8])| {
        let path = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path));
        (word(body, at)..word(body, at + 8), word(body, at + 16).saturating_mul(unit), path.into())
    };
    (0..count).map(|index| 16 + 24 * index).zip(paths).map(entry).collect()
}
