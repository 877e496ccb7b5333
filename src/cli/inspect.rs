//! `memattach inspect`

use super::attach::untouched;
use super::capture_folder::{self, CaptureFolder, give_to_caller};
use super::terminal::Stream;
use super::{choice, conclusion, heap_file};
use crate::capture::Inspection;
use crate::recording::WarningKind;
use crate::remote::Process;
use anyhow::{Context, Result, anyhow, ensure};
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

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
    /// Also write a core dump that gdb and `memattach core` open. The process is paused for that
    #[arg(long, value_name = "FILE")]
    save_core: Option<PathBuf>,
    #[command(flatten)]
    heap: heap_file::Arguments,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let choice::Choice { pid, group } =
        arguments.process.resolve_one().map_err(untouched)?.context("no PID was given")?;
    let failed = |error: anyhow::Error| untouched(error.context(format!("cannot inspect {pid}")));
    let inspection = Process::open(pid).map_err(Into::into);
    let inspection = inspection.and_then(|process| Inspection::open(process, group.as_ref())).map_err(failed)?;
    let (identity, has_python) = (inspection.identity(), inspection.has_python());
    // Saving a core cannot be given up half-way, so Ctrl-C then ends us at once.
    if arguments.save_core.is_none() {
        super::attach::interruption()?;
    }
    let (folder, writer) =
        CaptureFolder::claim(&arguments.folder, &identity.title(), identity.pid).map_err(untouched)?;
    let core = arguments.heap.check().and_then(|()| arguments.save_core.as_deref().map(create_core).transpose());
    let mut graph = None;
    let records = core.map_err(untouched).and_then(|core| {
        let discard = |_: &_| {
            if let Some(path) = &arguments.save_core {
                let _ = fs::remove_file(path);
            }
        };
        let taken = inspection.take(arguments.pause, core.as_ref(), arguments.heap.is_wanted());
        let (records, objects) = taken.inspect_err(discard).map_err(failed)?;
        graph = objects;
        Ok(records)
    });
    let recording = conclusion::conclude_look(folder, writer, records)?;
    let is_whole = !recording.warnings.has(WarningKind::CoreIncomplete);
    if let Some(path) = arguments.save_core.filter(|_| is_whole) {
        Stream::Output.name_file("Core", &path)?;
    }
    arguments.heap.save(graph, has_python)?;
    ensure!(is_whole, "the core is incomplete\nThe process runs on as before. The warning above says why.");
    Ok(())
}

fn create_core(path: &Path) -> Result<File> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    let explain = |error| anyhow!("cannot create {}: {error}\nGive --save-core a new file.", path.display());
    file.inspect(give_to_caller).map_err(explain)
}
