//! `memattach demo`. The program is our own child, which the kernel lets us trace without privileges.

use super::capture_folder::{self, CaptureFolder};
use super::progress::ProgressLine;
use super::{attach, terminal, values};
use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

const SCRIPT_NAME: &str = "thumbnail_service.py";
const SCRIPT: &str = include_str!("thumbnail_service.py");

#[derive(clap::Args)]
#[command(after_help = "Example:\n  memattach demo --duration 10")]
pub struct Arguments {
    /// How long to record
    #[arg(short, long, value_name = "TIME", value_parser = values::duration, default_value = "5")]
    duration: Duration,
    #[command(flatten)]
    folder: capture_folder::Arguments,
    #[command(flatten)]
    method: attach::Method,
}

/// Ends when its standard input closes, so it cannot outlive us.
struct Program(Child);

impl Program {
    /// Also returns the PID that it announces.
    fn start(command: &mut Command) -> Result<(Self, i32)> {
        // In a group of its own, it does not get the user's Ctrl-C.
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        let mut program = Self(command.spawn()?);
        let mut line = String::new();
        BufReader::new(program.0.stdout.take().context("it has no output")?).read_line(&mut line)?;
        let pid = line.trim().strip_prefix("READY ").and_then(|pid| pid.parse().ok()).context("it did not start")?;
        Ok((program, pid))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (folder, writer) = CaptureFolder::claim(&arguments.folder, "demo", std::process::id() as i32)?;
    let with_python = || {
        folder.write(SCRIPT_NAME, SCRIPT)?;
        let (program, pid) =
            Program::start(Command::new("python3").arg("-I").arg(std::path::absolute(folder.path.join(SCRIPT_NAME))?))?;
        let session = attach::prepare(pid)?;
        ensure!(session.identity().python.is_some(), "this Python is not supported");
        terminal::tell("Started a small Python service that leaks. Now attaching to it, as `memattach PID` would.");
        Ok((program, session))
    };
    let without_python = |_| {
        folder.remove(SCRIPT_NAME);
        let started = Program::start(Command::new(std::env::current_exe()?).arg("demo-program"));
        let (program, pid) = started.context("cannot start the demo's program")?;
        let session = attach::prepare(pid)?;
        terminal::tell("Found no usable python3, so started a native program that leaks. Now attaching to it.");
        anyhow::Ok((program, session))
    };
    match with_python().or_else(without_python) {
        Ok((_program, session)) => {
            let plan =
                attach::Plan { session, options: arguments.method.options(Some(arguments.duration)), folder, writer };
            plan.record(&*attach::interruption()?, ProgressLine::new(Some(arguments.duration)))
        }
        Err(error) => {
            folder.abandon();
            Err(error)
        }
    }
}

pub fn leak_natively() -> Result<()> {
    std::thread::spawn(|| {
        let mut sent = Vec::new();
        // A gigabyte at most.
        while sent.len() < 8000 {
            sent.push(make_thumbnail(sent.len() as u8));
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    terminal::print(format!("READY {}\n", std::process::id()))?;
    Ok(std::io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

#[inline(never)]
fn make_thumbnail(shade: u8) -> Vec<u8> {
    let photo = std::hint::black_box(vec![shade | 1; 1 << 20]);
    photo[..128 << 10].to_vec()
}
