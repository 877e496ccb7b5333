//! The sections of one process in `summary.json`.

use crate::analysis::{Analysis, Figure, SectionLines, Site};
use crate::recording::Section;
use serde_json::{Value, json};

/// In the order of their starts. `None` without any.
pub fn describe(analysis: &Analysis, process: usize, site: impl Fn(&Site) -> Value) -> Option<Value> {
    let mut sections: Vec<&Section> = analysis.recording.processes[process].sections.list.iter().collect();
    sections.sort_by_key(|section| (section.start_us, section.depth));
    let lines = SectionLines::new(analysis, process);
    let entry = |section: &&Section| {
        let [peak, growth] = [Figure::Peak, Figure::Growth].map(|figure| section.amount(figure));
        let largest = |figure| lines.largest(section, figure).map(|(own, _)| site(own));
        json!({
            "name": section.name, "depth": section.depth, "whole": section.is_whole,
            "start_seconds": section.start_us as f64 / 1e6, "end_seconds": section.end_us as f64 / 1e6,
            "peak": peak.bytes as u64, "peak_error": peak.error() as u64, "peak_site": largest(Figure::Peak),
            "growth": growth.bytes as i64, "growth_error": growth.error() as u64, "growth_site": largest(Figure::Growth),
            "peak_from_rss": section.is_unsampled().then_some(true),
        })
    };
    (!sections.is_empty()).then(|| sections.iter().map(entry).collect())
}
