//! Finds CPython among a process's modules, by its symbols and not by any file name.

use super::layout::{self, Layout, Nesting};
use crate::remote::Memory;
use crate::remote::modules::{Module, Modules};
use crate::unwind::Tables;
use std::sync::Arc;

pub struct Runtime {
    pub module: Arc<Module>,
    /// Such as `3.12.3` or `3.14.0rc1`.
    pub version: String,
    pub address: u64,
    pub layout: Layout,
    pub code_type: u64,
    /// Up to 3.10: where the evaluation function and its split-off parts start.
    pub(super) evaluators: Vec<u64>,
    /// How far below a thread's pointer its `pthread_t` is.
    pthread_distance: u64,
}

impl Runtime {
    /// The error tells the user why a Python that is there cannot be read.
    pub fn find(modules: &Modules) -> Result<Option<Self>, String> {
        let process = &modules.subject;
        let symbol = modules.symbol_finder();
        let interpreters = modules.iter().filter(|module| symbol(module, "Py_GetVersion").is_some());
        let mut found: Vec<_> = interpreters.map(|module| Self::read(modules, module)).collect();
        // A second libpython may be loaded without ever being started.
        found.sort_by_key(|runtime| match runtime {
            Ok(runtime) if runtime.is_started(process) => 0,
            Ok(_) => 1,
            Err(_) => 2,
        });
        found.into_iter().next().transpose()
    }

    fn read(modules: &Modules, module: &Arc<Module>) -> Result<Self, String> {
        let process = &modules.subject;
        let version = read_version(process, module).unwrap_or_else(|| "of an unknown version".into());
        let minor = version.strip_prefix("3.").and_then(|rest| rest.split('.').next()?.parse().ok());
        // A release's structures are only fixed from its first candidate on.
        if minor.is_some() && version.contains(['a', 'b']) {
            return Err(format!(
                "Python {version} is an alpha or beta release, which is not understood, so stacks show only native frames."
            ));
        }
        // An executable that refers to a library's variable has the only copy that is used.
        let variable = |name| {
            let copy = modules
                .executable()
                .filter(|exe| exe.export("Py_GetVersion").is_none())
                .and_then(|exe| exe.export(name));
            copy.or_else(|| module.symbol(name)).map(|symbol| symbol.address)
        };
        let symbol = modules.symbol_finder();
        let pthread_self = || modules.iter().find_map(|module| Some(symbol(module, "pthread_self")?.address));
        let pthread_distance = modules.architecture().pthread_distance(process, pthread_self).unwrap_or(0);
        let runtime = || {
            let address = variable("_PyRuntime")?;
            let layout = Layout::of(minor?, process, address)?;
            let evaluators =
                if layout.nesting == Nesting::OneToOne { find_evaluators(process, module)? } else { vec![] };
            let (module, version) = (module.clone(), version.clone());
            let code_type = variable("PyCode_Type")?;
            Some(Self { module, version, address, layout, code_type, evaluators, pthread_distance })
        };
        runtime().ok_or_else(|| {
            format!(
                "Python {version} is not understood (3.{} to 3.{} are), so stacks show only native frames.",
                layout::OLDEST,
                layout::NEWEST
            )
        })
    }

    /// The pointer of the thread that has this thread state, or 0. Python keeps a thread's `pthread_t` as its ID.
    pub fn thread_pointer(&self, memory: &impl Memory, state: u64) -> u64 {
        match memory.peek(state, self.layout.thread_id) {
            0 => 0,
            id => id.wrapping_add(self.pthread_distance),
        }
    }

    /// Whether the JIT compiler has made machine code for this code object.
    pub fn is_compiled(&self, memory: &impl Memory, code: u64) -> bool {
        self.layout.code_executors.is_some_and(|executors| memory.peek(code, executors) != 0)
    }

    /// Once it has started, it has also chosen its allocator.
    pub fn is_started(&self, memory: &impl Memory) -> bool {
        memory.read_field(self.address, self.layout.runtime_interpreters).is_ok_and(|first| first != 0)
    }

    /// Turns true once threads are joined and `atexit` has run, just before modules are torn down.
    pub fn is_tearing_down(&self, memory: &impl Memory) -> bool {
        memory.read_field(self.address, self.layout.runtime_finalizing).is_ok_and(|flag| flag != 0)
    }

    /// The address of that flag, if the probes may read it for ever: `dlclose` cannot take it away.
    pub fn permanent_teardown_flag(&self, modules: &Modules) -> Option<u64> {
        let executable = modules.executable()?;
        let imports = executable.image()?.elf.exported();
        let is_linked = imports.symbols.iter().any(|symbol| imports.name(symbol).starts_with(b"Py_"));
        let is_usable = (executable.id == self.module.id || is_linked) && !self.is_tearing_down(&modules.subject);
        is_usable.then_some(self.address + self.layout.runtime_finalizing)
    }
}

/// Takes the text that `Py_GetVersion` itself would print.
fn read_version(process: &impl Memory, module: &Module) -> Option<String> {
    let from_number = || {
        let [release, micro, minor, major] = process.read_array(module.symbol("Py_Version")?.address).ok()?;
        let level = match release >> 4 {
            0xa => "a",
            0xb => "b",
            0xc => "rc",
            _ => return Some(format!("{major}.{minor}.{micro}")),
        };
        Some(format!("{major}.{minor}.{micro}{level}{}", release & 0xf))
    };
    let from_text = || {
        module.architecture().addresses_used(process, module.symbol("Py_GetVersion")?.address).into_iter().find_map(
            |address| {
                let bytes = process.read_up_to(address, 16);
                let is_part = |c: &char| c.is_ascii_digit() || ".abrc".contains(*c);
                let text: String = bytes.iter().map(|&byte| char::from(byte)).take_while(is_part).collect();
                let is_number = |part: &str| part.starts_with(|c: char| c.is_ascii_digit());
                (text.split('.').count() == 3 && text.split('.').all(is_number)).then_some(text)
            },
        )
    };
    from_number().or_else(from_text)
}

fn find_evaluators(process: &impl Memory, module: &Module) -> Option<Vec<u64>> {
    let (function, image) = (module.symbol("_PyEval_EvalFrameDefault")?, module.image()?);
    let tables = Tables::of(&image.elf)?;
    let start_of = |address: u64| {
        Some(tables.function(&image.elf, address.wrapping_sub(image.bias))?.start.wrapping_add(image.bias))
    };
    let mut starts: Vec<u64> =
        module.architecture().branches_out_of(process, function.range()).into_iter().filter_map(start_of).collect();
    starts.push(function.address);
    starts.sort_unstable();
    starts.dedup();
    Some(starts)
}
