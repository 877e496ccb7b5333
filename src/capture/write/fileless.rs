//! Source text that a process cannot read from a file: a notebook's cells, and functions that were pickled for a worker.

use super::source_text;
use crate::capture::loaded_modules::LoadedModules;
use crate::heap::notebook::{self, Cell};
use crate::heap::pickled;
use crate::pyframes::{Function, Runtime};
use crate::remote::memory::Paged;
use crate::remote::{Process, Subject};
use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

/// A fork server or a shell may stand between a worker and the process that has sent it a function.
const MOST_ANCESTORS: usize = 3;

pub struct Lineage {
    pid: i32,
    /// The process itself, and then its ancestors that run Python. They are opened when first needed.
    processes: OnceCell<Vec<LoadedModules>>,
}

impl Lineage {
    pub fn of(pid: i32) -> Self {
        Self { pid, processes: OnceCell::new() }
    }

    fn processes(&self) -> &[LoadedModules] {
        self.processes.get_or_init(|| {
            let parent = |process: &Process| Process::open(process.status().ok()?.number("PPid") as i32).ok();
            let line = std::iter::successors(Process::open(self.pid).ok(), parent).take(1 + MOST_ANCESTORS);
            line.filter_map(|process| Some(LoadedModules::of(process).ok()?.0))
                .filter(|it| it.python.is_some())
                .collect()
        })
    }

    fn first_answer<T>(&self, ask: impl Fn(&Paged<Arc<dyn Subject>>, &Runtime) -> Option<T>) -> Option<T> {
        let of = |loaded: &LoadedModules| ask(&Paged::new(loaded.modules.subject.clone()), loaded.python.as_ref()?);
        self.processes().iter().find_map(of)
    }

    pub fn cell(&self, file: &str) -> Option<Cell> {
        self.first_answer(|memory, runtime| notebook::cell(memory, runtime, file))
    }

    /// `None` unless just one file has a function of that name on that line.
    pub fn file_of_pickled(&self, function: &Function) -> Option<String> {
        self.first_answer(|memory, runtime| {
            let mut all = pickled::functions(memory, runtime);
            all.retain(|it| {
                (&it.name, it.first_line) == (&function.name, function.first_line) && it.file != pickled::NO_FILE
            });
            let file = &all.first()?.file;
            all.iter().all(|other| other.file == *file).then(|| file.clone())
        })
    }

    /// A relative path means another file in a worker that has changed its folder.
    pub fn file(&self, path: &Path) -> Option<(String, SystemTime)> {
        self.processes().iter().find_map(|loaded| source_text::read(&loaded.target.files, path))
    }
}
