//! Plants the probes. After every single write the target is in a state that runs correctly.

use super::bootstrap::{self, AddressTaken};
use super::channel::Channel;
use super::headroom;
use super::installed::Unpatched;
use super::layout::state;
use super::preparation::{Preparation, prepare};
use super::removal::undo;
use super::shared_region::SharedRegion;
use crate::arch::relocation::Move;
use crate::pyframes::Runtime;
use crate::remote::Process;
use crate::remote::modules::Modules;
use crate::remote::ptrace::stop::{Thread, while_stopped_logging_delays};
use anyhow::{Context, Result, ensure};
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

/// How often addresses are chosen anew because the target has taken one meanwhile.
const MOST_RETRIES: usize = 8;

pub struct Planted {
    pub channel: Arc<Channel>,
    pub preparation: Preparation,
    /// For how long all threads were stopped.
    pub pause: Duration,
}

/// `held` is the process's only thread, if the caller has stopped it. `open_channel` runs during the stop, and gets
/// the new memory file if one was made.
pub fn install(
    process: &Process,
    modules: &Modules,
    python: Option<&Runtime>,
    new_channel: bool,
    mut held: Option<&mut Thread>,
    open_channel: impl Fn(Option<File>, SharedRegion) -> Result<Arc<Channel>> + Sync,
) -> Result<Planted> {
    let mut retries = 0;
    loop {
        let preparation = prepare(process, modules, python, new_channel)?;
        // The inner error asks for another preparation.
        let work = |threads: &mut [Thread]| {
            let file = match preparation.map(process, threads) {
                Err(error) if error.is::<AddressTaken>() => return Ok(Err(error)),
                result => result?,
            };
            let channel = open_channel(file, preparation.region)
                .and_then(|channel| preparation.check_code(process).map(|()| channel))
                .inspect_err(|_| preparation.unmap(process, threads))?;
            preparation.patch(process, threads, &channel)?;
            Ok(Ok(channel))
        };
        let (outcome, pause) = match held.as_deref_mut() {
            Some(thread) => (work(std::slice::from_mut(thread))?, Duration::ZERO),
            None => {
                // Standard error may block, so this comes before the stop, and not at all if a thread is held.
                preparation.log(process.pid);
                while_stopped_logging_delays(process, work)?
            }
        };
        match outcome {
            Ok(channel) => return Ok(Planted { channel, preparation, pause }),
            Err(error) if retries == MOST_RETRIES => return Err(error),
            Err(_) => retries += 1,
        }
    }
}

impl Preparation {
    fn map(&self, process: &Process, threads: &mut [Thread]) -> Result<Option<File>> {
        if self.script.steps.is_empty() {
            return Ok(None);
        }
        let locked_before = headroom::locked_bytes(process);
        let file = bootstrap::run(process, threads, &self.script)?;
        headroom::check_after_mapping(process, locked_before).inspect_err(|_| self.unmap(process, threads))?;
        Ok(Some(file))
    }

    /// This is safe only as long as no thread has run with the patches.
    fn unmap(&self, process: &Process, threads: &mut [Thread]) {
        bootstrap::take_back(process, threads, &self.script, self.script.steps.len());
    }

    /// This comes before any thread is moved into a trampoline page, so that a failure leaves nothing behind.
    fn check_code(&self, process: &Process) -> Result<()> {
        let unpatched = Unpatched::new(process, &self.installed);
        let jumps = self.pages.iter().flat_map(|page| &page.patches).filter(|patch| patch.is_jump());
        for jump in jumps {
            ensure!(jump.is_undone(&unpatched), "its code changed while memattach was attaching");
        }
        Ok(())
    }

    fn patch(&self, process: &Process, threads: &mut [Thread], channel: &Channel) -> Result<()> {
        let mut code = [0; 2 * state::ALLOCATOR_CODE_COUNT as usize];
        for (pair, range) in code.chunks_exact_mut(2).zip(&self.plan.allocator_code) {
            pair.copy_from_slice(&[range.start, range.end - range.start]);
        }
        channel.write_state(process, state::ALLOCATOR_CODE, &code)?;
        channel.write_state(process, state::TEARDOWN_FLAG, &[self.plan.teardown_flag.unwrap_or(0)])?;

        let moves: Vec<Move> = self.pages.iter().flat_map(|page| page.moves.iter().copied()).collect();
        for thread in threads {
            move_out_of_the_way(process, thread, &moves)?;
        }
        let patches = self.pages.iter().flat_map(|page| &page.patches);
        undo(process, &self.installed.patches)?;
        for patch in self.installed.masks(self.region).iter().chain(patches) {
            patch.plant(process)?;
        }
        Ok(channel.set_switch(process, true)?)
    }
}

/// Moves a thread that would resume inside replaced bytes to the same instruction in a trampoline page.
fn move_out_of_the_way(process: &Process, thread: &mut Thread, moves: &[Move]) -> Result<()> {
    let moved = |address| moves.iter().find(|it| it.from == address).map(|it| it.to);
    if let Some(pc) = moved(thread.registers().pc()) {
        thread.set_registers(thread.registers().with_pc(pc))?;
    }
    for signal_return in thread.signal_returns(process) {
        if let Some(pc) = moved(signal_return.pc) {
            process.write(signal_return.stored_at, &pc.to_le_bytes()).context("a signal handler is in the way")?;
        }
    }
    Ok(())
}
