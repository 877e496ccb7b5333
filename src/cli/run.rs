//! `memattach run`

use super::capture_folder::{self, CaptureFolder};
use super::check::Budgets;
use super::supervisor::{self, Job};
use super::terminal::{Stream, tell};
use super::watch::{Threshold, WATCHING, Watcher};
use super::{attach, conclusion, listen};
use crate::capture::{self, Start};
use crate::common::cause;
use crate::recording::{Identity, Recording};
use crate::remote::ptrace::launch;
use anyhow::{Result, anyhow, ensure};
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  memattach run -- python train.py\n  torchrun --nproc-per-node 8 --no-python memattach run -o captures -- python train.py",
    arg_required_else_help = true
)]
pub struct Arguments {
    #[command(flatten)]
    folder: capture_folder::Arguments,
    #[command(flatten)]
    method: attach::Method,
    /// Also capture near a memory limit, on a failed allocation and on SIGUSR1, as `watch` does
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    threshold: Threshold,
    #[command(flatten)]
    listen: listen::Arguments,
    #[command(flatten)]
    budgets: Budgets,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD", help_heading = None)]
    command: Vec<OsString>,
}

/// As a shell would, so that the first `execve` is the one that succeeds.
fn find_program(name: &OsStr) -> Option<PathBuf> {
    let is_program =
        |path: &PathBuf| path.is_file() && nix::unistd::access(path, nix::unistd::AccessFlags::X_OK).is_ok();
    if name.as_encoded_bytes().contains(&b'/') {
        Some(name.into()).filter(is_program)
    } else {
        std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|folder| Path::new(".").join(folder).join(name))
            .find(is_program)
    }
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let (name, program) = (&arguments.command[0], find_program(&arguments.command[0]));
    let mut command = Command::new(program.as_deref().unwrap_or(Path::new(name)));
    command.arg0(name).args(&arguments.command[1..]);
    let Some(program) = program else { supervisor::become_command(command) };
    arguments.listen.check()?;
    let job = supervisor::split(command, arguments.watches())?;
    match (record(&arguments, job, &program), arguments.budgets.are_given()) {
        (recording, true) => arguments.budgets.judge(&recording?, Default::default(), Stream::Errors),
        (recording, false) => {
            if let Err(error) = recording {
                tell(&format!("memattach: {error:#}"));
            }
            Ok(ExitCode::SUCCESS)
        }
    }
}

impl Arguments {
    fn watches(&self) -> bool {
        self.watch || self.threshold.rss.is_some() || self.listen.is_given()
    }
}

fn record(arguments: &Arguments, Job { pid, gate }: Job, program: &Path) -> Result<Recording> {
    let words: Vec<String> = arguments.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let name = program.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let title = Identity { name, command: words, python: Some(Default::default()), ..Identity::default() }.title();
    let wanted = arguments.folder.for_own_rank();
    let (folder, mut writer) = CaptureFolder::claim(&wanted, &title, pid).or_else(|error| {
        tell(&format!("memattach: {}. Trying a new folder instead.", cause(&error)));
        CaptureFolder::claim(&wanted.in_new_folder(), &title, pid)
            .map_err(|error| attach::with_state(error, "The job runs unrecorded."))
    })?;
    signal_hook::flag::register(libc::SIGXFSZ, Default::default())?;
    match arguments.listen.bind() {
        Ok(listening) => listening.follow(&writer, &folder),
        Err(error) => tell(&format!("memattach: {}. The job is recorded all the same.", cause(&error))),
    }
    let mut options = arguments.method.options(None);
    options.triggers = arguments.watches().then(|| arguments.threshold.triggers());
    let start = Start::Launch { pid, gate: Some(gate).filter(|_| !launch::grants_privileges(program)) };
    let announcement = Some(if arguments.watches() { WATCHING } else { "Recording" });
    let (mut watcher, has_ended) =
        (Watcher { folder: folder.clone(), announcement, captures: 0 }, AtomicBool::new(false));
    let outcome = std::thread::scope(|scope| {
        let recorder = scope.spawn(|| capture::record(start, &options, &has_ended, &mut writer, &mut watcher));
        supervisor::await_end(pid, || {
            if let Some(triggers) = &options.triggers {
                triggers.asked.store(true, SeqCst);
            }
        });
        has_ended.store(true, SeqCst);
        recorder.join().unwrap_or_else(|_| Err(anyhow!("memattach has a bug; see above")))
    });
    let is_empty = writer.recording().processes.is_empty();
    if is_empty {
        folder.clone().abandon();
    }
    ensure!(
        !is_empty,
        "{title} could not be recorded\nIt ran as it would have without memattach. `memattach doctor` says what is in the way."
    );
    let recording = conclusion::conclude(&folder, writer, Stream::Errors)?;
    outcome.map(|()| recording)
}
