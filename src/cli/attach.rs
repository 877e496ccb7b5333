//! `memattach PID`

use super::capture_folder::{self, CaptureFolder};
use super::progress::ProgressLine;
use super::{choice, terminal, values};
use crate::analysis::{Analysis, Selection};
use crate::capture::{Observer, Options, Probing, Session};
use crate::recording::Writer;
use crate::report::{self, Format, printable};
use crate::target::Process;
use anyhow::{Context, Result, anyhow};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    process: choice::Arguments,
    /// How long to record: 60, 90s, 5m, 1h30m [default: until Ctrl-C, or until the process exits]
    #[arg(short, long, value_name = "TIME", value_parser = values::duration, allow_negative_numbers = true)]
    duration: Option<Duration>,
    #[command(flatten)]
    folder: capture_folder::Arguments,
    /// Change nothing in the process, and estimate from page faults alone
    #[arg(long)]
    no_probes: bool,
    /// Plant probes even under a seccomp filter that cannot be checked, and that might kill the process
    #[arg(long, conflicts_with = "no_probes")]
    force_probes: bool,
}

impl Arguments {
    pub fn names_a_process(&self) -> bool {
        self.process.pid.is_some() || self.process.name.is_some()
    }

    /// Everything that can be refused before the process is touched.
    pub fn prepare(&self) -> Result<(Session, Options, CaptureFolder, Writer)> {
        let pid = self.process.resolve().map_err(untouched)?.context("no PID was given")?;
        let session = prepare(pid)?;
        let identity = session.identity();
        let (folder, writer) =
            CaptureFolder::claim(&self.folder, &identity.title(), identity.pid).map_err(untouched)?;
        let probing = match (self.no_probes, self.force_probes) {
            (true, _) => Probing::Never,
            (_, true) => Probing::Forced,
            _ => Probing::WhereSafe,
        };
        Ok((session, Options { duration: self.duration, probing }, folder, writer))
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (session, options, folder, writer) = arguments.prepare()?;
    record(session, options, folder, writer, |_| ProgressLine::new(options.duration))
}

pub fn prepare(pid: i32) -> Result<Session> {
    let session = Process::open(pid).map_err(Into::into).and_then(Session::prepare);
    session.map_err(|error| untouched(error.context(format!("cannot attach to {pid}"))))
}

/// Puts the state of the target between an error's cause and its remedy.
fn with_state(error: anyhow::Error, state: &str) -> anyhow::Error {
    let message = format!("{error:#}");
    let (cause, remedy) = message.split_once('\n').unwrap_or((&message, ""));
    anyhow!("{cause}\n{}", format!("{state} {remedy}").trim_end())
}

pub fn untouched(error: anyhow::Error) -> anyhow::Error {
    with_state(error, "Nothing was changed.")
}

/// `observer` is given the flag that ends the recording.
pub fn record<O: Observer>(
    session: Session,
    options: Options,
    folder: CaptureFolder,
    mut writer: Writer,
    observer: impl FnOnce(Arc<AtomicBool>) -> O,
) -> Result<()> {
    let interrupted = Arc::new(AtomicBool::new(false));
    // A second Ctrl-C ends us at once, which the target survives at any instant.
    flag::register_conditional_default(SIGINT, interrupted.clone())?;
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        flag::register(signal, interrupted.clone())?;
    }
    // With a handler, a file-size limit is a failed write like any other.
    flag::register(SIGXFSZ, Arc::default())?;

    let pid = session.identity().pid;
    let outcome = session.record(options, &interrupted, &mut writer, &mut observer(interrupted.clone()));
    if let Err(error) = outcome {
        folder.abandon();
        return Err(with_state(error.context(format!("cannot attach to {pid}")), "The process runs on as before."));
    }
    let saved = writer.compact();
    let recording = writer.into_recording();
    let analysis = Analysis::new(&recording);
    let saved = saved.and(folder.write_reports(&analysis));
    terminal::print(&report::render(&analysis, Format::Text, &terminal::options(Selection::LIVE)))?;
    saved.map_err(|error| {
        let folder = folder.path.display();
        anyhow!("cannot write everything into {folder}: {error}\nThe process runs on as before. Make room, then try `memattach report` on that folder.")
    })?;
    terminal::print(&format!("Report: {}\n", printable(&folder.path.join(capture_folder::PAGE).to_string_lossy())))
}
