//! The folder that a capture is written into. Captures hold source text, so only their owner may read them.

use super::values;
use crate::analysis::{Analysis, Memory};
use crate::capture;
use crate::recording::{FILE_NAME, Folder, Writer, Written};
use crate::report::{self, Format, Options};
use crate::write_errors;
use anyhow::{Result, anyhow, bail};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

pub use crate::recording::give_to_caller;

pub const ELSEWHERE: &str = "choose another folder with -o";
/// Where the recording that we are replacing waits until there is a new one.
const PREVIOUS: &str = "recording.previous";
pub const PAGE: &str = "report.html";
const MOMENTS_KEPT: u64 = 5;
const REPORTS: [(&str, Format); 3] =
    [("summary.json", Format::Json), (PAGE, Format::Html), ("flamegraph.svg", Format::Svg)];

const DEVICE_REPORTS: [(&str, Format); 2] = [("report-cuda.html", Format::Html), ("flamegraph-cuda.svg", Format::Svg)];

#[derive(clap::Args, Clone, Default)]
#[group(skip)]
pub struct Arguments {
    /// The folder to write into [default: a new one, named after the program, its PID and the time]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Write into a subfolder of this name, to keep several captures together
    #[arg(long, value_name = "NAME", value_parser = values::tag)]
    tag: Option<String>,
    /// Replace a capture that is already in the folder
    #[arg(long)]
    overwrite: bool,
    /// Count the lines of this installed package as your own code; may be given several times
    #[arg(long, value_name = "PACKAGE")]
    own: Vec<String>,
    /// The further level for one of a launcher's ranks, or for a job that has restarted.
    #[arg(skip)]
    subfolder: Option<String>,
}

impl Arguments {
    /// With a subfolder for our rank, if a launcher has given us one.
    pub fn for_own_rank(&self) -> Self {
        let rank = capture::rank(|name| std::env::var(name).ok());
        Self { subfolder: rank.map(|rank| format!("{}-rank{rank}", plain(&capture::host_name()))), ..self.clone() }
    }

    /// Each life of a job has its own capture. A new folder is named after its PID in any case.
    pub fn after(&self, restarts: u64) -> Self {
        let subfolder = (restarts > 0 && self.output.is_some()).then(|| format!("restart-{restarts}"));
        Self { subfolder, ..self.clone() }
    }

    pub fn in_new_folder(&self) -> Self {
        Self { output: None, ..self.clone() }
    }
}

pub fn is_rank_folder(folder: &Path) -> bool {
    folder.to_string_lossy().rsplit_once("-rank").is_some_and(|(_, rank)| rank.parse::<u32>().is_ok())
}

#[derive(Clone)]
pub struct CaptureFolder {
    /// Where it was when it was claimed.
    pub path: PathBuf,
    pub recording: Written,
    folder: Arc<Folder>,
    has_previous: bool,
    pub own_packages: Vec<String>,
}

impl CaptureFolder {
    /// Makes the folder and an empty recording in it.
    pub fn claim(arguments: &Arguments, program: &str, pid: i32) -> Result<(Self, Writer)> {
        // `run` may do this only now that its job has a process of its own.
        write_errors::survive_file_size_limit();
        let name = default_name(program, pid);
        let mut subfolders = PathBuf::new();
        if arguments.output.is_none() {
            subfolders.push(&name);
        }
        subfolders.extend(arguments.tag.iter().chain(&arguments.subfolder));
        let chosen = arguments.output.clone().unwrap_or_default();
        let path: PathBuf = chosen.iter().chain(&subfolders).collect();
        let failed =
            |error| anyhow!("cannot write into {}: {}", path.display(), write_errors::explain(&error, ELSEWHERE));

        let spare_parents = [std::env::current_dir(), std::env::temp_dir().canonicalize()];
        let spares = spare_parents.into_iter().flatten().map(|parent| parent.join(&name)).collect();
        let folder = Arc::new(Folder::make(&chosen, &subfolders, spares).map_err(failed)?);
        let mut names = REPORTS.iter().chain(&DEVICE_REPORTS).map(|(name, _)| *name).chain([FILE_NAME]);
        if !arguments.overwrite && names.any(|name| folder.holds(name)) {
            bail!(
                "{} already holds a capture\nChoose another folder with -o, add --tag NAME, or pass --overwrite.",
                path.display()
            );
        }
        let has_previous = arguments.overwrite && folder.rename(FILE_NAME, PREVIOUS).is_ok();
        let writer = Writer::create(folder.clone()).inspect_err(|_| put_back(&folder, has_previous)).map_err(failed)?;
        let own_packages = arguments.own.clone();
        Ok((Self { path, recording: writer.written(), folder, has_previous, own_packages }, writer))
    }

    /// Where it is now.
    pub fn current_path(&self) -> PathBuf {
        self.folder.path()
    }

    /// A sentence, if it was deleted or moved since it was claimed.
    pub fn what_befell_it(&self) -> Option<String> {
        let current = self.current_path();
        let (old, new) = (self.path.display(), current.display());
        match (self.folder.is_remade(), current == self.path) {
            (false, true) => None,
            (false, false) => Some(format!("{old} was moved meanwhile. The capture is in {new}.")),
            (true, true) => Some(format!("{old} was deleted meanwhile, so it was made again.")),
            (true, false) => Some(format!("{old} was deleted meanwhile. The capture is in {new}.")),
        }
    }

    /// Leaves everything as it was before `claim`.
    pub fn abandon(self) {
        self.remove(FILE_NAME);
        put_back(&self.folder, self.has_previous);
    }

    /// Writes as many of the reports as it can.
    pub fn write_reports(&self, analysis: &Analysis) -> io::Result<()> {
        if self.has_previous {
            self.remove(PREVIOUS);
        }
        let mut outcome = Ok(());
        for (name, format) in REPORTS {
            outcome = outcome.and(self.write(name, report::render(analysis, format, &Default::default())));
        }
        let view = analysis.recording.on_devices(None);
        let of_devices = view.as_ref().map(|(view, _)| Analysis::new(view));
        for (name, format) in DEVICE_REPORTS {
            match &of_devices {
                Some(of_devices) => {
                    let shown = if format == Format::Html { analysis } else { of_devices };
                    let options = Options { opens_on: Memory::Cuda(None), ..Options::default() };
                    outcome = outcome.and(self.write(name, report::render(shown, format, &options)));
                }
                // One from a capture that was overwritten would mislead.
                None => self.remove(name),
            }
        }
        outcome
    }

    /// Writes the reports of the recording so far, and keeps a copy of it and of the last few before.
    pub fn keep_moment(&self, number: u64) -> Result<()> {
        let name = |number: u64| format!("trigger-{number}.memattach");
        let failed = |error| anyhow!("{}", write_errors::explain(&error, ELSEWHERE));
        self.write(&name(number), self.recording.bytes()?).map_err(failed)?;
        if let Some(old) = number.checked_sub(MOMENTS_KEPT) {
            self.remove(&name(old));
        }
        let mut recording = self.recording.read()?;
        recording.count_as_own(&self.own_packages);
        self.write_reports(&Analysis::new(&recording)).map_err(failed)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> io::Result<()> {
        self.remove(name);
        self.folder.create(name)?.write_all(content.as_ref()).inspect_err(|_| self.remove(name))
    }

    pub fn remove(&self, name: &str) {
        let _ = self.folder.remove(name);
    }
}

fn put_back(folder: &Folder, has_previous: bool) {
    if has_previous {
        let _ = folder.rename(PREVIOUS, FILE_NAME);
    }
    folder.unmake();
}

fn plain(name: &str) -> String {
    name.replace(|c: char| !c.is_alphanumeric() && !".-".contains(c), "_")
}

fn default_name(program: &str, pid: i32) -> PathBuf {
    let program: String = plain(program).chars().take(40).collect();
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
    let name = format!("memattach-{program}-{pid}-{now}");
    let mut names =
        (1..).map(|number| PathBuf::from(if number == 1 { name.clone() } else { format!("{name}-{number}") }));
    names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default()
}
