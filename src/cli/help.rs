//! Help that is made from the definition of the command line.

use super::{Arguments, Command};
use anyhow::Result;
use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Subcommand};
use clap_mangen::Man;

/// A mistyped command is first taken for a bad PID, so ask again as if there were only commands.
pub fn with_suggestion(error: clap::Error) -> clap::Error {
    let as_command = Command::augment_subcommands(clap::Command::new("memattach")).try_get_matches().err();
    as_command
        .filter(|it| it.kind() == ErrorKind::InvalidSubcommand && it.get(ContextKind::SuggestedSubcommand).is_some())
        .unwrap_or(error)
}

pub fn completions(shell: clap_complete::Shell) -> Vec<u8> {
    // The generator would offer hidden commands too.
    let whole = Arguments::command();
    let shown = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let (mut command, mut script) =
        (clap::Command::new("memattach").args(whole.get_arguments()).subcommands(shown), Vec::new());
    clap_complete::generate(shell, &mut command, "memattach", &mut script);
    script
}

/// One page, with a section for each command.
pub fn manual() -> Result<Vec<u8>> {
    let (whole, mut page) = (Arguments::command(), Vec::new());
    let main = Man::new(whole.clone());
    for section in [
        Man::render_title,
        Man::render_name_section,
        Man::render_synopsis_section,
        Man::render_options_section,
        Man::render_extra_section,
    ] {
        section(&main, &mut page)?;
    }
    for command in whole.get_subcommands().filter(|command| !command.is_hide_set()) {
        let (own, mut text) =
            (Man::new(command.clone().bin_name(format!("memattach {}", command.get_name()))), Vec::new());
        for section in [
            Man::render_synopsis_section,
            Man::render_description_section,
            Man::render_options_section,
            Man::render_extra_section,
        ] {
            section(&own, &mut text)?;
        }
        page.extend(
            format!(
                ".SH \"MEMATTACH {}\"\n{}",
                command.get_name().to_uppercase(),
                String::from_utf8(text)?.replace(".SH ", ".SS ")
            )
            .bytes(),
        );
    }
    Ok(String::from_utf8(page)?.replace(" EXTRA\n", " EXAMPLES\n.nf\n").replace("\n.SH ", "\n.fi\n.SH ").into())
}
