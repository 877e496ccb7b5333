//! The process of one session, as all of that session's threads see it. Little of it ever changes.

use super::loaded_modules::{LoadedModules, SharedModules};
use crate::arch::PageSize;
use crate::probe::channel::{Channel, Switch};
use crate::recording::Ending;
use crate::remote::Target;
use crate::remote::procfs::process::JobStop;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

pub struct SessionState {
    pub target: Arc<Target>,
    pub channel: Arc<Channel>,
    pub modules: SharedModules,
    pub began: Instant,
    pub rss_start: u64,
    /// Whether job control had stopped the process before it was touched.
    pub stop_at_start: Option<JobStop>,
    /// Whether a watchpoint has seen an extension take a reference that it still has.
    pub has_extensions_reference: AtomicBool,
    /// Where PyTorch may keep the node that a thread is running. It is looked for once a model is known.
    pub running_node_offsets: OnceLock<Vec<u64>>,
    /// Whether threads may queue their samples, which takes some memory and one more system call.
    pub may_queue: AtomicBool,
    /// A program may shut its embedded Python down and carry on.
    python_was_down: bool,
}

impl SessionState {
    pub fn new(
        loaded: LoadedModules,
        channel: Arc<Channel>,
        rss_start: u64,
        stop_at_start: Option<JobStop>,
        mapping_count: usize,
        may_queue: bool,
    ) -> Self {
        Self {
            target: loaded.target.clone(),
            channel,
            began: Instant::now(),
            rss_start,
            stop_at_start,
            may_queue: AtomicBool::new(may_queue),
            running_node_offsets: OnceLock::new(),
            has_extensions_reference: AtomicBool::new(false),
            python_was_down: loaded.is_python_tearing_down(),
            modules: SharedModules::new(loaded, mapping_count),
        }
    }

    pub fn elapsed_ms(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    pub fn page_size(&self) -> PageSize {
        self.target.process.platform.page_size
    }

    pub fn has_probes(&self) -> bool {
        self.channel.is_connected()
    }

    pub fn loaded(&self) -> Arc<LoadedModules> {
        self.modules.current()
    }

    /// Whether its memory is still as the program has left it: it runs on, or waits for us at its end.
    pub fn is_intact(&self) -> bool {
        match self.ending() {
            Some(Ending::Vanished | Ending::Replaced) => false,
            // Once Python has torn down, its objects are gone.
            Some(Ending::Exiting) => match self.channel.held_end() {
                Some(is_before_teardown) => is_before_teardown || !self.loaded().is_python_tearing_down(),
                None => false,
            },
            _ => true,
        }
    }

    /// How the process has ended, if it has. Nothing that is read from it afterwards may be believed.
    pub fn ending(&self) -> Option<Ending> {
        if !self.python_was_down && self.loaded().is_python_tearing_down() {
            return Some(Ending::Exiting);
        }
        let process = &self.target.process;
        match self.channel.switch(process) {
            Switch::Ours => None,
            Switch::Exited => Some(Ending::Exiting),
            Switch::Sandboxed => Some(Ending::Sandboxed),
            Switch::TakenOver => Some(Ending::TakenOver),
            Switch::Gone if process.rss().is_some() => Some(Ending::Replaced),
            Switch::Gone => Some(Ending::Vanished),
        }
    }
}
