//! Markdown for a pull request or a CI job's summary.

use super::messages::names::{site_name, source};
use super::messages::overview::{overviews, small_print};
use super::messages::{dismissals, findings, sections};
use super::{Options, printable};
use crate::analysis::units::bytes;
use crate::analysis::{Analysis, part_names};
use crate::report::messages::names::view_title;
use crate::report::messages::verdict::verdict;
use crate::report::messages::warnings::warnings;

const FINDINGS_SHOWN: usize = 5;
const ROWS_SHOWN: usize = 10;

/// Text that stays text. The comments keep it from becoming a link or a mention, which a backslash does not.
pub fn escaped(text: &str) -> String {
    let escape = |character: char| match character {
        '@' | '#' => format!("\\{character}<!-- -->"),
        _ if r"\`*_[]<>|~&$!".contains(character) => format!("\\{character}"),
        _ => character.into(),
    };
    printable(text)
        .chars()
        .map(escape)
        .collect::<String>()
        .replace("://", ":<!-- -->//")
        .replace("www.", "www<!-- -->.")
}

/// Unlike backticks, this holds any text, inside a table too.
pub fn code(text: &str) -> String {
    format!("<code>{}</code>", escaped(text))
}

/// `None` without rows. All columns but the last are figures.
pub fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Option<String> {
    let rows: String = rows.map(|cells| format!("\n| {} |", cells.join(" | "))).collect();
    (!rows.is_empty()).then(|| format!("| {} |\n|{}---|{rows}", headings.join(" | "), "--:|".repeat(N - 1)))
}

pub fn render(analysis: &Analysis, options: &Options) -> String {
    let selection = &options.selection;
    let mut blocks = vec![format!("### {}", escaped(&verdict(analysis)))];
    blocks.extend(overviews(analysis).iter().map(|line| format!("- {}", escaped(line))));
    for finding in analysis.findings.iter().take(FINDINGS_SHOWN) {
        let title = findings::title(analysis, finding);
        let text = findings::describe(analysis, finding);
        blocks.push(format!(
            "**{} ({})**: {}",
            finding.severity.name(),
            findings::subject(finding),
            code(format!("{} {}", title.name, title.place).trim_end())
        ));
        blocks.extend(
            finding
                .site
                .and_then(|site| source(analysis, &analysis.sites[site]))
                .map(|text| format!("    {}", printable(&text))),
        );
        blocks.extend(analysis.calls_of(finding).map(|calls| format!("through {}", code(&calls.join(" > ")))));
        blocks.push(format!("> {} {}", escaped(&text.message), escaped(&text.advice)));
    }
    let sites = analysis.ranked_sites(selection).into_iter().take(ROWS_SHOWN);
    blocks.extend(table(
        ["Size", &view_title(analysis, selection)],
        sites.map(|(site, amount)| [amount.to_string(), code(&site_name(analysis, site))]),
    ));
    let (rows, _) = sections::rows(analysis, ROWS_SHOWN);
    blocks.extend(table(["Size", sections::HEADING], rows.iter().map(|(peak, text)| [peak.to_string(), code(text)])));
    let main = analysis.recording.processes.get(analysis.findings.first().map_or(0, |finding| finding.process));
    let parts =
        main.iter().flat_map(|process| &process.account).flat_map(|account| account.ranked_parts()).take(ROWS_SHOWN);
    blocks.extend(table(
        ["Size", "Where the memory is"],
        parts.map(|(part, size)| [bytes(size as f64), part_names(part).1.into()]),
    ));
    if options.explains {
        blocks.push(dismissed(analysis));
    }
    blocks.extend(warnings(analysis).iter().map(|warning| format!("**Warning.** {}", escaped(warning))));
    blocks.push(format!("<sub>{}</sub>", escaped(&small_print(analysis))));
    blocks.join("\n\n") + "\n"
}

fn dismissed(analysis: &Analysis) -> String {
    let rows = analysis.dismissals.iter().map(|dismissal| {
        let (_, reason) = dismissals::reason(dismissal);
        let suspect = code(&dismissals::suspect(analysis, dismissal));
        let sentence = format!("Not reported as {}. {reason}", dismissals::suspicion(dismissal));
        [dismissal.amount.to_string(), format!("{suspect}<br>{}", escaped(&sentence))]
    });
    table(["Size", dismissals::HEADING], rows).unwrap_or_else(|| dismissals::NONE.into())
}
