//! The arguments that say which bytes to show, and where to write them.

use super::capture_folder::give_to_caller;
use super::{terminal, values};
use crate::analysis::{Measure, Memory, Selection, View};
use crate::recording::Recording;
use crate::report::Options;
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::io::Write;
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
    /// The file to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn of_memory(recording: Recording, memory: Memory) -> Result<Recording> {
    let Memory::Cuda(only) = memory else { return Ok(recording) };
    let name = only.map_or("a GPU".into(), |index| format!("cuda:{index}"));
    let view = recording.on_devices(only).with_context(|| {
        format!("the capture has nothing on {name}\nIts summary lists the devices that the job used.")
    });
    Ok(view?.0)
}

impl Arguments {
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
        let is_new = !output.exists();
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(output);
        file.and_then(|mut file| file.write_all(content.as_ref()))
            .with_context(|| format!("cannot write {}", output.display()))?;
        if is_new {
            give_to_caller(output);
        }
        Ok(())
    }
}
