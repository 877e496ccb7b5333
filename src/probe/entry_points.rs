//! Decides what to probe in a process.

use super::ProbeKind;
use super::allocators::{self, EntryPoint, HeapAllocator};
use super::gpu;
use super::hook::{Hook, HookGroup, Route};
use super::installed::{InstalledProbes, Unpatched};
use crate::arch::detour::{self, Detour};
use crate::pyframes::{AllocatorTables, ObjectAllocator, Runtime};
use crate::remote::modules::elf::Symbol;
use crate::remote::modules::{Module, Modules};
use crate::remote::{Memory, Process};
use std::ops::Range;
use std::sync::Arc;

const MAPPINGS: [(&str, ProbeKind); 3] =
    [("munmap", ProbeKind::Munmap), ("mremap", ProbeKind::Mremap), ("mmap", ProbeKind::Mmap)];
const LIFE_CYCLE: [(&str, ProbeKind); 4] = [
    ("exit", ProbeKind::Exit),
    ("prctl", ProbeKind::Prctl),
    ("syscall", ProbeKind::Syscall),
    ("execve", ProbeKind::Execve),
];
const MARKS: [(&str, ProbeKind); 4] = [
    ("a64l", ProbeKind::A64l),
    ("setenv", ProbeKind::Setenv),
    ("putenv", ProbeKind::Putenv),
    ("unsetenv", ProbeKind::Unsetenv),
];
const PYMALLOC_LIMIT: u64 = 512;

#[derive(Clone, Default)]
pub struct ProbePlan {
    pub groups: Vec<HookGroup>,
    /// Code whose anonymous mappings hold blocks that are counted one by one.
    pub allocator_code: Vec<Range<u64>>,
    /// The probed heap functions. What is allocated inside one is counted already.
    pub heap_functions: Vec<Range<u64>>,
    /// The code of PyTorch's CUDA allocator, if its blocks are counted one by one.
    pub tensor_allocator: Option<Range<u64>>,
    /// The largest request that Python's allocator does not pass on to `malloc`.
    pub python_limit: u64,
    /// The address of a word that is set when the interpreter starts to tear down.
    pub teardown_flag: Option<u64>,
    pub warnings: Vec<String>,
    /// Each entry point that was left alone, and why, for `-v`. Not all of them are worth a warning.
    skipped: Vec<String>,
}

impl ProbePlan {
    /// What would be probed. This only reads.
    pub fn of(process: &Process, modules: &Modules, python: Option<&Runtime>) -> Self {
        Self::new(process, modules, python, &InstalledProbes::find(process, &process.mappings().unwrap_or_default()))
    }

    pub(super) fn new(
        process: &Process,
        modules: &Modules,
        python: Option<&Runtime>,
        installed: &InstalledProbes,
    ) -> Self {
        let mut plan = Self::default();
        let memory = Unpatched::new(process, installed);
        let executable = modules.executable().map(|module| module.id);
        let symbol = modules.symbol_finder();
        let mut heaps = Vec::new();
        for module in modules.iter() {
            let is_executable = Some(module.id) == executable;
            let find = |name: &str| symbol(module, name);
            let mut add = |entries: &[(&str, ProbeKind)]| {
                let functions =
                    entries.iter().filter_map(|&(name, kind)| Some(EntryPoint::new(name, kind, find(name)?)));
                plan.add_group(&memory, module, functions.collect());
            };
            let is_libc = find("__libc_start_main").is_some();
            let is_loader = find("_dl_debug_state").is_some();
            // Not only libc has these: tcmalloc brings its own.
            if find("mmap").is_some() && find("munmap").is_some() {
                add(&MAPPINGS);
            }
            if is_libc {
                add(&[&LIFE_CYCLE[..], if python.is_some() { &MARKS } else { &[] }].concat());
            }
            if is_loader {
                add(&[("_dl_debug_state", ProbeKind::Loader)]);
            }
            // An old glibc's loader exports a stop-gap allocator. CPython's own mimalloc is reached through its tables.
            let is_bare_python = python.is_some_and(|python| python.module.id == module.id) && find("malloc").is_none();
            if (is_libc || !is_loader) && !is_bare_python {
                heaps.extend(allocators::find(module, is_executable).map(|allocator| (module, allocator)));
            }
        }
        plan.add_heaps(&memory, heaps);
        plan.add_gpu(&memory, modules);
        if let Some(runtime) = python {
            plan.add_python(process, modules, runtime, installed);
        }
        plan
    }

    /// Whether CPython's objects come from its own mimalloc, as of now.
    pub fn python_uses_mimalloc(process: &Process, runtime: &Runtime) -> bool {
        let installed = InstalledProbes::find(process, &process.mappings().unwrap_or_default());
        let tables = AllocatorTables::find(process, runtime, |pointer| installed.original_pointer(pointer));
        tables.is_ok_and(|tables| tables.allocator == ObjectAllocator::Mimalloc)
    }

    /// Whether any entry point gets this kind of probe.
    pub fn has(&self, kind: ProbeKind) -> bool {
        self.groups.iter().flat_map(|group| &group.hooks).any(|hook| hook.kind == kind)
    }

    /// Such as `malloc in libc.so.6`.
    pub fn allocators(&self) -> impl Iterator<Item = String> {
        self.groups.iter().filter_map(|group| {
            let main = group.hooks.iter().find(|hook| {
                matches!(
                    hook.kind,
                    ProbeKind::Malloc
                        | ProbeKind::ObjectMalloc
                        | ProbeKind::CudaAlloc
                        | ProbeKind::TorchTrace
                        | ProbeKind::TorchUsage
                )
            })?;
            Some(format!("{} in {}", main.name, group.module.name()))
        })
    }

    pub(super) fn log(&self, pid: i32) {
        for group in &self.groups {
            let mut names: Vec<&str> = group.hooks.iter().map(|hook| hook.name.as_str()).collect();
            names.dedup();
            log::info!("process {pid}: probing in {}: {}", group.module.name(), names.join(", "));
        }
        for skipped in &self.skipped {
            log::info!("process {pid}: not probing {skipped}");
        }
    }

    fn add_heaps(&mut self, memory: &impl Memory, heaps: Vec<(&Arc<Module>, HeapAllocator)>) {
        let entries: Vec<u64> =
            heaps.iter().flat_map(|(_, heap)| &heap.functions).map(|function| function.symbol.address).collect();
        for (module, mut heap) in heaps {
            // These probes leave no frame, so a function that jumps on to another would be counted twice.
            heap.functions.retain(|function| {
                let forwards = |&target: &u64| target != function.symbol.address && entries.contains(&target);
                !matches!(function.kind, ProbeKind::Malloc | ProbeKind::New)
                    || !detour::tail_calls(memory, function.symbol).iter().any(forwards)
            });
            let probed = self.add_group(memory, module, heap.functions);
            if !probed.is_empty() {
                self.allocator_code.extend(heap.code);
                self.heap_functions.extend(probed.into_iter().chain(heap.internals).map(Symbol::range));
            }
        }
    }

    fn add_gpu(&mut self, memory: &impl Memory, modules: &Modules) {
        let driver = modules.iter().find(|module| crate::cuda::is_driver(module));
        if let Some(driver) = driver {
            // The driver's own mappings only reserve address space for devices, so they are not sampled.
            self.allocator_code.insert(0, driver.code.clone());
            self.add_group(memory, driver, gpu::in_driver(driver));
        }
        // PyTorch loads the driver right before its first tensors, so its allocator is probed without waiting for that.
        let Some(allocator) = crate::torch::allocator_module(modules) else { return };
        let mut probed = self.add_group(memory, allocator, Vec::from_iter(gpu::whole_trace(allocator)));
        if probed.is_empty() && driver.is_some() {
            probed.extend(modules.iter().flat_map(|module| self.add_group(memory, module, gpu::stand_ins(module))));
            let warning = if probed.is_empty() {
                "This build of PyTorch's CUDA allocator cannot be probed, so lines are charged with whole segments, not tensors."
            } else {
                "This build of PyTorch hides its allocator's trace, so ours has only alloc, free_requested and oom."
            };
            self.warnings.push(warning.into());
        }
        self.tensor_allocator = (!probed.is_empty()).then(|| allocator.code.clone());
    }

    /// Returns the functions that will be probed.
    fn add_group(&mut self, memory: &impl Memory, module: &Arc<Module>, functions: Vec<EntryPoint>) -> Vec<Symbol> {
        let mut hooks = Vec::new();
        let mut probed = Vec::<Symbol>::new();
        for EntryPoint { name, kind, symbol, helpers } in functions {
            let is_alias = probed.iter().any(|other| other.address == symbol.address);
            if is_alias || !module.code.contains(&symbol.address) {
                continue;
            }
            let only_forwards =
                || detour::tail_calls(memory, symbol).iter().any(|&to| probed.iter().any(|other| other.address == to));
            match Detour::plan(memory, symbol) {
                Ok(detour) => {
                    hooks.push(Hook { name, kind, route: Route::Jump(detour), helpers });
                    probed.push(symbol);
                }
                Err(_) if only_forwards() => {}
                Err(reason) => {
                    self.skipped.push(format!("{name} in {}, because {reason}", module.name()));
                    self.warnings.extend(declined(module, &name, kind, reason));
                    if kind.ends_blocks() {
                        return Vec::new();
                    }
                }
            }
        }
        if !hooks.is_empty() {
            self.groups.push(HookGroup { module: module.clone(), hooks });
        }
        probed
    }

    fn add_python(&mut self, process: &Process, modules: &Modules, runtime: &Runtime, installed: &InstalledProbes) {
        self.teardown_flag = runtime.permanent_teardown_flag(modules);
        let tables = match AllocatorTables::find(process, runtime, |pointer| installed.original_pointer(pointer)) {
            Ok(tables) => tables,
            Err(reason) => {
                return self.warnings.push(format!(
                    "Small Python objects are not sampled one by one, because {reason}. \
                     Their memory is charged to whichever line made Python ask for more."
                ));
            }
        };
        let hook = |kind: ProbeKind, tables: &[u64]| {
            let slots: Vec<u64> = tables.iter().map(|table| table + kind.table_offset()).collect();
            let original = installed.original_pointer(process.read_u64(*slots.last()?).ok()?);
            Some(Hook {
                name: "Python's allocator".into(),
                kind,
                route: Route::Pointer { slots, original },
                helpers: Vec::new(),
            })
        };
        let mut hooks = Vec::new();
        if tables.allocator != ObjectAllocator::Malloc {
            for kind in [ProbeKind::MemMalloc, ProbeKind::MemCalloc, ProbeKind::MemRealloc, ProbeKind::MemFree] {
                hooks.push(hook(kind, &tables.mem));
            }
            for kind in [ProbeKind::ObjectMalloc, ProbeKind::ObjectCalloc, ProbeKind::ObjectRealloc] {
                hooks.push(hook(kind, &tables.object));
            }
        }
        // This one is needed even where `malloc` counts the objects, since it holds an exiting Python for its account.
        hooks.push(hook(ProbeKind::ObjectFree, &tables.object));
        match tables.allocator {
            ObjectAllocator::Pymalloc { arena } => {
                self.python_limit = PYMALLOC_LIMIT;
                hooks.push(hook(ProbeKind::Arena, &[arena]));
            }
            ObjectAllocator::Mimalloc => {
                self.python_limit = u64::MAX;
                self.allocator_code.push(runtime.module.code.clone());
            }
            ObjectAllocator::Malloc => {}
        }
        if let Some(hooks) = hooks.into_iter().collect() {
            self.groups.push(HookGroup { module: runtime.module.clone(), hooks });
        }
    }
}

/// What the user loses by an entry point that cannot be probed.
pub(super) fn declined(module: &Module, name: &str, kind: ProbeKind, reason: &str) -> Option<String> {
    let loss = match kind {
        ProbeKind::Exit => "If the program exits, what its exit handlers free will not show as held",
        ProbeKind::Prctl | ProbeKind::Syscall => {
            "If the program installs a seccomp filter meanwhile, the probes will not notice"
        }
        ProbeKind::CudaDestroy | ProbeKind::CudaReset | ProbeKind::CudaLetGo => {
            "Memory that ends with its context will still show as held"
        }
        ProbeKind::A64l => "Sections are not recorded",
        ProbeKind::Setenv | ProbeKind::Putenv | ProbeKind::Unsetenv => return None,
        // The recorder then notices new libraries and programs by itself, a little later.
        ProbeKind::Loader | ProbeKind::Execve => return None,
        _ if kind.ends_blocks() => "That allocator is not recorded at all",
        _ => "Memory taken through it is not recorded",
    };
    Some(format!("`{name}` in {} cannot be probed: {reason}. {loss}.", module.name()))
}
