//! From an address in a module to function names, files and lines.

use super::debug_files;
use super::demangle::demangle;
use super::stable_bytes::StableBytes;
use super::tables::Tables;
use crate::remote::modules::Module;
use crate::remote::modules::elf::{Elf, SymbolTable};
use crate::remote::modules::files::Files;
use gimli::{Dwarf, EndianReader, LittleEndian, Reader as _, SectionId};
use object::read::elf::Sym;
use object::{CompressionFormat, LittleEndian as Le, Object, ObjectSection};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Compressed debug sections must be unpacked into our own memory, which the target may need more.
const LARGEST_UNPACKED_SECTION: u64 = 256 << 20;

/// Reading lines takes about four times the size of `.debug_info`, and may take a quarter of the room.
const ROOM_FOR_LINES: u64 = 16;
/// So much of that section is always afforded.
const SMALL_DEBUG_INFO: u64 = 512 << 10;

/// A program that loads and unloads a library for ever must not use up our mappings.
const MOST_MODULES: usize = 4096;

type SectionReader = EndianReader<LittleEndian, StableBytes>;

/// A function, and the line in it where known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceLocation {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub inlined: bool,
}

pub struct Symbolizer {
    /// How much more memory may be taken now.
    room: fn() -> u64,
    modules: FxHashMap<((u32, u32), u64, std::path::PathBuf), Option<Names>>,
}

struct Names {
    /// The module itself, then whichever of its debug files exist.
    files: Vec<(Arc<Elf>, Functions)>,
    lines: Option<addr2line::Context<SectionReader>>,
    debug_info_size: u64,
    tables: Option<Tables>,
}

/// Indices into a file's symbols, sorted by address.
struct Functions(Vec<(u64, u32)>);

impl Symbolizer {
    pub fn within(room: fn() -> u64) -> Self {
        Self { room, modules: FxHashMap::default() }
    }

    /// Gives up the lines that take much memory. Functions keep their names.
    pub fn shrink(&mut self) {
        for names in self.modules.values_mut().flatten().filter(|names| names.debug_info_size > SMALL_DEBUG_INFO) {
            names.lines = None;
        }
    }

    /// The calls in progress at a linked address, innermost first. There is always at least one.
    pub fn places(&mut self, files: &Files, module: &Module, address: u64) -> Vec<SourceLocation> {
        if self.modules.len() > MOST_MODULES {
            self.modules.clear();
        }
        let names =
            self.modules.entry(module.file_key()).or_insert_with(|| Names::load(files, module, (self.room)())).as_ref();
        let mut places = names.and_then(|names| names.debug_places(address)).unwrap_or_default();
        let mut outermost = places.pop().unwrap_or_default();
        outermost.inlined = false;
        // Debug data has only bare names for C++ functions local to a file, and glibc's internal aliases.
        match names.and_then(|names| names.symbol(address)) {
            Some(symbol) => outermost.function = symbol,
            None if outermost.function.is_empty() => {
                // Named by its start, a nameless function is one frame, whichever of its calls is in progress.
                let start = names.and_then(|names| names.function_start(address));
                outermost.function = format!("{}+{:#x}", module.name(), start.unwrap_or(address));
            }
            None => {}
        }
        places.retain(|place| !place.function.is_empty());
        places.push(outermost);
        places
    }
}

/// The linked address in a name that `places` has made up for a function of the module at this path.
pub fn nameless_address(name: &str, module: &str) -> Option<u64> {
    let address = name.strip_prefix(module.rsplit('/').next()?)?.strip_prefix("+0x")?;
    u64::from_str_radix(address, 16).ok()
}

/// The symbols of a debug file that has come without its module.
pub struct FunctionNames(Elf, Functions);

impl FunctionNames {
    pub fn of(elf: Elf) -> Self {
        let functions = Functions::of(elf.symbol_table());
        Self(elf, functions)
    }

    pub fn at(&self, address: u64) -> Option<String> {
        self.1.name(self.0.symbol_table(), address).map(demangle)
    }
}

impl Names {
    fn load(files: &Files, module: &Module, room: u64) -> Option<Self> {
        let own = module.image()?.elf.clone();
        let has_lines = |elf: &Elf| elf.sections().is_some_and(|file| file.section_by_name(".debug_line").is_some());
        let separate =
            if has_lines(&own) { None } else { debug_files::separate(files, &own, &module.path).map(Arc::new) };
        let extra = separate.clone().or_else(|| debug_files::embedded(&own).map(Arc::new));
        let with_lines = separate.as_ref().unwrap_or(&own);
        let debug_info_size = debug_info_size(with_lines).unwrap_or(0);
        let is_affordable = debug_info_size <= SMALL_DEBUG_INFO.max(room / ROOM_FOR_LINES);
        let lines = Some(with_lines).filter(|elf| has_lines(elf) && is_affordable).and_then(|elf| {
            let mut dwarf = Dwarf::load(|id| section(elf, id).ok_or(())).ok()?;
            if let Some(shared) = debug_files::supplementary(files, elf).map(Arc::new) {
                dwarf.load_sup(|id| section(&shared, id).ok_or(())).ok()?;
            }
            addr2line::Context::from_dwarf(dwarf).ok()
        });
        let tables = Tables::of(&own);
        let indexed = |elf: Arc<Elf>| (elf.clone(), Functions::of(symbols_of(&elf)));
        Some(Self { files: [own].into_iter().chain(extra).map(indexed).collect(), lines, debug_info_size, tables })
    }

    fn function_start(&self, address: u64) -> Option<u64> {
        Some(self.tables.as_ref()?.function(&self.files[0].0, address)?.start)
    }

    fn symbol(&self, address: u64) -> Option<String> {
        let named = |address| self.files.iter().find_map(|(elf, functions)| functions.name(symbols_of(elf), address));
        // Hand-written code often has a symbol without a size.
        named(address).or_else(|| named(self.function_start(address)?)).map(demangle)
    }

    fn debug_places(&self, address: u64) -> Option<Vec<SourceLocation>> {
        let mut frames = self.lines.as_ref()?.find_frames(address).skip_all_loads().ok()?;
        let mut places = Vec::new();
        while let Ok(Some(frame)) = frames.next() {
            let name = frame.function.as_ref().and_then(|function| function.name.to_slice().ok());
            places.push(SourceLocation {
                function: name.map(|name| demangle(&name)).unwrap_or_default(),
                file: frame.location.as_ref().and_then(|location| location.file).map(str::to_owned),
                line: frame.location.and_then(|location| location.line),
                inlined: true,
            });
        }
        Some(places)
    }
}

fn debug_info_size(elf: &Elf) -> Option<u64> {
    Some(elf.sections()?.section_by_name(".debug_info")?.compressed_file_range().ok()?.uncompressed_size)
}

fn symbols_of(elf: &Elf) -> SymbolTable<'_> {
    let full = elf.symbol_table();
    if full.symbols.is_empty() { elf.exported() } else { full }
}

impl Functions {
    fn of(table: SymbolTable) -> Self {
        let functions = table.symbols.iter().zip(0..).filter(|(symbol, _)| {
            matches!(symbol.st_type(), object::elf::STT_FUNC | object::elf::STT_GNU_IFUNC) && !symbol.is_undefined(Le)
        });
        let mut index: Vec<_> = functions.map(|(symbol, index)| (symbol.st_value(Le), index)).collect();
        index.sort_unstable_by_key(|&(address, _)| address);
        Self(index)
    }

    /// Only a symbol that covers the address will do: the nearest one before it is often another function's.
    fn name<'a>(&self, table: SymbolTable<'a>, address: u64) -> Option<&'a [u8]> {
        let before = &self.0[..self.0.partition_point(|&(start, _)| start <= address)];
        let start = before.last()?.0;
        let aliases = before.iter().rev().take_while(|(other, _)| *other == start).take(64);
        let covering = aliases.filter_map(|&(_, index)| table.symbols.get(index as usize));
        let covering = covering.filter(|symbol| address - start < symbol.st_size(Le).max(1));
        let plainness =
            |name: &&[u8]| (name.iter().take_while(|&&byte| byte == b'_').count(), name.len(), name.to_vec());
        covering.map(|symbol| table.name(symbol)).filter(|name| !name.is_empty()).min_by_key(plainness)
    }
}

/// `None` only for a section that exists and cannot be had.
fn section(elf: &Arc<Elf>, id: SectionId) -> Option<SectionReader> {
    let whole = SectionReader::new(StableBytes::File(elf.clone()), LittleEndian);
    let file = elf.sections()?;
    // Locations of variables are the largest sections, and of no use here.
    let is_needed = !matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists | SectionId::DebugMacro);
    let Some(section) = file.section_by_name(id.name()).filter(|_| is_needed) else { return Some(whole.range(0..0)) };
    let place = section.compressed_file_range().ok()?;
    if place.format == CompressionFormat::None {
        let end = place.offset.checked_add(place.compressed_size).filter(|&end| end <= elf.bytes().len() as u64)?;
        return Some(whole.range(place.offset as usize..end as usize));
    }
    if place.uncompressed_size > LARGEST_UNPACKED_SECTION {
        return None;
    }
    let unpacked = section.uncompressed_data().ok()?;
    Some(SectionReader::new(StableBytes::Unpacked(Arc::new(unpacked.into_owned())), LittleEndian))
}
