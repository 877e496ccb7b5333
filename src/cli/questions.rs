//! Answers the pytest plug-in while its recording runs. A connection carries one line of JSON each way.

use super::values;
use crate::analysis::{Analysis, Figure};
use crate::capture::Requests;
use crate::recording::{Recording, Section};
use crate::report::messages::sections::{against_budget, blame};
use crate::report::printable;
use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

const LONGEST_QUESTION: u64 = 1 << 16;
/// With less of the peak still held, no holder is looked for.
const LEAST_KEPT_SHARE: f64 = 0.5;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Question {
    /// This worker has allowed us to trace it.
    Follow(i32),
    /// How many bytes is that?
    Size(String),
    Check(Check),
}

/// Is the section that has just ended within this limit?
#[derive(Clone, Copy, Deserialize)]
struct Check {
    pid: i32,
    section: u32,
    is_of_peak: bool,
    limit: u64,
}

/// Runs until the process ends.
pub fn answer_all(listener: &UnixListener, requests: &Requests) {
    std::thread::scope(|scope| {
        for stream in listener.incoming().map_while(Result::ok) {
            scope.spawn(move || {
                let answer = answer(&stream, requests).unwrap_or_else(|error| json!({"error": format!("{error:#}")}));
                let _ = writeln!(&stream, "{answer}");
            });
        }
    });
}

fn answer(stream: &UnixStream, requests: &Requests) -> Result<Value> {
    let mut line = String::new();
    BufReader::new(stream.take(LONGEST_QUESTION)).read_line(&mut line)?;
    match serde_json::from_str(&line)? {
        Question::Follow(pid) => {
            requests.follow(pid);
            Ok(json!({}))
        }
        Question::Size(text) => Ok(json!({"bytes": values::size(&text).map_err(|advice| anyhow!(advice))?})),
        Question::Check(check) => check.answer(requests),
    }
}

impl Check {
    fn figure(self) -> Figure {
        if self.is_of_peak { Figure::Peak } else { Figure::Growth }
    }

    /// With the number of its process.
    fn find(self, recording: &Recording) -> Option<(usize, &Section)> {
        let process = recording.processes.iter().rposition(|process| process.identity.pid == self.pid)?;
        Some((process, recording.processes[process].sections.list.iter().rfind(|it| it.number == self.section)?))
    }

    fn answer(self, requests: &Requests) -> Result<Value> {
        let found = requests.read(self.pid, false, move |recording, _| Some(self.find(recording)?.1.clone()));
        let section = found.flatten().context("the test was not recorded to its end")?;
        let mut lines = vec![against_budget(&section, self.figure(), self.limit)];
        let outcome = match section.is_within(self.figure(), self.limit) {
            Ok(true) => "kept",
            Err(_) => "unknown",
            Ok(false) => {
                let is_held = section.kept.bytes as f64 >= LEAST_KEPT_SHARE * section.amount(self.figure()).bytes;
                let blamed = requests.read(self.pid, is_held, move |recording, account| {
                    let (process, section) = self.find(recording)?;
                    Some(blame(&Analysis::new(recording), process, section, self.figure(), account.as_ref()))
                });
                lines.extend(blamed.flatten().unwrap_or_default());
                "exceeded"
            }
        };
        Ok(json!({"outcome": outcome, "lines": lines.iter().map(|line| printable(line)).collect::<Value>()}))
    }
}
