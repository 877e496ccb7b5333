//! Recognises the heap allocators in a module by their symbols.

use super::ProbeKind;
use super::hook::Helper;
use super::layout::trampoline;
use crate::remote::modules::Module;
use crate::remote::modules::elf::Symbol;
use object::LittleEndian as Le;
use object::elf::Sym64;
use object::read::elf::Sym;
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// Where several names share an address, the first gets the probe. So those that give memory back come first.
const STANDARD: [(&str, ProbeKind); 12] = [
    ("free", ProbeKind::Free),
    ("free_sized", ProbeKind::Free),
    ("free_aligned_sized", ProbeKind::Free),
    ("realloc", ProbeKind::Realloc),
    ("malloc", ProbeKind::Malloc),
    ("calloc", ProbeKind::Calloc),
    ("memalign", ProbeKind::Memalign),
    ("aligned_alloc", ProbeKind::AlignedAlloc),
    ("posix_memalign", ProbeKind::PosixMemalign),
    ("valloc", ProbeKind::Valloc),
    ("pvalloc", ProbeKind::Pvalloc),
    ("cfree", ProbeKind::Free),
];

/// What jemalloc, mimalloc and tcmalloc offer besides. Further arguments pass through a probe unchanged.
const EXTENSIONS: [(&str, ProbeKind); 18] = [
    ("dallocx", ProbeKind::Free),
    ("sdallocx", ProbeKind::Free),
    ("free_size", ProbeKind::Free),
    ("free_aligned", ProbeKind::Free),
    ("free_size_aligned", ProbeKind::Free),
    ("delete", ProbeKind::Free),
    ("deletearray", ProbeKind::Free),
    ("rallocx", ProbeKind::Realloc),
    ("rezalloc", ProbeKind::Realloc),
    ("realloc_aligned", ProbeKind::Realloc),
    ("rezalloc_aligned", ProbeKind::Realloc),
    ("mallocx", ProbeKind::Malloc),
    ("zalloc", ProbeKind::Malloc),
    ("malloc_small", ProbeKind::Malloc),
    ("zalloc_small", ProbeKind::Malloc),
    ("malloc_aligned", ProbeKind::Malloc),
    ("zalloc_aligned", ProbeKind::Malloc),
    ("calloc_aligned", ProbeKind::Calloc),
];

/// The prefixes that those allocators get in their own builds, in Rust's crates and in Apache Arrow.
const PREFIXES: [&str; 6] = ["", "je_", "_rjem_", "je_arrow_", "mi_", "tc_"];
/// Parts of the names of the functions in which those allocators call `mmap`.
const PAGE_SOURCES: [&str; 7] =
    ["pages_map", "pages_commit", "pages_purge", "unix_mmap", "mi_prim_", "mi_os_", "MmapSysAllocator"];
/// Where glibc and musl get memory, for static programs, in which a tail call may hide `malloc` itself.
const LIBC_INTERNALS: [&str; 4] = ["sysmalloc", "_int_malloc", "__libc_malloc2", "__libc_malloc_impl"];

const NOTHROW: &str = "RKSt9nothrow_t";
const NEW: [&str; 4] = ["_Znwm", "_Znam", "_ZnwmSt11align_val_t", "_ZnamSt11align_val_t"];

pub struct EntryPoint {
    pub name: String,
    pub kind: ProbeKind,
    pub symbol: Symbol,
    pub helpers: Vec<Helper>,
}

impl EntryPoint {
    pub fn new(name: &str, kind: ProbeKind, symbol: Symbol) -> Self {
        Self { name: name.into(), kind, symbol, helpers: Vec::new() }
    }
}

#[derive(Default)]
pub struct HeapAllocator {
    pub functions: Vec<EntryPoint>,
    /// The code whose anonymous mappings are the allocator's own, if it can be told from the rest.
    pub code: Option<Range<u64>>,
    pub internals: Vec<Symbol>,
}

/// `None` if the module has no allocator.
pub fn find(module: &Module, is_executable: bool) -> Option<HeapAllocator> {
    if !is_executable && module.lacks_allocator.load(Relaxed) {
        return None;
    }
    let found = search(module, is_executable);
    module.lacks_allocator.store(found.is_none(), Relaxed);
    found
}

fn search(module: &Module, is_executable: bool) -> Option<HeapAllocator> {
    let image = module.image()?;
    let exports_malloc = module.export("malloc").is_some();
    // An allocator must get memory from the kernel. That test spares most libraries the scan of all their symbols.
    let maps_memory = ["mmap", "mmap64"].iter().any(|name| image.elf.imports(name));
    if !(exports_malloc || is_executable || maps_memory) {
        return None;
    }
    let tables = [image.elf.exported(), image.elf.symbol_table()];
    let all = || tables.iter().flat_map(|table| table.functions().map(move |entry| (table, entry)));
    let place = |entry: &Sym64<Le>| image.place(Symbol { address: entry.st_value(Le), size: entry.st_size(Le) });
    // Nearly all of a large library is C++, and only its operators `new` and `delete` are wanted.
    let plain = all().filter(|(table, entry)| {
        !table.name_starts_with(entry, "_Z") || ["_Zn", "_Zd"].iter().any(|start| table.name_starts_with(entry, start))
    });
    let symbols: FxHashMap<&[u8], Symbol> = plain.map(|(table, entry)| (table.name(entry), place(entry))).collect();
    let lookup = |name: &str| symbols.get(name.as_bytes()).copied();
    let has = |prefix: &str, name: &str| lookup(&format!("{prefix}{name}")).is_some();
    let is_known = |prefix: &str| match prefix {
        "mi_" => has(prefix, "malloc_aligned") && has(prefix, "free"),
        "tc_" => has(prefix, "new") && has(prefix, "free"),
        _ => has(prefix, "mallocx") && (has(prefix, "sdallocx") || has(prefix, "dallocx")),
    };
    let replaces_malloc = (exports_malloc || is_executable) && has("", "malloc") && has("", "free");
    let known: Vec<&str> = PREFIXES.into_iter().filter(|prefix| is_known(prefix)).collect();

    let mut functions = Vec::new();
    let mut add =
        |name: String, kind| functions.extend(lookup(&name).map(|symbol| EntryPoint::new(&name, kind, symbol)));
    if replaces_malloc {
        for &(name, kind) in &STANDARD {
            add(name.into(), kind);
        }
    }
    for prefix in &known {
        for &(name, kind) in STANDARD.iter().chain(&EXTENSIONS) {
            add(format!("{prefix}{name}"), kind);
        }
    }
    // Any other `operator new` calls `malloc`.
    if replaces_malloc && !known.is_empty() {
        functions.extend(operators(&symbols));
    }
    let code = if replaces_malloc && !is_executable {
        Some(module.code.clone())
    } else if known.is_empty() {
        None
    } else {
        let is_source = |name: &str| PAGE_SOURCES.iter().any(|part| name.contains(part)) && !name.contains(".cold");
        let sources = all().filter(|(table, entry)| std::str::from_utf8(table.name(entry)).is_ok_and(is_source));
        sources.map(|(_, entry)| place(entry).range()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
    };
    let internals = LIBC_INTERNALS.into_iter().filter_map(lookup).collect();
    (!functions.is_empty()).then_some(HeapAllocator { functions, code, internals })
}

fn operators(symbols: &FxHashMap<&[u8], Symbol>) -> Vec<EntryPoint> {
    let named = symbols.iter().filter_map(|(name, symbol)| Some((std::str::from_utf8(name).ok()?, *symbol)));
    let is_delete = |name: &str| (name.starts_with("_ZdlPv") || name.starts_with("_ZdaPv")) && !name.contains('.');
    let mut functions: Vec<_> = named
        .filter(|(name, _)| is_delete(name))
        .map(|(name, at)| EntryPoint::new(name, ProbeKind::Free, at))
        .collect();
    functions.sort_by_key(|function| function.symbol.address);
    for name in NEW {
        let twin = format!("{name}{NOTHROW}");
        if let Some((&throwing, &nothrow)) = symbols.get(name.as_bytes()).zip(symbols.get(twin.as_bytes())) {
            let helpers = vec![Helper { slot: trampoline::NOTHROW_NEW, address: nothrow.address }];
            functions.push(EntryPoint { helpers, ..EntryPoint::new(name, ProbeKind::New, throwing) });
            functions.push(EntryPoint::new(&twin, ProbeKind::Malloc, nothrow));
        }
    }
    functions
}
