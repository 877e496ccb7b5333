//! Splits a process's resident memory into parts. Each kind of memory takes its pages out of those that are still
//! unclaimed, so that none counts twice.

use super::allocators::{Context, HeapUsage, Heaps, Role, foreign, glibc};
use super::blocks::BlockList;
use super::export::ObjectGraph;
use super::graph::{FIXED_BYTES, Foreign, Graph};
use super::regions::{self, Regions};
use super::samples::Samples;
use super::{caveats, collector, devices, holders};
use crate::cancellation::Cancellation;
use crate::pyframes::{Runtime, interpreters};
use crate::recording::{Account, AllocatorFigures, Part};
use crate::remote::memory::Paged;
use crate::remote::memory::non_faulting::NonFaultingReader;
use crate::remote::memory::ranges::Ranges;
use crate::remote::modules::Modules;
use crate::remote::pages::footprint::Footprint;
use crate::remote::pages::footprint::SearchBudget;
use crate::remote::procfs::maps;
use std::io;
use std::time::{Duration, Instant};

/// What following the references costs memattach for each block.
const BYTES_PER_BLOCK: u64 = 64;
/// What each separate run of resident pages costs, in all the sets that are made from them.
const BYTES_PER_RUN: u64 = 200;
/// This many runs are listed even when there is no room to spare.
const FEWEST_RUNS: u64 = 1 << 15;
/// Beyond that, the runs may take a quarter of the room.
const ROOM_FOR_RUNS: u64 = 4;
const MOST_REFRESHES: usize = 16;

/// `room` is how much memory the account may take, if objects are to be read. Without it, it takes a few MiB.
/// With `wants_graph` it also returns all objects, if they could be read.
/// The account's time is how long it took until the blocks were listed.
/// It fails only if not even the mappings can be read, or with `Interrupted` soon after `is_cancelled` says so.
pub fn take_account(
    modules: &Modules,
    python: Option<&Runtime>,
    samples: &Samples,
    room: Option<u64>,
    wants_graph: bool,
    is_cancelled: &(dyn Fn() -> bool + Sync),
) -> io::Result<(Account, Option<ObjectGraph>)> {
    let cancellation = &Cancellation::new(is_cancelled);
    cancellation.check()?;
    let began = Instant::now();
    let run_time = room.and_then(|_| modules.subject.run_time_at_rest());
    let most_runs = (room.unwrap_or(0) / ROOM_FOR_RUNS / BYTES_PER_RUN).max(FEWEST_RUNS) as usize;
    let (footprint, newest_chunks) = &steady_footprint(modules, SearchBudget { most_runs, cancellation })?;
    let room = room.map(|room| room.saturating_sub(footprint.present.run_count() as u64 * BYTES_PER_RUN));
    let memory = NonFaultingReader { modules: &modules.updated(&footprint.mappings), footprint };

    let mut builder = AccountBuilder { wants_graph, ..AccountBuilder::new(memory, samples, cancellation) };
    builder.add_devices_and_files();

    let room_for_blocks = python.and(room).map_or(0, |room| room.saturating_sub(FIXED_BYTES));
    let mut blocks = BlockList::new(room_for_blocks / BYTES_PER_BLOCK);
    let context = Context { memory, python, freed: &samples.freed, newest_chunks, cancellation };
    let heaps = builder.add_heaps_and_stacks(context, &mut blocks)?;
    builder.account.time_ms = began.elapsed().as_millis() as u64;

    let unread_allocator = foreign::find(memory, python, &heaps, &builder.unclaimed, cancellation);
    if let (Some(python), Some(room)) = (python, room) {
        let has_unread_part = builder.account.allocators.iter().any(AllocatorFigures::is_mostly_not_understood);
        let has_foreign_objects = unread_allocator.is_some() || has_unread_part;
        builder.add_objects(python, &heaps, blocks, has_foreign_objects, room, run_time)?;
    }
    builder.finish(unread_allocator.as_deref())
}

/// The pages, and the headers of the newest mapped chunks, from a moment in which no large mapping came or went.
/// Otherwise a buffer that is replaced all the time would leave pages that no header explains.
fn steady_footprint(modules: &Modules, allowance: SearchBudget) -> io::Result<(Footprint, glibc::NewestChunks)> {
    let subject = &modules.subject;
    let mut footprint = subject.footprint_within(allowance)?;
    let mut newest = glibc::NewestChunks::read(subject, &footprint);
    for _ in 0..MOST_REFRESHES {
        if !subject.refresh(&mut footprint, allowance)? {
            break;
        }
        newest = glibc::NewestChunks::read(subject, &footprint);
    }
    Ok((footprint, newest))
}

struct AccountBuilder<'a> {
    memory: NonFaultingReader<'a>,
    samples: &'a Samples,
    cancellation: &'a Cancellation<'a>,
    account: Account,
    regions: Regions,
    /// The resident anonymous pages that are in no part yet.
    unclaimed: Ranges,
    /// The bytes of live `malloc` blocks that are in no part yet.
    live_in_malloc: u64,
    statics: Ranges,
    stacks: Ranges,
    wants_graph: bool,
    object_graph: Option<ObjectGraph>,
}

impl<'a> AccountBuilder<'a> {
    fn new(memory: NonFaultingReader<'a>, samples: &'a Samples, cancellation: &'a Cancellation<'a>) -> Self {
        let footprint = memory.footprint;
        let swap = footprint.swapped.total() + footprint.unlocated_swap;
        let mut regions = Regions::default();
        regions.add(Part::Unexplained, footprint.unlocated);
        Self {
            memory,
            samples,
            cancellation,
            account: Account { swap, share: footprint.share, ..Account::default() },
            regions,
            unclaimed: footprint.anonymous.clone(),
            live_in_malloc: 0,
            statics: regions::static_data(memory.modules),
            stacks: Ranges::default(),
            wants_graph: false,
            object_graph: None,
        }
    }

    /// Returns how many bytes of these ranges were still unclaimed.
    fn claim(&mut self, ranges: &Ranges) -> u64 {
        let before = self.unclaimed.total();
        self.unclaimed = self.unclaimed.without(ranges);
        before - self.unclaimed.total()
    }

    /// The GPUs and the memory that is pinned for them, the modules' variables, and every mapping of a file.
    fn add_devices_and_files(&mut self) {
        let (memory, footprint) = (self.memory, self.memory.footprint);
        devices::add(memory, self.samples, &mut self.account);
        let mut pinned = self.samples.pinned.clone();
        if !self.account.devices.is_empty() {
            pinned.extend(crate::torch::pinned_blocks(&memory, memory.modules));
        }
        let pinned: Ranges = pinned.into_iter().flat_map(|block| footprint.present.within(block)).collect();
        let pinned = pinned.without(&footprint.hugetlb);
        self.regions.add(Part::Pinned, pinned.total());

        regions::add_files(memory, &self.statics, &pinned, &mut self.regions);
        let files = footprint.mappings.iter().filter(|it| !it.is_anonymous()).map(|it| it.range.clone());
        let counted = files.chain(self.statics.iter()).chain(pinned.iter()).collect();
        self.claim(&counted);
    }

    fn add_stacks(&mut self, stacks: &Ranges) {
        let bytes = self.claim(stacks);
        self.regions.add(Part::ThreadStacks, bytes);
        self.stacks = self.stacks.iter().chain(stacks.iter()).collect();
    }

    /// Threads' stacks are found by the same scan as some of the heaps' pages.
    fn add_heaps_and_stacks(&mut self, context: Context<'a>, blocks: &mut BlockList) -> io::Result<Heaps<'a>> {
        let footprint = self.memory.footprint;
        let on_main_stack = self.memory.modules.subject.auxiliary(libc::AT_RANDOM);
        if let Some(mapping) = on_main_stack.and_then(|address| maps::find(&footprint.mappings, address)) {
            self.add_stacks(&Ranges::from_iter([mapping.range.clone()]));
        }

        let mut heaps = Heaps::find(context);
        heaps.walk(blocks);
        self.cancellation.check()?;
        // Huge pages are a part of their own, but the blocks in them have holders like any other.
        let huge =
            footprint.mappings.iter().filter(|it| it.is_anonymous() && footprint.hugetlb.contains(it.range.start));
        let huge = huge.flat_map(|mapping| footprint.present.within(mapping.range.clone()));
        let pages = self.unclaimed.iter().chain(huge).collect::<Ranges>().without(&heaps.address_space());
        let stacks = heaps.scan(context, &pages, blocks);
        self.cancellation.check()?;
        drop(pages);

        for usage in heaps.usage(|ranges| self.claim(ranges)) {
            self.add_usage(usage);
        }
        heaps.describe(&mut self.account);
        self.add_stacks(&stacks);
        Ok(heaps)
    }

    fn add_usage(&mut self, HeapUsage { role, name, usage }: HeapUsage) {
        let (free, torn) = match name {
            Some(_) => (Part::AllocatorFree, Part::OtherAllocator),
            None => (Part::MallocFree, Part::Unexplained),
        };
        let name = name.unwrap_or_default();
        self.regions.add_named(torn, &name, usage.torn);
        if role == Role::PythonObjects {
            self.regions.add(Part::PythonObjects, usage.live);
            self.regions.add(Part::PymallocFree, usage.free);
        } else {
            self.live_in_malloc += usage.live;
            self.regions.add_named(free, name, usage.free);
        }
    }

    /// Reads the objects and their holders, or else says why not.
    fn add_objects(
        &mut self,
        python: &Runtime,
        heaps: &Heaps,
        blocks: BlockList,
        has_foreign_objects: bool,
        room: u64,
        run_time: Option<Duration>,
    ) -> io::Result<()> {
        let needed = FIXED_BYTES + blocks.count * BYTES_PER_BLOCK;
        let blocks = blocks.finish(self.cancellation);
        self.cancellation.check()?;
        let Some(blocks) = blocks else {
            caveats::add_lack_of_room(&mut self.account, needed, room);
            return Ok(());
        };
        let understood = heaps.address_space().without(&heaps.not_understood());
        let understood = understood.iter().chain(self.statics.iter()).chain(self.stacks.iter()).collect();
        let foreign =
            Foreign { memory: self.memory.footprint.present.without(&understood), has_objects: has_foreign_objects };
        let paged = Paged::new(self.memory);
        let mut graph = match Graph::read(&paged, python, heaps, blocks, foreign, room, self.cancellation) {
            Ok(graph) => graph,
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                caveats::add_lack_of_room(&mut self.account, needed, room);
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        graph.run_time = run_time;
        for part in [Part::TensorData, Part::ArrayData, Part::PythonObjects] {
            let (in_malloc, in_foreign_memory) = graph.blocks_of(part);
            self.move_from_malloc(part, in_malloc);
            let bytes = self.claim(&in_foreign_memory);
            self.regions.add(part, bytes);
        }
        let found = holders::find(&graph, &self.stacks, self.samples, &mut self.account, self.wants_graph)?;
        for (part, bytes) in found.data {
            self.move_from_malloc(part, bytes);
        }
        if let Some(objects) = &mut self.account.objects {
            objects.collector = collector::read(&graph);
        }
        if graph.types.is_empty() && !interpreters(&self.memory, python).is_empty() {
            caveats::add_unread_objects(&mut self.account);
        } else if let Some(retention) = found.retention {
            self.object_graph = Some(ObjectGraph::read(graph, retention)?);
        }
        Ok(())
    }

    fn move_from_malloc(&mut self, part: Part, bytes: u64) {
        let bytes = bytes.min(self.live_in_malloc);
        self.live_in_malloc -= bytes;
        self.regions.add(part, bytes);
    }

    fn finish(mut self, unread_allocator: Option<&str>) -> io::Result<(Account, Option<ObjectGraph>)> {
        self.regions.add(Part::MallocLive, self.live_in_malloc);
        regions::add_leftovers(self.memory, &self.unclaimed, unread_allocator, &mut self.regions, self.cancellation);
        self.cancellation.check()?;
        self.regions.store_in(&mut self.account);
        caveats::add(&mut self.account, self.memory.footprint, unread_allocator);
        Ok((self.account, self.object_graph))
    }
}
