//! Finds the function pointers through which CPython calls its small-object allocator.
//!
//! They have no exported symbol, and optimised builds inline the allocator behind a comparison with them.

use super::Runtime;
use super::x86_64::addresses_used;
use crate::target::maps::{self, Mapping};
use crate::target::{Memory, Process};

/// A `PyMemAllocatorEx` is a context followed by malloc, calloc, realloc and free.
const MALLOC: u64 = 8;
const FREE: u64 = 32;
const MOST_WRAPPERS: usize = 4;

/// Each domain's table, followed by the tables that wrappers such as `tracemalloc` have saved. The last is the real one.
pub struct AllocatorTables {
    pub mem: Vec<u64>,
    pub object: Vec<u64>,
    /// pymalloc's source of arenas. `None` where mimalloc serves objects of every size.
    pub arena: Option<u64>,
}

impl AllocatorTables {
    /// `None` where objects come straight from `malloc`.
    pub fn find(process: &Process, runtime: &Runtime) -> Result<Option<Self>, &'static str> {
        const NOT_FOUND: &str = "this interpreter's allocator table was not found";
        let finder = Finder { process, runtime, mappings: process.mappings().unwrap_or_default() };
        let mem = finder.domain("PyMem_Malloc", "PyMem_Free").ok_or(NOT_FOUND)?;
        let object = finder.domain("PyObject_Malloc", "PyObject_Free").ok_or(NOT_FOUND)?;
        let raw = finder.domain("PyMem_RawMalloc", "PyMem_RawFree").ok_or(NOT_FOUND)?;
        let function = |tables: &[u64]| process.read_field(*tables.last()?, MALLOC).ok();
        if function(&object) == function(&raw) {
            return Ok(None);
        }
        let asks_for_mimalloc = process.variable("PYTHONMALLOC").is_some_and(|name| name.starts_with("mimalloc"));
        let arena = (!runtime.layout.free_threaded && !asks_for_mimalloc).then(|| finder.arena().ok_or(NOT_FOUND));
        Ok(Some(Self { mem, object, arena: arena.transpose()? }))
    }
}

struct Finder<'a> {
    process: &'a Process,
    runtime: &'a Runtime,
    mappings: Vec<Mapping>,
}

impl Finder<'_> {
    fn used_by(&self, function: &str) -> Vec<u64> {
        self.runtime
            .module
            .symbol(function)
            .map(|symbol| addresses_used(self.process, symbol.address))
            .unwrap_or_default()
    }

    /// Whether `count` function pointers follow a context at `table`.
    fn is_table(&self, table: u64, count: u64) -> bool {
        let is_code = |address| maps::find(&self.mappings, address).is_some_and(|mapping| mapping.executable);
        (1..=count).all(|index| self.process.read_field(table, 8 * index).is_ok_and(is_code))
    }

    fn domain(&self, malloc: &str, free: &str) -> Option<Vec<u64>> {
        let by_free = self.used_by(free);
        let mut candidates = self.used_by(malloc).into_iter().map(|address| address.wrapping_sub(MALLOC));
        let table = candidates.find(|&table| by_free.contains(&table.wrapping_add(FREE)) && self.is_table(table, 4))?;
        // A wrapper's context is the table that it saved; the debug hooks put one word before it.
        let wrapped = |&table: &u64| {
            let context = self.process.read_u64(table).ok().filter(|&context| context != 0)?;
            [context, context.wrapping_add(8)].into_iter().find(|&inner| self.is_table(inner, 4))
        };
        Some(std::iter::successors(Some(table), wrapped).take(MOST_WRAPPERS).collect())
    }

    fn arena(&self) -> Option<u64> {
        let used = self.used_by("PyObject_GetArenaAllocator");
        used.iter().copied().find(|&table| used.contains(&table.wrapping_add(16)) && self.is_table(table, 2))
    }
}
