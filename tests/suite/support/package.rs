//! The Python package, from the wheel that `scripts/test` has built.

use super::{fixture, installed, root, run};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

/// An interpreter that has the wheel, pytest, pytest-xdist and ipykernel. That of 3.12 has the worker libraries too.
pub fn python_with_package(version: &str) -> PathBuf {
    static HAVE_WHEEL: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let python = installed(&format!("package{version}/bin/python"));
    let mut have_wheel = HAVE_WHEEL.lock().unwrap();
    if have_wheel.insert(python.clone()) {
        let wheels = std::fs::read_dir(root().join("target/wheels/quick")).expect("run scripts/wheel --quick");
        let mut command = Command::new(installed("tools/bin/uv"));
        command.args(["pip", "install", "--reinstall", "--no-index", "--no-cache", "--python"]).arg(&python);
        run(command.args(wheels.map(|entry| entry.unwrap().path())));
    }
    python
}

/// That interpreter in a folder outside the checkout, with copies of these programs from `fixtures/programs/package`.
pub fn in_folder(version: &str, folder: &Path, programs: &[&str]) -> Command {
    for name in programs {
        std::fs::copy(fixture(&format!("package/{name}")), folder.join(name)).unwrap();
    }
    let mut command = Command::new(python_with_package(version));
    command.current_dir(folder).env("MEMATTACH_MAX_WAIT", "3s").env("COLUMNS", "200").env("IPYTHONDIR", folder);
    command
}

/// On one line, wherever it was wrapped.
pub fn unwrapped(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
