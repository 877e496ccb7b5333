//! Whether a line keeps gaining memory, and how much.

use super::{MIB, Patient};
use crate::analysis::trend::Trend;
use crate::analysis::{Amount, Selection, Site};
use crate::recording::Enlargement;

const SMALLEST_GAIN: f64 = MIB;
const FEWEST_BLOCKS: u64 = 8;

#[derive(Clone)]
pub struct Gain {
    pub amount: Amount,
    pub per_second: f64,
    /// From its first rise to its last.
    pub seconds: f64,
    /// What of it came for good, and what in the last third.
    pub lasting: f64,
    pub late: f64,
    /// Where it is one block that is replaced with ever larger ones.
    pub enlargement: Option<Enlargement>,
}

impl Gain {
    /// `trend` is what the site held.
    pub fn of(patient: &Patient, site: &Site, trend: &Trend) -> Option<Self> {
        let held = site.amount(patient.analysis.recording, &Selection::LIVE);
        let after_leap = || {
            let (rest, leap) = trend.without_leap()?;
            // What is left may be mere noise in a large holding, unless RSS shows it too.
            Self::by_holding(patient, site, &rest, Amount { bytes: held.bytes - leap, ..held })
                .filter(|gain| patient.rss.second_half_rise() >= 0.3 * gain.late)
        };
        // What such a line holds swings between none, one and two copies, so its block's size is the better witness.
        let enlarged = Self::by_enlargement(patient, site);
        let explains_rss = |gain: &Self| gain.amount.bytes >= 0.5 * patient.rss.floor_rise();
        (enlarged.clone().filter(explains_rss))
            .or_else(after_leap)
            .or_else(|| Self::by_holding(patient, site, trend, held))
            .or(enlarged)
    }

    fn by_holding(patient: &Patient, site: &Site, trend: &Trend, held: Amount) -> Option<Self> {
        let is_sure = held.bytes >= SMALLEST_GAIN && held.at_least() >= 0.25 * held.bytes;
        // A few blocks in a short while are one result being built.
        let is_repeated =
            site.blocks(patient.analysis.recording, &Selection::LIVE) >= FEWEST_BLOCKS || trend.rising_share() >= 0.25;
        // The estimate of a cache that has filled up wanders as its blocks are replaced.
        let is_drift =
            trend.second_half_rise() < held.error() && patient.rss.second_half_rise() < 0.3 * trend.second_half_rise();
        (is_sure && is_repeated && trend.is_growing() && !is_drift).then(|| Self {
            amount: held,
            per_second: (held.bytes - trend.high(0.0, 0.5)).max(0.5 * trend.lasting_rise()) / (0.5 * patient.seconds()),
            seconds: trend.rising_share() * patient.seconds(),
            lasting: trend.lasting_rise(),
            late: trend.late_rise(),
            enlargement: None,
        })
    }

    fn by_enlargement(patient: &Patient, site: &Site) -> Option<Self> {
        let process = patient.process;
        let goes_on = |it: &Enlargement| {
            let since = process.progress.elapsed_ms.saturating_sub(it.last.0);
            it.is_steady() && since <= it.length_ms() / 2
        };
        let all = site.stacks.iter().filter_map(|stack| process.course.enlargements.get(stack).copied());
        let enlargement = all.filter(goes_on).max_by_key(Enlargement::bytes)?;
        let (requested, seconds) = (enlargement.bytes() as f64, enlargement.length_ms().max(1) as f64 / 1000.0);
        // Its sizes are those asked for, and a temporary may get larger too. Only RSS shows that it is filled and kept.
        let is_kept = patient.rss.lasting_rise() >= 0.3 * requested;
        let bytes = requested.min(process.rss_peak().saturating_sub(process.progress.rss_start) as f64);
        (is_kept && bytes >= SMALLEST_GAIN).then(|| Self {
            amount: bytes.into(),
            per_second: bytes / seconds,
            seconds,
            lasting: bytes,
            late: bytes * (0.3 * patient.seconds() / seconds).min(1.0),
            enlargement: Some(enlargement),
        })
    }
}
