//! The arguments that say which bytes to show, and where to write them.

use super::capture_folder::give_to_caller;
use super::{terminal, values};
use crate::analysis::{Measure, Memory, Selection, View};
use crate::recording::Recording;
use crate::report::Options;
use crate::write_errors;
use anyhow::{Context, Result, anyhow, ensure};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Which bytes to show
    #[arg(long, value_enum, default_value_t)]
    view: View,
    /// How to count them; the allocated view is always requested bytes
    #[arg(long, value_enum, default_value_t)]
    measure: Measure,
    /// Which memory: host, cuda, or cuda:N
    #[arg(long, value_parser = values::memory, default_value = "host")]
    pub memory: Memory,
    /// Show only what was allocated during the section or test with this name
    #[arg(long, value_name = "NAME")]
    section: Option<String>,
    /// The file to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// PyTorch's snapshot has no host memory, so its devices are shown in any case.
pub fn of_memory(recording: Recording, memory: Memory) -> Result<Recording> {
    let memory = if memory == Memory::Host && recording.is_imported() { Memory::Cuda(None) } else { memory };
    let Memory::Cuda(only) = memory else { return Ok(recording) };
    let name = only.map_or("a GPU".into(), |index| format!("cuda:{index}"));
    let view = recording.on_devices(only).with_context(|| {
        format!("the capture has nothing on {name}\nIts summary lists the devices that the job used.")
    });
    Ok(view?.0)
}

impl Arguments {
    pub fn of_section(&self, recording: Recording) -> Result<Recording> {
        const NAMES_SHOWN: usize = 5;
        let Some(name) = &self.section else { return Ok(recording) };
        recording.of_section(name).with_context(|| {
            let sections = recording.processes.iter().flat_map(|process| &process.sections.list);
            let names: BTreeSet<&str> = sections.map(|section| section.name.as_str()).collect();
            let mut names = Vec::from_iter(names);
            names.sort_by_key(|other| !other.to_lowercase().contains(&name.trim().to_lowercase()));
            let advice = match names.len() {
                0 => "It has none. pytest's tests are sections, and memattach.section() marks others.".into(),
                1..=NAMES_SHOWN => format!("It has {}.", names.join(", ")),
                count => format!(
                    "It has {}, and {} more that summary.json lists.",
                    names[..NAMES_SHOWN].join(", "),
                    count - NAMES_SHOWN
                ),
            };
            format!("the capture has no section called {name}\n{advice}")
        })
    }

    pub fn file(&self) -> Option<&Path> {
        self.output.as_deref().filter(|output| *output != Path::new("-"))
    }

    pub fn options(&self) -> Options {
        let selection = Selection { view: self.view, measure: self.measure };
        self.file().map_or_else(|| terminal::options(selection), |_| Options { selection, ..Options::default() })
    }

    /// Never over one of the `recordings`.
    pub fn write(&self, content: impl AsRef<[u8]>, recordings: &[PathBuf]) -> Result<()> {
        let Some(output) = self.file() else { return terminal::print(content) };
        let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
        let is_free = recordings.iter().all(|file| identity(file) != identity(output) || identity(file).is_none());
        ensure!(is_free, "{} is the recording itself\nNothing was changed. Give -o another file.", output.display());
        create_or_empty(output).and_then(|mut file| file.write_all(content.as_ref())).map_err(|error| {
            anyhow!("cannot write {}: {}", output.display(), write_errors::explain(&error, "give -o another file"))
        })
    }
}

/// Only a file that this very call has made is given away.
fn create_or_empty(path: &Path) -> io::Result<File> {
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
        }
        result => result.inspect(give_to_caller),
    }
}
