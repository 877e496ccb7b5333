//! The file of `--save-heap`. It gets its name only when it is whole.

use super::capture_folder::give_to_caller;
use super::terminal::Stream;
use crate::heap::{ObjectGraph, write_heapsnapshot};
use crate::phase::Phase;
use crate::write_errors;
use anyhow::{Result, anyhow, bail, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tempfile::NamedTempFile;

const ENDING: &str = ".heapsnapshot";
const ELSEWHERE: &str = "give --save-heap a file in another folder";
const BUFFER_SIZE: usize = 256 << 10;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Also write all objects and their references, without values, for the Memory panel of Chrome's DevTools
    #[arg(long, value_name = "FILE.heapsnapshot")]
    save_heap: Option<PathBuf>,
}

impl Arguments {
    pub fn is_wanted(&self) -> bool {
        self.save_heap.is_some()
    }

    /// Refuses a path that will not do, before the long part.
    pub fn check(&self) -> Result<()> {
        let Some(path) = &self.save_heap else { return Ok(()) };
        let name = path.display();
        ensure!(
            path.to_string_lossy().ends_with(ENDING),
            "DevTools would not open {name}\nGive --save-heap a name that ends in {ENDING}."
        );
        let outcome = match path.symlink_metadata() {
            Ok(_) => bail!("{name} exists already\nGive --save-heap a new file."),
            Err(error) if error.kind() == ErrorKind::NotFound => draft_for(path).map(drop),
            Err(error) => Err(error),
        };
        outcome.map_err(|error| anyhow!("cannot create {name}: {}", write_errors::explain(&error, ELSEWHERE)))
    }

    /// For when the rest of the capture has been written.
    pub fn save(&self, graph: Option<ObjectGraph>, has_python: bool) -> Result<()> {
        let Some(path) = &self.save_heap else { return Ok(()) };
        let problem = match graph.map(|graph| write(graph, path)) {
            Some(Ok(())) => return Stream::Output.name_file("Heap", path),
            Some(Err(error)) if error.get_ref().is_some_and(|it| it.is::<GivenUp>()) => format!("{error}\n"),
            Some(Err(error)) => write_errors::explain(&error, ELSEWHERE) + " ",
            None if has_python => "Python's objects could not be read\nSee the summary above. ".into(),
            None => "no Python that memattach can read was found\nOnly a Python program's heap can be saved. ".into(),
        };
        bail!("cannot save the heap as {}: {problem}The rest of the capture is whole.", path.display())
    }
}

/// A private file beside `path`, which is removed when it is dropped.
fn draft_for(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let create =
        |draft: &Path| File::options().write(true).create_new(true).mode(0o600).open(draft).inspect(give_to_caller);
    tempfile::Builder::new().prefix("memattach-heap-").suffix(".partial").make_in(folder, create)
}

fn write(graph: ObjectGraph, path: &Path) -> io::Result<()> {
    let _phase = Phase::begin("Saving the heap, which Ctrl-C skips");
    let is_given_up = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, is_given_up.clone())?;
    }
    let draft = draft_for(path)?;
    let mut out = BufWriter::with_capacity(BUFFER_SIZE, Interruptible { file: draft.as_file(), is_given_up });
    write_heapsnapshot(graph, &mut out)?;
    out.into_inner()?;
    Ok(draft.persist_noclobber(path).map(drop)?)
}

#[derive(Debug, thiserror::Error)]
#[error("memattach was interrupted")]
struct GivenUp;

struct Interruptible<'f> {
    file: &'f File,
    is_given_up: Arc<AtomicBool>,
}

impl Write for Interruptible<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_given_up.load(Relaxed) { Err(io::Error::other(GivenUp)) } else { self.file.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
