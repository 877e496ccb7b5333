//! `memattach PID`

use super::capture_folder::{self, CaptureFolder};
use super::choice::Choice;
use super::conclusion;
use super::progress::ProgressLine;
use super::terminal::Stream;
use super::{choice, values};
use crate::capture::{self, Observer, Options, Probing, Session, Start};
use crate::probe::channel::SHORTEST_PATIENCE;
use crate::recording::Writer;
use crate::remote::Process;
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
    pub process: choice::Arguments,
    /// How long to record: 60, 90s, 5m, 1h30m [default: until Ctrl-C, or until the process exits]
    #[arg(short, long, value_name = "TIME", value_parser = values::duration, allow_negative_numbers = true)]
    pub duration: Option<Duration>,
    #[command(flatten)]
    folder: capture_folder::Arguments,
    #[command(flatten)]
    method: Method,
}

const TRACE_LENGTH: usize = 10_000;

#[derive(clap::Args)]
#[group(skip)]
pub struct Method {
    /// Plant nothing in the process, and estimate from page faults alone. Where perf is forbidden, that stops its threads briefly
    #[arg(long)]
    no_probes: bool,
    /// Plant probes even under a seccomp filter that cannot be checked, and that might kill the process
    #[arg(long, conflicts_with = "no_probes")]
    force_probes: bool,
    /// Skip the closing account of all memory, for which a process that is exiting would wait a few seconds
    #[arg(long)]
    no_account: bool,
    /// How long a sampled thread may wait for memattach. On an overloaded machine, more loses fewer samples [default: 50ms]
    #[arg(long, value_name = "TIME", env = "MEMATTACH_MAX_WAIT", value_parser = values::max_wait)]
    max_wait: Option<Duration>,
    /// How many of the latest events of PyTorch's allocator to keep for each GPU [default: 10000]
    #[arg(long, value_name = "EVENTS", value_parser = clap::value_parser!(u32).range(..=10_000_000))]
    cuda_trace: Option<u32>,
}

impl Method {
    pub fn options(&self, duration: Option<Duration>) -> Options {
        let probing = match (self.no_probes, self.force_probes) {
            (true, _) => Probing::Never,
            (_, true) => Probing::Forced,
            _ => Probing::WhereSafe,
        };
        Options {
            duration,
            probing,
            accounts: !self.no_account,
            max_wait: self.max_wait.unwrap_or(SHORTEST_PATIENCE),
            trace_length: self.cuda_trace.map_or(TRACE_LENGTH, |events| events as usize),
            is_driven: false,
            group: None,
            triggers: None,
        }
    }
}

/// A recording for which everything is ready, and nothing has been touched.
pub struct Plan {
    pub session: Session,
    pub options: Options,
    pub folder: CaptureFolder,
    pub writer: Writer,
}

impl Arguments {
    pub fn choose(&self) -> Result<Choice> {
        self.process.resolve().map_err(untouched)?.context("no PID was given")
    }

    pub fn prepare(&self) -> Result<Plan> {
        self.plan(self.choose()?, 0)
    }

    /// For the job after so many `restarts`.
    pub fn plan(&self, Choice { pid, group }: Choice, restarts: u64) -> Result<Plan> {
        let session = prepare(pid)?;
        let identity = session.identity();
        let (folder, writer) =
            CaptureFolder::claim(&self.folder.after(restarts), &identity.title(), identity.pid).map_err(untouched)?;
        Ok(Plan { session, options: Options { group, ..self.method.options(self.duration) }, folder, writer })
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    arguments.prepare()?.record(&*interruption()?, ProgressLine::new(arguments.duration))
}

pub fn prepare(pid: i32) -> Result<Session> {
    let session = Process::open(pid).map_err(Into::into).and_then(Session::prepare);
    session.map_err(|error| untouched(error.context(format!("cannot attach to {pid}"))))
}

/// Puts the state of the target between an error's cause and its remedy.
pub fn with_state(error: anyhow::Error, state: &str) -> anyhow::Error {
    let message = format!("{error:#}");
    let (cause, remedy) = message.split_once('\n').unwrap_or((&message, ""));
    anyhow!("{cause}\n{}", format!("{state} {remedy}").trim_end())
}

pub fn untouched(error: anyhow::Error) -> anyhow::Error {
    with_state(error, "Nothing was changed.")
}

/// A flag that Ctrl-C and its relatives set from now on.
pub fn interruption() -> Result<Arc<AtomicBool>> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        crate::sys::count_interruptions(signal)?;
        flag::register(signal, interrupted.clone())?;
    }
    // With a handler, a file-size limit is a failed write like any other.
    flag::register(SIGXFSZ, Arc::default())?;
    Ok(interrupted)
}

impl Plan {
    pub fn record(self, interrupted: &AtomicBool, mut observer: impl Observer) -> Result<()> {
        let Self { session, options, folder, mut writer } = self;
        let pid = session.identity().pid;
        let outcome =
            capture::record(Start::Attach(Box::new(session)), &options, interrupted, &mut writer, &mut observer);
        drop(observer);
        if writer.recording().processes.is_empty() {
            folder.abandon();
        } else {
            conclusion::conclude(&folder, writer, Stream::Output)?;
        }
        outcome.map_err(|error| {
            with_state(error.context(format!("cannot attach to {pid}")), "The process runs on as before.")
        })
    }
}
