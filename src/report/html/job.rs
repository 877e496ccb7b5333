//! Where a whole job's memory is: each process's share of it.

use super::account::section;
use super::chart;
use super::subject::{Scope, Subject};
use super::table::{Cell, ROWS_SHOWN, folded, paragraph, plain, sizes};
use crate::analysis::units::{bytes, time};
use crate::report::messages::names::process_name;
use std::cmp::Reverse;

const HELP: &str = "Each process has its own pages, and its share of those that it has in common with others. \
    Choose one to see what its memory is made of.";
const UNLISTED: &str = "The page has room only for the largest. `memattach report --pid` makes a page of any other.";

pub fn render(scope: &Scope) -> String {
    let (analysis, total) = (scope.analysis, scope.analysis.footprint());
    let processes = &analysis.recording.processes;
    let (mut lasting, mut ended) = (Vec::new(), Vec::new());
    for (number, process) in processes.iter().enumerate() {
        match analysis.closing_share(process) {
            Some(share) => lasting.push((number, share)),
            None => ended.push(number),
        }
    }
    lasting.sort_by_key(|&(_, share)| Reverse(share));
    ended.sort_by_key(|&number| Reverse(processes[number].peak()));
    let link = |number: usize| scope.link(Subject::Process(number), "verdict", &[], &process_name(analysis, number));
    let pieces: Vec<_> =
        (0..).zip(&lasting).map(|(colour, &(number, share))| (colour, process_name(analysis, number), share)).collect();
    let row = |(colour, &(number, share)): (usize, &(usize, u64))| {
        let [end, peak] = [processes[number].rss_end(), processes[number].peak()].map(Cell::Size);
        (share, vec![Cell::Markup(chart::swatch(colour) + &link(number)), end, peak])
    };
    let ended_row = |&number: &usize| {
        vec![
            Cell::Size(processes[number].peak()),
            Cell::Markup(link(number)),
            time(processes[number].progress.elapsed_ms).into(),
        ]
    };
    let has_all = (0..processes.len()).all(|number| scope.subjects.contains(&Subject::Process(number)));
    let content = [
        paragraph("total", &format!("The job takes {}, with shared pages counted once.", bytes(total as f64))),
        chart::bar(&pieces, total),
        sizes("processes", total, &["Process", "Its RSS", "Its peak"], lasting.iter().enumerate().map(row)),
        paragraph("help", &if has_all { HELP.into() } else { format!("{HELP} {UNLISTED}") }),
        folded("Processes that had ended by then", ended.len(), || {
            let rows: Vec<_> = ended.iter().take(ROWS_SHOWN).map(ended_row).collect();
            plain("ended", &["Its peak", "Process", "Recorded for"], &rows)
        }),
    ];
    section(&content.concat())
}
