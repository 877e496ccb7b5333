//! Every message of format 2. The model's types say what each field means, and `stored.rs` numbers the enums.
//!
//! A tag never changes its meaning or type, and is never used again. A new field takes a new tag, and reads as zero
//! or empty from older files. A new kind of record also needs a sample in `fixtures/recordings/format-2`.

use super::containers::{Buckets, List, Pair, Quadruple, Triple};
use super::macros::{message, one_of};
use crate::recording::file::stored::{Load, Store, UnknownValues, Unreadable};
use crate::recording::{
    account, blind_spots, cgroup, device, history, holders, memory_history, model, moments, package, process,
    provenance, sections, stacks, tables, training, usage, warnings,
};

one_of!(model::Record {
    1 frames: List<Frame> = frames in Frames(frames),
    2 nodes: List<Node> = nodes in Nodes(nodes),
    3 warning: Warning = warning in Warning(warning),
    4 process: Pair<u32, Update> = (index, update) in Process(index, update),
    5 source: Pair<String, List<Pair<u32, String>>> = (file, lines) in Source(file, lines),
    6 omitted: u64 = count in Omitted(count),
    7 blind_spot: BlindSpot = spot in BlindSpot(spot),
});

one_of!(process::Update {
    1 identity: Identity = identity in Identity(identity),
    2 threads: List<Thread> = threads in Threads(threads),
    3 stacks: List<Stack> = stacks in Stacks(stacks),
    4 step: Step = step in Step(step),
    5 device: Pair<u32, DeviceUpdate> = (index, update) in Device(index, update),
    6 progress: Progress = progress in Progress(progress),
    7 stop: u64 = nanoseconds in Stop(nanoseconds),
    8 gap: Pair<u64, u64> = (from_ms, to_ms) in Gap(from_ms, to_ms),
    9 ending: u32 = ending in Ending(ending),
    10 account: Account = account in Account(account),
    11 thread_dump: Pair<u64, List<ThreadStack>> = (time_ms, threads) in ThreadDump(time_ms, threads),
    12 split: Pair<u64, Split> = (time_ms, split) in Split(time_ms, split),
    13 tail: List<Pair<u64, Interval>> = tail in Tail(tail),
    14 limit: Limit = limit in Limit(limit),
    15 event: Pair<u64, Event> = (time_ms, event) in Event(time_ms, event),
    16 forget: () = () in Forget,
    17 rss: Pair<u64, u64> = (time_ms, bytes) in Rss(time_ms, bytes),
    18 waited: u64 = nanoseconds in Waited(nanoseconds),
    19 splits: Buckets<Split> = splits in Splits(splits),
    20 provenance: Provenance = provenance in Provenance(provenance),
    21 modules: List<MappedModule> = modules in Modules(modules),
    22 frame_addresses: List<Pair<u32, u64>> = addresses in FrameAddresses(addresses),
    23 training: List<Training> = training in Training(training),
    24 sections: Sections = sections in Sections(sections),
    25 cgroup: CgroupUsage = usage in Cgroup(usage),
});

one_of!(memory_history::Step {
    1 usage: List<Pair<u32, Usage>> = usage in Usage(usage),
    2 peak: Pair<u64, List<Pair<u32, Held>>> = (time_ms, held) in Peak(time_ms, held),
    3 interval: Pair<u64, Interval> = (time_ms, interval) in Interval(time_ms, interval),
    4 epoch: Pair<u64, Epoch> = (time_ms, epoch) in Epoch(time_ms, epoch),
    5 block_size_trends: List<Pair<u32, BlockSizeTrend>> = trends in BlockSizeTrends(trends),
    6 timeline: Buckets<Interval> = timeline in Timeline(timeline),
    7 epochs: Buckets<Epoch> = epochs in Epochs(epochs),
});

one_of!(device::DeviceUpdate {
    1 step: Step = step in Step(step),
    2 reserved: Pair<u64, Band> = (time_ms, band) in Reserved(time_ms, band),
    3 trace: Quadruple<List<TraceEntry>, u64, u64, u64> =
        (entries, kept, events, lost) in Trace { entries, kept, events, lost },
    4 cuda_oom: CudaOom = oom in CudaOom(oom),
    5 reserved_history: Buckets<Band> = reserved in ReservedHistory(reserved),
    6 refusal: Refusal = refusal in Refusal(refusal),
});

one_of!(moments::Event {
    1 trigger: Trigger = trigger in Trigger(trigger),
    2 failure: Pair<u32, u64> = (stack, bytes) in Failure { stack, bytes },
    3 oom_kill: Limit = limit in OomKill(limit),
    4 signal: i32 = signal in Signal(signal),
});

message!(warnings::Warning {
    1 (uint32) kind: u32,
    2 (string) text: String,
});

message!(blind_spots::BlindSpot {
    1 (uint32) unseen: u32,
    2 (string) sentence: String,
});

message!(stacks::Frame {
    1 (uint32) kind: u32,
    2 (string) name: String,
    3 (string, optional) file: Option<String>,
    4 (uint32, optional) line: Option<u32>,
    5 (string, optional) module: Option<String>,
    6 (bool) inlined: bool,
    7 (string, optional) source: Option<String>,
    8 (bool) source_is_newer: bool,
    9 (message, optional) package: Option<Package>,
});

message!(package::Package {
    1 (string) name: String,
    2 (string) version: String,
});

message!(stacks::Node {
    1 (uint32, optional) parent: Option<u32>,
    2 (uint32) frame: u32,
});

message!(stacks::Stack {
    1 (uint32) node: u32,
    2 (uint32) thread: u32,
    3 (bool) is_whole: bool,
    4 (uint32, optional) layer: Option<u32>,
});

message!(stacks::Thread {
    1 (uint32) tid: u32,
    2 (string) name: String,
});

message!(usage::Estimate {
    1 (uint64) bytes: u64,
    2 (float) variance: f32,
});

message!(usage::Held {
    1 (message, required) resident: Estimate,
    2 (message, required) requested: Estimate,
    3 (uint64) unweighed: u64,
    4 (uint64) blocks: u64,
});

message!(usage::Usage {
    1 (message, required) held: Held,
    2 (message, required) allocated: Estimate,
    3 (uint64) allocated_blocks: u64,
});

message!(history::Band {
    1 (uint64) low: u64,
    2 (uint64) high: u64,
});

message!(history::Interval {
    1 (message, required) rss: Band,
    2 (message, required) tracked: Band,
    3 (uint64) doubtful_ms: u64,
    4 (uint64) allocated: u64,
});

message!(history::Change {
    1 (uint64) resident: u64,
    2 (uint64, optional) at_peak: Option<u64>,
    3 (uint64) allocated: u64,
});

message!(history::Epoch {
    1 (message, repeated) changes: Vec<Pair<u32, Change>>,
    2 (uint64) peak: u64,
});

message!(history::BlockSizeTrend {
    1 (message, required) first: Pair<u64, u64>,
    2 (message, required) last: Pair<u64, u64>,
    3 (uint32) rises: u32,
    4 (uint32) stalls: u32,
});

message!(history::Split {
    1 (uint64) files: u64,
    2 (uint64) shared_memory: u64,
    3 (uint64) copied: u64,
    4 (uint64) share: u64,
});

message!(process::Identity {
    1 (int32) pid: i32,
    2 (string) name: String,
    3 (string, repeated) command: Vec<String>,
    4 (string) executable: String,
    5 (string) working_directory: String,
    6 (message, optional) python: Option<Pair<String, String>>,
    7 (uint64) began_unix_ms: u64,
    8 (uint64) missed_ms: u64,
    9 (int32) parent: i32,
    10 (string) host: String,
    11 (uint32, optional) rank: Option<u32>,
});

message!(process::Progress {
    1 (uint64) elapsed_ms: u64,
    2 (uint64) rss_start: u64,
    3 (uint64) rss_end: u64,
    4 (uint64) rss_high: u64,
    5 (uint64) samples: u64,
    6 (uint64) lost: u64,
    7 (uint64) waited_ns: u64,
    8 (uint64) longest_wait_ns: u64,
    9 (uint64, repeated) wait_histogram: Vec<u64>,
});

message!(provenance::Provenance {
    1 (string) memattach_version: String,
    2 (string, repeated) command: Vec<String>,
    3 (string) kernel: String,
    4 (string) architecture: String,
    5 (uint64) page_size: u64,
});

message!(provenance::MappedModule {
    1 (string) path: String,
    2 (bytes = "vec") build_id: Vec<u8>,
    3 (uint64) start: u64,
    4 (uint64) end: u64,
    5 (uint64) bias: u64,
});

message!(moments::Limit {
    1 (string) name: String,
    2 (uint64) bytes: u64,
    3 (uint64) used: u64,
});

message!(moments::Trigger {
    1 (uint32) kind: u32,
    2 (string) text: String,
});

message!(moments::ThreadStack {
    1 (uint32) tid: u32,
    2 (string) name: String,
    3 (message, repeated) frames: Vec<Frame>,
});

message!(holders::Tally {
    1 (uint64) count: u64,
    2 (uint64) bytes: u64,
});

message!(holders::Holder {
    1 (uint32, optional) parent: Option<u32>,
    2 (string) step: String,
    3 (string) type_name: String,
    4 (uint32) origin: u32,
    5 (uint64) bytes: u64,
    6 (uint64) exclusive: u64,
    7 (uint64) reserved: u64,
    8 (uint64) saved_for_backward: u64,
    9 (uint64) kept_by_views: u64,
    10 (message, repeated) contents: Vec<Pair<String, Tally>>,
    11 (message, optional) package: Option<Package>,
    12 (message, optional) entries: Option<Pair<String, u64>>,
    13 (message, optional) packaged_type: Option<Pair<String, Package>>,
    14 (string, optional) chain_step: Option<String>,
    15 (string, optional) second_path: Option<String>,
    16 (message, optional) roots: Option<RootLayout>,
});

message!(holders::RootLayout {
    1 (uint64) type_address: u64,
    2 (uint64) offset: u64,
    3 (uint64) smallest: u64,
    4 (uint64) largest: u64,
});

message!(holders::LostSample {
    1 (uint32) holder: u32,
    2 (uint32) stack: u32,
    3 (bool) was_watched: bool,
    4 (bool) is_line_exact: bool,
});

message!(account::Heap {
    1 (uint64) arenas: u64,
    2 (uint64) live: u64,
    3 (uint64) cached: u64,
    4 (uint64) free: u64,
    5 (message, required) mapped: Tally,
    6 (uint64) trimmable: u64,
    7 (uint64) torn: u64,
    8 (uint64, optional) live_blocks: Option<u64>,
});

message!(account::AllocatorFigures {
    1 (string) name: String,
    2 (string) library: String,
    3 (bool) is_pythons: bool,
    4 (uint64) in_use: u64,
    5 (uint64) live: u64,
    6 (uint64) free: u64,
    7 (uint64) releasable: u64,
    8 (uint64) metadata: u64,
    9 (uint64) not_understood: u64,
    10 (message, repeated) freed_by: Vec<Pair<u32, u64>>,
    11 (uint64) in_free_spans: u64,
});

message!(tables::NamedArray {
    1 (string) name: String,
    2 (string) kind: String,
    3 (string) dtype: String,
    4 (uint64, repeated) shape: Vec<u64>,
    5 (uint64) bytes: u64,
});

message!(tables::Column {
    1 (string) name: String,
    2 (string) dtype: String,
    3 (uint64) bytes: u64,
    4 (message, optional) smaller_as: Option<Pair<String, u64>>,
});

message!(tables::Table {
    1 (string) name: String,
    2 (string) kind: String,
    3 (uint64) rows: u64,
    4 (uint64) shown: u64,
    5 (uint64) shared: u64,
    6 (message, repeated) columns: Vec<Column>,
});

message!(account::Objects {
    1 (message, repeated) by_type: Vec<Pair<String, Tally>>,
    2 (uint64) tracked: u64,
    3 (uint64) blocks: u64,
    4 (uint64) torn: u64,
    5 (uint64) live_bytes: u64,
    6 (uint64) named_bytes: u64,
    7 (message, optional) collector: Option<Collector>,
});

message!(account::Collector {
    1 (uint64) full_collections: u64,
    2 (uint64) collected: u64,
});

message!(account::Tensor {
    1 (string) name: String,
    2 (string) device: String,
    3 (uint64, repeated) shape: Vec<u64>,
    4 (string) dtype: String,
    5 (uint64) bytes: u64,
    6 (uint32) role: u32,
    7 (string, optional) module: Option<String>,
});

message!(account::Account {
    1 (uint64) time_ms: u64,
    2 (uint32) reason: u32,
    3 (message, repeated) parts: Vec<Pair<u32, u64>>,
    4 (message, repeated) regions: Vec<Triple<u32, String, u64>>,
    5 (uint64) swap: u64,
    6 (uint64, optional) share: Option<u64>,
    7 (message, optional) heap: Option<Heap>,
    8 (message, optional) objects: Option<Objects>,
    9 (message, repeated) holders: Vec<Holder>,
    10 (message, repeated) tensors: Vec<Tensor>,
    11 (message, repeated) tensor_totals: Vec<Pair<Pair<String, u32>, Tally>>,
    12 (message, repeated) links: Vec<Triple<u32, u32, u64>>,
    13 (message, repeated) freed_by: Vec<Pair<u32, u64>>,
    14 (message, repeated) devices: Vec<DeviceAccount>,
    15 (string, repeated) warnings: Vec<String>,
    16 (message, repeated) blind_spots: Vec<BlindSpot>,
    17 (message, repeated) lost_samples: Vec<LostSample>,
    18 (message, repeated) threads: Vec<Pair<String, u64>>,
    19 (message, repeated) tasks: Vec<Pair<String, u64>>,
    20 (message, repeated) training: Vec<Training>,
    21 (message, repeated) allocators: Vec<AllocatorFigures>,
    22 (message, repeated) tables: Vec<Table>,
    23 (message, repeated) arrays: Vec<NamedArray>,
});

message!(device::TraceEntry {
    1 (uint64) time_ms: u64,
    2 (uint32) action: u32,
    3 (uint64) address: u64,
    4 (uint64) size: u64,
    5 (uint64) stream: u64,
    6 (uint32, optional) stack: Option<u32>,
});

message!(device::DeviceBlock {
    1 (uint64) address: u64,
    2 (uint64) size: u64,
    3 (uint64) requested: u64,
    4 (uint32) state: u32,
    5 (uint32, optional) stack: Option<u32>,
    6 (string, optional) tensor: Option<String>,
});

message!(device::Segment {
    1 (uint64) stream: u64,
    2 (uint32) pool: u32,
    3 (bool) is_small: bool,
    4 (bool) is_expandable: bool,
    5 (message, repeated) blocks: Vec<DeviceBlock>,
});

message!(device::Card {
    1 (string) name: String,
    2 (string) uuid: String,
    3 (uint64) capacity: u64,
    4 (uint64) used: u64,
    5 (uint64, optional) process_total: Option<u64>,
});

message!(device::DeviceAccount {
    1 (uint32) index: u32,
    2 (message, optional) card: Option<Card>,
    3 (message, optional) segments: Option<List<Segment>>,
    4 (uint64) other: u64,
    5 (message, repeated) holders: Vec<Holder>,
    6 (message, repeated) links: Vec<Triple<u32, u32, u64>>,
});

message!(device::CudaOom {
    1 (message, required) request: TraceEntry,
    2 (message, required) account: DeviceAccount,
});

message!(device::Refusal {
    1 (uint64) time_ms: u64,
    2 (uint64) size: u64,
    3 (uint32, optional) stack: Option<u32>,
    4 (uint64) cached: u64,
});

message!(training::Purposes {
    1 (uint64) parameters: u64,
    2 (uint64) gradients: u64,
    3 (uint64) optimizer: u64,
    4 (uint64) activations: u64,
    5 (uint64) inputs: u64,
    6 (uint64) temporaries: u64,
});

message!(training::Layer {
    1 (string) name: String,
    2 (string) class: String,
    3 (uint32, optional) parent: Option<u32>,
    4 (uint64) parameters: u64,
    5 (uint64) activations: u64,
    6 (uint64) output: u64,
});

message!(training::StepMoment {
    1 (uint64) time_us: u64,
    2 (uint32) phase: u32,
    3 (message, required) bytes: Purposes,
});

message!(training::Training {
    1 (uint32, optional) device: Option<u32>,
    2 (uint64) time_ms: u64,
    3 (message, repeated) step: Vec<StepMoment>,
    4 (message, required) peak: Purposes,
    5 (message, repeated) layers: Vec<Layer>,
    6 (string, optional) optimizer: Option<String>,
    7 (bool) is_evaluating: bool,
});

message!(sections::SectionStack {
    1 (uint32) stack: u32,
    2 (message, required) at_peak: Held,
    3 (message, required) usage: Usage,
});

message!(sections::Section {
    1 (uint32) number: u32,
    2 (string) name: String,
    3 (uint32) depth: u32,
    4 (uint64) start_us: u64,
    5 (uint64) end_us: u64,
    6 (bool) is_whole: bool,
    7 (message, required) peak: Estimate,
    8 (message, required) kept: Estimate,
    9 (uint64) released: u64,
    10 (uint64) resolution: u64,
    11 (uint64) rss_start: u64,
    12 (uint64) rss_high: u64,
    13 (uint64) rss_end: u64,
    14 (uint64) highest_rise: u64,
    15 (uint64) last_rise: u64,
    16 (message, repeated) stacks: Vec<SectionStack>,
});

message!(sections::Sections {
    1 (message, repeated) list: Vec<Section>,
    2 (uint64) omitted: u64,
});

message!(cgroup::CgroupUsage {
    1 (uint64) time_ms: u64,
    2 (string) name: String,
    3 (bool) is_chosen: bool,
    4 (uint64, optional) limit: Option<u64>,
    5 (uint64) total: u64,
    6 (uint64) processes: u64,
    7 (uint64) shared_memory: u64,
    8 (uint64) page_cache: u64,
    9 (uint64) kernel: u64,
    10 (uint64) inactive_cache: u64,
    11 (uint64) kernel_cache: u64,
    12 (message, optional) fullest_tmpfs: Option<Pair<String, u64>>,
});
