//! The one look at a core, by the same code as at a live process.

use super::inspection;
use super::thread_dump::{MOST_THREADS, StoppedThread, ThreadDumper};
use crate::capture::identity::{identify, rank};
use crate::capture::loaded_modules::find_python;
use crate::heap::{self, ObjectGraph, Samples};
use crate::phase::Phase;
use crate::pyframes::Runtime;
use crate::recording::{BlindSpot, Ending, Event, Identity, Record, Unseen, Update};
use crate::remote::core::{Core, Omissions};
use crate::remote::modules::Modules;
use anyhow::Result;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

pub struct CoreInspection {
    core: Arc<Core>,
    modules: Modules,
    python: Option<Arc<Runtime>>,
    warnings: Vec<String>,
    written: SystemTime,
}

impl CoreInspection {
    pub fn new(core: Core, written: SystemTime) -> Self {
        crate::capture::allowance::set_job(None);
        let core = Arc::new(core);
        let modules = Modules::new(core.clone(), &core.mappings);
        let (python, warnings) = find_python(&modules);
        Self { core, modules, python, warnings, written }
    }

    pub fn identity(&self) -> Identity {
        let Core { notes, command, .. } = &*self.core;
        Identity {
            pid: notes.pid,
            parent: notes.parent,
            name: notes.name.clone(),
            command: command.clone(),
            began_unix_ms: self
                .written
                .duration_since(UNIX_EPOCH)
                .map_or(0, |since| since.as_millis().min(1 << 46) as u64),
            rank: rank(|name| self.core.variable(name)),
            ..identify(&self.modules, self.python.as_deref())
        }
    }

    pub fn has_python(&self) -> bool {
        self.python.is_some()
    }

    /// Without `reads_objects`, the account stops at the allocators, which is much quicker.
    pub fn take(self, reads_objects: bool, wants_graph: bool) -> Result<(Vec<Record>, Option<ObjectGraph>)> {
        let _phase = Phase::begin("Reading the core");
        let (notes, python) = (&self.core.notes, self.python.as_deref());
        let mut reader = ThreadDumper::new(&self.modules, python, self.written);
        // gdb gives the signal with which it has stopped the process.
        let signal = Some(notes.signal).filter(|&signal| signal != 0 && signal != libc::SIGSTOP);
        let stack = |(index, (tid, state))| {
            let name = if index == 0 && signal.is_some() { "(took the signal)" } else { "" };
            reader.whole(StoppedThread { tid, name: name.into(), state })
        };
        let threads = self.core.threads().take(MOST_THREADS).enumerate().map(stack).collect();
        drop(reader);
        let (mut account, graph) = heap::take_account(
            &self.modules,
            python,
            &Samples::default(),
            reads_objects.then(super::account::room),
            wants_graph,
            &|| false,
        )?;
        let omissions = Omissions::of(&self.core);
        // Of each kind the verdict names the first, and these are the causes of any others.
        account.blind_spots.splice(..0, omissions.blind_spots);
        if python.is_some() && !reads_objects {
            account.blind_spots.push(BlindSpot::new(Unseen::Objects, "Python's objects were skipped, as asked."));
        }
        let mut records = inspection::records(&self.modules, self.identity(), account, threads, Ending::Dumped);
        records.extend(signal.map(|signal| Record::Process(0, Update::Event(0, Event::Signal(signal)))));
        records.extend(omissions.warnings.into_iter().chain(self.warnings).map(Record::warning));
        Ok((records, graph))
    }
}
