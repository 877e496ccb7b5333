//! The markup of one subject: all that the page shows of it without drawing.

use super::subject::{Scope, Subject};
use super::table::paragraph;
use super::{account, cgroup, devices, findings, job, sections, training};
use crate::analysis::Analysis;
use crate::recording::Ending;
use crate::report::escape::markup;
use crate::report::messages::names::memory_name;
use crate::report::messages::overview::{job_overview, overview, remarks, small_print};
use crate::report::messages::verdict::verdict;
use crate::report::messages::warnings::warnings;
use crate::report::printable;
use serde::Serialize;

const RSS_HELP: &str = "RSS, or resident memory, is what a process really occupies. What it has requested may be more.";

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct View {
    /// These three are text, and the others markup.
    pub title: String,
    pub choice: String,
    pub command: String,
    pub summary: String,
    pub account: String,
    /// The training step and the sections.
    pub steps: String,
    pub small_print: String,
}

impl View {
    /// `all` is the analysis of every memory of the subject's kind, in which the subject has this `number`.
    pub fn new(scope: &Scope, all: &Analysis, number: Option<usize>) -> Self {
        let (analysis, processes) = (scope.analysis, &scope.whole.recording.processes);
        let identity = processes.get(scope.subject.process().unwrap_or(0)).map(|process| &process.identity);
        let program = identity.map_or(String::new(), |identity| identity.title());
        let (name, choice) = match scope.subject {
            Subject::Job => (program, format!("The whole job, with {} processes", processes.len())),
            Subject::Process(process) | Subject::Gpu(process, _) => {
                let name = memory_name(scope.whole, process, scope.subject.device());
                let kind = if scope.subject.device().is_some() { "GPU" } else { "Process" };
                (name.clone(), format!("{kind}: {name}"))
            }
        };
        let figures = number.map(|number| overview(all, number)).or_else(|| job_overview(analysis));
        let lines: Vec<String> = figures.into_iter().chain(remarks(analysis)).collect();
        let is_training_first = analysis.leading_training().is_some();
        let training = training::render(analysis, is_training_first);
        let (early, late) = if is_training_first { (training, String::new()) } else { (String::new(), training) };
        let has_rss = scope.subject.device().is_none() && processes.iter().any(|it| it.ending != Some(Ending::Dumped));
        let summary = [
            format!(
                "<h1 class=\"{}\">{}</h1>",
                if analysis.has_problem() { "problem" } else { "note" },
                markup(&verdict(analysis))
            ),
            lines.iter().map(|line| paragraph("overview", line)).collect(),
            if has_rss { paragraph("help", RSS_HELP) } else { String::new() },
            warnings(analysis).iter().map(|warning| paragraph("warning", warning)).collect(),
            early,
            findings::render(scope),
        ];
        let account = match scope.subject {
            Subject::Job => job::render(scope) + &devices::list(scope),
            Subject::Process(_) => account::render(scope, "") + &devices::list(scope),
            Subject::Gpu(_, index) => account::render(scope, &devices::details(analysis, index)),
        };
        Self {
            title: printable(&format!("{name}: memory report")),
            choice,
            command: printable(&identity.map_or(String::new(), |identity| identity.command.join(" "))),
            summary: summary.concat(),
            account: cgroup::render(analysis) + &account,
            steps: late + &sections::render(analysis),
            small_print: markup(&small_print(analysis)),
        }
    }
}
