//! The executable and libraries that a process has loaded, and the files behind them.

pub mod elf;
pub mod files;
pub mod owner;
pub mod packages;
mod rebuild;

use super::procfs::maps::Mapping;
use super::{Memory, Subject};
use crate::arch::{Architecture, PageSize, Platform};
use elf::{Elf, HEAD_SIZE, Symbol};
use object::LittleEndian as Le;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

/// One load of one ELF file. The file is opened on first use.
pub struct Module {
    /// Unique among all modules of a target, also after this one is unloaded.
    pub id: u32,
    /// As the target would name it.
    pub path: PathBuf,
    /// From the first executable byte to the last.
    pub code: Range<u64>,
    first_code: Mapping,
    /// Where the start of the file is mapped.
    pub base: u64,
    /// Set once a search of its symbols has found none, since that search is slow.
    pub lacks_allocator: AtomicBool,
    subject: Arc<dyn Subject>,
    image: OnceLock<Option<Image>>,
}

pub struct Image {
    pub elf: Arc<Elf>,
    /// Added to a linked address, it gives the address in the process.
    pub bias: u64,
}

impl Module {
    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn architecture(&self) -> Architecture {
        self.subject.platform().architecture
    }

    pub fn image(&self) -> Option<&Image> {
        let load = || {
            let elf = self.open_file().or_else(|| self.copy_from_memory().map(Arc::new))?;
            let linked = elf.code_address(self.first_code.offset, self.subject.platform().page_size)?;
            let bias = self.first_code.range.start.wrapping_sub(linked);
            Some(Image { elf, bias })
        };
        self.image.get_or_init(load).as_ref()
    }

    /// An exported symbol, at its address in the process.
    pub fn export(&self, name: &str) -> Option<Symbol> {
        self.image().and_then(|image| Some(image.place(image.elf.export(name)?)))
    }

    /// Any symbol. This scans the whole table, so keep it for the few modules where a symbol may be local.
    pub fn symbol(&self, name: &str) -> Option<Symbol> {
        self.export(name)
            .or_else(|| self.image().and_then(|image| Some(image.place(image.elf.symbol_table().find(name)?))))
    }

    /// The first symbol of its full table whose name is wanted.
    pub fn symbol_like(&self, is_wanted: impl Fn(&str) -> bool) -> Option<Symbol> {
        let image = self.image()?;
        let table = image.elf.symbol_table();
        let entry = table.symbols.iter().find(|entry| std::str::from_utf8(table.name(entry)).is_ok_and(&is_wanted))?;
        Some(image.place(Symbol { address: entry.st_value.get(Le), size: entry.st_size.get(Le) }))
    }

    /// The offsets of thread-local variables in each thread's block for this module. This scans the whole table.
    pub fn thread_locals_like(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<u64> {
        let Some(image) = self.image() else { return Vec::new() };
        let table = image.elf.symbol_table();
        let variables = table.symbols.iter().filter(|entry| entry.st_type() == object::elf::STT_TLS);
        variables
            .filter(|entry| std::str::from_utf8(table.name(entry)).is_ok_and(&is_wanted))
            .map(|it| it.st_value.get(Le))
            .collect()
    }

    /// The mangled name of the function that starts at this address. This scans the whole table.
    pub fn name_of_function(&self, address: u64) -> Option<&[u8]> {
        let image = self.image()?;
        let table = image.elf.symbol_table();
        table
            .functions()
            .find(|entry| entry.st_value.get(Le) == address.wrapping_sub(image.bias))
            .map(|it| table.name(it))
    }

    /// Where its variables are in the process.
    pub fn data_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let placed =
            |image: &Image, range: Range<u64>| range.start.wrapping_add(image.bias)..range.end.wrapping_add(image.bias);
        self.image().into_iter().flat_map(move |image| image.elf.data_ranges().map(move |range| placed(image, range)))
    }

    /// Identifies the file, across processes too.
    pub fn file_key(&self) -> ((u32, u32), u64, PathBuf) {
        (self.first_code.device, self.first_code.inode, self.path.clone())
    }

    pub fn is_behind(&self, mapping: &Mapping) -> bool {
        (mapping.device, mapping.inode) == (self.first_code.device, self.first_code.inode)
    }

    fn open_file(&self) -> Option<Arc<Elf>> {
        if self.first_code.inode == 0 {
            return None;
        }
        // The first page holds the build ID, so a file that was replaced on disk differs there.
        let loaded = self.subject.read_up_to(self.base, HEAD_SIZE as usize / 2);
        self.subject.open_module(&self.path, &self.first_code, &loaded)
    }

    fn copy_from_memory(&self) -> Option<Elf> {
        if self.first_code.is_named("[vdso]") {
            return Elf::parse(self.subject.read_vec(self.base, (self.code.end - self.base) as usize).ok()?, 0);
        }
        rebuild::from_memory(&self.subject, self.base)
    }
}

impl Image {
    pub fn place(&self, symbol: Symbol) -> Symbol {
        Symbol { address: symbol.address.wrapping_add(self.bias), ..symbol }
    }
}

/// The modules loaded at one instant, in address order.
#[derive(Clone)]
pub struct Modules {
    pub subject: Arc<dyn Subject>,
    /// A copy of the subject's, which is cheaper to reach.
    platform: Platform,
    list: Vec<Arc<Module>>,
    next_id: u32,
}

impl Modules {
    pub fn new(subject: Arc<dyn Subject>, mappings: &[Mapping]) -> Self {
        Self { platform: subject.platform(), subject, list: Vec::new(), next_id: 0 }.updated(mappings)
    }

    pub fn architecture(&self) -> Architecture {
        self.platform.architecture
    }

    pub fn page_size(&self) -> PageSize {
        self.platform.page_size
    }

    /// Modules that are still loaded stay the same objects, and keep their open files.
    pub fn updated(&self, mappings: &[Mapping]) -> Self {
        let mut bases = FxHashMap::default();
        let mut found: Vec<(u64, &Mapping, u64)> = Vec::new();
        for mapping in mappings.iter().filter(|mapping| mapping.inode != 0 || mapping.is_named("[vdso]")) {
            let file = (mapping.device, mapping.inode);
            // lld packs a small file's segments into its first page, so code too can have offset 0.
            let continues = bases.get(&file).is_some_and(|&(_, end)| end == mapping.range.start) && mapping.executable;
            if mapping.offset == 0 && !continues {
                bases.insert(file, (mapping.range.start, mapping.range.end));
            }
            // Code in a memory file may be mapped without the file's start.
            let own_start = mapping.is_shared_memory().then_some(mapping.range.start);
            let Some(base) = bases.get(&file).map(|&(base, _)| base).or(own_start).filter(|_| mapping.executable)
            else {
                continue;
            };
            match found.last_mut() {
                Some((last_base, _, end)) if *last_base == base => *end = mapping.range.end,
                _ => found.push((base, mapping, mapping.range.end)),
            }
        }
        let mut next_id = self.next_id;
        let module = |(base, first_code, end): (u64, &Mapping, u64)| {
            let known = self.find(first_code.range.start).filter(|module| module.first_code == *first_code);
            known.cloned().unwrap_or_else(|| {
                next_id += 1;
                Arc::new(Module {
                    id: next_id,
                    path: self.subject.files().inside_root(&first_code.path),
                    code: first_code.range.start..end,
                    first_code: first_code.clone(),
                    base,
                    lacks_allocator: AtomicBool::new(false),
                    subject: self.subject.clone(),
                    image: OnceLock::new(),
                })
            })
        };
        let list = found.into_iter().map(module).collect();
        Self { subject: self.subject.clone(), platform: self.platform, list, next_id }
    }

    /// The module whose code holds `address`.
    pub fn find(&self, address: u64) -> Option<&Arc<Module>> {
        let index = self.list.partition_point(|module| module.code.end <= address);
        self.list.get(index).filter(|module| module.code.contains(&address))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Module>> {
        self.list.iter()
    }

    /// Whether glibc's loader is in the middle of adding or removing libraries.
    pub fn loader_is_busy(&self) -> bool {
        const R_STATE: u64 = 24;
        let loader =
            self.subject.auxiliary(libc::AT_BASE).and_then(|base| self.iter().find(|module| module.base == base));
        let state = loader.and_then(|loader| self.subject.read_field(loader.export("_r_debug")?.address, R_STATE).ok());
        state.is_some_and(|state| state as u32 != 0)
    }

    /// Looks symbols up in any module. Only the executable's whole table is worth a scan: a static program exports nothing.
    pub fn symbol_finder(&self) -> impl Fn(&Module, &str) -> Option<Symbol> + use<> {
        let executable = self.executable().map(|module| module.id);
        move |module, name| if Some(module.id) == executable { module.symbol(name) } else { module.export(name) }
    }

    pub fn executable(&self) -> Option<&Arc<Module>> {
        self.find(self.subject.auxiliary(libc::AT_ENTRY)?)
    }
}
