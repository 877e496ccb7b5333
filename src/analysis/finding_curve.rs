//! The curve over time that a finding rests on.

use super::evidence::curve::{Curve, Point};
use super::findings::{Detail, Leak};
use super::{Analysis, Finding};
use crate::recording::{Account, Part, Process, StackId};

/// So many snapshots show the course of a holder better than samples do.
const FEWEST_TELLING_SNAPSHOTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plotted {
    /// What the finding's lines held.
    Lines,
    /// Its holder in each snapshot.
    Holder,
    /// RSS, or what was allocated on the GPU.
    Total,
    Copies,
    Files,
    SharedMemory,
}

pub struct FindingCurve {
    pub plotted: Plotted,
    /// Milliseconds and bytes.
    pub points: Vec<(f64, f64)>,
}

impl FindingCurve {
    fn new(plotted: Plotted, curve: &Curve) -> Self {
        Self { plotted, points: curve.points().iter().map(|&Point { time_ms, bytes }| (time_ms, bytes)).collect() }
    }

    fn of_total(process: &Process) -> Self {
        let highs = process.history.timeline.spans().map(|(span, it)| (span.start as f64, it.rss.high as f64));
        Self { plotted: Plotted::Total, points: highs.collect() }
    }

    fn of_holder(process: &Process, path: &str) -> Self {
        let point = |account: &Account| {
            let (_, holder) = (0..).zip(&account.holders).find(|&(id, _)| account.path(id) == path)?;
            Some((account.time_ms as f64, holder.bytes as f64))
        };
        Self { plotted: Plotted::Holder, points: process.snapshots().filter_map(point).collect() }
    }
}

impl Analysis<'_> {
    /// `None` if the finding is not about a course of time.
    pub fn curve_of(&self, finding: &Finding) -> Option<FindingCurve> {
        let own = &self.recording.processes[finding.process];
        let on_device = finding.device.filter(|_| own.viewed_device.is_none()).map(|index| own.on_device(index));
        let process = on_device.as_ref().unwrap_or(own);
        let curve = match &finding.detail {
            Detail::LineGrowth(_) | Detail::LineHolding { .. } => self.curve_of_sites(process, &[finding.site?]),
            Detail::Leak(leak) => self.curve_of_leak(process, finding, leak),
            Detail::Copies => FindingCurve::new(Plotted::Copies, &Curve::of_split(process, |it| it.copied)),
            Detail::Mapped { part: Part::SharedMemory, .. } => {
                FindingCurve::new(Plotted::SharedMemory, &Curve::of_split(process, |it| it.shared_memory))
            }
            Detail::Mapped { .. } => FindingCurve::new(Plotted::Files, &Curve::of_split(process, |it| it.files)),
            Detail::Spike(_) | Detail::Killed(_) | Detail::FailedAllocation { .. } | Detail::DeviceOom(_) => {
                FindingCurve::of_total(process)
            }
            _ => return None,
        };
        Some(curve).filter(|curve| curve.points.len() > 1 && !process.lacks_times())
    }

    fn curve_of_sites(&self, process: &Process, sites: &[usize]) -> FindingCurve {
        let stacks: Vec<StackId> = sites.iter().flat_map(|&site| self.sites[site].stacks.iter().copied()).collect();
        FindingCurve::new(Plotted::Lines, &Curve::of_groups(process, &[&stacks])[0])
    }

    fn curve_of_leak(&self, process: &Process, finding: &Finding, leak: &Leak) -> FindingCurve {
        match finding.holder.as_ref().map(|holder| FindingCurve::of_holder(process, &holder.path)) {
            Some(curve) if curve.points.len() >= FEWEST_TELLING_SNAPSHOTS => curve,
            _ if !leak.sites.is_empty() => self.curve_of_sites(process, &leak.sites),
            Some(curve) if curve.points.len() > 1 => curve,
            _ => FindingCurve::of_total(process),
        }
    }
}
