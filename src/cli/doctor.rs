//! `memattach doctor`

use super::{choice, terminal};
use crate::analysis::Selection;
use crate::capture::{Check, Health, check_machine, check_process};
use crate::report::printable;
use anyhow::{Result, ensure};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  memattach doctor 1234")]
pub struct Arguments {
    #[command(flatten)]
    process: choice::Arguments,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let checks = arguments.process.resolve_one()?.map_or_else(check_machine, |choice| check_process(choice.pid));
    let width = terminal::options(Selection::LIVE).width;
    for Check { health, topic, text } in &checks {
        let word = match health {
            Health::Good => "ok",
            Health::Limited => "limited",
            Health::Blocked => "BLOCKED",
        };
        let (lead, indent) = (format!("{word:8} {topic:12} "), " ".repeat(if width > 60 { 22 } else { 2 }));
        let text = printable(&text.replace('\n', ". "));
        let wrapping = textwrap::Options::new(width).initial_indent(&lead).subsequent_indent(&indent);
        terminal::print(
            &(textwrap::fill(&text, wrapping.word_splitter(textwrap::WordSplitter::NoHyphenation)) + "\n"),
        )?;
    }
    ensure!(checks.iter().all(|check| check.health != Health::Blocked), "recording will not work until that is fixed");
    Ok(())
}
