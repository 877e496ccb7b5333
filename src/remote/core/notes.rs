//! A core's notes, as Linux and gdb write them for a 64-bit program.

use crate::arch::{Architecture, CoreRegisters, PageSize};
use crate::remote::memory::{word, words};
use crate::remote::modules::owner::NOBODY;
use crate::remote::subject::auxiliary_entry;
use object::elf::{self, FileHeader64, NoteHeader64, NoteType};
use object::read::elf::NoteIterator;
use object::{LittleEndian as Le, U32};
use std::ffi::{CStr, OsStr};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub const ALIGNMENT: usize = 4;
/// The name and the type of our own note, which holds `Notes::withheld`.
const OURS: &[u8] = b"memattach";
const WITHHELD: NoteType = NoteType(0x4d41_0001);

/// In `elf_prstatus`.
mod status {
    pub const SIGNAL: usize = 12;
    pub const TID: usize = 32;
    pub const REGISTERS: usize = 112;
    /// `pr_fpvalid` and padding, which follow the registers.
    pub const TAIL: usize = 8;
}

/// In `elf_prpsinfo`.
mod process {
    use std::ops::Range;
    pub const USER: usize = 16;
    pub const PID: usize = 24;
    pub const PARENT: usize = 28;
    pub const NAME: Range<usize> = 40..56;
    pub const ARGUMENTS: Range<usize> = 56..136;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Notes {
    pub pid: i32,
    pub parent: i32,
    /// What the core claims, which need not be true.
    pub user: Option<u32>,
    pub name: String,
    /// Cut off at 80 bytes.
    pub arguments: String,
    pub signal: i32,
    /// The one that took the signal comes first.
    pub threads: Vec<(u32, CoreRegisters)>,
    pub auxiliary: Vec<u64>,
    /// Each mapping of a file, with its offset there.
    pub files: Vec<(Range<u64>, u64, PathBuf)>,
    /// The resident bytes that were left out for `MADV_DONTDUMP`. Only our own cores tell.
    pub withheld: Option<u64>,
}

impl Notes {
    /// Takes in one segment of notes, as far as it makes sense.
    pub fn add(&mut self, architecture: Architecture, bytes: &[u8]) {
        let Ok(notes) = NoteIterator::<FileHeader64<Le>>::new(Le, ALIGNMENT as u64, bytes) else { return };
        for note in notes.map_while(Result::ok) {
            let body = note.desc();
            let half = |at: usize| word(body, at as u64) as u32;
            let text = |range: Range<usize>| {
                let field = &body[range];
                String::from_utf8_lossy(CStr::from_bytes_until_nul(field).map_or(field, CStr::to_bytes))
                    .trim_end()
                    .to_owned()
            };
            match (note.name(), note.n_type(Le)) {
                (elf::ELF_NOTE_CORE, elf::NT_PRSTATUS) => {
                    let stored =
                        body.get(status::REGISTERS..body.len().saturating_sub(status::TAIL)).unwrap_or_default();
                    let Some(registers) = CoreRegisters::parse(architecture, stored) else { continue };
                    if self.threads.is_empty() {
                        self.signal = body[status::SIGNAL].into();
                    }
                    self.threads.push((half(status::TID), registers));
                }
                (elf::ELF_NOTE_CORE, elf::NT_PRPSINFO) if body.len() >= process::ARGUMENTS.end => {
                    self.pid = half(process::PID) as i32;
                    self.parent = half(process::PARENT) as i32;
                    self.user = Some(half(process::USER));
                    self.name = text(process::NAME);
                    self.arguments = text(process::ARGUMENTS);
                }
                (elf::ELF_NOTE_CORE, elf::NT_AUXV) => self.auxiliary = words(body).collect(),
                (elf::ELF_NOTE_CORE, elf::NT_FILE) => self.files = files(body),
                (elf::ELF_NOTE_LINUX, kind) => {
                    if let Some((_, registers)) = self.threads.last_mut() {
                        registers.add_note(kind, body);
                    }
                }
                (OURS, WITHHELD) => self.withheld = Some(word(body, 0)),
                _ => {}
            }
        }
    }

    /// Where the notes do not tell, the smallest size is assumed, since no mapping is misaligned for that.
    pub fn page_size(&self) -> PageSize {
        auxiliary_entry(&self.auxiliary, libc::AT_PAGESZ).and_then(PageSize::new).unwrap_or(PageSize::SMALLEST)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let of_words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
        let filled = |size: usize, fields: &[(usize, &[u8])]| {
            let mut body = vec![0; size];
            for (at, bytes) in fields {
                body[*at..][..bytes.len()].copy_from_slice(bytes);
            }
            body
        };
        let cut = |text: &str, room: Range<usize>| text.bytes().take(room.len() - 1).collect::<Vec<u8>>();
        let mut bytes = Vec::new();
        let identity = filled(
            process::ARGUMENTS.end,
            &[
                (process::USER, &self.user.unwrap_or(NOBODY).to_le_bytes()),
                (process::PID, &self.pid.to_le_bytes()),
                (process::PARENT, &self.parent.to_le_bytes()),
                (process::NAME.start, &cut(&self.name, process::NAME)),
                (process::ARGUMENTS.start, &cut(&self.arguments, process::ARGUMENTS)),
            ],
        );
        append_note(&mut bytes, elf::ELF_NOTE_CORE, elf::NT_PRPSINFO, &identity);
        for (tid, registers) in &self.threads {
            let general = registers.to_bytes();
            let size = status::REGISTERS + general.len() + status::TAIL;
            let body = filled(size, &[(status::TID, &tid.to_le_bytes()), (status::REGISTERS, &general)]);
            append_note(&mut bytes, elf::ELF_NOTE_CORE, elf::NT_PRSTATUS, &body);
            if let Some((kind, body)) = registers.further_note() {
                append_note(&mut bytes, elf::ELF_NOTE_LINUX, kind, &body);
            }
        }
        let places = self.files.iter().flat_map(|(range, offset, _)| [range.start, range.end, *offset]);
        let mut files = of_words(&[self.files.len() as u64, 1].into_iter().chain(places).collect::<Vec<_>>());
        files.extend(self.files.iter().flat_map(|(.., path)| [path.as_os_str().as_bytes(), &[0]].concat()));
        append_note(&mut bytes, elf::ELF_NOTE_CORE, elf::NT_AUXV, &of_words(&self.auxiliary));
        append_note(&mut bytes, elf::ELF_NOTE_CORE, elf::NT_FILE, &files);
        if let Some(withheld) = self.withheld {
            append_note(&mut bytes, OURS, WITHHELD, &withheld.to_le_bytes());
        }
        bytes
    }
}

fn append_note(bytes: &mut Vec<u8>, name: &[u8], kind: NoteType, body: &[u8]) {
    let name = [name, &[0]].concat();
    let header = NoteHeader64 {
        n_namesz: U32::new(Le, name.len() as u32),
        n_descsz: U32::new(Le, body.len() as u32),
        n_type: U32::new(Le, kind),
    };
    for part in [object::bytes_of(&header), &name, body] {
        bytes.extend(part);
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    }
}

/// In the order of their addresses, which is not the note's with `kernel.core_sort_vma`.
fn files(body: &[u8]) -> Vec<(Range<u64>, u64, PathBuf)> {
    let count = word(body, 0).min(body.len() as u64 / 24);
    let unit = word(body, 8);
    let paths = body.get(16 + 24 * count as usize..).unwrap_or_default().split(|&byte| byte == 0);
    let entry = |(at, path): (u64, &[u8])| {
        let path = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path));
        (word(body, at)..word(body, at + 8), word(body, at + 16).saturating_mul(unit), path.into())
    };
    let mut files: Vec<_> = (0..count).map(|index| 16 + 24 * index).zip(paths).map(entry).collect();
    files.sort_by_key(|(range, ..)| range.start);
    files
}
