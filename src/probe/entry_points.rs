//! Decides what to probe in a process.

use super::Kind;
use super::detour::Detour;
use super::island::{Hook, Leftovers, Route, Unpatched};
use crate::pyframes::{AllocatorTables, Runtime};
use crate::target::modules::{Module, Modules};
use crate::target::{Memory, Process};
use std::ops::Range;
use std::sync::Arc;

const HEAP: [(&str, Kind); 9] = [
    ("free", Kind::Free),
    ("realloc", Kind::Realloc),
    ("malloc", Kind::Malloc),
    ("calloc", Kind::Calloc),
    ("memalign", Kind::Memalign),
    ("aligned_alloc", Kind::AlignedAlloc),
    ("posix_memalign", Kind::PosixMemalign),
    ("valloc", Kind::Valloc),
    ("pvalloc", Kind::Pvalloc),
];
const MAPPINGS: [(&str, Kind); 3] = [("munmap", Kind::Munmap), ("mremap", Kind::Mremap), ("mmap", Kind::Mmap)];
const PYMALLOC_LIMIT: u64 = 512;

/// Entry points that stand or fall together: without its `free`, an allocator's every block would look leaked.
#[derive(Clone)]
pub struct Family {
    pub module: Arc<Module>,
    pub hooks: Vec<Hook>,
}

#[derive(Clone, Default)]
pub struct Plan {
    pub families: Vec<Family>,
    /// Code whose anonymous mappings hold blocks that are counted one by one.
    pub allocator_code: Vec<Range<u64>>,
    /// The probed heap functions. What is allocated inside one is counted already.
    pub heap_functions: Vec<Range<u64>>,
    pub python_limit: u64,
    pub teardown_flag: Option<u64>,
    pub warnings: Vec<String>,
}

impl Plan {
    pub(super) fn new(modules: &Modules, python: Option<&Runtime>, leftovers: &Leftovers) -> Self {
        let mut plan = Self::default();
        let process = &modules.target.process;
        let memory = Unpatched::new(process, leftovers);
        let executable = modules.executable().map(|module| module.id);
        for module in modules.iter() {
            let is_executable = Some(module.id) == executable;
            plan.add_libc_functions(&memory, module, is_executable);
        }
        if let Some(runtime) = python {
            plan.add_python(process, modules, runtime, leftovers);
        }
        plan
    }

    fn add_libc_functions(&mut self, memory: &impl Memory, module: &Arc<Module>, is_executable: bool) {
        // Only the executable's own table is worth a scan: a static program exports nothing.
        let find = |name: &str| if is_executable { module.symbol(name) } else { module.export(name) };
        let is_libc = find("__libc_start_main").is_some();
        let is_loader = find("_dl_debug_state").is_some();
        let add = |this: &mut Self, entries: &[(&str, Kind)]| {
            let functions = entries.iter().filter_map(|&(name, kind)| Some((name, kind, find(name)?))).collect();
            this.add_family(memory, module, functions)
        };
        // An old glibc's loader exports a stop-gap allocator of its own.
        if (is_libc || !is_loader) && find("malloc").is_some() && find("free").is_some() {
            let functions = add(self, &HEAP);
            if !functions.is_empty() && !is_executable {
                self.allocator_code.push(module.code.clone());
            }
            self.heap_functions.extend(functions);
        }
        if is_libc {
            add(self, &MAPPINGS);
            add(self, &[("exit", Kind::Exit)]);
        }
        if is_loader {
            add(self, &[("_dl_debug_state", Kind::Loader)]);
        }
    }

    /// Returns the code of the functions that will be probed.
    fn add_family(
        &mut self,
        memory: &impl Memory,
        module: &Arc<Module>,
        functions: Vec<(&str, Kind, crate::target::elf::Symbol)>,
    ) -> Vec<Range<u64>> {
        let (mut hooks, mut code) = (Vec::new(), Vec::<Range<u64>>::new());
        for (name, kind, function) in functions {
            let is_alias = code.iter().any(|other| other.start == function.address);
            if is_alias || !module.code.contains(&function.address) {
                continue;
            }
            match Detour::plan(memory, function) {
                Ok(detour) => {
                    hooks.push(Hook { name: name.to_owned(), kind, route: Route::Jump(detour) });
                    code.push(function.address..function.address.saturating_add(function.size));
                }
                Err(reason) => {
                    self.warnings.extend(declined(module, name, kind, reason));
                    if ends_blocks(kind) {
                        return Vec::new();
                    }
                }
            }
        }
        if !hooks.is_empty() {
            self.families.push(Family { module: module.clone(), hooks });
        }
        code
    }

    fn add_python(&mut self, process: &Process, modules: &Modules, runtime: &Runtime, leftovers: &Leftovers) {
        self.teardown_flag = runtime.permanent_teardown_flag(modules);
        let tables = match AllocatorTables::find(process, runtime) {
            Ok(Some(tables)) => tables,
            Ok(None) => return,
            Err(reason) => {
                return self.warnings.push(format!(
                    "Small Python objects are not sampled one by one, because {reason}. \
                     Their memory is charged to whichever line made Python ask for more."
                ));
            }
        };
        let hook = |kind, slots: Vec<u64>| {
            let original = leftovers.original_pointer(process.read_u64(*slots.last()?).ok()?);
            Some(Hook { name: "Python's allocator".into(), kind, route: Route::Pointer { slots, original } })
        };
        let domain = |tables: &[u64], kinds: [Kind; 4]| {
            let slots = |index: u64| tables.iter().map(|table| table + 8 * index).collect();
            kinds.into_iter().zip(1..).map(|(kind, index)| hook(kind, slots(index))).collect::<Vec<_>>()
        };
        let mut hooks = domain(&tables.mem, [Kind::MemMalloc, Kind::MemCalloc, Kind::MemRealloc, Kind::MemFree]);
        hooks.extend(domain(
            &tables.object,
            [Kind::ObjectMalloc, Kind::ObjectCalloc, Kind::ObjectRealloc, Kind::ObjectFree],
        ));
        match tables.arena {
            Some(table) => {
                self.python_limit = PYMALLOC_LIMIT;
                hooks.push(hook(Kind::Arena, vec![table + 8]));
            }
            None => {
                self.python_limit = u64::MAX;
                self.allocator_code.push(runtime.module.code.clone());
            }
        }
        let family = |hooks| Family { module: runtime.module.clone(), hooks };
        self.families.extend(hooks.into_iter().collect::<Option<_>>().map(family));
    }
}

pub(super) fn ends_blocks(kind: Kind) -> bool {
    matches!(kind, Kind::Free | Kind::Realloc | Kind::Munmap | Kind::Mremap)
}

/// What the user loses by an entry point that cannot be probed.
pub(super) fn declined(module: &Module, name: &str, kind: Kind, reason: &str) -> Option<String> {
    let loss = match kind {
        Kind::Exit => "If the program exits, what its exit handlers free will not show as held",
        // The recorder then notices new libraries by their unknown addresses.
        Kind::Loader => return None,
        _ if ends_blocks(kind) => "That allocator is not recorded at all",
        _ => "Memory taken through it is not recorded",
    };
    Some(format!("`{name}` in {} cannot be probed: {reason}. {loss}.", module.name()))
}
