//! The page and the still image, in a real browser. The checks are in `tests/browser/`.

use crate::support::*;
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;

pub fn browse(check: &str, file: &Path, arguments: &[&str]) {
    run(Command::new(python_with_torch())
        .arg(root().join("tests/browser/page.py"))
        .arg(check)
        .arg(file)
        .args(arguments));
}

/// Checks on the pages of stored recordings, all in one start of the browser.
struct Visit {
    folder: TempDir,
    command: Command,
}

impl Visit {
    fn new(options: &[&str]) -> Self {
        let mut command = Command::new(python_with_torch());
        command.arg(root().join("tests/browser/page.py")).args(options);
        Self { folder: TempDir::new().unwrap(), command }
    }

    fn render(&self, sample: &str, memory: &str, format: &str) -> String {
        let path = self.folder.path().join(format!("{}-{memory}.{format}", sample.replace('/', "-")));
        let recording = root().join(format!("fixtures/recordings/{sample}.memattach"));
        if !path.exists() {
            run(memattach().arg("report").arg(recording).args(["--memory", memory, "-f", format, "-o"]).arg(&path));
        }
        path.to_str().unwrap().into()
    }

    fn check_memory(mut self, check: &str, sample: &str, memory: &str, arguments: &[&str]) -> Self {
        let page = self.render(sample, memory, "html");
        self.command.arg(check).arg(page).args(arguments).arg("+");
        self
    }

    fn check(self, check: &str, sample: &str, arguments: &[&str]) -> Self {
        self.check_memory(check, sample, "host", arguments)
    }

    /// Of one process, workers, an inspection, a core, an OOM kill and two GPUs.
    fn totals(mut self) -> Self {
        for sample in [TRAINING, WORKERS, FORKS, INSPECTION, "format-2/core", "format-2/oom-kill"] {
            let summary = self.render(sample, "host", "json");
            self = self.check("summaries", sample, &[&summary]);
        }
        let summaries = ["host", "cuda"].map(|memory| self.render(TWO_GPUS, memory, "json"));
        self.check("summaries", TWO_GPUS, &[&summaries[0], &summaries[1]])
    }

    fn accessibility(mut self, samples: &[&str]) -> Self {
        for sample in samples {
            self = self.check("accessible", sample, &[]);
        }
        self.check("tab_reaches_everything", TWO_GPUS, &[]).check("keyboard", TWO_GPUS, &[])
    }

    fn finish(mut self) {
        run(&mut self.command);
    }
}

const TRAINING: &str = "format-2/training";
const WORKERS: &str = "format-2/processes";
const FORKS: &str = "format-2/forks";
const TWO_GPUS: &str = "format-2/two-gpus";
const INSPECTION: &str = "format-1/inspection";
const LEAK: &str = "format-1/long";

#[test]
#[ignore = "needs scripts/test"]
fn every_total_is_that_of_the_summary() {
    Visit::new(&[]).totals().finish();
}

#[test]
#[ignore = "needs scripts/test"]
fn shared_pages_count_once_and_every_part_follows_the_subject() {
    Visit::new(&[])
        .check("forks", FORKS, &[])
        .check("worker_by_its_box", WORKERS, &[])
        .check("failed_on_second_gpu", TWO_GPUS, &[])
        .check_memory("opens_on", TWO_GPUS, "cuda", &["process0-cuda1"])
        .check_memory("opens_on", TWO_GPUS, "cuda:0", &["process0-cuda0"])
        .finish();
}

#[test]
#[ignore = "needs scripts/test"]
fn ranges_searches_axes_and_tables_do_what_is_expected() {
    Visit::new(&[])
        .check_memory("typed_range", TWO_GPUS, "cuda:1", &[])
        .check("folded_frames", "training", &[])
        .check("small_holders", INSPECTION, &[])
        .check("own_files_first", WORKERS, &["job.py"])
        .check("round_axes", TRAINING, &[])
        .check_memory("round_axes", TWO_GPUS, "cuda:0", &[])
        .check("sorting", TRAINING, &["layers", "types", "tensors"])
        .check("phases", TRAINING, &[])
        .finish();
}

#[test]
#[ignore = "needs scripts/test"]
fn it_is_accessible_in_light_and_dark() {
    Visit::new(&[]).accessibility(&[LEAK, WORKERS, TWO_GPUS]).finish();
    Visit::new(&["--dark"]).accessibility(&[LEAK, TRAINING, TWO_GPUS]).finish();
}

#[test]
#[ignore = "needs scripts/test"]
fn firefox_shows_the_same() {
    Visit::new(&["--firefox", "--dark"])
        .totals()
        .accessibility(&[LEAK, TWO_GPUS])
        .check("labels", "training", &[])
        .check("forks", FORKS, &[])
        .finish();
}

#[test]
#[ignore = "needs scripts/test"]
fn a_leak_can_be_followed_from_its_finding_to_its_holder_its_line_and_back() {
    let mut program = Program::python(python("3.12"), "shop.py");
    let mut recorder = Recorder::start(memattach().args(["-v", &program.pid.to_string()]));
    recorder.await_log("a snapshot took");
    program.order("sell");
    browse("holders", &recorder.interrupt().path.join("report.html"), &[&line_of("shop.py", "# keeps").to_string()]);
}

#[test]
#[ignore = "needs scripts/test"]
fn on_pytorch_every_label_is_whole() {
    let mut program = Program::python(python_with_torch(), "training.py");
    let capture = record(&mut program, |program| program.order("train(300)"));
    let (page, image) = (capture.path.join("report.html"), capture.path.join("allocated.svg"));
    assert!(page.metadata().unwrap().len() < 1_000_000);
    browse("labels", &page, &[]);
    std::fs::write(&image, capture.report(&["--format", "svg", "--view", "allocated"])).unwrap();
    browse("still_image", &image, &[]);
}

/// Which boxes a new recording has is up to its random samples, so this takes a stored one of the same program.
#[test]
#[ignore = "needs scripts/test"]
fn every_control_works_and_narrow_boxes_have_keys() {
    let folder = tempfile::tempdir().unwrap();
    let render = |file: &str, options: &[&str]| {
        let (recording, path) = (root().join("fixtures/recordings/training.memattach"), folder.path().join(file));
        run(memattach().arg("report").arg(recording).args(options).arg("-o").arg(&path));
        path
    };
    browse("controls", &render("report.html", &["--format", "html"]), &[]);
    browse("still_image", &render("allocated.svg", &["--format", "svg", "--view", "allocated"]), &["5"]);
}

#[test]
#[ignore = "needs scripts/test"]
fn names_and_source_lines_stay_text() {
    const NASTY: &str = "</script><img src=x onerror=alert(1)>%%data%%\"'&amp;漢字";
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("<img src=y>.py");
    std::fs::write(&file, format!("def grow():\n    kept.append(b'x' * size)  # {NASTY}\x1b[2J\n")).unwrap();
    let mut program = Program::python(python("3.12"), "orders.py");
    program.order(&format!("size = 1 << 26; exec(compile(open({file:?}).read(), {file:?}, 'exec'))"));
    program.order(&format!("grow.__code__ = grow.__code__.replace(co_qualname={NASTY:?})"));
    program.order(&format!("Odd = type({NASTY:?}, (), {{}}); odd = [Odd() for _ in range(50_000)]"));
    let capture = record(&mut program, |program| program.order("grow()"));
    browse("text_stays_text", &capture.path.join("report.html"), &[NASTY]);
    let lines = capture.report(&["--format", "lines"]);
    assert!(lines.contains("漢字") && !lines.contains('\x1b'), "{lines}");
}

#[test]
#[ignore = "needs scripts/test"]
fn an_empty_recording_says_why() {
    let built = compile("allocators.c", &[]);
    let capture = record(&mut Program::native(&built.path), |_| {});
    browse("empty", &capture.path.join("report.html"), &["allocated next to nothing"]);
}
