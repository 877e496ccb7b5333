//! A core dump, read as the process that it was.

mod apport;
mod dump;
mod headers;
mod notes;
mod omissions;
mod originals;
mod ownership;
mod save;
mod unpack;

pub use omissions::Omissions;
pub use save::save;

use super::modules::elf::{self, Elf};
use super::modules::files::Files;
use super::modules::owner::{FileUser, NOBODY};
use super::pages::footprint::Footprint;
use super::procfs::environment::variable;
use super::procfs::maps::{self, Mapping};
use super::subject::auxiliary_entry;
use super::{Memory, Subject};
use crate::arch::{PageSize, Platform, ThreadState};
use anyhow::{Context, Result, ensure};
use dump::{Dump, DumpedSegment};
use headers::Headers;
use notes::Notes;
use object::LittleEndian as Le;
use object::elf::{PF_W, PF_X, PT_LOAD, PT_NOTE};
use object::read::elf::ProgramHeader;
use originals::Original;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

const LARGEST_NOTES: u64 = 256 << 20;

pub struct Core {
    dump: Dump,
    platform: Platform,
    pub notes: Notes,
    pub mappings: Vec<Mapping>,
    pub command: Vec<String>,
    environment: Vec<String>,
    /// A mapping's made-up inode is its file's index here, plus one.
    originals: Vec<Original>,
    files: Files,
    damage: Option<String>,
}

impl Core {
    /// `root` stands for the root folder of the core's machine. Its files are read as `user`, or as the core's owner.
    pub fn open(file: File, executable: Option<&Path>, root: &Path, user: Option<u32>) -> Result<Self> {
        let user = user.or(ownership::user_of(&file)?);
        let (mut file, damage) = unpack::unpack(file)?;
        file.rewind()?;
        let length = file.metadata()?.len();
        let Headers { architecture, pointer_width, segments: headers, .. } =
            Headers::read(&mut BufReader::new(&file))?.0;
        let mut notes = Notes::default();
        for (offset, size) in headers.iter().filter(|it| it.p_type(Le) == PT_NOTE).take(4).map(|it| it.file_range(Le)) {
            notes.add(architecture, &file.read_up_to(offset, size.min(LARGEST_NOTES).min(length) as usize));
        }
        let page_size = notes.page_size();
        let platform = Platform { architecture, pointer_width, page_size };
        let (segments, mappings) = memory_segments(&headers, page_size, length);
        ensure!(
            segments.iter().any(|it| it.stored > 0),
            "it is cut off before any of the process's memory\nRaise the limit on cores (ulimit -c unlimited), and dump it again."
        );
        let dump = Dump { file, segments };
        let (command, environment) = dump
            .start_of_process(&notes.auxiliary)
            .unwrap_or_else(|| (notes.arguments.split(' ').map(Into::into).collect(), Vec::new()));
        let folder = variable(&environment, "PWD").unwrap_or("/".into());
        let owner = FileUser::with_groups(user.or(notes.user).unwrap_or(NOBODY));
        let files = Files::below(root, folder.into(), owner)
            .with_context(|| format!("cannot open {}\nGive --sysroot a folder.", root.display()))?;
        let mut core = Self {
            dump,
            platform,
            notes,
            mappings: Vec::new(),
            command,
            environment,
            originals: Vec::new(),
            files,
            damage,
        };
        core.place_files(mappings, executable);
        Ok(core)
    }

    /// Completes the mappings with the files that the notes name.
    fn place_files(&mut self, mut mappings: BTreeMap<u64, Mapping>, executable: Option<&Path>) {
        let entry = self.auxiliary(libc::AT_ENTRY).unwrap_or(0);
        let mut indices = BTreeMap::<&PathBuf, usize>::new();
        for (range, offset, path) in &self.notes.files {
            if !is_plausible(range, self.platform.page_size) {
                continue;
            }
            let index = *indices.entry(path).or_insert(self.originals.len());
            if index == self.originals.len() {
                self.originals.push(Original::new(path.clone()));
            }
            let original = &mut self.originals[index];
            if *offset == 0 && original.base.is_none() {
                original.base = Some(range.start);
                original.head = self.dump.read_up_to(range.start, elf::HEAD_SIZE as usize);
            }
            if range.contains(&entry) {
                original.substitute = executable.map(Into::into);
            }
            let mapping = mappings.entry(range.start).or_default();
            mapping.range = range.clone();
            mapping.offset = *offset;
            mapping.inode = index as u64 + 1;
            mapping.path = path.clone();
        }
        if let Some(vdso) = self.auxiliary(libc::AT_SYSINFO_EHDR).and_then(|at| mappings.get_mut(&at)) {
            vdso.path = "[vdso]".into();
        }
        for mut mapping in mappings.into_values() {
            // gdb writes no header for what it leaves out, and so no flags.
            mapping.executable |=
                self.dump.segment_at(mapping.range.start).is_none() && self.is_code(&mapping) == Some(true);
            if self.mappings.last().is_none_or(|last| last.range.end <= mapping.range.start) {
                self.mappings.push(mapping);
            }
        }
    }

    fn original(&self, mapping: &Mapping) -> Option<&Original> {
        self.originals.get(mapping.inode.checked_sub(1)? as usize)
    }

    fn is_code(&self, mapping: &Mapping) -> Option<bool> {
        let original = self.original(mapping)?;
        let headers = elf::program_headers(if original.head.is_empty() {
            original.elf(&self.files)?.bytes()
        } else {
            &original.head
        })?;
        let mut loads = headers.iter().filter(|header| header.p_type(Le) == PT_LOAD).peekable();
        let page_size = self.platform.page_size;
        let linked = mapping
            .range
            .start
            .wrapping_sub(original.base?)
            .wrapping_add(page_size.round_down(loads.peek()?.p_vaddr(Le)));
        let pages = |header: &elf::ElfSegment| {
            page_size.round_down(header.p_vaddr(Le))..header.p_vaddr(Le).saturating_add(header.p_memsz(Le))
        };
        Some(loads.any(|header| header.p_flags(Le).contains(PF_X) && pages(header).contains(&linked)))
    }

    /// Each thread's ID and state. The one that took the signal comes first.
    pub fn threads(&self) -> impl Iterator<Item = (u32, ThreadState)> {
        self.notes.threads.iter().map(|(tid, registers)| (*tid, registers.state()))
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        variable(&self.environment, name)
    }

    /// Stops at the end of a mapping.
    fn read_stretch(&self, at: u64, into: &mut [u8]) -> usize {
        if self.dump.segment_at(at).is_some_and(|segment| at - segment.range.start < segment.dumped) {
            return self.dump.read_some(at, into);
        }
        let stored = |mapping: &Mapping| {
            let bytes = self.original(mapping)?.elf(&self.files)?.bytes();
            let rest = bytes.get(mapping.offset.checked_add(at - mapping.range.start)? as usize..)?;
            Some(&rest[..rest.len().min(into.len()).min((mapping.range.end - at) as usize)])
        };
        let bytes = maps::find(&self.mappings, at).and_then(stored).unwrap_or_default();
        into[..bytes.len()].copy_from_slice(bytes);
        bytes.len()
    }
}

/// The dumped memory in address order, and a mapping for each segment by its start. `length` is that of the file.
fn memory_segments(
    headers: &[elf::ElfSegment],
    page_size: PageSize,
    length: u64,
) -> (Vec<DumpedSegment>, BTreeMap<u64, Mapping>) {
    let mut segments = Vec::<DumpedSegment>::new();
    let mut mappings = BTreeMap::new();
    let mut loads: Vec<_> = headers.iter().filter(|header| header.p_type(Le) == PT_LOAD).collect();
    loads.sort_by_key(|header| header.p_vaddr(Le));
    for header in loads {
        let range = header.p_vaddr(Le)..header.p_vaddr(Le).saturating_add(header.p_memsz(Le));
        if !is_plausible(&range, page_size) || segments.last().is_some_and(|last| last.range.end > range.start) {
            continue;
        }
        let flags = header.p_flags(Le);
        let mapping = Mapping {
            range: range.clone(),
            writable: flags.contains(PF_W),
            executable: flags.contains(PF_X),
            ..Mapping::default()
        };
        mappings.insert(range.start, mapping);
        let (offset, size_in_file) = header.file_range(Le);
        let dumped = size_in_file.min(range.end - range.start);
        segments.push(DumpedSegment { range, offset, dumped, stored: dumped.min(length.saturating_sub(offset)) });
    }
    (segments, mappings)
}

fn is_plausible(range: &Range<u64>, page_size: PageSize) -> bool {
    !range.is_empty() && range.end < 1 << 57 && page_size.is_aligned(range.start) && page_size.is_aligned(range.end)
}

impl Subject for Core {
    fn read(&self, at: u64, into: &mut [u8]) -> usize {
        super::memory::read_in_stretches(self.platform.architecture.untagged(at), into, |at, into| {
            self.read_stretch(at, into)
        })
    }

    fn platform(&self) -> Platform {
        self.platform
    }

    fn files(&self) -> &Files {
        &self.files
    }

    fn auxiliary(&self, key: u64) -> Option<u64> {
        auxiliary_entry(&self.notes.auxiliary, key)
    }

    fn open_module(&self, _: &Path, code: &Mapping, _: &[u8]) -> Option<Arc<Elf>> {
        self.original(code)?.elf(&self.files).cloned()
    }

    fn footprint(&self) -> io::Result<Footprint> {
        let present = self.dump.written(self.platform.page_size);
        let mappings = self.mappings.clone();
        let private = mappings.iter().filter(|it| it.is_anonymous() || (it.writable && !it.is_shared_memory()));
        let anonymous = private.flat_map(|mapping| present.within(mapping.range.clone())).collect();
        Ok(Footprint { mappings, present, anonymous, ..Footprint::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::{Architecture, ThreadRegisters};
    use crate::remote::modules::Modules;
    use crate::testing::damage;
    use proptest::prelude::*;
    use std::os::unix::fs::FileExt;

    const PAGE: u64 = 4096;

    pub fn platform(page_size: u64) -> Platform {
        Platform { architecture: Architecture::HOST, pointer_width: 8, page_size: PageSize::new(page_size).unwrap() }
    }

    fn notes() -> Notes {
        let (files, auxiliary) = (
            vec![(0x10000..0x11000, 0, crate::testing::libc_path())],
            vec![libc::AT_RANDOM, 0x20800, libc::AT_ENTRY, 0x10010],
        );
        Notes {
            pid: 7,
            parent: 1,
            user: Some(1000),
            name: "job".into(),
            arguments: "job -v".into(),
            signal: 0,
            threads: vec![(7, ThreadRegisters::partly_known(0x10010, 0x20400, 0x20400).for_core())],
            auxiliary,
            files,
            withheld: Some(3),
        }
    }

    fn small_core() -> Vec<u8> {
        let mapping =
            |range, executable: bool| Mapping { range, writable: !executable, executable, ..Mapping::default() };
        let mut core: Vec<u8> = save::outline(
            platform(PAGE),
            &notes(),
            &[(mapping(0x10000..0x11000, true), PAGE), (mapping(0x20000..0x21000, false), PAGE)],
        );
        core.extend(&crate::testing::libc_bytes()[..2 * PAGE as usize]);
        core
    }

    fn open(bytes: &[u8]) -> Result<Core> {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(bytes, 0).unwrap();
        Core::open(file, None, Path::new("/"), None)
    }

    #[test]
    fn what_is_saved_is_read_back() {
        let core = open(&small_core()).unwrap();
        assert_eq!((&core.notes, core.footprint().unwrap().present.total()), (&notes(), 2 * PAGE));
    }

    #[test]
    fn pages_have_the_size_that_the_core_names() {
        for page in [4 << 10, 16 << 10, 64 << 10] {
            let notes = Notes { auxiliary: vec![libc::AT_PAGESZ, page], ..Notes::default() };
            let mapping = Mapping { range: 0x10_0000..0x10_0000 + 4 * page, writable: true, ..Mapping::default() };
            let mut content = vec![0; 4 * page as usize];
            content[3 * page as usize - 1] = 1;
            let outline = save::outline(platform(page), &notes, &[(mapping, 4 * page)]);
            let core = open(&[outline, content].concat()).unwrap();
            assert_eq!(core.platform(), platform(page));
            let present = core.footprint().unwrap().present;
            assert_eq!(
                (present.run_at(0x10_0000 + 2 * page).map(|run| run.start), present.total()),
                (Some(0x10_0000 + 2 * page), page)
            );
        }
    }

    #[test]
    fn a_cut_core_says_which_mappings_it_has_lost() {
        let part =
            |range: Range<u64>| (Mapping { range: range.clone(), ..Mapping::default() }, range.end - range.start);
        let (large, small) = (part(0x10000..0x18000), part(0x20000..0x21000));
        for (parts, lost) in
            [([large.clone(), small.clone()], "highest addresses"), ([small, large], "largest mappings")]
        {
            let core = open(&[save::outline(platform(PAGE), &notes(), &parts), vec![1; 0x3000]].concat()).unwrap();
            let omissions = Omissions::of(&core);
            assert!(omissions.warnings[0].contains(lost) && !omissions.blind_spots.is_empty());
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_damaged_core_is_refused_or_accounted_within_its_size(bytes in damage(small_core(), 20..1000), cut in 0..6000usize) {
            if let Ok(core) = open(&bytes[..bytes.len() - cut]) {
                let (mappings, _) = (core.mappings.clone(), Omissions::of(&core));
                let (account, _) = crate::heap::take_account(&Modules::new(Arc::new(core), &mappings), None, &Default::default(), None, false, &|| false).unwrap();
                prop_assert!(account.total() <= 2 * bytes.len() as u64);
            }
        }
    }
}
