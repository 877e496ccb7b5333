//! Follows the libraries that are loaded during a recording. One may bring an interpreter or an allocator.
//! Also plants again when the program has overwritten a hook.

use super::probing::clear_for_probes;
use crate::analysis::units::bytes;
use crate::capture::loaded_modules::find_python;
use crate::capture::options::Probing;
use crate::capture::state::SessionState;
use crate::capture::write::sender::RecordSender;
use crate::probe::{Hooks, ProbeKind, Probes};
use crate::recording::{BlindSpot, Unseen};
use crate::remote::modules::Modules;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// CPython chooses its allocator just before it makes its interpreter. Early on, that moment is waited for.
const START_UP: Duration = Duration::from_secs(5);
const START_PATIENCE: Duration = Duration::from_millis(200);
const START_PERIOD: Duration = Duration::from_millis(1);
/// Each planting stops the program, so one that keeps undoing them is left alone.
const MOST_REPLANTINGS: u32 = 8;
/// More growth than this while hooks were missing is a blind spot. Python's own start takes less.
const MOST_MISSED: u64 = 8 << 20;

pub struct DlopenWatcher<'a> {
    state: &'a SessionState,
    sender: &'a RecordSender,
    probing: Probing,
    loader_events: u64,
    /// Modules are numbered in the order in which they are found.
    newest_module: u32,
    /// The anonymous bytes when all hooks were last in place, and the growth while some were not.
    size_when_hooked: u64,
    missed: u64,
    replantings: u32,
    has_given_up: bool,
}

fn anonymous_bytes(state: &SessionState) -> u64 {
    state.target.process.status().map_or(0, |status| status.bytes("RssAnon"))
}

fn newest(modules: &Modules) -> u32 {
    modules.iter().map(|module| module.id).max().unwrap_or(0)
}

impl<'a> DlopenWatcher<'a> {
    /// The list of modules must still be the one that the probes were planted in.
    pub fn new(state: &'a SessionState, sender: &'a RecordSender, probing: Probing) -> Self {
        Self {
            state,
            sender,
            probing,
            loader_events: 0,
            newest_module: newest(&state.loaded().modules),
            size_when_hooked: anonymous_bytes(state),
            missed: 0,
            replantings: 0,
            has_given_up: false,
        }
    }

    /// Returns whether an interpreter or an allocator has been loaded.
    pub fn follow(&mut self, mut probes: Option<&mut Probes>) -> bool {
        let has_news = self.follow_libraries(probes.as_deref_mut());
        if let Some(probes) = probes
            && let Some(warning) = self.keep_hooks(probes)
        {
            self.sender.warn(warning);
        }
        has_news
    }

    /// Returns a warning if allocations have gone unseen.
    fn keep_hooks(&mut self, probes: &mut Probes) -> Option<String> {
        let state = self.state;
        self.await_python();
        let size = anonymous_bytes(state);
        let hooks = probes.check_hooks(&state.target.process, &state.loaded().modules);
        if hooks == Hooks::InPlace {
            self.size_when_hooked = size;
            return None;
        }
        // A library that has just been unloaded takes its hooks along.
        let is_current =
            !state.loaded().modules.loader_is_busy() && state.channel.loader_events() == self.loader_events;
        if self.has_given_up || state.ending().is_some() || (hooks == Hooks::Foreign && !is_current) {
            return None;
        }
        self.replantings += 1;
        let outcome = if hooks == Hooks::Foreign {
            Err(anyhow::anyhow!("another tool, such as a debugger or a profiler, has put its own in their place"))
        } else if self.replantings > MOST_REPLANTINGS {
            Err(anyhow::anyhow!("the program keeps overwriting them"))
        } else {
            self.extend(probes)
        };
        let size_now = anonymous_bytes(state).max(size);
        let missed = size_now.saturating_sub(self.size_when_hooked);
        self.size_when_hooked = size_now;
        let pid = state.target.process.pid;
        match outcome {
            Err(error) if state.ending().is_none() => {
                self.has_given_up = true;
                let sentence =
                    format!("Some allocations of process {pid} may have gone unseen, as probes were overwritten.");
                self.sender.note_blind_spot(BlindSpot::new(Unseen::Allocations, sentence));
                Some(format!(
                    "Some probes were overwritten, and were not planted again: {error:#}. What was allocated or freed \
                     through them since may be missing. Record again without that, or with --no-probes."
                ))
            }
            _ => {
                self.missed += missed;
                if self.missed <= MOST_MISSED {
                    return None;
                }
                let missed = bytes(std::mem::take(&mut self.missed) as f64);
                let sentence = format!("Process {pid} grew by {missed} while some of its allocations went unseen.");
                self.sender.note_blind_spot(BlindSpot::new(Unseen::Allocations, sentence));
                Some(
                    "The program overwrote some probes, and what it allocated until they were back has no line. \
                      The account still has it."
                        .into(),
                )
            }
        }
    }

    /// Returns when an interpreter that is about to start has chosen its allocator, or else soon.
    fn await_python(&self) {
        let Some(python) = self.state.loaded().python.clone() else { return };
        let deadline = (Instant::now() + START_PATIENCE).min(self.state.began + START_UP);
        while !python.is_started(&self.state.target.process)
            && self.state.ending().is_none()
            && Instant::now() < deadline
        {
            std::thread::sleep(START_PERIOD);
        }
    }

    /// Brings the probes up to date with the list of modules.
    fn extend(&self, probes: &mut Probes) -> anyhow::Result<()> {
        // A filter may have been installed since, by an instruction that no probe sees.
        let clearance = clear_for_probes(&self.state.target.process, self.probing, false);
        self.state.may_queue.fetch_and(clearance.as_ref().is_ok_and(|it| it.may_queue), Relaxed);
        clearance.map_err(anyhow::Error::msg)?;
        let loaded = self.state.loaded();
        let outcome = probes.extend(&loaded.modules, loaded.python.as_deref());
        self.state.modules.change(|loaded| loaded.set_probes(probes));
        outcome
    }

    /// Returns whether an interpreter or an allocator has been loaded.
    fn follow_libraries(&mut self, probes: Option<&mut Probes>) -> bool {
        let state = self.state;
        let hears_loader = probes.as_ref().is_some_and(|probes| probes.plan.has(ProbeKind::Loader));
        let events = state.channel.loader_events();
        if (hears_loader && events == self.loader_events) || state.ending().is_some() {
            return false;
        }
        // Until the loader is done, a new library's pointers are not yet relocated.
        if state.loaded().modules.loader_is_busy() || !state.modules.reread(Duration::MAX) {
            return false;
        }
        self.loader_events = events;
        let loaded = state.loaded();
        let known = std::mem::replace(&mut self.newest_module, newest(&loaded.modules));
        let new = || loaded.modules.iter().filter(|module| module.id > known);
        let brings_python = loaded.python.is_none() && new().any(|module| module.export("Py_GetVersion").is_some());
        if !brings_python && !new().any(|module| Probes::has_allocator(module)) {
            return false;
        }
        let (python, mut warnings) =
            if brings_python { find_python(&loaded.modules) } else { (loaded.python.clone(), Vec::new()) };
        state.modules.change(|loaded| loaded.python.clone_from(&python));
        if let Some(probes) = probes {
            match self.extend(probes) {
                Ok(()) => warnings.extend(probes.plan.warnings.iter().cloned()),
                Err(_) if state.ending().is_some() => {}
                Err(error) => warnings
                    .push(format!("An allocator that was loaded during the recording is not covered: {error:#}")),
            }
        }
        for warning in warnings {
            self.sender.warn(warning);
        }
        log::info!("process {}: it has loaded an interpreter or an allocator", state.target.process.pid);
        true
    }
}
