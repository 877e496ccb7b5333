//! What shows in the curves of a whole process: copies after a fork, growing mappings, and spikes.

use super::Ruling;
use crate::analysis::evidence::{CounterEvidence, ProcessEvidence};
use crate::analysis::findings::*;
use crate::analysis::thresholds::*;
use crate::analysis::{Amount, Selection, Site};
use crate::recording::{Ending, FrameKind, Part};

const REGIONS_LISTED: usize = 3;
const LINES_LISTED: usize = 4;
/// Fewer show no usual level.
const FEWEST_INTERVALS: usize = 5;
const KEPT_PARTS: [Part; 3] = [Part::MallocFree, Part::AllocatorFree, Part::PymallocFree];

fn site_through(evidence: &ProcessEvidence, kind: FrameKind) -> Option<usize> {
    evidence.largest_site(|site| site.held_through(evidence.recording, kind)).map(|largest| largest.index)
}

pub fn copies(evidence: &ProcessEvidence) -> Option<Ruling> {
    let CounterEvidence { gained, rise } = evidence.copied;
    if gained < SMALLEST_RISING_COPIES {
        return None;
    }
    let mut finding = Finding::note(FindingKind::CopyOnWrite, evidence.number, gained, Detail::Copies);
    finding.site = site_through(evidence, FrameKind::CopyOnWrite);
    Some(match rise {
        Ok(rise) => Finding { severity: Severity::Problem, rise: Some(rise), ..finding }.into(),
        Err(_) if gained >= SMALLEST_FINISHED_COPIES => finding.into(),
        Err(why) => finding.dismissed(DismissalReason::NotRising(why)).into(),
    })
}

pub fn mappings(evidence: &ProcessEvidence) -> Vec<Ruling> {
    let counters = [(Part::SharedMemory, &evidence.shared_memory), (Part::MappedFiles, &evidence.mapped_files)];
    counters.into_iter().filter_map(|(part, counter)| mapping(evidence, part, counter)).collect()
}

fn mapping(evidence: &ProcessEvidence, part: Part, counter: &CounterEvidence) -> Option<Ruling> {
    if counter.gained < SMALLEST_MAPPED_RISE {
        return None;
    }
    let all_regions = evidence.process.account.iter().flat_map(|account| &account.regions);
    let mut regions: Vec<(String, u64)> =
        all_regions.filter(|(own, ..)| *own == part).map(|(_, name, bytes)| (name.clone(), *bytes)).collect();
    // Libraries come into memory too as their code is first run, and that is no growth.
    let in_data_files: f64 = regions.iter().map(|(_, bytes)| *bytes as f64).sum();
    let is_data = part == Part::SharedMemory || in_data_files >= MAPPED_DATA_SHARE * counter.gained;
    regions.truncate(REGIONS_LISTED);
    let mut finding =
        Finding::note(FindingKind::Mapped, evidence.number, counter.gained, Detail::Mapped { part, regions });
    finding.site = site_through(evidence, FrameKind::Mapped);
    // The driver's pinned memory is shared memory to the kernel.
    let pinned: f64 =
        evidence.sites.iter().map(|(_, site)| site.held_through(evidence.recording, FrameKind::Device)).sum();
    let is_pinned = part == Part::SharedMemory && pinned >= MAPPED_DATA_SHARE * counter.gained;
    Some(match counter.rise {
        Ok(_) if is_pinned => finding.dismissed(DismissalReason::CoveredBy(FindingKind::Growth)).into(),
        Ok(rise) if is_data => Finding { severity: Severity::Problem, rise: Some(rise), ..finding }.into(),
        Ok(_) => finding.dismissed(DismissalReason::LibraryCode).into(),
        Err(why) => finding.dismissed(DismissalReason::NotRising(why)).into(),
    })
}

/// A job that has ended needed room for its peak, however long that lasted.
pub fn peak_of_batch(evidence: &ProcessEvidence) -> Option<Ruling> {
    let process = evidence.process;
    if process.ending != Some(Ending::Exiting) || process.viewed_device.is_some() {
        return None;
    }
    let amount = |site: &Site, selection| site.amount(evidence.recording, &selection);
    let total = |selection| evidence.sites.iter().map(|(_, site)| amount(site, selection)).sum::<Amount>();
    // An allocator may keep what was freed, so that RSS does not fall.
    let freed = total(Selection::PEAK).at_least() - total(Selection::LIVE).bytes;
    let peak = process.peak();
    let kept = process.account.as_ref().map_or(0, |account| KEPT_PARTS.iter().map(|&part| account.part(part)).sum());
    let at_end = process.rss_end().saturating_sub(kept).min(peak.saturating_sub(freed as u64));
    let height = (peak - at_end) as f64;
    if height < SMALLEST_SPIKE.max(BATCH_PEAK_SHARE * at_end as f64) {
        return None;
    }
    let mut lines: Vec<_> =
        evidence.sites.iter().map(|&(index, site)| (index, amount(site, Selection::PEAK).bytes)).collect();
    lines.retain(|&(_, bytes)| bytes >= HOLDING_SHARE * peak as f64);
    lines.sort_by(|a, b| b.1.total_cmp(&a.1));
    lines.truncate(LINES_LISTED);
    let (span, _) = process.history.timeline.spans().max_by_key(|(_, interval)| interval.rss.high)?;
    let site = lines.first().map(|&(index, _)| index);
    let spike = Spike { usual: at_end, peak, at_ms: span.start, of_line: None, lines_at_peak: Some(lines) };
    let finding = Finding::note(FindingKind::Spike, evidence.number, height, Detail::Spike(spike));
    Some(Finding { site, selection: Selection::PEAK, ..finding }.into())
}

pub fn spike(evidence: &ProcessEvidence) -> Option<Ruling> {
    let timeline = &evidence.process.history.timeline;
    if timeline.spans().len() < FEWEST_INTERVALS {
        return None;
    }
    let (peak_span, highest) = timeline.spans().max_by_key(|(_, interval)| interval.rss.high)?;
    let peak = highest.rss.high.max(evidence.process.peak());
    // Buckets differ in width, so each counts by the time that it covers.
    let mut lows: Vec<(u64, u64)> =
        timeline.spans().map(|(span, interval)| (interval.rss.low, span.end - span.start)).collect();
    lows.sort_unstable();
    let total_ms: u64 = lows.iter().map(|(_, length_ms)| length_ms).sum();
    let mut lower_ms = 0;
    let &(usual, _) = lows.iter().find(|(_, length_ms)| {
        lower_ms += length_ms;
        lower_ms > total_ms / 2
    })?;
    let height = peak as f64 - usual as f64;
    if height < SMALLEST_SPIKE.max(SPIKE_SHARE * usual as f64) {
        return None;
    }

    let is_high = |rss: u64| rss as f64 > usual as f64 + height / 2.0;
    let high_ms: u64 = lows.iter().filter(|(low, _)| is_high(*low)).map(|(_, length_ms)| length_ms).sum();
    let has_fallen = timeline.spans().any(|(span, later)| span.start >= peak_span.start && !is_high(later.rss.low));
    if high_ms as f64 > LONGEST_SPIKE_SHARE * total_ms as f64 || !has_fallen {
        return Some(Dismissal::new(FindingKind::Spike, evidence.number, height, DismissalReason::StayedHigh).into());
    }

    let at_peak = |site: &Site| site.amount(evidence.recording, &Selection::PEAK).bytes;
    let freed_since = |site: &Site| at_peak(site) - site.amount(evidence.recording, &Selection::LIVE).bytes;
    let site = evidence.largest_site(freed_since).or_else(|| evidence.largest_site(at_peak));
    let of_line = site.as_ref().map(|largest| largest.bytes.min(height));
    let detail = Detail::Spike(Spike { usual, peak, at_ms: peak_span.start, of_line, lines_at_peak: None });
    let mut finding = Finding::note(FindingKind::Spike, evidence.number, height, detail);
    finding.site = site.map(|largest| largest.index);
    finding.selection = Selection::PEAK;
    Some(finding.into())
}
