//! Prometheus's text format. The names of metrics and labels are a released interface: add, never rename.

use crate::analysis::findings::Severity;
use crate::analysis::{Analysis, Finding, Label, Quality, Selection, largest_holders, part_names};
use crate::recording::{Process, Recording};
use crate::report::printable;
use prometheus::core::Collector;
use prometheus::{Counter, GaugeVec, Opts, Registry, TextEncoder};
use std::cmp::Reverse;
use std::time::Duration;

/// The largest ones. Findings are few already.
const MOST_PROCESSES: usize = 16;
const MOST_HOLDERS: usize = 20;
const MOST_SITES: usize = 20;
const LONGEST_LABEL: usize = 120;

const FINDING_LABELS: [&str; 7] = ["pid", "kind", "severity", "cause", "site", "holder", "memory"];

#[derive(Default)]
struct Exposition(Registry);

struct Gauges<const LABELS: usize>(GaugeVec);

impl Exposition {
    fn register<T: Collector + Clone + 'static>(&self, metric: prometheus::Result<T>) -> T {
        let metric = metric.expect("its names are constants");
        self.0.register(Box::new(metric.clone())).expect("each name is used once");
        metric
    }

    fn gauges<const LABELS: usize>(&self, name: &str, labels: [&str; LABELS], help: &str) -> Gauges<LABELS> {
        Gauges(self.register(GaugeVec::new(Opts::new(name, help), &labels)))
    }

    fn gauge(&self, name: &str, help: &str, value: f64) {
        self.gauges(name, [], help).add([], value);
    }

    fn counter(&self, name: &str, help: &str, value: f64) {
        self.register(Counter::new(name, help)).inc_by(value);
    }

    fn text(self) -> String {
        TextEncoder::new().encode_to_string(&self.0.gather()).expect("empty metrics are not gathered")
    }
}

impl<const LABELS: usize> Gauges<LABELS> {
    /// Two things with the same labels add up, since a series may appear only once.
    fn add(&self, labels: [&str; LABELS], value: f64) {
        self.0.with_label_values(&labels.map(label_value)).add(value);
    }
}

/// A long one keeps both ends, since a path's variable is at its start and a site's line at its end.
fn label_value(text: &str) -> String {
    let characters: Vec<char> = printable(text).chars().collect();
    if characters.len() <= LONGEST_LABEL {
        return characters.into_iter().collect();
    }
    let (start, end) = (&characters[..LONGEST_LABEL / 2 - 1], &characters[characters.len() - LONGEST_LABEL / 2..]);
    start.iter().chain(&['…']).chain(end).collect()
}

/// `is_paused` says that the other metrics are from an earlier reading.
pub fn of_memattach(memory: u64, processor_time: Duration, is_paused: bool) -> String {
    let page = Exposition::default();
    page.gauges("memattach_build_info", ["version"], "Always 1.").add([env!("CARGO_PKG_VERSION")], 1.0);
    page.gauge("memattach_own_memory_bytes", "memattach's memory, mapped files aside.", memory as f64);
    page.counter("memattach_own_cpu_seconds_total", "memattach's processor time.", processor_time.as_secs_f64());
    let help = "1 while there is too little memory to read the recording, so that the job's metrics are old.";
    page.gauge("memattach_paused", help, u8::from(is_paused).into());
    page.text()
}

/// What the recording has cost the job, and what it has missed.
pub fn of_sampling(recording: &Recording) -> String {
    let (page, quality) = (Exposition::default(), Quality::of(recording));
    page.counter("memattach_samples_total", "Allocations that were sampled.", quality.samples as f64);
    page.counter("memattach_lost_samples_total", "Samples that could not be taken.", quality.lost as f64);
    let unsampled_ms = recording.processes.iter().map(Process::unsampled_ms).sum::<u64>();
    page.counter("memattach_gap_seconds_total", "Time in which nothing was sampled.", unsampled_ms as f64 / 1000.0);
    let help = "The job's threads' waits for memattach, over the recording's length.";
    page.gauge("memattach_overhead_ratio", help, quality.overhead);
    let ends = recording.processes.iter().map(|it| unix_seconds(it, it.progress.elapsed_ms));
    if let Some(end) = ends.reduce(f64::max) {
        page.gauge("memattach_recording_timestamp_seconds", "The time that the job's metrics describe.", end);
    }
    page.text()
}

pub fn of_job(analysis: &Analysis) -> String {
    let page = Exposition::default();
    let mut running: Vec<&Process> = analysis.recording.processes.iter().filter(|it| it.ending.is_none()).collect();
    page.gauge("memattach_processes", "The job's processes that are being recorded.", running.len() as f64);
    running.sort_by_key(|process| Reverse(process.progress.rss_end));
    running.truncate(MOST_PROCESSES);
    add_processes(&page, &running);
    add_accounts(&page, &running);
    add_sites(&page, analysis);
    add_findings(&page, analysis);
    page.text()
}

fn unix_seconds(process: &Process, time_ms: u64) -> f64 {
    process.identity.began_unix_ms.saturating_add(time_ms) as f64 / 1000.0
}

/// `running` has the largest first, which is the one whose limit is followed.
fn add_processes(page: &Exposition, running: &[&Process]) {
    let rss = page.gauges("memattach_rss_bytes", ["pid", "program"], "Resident memory of the largest processes.");
    for Process { identity, progress, .. } in running {
        rss.add([&identity.pid.to_string(), &identity.title()], progress.rss_end as f64);
    }
    if let Some(limit) = running.first().and_then(|process| process.limit.as_ref()) {
        let gauges = |name, help| page.gauges(name, ["limit"], help);
        gauges("memattach_limit_bytes", "The tightest limit.").add([&limit.name], limit.bytes as f64);
        let help = "What counts against that limit, without page cache.";
        gauges("memattach_limit_used_bytes", help).add([&limit.name], limit.used as f64);
    }
}

fn add_accounts(page: &Exposition, running: &[&Process]) {
    let parts = page.gauges("memattach_account_bytes", ["pid", "part"], "The parts of the latest account.");
    let times = page.gauges("memattach_account_timestamp_seconds", ["pid"], "When that account was taken.");
    let mut holders = Vec::new();
    for process in running {
        let Some(account) = process.snapshots().next_back() else { continue };
        let pid = process.identity.pid.to_string();
        times.add([&pid], unix_seconds(process, account.time_ms));
        for (&part, &bytes) in &account.parts {
            parts.add([&pid, part_names(part).0], bytes as f64);
        }
        holders.extend(largest_holders(account, MOST_HOLDERS).into_iter().map(|holder| (pid.clone(), holder)));
    }
    holders.sort_by_key(|(_, (_, bytes))| Reverse(*bytes));
    let held = page.gauges("memattach_holder_bytes", ["pid", "holder"], "The largest holders in those accounts.");
    for (pid, (path, bytes)) in holders.iter().take(MOST_HOLDERS) {
        held.add([pid, path], *bytes as f64);
    }
}

fn place(label: &Label) -> &str {
    if label.place.is_empty() { &label.name } else { &label.place }
}

fn add_sites(page: &Exposition, analysis: &Analysis) {
    let help = "What the largest lines have allocated while recording and still hold, estimated from samples.";
    let sites = page.gauges("memattach_site_bytes", ["pid", "site", "function"], help);
    let processes = &analysis.recording.processes;
    let ranked = analysis.ranked_among(&Selection::LIVE, |site| processes[site.process].ending.is_none());
    for (site, amount) in ranked.into_iter().take(MOST_SITES) {
        let (pid, label) = (processes[site.process].identity.pid, &analysis.labels[site.frame as usize]);
        sites.add([&pid.to_string(), place(label), &label.name], amount.bytes.round());
    }
}

fn add_findings(page: &Exposition, analysis: &Analysis) {
    let counts = page.gauges("memattach_findings", ["severity"], "How many findings a report would have now.");
    for severity in [Severity::Problem, Severity::Note] {
        let count = analysis.findings.iter().filter(|finding| finding.severity == severity).count();
        counts.add([severity.name()], count as f64);
    }
    let help = "How many things cannot be seen. With any, the lack of a finding proves nothing.";
    page.gauge("memattach_blind_spots", help, analysis.limitations().len() as f64);

    let gauges = |name, help| page.gauges(name, FINDING_LABELS, help);
    let sizes = gauges("memattach_finding_bytes", "The size of each finding.");
    let rates = gauges("memattach_finding_growth_bytes_per_second", "The rate of each finding that is still rising.");
    let times = gauges("memattach_time_to_limit_seconds", "When a leak will reach the limit, at its rate.");
    let mut seen = Vec::new();
    for finding in &analysis.findings {
        let values = finding_labels(analysis, finding).map(|text| label_value(&text));
        // Times do not add up, so of findings with the same labels the more important one speaks.
        if seen.contains(&values) {
            continue;
        }
        let labels = values.each_ref().map(String::as_str);
        sizes.add(labels, finding.amount.bytes.round());
        if let Some(rise) = finding.rise {
            rates.add(labels, rise.per_second.bytes.round());
        }
        if let Some(deadline) = analysis.deadline(finding) {
            times.add(labels, deadline.seconds as f64);
        }
        seen.push(values);
    }
}

fn finding_labels(analysis: &Analysis, finding: &Finding) -> [String; FINDING_LABELS.len()] {
    [
        analysis.recording.processes[finding.process].identity.pid.to_string(),
        finding.kind.name(),
        finding.severity.name().into(),
        finding.cause.name().into(),
        finding.site.map_or("", |site| place(analysis.site_label(site))).into(),
        finding.holder.as_ref().map_or("", |holder| &holder.path).into(),
        finding.device.map_or("host".into(), |index| format!("cuda:{index}")),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::builder::{SimulatedProcess, SimulatedSite};

    #[test]
    fn labels_are_few_and_short_and_stay_text() {
        let name = format!("a\"}} 1\nforged\\{}", "x".repeat(1000));
        let site = |line| SimulatedSite::python("app.py", line, &name).holding(move |_| f64::from(line) * 1e6);
        let recording = (1..100).map(site).fold(SimulatedProcess::python("app.py", 5.0), SimulatedProcess::site);
        let mut recording = recording.record();
        recording.processes[0].ending = None;
        let text = of_job(&Analysis::new(&recording));
        let sites: Vec<&str> = text.lines().filter(|line| line.starts_with("memattach_site_bytes")).collect();
        assert_eq!(sites.len(), MOST_SITES);
        assert!(
            sites.iter().all(|line| line.contains(r#"function="a\"} 1\\nforged\\x"#) && line.len() < 250),
            "{text}"
        );
        assert!(text.contains("app.py:99") && !text.contains("app.py:79"), "{text}");
        assert!(text.lines().all(|line| line.starts_with("memattach_") || line.starts_with("# ")), "{text}");
    }
}
