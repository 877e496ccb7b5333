//! The commands: arguments in, library calls, messages out.

mod attach;
mod capture_folder;
mod captures;
mod check;
mod choice;
mod conclusion;
mod core;
mod demo;
mod diff;
mod doctor;
mod driven;
mod heap_file;
mod help;
mod inspect;
mod listen;
mod lives;
mod logging;
mod progress;
mod questions;
mod report;
mod run;
mod supervisor;
mod terminal;
mod top;
mod values;
mod viewing;
mod watch;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use std::process::ExitCode;

/// Finds the line that holds a running program's memory. Nothing is restarted, edited or installed.
#[derive(Parser)]
#[command(
    version,
    args_conflicts_with_subcommands = true,
    arg_required_else_help = true,
    after_help = "Examples:\n  memattach 1234 --duration 60\n  memattach --name train.py\n  memattach demo"
)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    attach: attach::Arguments,
    #[command(flatten)]
    logging: logging::Arguments,
}

#[derive(Subcommand)]
enum Command {
    /// Start a command, and record it from its first instruction
    Run(run::Arguments),
    /// Account for everything that is in a process's memory now. It only reads
    Inspect(inspect::Arguments),
    /// The same from a core dump, with each thread's stack
    Core(core::Arguments),
    /// Stay with a process, and capture it when it nears a memory limit or dies
    Watch(watch::Arguments),
    /// Record a process, and watch its memory by line as it changes
    Top(top::Arguments),
    /// Render a capture again, in another format or view
    Report(report::Arguments),
    /// Show what has changed between two captures
    Diff(diff::Arguments),
    /// Hold a capture to budgets, for CI
    Check(check::Arguments),
    /// Say what will work here or on one process, and how to fix what will not
    Doctor(doctor::Arguments),
    /// Start a small leaky program, record it and show the result
    Demo(demo::Arguments),
    /// Print completions for a shell
    #[command(
        after_help = "Example:\n  memattach completions bash > ~/.local/share/bash-completion/completions/memattach"
    )]
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    #[command(after_help = "Example:\n  memattach manual | man -l -")]
    Manual,
    /// Records for the Python package
    #[command(hide = true)]
    Driven(driven::Arguments),
    /// The demo's program where there is no Python
    #[command(hide = true)]
    DemoProgram,
    /// Makes the probes' system calls, to see whether a seccomp filter allows them
    #[command(name = crate::remote::ptrace::seccomp::REHEARSAL, hide = true)]
    Rehearse,
    /// Prints what NVIDIA's driver says of the devices
    #[command(name = crate::cuda::QUERY_COMMAND, hide = true)]
    QueryGpus,
}

pub fn main() -> ExitCode {
    let words = logging::with_command_first(std::env::args_os().collect(), Command::has_subcommand);
    let parsed = Arguments::try_parse_from(words);
    // The job that `run` starts must get the signal's action as we got it.
    if !matches!(parsed, Ok(Arguments { command: Some(Command::Run(_)), .. })) {
        crate::write_errors::survive_file_size_limit();
    }
    let arguments = parsed.unwrap_or_else(|error| help::with_suggestion(error).exit());
    arguments.logging.apply();
    let result = match arguments.command {
        None if !arguments.attach.process.is_given() => Arguments::command()
            .error(
                ErrorKind::MissingRequiredArgument,
                "give a PID, or --name TEXT, --container NAME_OR_ID or --cgroup PATH",
            )
            .exit(),
        None => attach::run(arguments.attach),
        Some(Command::Inspect(arguments)) => inspect::run(arguments),
        Some(Command::Run(arguments)) => return run::run(arguments).unwrap_or_else(fail),
        Some(Command::Check(arguments)) => return check::run(arguments).unwrap_or_else(fail),
        Some(Command::Diff(arguments)) => diff::run(arguments),
        Some(Command::Completions { shell }) => terminal::print(help::completions(shell)),
        Some(Command::Manual) => help::manual().and_then(terminal::print),
        Some(Command::Core(arguments)) => core::run(arguments),
        Some(Command::Watch(arguments)) => watch::run(arguments),
        Some(Command::Top(arguments)) => top::run(arguments),
        Some(Command::Report(arguments)) => report::run(arguments),
        Some(Command::Demo(arguments)) => demo::run(arguments),
        Some(Command::Doctor(arguments)) => doctor::run(arguments),
        Some(Command::Driven(arguments)) => driven::run(&arguments),
        Some(Command::Rehearse) => return if crate::probe::rehearse() { ExitCode::SUCCESS } else { ExitCode::FAILURE },
        Some(Command::QueryGpus) => terminal::print(crate::cuda::answer()),
        Some(Command::DemoProgram) => demo::leak_natively(),
    };
    result.map_or_else(fail, |()| ExitCode::SUCCESS)
}

fn fail(error: anyhow::Error) -> ExitCode {
    terminal::tell(&crate::write_errors::with_size_limit(format!("memattach: {error:#}")));
    ExitCode::FAILURE
}
