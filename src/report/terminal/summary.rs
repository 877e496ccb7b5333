//! The summary for a terminal: the verdict first, wrapped and never cut.

use super::account;
use super::screen::{ALARM, BOLD, FAINT, PLAIN, Screen};
use crate::analysis::units::{bytes, count};
use crate::analysis::{Amount, Analysis, Finding, Selection, View};
use crate::recording::{Ending, Process};
use crate::report::Options;
use crate::report::messages::account::{device_heading, thread_title};
use crate::report::messages::names::{process_name, site_name, source, view_title};
use crate::report::messages::overview::{overviews, small_print};
use crate::report::messages::verdict::verdict;
use crate::report::messages::warnings::warnings;
use crate::report::messages::{cgroup, dismissals, findings, sections, training};

/// So that the summary fits one screen. The page and the JSON have the rest.
const FINDINGS_SHOWN: usize = 2;
const SITES_SHOWN: usize = 3;
const SECTIONS_SHOWN: usize = 3;

struct Page<'a> {
    analysis: &'a Analysis<'a>,
    screen: Screen,
}

pub fn render(analysis: &Analysis, options: &Options) -> String {
    let mut page = Page { analysis, screen: Screen::new(options) };
    let has_problem = analysis.has_problem();
    page.screen.say("", &verdict(analysis), if has_problem { ALARM } else { BOLD });
    for line in overviews(analysis) {
        page.screen.say("", &line, PLAIN);
    }
    let selection = options.selection;
    let shows_holders = selection.view == View::Holders;
    let training = analysis.leading_training();
    if let Some(view) = training {
        let advice = training::advice(view.training).map_or(String::new(), |advice| advice + " ");
        page.screen.say("", &format!("{advice}`memattach report --format training` has each layer."), PLAIN);
    }
    // A note is not worth the room after a problem.
    let findings = analysis.findings.iter().take(if shows_holders || training.is_some() { 1 } else { FINDINGS_SHOWN });
    for finding in findings.filter(|finding| !has_problem || finding.is_problem()) {
        page.finding(finding);
    }
    if !shows_holders {
        // These two are mostly looked at for their peak.
        let has_peak = analysis.recording.processes.iter().any(|it| it.is_imported() && !it.lacks_trace());
        if selection == Selection::LIVE && (has_peak || analysis.only_section().is_some()) {
            page.sites(&Selection::PEAK);
        }
        page.sites(&selection);
        page.sections();
    }
    let main = analysis.findings.first().map_or(0, |finding| finding.process);
    if let Some((process, account)) =
        analysis.recording.processes.get(main).and_then(|it| Some((it, it.account.as_ref()?)))
    {
        page.screen.skip_line();
        if analysis.recording.processes.len() > 1 {
            page.screen.say("", &format!("In {}:", process_name(analysis, main)), BOLD);
        }
        if shows_holders {
            account::fully(&mut page.screen, process, account);
        } else {
            account::briefly(&mut page.screen, process, account);
        }
        for device in account.devices.iter().filter(|_| !analysis.is_of_devices()) {
            page.screen.say(
                "",
                &format!("{}. `memattach report --memory cuda` has more.", device_heading(device)),
                PLAIN,
            );
        }
        page.threads(process);
    }
    if let Some(usage) = cgroup::worth_showing(analysis) {
        account::of_cgroup(&mut page.screen, usage);
    }
    if options.explains {
        page.dismissals();
    }
    page.screen.skip_line();
    for warning in warnings(analysis) {
        page.screen.say("Warning: ", &warning, PLAIN);
    }
    page.screen.say("", &small_print(analysis), FAINT);
    page.screen.text
}

impl Page<'_> {
    fn finding(&mut self, finding: &Finding) {
        let title = findings::title(self.analysis, finding);
        let severity = finding.severity.name().to_uppercase();
        self.screen.skip_line();
        self.screen.say(
            "",
            &format!("{severity} ({}): {}  {}", findings::subject(finding), title.name, title.place),
            BOLD,
        );
        if let Some(source) = finding.site.and_then(|site| source(self.analysis, &self.analysis.sites[site])) {
            self.screen.say("  | ", &source, PLAIN);
        }
        if let Some(calls) = self.analysis.calls_of(finding) {
            self.screen.say("  through ", &calls.join(" > "), FAINT);
        }
        let text = findings::describe(self.analysis, finding);
        self.screen.say("  ", &text.message, PLAIN);
        self.screen.say("  ", &format!("What to do: {}", text.advice), PLAIN);
    }

    fn dismissals(&mut self) {
        self.screen.skip_line();
        if self.analysis.dismissals.is_empty() {
            return self.screen.say("", dismissals::NONE, PLAIN);
        }
        self.screen.say("", dismissals::HEADING, BOLD);
        for dismissal in &self.analysis.dismissals {
            let (_, reason) = dismissals::reason(dismissal);
            self.screen.say(
                &format!("{:>15}  ", dismissal.amount),
                &dismissals::suspect(self.analysis, dismissal),
                PLAIN,
            );
            let sentence = format!("Not reported as {}. {reason}", dismissals::suspicion(dismissal));
            self.screen.say(&" ".repeat(17), &sentence, FAINT);
        }
    }

    fn sites(&mut self, selection: &Selection) {
        let ranked = self.analysis.ranked_sites(selection);
        if ranked.is_empty() {
            return;
        }
        let total: Amount = ranked.iter().map(|(_, amount)| *amount).sum();
        self.screen.skip_line();
        self.screen.say("", &format!("{}: {total}", view_title(self.analysis, selection)), BOLD);
        let unweighed: f64 = self.analysis.recording.processes.iter().map(|process| selection.unweighed(process)).sum();
        if unweighed > 0.05 * total.bytes {
            let remark =
                format!("{} of that was gone too soon to be weighed, and counts as requested.", bytes(unweighed));
            self.screen.say("", &remark, FAINT);
        }
        let shown =
            ranked.iter().take(SITES_SHOWN).take_while(|(_, amount)| amount.bytes >= 0.005 * total.bytes).count();
        for (site, amount) in &ranked[..shown] {
            self.screen.say(&format!("{amount:>15}  "), &site_name(self.analysis, site), PLAIN);
        }
        if ranked.len() > shown {
            let rest: Amount = ranked[shown..].iter().map(|(_, amount)| *amount).sum();
            self.screen.say(&format!("{rest:>15}  "), &format!("all other lines ({})", ranked.len() - shown), FAINT);
        }
    }

    fn sections(&mut self) {
        let (rows, others) = sections::rows(self.analysis, SECTIONS_SHOWN);
        if rows.is_empty() {
            return;
        }
        self.screen.skip_line();
        self.screen.say("", sections::HEADING, BOLD);
        for (peak, text) in rows {
            self.screen.say(&format!("{peak:>15}  "), &text, PLAIN);
        }
        if others > 0 {
            let rest = format!("and {} more; `memattach report --section NAME` shows one", count(others));
            self.screen.say(&" ".repeat(17), &rest, FAINT);
        }
    }

    /// A core is read for its stacks too, so they are shown whatever room they take.
    fn threads(&mut self, process: &Process) {
        let Some((_, threads)) = process.thread_dump.as_ref().filter(|_| process.ending == Some(Ending::Dumped)) else {
            return;
        };
        let frames = |thread| self.analysis.thread_labels(thread).into_iter().map(|(label, _)| label.text()).collect();
        let threads: Vec<_> = threads.iter().map(|thread| (thread_title(thread), frames(thread))).collect();
        self.screen.skip_line();
        account::threads(&mut self.screen, &threads);
    }
}
