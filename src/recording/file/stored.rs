//! Turns the values that a file stores into the model's, for every format.

use crate::recording::account::{Part, SnapshotReason, TensorRole};
use crate::recording::blind_spots::Unseen;
use crate::recording::consistency::Inconsistent;
use crate::recording::device::{Action, BlockState};
use crate::recording::holders::{Origin, Tally};
use crate::recording::moments::TriggerKind;
use crate::recording::process::Ending;
use crate::recording::stacks::FrameKind;
use crate::recording::training::TrainingPhase;
use crate::recording::warnings::WarningKind;
use std::collections::BTreeMap;

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// A kind of record that a later build has added.
    UnknownKind,
    Invalid,
}

impl From<Inconsistent> for Unreadable {
    fn from(_: Inconsistent) -> Self {
        Self::Invalid
    }
}

/// Counts the values that a later build has added. Each is read as the nearest one that this build knows.
#[derive(Default)]
pub struct UnknownValues(pub u64);

/// A stored value that gives the model's `M`.
pub trait Load<M> {
    fn load(self, unknown: &mut UnknownValues) -> Result<M, Unreadable>;
}

/// A stored value that is made from the model's `M`.
pub trait Store<M> {
    fn store(model: M) -> Self;
}

macro_rules! unchanged {
    ($($type:ty),*) => {$(
        impl Load<$type> for $type {
            fn load(self, _: &mut UnknownValues) -> Result<Self, Unreadable> {
                Ok(self)
            }
        }

        impl Store<$type> for $type {
            fn store(model: Self) -> Self {
                model
            }
        }
    )*};
}

unchanged!((), bool, u8, u32, u64, i32, f32, String);

impl Load<u8> for u32 {
    fn load(self, _: &mut UnknownValues) -> Result<u8, Unreadable> {
        u8::try_from(self).map_err(|_| Unreadable::Invalid)
    }
}

impl Store<u8> for u32 {
    fn store(model: u8) -> Self {
        model.into()
    }
}

impl<M, S: Load<M>> Load<Box<M>> for S {
    fn load(self, unknown: &mut UnknownValues) -> Result<Box<M>, Unreadable> {
        Ok(Box::new(S::load(self, unknown)?))
    }
}

impl<M, S: Store<M>> Store<Box<M>> for S {
    fn store(model: Box<M>) -> Self {
        S::store(*model)
    }
}

impl<M, S: Load<M>> Load<Option<M>> for Option<S> {
    fn load(self, unknown: &mut UnknownValues) -> Result<Option<M>, Unreadable> {
        self.map(|stored| stored.load(unknown)).transpose()
    }
}

impl<M, S: Store<M>> Store<Option<M>> for Option<S> {
    fn store(model: Option<M>) -> Self {
        model.map(S::store)
    }
}

impl<M, S: Load<M>> Load<Vec<M>> for Vec<S> {
    fn load(self, unknown: &mut UnknownValues) -> Result<Vec<M>, Unreadable> {
        self.into_iter().map(|stored| stored.load(unknown)).collect()
    }
}

impl<M, S: Store<M>> Store<Vec<M>> for Vec<S> {
    fn store(model: Vec<M>) -> Self {
        model.into_iter().map(S::store).collect()
    }
}

/// A map is stored as a list of its entries.
impl<K, V, S: Store<(K, V)>> Store<BTreeMap<K, V>> for Vec<S> {
    fn store(model: BTreeMap<K, V>) -> Self {
        model.into_iter().map(S::store).collect()
    }
}

impl<V, S: Load<(u32, V)>> Load<BTreeMap<u32, V>> for Vec<S> {
    fn load(self, unknown: &mut UnknownValues) -> Result<BTreeMap<u32, V>, Unreadable> {
        self.into_iter().map(|entry| entry.load(unknown)).collect()
    }
}

/// Unknown parts are all read as `Unexplained`. They are added up, so that the account keeps its total.
impl<S: Load<(Part, u64)>> Load<BTreeMap<Part, u64>> for Vec<S> {
    fn load(self, unknown: &mut UnknownValues) -> Result<BTreeMap<Part, u64>, Unreadable> {
        let mut parts = BTreeMap::<Part, u64>::new();
        for entry in self {
            let (part, bytes) = entry.load(unknown)?;
            let sum = parts.entry(part).or_default();
            *sum = sum.saturating_add(bytes);
        }
        Ok(parts)
    }
}

type TensorTotals = BTreeMap<(String, TensorRole), Tally>;

/// The same for unknown roles, which are all read as `Other`.
impl<S: Load<((String, TensorRole), Tally)>> Load<TensorTotals> for Vec<S> {
    fn load(self, unknown: &mut UnknownValues) -> Result<TensorTotals, Unreadable> {
        let mut totals = TensorTotals::new();
        for entry in self {
            let (key, tally) = entry.load(unknown)?;
            *totals.entry(key).or_default() += tally;
        }
        Ok(totals)
    }
}

/// Gives the number that stands for each value in a file, and what an unknown number is read as.
/// A number never changes its meaning, and is never used again.
macro_rules! numbered {
    ($type:ident, unknown = $fallback:ident, { $($number:literal: $value:ident),* $(,)? }) => {
        impl Load<$type> for u32 {
            fn load(self, unknown: &mut UnknownValues) -> Result<$type, Unreadable> {
                match self {
                    $($number => Ok($type::$value),)*
                    _ => {
                        unknown.0 += 1;
                        Ok($type::$fallback)
                    }
                }
            }
        }

        impl Store<$type> for u32 {
            fn store(model: $type) -> Self {
                match model {
                    $($type::$value => $number,)*
                }
            }
        }
    };
}

numbered!(FrameKind, unknown = Missing, {
    0: Python, 1: Native, 2: Allocator, 3: Missing, 4: FirstTouch, 5: PageFault, 6: CopyOnWrite, 7: Mapped, 8: Device,
});
numbered!(Ending, unknown = Interrupted, {
    0: TimeUp, 1: Interrupted, 2: Exiting, 3: Vanished, 4: Replaced, 5: TakenOver, 6: Sandboxed, 7: Inspected,
    8: Dumped, 9: Imported,
});
numbered!(Part, unknown = Unexplained, {
    0: PythonObjects, 1: TensorData, 2: ArrayData, 3: MallocLive, 4: MallocFree, 5: PymallocFree, 6: OtherAllocator,
    7: LibraryMappings, 8: ThreadStacks, 9: StaticData, 10: Libraries, 11: MappedFiles, 12: SharedMemory, 13: Probes,
    14: Unexplained, 15: Pinned, 16: Workspaces, 17: Rounding, 18: PendingFree, 19: FreeInSegments, 20: FreeSegments,
    21: OtherLibraries, 22: Context, 23: CopiedFromFiles, 24: HugePages, 25: GpuDriver, 26: AllocatorFree,
});
numbered!(Origin, unknown = Unknown, {
    0: User, 1: Library, 2: Native, 3: Garbage, 4: Unknown, 5: Interpreter, 6: LostReferences, 7: HiddenCycles,
    8: LostBlocks,
});
numbered!(TensorRole, unknown = Other, { 0: Parameter, 1: Gradient, 2: OptimizerState, 3: SavedForBackward, 4: Other });
// A `Snapshot` entry changes no figure.
numbered!(Action, unknown = Snapshot, {
    0: Alloc, 1: FreeRequested, 2: FreeCompleted, 3: SegmentAlloc, 4: SegmentFree, 5: SegmentMap, 6: SegmentUnmap,
    7: Snapshot, 8: Oom,
});
numbered!(TrainingPhase, unknown = Between, { 0: Between, 1: Loading, 2: Forward, 3: Backward, 4: Optimizer });
numbered!(BlockState, unknown = Allocated, { 0: Allocated, 1: Pending, 2: Free });
numbered!(SnapshotReason, unknown = Unknown, {
    0: Unknown, 1: Start, 2: Periodic, 3: Trigger, 4: CudaOom, 5: End, 6: Inspection,
});
numbered!(Unseen, unknown = Memory, { 0: Processes, 1: Allocations, 2: Account, 3: Objects, 4: Memory, 5: Limit });
numbered!(TriggerKind, unknown = Other, {
    0: Other, 1: Requested, 2: AllocationFailed, 3: Pressure, 4: CgroupOom, 5: RssThreshold, 6: NearLimit, 7: CudaOom,
});
numbered!(WarningKind, unknown = Other, {
    0: Other, 1: CoreIncomplete, 2: FileDamaged, 3: Unfinished, 4: NewerFile, 5: RecordLost, 6: Excerpt,
    7: NoTrace, 8: WrappedTrace, 9: SectionExcerpt,
});
