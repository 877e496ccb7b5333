//! What the rules find and dismiss, as data. `report/messages/` puts it into words.

mod details;

pub use details::*;

use super::evidence::holders::HolderEvidence;
use super::evidence::rise::{NoRise, Rise};
use super::{Amount, Selection};
use crate::recording::{DeviceIndex, FrameId, Origin, Package};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum FindingKind {
    Oom,
    Growth,
    FirstTouch,
    CopyOnWrite,
    Mapped,
    Garbage,
    AutogradGraph,
    CudaFragmentation,
    Retained,
    Held,
    Spike,
    Reserved,
    Churn,
}

impl FindingKind {
    /// As `summary.json` and `--fail-on` spell it.
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).map_or(String::new(), |value| value.get_name().into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Problem,
    Note,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Problem => "problem",
            Self::Note => "note",
        }
    }
}

/// Why the memory stays. It refines the kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The user's own list, dictionary or cache.
    Container,
    /// A cache or registry inside a package.
    LibraryState,
    /// Interned strings, at-fork or at-exit handlers, and the like.
    InterpreterState,
    /// Objects that nothing points to, whose counts never reached zero.
    LostReference,
    /// A cycle that the collector cannot see.
    HiddenCycle,
    /// Native blocks that nothing points to.
    LostBlock,
    /// Native memory behind a live Python object.
    NativeOwner,
    /// Threads or tasks that pile up.
    Threads,
    /// A few live blocks keep much freed memory from being used or given back.
    Fragmentation,
    /// The evidence does not say.
    Unknown,
}

impl Cause {
    pub fn of_holder(holder: &HolderEvidence) -> Self {
        match holder.origin {
            Origin::User if holder.inside.is_some() => Self::LibraryState,
            Origin::User if holder.is_container() || holder.chain_step.is_some() => Self::Container,
            Origin::Library => Self::LibraryState,
            Origin::Interpreter => Self::InterpreterState,
            Origin::LostReferences => Self::LostReference,
            Origin::HiddenCycles => Self::HiddenCycle,
            Origin::LostBlocks => Self::LostBlock,
            _ => Self::Unknown,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Container => "container",
            Self::LibraryState => "library-state",
            Self::InterpreterState => "interpreter-state",
            Self::LostReference => "lost-reference",
            Self::HiddenCycle => "hidden-cycle",
            Self::LostBlock => "lost-block",
            Self::NativeOwner => "native-owner",
            Self::Threads => "threads",
            Self::Fragmentation => "fragmentation",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Certainty {
    Measured,
    /// The evidence allows another reading too.
    Likely,
}

impl Certainty {
    pub fn name(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Likely => "likely",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub kind: FindingKind,
    pub severity: Severity,
    pub cause: Cause,
    pub certainty: Certainty,
    pub process: usize,
    /// `None` for the host's memory.
    pub device: Option<DeviceIndex>,
    /// An index into the analysis's sites.
    pub site: Option<usize>,
    /// The view in which its site's bytes can be seen.
    pub selection: Selection,
    /// The stack that it is about, outermost first, where that is not its site's largest.
    pub frames: Option<Vec<FrameId>>,
    pub holder: Option<HolderEvidence>,
    pub amount: Amount,
    /// Its rate and its start, if it is still rising.
    pub rise: Option<Rise>,
    pub is_from_faults: bool,
    /// The type of what piles up, and how many: those gained if it has a rise, and otherwise all.
    pub type_name: Option<String>,
    pub count: Option<u64>,
    /// Whose code is behind it, if that is not the user's.
    pub package: Option<Package>,
    pub function: Option<String>,
    /// The other processes in which the same was found.
    pub elsewhere: Option<Elsewhere>,
    /// Those of them in which it is rising, each with its rise.
    pub rises_elsewhere: Vec<(usize, Rise)>,
    pub detail: Detail,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Elsewhere {
    pub processes: usize,
    /// What they add to the finding's amount. `None` where it may be the same memory, as after a fork.
    pub amount: Option<Amount>,
}

impl Finding {
    /// A measured note about a whole process, for a rule to fill in further.
    pub fn note(kind: FindingKind, process: usize, amount: impl Into<Amount>, detail: Detail) -> Self {
        Self {
            kind,
            severity: Severity::Note,
            cause: Cause::Unknown,
            certainty: Certainty::Measured,
            process,
            device: None,
            site: None,
            selection: Selection::LIVE,
            frames: None,
            holder: None,
            amount: amount.into(),
            rise: None,
            is_from_faults: false,
            type_name: None,
            count: None,
            package: None,
            function: None,
            elsewhere: None,
            rises_elsewhere: Vec::new(),
            detail,
        }
    }

    pub fn is_problem(&self) -> bool {
        self.severity == Severity::Problem
    }

    pub fn is_getting_worse(&self) -> bool {
        self.is_problem() && self.rise.is_some()
    }

    pub fn is_failed_request(&self) -> bool {
        matches!(self.detail, Detail::FailedAllocation { .. } | Detail::DeviceOom(_))
    }

    /// Whether a note may yet be a leak, so that the verdict must not rule one out.
    pub fn is_in_doubt(&self) -> bool {
        matches!(&self.detail, Detail::LineGrowth(growth) if growth.pattern == GrowthPattern::NotInRss)
    }

    /// Whether it says enough about its process to be part of the verdict.
    pub fn can_lead(&self) -> bool {
        match &self.detail {
            Detail::LineGrowth(growth) => growth.pattern != GrowthPattern::Minor,
            Detail::Copies => self.is_getting_worse(),
            Detail::LineHolding { .. } | Detail::LineReservation { .. } | Detail::HolderReservation => false,
            Detail::Churn { .. } | Detail::NoPieceFits { .. } => false,
            _ => true,
        }
    }

    /// Its amount without what other processes add.
    pub fn own_amount(&self) -> Amount {
        let added = self.elsewhere.and_then(|elsewhere| elsewhere.amount).unwrap_or_default();
        Amount { bytes: self.amount.bytes - added.bytes, variance: (self.amount.variance - added.variance).max(0.0) }
    }

    pub fn dismissed(self, reason: DismissalReason) -> Dismissal {
        Dismissal {
            kind: self.kind,
            process: self.process,
            device: self.device,
            site: self.site,
            holder_path: self.holder.map(|holder| holder.path),
            amount: self.amount,
            reason,
        }
    }
}

/// Something that was large enough to be a finding, and why it is none.
#[derive(Clone, Debug)]
pub struct Dismissal {
    pub kind: FindingKind,
    pub process: usize,
    pub device: Option<DeviceIndex>,
    pub site: Option<usize>,
    pub holder_path: Option<String>,
    pub amount: Amount,
    pub reason: DismissalReason,
}

impl Dismissal {
    pub fn new(kind: FindingKind, process: usize, amount: impl Into<Amount>, reason: DismissalReason) -> Self {
        Self { kind, process, device: None, site: None, holder_path: None, amount: amount.into(), reason }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DismissalReason {
    NotRising(NoRise),
    /// It rose briefly, in a process that was recorded from its start.
    StartUp,
    /// A few blocks came in a short while.
    FewBlocks,
    Import,
    /// Copies of shared pages are judged for the whole process, by exact figures.
    JudgedAsCopies,
    /// The line has filled as much before, so this is a temporary that was caught half-way.
    GetsFilled,
    LibraryCode,
    /// The high level lasted too long for a spike.
    StayedHigh,
    DeviceHasRoom,
    /// A finding of this kind says the same, or more.
    CoveredBy(FindingKind),
    /// It is larger in the last snapshot, but nothing shows that it goes on growing.
    NoTrend,
    /// It is what pytest keeps for the tests that have run.
    TestResults,
    /// There are too many larger findings of its rank.
    Outranked,
}
