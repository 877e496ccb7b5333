//! A memory profiler that attaches to running Python, PyTorch and native programs.
//!
//! The supported interface is the `memattach` command and the files that it writes.

#[cfg(not(all(target_os = "linux", target_endian = "little", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("memattach runs only on Linux, on x86-64 and 64-bit Arm");

mod analysis;
mod arch;
mod cancellation;
mod capture;
mod cli;
mod common;
mod cuda;
mod heap;
mod import;
mod interruption;
mod phase;
mod probe;
mod pyframes;
mod recording;
mod remote;
mod report;
mod serve;
mod sys;
#[cfg(test)]
mod testing;
mod torch;
mod unwind;
mod write_errors;

/// Runs the `memattach` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
