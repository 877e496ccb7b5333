//! `memattach report`

use super::{captures, terminal, values, viewing};
use crate::analysis::units::time;
use crate::analysis::{Analysis, Clock, Memory};
use crate::recording::Recording;
use crate::report::messages::warnings::warnings;
use crate::report::{self, Format, Options};
use anyhow::{Context, Result, ensure};
use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  memattach report capture --format svg --view peak -o peak.svg\n  memattach report capture --memory cuda\n  memattach report capture --from 5m --to 10m --explain"
)]
pub struct Arguments {
    /// A capture's folder or recording file, or PyTorch's snapshot. Several are merged, and so are the ranks in one folder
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
    /// Show only the stretch from this long into the recording: 90s, 5m, 1h30m
    #[arg(long, value_name = "TIME", value_parser = values::moment)]
    from: Option<Duration>,
    /// Show only the stretch up to this long into the recording
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    to: Option<Duration>,
    /// Also list each suspect that was dismissed, and why
    #[arg(long)]
    explain: bool,
    /// Count the lines of this installed package as your own code; may be given several times
    #[arg(long, value_name = "PACKAGE")]
    own: Vec<String>,
}

pub fn run(Arguments { captures, format, viewing, pid, from, to, explain, own }: Arguments) -> Result<()> {
    let would_garble = format.is_binary() && viewing.file().is_none() && std::io::stdout().is_terminal();
    ensure!(!would_garble, "that format is not text\nGive -o a file.");
    ensure!(
        !explain || format.can_explain(),
        "that format cannot list suspects\nUse --explain with text, markdown or json."
    );
    let files = captures::find(&captures)?;
    let mut recording = viewing.of_section(captures::read(&files)?)?;
    if from.is_some() || to.is_some() {
        recording = stretch_of(&recording, from, to)?;
    }
    recording.count_as_own(&own);
    recording.processes.retain(|process| pid.is_none_or(|pid| pid == process.identity.pid));
    ensure!(
        !recording.processes.is_empty(),
        "the capture has no such process\nIts summary.json lists those that it has."
    );
    let memory =
        if format.is_for_devices() && viewing.memory == Memory::Host { Memory::Cuda(None) } else { viewing.memory };
    // The page has every memory, and opens on the one that was asked for.
    let whole = (format == Format::Html).then(|| recording.clone());
    let recording = viewing::of_memory(recording, memory)?;
    let recording = whole.unwrap_or(recording);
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
    if !format.carries_warnings() {
        for warning in warnings(&analysis) {
            terminal::tell(&format!("Warning: {warning}"));
        }
    }
    let options = Options { explains: explain, opens_on: memory, ..viewing.options() };
    viewing.write(report::render(&analysis, format, &options), &files)
}

fn stretch_of(recording: &Recording, from: Option<Duration>, to: Option<Duration>) -> Result<Recording> {
    ensure!(
        recording.was_recorded(),
        "this capture is one look, and has no stretch of time\nLeave out --from and --to."
    );
    let length_ms = Clock::of(recording).length_ms;
    let from_ms = from.map_or(0, |from| from.as_millis() as u64);
    let to_ms = to.map_or(length_ms, |to| to.as_millis() as u64);
    let advice = format!("Both count from the start of the recording, which is {} long.", time(length_ms));
    ensure!(to.is_none() || from_ms < to_ms, "--from must be earlier than --to\n{advice}");
    recording.between(from_ms, to_ms).with_context(|| format!("nothing was recorded between --from and --to\n{advice}"))
}
