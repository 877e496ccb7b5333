//! `memattach watch`

use super::attach::Plan;
use super::capture_folder::{CaptureFolder, PAGE};
use super::lives::Lives;
use super::terminal::tell;
use super::{attach, listen, values};
use crate::capture::{self, Observer, Triggers};
use crate::recording::Identity;
use anyhow::Result;
use signal_hook::consts::SIGUSR1;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  memattach watch 1234\n  memattach watch 1234 --rss 8GiB --attach-late --once\n  memattach watch --container web",
    arg_required_else_help = true
)]
pub struct Arguments {
    #[command(flatten)]
    attach: attach::Arguments,
    #[command(flatten)]
    threshold: Threshold,
    /// Leave the process untouched until the first trigger. What it has allocated by then has holders, but no lines
    #[arg(long)]
    attach_late: bool,
    /// End after the first capture
    #[arg(long)]
    once: bool,
    /// Wait for the job to start, and go on after each restart, for as long as that takes
    #[arg(long, conflicts_with = "pid")]
    follow: bool,
    #[command(flatten)]
    listen: listen::Arguments,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Threshold {
    /// Also capture when a process's RSS reaches this: 512M, 8GiB, 1.5g
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub rss: Option<u64>,
}

impl Threshold {
    pub fn triggers(&self) -> Triggers {
        Triggers { rss: self.rss, asked: Arc::default(), once: false, pending: None }
    }
}

/// Says little, since it may go on for days, or share its terminal with the job.
pub struct Watcher {
    pub folder: CaptureFolder,
    pub announcement: Option<&'static str>,
    pub captures: u64,
}

pub const WATCHING: &str = "Watching";

impl Observer for Watcher {
    fn started(&mut self, identity: &Identity) {
        if let Some(verb) = &self.announcement {
            announce(verb, identity);
        }
    }

    fn captured(&mut self, reason: &str) {
        self.captures += 1;
        tell(&match self.folder.keep_moment(self.captures) {
            Ok(()) => format!("Captured, because {reason}: {}", self.folder.current_path().join(PAGE).display()),
            Err(error) => format!("Captured, because {reason}, but the reports could not be written yet: {error:#}"),
        });
    }
}

fn announce(verb: &str, identity: &Identity) {
    let hint = if verb == WATCHING {
        " It captures near a memory limit, on a failed allocation, on SIGUSR1, and at the end."
    } else {
        ""
    };
    tell(&format!("{verb} {} (pid {}).{hint}", identity.title(), identity.pid));
}

pub fn run(arguments: Arguments) -> Result<()> {
    let listening = arguments.listen.bind().map_err(attach::untouched)?;
    let process = &arguments.attach.process;
    let follows = (arguments.follow || process.names_a_group()) && !arguments.once;
    let first = if arguments.follow { None } else { Some(arguments.attach.prepare()?) };
    let interrupted = attach::interruption()?;
    let triggers = Triggers { once: arguments.once, ..arguments.threshold.triggers() };
    signal_hook::flag::register(SIGUSR1, triggers.asked.clone())?;
    let mut lives = Lives::new(&arguments.attach, &interrupted, arguments.follow);
    let mut next = first.map_or_else(|| lives.await_first(), |plan| Ok(Some(plan)))?;
    while let Some(plan) = next {
        listening.follow(&plan.writer, &plan.folder);
        watch_one_life(plan, triggers.clone(), arguments.attach_late, &interrupted)?;
        next = if follows { lives.await_restart()? } else { None };
    }
    Ok(())
}

fn watch_one_life(mut plan: Plan, mut triggers: Triggers, attaches_late: bool, interrupted: &AtomicBool) -> Result<()> {
    if attaches_late {
        let (identity, began) = (plan.session.identity(), Instant::now());
        announce(WATCHING, &identity);
        let is_over =
            || interrupted.load(SeqCst) || plan.options.duration.is_some_and(|duration| began.elapsed() >= duration);
        match capture::await_trigger(&mut plan.session, &triggers, is_over) {
            Ok(reason) => triggers.pending = Some(reason),
            Err(records) => return super::conclusion::conclude_look(plan.folder, plan.writer, Ok(records)).map(drop),
        }
    }
    let announcement = Some(if attaches_late { "Recording" } else { WATCHING });
    let watcher = Watcher { folder: plan.folder.clone(), announcement, captures: 0 };
    plan.options.triggers = Some(triggers);
    plan.record(interrupted, watcher)
}
