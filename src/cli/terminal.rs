//! Writing to the user. A closed pipe or terminal must never cost a capture.

use crate::analysis::Selection;
use crate::report::{Options, printable};
use crate::write_errors;
use anyhow::{Result, anyhow};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;

const WIDEST: usize = 120;

/// To standard error. The message may hold names from the target.
pub fn tell(message: &str) {
    let lines: Vec<String> = message.lines().map(printable).collect();
    let _ = writeln!(io::stderr(), "{}", lines.join("\n"));
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Output,
    Errors,
}

impl Stream {
    pub fn name_file(self, what: &str, path: &std::path::Path) -> Result<()> {
        self.print(format!("{what}: {}\n", printable(&path.to_string_lossy())))
    }

    pub fn print(self, text: impl AsRef<[u8]>) -> Result<()> {
        match self {
            Self::Output => print(text),
            Self::Errors => io::stderr().write_all(text.as_ref()).or(Ok(())),
        }
    }
}

pub fn print(content: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(content.as_ref()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(_) if has_hung_up() => Ok(()),
        result => result.map_err(|error| {
            anyhow!("cannot write to standard output: {}", write_errors::explain(&error, "send it elsewhere"))
        }),
    }
}

/// Whether standard output is a terminal that was closed.
fn has_hung_up() -> bool {
    nix::sys::termios::tcgetattr(io::stdout()).is_err_and(|error| error == nix::errno::Errno::EIO)
}

/// How text should look on standard output.
pub fn options(selection: Selection) -> Options {
    options_for(Stream::Output, selection)
}

pub fn options_for(stream: Stream, selection: Selection) -> Options {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let (output, errors) = (io::stdout(), io::stderr());
    let descriptor = if stream == Stream::Output { output.as_fd() } else { errors.as_fd() };
    let measured = terminal_size::terminal_size_of(descriptor).map(|(width, _)| usize::from(width.0));
    let width = measured.or_else(|| variable("COLUMNS")?.parse().ok());
    Options {
        selection,
        width: width.map_or(Options::default().width, |width| width.clamp(30, WIDEST)),
        colour: descriptor.is_terminal()
            && variable("NO_COLOR").is_none()
            && variable("TERM").is_some_and(|term| term != "dumb"),
        ..Options::default()
    }
}
