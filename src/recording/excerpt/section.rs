//! One section of a recording, as a recording of its own.

use super::Stretch;
use crate::recording::history::{Band, Change, Epoch, Interval};
use crate::recording::model::Recording;
use crate::recording::process::Process;
use crate::recording::sections::Section;
use crate::recording::series::Series;
use crate::recording::warnings::{Warning, WarningKind};

impl Recording {
    /// Of each process's sections with this name, the one with the highest peak. `None` if there is none.
    pub fn of_section(&self, name: &str) -> Option<Self> {
        let mut excerpt = Self { processes: Vec::new(), ..self.clone() };
        let mut has_namesakes = false;
        for process in &self.processes {
            let named: Vec<&Section> = process.sections.list.iter().filter(|section| section.name == name).collect();
            has_namesakes |= named.len() > 1;
            let highest = named.into_iter().max_by_key(|section| section.peak.bytes);
            excerpt.processes.extend(highest.map(|section| during_section(process, section)));
        }
        let choice =
            if has_namesakes { " Of several with that name, it is the one with the highest peak." } else { "" };
        let text = format!(
            "This shows only what was allocated during the section {name}, and times count from its start.{choice}"
        );
        excerpt.warnings.push(Warning::new(WarningKind::SectionExcerpt, text));
        (!excerpt.processes.is_empty()).then_some(excerpt)
    }
}

/// A section has its own totals. Only its curves come from the history, and only if it spans enough of that.
fn during_section(whole: &Process, section: &Section) -> Process {
    const FEWEST_EPOCHS: u64 = 8;
    let from_ms = section.start_us / 1000;
    let stretch = Stretch { from_ms, to_ms: section.end_us.div_ceil(1000).max(from_ms + 1), has_end: false };
    let mut process = stretch.process(whole);
    let history = &mut process.history;
    history.usage = section.stacks.iter().map(|it| (it.stack, it.usage)).collect();
    history.peak = section.stacks.iter().map(|it| (it.stack, it.at_peak)).collect();
    if stretch.length_ms() < FEWEST_EPOCHS * whole.history.epochs.width_ms() {
        let mut epoch = Epoch { peak: section.peak.bytes, ..Epoch::default() };
        for it in &section.stacks {
            let (resident, allocated) = (it.usage.held.resident.bytes, it.usage.allocated.bytes);
            epoch.changes.insert(it.stack, Change { resident, at_peak: Some(it.at_peak.resident.bytes), allocated });
        }
        let interval = Interval {
            rss: Band { low: section.rss_start.min(section.rss_end), high: section.rss_high },
            tracked: Band { low: 0, high: section.peak.bytes },
            doubtful_ms: 0,
            allocated: epoch.changes.values().map(|change| change.allocated).fold(0, u64::saturating_add),
        };
        history.timeline = Series::from_spans([(0..stretch.length_ms(), interval)]).unwrap_or_default();
        history.epochs = Series::from_spans([(0..stretch.length_ms(), epoch)]).unwrap_or_default();
        history.peak_ms = 0;
    }
    process.progress.rss_start = section.rss_start;
    process.progress.rss_end = section.rss_end;
    process.progress.rss_high = section.rss_high;
    process.progress.samples = process.progress.samples.max(section.stacks.len() as u64);
    // Its neighbours may lie within the same milliseconds.
    let inside = section.start_us - 1000 * from_ms..=section.end_us - 1000 * from_ms;
    process.sections.list.retain(|other| inside.contains(&other.start_us) && inside.contains(&other.end_us));
    process
}
