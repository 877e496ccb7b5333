//! `memattach report`

use super::{captures, terminal, values, viewing};
use crate::analysis::{Analysis, Memory};
use crate::report::{self, Format};
use anyhow::{Result, ensure};
use std::io::IsTerminal;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  memattach report capture --format svg --view peak -o peak.svg\n  memattach report capture --memory cuda"
)]
pub struct Arguments {
    /// A capture's folder, or its recording file. Several are merged, and so are the ranks in one folder
    #[arg(value_name = "DIR", required = true)]
    captures: Vec<PathBuf>,
    /// What to make
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    viewing: viewing::Arguments,
    /// Show only this process
    #[arg(long, value_parser = values::pid)]
    pid: Option<i32>,
}

pub fn run(Arguments { captures, format, viewing, pid }: Arguments) -> Result<()> {
    let would_garble = format.is_binary() && viewing.file().is_none() && std::io::stdout().is_terminal();
    ensure!(!would_garble, "that format is not text\nGive -o a file.");
    let files = captures::find(&captures)?;
    let mut recording = captures::read(&files)?;
    recording.processes.retain(|process| pid.is_none_or(|pid| pid == process.identity.pid));
    ensure!(
        !recording.processes.is_empty(),
        "the capture has no such process\nIts summary.json lists those that it has."
    );
    let memory =
        if format.is_for_devices() && viewing.memory == Memory::Host { Memory::Cuda(None) } else { viewing.memory };
    let recording = viewing::of_memory(recording, memory)?;
    let mut owners: Vec<_> =
        recording.processes.iter().map(|process| (&process.identity.host, process.identity.pid)).collect();
    owners.dedup();
    let pids: Vec<String> = owners.iter().map(|(_, pid)| pid.to_string()).collect();
    ensure!(
        format != Format::TorchSnapshot || pids.len() == 1,
        "a snapshot is of one process\nChoose one with --pid: {}.",
        pids.join(", ")
    );
    let analysis = Analysis::new(&recording);
    analysis
        .warnings
        .iter()
        .filter(|_| !format.carries_warnings())
        .for_each(|warning| terminal::tell(&format!("Warning: {warning}")));
    viewing.write(report::render(&analysis, format, &viewing.options()), &files)
}
