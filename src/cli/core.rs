//! `memattach core`

use super::capture_folder::{self, CaptureFolder};
use super::conclusion;
use crate::capture::Autopsy;
use crate::target::core::Core;
use anyhow::{Context, Result, anyhow};
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  memattach core core.1234 -o capture\n  coredumpctl dump | memattach core -",
    arg_required_else_help = true
)]
pub struct Arguments {
    /// A core, plain or compressed, or an apport report; - for standard input
    file: PathBuf,
    /// The executable, if it is no longer where the core says
    #[arg(long, value_name = "FILE")]
    exe: Option<PathBuf>,
    /// A folder with the files of the machine or image that the core is from
    #[arg(long, value_name = "DIR", default_value = "/", hide_default_value = true)]
    sysroot: PathBuf,
    /// Skip objects, holders and tensors, to get the stacks sooner
    #[arg(long)]
    no_objects: bool,
    #[command(flatten)]
    folder: capture_folder::Arguments,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let open = |path: &Path| {
        File::open(path).map_err(|error| anyhow!("cannot open {}: {error}\nCheck the path.", path.display()))
    };
    arguments.exe.as_deref().map(open).transpose()?;
    let is_piped = arguments.file == Path::new("-");
    let file = if is_piped { std::io::stdin().as_fd().try_clone_to_owned()?.into() } else { open(&arguments.file)? };
    let written = file.metadata()?.modified()?;
    let name = if is_piped { "standard input".into() } else { arguments.file.to_string_lossy() };
    let core = Core::open(file, arguments.exe.as_deref(), &arguments.sysroot)
        .with_context(|| format!("cannot read {name}"))?;
    let autopsy = Autopsy::new(core, written);
    let identity = autopsy.identity();
    let (folder, writer) = CaptureFolder::claim(&arguments.folder, &identity.title(), identity.pid)?;
    conclusion::conclude_look(folder, writer, autopsy.take(!arguments.no_objects)).map(drop)
}
