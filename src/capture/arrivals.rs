//! Follows the libraries that are loaded during a recording. One may bring an interpreter or an allocator.

use super::session::{Probing, reason_against_probes};
use super::stage::Stage;
use crate::probe::{Kind, Probes};
use crate::pyframes::Runtime;
use crate::target::modules::Modules;
use std::sync::Arc;
use std::time::Duration;

pub struct Arrivals<'a> {
    stage: &'a Stage,
    probing: Probing,
    loader_events: u64,
    /// Modules are numbered in the order in which they are found.
    newest_module: u32,
}

/// Also returns warnings.
pub fn find_python(modules: &Modules) -> (Option<Arc<Runtime>>, Vec<String>) {
    Runtime::find(modules).map_or_else(|warning| (None, vec![warning]), |runtime| (runtime.map(Arc::new), Vec::new()))
}

fn newest(modules: &Modules) -> u32 {
    modules.iter().map(|module| module.id).max().unwrap_or(0)
}

impl<'a> Arrivals<'a> {
    /// The scene must still be the one that the probes were planted in.
    pub fn new(stage: &'a Stage, probing: Probing) -> Self {
        Self { stage, probing, loader_events: 0, newest_module: newest(&stage.scene().modules) }
    }

    /// Returns warnings if anything of note has been loaded.
    pub fn follow(&mut self, probes: Option<&mut Probes>) -> Option<Vec<String>> {
        let stage = self.stage;
        let hears_loader =
            probes.iter().flat_map(|probes| &probes.plan.families).any(|family| family.hooks[0].kind == Kind::Loader);
        let events = stage.channel.loader_events();
        if (hears_loader && events == self.loader_events) || stage.ending().is_some() {
            return None;
        }
        // Until the loader is done, a new library's pointers are not yet relocated.
        if stage.scene().modules.loader_is_busy() || !stage.reread_modules(Duration::MAX) {
            return None;
        }
        self.loader_events = events;
        let scene = stage.scene();
        let known = std::mem::replace(&mut self.newest_module, newest(&scene.modules));
        let new = || scene.modules.iter().filter(|module| module.id > known);
        let brings_python = scene.python.is_none() && new().any(|module| module.export("Py_GetVersion").is_some());
        if !brings_python && !new().any(|module| Probes::has_allocator(module)) {
            return None;
        }
        let (python, mut warnings) =
            if brings_python { find_python(&scene.modules) } else { (scene.python.clone(), Vec::new()) };
        stage.change_scene(|scene| scene.python.clone_from(&python));
        if let Some(probes) = probes {
            // A filter may have been installed since, by an instruction that no probe sees.
            let refusal = reason_against_probes(&stage.target.process, self.probing, false).map(anyhow::Error::msg);
            match refusal.map_or_else(|| probes.extend(&scene.modules, python.as_deref()), Err) {
                Ok(()) => warnings.extend(probes.plan.warnings.iter().cloned()),
                Err(_) if stage.ending().is_some() => {}
                Err(error) => warnings
                    .push(format!("An allocator that was loaded during the recording is not covered: {error:#}")),
            }
            stage.change_scene(|scene| scene.set_probes(probes));
        }
        Some(warnings)
    }
}
