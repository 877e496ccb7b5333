//! Pure functions from a recording to what the reports show.
//!
//! Findings are made in steps: `evidence/` measures, `rules/` judge, and `resolution.rs` merges and ranks. All that
//! comes out is data, which `report/messages/` puts into words.

mod account;
mod amount;
mod blind_spots;
pub mod budget;
mod call_tree;
mod cgroup;
mod deadline;
mod devices;
mod diff;
mod evidence;
mod finding_curve;
pub mod findings;
mod holder_table;
mod job;
mod labels;
mod listing;
mod names;
mod processes;
mod quality;
mod resolution;
mod rules;
mod sections;
mod sites;
#[cfg(test)]
mod tests;
mod thresholds;
mod timeline;
mod training;
pub mod units;
mod verdict;
mod views;

pub use account::{part_names, role_names};
pub use amount::Amount;
pub use blind_spots::Limitation;
pub use call_tree::{Shown, Tree};
pub use cgroup::CgroupPart;
pub use devices::Memory;
pub use diff::{Change, Comparison, Direction, Grouping};
pub use evidence::holders::HolderEvidence;
pub use evidence::holders::{holder_of, largest_holders};
pub use evidence::rise::{NoRise, Rise};
pub use finding_curve::Plotted;
pub use findings::{Finding, FindingKind};
pub use holder_table::{HolderRow, HolderTable, baseline_among};
pub use labels::{Label, Role};
pub use listing::Row;
pub use processes::{Duty, OddRank};
pub use quality::Quality;
pub use sections::{Doubt, Figure, SectionLines};
pub use sites::Site;
pub use timeline::{Clock, Level, Rates};
pub use training::{LayerRow, Remedy, Saving, TrainingView};
pub use verdict::Conclusion;
pub use views::{Measure, Selection, View};

use crate::recording::{FrameId, Recording, ThreadStack};
use evidence::ProcessEvidence;
use findings::Dismissal;
use rules::Ruling;

pub struct Analysis<'a> {
    pub recording: &'a Recording,
    /// By frame.
    pub labels: Vec<Label>,
    pub sites: Vec<Site>,
    /// The most important first.
    pub findings: Vec<Finding>,
    /// The suspects that did not become findings, largest first.
    pub dismissals: Vec<Dismissal>,
    pub quality: Quality,
}

impl<'a> Analysis<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let labels = labels::of_frames(recording, &recording.frames);
        let sites = sites::of(recording, &labels);
        let mut rulings = apply_rules(recording, &labels, &sites);
        if !is_of_devices(recording) {
            rulings.extend(rulings_on_devices(recording, &labels, &sites));
        }
        let resolution::Resolution { findings, dismissals } = resolution::resolve(rulings, recording, &sites, &labels);
        Self { recording, labels, sites, findings, dismissals, quality: Quality::of(recording) }
    }

    /// The sites that have bytes in this selection, largest first.
    pub fn ranked_sites(&self, selection: &Selection) -> Vec<(&Site, Amount)> {
        self.ranked_among(selection, |_| true)
    }

    pub fn ranked_among(&self, selection: &Selection, is_wanted: impl Fn(&Site) -> bool) -> Vec<(&Site, Amount)> {
        let amounts =
            self.sites.iter().filter(|site| is_wanted(site)).map(|site| (site, site.amount(self.recording, selection)));
        let mut ranked: Vec<_> = amounts.filter(|(_, amount)| amount.bytes >= 1.0).collect();
        ranked.sort_by(|a, b| b.1.bytes.total_cmp(&a.1.bytes));
        ranked
    }

    pub fn site_label(&self, site: usize) -> &Label {
        &self.labels[self.sites[site].frame as usize]
    }

    pub fn has_problem(&self) -> bool {
        self.findings.iter().any(Finding::is_problem)
    }

    /// The stack that a finding is about, outermost first.
    pub fn frames_of(&self, finding: &Finding) -> Vec<FrameId> {
        match (&finding.frames, finding.site) {
            (Some(frames), _) => frames.clone(),
            (None, Some(site)) => self.sites[site].main_stack(self.recording, &finding.selection),
            (None, None) => Vec::new(),
        }
    }

    /// The calls between a finding's line and the allocator that are worth naming.
    pub fn calls_of(&self, finding: &Finding) -> Option<Vec<String>> {
        Some(self.sites[finding.site?].calls(self, &self.frames_of(finding)))
    }

    pub fn is_of_devices(&self) -> bool {
        is_of_devices(self.recording)
    }

    /// Whether any of it is from PyTorch's own snapshot.
    pub fn is_imported(&self) -> bool {
        self.recording.is_imported()
    }

    /// An inspection or a core has no allocation stacks, so its holders stand in for the default view.
    pub fn shown(&self, wanted: &Selection) -> Selection {
        if self.recording.was_recorded() || *wanted != Selection::LIVE { *wanted } else { Selection::HOLDERS }
    }

    /// A thread's frames without their plumbing, each with its source text.
    pub fn thread_labels<'t>(&self, thread: &'t ThreadStack) -> Vec<(Label, Option<&'t str>)> {
        let labelled = labels::of_frames(self.recording, &thread.frames).into_iter().zip(&thread.frames).enumerate();
        // The innermost frames say what it was doing, whatever they are.
        let kept = labelled.filter(|(index, (label, _))| label.plumbing.is_none() || index + 3 >= thread.frames.len());
        kept.map(|(_, (label, frame))| (label, frame.source.as_deref())).collect()
    }
}

fn is_of_devices(recording: &Recording) -> bool {
    recording.processes.iter().any(|process| process.viewed_device.is_some())
}

/// One list for each process.
fn apply_rules(recording: &Recording, labels: &[Label], sites: &[Site]) -> Vec<Vec<Ruling>> {
    let of_process = |number| rules::apply(&ProcessEvidence::new(recording, labels, sites, number));
    (0..recording.processes.len()).map(of_process).collect()
}

/// The same for each GPU of each process, with the processes and sites numbered as in the host's recording.
fn rulings_on_devices(host: &Recording, labels: &[Label], host_sites: &[Site]) -> Vec<Vec<Ruling>> {
    let Some((view, host_numbers)) = host.on_devices(None) else { return Vec::new() };
    let view_sites = sites::of(&view, labels);
    let in_host = |index: usize| {
        let own = &view_sites[index];
        host_sites.iter().position(|site| site.process == host_numbers[own.process] && site.frame == own.frame)
    };
    let mut rulings = apply_rules(&view, labels, &view_sites);
    for of_device in &mut rulings {
        for ruling in of_device {
            match ruling {
                Ruling::Found(finding) => {
                    // The site's largest stack on the host may be another one.
                    if let (None, Some(site)) = (&finding.frames, finding.site) {
                        finding.frames = Some(view_sites[site].main_stack(&view, &finding.selection));
                    }
                    finding.process = host_numbers[finding.process];
                    finding.site = finding.site.and_then(in_host);
                }
                Ruling::Dismissed(dismissal) => {
                    dismissal.process = host_numbers[dismissal.process];
                    dismissal.site = dismissal.site.and_then(in_host);
                }
            }
        }
    }
    rulings
}
