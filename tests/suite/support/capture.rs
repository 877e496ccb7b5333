use super::{Program, Stacks, run};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Command, Stdio};
use tempfile::TempDir;

/// Its sampled threads wait longer than by default, so that no result depends on how busy this machine is.
pub fn memattach() -> Command {
    let mut command = impatient_memattach();
    command.env("MEMATTACH_MAX_WAIT", "3s");
    command
}

/// With the default wait, for the tests that stop or kill it.
pub fn impatient_memattach() -> Command {
    Command::new(env!("CARGO_BIN_EXE_memattach"))
}

/// Runs a command that must fail with `status`, and returns its message.
#[track_caller]
pub fn refusal(command: &mut Command, status: i32) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{message}");
    assert!(output.stdout.is_empty() && !message.contains("panicked"), "{message}");
    message
}

/// A memattach whose probes are live.
pub struct Recorder {
    child: Child,
    errors: BufReader<ChildStderr>,
    /// What it had said by the time it was recording.
    said: String,
    folder: Option<TempDir>,
}

impl Recorder {
    pub fn attach(pid: i32) -> Self {
        Self::start(memattach().arg(pid.to_string()))
    }

    pub fn start(command: &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        let command = command.arg("-o").arg(folder.path().join("capture"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut errors, mut said) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        while !said.lines().any(|line| line.starts_with("Recording") || line.starts_with("Watching")) {
            assert_ne!(errors.read_line(&mut said).unwrap(), 0, "memattach did not attach: {said}");
        }
        Self { child, errors, said, folder: Some(folder) }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn path(&self) -> PathBuf {
        self.folder.as_ref().unwrap().path().join("capture")
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid()), signal).unwrap();
    }

    /// Reads its messages up to one that starts so.
    pub fn await_message(&mut self, start: &str) -> String {
        let found = (&mut self.errors).lines().map(Result::unwrap).find(|line| line.starts_with(start));
        found.unwrap_or_else(|| panic!("memattach ended without saying {start}"))
    }

    /// The same for a diagnostic of `-v`, which may have come already.
    pub fn await_log(&mut self, text: &str) -> String {
        let mut lines = self.said.lines().map(str::to_owned).chain((&mut self.errors).lines().map(Result::unwrap));
        lines.find(|line| line.contains(text)).unwrap_or_else(|| panic!("memattach ended without saying {text}"))
    }

    pub fn interrupt(self) -> Capture {
        self.signal(Signal::SIGINT);
        self.finish()
    }

    pub fn finish(mut self) -> Capture {
        let (mut text, mut errors) = (String::new(), String::new());
        self.child.stdout.take().unwrap().read_to_string(&mut text).unwrap();
        self.errors.read_to_string(&mut errors).unwrap();
        assert!(self.child.wait().unwrap().success(), "{errors}");
        Capture::read(text, self.folder.take().unwrap())
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Records `program` for as long as `work` takes. A recorder that this busy machine has starved says so,
/// and has missed allocations that the test expects, so the test fails with that reason.
pub fn record(program: &mut Program, work: impl FnOnce(&mut Program)) -> Capture {
    let recorder = Recorder::attach(program.pid);
    work(program);
    let capture = recorder.interrupt();
    assert!(!capture.warnings().contains("starved"), "{}", capture.text);
    capture
}

pub struct Capture {
    pub text: String,
    pub summary: Value,
    pub path: PathBuf,
    _folder: TempDir,
}

pub fn inspect(program: &Program, options: &[&str]) -> Capture {
    Capture::of(memattach().args(["inspect", &program.pid.to_string()]).args(options))
}

impl Capture {
    /// Runs a command that captures at once.
    pub fn of(command: &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        Self::read(run(command.arg("-o").arg(folder.path().join("capture"))), folder)
    }

    /// From the subfolder `capture`.
    pub fn read(text: String, folder: TempDir) -> Self {
        let path = folder.path().join("capture");
        for name in ["recording.memattach", "report.html", "flamegraph.svg"] {
            assert!(path.join(name).metadata().is_ok_and(|file| file.len() > 0), "no {name}: {text}");
        }
        let summary = serde_json::from_slice(&std::fs::read(path.join("summary.json")).unwrap()).unwrap();
        Self { text, summary, path, _folder: folder }
    }

    pub fn assert_fits_the_schema(&self) {
        super::validate(&self.path.join("summary.json"), &super::root().join("docs/summary.schema.json"));
    }

    pub fn process(&self) -> &Value {
        &self.summary["processes"][0]
    }

    /// A number below the first process, such as `malloc/live`.
    #[track_caller]
    pub fn figure(&self, path: &str) -> f64 {
        self.process()
            .pointer(&format!("/{path}"))
            .and_then(Value::as_f64)
            .unwrap_or_else(|| panic!("no {path}: {}", self.text))
    }

    /// The entry of one of the first process's lists that has `value` under `key`.
    #[track_caller]
    pub fn entry(&self, list: &str, key: &str, value: &str) -> &Value {
        let entries = self.process()[list].as_array().unwrap_or_else(|| panic!("no {list}: {}", self.text));
        let names = || entries.iter().take(60).map(|entry| entry[key].to_string()).collect::<Vec<_>>().join("\n");
        entries.iter().find(|entry| entry[key] == value).unwrap_or_else(|| panic!("no {value} in:\n{}", names()))
    }

    #[track_caller]
    pub fn assert_everything_is_explained(&self) {
        let parts: f64 =
            self.process()["account"].as_object().unwrap().values().map(|bytes| bytes.as_f64().unwrap()).sum();
        assert_eq!(parts, self.figure("rss/end"));
        assert!(self.figure("account/unexplained") <= 0.02 * parts, "{}", self.text);
        assert!(
            self.figure("object_totals/named_bytes") >= 0.95 * self.figure("object_totals/live_bytes"),
            "{}",
            self.text
        );
    }

    pub fn report(&self, options: &[&str]) -> String {
        run(memattach().arg("report").arg(&self.path).args(options))
    }

    pub fn stacks(&self, options: &[&str]) -> Stacks {
        let view = ["peak", "allocated"].into_iter().find(|view| options.contains(view)).unwrap_or("live");
        Stacks::parse(&self.report(&[&["--format", "folded"], options].concat()), &self.process()[view])
    }

    pub fn live(&self) -> Stacks {
        self.stacks(&[])
    }

    pub fn warnings(&self) -> String {
        self.summary["warnings"].to_string()
    }

    pub fn findings(&self, kind: &str) -> Vec<&Value> {
        self.summary["findings"].as_array().unwrap().iter().filter(|finding| finding["kind"] == kind).collect()
    }

    pub fn has_problem(&self) -> bool {
        self.summary["findings"][0]["severity"] == "problem"
    }
}
