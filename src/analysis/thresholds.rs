//! Every number that decides whether something is reported. Sizes are in bytes, and shares are parts of one.

pub const MIB: f64 = 1048576.0;

// What counts as a rise. `evidence/rise.rs` explains the method.

/// A line that never held this much is not examined, and a smaller gain is not reported.
pub const SMALLEST_GAIN: f64 = MIB;
/// Values up to this many standard errors above the lowest of a stretch count towards its floor.
pub const FLOOR_DEVIATIONS: f64 = 4.0;
/// For RSS, this share of the lowest values does, as far as they lie within three times the spread of the lowest tenth.
pub const LOW_POINTS_SHARE: f64 = 0.4;
pub const LOWEST_POINTS_SHARE: f64 = 0.1;
pub const LOWEST_POINTS_WIDTHS: f64 = 3.0;
/// Each window that is searched for a rise has this share of the previous one's length.
pub const WINDOW_STEP: f64 = 0.9;
/// A window must span this share of the recording, or else this long. Anything shorter may be one result being built.
pub const SHORTEST_WINDOW_SHARE: f64 = 1.0 / 16.0;
pub const LONG_ENOUGH_WINDOW_MS: f64 = 20_000.0;
/// Each of the three steps between a window's four floors must have this share of its rise. An even rise gives a third.
pub const SMALLEST_STEP_SHARE: f64 = 0.15;
/// A rise has not slowed down if its last step is at least this share of its first.
pub const UNSLOWED_SHARE: f64 = 0.7;
/// Below this share, the finding says that it is slowing down.
pub const SLOWED_SHARE: f64 = 0.5;
/// What comes before a window with this share of the recording is start-up, however high it went.
pub const NEARLY_WHOLE_SHARE: f64 = 0.8;
/// A rise that follows a faster one must have lasted for this share of the recording.
pub const AFTER_WARM_UP_SHARE: f64 = 0.5;
/// This share of a rise must lie above every earlier floor.
pub const NEW_GROUND_SHARE: f64 = 0.5;
/// A single jump of this share of the final size is set aside, unless it is within this many 95% ranges.
pub const JUMP_SHARE: f64 = 0.4;
pub const JUMP_RANGES: f64 = 3.0;
/// RSS has the same rise as a line if the two differ by at most this share.
pub const SAME_RISE_SHARE: f64 = 0.4;
/// A rise that seems to begin in this first share of the recording was most likely there from its start.
pub const EARLY_SHARE: f64 = 0.1;
/// RSS agrees with a rise if it rose by this share of it.
pub const RSS_SHARE: f64 = 0.3;
/// RSS wanders by about this much anyway, and the probes' own tables count towards it.
pub const SMALLEST_RSS_RISE: f64 = 2.0 * MIB;
/// A line's blocks are barely touched if at most this share of them is resident.
pub const BARELY_TOUCHED_SHARE: f64 = 0.1;
/// A line frees next to nothing if it still holds this share of all that it has asked for.
pub const NEVER_FREED_SHARE: f64 = 0.9;
/// A block that keeps being enlarged describes its line if the line's other stacks hold at most this share of its gain.
pub const BESIDE_ENLARGED_SHARE: f64 = 0.25;

// Growth of a line.

/// Every program grows while it starts, and so does each step of a script.
pub const START_UP_MS: u64 = 3000;
/// Fewer blocks than this, gained in less than this share of the recording, are one result being built.
pub const FEWEST_BLOCKS: u64 = 8;
pub const FEW_BLOCKS_TIME_SHARE: f64 = 0.25;
/// A line with less than this share of what RSS gained in that last share of the recording is only a note, so that it
/// does not lead the reader away from the rest.
pub const MINOR_GROWTH_SHARE: f64 = 0.02;
pub const RECENT_SHARE: f64 = 0.3;

// Growth between snapshots.

/// Two snapshots are compared if they are at least this far apart.
pub const SHORTEST_COMPARISON_MS: u64 = 1500;
/// A holder is a suspect if it gained this many bytes, and this many entries.
pub const SMALLEST_EXACT_GAIN: f64 = 0.25 * MIB;
pub const FEWEST_ENTRIES_GAINED: u64 = 16;
/// It explains a rise in RSS if it gained between these multiples of that rise.
pub const HOLDER_SHARES_OF_RISE: std::ops::Range<f64> = 0.25..3.0;
/// Without RSS, it must have grown in each of this many intervals, by this share of its mean rate or more.
pub const FEWEST_STEADY_INTERVALS: usize = 3;
pub const STEADY_RATE_SHARE: f64 = 0.6;
/// A part that gained more than this multiple of what its whole did has only changed its name.
pub const RENAMED_FACTOR: f64 = 1.3;
/// A container with this many entries is where they pile up.
pub const FEWEST_PILED_ENTRIES: u64 = 100;
/// So many more threads or tasks in one function are a suspect. In one look, the third number is worth a note.
pub const FEWEST_THREADS_GAINED: u64 = 40;
pub const FEWEST_TASKS_GAINED: u64 = 200;
pub const MANY_THREADS: u64 = 100;
pub const MANY_TASKS: u64 = 2000;
/// Freed memory, or an unread allocator's, explains a rise in RSS if it gained this share of that.
pub const PART_SHARE_OF_RISE: f64 = 0.5;
/// Freed memory is pinned if glibc has gained this many live blocks. One step of a program has about as many in flight.
pub const FEWEST_PINNING_BLOCKS: f64 = 200.0;
/// In one look, lost memory is noted from the first size. It is a problem from the second, with this share of the process.
pub const SMALLEST_LOSS: f64 = MIB;
pub const SMALLEST_LOSS_PROBLEM: f64 = 2.0 * MIB;
pub const LOSS_PROBLEM_SHARE: f64 = 0.02;
/// An extension is a suspect for an object that Python code made, if it called that code within so many frames.
pub const DEEPEST_CALLBACK: usize = 2;

// What is large.

/// A line or a holder is large with this many bytes and this share of its process.
pub const SMALLEST_HOLDING: f64 = 16.0 * MIB;
pub const HOLDING_SHARE: f64 = 0.05;
/// A holder is named by one of its parts if that part has this share of it, or that share of what a line allocated.
pub const DOMINANT_PART_SHARE: f64 = 0.8;
pub const DOMINANT_LINK_SHARE: f64 = 0.7;
/// A line is named for a holder, or a variable for a line, if it accounts for this share.
pub const LINK_SHARE: f64 = 0.25;
/// Unreachable cycles are a problem with this many bytes and this share of the process.
pub const SMALLEST_GARBAGE_PROBLEM: f64 = 64.0 * MIB;
pub const GARBAGE_PROBLEM_SHARE: f64 = 0.2;
/// Freed memory that an allocator keeps is noted from this size and this share of the process.
pub const SMALLEST_RETAINED: f64 = 32.0 * MIB;
pub const RETAINED_SHARE: f64 = 0.1;
/// `malloc_trim` is advised if it would give back this share of what is kept.
pub const TRIMMABLE_SHARE: f64 = 0.3;
/// A lower threshold for `mmap` is advised if the line's blocks had at least this size.
pub const SMALLEST_MAPPED_BLOCK: f64 = MIB;
/// A line is named for what is kept if its sampled blocks covered this share of it, and more than all others.
pub const FREED_BY_SHARE: f64 = 0.02;
/// Untouched address space is noted from this size and this share of what the line asked for.
pub const SMALLEST_RESERVATION: f64 = 64.0 * MIB;
pub const UNTOUCHED_SHARE: f64 = 0.25;
/// A line that once held this share of what it now asks for does fill its blocks.
pub const FILLED_SHARE: f64 = 0.75;
/// Churn is freeing this many bytes a second, and this many times what is still held.
pub const SLOWEST_CHURN: f64 = 50.0 * MIB;
pub const CHURN_FACTOR: f64 = 4.0;

// The curves of a whole process.

/// Copies of pages that were shared through `fork` are reported from these sizes.
pub const SMALLEST_RISING_COPIES: f64 = 8.0 * MIB;
pub const SMALLEST_FINISHED_COPIES: f64 = 64.0 * MIB;
pub const SMALLEST_MAPPED_RISE: f64 = 16.0 * MIB;
/// Mapped pages are data, not the code of libraries, if the account's data files have this share of their rise.
pub const MAPPED_DATA_SHARE: f64 = 0.5;
/// A spike rises this many bytes, and this share of the usual level, above that level.
pub const SMALLEST_SPIKE: f64 = 64.0 * MIB;
pub const SPIKE_SHARE: f64 = 0.3;
/// A job that has ended leads with its peak if that is this share above what it has in use at its end.
pub const BATCH_PEAK_SHARE: f64 = 0.5;
/// A spike is above half its height for at most this share of the time.
pub const LONGEST_SPIKE_SHARE: f64 = 0.25;

// Running out of memory.

/// Blocks that were asked for this long before the end may still have been filling.
pub const LAST_MOMENTS_MS: u64 = 3000;
/// If a recording has no end, a kill is presumed when this share of the limit was used or asked for.
pub const NEARLY_FULL_SHARE: f64 = 0.8;
/// What a line was still filling is mentioned from this share of its size.
pub const FILLING_SHARE: f64 = 0.05;
/// Free pieces on a GPU are noted from this size and this share of what PyTorch has reserved.
pub const SMALLEST_FRAGMENTATION: f64 = 256.0 * MIB;
pub const FRAGMENTATION_SHARE: f64 = 0.2;
/// Other processes on a GPU are mentioned from this size.
pub const SMALLEST_OTHERS: f64 = 256.0 * MIB;

// The verdict and the blind spots.

/// One look says that nothing stands out only if less than this share of the process has no known owner.
pub const MOST_UNOWNED_SHARE: f64 = 0.15;
/// A rise in RSS that no finding explains is mentioned from this size.
pub const SMALLEST_UNEXPLAINED_RISE: f64 = 16.0 * MIB;
/// Samples must explain this share of it. The rest may be the allocator's overhead and sampling error.
pub const LEAST_EXPLAINED_SHARE: f64 = 0.4;
/// Amid heavy churn, as much as this many samples stand for may be held without showing.
pub const UNSEEN_SAMPLES: f64 = 10.0;
/// The share of a recording that may be without samples.
pub const MOST_IN_GAPS_SHARE: f64 = 0.25;
/// A warning is given when more than this share of the samples was lost, or less than that share has whole stacks.
pub const MOST_LOST_SHARE: f64 = 0.01;
pub const LEAST_WHOLE_STACKS_SHARE: f64 = 0.95;
/// How many findings of each rank are kept. The rest are still in the tables.
pub const MOST_PROBLEMS: usize = 10;
pub const MOST_NOTES: usize = 3;
/// A rank differs if its peak is this share above the usual one. A smaller excess than the first size never counts,
/// and the second always does.
pub const ODD_RANK_SHARE: f64 = 0.2;
pub const SMALLEST_RANK_EXCESS: f64 = 16.0 * MIB;
pub const CLEAR_RANK_EXCESS: f64 = 128.0 * MIB;

/// The time to a limit is given only if it is at most so many times as long as the leak was seen.
pub const LONGEST_FORECAST_FACTOR: f64 = 1000.0;

/// A training step leads the report if its tensors are this share of the job's peak.
pub const LEADING_STEP_SHARE: f64 = 0.05;
/// A remedy is offered if it takes this share off a training step's peak.
pub const SMALLEST_SAVING_SHARE: f64 = 0.05;
/// A layer has a row if it has this share of all parameters or activations.
pub const SMALLEST_LAYER_SHARE: f64 = 0.02;
/// Layers of one class with the same parameters share a row if their activations differ by no more than this share.
pub const EQUAL_LAYER_SHARE: f64 = 0.2;
/// A GPU's peak is mentioned beside a training step's if it is so many times as high.
pub const HIGHER_PEAK_FACTOR: f64 = 1.1;

/// pytest's reports and bookkeeping for one test, which measure about 8 KiB.
pub const MOST_KEPT_FOR_A_TEST: f64 = 32.0 * 1024.0;

/// A cgroup is nearly full with this share of its limit.
pub const FULL_CGROUP_SHARE: f64 = 0.85;
/// With more than this share of it outside the job's processes, they are not what fills it.
pub const OUTSIDE_SHARE: f64 = 0.5;
