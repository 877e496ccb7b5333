//! `memattach report`

use super::capture_folder::give_to_caller;
use super::{captures, terminal};
use crate::analysis::{Analysis, Measure, Selection, View};

use crate::report::{self, Format, Options};
use anyhow::{Context, Result, bail};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  memattach report memattach-train.py-1234-* --format svg --view peak -o peak.svg")]
pub struct Arguments {
    /// A capture's folder, or its recording file. Several are merged, and so are the ranks in one folder
    #[arg(value_name = "DIR", required = true)]
    captures: Vec<PathBuf>,
    /// What to make
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    /// Which memory to show
    #[arg(long, value_enum, default_value_t)]
    view: View,
    /// How to count it; the allocated view is always requested bytes
    #[arg(long, value_enum, default_value_t)]
    measure: Measure,
    /// The file to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let files = captures::find(&arguments.captures)?;
    let recording = captures::read(&files)?;
    let analysis = Analysis::new(&recording);
    // The other formats carry their warnings inside.
    if matches!(arguments.format, Format::Folded | Format::Svg | Format::Lines) {
        analysis.warnings.iter().for_each(|warning| terminal::tell(&format!("Warning: {warning}")));
    }
    let selection = Selection { view: arguments.view, measure: arguments.measure };
    let Some(output) = arguments.output.filter(|output| output != Path::new("-")) else {
        return terminal::print(&report::render(&analysis, arguments.format, &terminal::options(selection)));
    };
    let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    if files.iter().any(|file| identity(file) == identity(&output)) {
        bail!("{} is the recording itself\nNothing was changed. Give -o another file.", output.display());
    }
    let (text, is_new) =
        (report::render(&analysis, arguments.format, &Options { selection, ..Options::default() }), !output.exists());
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&output);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", output.display()))?;
    if is_new {
        give_to_caller(&output);
    }
    Ok(())
}
