//! Puts the target's code and pointers back, and unmaps the probes' tables.

use super::bootstrap::{self, InjectedCall, Script};
use super::installed::InstalledProbes;
use super::layout::channel;
use super::padding::CodePadding;
use super::patch::Patch;
use crate::remote::Process;
use crate::remote::ptrace::stop::{BadMoment, Thread, while_stopped};
use anyhow::{Context, Result};
use std::time::Duration;

/// Once the jumps are gone no thread enters a probe, so a further stop finds them empty.
const MOST_STOPS: usize = 3;

pub fn undo(process: &Process, patches: &[Patch]) -> Result<()> {
    for patch in patches {
        patch.undo(process).context("cannot restore its code")?;
    }
    Ok(())
}

/// Undoes every recorder's patches, such as those that a forked child has inherited. The probes must be switched off.
/// Without `padding` the tables stay mapped. Returns each time for which the process was held.
pub fn remove_from(process: &Process, padding: Option<&CodePadding>) -> Result<Vec<Duration>> {
    let mappings = process.mappings()?;
    let installed = InstalledProbes::find(process, &mappings);
    let padding = padding.filter(|padding| padding.is_in(&mappings));
    let mut has_patches = installed.patches.iter().any(|patch| patch.is_planted(process));
    let mut has_tables = padding.is_some() && installed.may_unmap_tables();
    let mut pauses = Vec::new();
    while (has_patches || has_tables) && pauses.len() < MOST_STOPS {
        let outcome = while_stopped(process, |threads| {
            undo(process, &installed.patches)?;
            Ok(padding.is_some_and(|padding| try_unmapping(process, threads, &installed, padding)))
        });
        match outcome {
            Ok((is_settled, pause)) => {
                pauses.push(pause);
                has_patches = false;
                has_tables &= !is_settled;
            }
            Err(error) if has_patches => return Err(error),
            Err(_) => break,
        }
    }
    Ok(pauses)
}

/// Returns false if another try is safe and may work. A thread that we have lost track of unmaps the tables by itself,
/// and a second try could hit what the target has mapped there since.
///
/// The trampoline pages and the channel's first pages stay, because a thread may be due to return into a probe.
/// Switched off and unpatched, no probe that is entered or returned into reaches the tables.
fn try_unmapping(
    process: &Process,
    threads: &mut [Thread],
    installed: &InstalledProbes,
    padding: &CodePadding,
) -> bool {
    let Some(region) = installed.region.filter(|_| installed.may_unmap_tables()) else { return false };
    let is_in_probe = |address: u64| installed.pages.iter().any(|page| page.range().contains(&address));
    if threads.iter().any(|thread| thread.resumes_in(process, is_in_probe)) {
        return false;
    }
    let step = InjectedCall::unmap(region.channel() + channel::KEPT, channel::SIZE - channel::KEPT);
    let outcome = bootstrap::run(process, threads, &Script::without_content(padding, vec![step]));
    !outcome.is_err_and(|error| error.is::<BadMoment>())
}
