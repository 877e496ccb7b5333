//! `memattach diff`

use super::{captures, viewing};
use crate::analysis::{Analysis, Comparison, Memory};
use crate::report::comparison::{self, Format};
use anyhow::{Result, ensure};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  memattach diff before after\n  memattach diff captures --view peak --format svg -o diff.svg",
    arg_required_else_help = true
)]
pub struct Arguments {
    /// The earlier capture, or a folder with the tags baseline and candidate
    #[arg(value_name = "A")]
    before: PathBuf,
    /// The later capture
    #[arg(value_name = "B")]
    after: Option<PathBuf>,
    /// What to make
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    viewing: viewing::Arguments,
}

pub fn run(Arguments { before, after, format, viewing }: Arguments) -> Result<()> {
    let tagged = ["baseline", "candidate"].map(|tag| before.join(tag));
    ensure!(
        after.is_some() || tagged.iter().all(|folder| folder.is_dir()),
        "{} has no captures tagged baseline and candidate\nGive two captures, or make those with --tag.",
        before.display()
    );
    let [before, after] = after.map_or(tagged, |after| [before, after]).map(|path| captures::find(&[path]));
    let files = [before?, after?];
    let [before, after] = files.each_ref().map(|files| viewing.of_section(captures::read(files)?));
    let (before, after, options) = (before?, after?, viewing.options());
    let needs_devices = viewing.memory == Memory::Host && (before.is_imported() || after.is_imported());
    let memory = if needs_devices { Memory::Cuda(None) } else { viewing.memory };
    let (before, after) = (viewing::of_memory(before, memory)?, viewing::of_memory(after, memory)?);
    let sides = [&before, &after].map(Analysis::new);
    viewing.write(
        comparison::render(&Comparison::new(sides.each_ref(), &options.selection), format, &options),
        &files.concat(),
    )
}
