//! Pure functions from a recording to what the reports show.

mod amount;
mod findings;
mod labels;
mod listing;
mod names;
mod quality;
mod sites;
mod timeline;
mod tree;
mod trend;
pub mod units;
mod views;

pub use amount::Amount;
pub use findings::{Finding, Severity};
pub use labels::{Label, Role};
pub use listing::Row;
pub use quality::Quality;
pub use sites::Site;
pub use timeline::{Clock, Level, Rates};
pub use tree::{Shown, Tree};
pub use views::{Measure, Selection, View};

use crate::recording::Recording;

pub struct Analysis<'a> {
    pub recording: &'a Recording,
    /// By frame.
    pub labels: Vec<Label>,
    pub sites: Vec<Site>,
    /// The most important first.
    pub findings: Vec<Finding>,
    pub quality: Quality,
    /// The recording's own, and those that its figures call for.
    pub warnings: Vec<String>,
}

impl<'a> Analysis<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let labels = labels::of(recording);
        let sites = sites::of(recording, &labels);
        let findings = findings::of(recording, &sites);
        let quality = Quality::of(recording);
        let warnings = recording.warnings.iter().cloned().chain(quality.warnings(recording)).collect();
        Self { recording, labels, sites, findings, quality, warnings }
    }

    /// The sites that have bytes in this selection, largest first.
    pub fn ranked_sites(&self, selection: &Selection) -> Vec<(&Site, Amount)> {
        let amounts = self.sites.iter().map(|site| (site, site.amount(self.recording, selection)));
        let mut ranked: Vec<_> = amounts.filter(|(_, amount)| amount.bytes >= 1.0).collect();
        ranked.sort_by(|a, b| b.1.bytes.total_cmp(&a.1.bytes));
        ranked
    }

    /// Why no stack has any bytes.
    pub fn why_empty(&self) -> String {
        match self.quality.samples {
            0 => format!(
                "The process allocated next to nothing in {}. Record it while it is doing its work.",
                units::time(self.quality.elapsed_ms)
            ),
            _ => "Everything that was sampled was freed again, or never touched. Try the allocated view.".into(),
        }
    }

    /// The first sentence of every report.
    pub fn verdict(&self) -> String {
        findings::verdict(self)
    }
}
