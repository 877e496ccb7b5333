//! The summary for a terminal: the verdict first, wrapped and never cut.

use super::Options;
use super::screen::{ALARM, BOLD, FAINT, PLAIN, Screen};
use crate::analysis::units::{bytes, count, time};
use crate::analysis::{Amount, Analysis, Finding, Selection, Severity, Site};
use crate::recording::Process;

/// So that the summary fits one screen. The page and the JSON have the rest.
const FINDINGS_SHOWN: usize = 2;
const SITES_SHOWN: usize = 4;

struct Page<'a> {
    analysis: &'a Analysis<'a>,
    screen: Screen,
}

pub fn render(analysis: &Analysis, options: &Options) -> String {
    let mut page = Page { analysis, screen: Screen::new(options) };
    let has_problem = analysis.findings.iter().any(|finding| finding.severity == Severity::Problem);
    page.screen.say("", &analysis.verdict(), if has_problem { ALARM } else { BOLD });
    analysis.recording.processes.iter().for_each(|process| page.screen.say("", &overview(process), PLAIN));
    analysis.findings.iter().take(FINDINGS_SHOWN).for_each(|finding| page.finding(finding));
    page.sites(&options.selection);
    page.screen.skip_line();
    analysis.warnings.iter().for_each(|warning| page.screen.say("Warning: ", warning, PLAIN));
    page.screen.say("", &small_print(analysis), FAINT);
    page.screen.text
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
    fn finding(&mut self, finding: &Finding) {
        let site = &self.analysis.sites[finding.site];
        let heading = format!("{} ({}): ", finding.severity.name().to_uppercase(), finding.kind.name());
        self.screen.skip_line();
        self.screen.say("", &(heading + &self.analysis.labels[site.frame as usize].text()), BOLD);
        source(self.analysis, site).into_iter().for_each(|source| self.screen.say("  | ", &source, PLAIN));
        self.screen.say("  through ", &site.calls(self.analysis, &finding.kind.evidence()).join(" > "), FAINT);
        self.screen.say("  ", &format!("{} {}", finding.message, finding.advice), PLAIN);
    }

    fn sites(&mut self, selection: &Selection) {
        let ranked = self.analysis.ranked_sites(selection);
        if ranked.is_empty() {
            return;
        }
        let total: Amount = ranked.iter().map(|(_, amount)| *amount).sum();
        self.screen.skip_line();
        self.screen.say("", &format!("{}: {total}", selection.title()), BOLD);
        let unweighed: f64 = self.analysis.recording.processes.iter().map(|process| selection.unweighed(process)).sum();
        if unweighed > 0.05 * total.bytes {
            self.screen.say(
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
            self.screen.say(
                &format!("{amount:>15}  "),
                &format!("{label}  > {}", site.calls(self.analysis, selection).join(" > ")),
                PLAIN,
            );
        }
        if ranked.len() > shown {
            let rest: Amount = ranked[shown..].iter().map(|(_, amount)| *amount).sum();
            self.screen.say(&format!("{rest:>15}  "), &format!("all other lines ({})", ranked.len() - shown), FAINT);
        }
    }
}
