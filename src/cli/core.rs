//! `memattach core`

use super::capture_folder::{self, CaptureFolder};
use super::terminal::{Stream, tell};
use super::{conclusion, heap_file, values};
use crate::capture::CoreInspection;
use crate::common::cause;
use crate::remote::core::Core;
use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd::geteuid;
use std::fs::File;
use std::io::{self, IsTerminal};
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
    /// As root, read the files that the core names with this user's rights [default: the core's owner]
    #[arg(long, value_name = "USER", value_parser = values::user)]
    user: Option<u32>,
    /// Skip objects, holders and tensors, to get the stacks sooner
    #[arg(long, conflicts_with = "save_heap")]
    no_objects: bool,
    #[command(flatten)]
    heap: heap_file::Arguments,
    #[command(flatten)]
    folder: capture_folder::Arguments,
}

/// Ctrl-C simply ends it. That leaves nothing behind, as the unpacked core has no name and the folder is made last.
pub fn run(arguments: Arguments) -> Result<()> {
    ensure!(
        geteuid().is_root() || arguments.user.is_none_or(|user| user == geteuid().as_raw()),
        "only root can read as another user\nLeave out --user, or use sudo."
    );
    if let Some(executable) = &arguments.exe {
        open(executable, "Give --exe the program's file.")?;
    }
    let (file, name) = if arguments.file == Path::new("-") {
        ensure!(!io::stdin().is_terminal(), "standard input is a terminal\nPipe a core in, or give its file.");
        (io::stdin().as_fd().try_clone_to_owned()?.into(), "standard input".into())
    } else {
        let remedy = "Give the core's own file. For the folder of a capture, use `memattach report`.";
        (open(&arguments.file, remedy)?, arguments.file.to_string_lossy())
    };
    // A folder or file that will not do is refused before the long part.
    let own_pid = std::process::id() as i32;
    uninterrupted(|| {
        let (folder, _) = CaptureFolder::claim(&arguments.folder, "core", own_pid)?;
        // The heap may be meant for that folder.
        let checked = arguments.heap.check();
        folder.abandon();
        checked
    })?;

    let written = file.metadata()?.modified()?;
    let core = Core::open(file, arguments.exe.as_deref(), &arguments.sysroot, arguments.user)
        .with_context(|| format!("cannot read {name}"))?;
    let inspection = CoreInspection::new(core, written);
    let (identity, has_python) = (inspection.identity(), inspection.has_python());
    let (records, graph) = inspection.take(!arguments.no_objects, arguments.heap.is_wanted())?;
    let records = conclusion::with_fetched_names(records);

    let claim = |wanted| CaptureFolder::claim(wanted, &identity.title(), identity.pid);
    let in_new_folder = arguments.folder.in_new_folder();
    let (saved, folder) = uninterrupted(|| {
        let (folder, mut writer) = claim(&arguments.folder).or_else(|error| {
            tell(&format!("memattach: {}. Trying a new folder instead.", cause(&error)));
            claim(&in_new_folder)
        })?;
        // A failed write is tried again, and reported, with the rest.
        let _ = writer.append(records);
        Ok((conclusion::save(&folder, writer, Stream::Output), folder))
    })?;
    saved.announce(&folder)?;
    arguments.heap.save(graph, has_python)
}

fn open(path: &Path, remedy_for_folder: &str) -> Result<File> {
    let file = File::open(path).map_err(|error| {
        let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
        let remedy = if is_denied { "Use sudo, or ask its owner." } else { "Check the path." };
        anyhow!("cannot open {}: {error}\n{remedy}", path.display())
    })?;
    ensure!(!file.metadata()?.is_dir(), "{} is a folder\n{remedy_for_folder}", path.display());
    Ok(file)
}

/// Ctrl-C and its relatives take effect only after `work`, so that it leaves no half-made folder.
fn uninterrupted<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    let before = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let result = work();
    before.thread_set_mask()?;
    result
}
