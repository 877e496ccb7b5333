//! A real Jupyter kernel: attached to with no extension, and with the magic.

use crate::support::*;
use serde_json::{Value, json};
use tempfile::TempDir;

struct Kernel {
    program: Program,
    folder: TempDir,
}

impl Kernel {
    fn start(version: &str) -> Self {
        let folder = TempDir::new().unwrap();
        Self { program: Program::start(in_folder(version, folder.path(), &["kernel.py"]).arg("kernel.py")), folder }
    }

    /// Returns what the cell has shown.
    fn run(&mut self, cell: &str) -> Value {
        serde_json::from_str(&self.program.ask(&json!(cell).to_string())).unwrap()
    }

    /// How many MiB these cells give back.
    fn freed_by(&mut self, cells: &[&str]) -> f64 {
        let before = self.program.size("status", "VmRSS");
        for cell in cells {
            self.run(cell);
        }
        (before - self.program.size("status", "VmRSS")) / MIB
    }
}

/// Only the end of its input has the program shut the kernel down.
impl Drop for Kernel {
    fn drop(&mut self) {
        let _ = self.program.child.wait();
    }
}

fn check_cells_and_holders(version: &str) {
    let mut kernel = Kernel::start(version);
    kernel.run("class Frame:\n    def __init__(self, size):\n        self.data = b'x' * (size << 20)");
    kernel.run("Frame(100)");
    kernel.run("named = Frame(60)\nnamed");
    kernel.run("def featurize():\n    rows = Frame(140)\n    return rows.oops\nfeaturize()");
    kernel.run("cache = []\ndef embed():\n    cache.append(b'x' * (4 << 20))");
    let recorder = Recorder::attach(kernel.program.pid);
    kernel.run("for _n in range(10):\n    embed()");
    let capture = recorder.interrupt();

    let site = &capture.process()["live"]["sites"][0]["site"];
    let expected = json!({"file": "In[5]", "line": 3, "function": "embed", "source": "cache.append(b'x' * (4 << 20))"});
    assert_eq!(site, &expected);
    for (path, size) in [("Out[2]", 100.0), ("__main__.named", 60.0), ("sys.last_traceback", 140.0)] {
        assert_within(0.03, capture.entry("holders", "path", path)["bytes"].as_f64().unwrap(), size * MIB, path);
    }
    let advice = |holder: &str| {
        let findings = capture.summary["findings"].as_array().unwrap();
        let found = findings.iter().find(|finding| finding["holder"].as_str().is_some_and(|it| it.starts_with(holder)));
        found.unwrap_or_else(|| panic!("no {holder}: {:#}", capture.summary["findings"]))["advice"].to_string()
    };
    assert!(advice("Out[2]").contains("%xdel _2") && advice("sys.last_traceback").contains("1/0"));
    assert_within(0.1, kernel.freed_by(&["%xdel _2"]), 100.0, "the remedy for a result");
    assert_within(0.1, kernel.freed_by(&["1/0", "import gc; gc.collect()"]), 140.0, "the remedy for an error");
}

/// Returns the kernel, and the markup that was shown.
fn check_magic(version: &str) -> (Kernel, String) {
    let mut kernel = Kernel::start(version);
    assert_eq!(kernel.run("%load_ext memattach"), json!([]));
    let shown = kernel.run("%%memattach\nsize = 80 << 20\ndata = b'x' * size\nlen(data)");
    let text = unwrapped(shown[0]["data"]["text/plain"].as_str().unwrap_or_else(|| panic!("{shown}")));
    assert!(text.contains("In[2]:3 | data = b'x' * size") && text.contains("__main__.data"), "{text}");
    assert_eq!(shown[1]["data"]["text/plain"], (80 << 20).to_string());
    let failed = kernel.run("%%memattach\n1/0");
    assert!(failed[0]["data"]["text/html"].is_string() && failed[1]["ename"] == "ZeroDivisionError", "{failed}");
    (kernel, shown[0]["data"]["text/html"].as_str().unwrap().into())
}

#[test]
#[ignore = "needs scripts/test"]
fn cells_have_numbers_and_source_and_each_remedy_frees_its_holder() {
    check_cells_and_holders("3.12");
}

#[test]
#[ignore = "needs scripts/test"]
fn the_magic_shows_a_report_that_works_inside_the_notebook() {
    let (kernel, markup) = check_magic("3.12");
    let page = kernel.folder.path().join("notebook.htm");
    std::fs::write(&page, format!("<!doctype html><meta charset=utf-8>{markup}")).unwrap();
    crate::page::browse("embedded", &page, &["In[2]:3"]);
}

#[test]
#[ignore = "needs scripts/test"]
fn a_worker_gets_the_source_of_a_pickled_function_from_its_kernel() {
    let mut kernel = Kernel::start("3.12");
    kernel.run("import builtins, joblib, time\nfrom memattach._sections import is_recorded");
    kernel.run("def keep():\n    while not is_recorded(): time.sleep(0.01)\n    builtins.rows = b'x' * (50 << 20)");
    let recorder = Recorder::attach(kernel.program.pid);
    kernel.run("joblib.Parallel(2, timeout=60)([joblib.delayed(keep)()]);");
    let text = unwrapped(&recorder.interrupt().text);
    assert!(text.contains("keep In[2]:3 | builtins.rows = ") && text.contains("(joblib worker, pid "), "{text}");
}

#[test]
#[ignore = "needs scripts/test"]
fn an_inspection_names_the_cell_that_a_thread_is_in() {
    let mut kernel = Kernel::start("3.12");
    kernel.run("import threading\nstarted = threading.Event()");
    kernel.run("def wait():\n    started.set() or threading.Event().wait()");
    kernel.run("threading.Thread(target=wait, daemon=True).start()\nstarted.wait();");
    let threads = inspect(&kernel.program, &[]).process()["threads"].to_string();
    assert!(threads.contains(r#""file":"In[2]","line":2,"function":"wait","source":"started.set()"#), "{threads}");
}

mod extended {
    #[test]
    #[ignore = "needs scripts/test --all"]
    fn the_oldest_and_the_newest_python() {
        for version in ["3.8", "3.15"] {
            super::check_cells_and_holders(version);
            super::check_magic(version);
        }
    }
}
