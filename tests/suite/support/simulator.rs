//! The simulated CUDA driver.

use super::{memattach, root, run};
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

pub struct Simulator(pub TempDir);

impl Simulator {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        run(Command::new(root().join("fixtures/cuda-sim/build")).arg(folder.path()));
        Self(folder)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("LD_LIBRARY_PATH", self.0.path()).env("CUDA_SIM_BOOKS", self.file("books"));
        command
    }

    pub fn memattach(&self) -> Command {
        self.command(memattach().get_program())
    }
}
