//! The figures that only one rule has.

use crate::analysis::evidence::holders::HolderEvidence;
use crate::analysis::{Amount, CgroupPart};
use crate::recording::{AllocatorFigures, BlockSizeTrend, Limit, Package, Part};

/// Which rule made a finding, with the figures that only this rule has.
#[derive(Clone, Debug)]
pub enum Detail {
    LineGrowth(LineGrowth),
    Leak(Leak),
    LineHolding {
        blocks: u64,
        is_import: bool,
        /// The name of the library that has mapped most of it, if it is not in blocks of `malloc`'s.
        mapped_by: Option<String>,
    },
    LineReservation {
        requested: Amount,
        resident: f64,
    },
    Churn {
        blocks: u64,
        per_second: f64,
    },
    LargeHolder {
        share: f64,
        contents: HolderContents,
    },
    HolderReservation,
    Garbage(HolderEvidence),
    Retained(Retained),
    /// A pool above an allocator, of which it is unknown how much is in use.
    Pool,
    Copies,
    /// `regions` are the largest files, each with its resident bytes.
    Mapped {
        part: Part,
        regions: Vec<(String, u64)>,
    },
    Spike(Spike),
    /// This part of its cgroup, and not the job itself, takes most of the memory.
    Cgroup(CgroupPart),
    Killed(Killed),
    FailedAllocation {
        at_ms: u64,
        limit: Option<Limit>,
    },
    DeviceOom(DeviceOom),
    /// A request failed although `available` bytes were free.
    NoPieceFits {
        available: u64,
        request: u64,
        is_expandable: bool,
    },
    Fragmented {
        reserved: u64,
        fragments: Fragments,
    },
}

#[derive(Clone, Debug)]
pub struct LineGrowth {
    pub held: Amount,
    pub blocks: u64,
    pub enlargement: Option<BlockSizeTrend>,
    pub pattern: GrowthPattern,
}

/// Memory whose cause the snapshots show. The finding's `cause` says which.
#[derive(Clone, Debug, Default)]
pub struct Leak {
    /// The lines whose growth is a part of it.
    pub sites: Vec<usize>,
    /// The time between the two snapshots that its figures come from.
    pub compared_ms: Option<u64>,
    /// How many there are at the end, where the finding's count is a gain.
    pub total: Option<u64>,
    /// The file of the native function that is to blame.
    pub library: Option<String>,
    /// A watchpoint saw the reference taken, perhaps by another package that the finding's had called.
    pub was_watched: bool,
    pub taken_by: Option<Package>,
    /// The finding's line may be one that came just after the true one.
    pub is_line_late: bool,
    /// Only the timing of its page faults links the line to the holder.
    pub is_line_from_faults: bool,
    /// What piles up are asyncio tasks, and not threads.
    pub are_tasks: bool,
    /// The memory lies with an allocator that cannot be read, so only the timing links it to the holder.
    pub is_in_unread_heap: bool,
    /// What `malloc_trim(0)` would give back.
    pub trimmable: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrowthPattern {
    /// The process has not grown to match.
    NotInRss,
    /// It is a small part of what the process gained.
    Minor,
    FirstTouch,
    Mapping,
    UnreachableCycles,
    AutogradGraphs,
    /// Small views keep their whole bases alive.
    Views,
    EnlargedBlock,
    /// A variable keeps the blocks.
    NamedHolder,
    /// No Python object refers to the blocks.
    NativeBlocks,
    UnknownHolder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HolderContents {
    /// The graph of a step in progress.
    OneAutogradGraph,
    StoredAutogradGraphs,
    BasesOfViews,
    Data,
}

/// An allocator that keeps freed memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Keeper {
    Glibc,
    Python,
    Other(AllocatorFigures),
}

#[derive(Clone, Debug)]
pub struct Retained {
    pub keeper: Keeper,
    /// What `malloc_trim(0)` or its like would give back.
    pub trimmable: Option<u64>,
    pub is_worth_trimming: bool,
    /// The blocks that were there are large enough to get mappings of their own.
    pub had_large_blocks: bool,
}

#[derive(Clone, Debug)]
pub struct Spike {
    pub usual: u64,
    pub peak: u64,
    pub at_ms: u64,
    /// How much of it the finding's line had.
    pub of_line: Option<f64>,
    /// For the peak of a job that has ended, `usual` is its size at the end. These are the lines that held most at
    /// the peak, each with its bytes.
    pub lines_at_peak: Option<Vec<(usize, f64)>>,
}

#[derive(Clone, Debug)]
pub struct Killed {
    pub limit: Limit,
    /// What the finding's line had just asked for, and was still filling.
    pub filling: Option<f64>,
    /// What was in use before the recording, if that is more than the recording saw.
    pub unrecorded: Option<u64>,
    /// What filled its cgroup, if the job itself did not.
    pub outside: Option<(CgroupPart, u64)>,
}

#[derive(Clone, Debug)]
pub struct DeviceOom {
    pub obstacle: DeviceObstacle,
    pub at_ms: u64,
    /// `None` if the allocator's state was not read.
    pub state: Option<DeviceState>,
}

/// A GPU at the moment when a request failed.
#[derive(Clone, Debug)]
pub struct DeviceState {
    pub allocated: u64,
    pub reserved: u64,
    pub free: u64,
    /// What other processes had, if that is much.
    pub others: Option<u64>,
    pub fragments: Fragments,
    pub largest_holders: Vec<HolderEvidence>,
}

/// What kept a request on a GPU from being met.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceObstacle {
    LargerThanDevice,
    /// The device had room, so PyTorch was told not to take it.
    Limit,
    Fragmentation,
    /// So many bytes were free in pools that other requests cannot use.
    PrivatePools(u64),
    OtherProcesses,
    /// Even without any tensors, the process could have had only so many bytes.
    LargerThanRoom(u64),
    TensorsInUse,
    /// It was only a try, whose failure PyTorch catches.
    PlanSearch,
    /// It went to the driver past PyTorch, whose cache had so many bytes.
    Refused(u64),
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Fragments {
    pub largest_free_block: u64,
    /// Free between blocks in use.
    pub external: u64,
    /// Rounding inside blocks.
    pub internal: u64,
    pub is_expandable: bool,
}
