//! The summary for a terminal: the verdict first, wrapped and never cut.

use super::{Options, printable};
use crate::analysis::units::{bytes, count, time};
use crate::analysis::{Amount, Analysis, Finding, Selection, Severity, Site};
use crate::recording::Process;

/// So that the summary fits one screen. The page and the JSON have the rest.
const FINDINGS_SHOWN: usize = 2;
const SITES_SHOWN: usize = 4;

const BOLD: &str = "1";
const ALARM: &str = "1;31";
const FAINT: &str = "2";
const PLAIN: &str = "";

struct Page<'a> {
    analysis: &'a Analysis<'a>,
    options: &'a Options,
    text: String,
}

pub fn render(analysis: &Analysis, options: &Options) -> String {
    let mut page = Page { analysis, options, text: String::new() };
    let has_problem = analysis.findings.iter().any(|finding| finding.severity == Severity::Problem);
    page.say("", &analysis.verdict(), if has_problem { ALARM } else { BOLD });
    analysis.recording.processes.iter().for_each(|process| page.say("", &overview(process), PLAIN));
    analysis.findings.iter().take(FINDINGS_SHOWN).for_each(|finding| page.finding(finding));
    page.sites(&options.selection);
    page.text.push('\n');
    analysis.warnings.iter().for_each(|warning| page.say("Warning: ", warning, PLAIN));
    page.say("", &small_print(analysis), FAINT);
    page.text
}

/// Which process it was, and what its RSS did.
pub fn overview(process: &Process) -> String {
    let (identity, progress) = (&process.identity, &process.progress);
    format!(
        "{} (pid {}{}): RSS went from {} to {}, peak {}.",
        identity.title(),
        identity.pid,
        identity.python.as_ref().map_or(String::new(), |(version, _)| format!(", Python {version}")),
        bytes(progress.rss_start as f64),
        bytes(progress.rss_end as f64),
        bytes(process.rss_peak() as f64),
    )
}

pub fn small_print(analysis: &Analysis) -> String {
    let quality = &analysis.quality;
    format!(
        "{} samples in {}; waiting for them cost all threads together {:.2}% of that time. ± is a 95% range.",
        count(quality.samples),
        time(quality.elapsed_ms),
        100.0 * quality.overhead
    )
}

/// The site's line of source, where it is known.
pub fn source(analysis: &Analysis, site: &Site) -> Option<String> {
    let frame = &analysis.recording.frames[site.frame as usize];
    let caveat = if frame.source_is_newer { "   (file changed since the process started)" } else { "" };
    frame.source.as_ref().map(|source| format!("{source}{caveat}"))
}

impl Page<'_> {
    /// Later lines are indented as far as `lead` reaches.
    fn say(&mut self, lead: &str, text: &str, style: &str) {
        let indent = " ".repeat(textwrap::core::display_width(lead).min(self.options.width / 3));
        let wrapping = textwrap::Options::new(self.options.width).initial_indent(lead).subsequent_indent(&indent);
        for line in textwrap::wrap(&printable(text), wrapping.word_splitter(textwrap::WordSplitter::NoHyphenation)) {
            let is_styled = self.options.colour && style != PLAIN;
            self.text += &if is_styled { format!("\x1b[{style}m{line}\x1b[0m\n") } else { format!("{line}\n") };
        }
    }

    fn finding(&mut self, finding: &Finding) {
        let site = &self.analysis.sites[finding.site];
        let heading = format!("{} ({}): ", finding.severity.name().to_uppercase(), finding.kind.name());
        self.text.push('\n');
        self.say("", &(heading + &self.analysis.labels[site.frame as usize].text()), BOLD);
        source(self.analysis, site).into_iter().for_each(|source| self.say("  | ", &source, PLAIN));
        self.say("  through ", &site.calls(self.analysis, &finding.kind.evidence()).join(" > "), FAINT);
        self.say("  ", &format!("{} {}", finding.message, finding.advice), PLAIN);
    }

    fn sites(&mut self, selection: &Selection) {
        let ranked = self.analysis.ranked_sites(selection);
        if ranked.is_empty() {
            return;
        }
        let total: Amount = ranked.iter().map(|(_, amount)| *amount).sum();
        self.text.push('\n');
        self.say("", &format!("{}: {total}", selection.title()), BOLD);
        let unweighed: f64 = self.analysis.recording.processes.iter().map(|process| selection.unweighed(process)).sum();
        if unweighed > 0.05 * total.bytes {
            self.say(
                "",
                &format!("{} of that was freed too soon to be weighed, and counts as requested.", bytes(unweighed)),
                FAINT,
            );
        }
        let worth_a_line =
            ranked.iter().take(SITES_SHOWN).take_while(|(_, amount)| amount.bytes >= 0.005 * total.bytes);
        let shown = worth_a_line.count();
        for (site, amount) in &ranked[..shown] {
            let label = self.analysis.labels[site.frame as usize].text();
            self.say(
                &format!("{amount:>15}  "),
                &format!("{label}  > {}", site.calls(self.analysis, selection).join(" > ")),
                PLAIN,
            );
        }
        if ranked.len() > shown {
            let rest: Amount = ranked[shown..].iter().map(|(_, amount)| *amount).sum();
            self.say(&format!("{rest:>15}  "), &format!("all other lines ({})", ranked.len() - shown), FAINT);
        }
    }
}
