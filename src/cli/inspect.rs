//! `memattach inspect`

use super::attach::untouched;
use super::capture_folder::{self, CaptureFolder};
use super::{choice, conclusion};
use crate::capture::Inspection;
use crate::target::Process;
use anyhow::{Context, Result};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  memattach inspect 1234", arg_required_else_help = true)]
pub struct Arguments {
    #[command(flatten)]
    process: choice::Arguments,
    #[command(flatten)]
    folder: capture_folder::Arguments,
    /// Hold the process still meanwhile, for an exact picture with native stacks. That takes seconds
    #[arg(long)]
    pause: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let pid = arguments.process.resolve_one().map_err(untouched)?.context("no PID was given")?;
    let failed = |error: anyhow::Error| untouched(error.context(format!("cannot inspect {pid}")));
    let inspection = Process::open(pid).map_err(Into::into).and_then(Inspection::open).map_err(failed)?;
    let identity = inspection.identity();
    let (folder, mut writer) =
        CaptureFolder::claim(&arguments.folder, &identity.title(), identity.pid).map_err(untouched)?;
    match inspection.take(arguments.pause, |_, _, _| Ok(())) {
        // A failed write is tried again, and reported, with the rest.
        Ok(records) => drop(writer.append(records)),
        Err(error) => {
            folder.abandon();
            return Err(failed(error));
        }
    }
    conclusion::conclude(&folder, writer, conclusion::Stream::Output).map(drop)
}
