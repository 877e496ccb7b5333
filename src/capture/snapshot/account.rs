//! Takes a live process's account, within the memory that memattach may use.

use crate::capture::allowance::Allowance;
use crate::capture::loaded_modules::LoadedModules;
use crate::heap::{self, ObjectGraph, Samples};
use crate::interruption::Interruption;
use crate::phase::Phase;
use crate::recording::Account;
use crate::remote::Process;
use crate::remote::procfs::limits::Limits;
use crate::torch::Allocator;
use anyhow::Result;
use std::sync::OnceLock;
use std::time::Instant;

/// How much memory an account may take. Our own `ulimit -v` bounds it too.
pub fn room() -> u64 {
    let under_any_limit = Limits::of(std::process::id()).nearest().any.map_or(u64::MAX, |limit| limit.headroom() / 2);
    Allowance::reread().left().min(under_any_limit)
}

/// Why an account was given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
enum GivenUp {
    #[error("memattach was interrupted")]
    Interrupted,
    #[error("memory ran short")]
    ShortOfMemory,
}

fn reason_to_give_up(is_interrupted: bool, reads_objects: bool) -> Option<GivenUp> {
    if is_interrupted {
        return Some(GivenUp::Interrupted);
    }
    let allowance = Allowance::now();
    (allowance.is_exhausted() || (reads_objects && allowance.excess() > 0)).then_some(GivenUp::ShortOfMemory)
}

/// If memory runs short while objects are read, it starts over without them.
pub fn take(
    loaded: &LoadedModules,
    samples: Samples,
    reads_objects: bool,
    interruption: Interruption,
) -> Result<Account> {
    take_with_graph(loaded, samples, reads_objects, false, interruption).map(|(account, _)| account)
}

/// The same, and with `wants_graph` all objects too, if they could be read.
pub fn take_with_graph(
    loaded: &LoadedModules,
    samples: Samples,
    reads_objects: bool,
    wants_graph: bool,
    interruption: Interruption,
) -> Result<(Account, Option<ObjectGraph>)> {
    let process = &loaded.target.process;
    let began = Instant::now();
    let _phase = Phase::begin(format!("Reading the memory of process {}, which Ctrl-C skips", process.pid));
    let samples = Samples { inherited: inherited_allocators(loaded), ..samples };
    let is_interrupted = || interruption.has_come();
    let mut outcome = attempt(loaded, &samples, reads_objects.then(room), wants_graph, &is_interrupted);
    if reads_objects && outcome.as_ref().is_err_and(|error| error.downcast_ref() == Some(&GivenUp::ShortOfMemory)) {
        outcome = attempt(loaded, &samples, Some(0), false, &is_interrupted);
    }
    let taken = outcome?;
    log::info!("process {}: its account took {:.2?}, with objects: {reads_objects}", process.pid, began.elapsed());
    Ok(taken)
}

/// The driver may take seconds to answer, so a process that is held should be let go first.
pub fn with_cards(mut account: Account, loaded: &LoadedModules) -> Account {
    let process = &loaded.target.process;
    if inherited_allocators(loaded).is_empty() {
        let current = process.mappings().ok().filter(|it| !it.is_empty()).map(|it| loaded.modules.updated(&it));
        crate::cuda::add_cards(&mut account, process, current.as_ref().unwrap_or(&loaded.modules));
    }
    account
}

/// An account for comparison, which nobody waits for. It has no devices, and takes only half of the spare memory.
pub fn take_quietly(loaded: &LoadedModules, gives_way: &(dyn Fn() -> bool + Sync)) -> Option<Account> {
    let began = Instant::now();
    let samples = Samples { inherited: inherited_allocators(loaded), ..Samples::default() };
    let (account, _) = attempt(loaded, &samples, Some(room() / 2), false, gives_way).ok()?;
    log::info!("process {}: a snapshot took {:.2?}", loaded.target.process.pid, began.elapsed());
    Some(Account { devices: Vec::new(), tensors: Vec::new(), ..account })
}

/// `room` is the memory for reading objects, if they are wanted.
fn attempt(
    loaded: &LoadedModules,
    samples: &Samples,
    room: Option<u64>,
    wants_graph: bool,
    is_interrupted: &(dyn Fn() -> bool + Sync),
) -> Result<(Account, Option<ObjectGraph>)> {
    let reason = OnceLock::new();
    let is_cancelled = || {
        if let Some(due) = reason_to_give_up(is_interrupted(), room.is_some_and(|room| room > 0)) {
            reason.get_or_init(|| due);
        }
        reason.get().is_some()
    };
    let python = loaded.python.as_deref();
    let taken = heap::take_account(&loaded.modules, python, samples, room, wants_graph, &is_cancelled);
    crate::sys::give_back_freed_memory();
    Allowance::reread();
    taken.map_err(|error| match reason.get() {
        Some(&reason) => reason.into(),
        None => error.into(),
    })
}

/// A forked worker has copies of its parent's CUDA allocators, but none of the memory that they describe.
fn inherited_allocators(loaded: &LoadedModules) -> Vec<Allocator> {
    let process = &loaded.target.process;
    if process.is_forked()
        && let Ok(status) = process.status()
        && let Ok(parent) = Process::open(status.number("PPid") as i32)
    {
        return Allocator::all(process, &loaded.modules).into_iter().filter(|it| it.is_also_in(&parent)).collect();
    }
    Vec::new()
}

pub fn with_caveat(mut account: Account, is_whole: bool) -> Account {
    if !is_whole {
        account.warnings.push("The process ended while its memory was being read, so the account is partial.".into());
    }
    account
}
