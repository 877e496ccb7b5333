//! The recorder that the Python package starts, as a child of the process that it records.
//!
//! Each message is one line of JSON. The first on standard output says that recording has begun, or why it cannot. The
//! recording ends with any line on standard input, or its end, and the last message says where the reports are.
//! Meanwhile the process and its workers may put [questions](super::questions) on a socket that the first names.

use super::attach::{self, Method};
use super::capture_folder::{self, CaptureFolder};
use super::terminal::{self, Stream};
use super::{conclusion, questions, values};
use crate::capture::{self, Observer, Options, Requests, Start};
use crate::common::cause;
use crate::recording::Identity;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_parser = values::pid)]
    pid: i32,
    #[command(flatten)]
    folder: capture_folder::Arguments,
    #[command(flatten)]
    method: Method,
    /// Take questions
    #[arg(long)]
    listen: bool,
}

struct Driver {
    listener: Option<(UnixListener, PathBuf)>,
    warning: Option<String>,
    socket: Option<PathBuf>,
}

impl Observer for Driver {
    fn connect(&mut self, requests: Requests) {
        if let Some((listener, path)) = self.listener.take() {
            std::thread::spawn(move || questions::answer_all(&listener, &requests));
            self.socket = Some(path);
        }
    }

    fn started(&mut self, _: &Identity) {
        send(&json!({"socket": self.socket.as_ref().map(|path| path.to_string_lossy()), "warning": self.warning}));
    }
}

/// If nobody reads this any more, the reports are still written.
fn send(message: &Value) {
    let _ = terminal::print(format!("{message}\n"));
}

pub fn run(arguments: &Arguments) -> Result<()> {
    record(arguments).inspect_err(|error| send(&json!({"error": format!("{error:#}")})))
}

fn record(arguments: &Arguments) -> Result<()> {
    let interrupted = attach::interruption()?;
    let mut line = String::new();
    // The target must first allow us to trace it, for which it needs our PID.
    ensure!(std::io::stdin().read_line(&mut line)? > 0, "the process has not asked for a recording");
    let flag = interrupted.clone();
    std::thread::spawn(move || {
        let _ = std::io::stdin().read_line(&mut line);
        flag.store(true, SeqCst);
    });
    let session = attach::prepare(arguments.pid)?;
    let private = || tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir();
    let socket_folder = arguments.listen.then(private).transpose().context("cannot make a temporary folder")?;
    let listen = |path: PathBuf| UnixListener::bind(&path).map(|listener| (listener, path));
    let listener = socket_folder.as_ref().map(|folder| listen(folder.path().join("socket"))).transpose();
    let listener = listener.context("cannot make a socket in the temporary folder; try a shorter TMPDIR")?;
    let mut driver = Driver { listener, warning: None, socket: None };

    let claim = |wanted| CaptureFolder::claim(wanted, &session.identity().title(), arguments.pid);
    let fallback = arguments.folder.in_new_folder();
    let (folder, mut writer) = claim(&arguments.folder).or_else(|error| {
        let claimed = claim(&fallback)?;
        driver.warning = Some(format!("{}. This one goes into {}", cause(&error), claimed.0.path.display()));
        anyhow::Ok(claimed)
    })?;
    let options = Options { is_driven: true, ..arguments.method.options(None) };
    let outcome = capture::record(Start::Attach(Box::new(session)), &options, &interrupted, &mut writer, &mut driver);
    if writer.recording().processes.is_empty() {
        folder.abandon();
        return outcome;
    }
    let text = conclusion::save(&folder, writer, Stream::Output).into_summary(&folder)?;
    send(&json!({"folder": std::path::absolute(folder.current_path())?.to_string_lossy(), "text": text}));
    outcome
}
