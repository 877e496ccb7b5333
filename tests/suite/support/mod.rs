mod capture;
mod figures;
mod package;
mod program;
mod simulator;
mod stacks;

pub use capture::{Capture, Recorder, impatient_memattach, inspect, memattach, record, refusal};
pub use figures::{Estimate, assert_exact, assert_near, assert_within};
pub use package::{in_folder, unwrapped};
pub use program::{Program, await_state, await_that, code_bytes, thread_ids};
pub use simulator::Simulator;
pub use stacks::{Stack, Stacks};

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use tempfile::TempDir;

pub const MIB: f64 = 1048576.0;

/// Some distributions name their debuginfod in every shell, and no test may ask it, through memattach or through gdb.
/// The loader calls this, since the test runner has no hook that comes before its threads.
#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".init_array")]
static FORGET_SYMBOL_SERVERS: extern "C" fn() = {
    extern "C" fn forget() {
        // SAFETY: there is only one thread before `main`.
        unsafe { std::env::remove_var("DEBUGINFOD_URLS") }
    }
    forget
};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn fixture(name: &str) -> PathBuf {
    root().join("fixtures/programs").join(name)
}

/// Something that `scripts/setup` installs, and that only an ignored test may use.
pub fn installed(path: &str) -> PathBuf {
    assert!(std::env::var_os("BASIC_TIER").is_none(), "a test that uses {path} needs #[ignore]: see tiers.rs");
    let path = root().join("target/env").join(path);
    assert!(
        path.exists(),
        "{} is missing: run scripts/test, or scripts/test --all for an `extended` test",
        path.display()
    );
    path
}

/// The interpreter that `python3` on the PATH runs, which may be of any supported version. The command itself may
/// be a version manager's script.
pub fn python3() -> &'static Path {
    static PATH: LazyLock<PathBuf> =
        LazyLock::new(|| run(Command::new("python3").args(["-c", "import sys; print(sys.executable)"])).trim().into());
    &PATH
}

pub fn version_of(python: &Path) -> String {
    run(Command::new(python).args(["-c", "import platform; print(platform.python_version())"])).trim().into()
}

/// `scripts/test` installs 3.12. The other versions are for `extended` tests.
pub fn python(version: &str) -> PathBuf {
    installed(&format!("python{version}/bin/python"))
}

pub fn python_with_torch() -> PathBuf {
    installed("tools/bin/python")
}

/// The number of the line of a fixture that holds `mark`.
pub fn line_of(name: &str, mark: &str) -> u64 {
    let source = std::fs::read_to_string(fixture(name)).unwrap();
    source.lines().position(|line| line.contains(mark)).unwrap_or_else(|| panic!("no {mark} in {name}")) as u64 + 1
}

pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let said = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{command:?}: {}{said}", String::from_utf8_lossy(&output.stderr));
    said
}

pub struct Built {
    pub path: PathBuf,
    pub folder: TempDir,
}

/// Optimised, and so without frame pointers.
pub fn compile(name: &str, flags: &[&str]) -> Built {
    let compiler = [(".rs", "rustc"), (".cpp", "c++")].into_iter().find(|(ending, _)| name.ends_with(ending));
    compile_with(compiler.map_or("cc", |(_, compiler)| compiler), name, flags)
}

pub fn compile_with(compiler: &str, name: &str, flags: &[&str]) -> Built {
    let (stem, language) = name.rsplit('/').next().unwrap().split_once('.').unwrap();
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(stem);
    let standard: &[&str] = match language {
        "rs" => &["-O", "-g", "--edition=2024"],
        _ => &["-O2", "-g", "-pthread", "-Wall"],
    };
    // A warning that only somebody's newer compiler gives must not fail their tests.
    let strict: &[&str] = if is_ci() && language != "rs" { &["-Werror"] } else { &[] };
    run(Command::new(compiler).args(standard).args(strict).arg(fixture(name)).args(flags).arg("-o").arg(&path));
    Built { path, folder }
}

/// Against a JSON Schema, with no key that the schema does not name. A condition names only some keys.
pub fn validate(file: &Path, schema: &Path) {
    let script = "import json, sys, jsonschema
close = lambda part: {'additionalProperties': False, **part} if 'properties' in part else part
for hook in [None, close]:
    schema = json.load(open(sys.argv[2]), object_hook=hook)
    if hook: schema.pop('if', None)
    jsonschema.validate(json.load(open(sys.argv[1])), schema)";
    run(Command::new(python_with_torch()).args(["-c", script]).args([file, schema]));
}

/// A folder for the guest, with memattach and these fixtures in it.
pub fn furnish_guest(folder: &Path, fixtures: &[&str]) -> Command {
    run(Command::new("strip").arg("-g").arg(memattach().get_program()).arg("-o").arg(folder.join("memattach")));
    for name in fixtures {
        std::fs::copy(fixture(name), folder.join(name)).unwrap();
    }
    std::fs::set_permissions(folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = Command::new(root().join("scripts/vm-run"));
    command.current_dir(folder);
    command
}

/// Root, with CAP_SYS_ADMIN.
pub fn is_privileged() -> bool {
    Command::new("unshare").args(["-m", "true"]).output().is_ok_and(|output| output.status.success())
}

fn is_ci() -> bool {
    std::env::var_os("CI").is_some()
}

/// Prints past the test runner, which hides the output of a test that passes.
pub fn announce(message: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("\n{message}\n").as_bytes()).unwrap();
}

/// CI may skip nothing.
pub fn skip(reason: &str) {
    assert!(!is_ci(), "cannot run in CI: {reason}");
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    announce(&format!("SKIPPED {test}: {reason}"));
}
