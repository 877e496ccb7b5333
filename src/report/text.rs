//! The summary for a terminal: the verdict first, wrapped and never cut.

use super::screen::{ALARM, BOLD, FAINT, PLAIN, Screen};
use super::{Options, account};
use crate::analysis::units::{bytes, count, time};
use crate::analysis::{Amount, Analysis, Finding, Selection, Severity, Site, View};
use crate::recording::{Ending, Event, Process};

/// So that the summary fits one screen. The page and the JSON have the rest.
const FINDINGS_SHOWN: usize = 2;
const SITES_SHOWN: usize = 3;
const PROCESSES_SHOWN: usize = 3;

struct Page<'a> {
    analysis: &'a Analysis<'a>,
    screen: Screen,
}

pub fn render(analysis: &Analysis, options: &Options) -> String {
    let mut page = Page { analysis, screen: Screen::new(options) };
    let has_problem = analysis.findings.iter().any(|finding| finding.severity == Severity::Problem);
    page.screen.say("", &analysis.verdict(), if has_problem { ALARM } else { BOLD });
    overviews(analysis).iter().for_each(|line| page.screen.say("", line, PLAIN));
    let selection = options.selection;
    let shows_holders = selection.view == View::Holders;
    // A note is not worth the room after a problem.
    let findings = analysis.findings.iter().take(if shows_holders { 1 } else { FINDINGS_SHOWN });
    findings.filter(|it| !has_problem || it.severity == Severity::Problem).for_each(|finding| page.finding(finding));
    if !shows_holders {
        page.sites(&selection);
    }
    let main = analysis.findings.first().map_or(0, |finding| finding.process);
    if let Some((process, account)) =
        analysis.recording.processes.get(main).and_then(|it| Some((it, it.account.as_ref()?)))
    {
        page.screen.skip_line();
        (if shows_holders { account::fully } else { account::briefly })(&mut page.screen, process, account);
        for device in account.devices.iter().filter(|_| !analysis.is_of_devices()) {
            page.screen.say(
                "",
                &format!("{}. `memattach report --memory cuda` has more.", account::device_heading(device)),
                PLAIN,
            );
        }
        page.threads(process);
    }
    page.screen.skip_line();
    analysis.warnings.iter().for_each(|warning| page.screen.say("Warning: ", warning, PLAIN));
    page.screen.say("", &small_print(analysis), FAINT);
    page.screen.text
}

/// Which process it was, and what its RSS did.
pub fn overview(analysis: &Analysis, number: usize) -> String {
    let process = &analysis.recording.processes[number];
    let python = process.identity.python.as_ref().map_or(String::new(), |(version, _)| format!(", Python {version}"));
    let (start, end, peak) = (process.progress.rss_start, process.rss_end(), process.peak());
    let [start, end, peak] = [start, end, peak].map(|size| bytes(size as f64));
    let signal = process
        .events
        .iter()
        .find_map(|(_, event)| if let Event::Signal(signal) = event { Some(signal_name(*signal)) } else { None });
    let course = match process.ending {
        Some(Ending::Dumped) => "a core dump".into(),
        Some(Ending::Inspected) => format!("{} is {end}", process.total_name()),
        _ => format!("{} went from {start} to {end}, peak {peak}", process.total_name()),
    };
    let fate = signal.map_or(String::new(), |name| format!(" It died of {name}."));
    format!("{}{python}): {course}.{fate}", analysis.process_name(number).trim_end_matches(')'))
}

pub fn signal_name(signal: i32) -> String {
    nix::sys::signal::Signal::try_from(signal)
        .map_or_else(|_| format!("signal {signal}"), |known| known.as_str().into())
}

/// The first process and the largest, what all take together, and why `watch` captured.
pub fn overviews(analysis: &Analysis) -> Vec<String> {
    let processes = &analysis.recording.processes;
    let mut numbers: Vec<usize> = (0..processes.len()).collect();
    numbers.sort_by_key(|&number| (number > 0, std::cmp::Reverse(processes[number].rss_peak())));
    let mut lines: Vec<String> =
        numbers.into_iter().take(PROCESSES_SHOWN).map(|number| overview(analysis, number)).collect();
    if processes.len() > 1 && !analysis.is_of_devices() {
        let size = bytes(analysis.footprint() as f64);
        lines.push(format!(
            "There are {} processes. At the end they took {size} together, with shared pages counted once.",
            processes.len()
        ));
    }
    lines.extend(analysis.odd_rank().map(|(_, sentence)| sentence));
    let events = processes.iter().flat_map(|process| &process.events);
    let triggers =
        events.filter_map(|(at, event)| if let Event::Trigger(reason) = event { Some((at, reason)) } else { None });
    lines
        .extend(triggers.max().map(|(at, reason)| format!("The last capture was at {}, because {reason}.", time(*at))));
    lines
}

pub fn small_print(analysis: &Analysis) -> String {
    let (quality, recording) = (&analysis.quality, analysis.recording);
    let Some(first) = recording.processes.iter().find(|process| process.was_recorded()) else {
        return "This is one look. To see what grows, and which line allocates it, record with `memattach PID`.".into();
    };
    let cover = match first.identity.missed_ms {
        0 => "It was recorded from its first instruction".into(),
        missed => format!("Recording began {} into its life", time(missed)),
    };
    let omitted = if recording.omitted > 0 {
        format!(" Small processes left out: {}.", count(recording.omitted))
    } else {
        String::new()
    };
    let (samples, cost) = (count(quality.samples), 100.0 * quality.overhead);
    format!(
        "{cover}.{omitted} {samples} samples in {} kept threads waiting for {cost:.2}% of that time. ± is a 95% range.",
        time(quality.elapsed_ms)
    )
}

/// With its process, where there are several.
pub fn site_name(analysis: &Analysis, site: &Site) -> String {
    let (label, processes) = (analysis.labels[site.frame as usize].text(), &analysis.recording.processes);
    if processes.len() > 1 { format!("{label}  (pid {})", processes[site.process].identity.pid) } else { label }
}

/// The site's line of source, where it is known.
pub fn source(analysis: &Analysis, site: &Site) -> Option<String> {
    let frame = &analysis.recording.frames[site.frame as usize];
    let caveat = if frame.source_is_newer { "   (file changed since the process started)" } else { "" };
    frame.source.as_ref().map(|source| format!("{source}{caveat}"))
}

impl Page<'_> {
    fn finding(&mut self, finding: &Finding) {
        let (name, place) = finding.title(self.analysis);
        self.screen.skip_line();
        self.screen.say(
            "",
            &format!("{} ({}): {name}  {place}", finding.severity.name().to_uppercase(), finding.subject()),
            BOLD,
        );
        if let Some(site) = finding.site.map(|site| &self.analysis.sites[site]) {
            source(self.analysis, site).into_iter().for_each(|source| self.screen.say("  | ", &source, PLAIN));
            self.screen.say("  through ", &finding.calls(self.analysis).unwrap_or_default().join(" > "), FAINT);
        }
        self.screen.say("  ", &format!("{} {}", finding.message, finding.advice), PLAIN);
    }

    fn sites(&mut self, selection: &Selection) {
        let ranked = self.analysis.ranked_sites(selection);
        if ranked.is_empty() {
            return;
        }
        let total: Amount = ranked.iter().map(|(_, amount)| *amount).sum();
        self.screen.skip_line();
        self.screen.say("", &format!("{}: {total}", self.analysis.title(selection)), BOLD);
        let unweighed: f64 = self.analysis.recording.processes.iter().map(|process| selection.unweighed(process)).sum();
        if unweighed > 0.05 * total.bytes {
            let remark =
                format!("{} of that was freed too soon to be weighed, and counts as requested.", bytes(unweighed));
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

    /// A core is read for its stacks too, so they are shown whatever room they take.
    fn threads(&mut self, process: &Process) {
        let Some((_, threads)) = process.standing.as_ref().filter(|_| process.ending == Some(Ending::Dumped)) else {
            return;
        };
        let frames =
            |thread| self.analysis.standing_labels(thread).into_iter().map(|(label, _)| label.text()).collect();
        let threads: Vec<_> = threads.iter().map(|thread| (account::thread_title(thread), frames(thread))).collect();
        self.screen.skip_line();
        account::threads(&mut self.screen, &threads);
    }
}
