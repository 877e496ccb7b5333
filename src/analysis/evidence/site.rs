//! What is known about one line of one process.

use super::curve::Curve;
use super::holders;
use super::rise::{NoRise, Rise};
use crate::analysis::labels::Plumbing;
use crate::analysis::names::file_name;
use crate::analysis::thresholds::*;
use crate::analysis::{Amount, Label, Selection, Site};
use crate::recording::{BlockSizeTrend, FrameKind, HolderId, Process, Recording, StackId};
use rustc_hash::FxHashMap;

pub struct SiteEvidence {
    /// Among the sites of all processes.
    pub index: usize,
    /// Resident at the end, and in how many blocks.
    pub held: Amount,
    pub blocks: u64,
    /// What those blocks asked for.
    pub requested: Amount,
    /// All that it asked for, freed or not, and in how many blocks.
    pub allocated: Amount,
    pub allocated_blocks: u64,
    /// The most that it held at the end of an epoch.
    pub most_held: f64,
    /// How most of what it holds was obtained: from an allocator, by a first touch, and so on.
    pub obtained_by: Option<FrameKind>,
    /// The name of the library whose own calls of `mmap` have taken most of that.
    pub mapped_by: Option<String>,
    /// What it holds was allocated while it imported modules.
    pub is_import: bool,
    /// The same for all that it has allocated.
    pub allocates_in_import: bool,
    /// The holder of most of its blocks, where there is an account.
    pub holder: Option<HolderId>,
    pub rise: Result<Rise, NoRise>,
    /// Set if the rise is that of one block which is replaced with ever larger ones.
    pub enlargement: Option<BlockSizeTrend>,
    pub enlarged_stack: Option<StackId>,
}

/// What the sites of one process share.
pub struct SiteContext<'a> {
    pub recording: &'a Recording,
    pub labels: &'a [Label],
    pub process: &'a Process,
    pub rss: &'a Curve,
}

impl SiteContext<'_> {
    /// `curve` is what the site held over time.
    pub fn examine(&self, index: usize, site: &Site, curve: &Curve) -> SiteEvidence {
        let recording = self.recording;
        let held = site.amount(recording, &Selection::LIVE);
        let special_ways = [
            FrameKind::FirstTouch,
            FrameKind::PageFault,
            FrameKind::CopyOnWrite,
            FrameKind::Mapped,
            FrameKind::Missing,
        ];
        let obtained_by = special_ways.into_iter().find(|&kind| site.held_through(recording, kind) > held.bytes / 2.0);
        let mut evidence = SiteEvidence {
            index,
            held,
            blocks: site.blocks(recording, &Selection::LIVE),
            requested: site.amount(recording, &Selection::LIVE_REQUESTED),
            allocated: site.amount(recording, &Selection::ALLOCATED),
            allocated_blocks: site.blocks(recording, &Selection::ALLOCATED),
            most_held: curve.highest(&curve.span()),
            obtained_by,
            mapped_by: self.mapped_by(site, held.bytes / 2.0),
            is_import: self.is_import(site, &Selection::LIVE),
            allocates_in_import: self.is_import(site, &Selection::ALLOCATED),
            holder: self.holder(site, obtained_by),
            rise: Err(NoRise::Flat),
            enlargement: None,
            enlarged_stack: None,
        };
        evidence.rise = if evidence.keeps_barely_touched_blocks() {
            // Such blocks, like the stacks of threads, are weighed exactly only at the end.
            Rise::find(&Curve::of_requests(self.process, &site.stacks, held.bytes), held, self.rss)
                .or_else(|_| Rise::find(curve, held, self.rss))
        } else {
            Rise::find(curve, held, self.rss)
        };
        // A line that copies its block holds none, one or two copies by turns, so the block's size says more.
        if let Some((trend, rise)) = self.enlargement(site)
            && (evidence.rise.is_err() || self.held_beside_enlarged(site) <= BESIDE_ENLARGED_SHARE * rise.gained.bytes)
        {
            evidence.rise = Ok(rise);
            evidence.enlargement = Some(trend);
            evidence.enlarged_stack = site.stacks.iter().copied().find(|&it| self.steady_size_trend(it) == Some(trend));
        }
        evidence
    }

    fn mapped_by(&self, site: &Site, least: f64) -> Option<String> {
        let recording = self.recording;
        let mut by_library = FxHashMap::<&str, f64>::default();
        for &stack in site.stacks.iter().filter(|&&stack| site.allocator(recording, stack).name == "mmap") {
            if let [.., caller, _] = recording.frames_of(&self.process.stacks[stack as usize])[..]
                && let Some(path) = &recording.frames[caller as usize].module
            {
                *by_library.entry(file_name(path)).or_default() += Selection::LIVE.amount(self.process, stack).bytes;
            }
        }
        by_library.into_iter().find(|&(_, bytes)| bytes > least).map(|(library, _)| library.to_owned())
    }

    fn is_import(&self, site: &Site, selection: &Selection) -> bool {
        let frames = site.main_stack(self.recording, selection);
        let mut called = frames.iter().rev().take_while(|&&frame| frame != site.frame);
        called.any(|&frame| self.labels[frame as usize].plumbing == Some(Plumbing::Import))
    }

    fn holder(&self, site: &Site, obtained_by: Option<FrameKind>) -> Option<HolderId> {
        let account = self.process.account.as_ref()?;
        match holders::holder_of(account, &site.stacks) {
            None if obtained_by == Some(FrameKind::FirstTouch) => holders::largest_reservation(account),
            holder => holder,
        }
    }

    fn steady_size_trend(&self, stack: StackId) -> Option<BlockSizeTrend> {
        self.process.history.size_trends.get(&stack).copied().filter(BlockSizeTrend::is_steady)
    }

    fn held_beside_enlarged(&self, site: &Site) -> f64 {
        let others = site.stacks.iter().filter(|&&stack| self.steady_size_trend(stack).is_none());
        others.map(|&stack| Selection::LIVE.amount(self.process, stack).bytes).sum()
    }

    /// The site's block that has grown most by being replaced, if that still goes on and RSS shows it.
    fn enlargement(&self, site: &Site) -> Option<(BlockSizeTrend, Rise)> {
        let progress = &self.process.progress;
        let goes_on =
            |trend: &BlockSizeTrend| progress.elapsed_ms.saturating_sub(trend.last.0) <= trend.length_ms() / 2;
        let trends = site.stacks.iter().filter_map(|&stack| self.steady_size_trend(stack));
        let trend = trends.filter(goes_on).max_by_key(BlockSizeTrend::bytes)?;
        // Its sizes are those asked for, and a temporary may get larger too. Only RSS shows that it is filled and
        // kept. An allocator that gives the old copies back late hides the floor, but not the mean.
        let requested = trend.bytes() as f64;
        let rss_rise = self.rss.lasting_rise(&self.rss.span()).max(self.rss.mean_rise());
        let gained = requested.min(rss_rise.max(progress.rss_end as f64 - progress.rss_start as f64));
        if rss_rise < RSS_SHARE * requested || gained < SMALLEST_RSS_RISE {
            return None;
        }
        let is_late = trend.first.0 as f64 > EARLY_SHARE * progress.elapsed_ms as f64;
        let rise = Rise {
            gained: gained.into(),
            per_second: (1000.0 * gained / trend.length_ms().max(1) as f64).into(),
            since_ms: if is_late { trend.first.0 } else { 0 },
            until_ms: trend.last.0,
            shows_in_rss: true,
            is_slowing: false,
        };
        Some((trend, rise))
    }
}

impl SiteEvidence {
    pub fn is_from_faults(&self) -> bool {
        matches!(self.obtained_by, Some(FrameKind::FirstTouch | FrameKind::PageFault))
    }

    fn keeps_barely_touched_blocks(&self) -> bool {
        self.held.bytes <= BARELY_TOUCHED_SHARE * self.requested.bytes
            && self.requested.bytes >= NEVER_FREED_SHARE * self.allocated.bytes
    }
}
