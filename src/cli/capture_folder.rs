//! The folder that a capture is written into. Captures hold source text, so only their owner may read them.

use super::values;
use crate::analysis::Analysis;
use crate::capture;
use crate::recording::{self, Writer};
use crate::report::{self, Format};
use anyhow::{Result, anyhow, bail};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub const PAGE: &str = "report.html";
const MOMENTS_KEPT: u64 = 5;
const REPORTS: [(&str, Format); 3] =
    [("summary.json", Format::Json), (PAGE, Format::Html), ("flamegraph.svg", Format::Svg)];

const DEVICE_REPORTS: [(&str, Format); 2] = [(report::DEVICE_PAGE, Format::Html), ("flamegraph-cuda.svg", Format::Svg)];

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
    /// The further level for one of a launcher's ranks.
    #[arg(skip)]
    rank: Option<String>,
}

impl Arguments {
    /// With a subfolder for our rank, if a launcher has given us one.
    pub fn for_own_rank(&self) -> Self {
        let rank = capture::rank(|name| std::env::var(name).ok());
        Self { rank: rank.map(|rank| format!("{}-rank{rank}", plain(&capture::host_name()))), ..self.clone() }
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
    pub path: PathBuf,
    /// The folders that we made, innermost first.
    made: Vec<PathBuf>,
    /// Where the recording that we are replacing waits until there is a new one.
    previous: Option<PathBuf>,
}

impl CaptureFolder {
    /// Makes the folder and an empty recording in it.
    pub fn claim(arguments: &Arguments, program: &str, pid: i32) -> Result<(Self, Writer)> {
        let mut path = arguments.output.clone().unwrap_or_else(|| default_name(program, pid));
        path.extend(arguments.tag.iter().chain(&arguments.rank));
        let exists = |path: &Path| path.symlink_metadata().is_ok();
        let holds_capture = REPORTS
            .iter()
            .chain(&DEVICE_REPORTS)
            .map(|(name, _)| *name)
            .chain([recording::FILE_NAME])
            .any(|name| exists(&path.join(name)));
        if holds_capture && !arguments.overwrite {
            bail!(
                "{} already holds a capture\nChoose another folder with -o, add --tag NAME, or pass --overwrite.",
                path.display()
            );
        }
        let missing = path.ancestors().take_while(|folder| !folder.as_os_str().is_empty() && !exists(folder));
        let mut folder = Self { made: missing.map(Path::to_owned).collect(), path, previous: None };
        match folder.start_recording() {
            Ok(writer) => Ok((folder, writer)),
            Err(error) => {
                let error =
                    anyhow!("cannot write into {}: {error}\nChoose another folder with -o.", folder.path.display());
                folder.put_back();
                Err(error)
            }
        }
    }

    pub fn recording(&self) -> PathBuf {
        self.path.join(recording::FILE_NAME)
    }

    fn start_recording(&mut self) -> io::Result<Writer> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        self.made.iter().for_each(|folder| give_to_caller(folder));
        let aside = self.recording().with_extension("previous");
        self.previous = fs::rename(self.recording(), &aside).is_ok().then_some(aside);
        Writer::create(&self.recording()).inspect(|_| give_to_caller(&self.recording()))
    }

    /// Leaves everything as it was before `claim`.
    pub fn abandon(self) {
        let _ = fs::remove_file(self.recording());
        self.put_back();
    }

    fn put_back(self) {
        self.previous.iter().for_each(|previous| drop(fs::rename(previous, self.recording())));
        self.made.iter().for_each(|folder| drop(fs::remove_dir(folder)));
    }

    /// Writes as many of the reports as it can.
    pub fn write_reports(&self, analysis: &Analysis) -> io::Result<()> {
        give_to_caller(&self.recording());
        self.previous.iter().for_each(|previous| drop(fs::remove_file(previous)));
        let written =
            REPORTS.map(|(name, format)| self.write(name, report::render(analysis, format, &Default::default())));
        let view = analysis.recording.on_devices(None);
        let of_devices = view.as_ref().map(|(view, _)| Analysis::new(view));
        let write_or_remove = |(name, format)| match &of_devices {
            Some(analysis) => self.write(name, report::render(analysis, format, &Default::default())),
            // One from a capture that was overwritten would mislead.
            None => fs::remove_file(self.path.join(name)).or(Ok(())),
        };
        written.into_iter().chain(DEVICE_REPORTS.map(write_or_remove)).collect()
    }

    /// Writes the reports of the recording so far, and keeps a copy of it and of the last few before.
    pub fn keep_moment(&self, number: u64) -> Result<()> {
        let name = |number: u64| format!("trigger-{number}.memattach");
        self.write(&name(number), fs::read(self.recording())?)?;
        number.checked_sub(MOMENTS_KEPT).into_iter().for_each(|old| drop(fs::remove_file(self.path.join(name(old)))));
        Ok(self.write_reports(&Analysis::new(&recording::read(&self.recording())?))?)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> io::Result<()> {
        let path = self.path.join(name);
        // Never through a link that someone has put there.
        let _ = fs::remove_file(&path);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        give_to_caller(&path);
        file.write_all(content.as_ref()).inspect_err(|_| drop(fs::remove_file(&path)))
    }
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
    names.find(|name| !name.exists()).unwrap_or_default()
}

/// Under `sudo`, what we make belongs to whoever typed the command.
pub fn give_to_caller(path: &Path) {
    let id = |variable| std::env::var(variable).ok()?.parse().ok();
    if nix::unistd::geteuid().is_root() {
        // Some file systems have no owners to change.
        let _ = lchown(path, id("SUDO_UID"), id("SUDO_GID"));
    }
}
