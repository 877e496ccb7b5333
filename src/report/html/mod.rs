//! `report.html`: plain markup for each subject, and scripts that draw the rest from packed data.

mod account;
mod cgroup;
mod chart;
mod devices;
mod evidence;
mod findings;
mod holders;
mod job;
mod paths;
mod sections;
mod stacks;
mod subject;
mod subjects;
mod table;
mod timeline;
mod training;
mod view;

use super::Options;
use super::escape::markup;
use super::flame::svg::{self, HOW_TO_READ, HOW_TO_READ_HOLDERS, colour};
use crate::analysis::Analysis;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};
use subjects::Subjects;

const TEMPLATE: &str = include_str!("page.html");
const STYLE: &str = include_str!("style.css");
const SCRIPTS: [(&str, &str); 15] = [
    ("main", include_str!("main.js")),
    ("dom", include_str!("dom.js")),
    ("flame", include_str!("flame.js")),
    ("forest", include_str!("forest.js")),
    ("holder_tree", include_str!("holder_tree.js")),
    ("holders", include_str!("holders.js")),
    ("lines", include_str!("lines.js")),
    ("segments", include_str!("segments.js")),
    ("state", include_str!("state.js")),
    ("subjects", include_str!("subjects.js")),
    ("sums", include_str!("sums.js")),
    ("tables", include_str!("tables.js")),
    ("timeline", include_str!("timeline.js")),
    ("tree", include_str!("tree.js")),
    ("units", include_str!("units.js")),
];

/// `analysis` is of the host's memory, and the GPUs are taken from it.
pub fn render(analysis: &Analysis, options: &Options) -> String {
    let Subjects { first, choices, data } = Subjects::new(analysis, options);
    let roles = || svg::roles(analysis).map(|role| (role as usize, role));
    let part = |name: &str| match name {
        "title" => markup(&first.title),
        "command" => markup(&first.command),
        "choices" => choices.clone(),
        "style" => roles().fold(STYLE.into(), |css, (n, role)| format!("{css}.role{n}{{background:{}}}", colour(role))),
        "summary" => first.summary.clone(),
        "account" => first.account.clone(),
        "steps" => first.steps.clone(),
        "small_print" => first.small_print.clone(),
        "how_to_read_holders" => HOW_TO_READ_HOLDERS.into(),
        "how_to_read" => HOW_TO_READ.into(),
        "legend" => roles()
            .map(|(n, role)| {
                format!(
                    "<li><i class=\"role{n}\"></i><span data-holders=\"{}\" data-stacks=\"{}\"></span></li>",
                    role.description(true),
                    role.description(false)
                )
            })
            .collect(),
        "data" => packed(&data),
        "imports" => imports(),
        _ => unreachable!("the template has no part {name}"),
    };
    // In one pass, so that text from the target is never taken for a blank.
    TEMPLATE
        .split("%%")
        .enumerate()
        .map(|(index, text)| if index % 2 == 0 { text.into() } else { part(text) })
        .collect()
}

/// Small, and free of anything that a browser could take for markup.
fn packed(data: &Value) -> String {
    BASE64_STANDARD.encode(super::gzipped(data.to_string().as_bytes()))
}

/// Scripts inside a page cannot import files, so each gets a name and an address that holds it.
fn imports() -> String {
    let address = |code: &str| format!("data:text/javascript;base64,{}", BASE64_STANDARD.encode(code));
    let imports: Map<_, _> =
        SCRIPTS.iter().map(|(name, code)| (format!("page/{name}"), address(code).into())).collect();
    json!({ "imports": imports }).to_string()
}

/// What no test can wait for is made up here: an hour's recording, with a great many stacks.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::*;
    use std::process::Command;

    const HOUR_MS: u64 = 3_600_000;
    const BURST: u64 = 600_000_000;
    const STACKS: u32 = 100_000;

    /// Stack 0 holds `BURST` for 50 ms at half time, and is otherwise empty.
    fn hour() -> Recording {
        let mut random = fastrand::Rng::with_seed(1);
        let frame = |name: String, line| Frame {
            file: Some(format!("/app/part{}.py", line % 40)),
            line: Some(line),
            ..Frame::named(FrameKind::Python, name)
        };
        let frames = (0..2000).map(|n| frame(if n == 0 { "burst".into() } else { format!("step_{n}") }, n + 1));
        let mut nodes = vec![Node { parent: None, frame: 0 }, Node { parent: None, frame: 1 }];
        let mut stacks = vec![Stack { node: 0, thread: 0, is_whole: true, layer: None }];
        while stacks.len() < STACKS as usize {
            let mut parent = random.u32(1..nodes.len() as u32);
            for _ in 0..3 {
                nodes.push(Node { parent: Some(parent), frame: random.u32(1..2000) });
                parent = nodes.len() as u32 - 1;
            }
            stacks.push(Stack { node: parent, ..stacks[0] });
        }
        let size = |stack: u32| 2000 + u64::from(stack) % 9000;
        let usage = (1..STACKS).map(|stack| {
            let bytes = Estimate { bytes: size(stack), variance: 1e6 };
            let held = Held { resident: bytes, requested: bytes, unweighed: 0, blocks: 3 };
            (stack, Usage { held, allocated: bytes, allocated_blocks: 3 })
        });
        let mut updates = vec![
            Update::Threads(vec![Thread { tid: 1, name: "main".into() }]),
            Update::Stacks(stacks),
            Update::Step(Step::Usage(
                usage
                    .chain([(0, Usage { allocated: Estimate { bytes: BURST, variance: 0.0 }, ..Usage::default() })])
                    .collect(),
            )),
            Update::Progress(Progress { elapsed_ms: HOUR_MS, samples: STACKS.into(), ..Progress::default() }),
        ];
        let mut held = 0;
        for stack in 1..STACKS {
            let (time, burst) = (u64::from(stack) * 36, if stack == STACKS / 2 { BURST } else { 0 });
            held += size(stack) / 2;
            let change = Change { resident: size(stack) / 2, at_peak: Some(size(stack) / 2), allocated: size(stack) };
            let spike = (burst > 0).then_some((0, Change { resident: 0, at_peak: Some(burst), allocated: burst }));
            let (changes, band) =
                ([(stack, change)].into_iter().chain(spike).collect(), Band { low: held, high: held + burst });
            updates.push(Update::Step(Step::Epoch(time, Epoch { changes, peak: held + burst })));
            updates.push(Update::Step(Step::Interval(
                time,
                Interval { rss: band, tracked: band, doubtful_ms: 0, allocated: size(stack) },
            )));
        }
        let mut recording = Recording { frames: frames.collect(), nodes, ..Recording::default() };
        for update in updates {
            recording.apply(Record::Process(0, update)).unwrap();
        }
        recording
    }

    #[test]
    #[ignore = "needs scripts/test"]
    fn an_hour_with_100_000_stacks_is_small_answers_and_shows_a_short_spike() {
        let page = tempfile::Builder::new().suffix(".html").tempfile().unwrap();
        let text = render(&Analysis::new(&hour()), &Options::default());
        assert!(text.len() < 5_000_000);
        std::fs::write(&page, &text).unwrap();
        let browse = |check: &str, arguments: &[&str]| {
            let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/target/env/tools/bin/python"));
            let output =
                command.args(["tests/browser/page.py", check]).arg(page.path()).args(arguments).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8(output.stdout).unwrap()
        };
        browse("spike", &["burst", "0.5", &BURST.to_string()]);
        let answer = browse("speed", &[]);
        println!("{} bytes: {answer}", text.len());
        assert!(answer.contains("The 80,000 smallest stacks are merged"));
    }
}
