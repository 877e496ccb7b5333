//! The words for findings about a whole process: copies, mappings, spikes, and running out of memory.

use super::names::{assigned_variable, late_start, period, place, process_name, source, total_name};
use super::{Wording, cgroup, holders};
use crate::analysis::Analysis;
use crate::analysis::findings::{Certainty, Finding, Killed, Spike};
use crate::analysis::units::{bytes, time};
use crate::recording::{Limit, Part};

const COPY_ADVICE: &str = "Even reading a Python object writes its reference count, which copies its page. Keep \
    shared data in NumPy arrays, Arrow tables or tensors instead of lists and dictionaries of objects, and call \
    gc.freeze() before forking.";
const SHARED_ADVICE: &str = "Shared memory counts towards the job's limit, and an unlinked file lives for as long as \
    it is open or mapped. Close and unlink what is no longer needed, and copy tensors from DataLoader workers before \
    storing them.";
const FILE_ADVICE: &str = "The kernel can drop pages of files when memory is short, so this seldom ends in a kill. To \
    keep RSS down, unmap what has been read, or call madvise(MADV_DONTNEED) on it.";
const SPIKE_ADVICE: &str = "The job needs room for its peak, not its usual level. Work in pieces or in place, so that \
    less is alive at once.";
const PEAK_ADVICE: &str = "The peak decides how much memory the job needs. Delete each result once the next step has \
    used it, or work in pieces, so that less is alive at once.";
const KILL_ADVICE: &str = "Make this line hold less, or raise the limit. The other findings say whether it leaks.";
const FAILURE_ADVICE: &str = "If that size is a surprise, check the shape or count that it comes from. If not, see \
    what else holds memory, or raise the limit.";

pub fn copies(analysis: &Analysis, finding: &Finding) -> Wording {
    let message = format!(
        "{} that were shared since a fork have been copied in {}{}. RSS does not show that, but the machine loses the \
         memory.",
        finding.own_amount(),
        period(analysis, finding),
        if finding.rise.is_some() { ", and it goes on" } else { "" }
    );
    let place = place(analysis, finding).map_or_else(|| process_name(analysis, finding.process), Into::into);
    let headline = format!("Memory is growing: {place} is copying pages that fork had shared.");
    Wording::new(message, COPY_ADVICE).with_headline(headline)
}

pub fn mapped(analysis: &Analysis, finding: &Finding, part: Part, regions: &[(String, u64)]) -> Wording {
    let (what, advice) =
        if part == Part::SharedMemory { ("Shared memory", SHARED_ADVICE) } else { ("Mapped files", FILE_ADVICE) };
    let rose = format!("rose by {} in {}", finding.amount, period(analysis, finding));
    let through = place(analysis, finding).map_or(String::new(), |place| format!(", through {place}"));
    let start = finding.rise.as_ref().map_or(String::new(), late_start);
    let mut facts = Vec::new();
    for (name, size) in regions {
        facts.push(format!("{} of {name} are mapped and resident.", bytes(*size as f64)));
    }
    if let Some(holder) = &finding.holder {
        facts.extend(holders::facts(holder));
    }
    let headline = Some(format!("Memory is growing: {} {rose}{through}.", what.to_lowercase()));
    Wording { headline, message: format!("{what} {rose}, and it goes on.{start}"), advice: advice.into(), facts }
}

pub fn spike(analysis: &Analysis, finding: &Finding, spike: &Spike) -> Wording {
    let total = total_name(finding.device);
    let [usual, peak] = [spike.usual, spike.peak].map(|size| bytes(size as f64));
    if let Some(lines) = &spike.lines_at_peak {
        let line = |&(site, size): &(usize, f64)| {
            let source = source(analysis, &analysis.sites[site]).unwrap_or_default();
            let variable = assigned_variable(&source).map_or(String::new(), |name| format!(", which assigns {name}"));
            format!("{} from {}{variable}", bytes(size), analysis.site_label(site).text())
        };
        let alive = match lines.iter().map(line).collect::<Vec<_>>().join("; ") {
            lines if lines.is_empty() => "No line that was seen held much then.".into(),
            lines => format!("Alive then: {lines}."),
        };
        let headline = format!("The job peaked at {peak}, but needed only {usual} at its end.");
        return Wording::new(format!("It peaked at {peak} after {}. {alive}", time(spike.at_ms)), PEAK_ADVICE)
            .with_headline(headline);
    }
    let whose = spike.of_line.map_or(String::new(), |size| format!(" This line had {} of that.", bytes(size)));
    let message =
        format!("The {total} is usually {usual}, but briefly reached {peak} at {}.{whose}", time(spike.at_ms));
    Wording::new(message, SPIKE_ADVICE).with_headline(format!("The {total} spiked from {usual} to {peak}."))
}

pub fn killed(analysis: &Analysis, finding: &Finding, killed: &Killed) -> Wording {
    let name = process_name(analysis, finding.process);
    let fate = match finding.certainty {
        Certainty::Measured => "was killed for memory",
        Certainty::Likely => "and memattach were most likely killed for memory together",
    };
    let mut message = format!("{name} {fate} at {}, {}.", bytes(killed.limit.bytes as f64), killed.limit.name);
    if let Some((part, size)) = killed.outside {
        let outside = cgroup::outside(part, size as f64);
        let headline = format!("{name} {fate}: its cgroup was filled by {outside}.");
        return Wording::new(format!("{message} It was filled by {outside}."), cgroup::advice(part))
            .with_headline(headline);
    }
    let mut headline = message.clone();
    if let Some(place) = place(analysis, finding) {
        let filling = match killed.filling {
            Some(size) => format!(", and was filling {} more that it had just asked for", bytes(size)),
            None => String::new(),
        };
        message += &format!(" This line held {} then{filling}.", finding.amount);
        headline = format!("{name} {fate}: {place} held the most.");
    }
    let mut wording = Wording::new(message, KILL_ADVICE).with_headline(headline);
    if let Some(size) = killed.unrecorded {
        wording.facts.push(format!("{} were in use before the recording began, and have no line.", bytes(size as f64)));
    }
    wording
}

pub fn failure(analysis: &Analysis, finding: &Finding, at_ms: u64, limit: Option<&Limit>) -> Wording {
    let size = finding.amount;
    let limit = match limit {
        Some(limit) => format!(" The tightest limit is {}, {}.", bytes(limit.bytes as f64), limit.name),
        None => String::new(),
    };
    let message = format!("This line asked for {size} at {}, and did not get it.{limit}", time(at_ms));
    let place = place(analysis, finding).unwrap_or("the job");
    Wording::new(message, FAILURE_ADVICE).with_headline(format!("An allocation failed: {place} asked for {size}."))
}
