//! Searches all of a process's own memory for pointers to some blocks: free memory, other allocators' heaps, and what
//! has been mapped since the graph was read, too. As in LeakSanitizer, only what this finds no pointer to is lost.

use super::tree::HolderTree;
use crate::heap::blocks::BlockId;
use crate::heap::graph::{BlockKind, Graph};
use crate::remote::Memory;
use crate::remote::memory::Window;
use crate::remote::memory::non_faulting::NonFaultingReader;
use crate::remote::memory::ranges::Ranges;
use crate::remote::pages::footprint::SearchBudget;
use rustc_hash::FxHashSet;

/// With more than this to search, nothing is called lost.
const MOST_SEARCHED: u64 = 8 << 30;
/// Of each kind, this many blocks are read again and again during the search. What is lost never changes.
const SAMPLES: usize = 32;
const SAMPLE_SIZE: u64 = 64;
const LOOKS: u64 = 16;
/// A kind is settled when a pass finds pointers to fewer than one in this many of its remaining blocks.
const MOST_FOUND_WHEN_SETTLED: usize = 50;
const MOST_PASSES: usize = 3;
/// A pointer back to a root from deeper than this counts like any other.
const LONGEST_WAY_BACK: usize = 256;
/// Where fewer than one block in this many has no pointer to it, those are taken to be missed by chance.
const LEAST_UNREFERENCED: usize = 5;
/// One in this many may change all the same, since temporaries of the same type may be among them.
const MOST_CHANGED: usize = 4;
/// The data of larger arrays and tensors is left out.
const LARGEST_SEARCHED_DATA: u64 = 64 << 10;
/// The filter has one flag for each stretch of this many bytes, modulo its length.
const FILTER_STEP: u64 = 16;
const FILTER_LENGTH: usize = 1 << 20;

pub struct Outcome {
    pub referenced: FxHashSet<BlockId>,
    /// For each kind, whether its other blocks are lost, and not temporaries that were missed.
    pub are_lost: Vec<bool>,
}

struct Sample {
    kind: usize,
    address: u64,
    head: Vec<u8>,
    has_changed: bool,
}

/// Pointers from what a block holds itself do not count. `None` if the search could not be made whole.
pub fn run(tree: &HolderTree, kinds: &[&[BlockId]]) -> Option<Outcome> {
    let graph = tree.graph;
    let mut is_sought = vec![false; graph.kinds.len()];
    for &id in kinds.iter().copied().flatten() {
        is_sought[id as usize] = true;
    }
    let mut search = Search {
        tree,
        is_sought,
        filter: Filter::of(graph, kinds),
        samples: choose_samples(graph, kinds),
        referenced: FxHashSet::default(),
    };
    // A pointer that moves can be missed, but another pass then finds others that were missed.
    let mut unreferenced: Vec<usize> = kinds.iter().map(|ids| ids.len()).collect();
    let mut is_unsettled = vec![true; kinds.len()];
    for _ in 0..MOST_PASSES {
        search.pass()?;
        let may_have_moved = !graph.is_unchanged();
        for (kind, ids) in kinds.iter().enumerate() {
            let left = ids.iter().filter(|id| !search.referenced.contains(id)).count();
            is_unsettled[kind] =
                may_have_moved && unreferenced[kind] - left > unreferenced[kind] / MOST_FOUND_WHEN_SETTLED;
            unreferenced[kind] = left;
        }
        if !(0..kinds.len())
            .any(|kind| is_unsettled[kind] && unreferenced[kind] >= kinds[kind].len() / LEAST_UNREFERENCED)
        {
            break;
        }
    }

    let are_lost = |kind: usize| {
        let own = || search.samples.iter().filter(|sample| sample.kind == kind);
        let is_in_use = own().filter(|sample| sample.has_changed).count() > own().count() / MOST_CHANGED;
        !is_in_use && !is_unsettled[kind] && unreferenced[kind] >= kinds[kind].len() / LEAST_UNREFERENCED
    };
    Some(Outcome { are_lost: (0..kinds.len()).map(are_lost).collect(), referenced: search.referenced })
}

struct Search<'g, 'a> {
    tree: &'g HolderTree<'g, 'a>,
    is_sought: Vec<bool>,
    filter: Filter,
    samples: Vec<Sample>,
    referenced: FxHashSet<BlockId>,
}

impl Search<'_, '_> {
    fn pass(&mut self) -> Option<()> {
        let graph = self.tree.graph;
        let modules = graph.reader().modules;
        let most_runs = 2 * graph.footprint().present.run_count() + (1 << 12);
        let budget = SearchBudget { most_runs, cancellation: graph.cancellation };
        let footprint = &modules.subject.footprint_within(budget).ok()?;
        let searched = footprint.anonymous.without(&large_data(graph));
        let is_partly_unreadable = footprint.swapped.total() + footprint.unlocated_swap > searched.total() / 100;
        if searched.total() > MOST_SEARCHED || is_partly_unreadable {
            return None;
        }
        let memory = NonFaultingReader { modules, footprint };
        let mut window = Window::new(&memory, graph.cancellation);
        let bytes_between_looks = (searched.total() / LOOKS).next_multiple_of(8).max(8);
        let mut since_look = 0;
        for run in searched.iter() {
            for start in run.clone().step_by(bytes_between_looks as usize) {
                let part = start..run.end.min(start + bytes_between_looks);
                since_look += part.end - part.start;
                window.scan(part, &searched, |slot, word| self.examine(slot, word));
                if since_look >= bytes_between_looks {
                    since_look -= bytes_between_looks;
                    for sample in &mut self.samples {
                        sample.has_changed |= memory.read_up_to(sample.address, sample.head.len()) != sample.head;
                    }
                }
            }
        }
        graph.cancellation.check().ok()
    }

    #[inline]
    fn examine(&mut self, slot: u64, word: u64) {
        let graph = self.tree.graph;
        if self.filter.may_have(word) {
            self.note(slot, graph.resolve(word).or_else(|| graph.resolve_interior(word)));
        } else if self.filter.may_have(as_python_int(word)) {
            self.note(slot, graph.resolve_interior(as_python_int(word)));
        }
    }

    #[cold]
    fn note(&mut self, slot: u64, target: Option<BlockId>) {
        let Some(id) = target.filter(|&id| self.is_sought[id as usize]) else { return };
        let source = self.tree.graph.blocks.containing(slot).map(|(source, _)| source);
        if !source.is_some_and(|source| self.tree.path_up(source).take(LONGEST_WAY_BACK).any(|above| above == id)) {
            self.referenced.insert(id);
        }
    }
}

/// With ctypes, a pointer may be kept as an `int`, which has it in two digits of 30 bits.
#[inline]
fn as_python_int(digits: u64) -> u64 {
    (digits & 0xffff_ffff) | (digits >> 32 << 30)
}

fn large_data(graph: &Graph) -> Ranges {
    let large = graph.blocks.runs.iter().filter(|run| run.stride > LARGEST_SEARCHED_DATA);
    let has_no_pointers =
        |id: BlockId| graph.kind(id).is_data() || graph.type_of(id).is_some_and(|it| it.refers_to_nothing());
    // Something else may lie where a block was that has been freed.
    let is_gone =
        |run| graph.heaps.heap_of(run).is_some_and(|heap| heap.has_freed(run, &|at| graph.reader().peek(at, 0)));
    large.filter(|run| has_no_pointers(run.first) && !is_gone(run)).map(|run| run.usable(run.first)).collect()
}

fn choose_samples(graph: &Graph, kinds: &[&[BlockId]]) -> Vec<Sample> {
    let memory = graph.reader();
    let mut samples = Vec::new();
    for (kind, ids) in kinds.iter().enumerate() {
        for &id in ids.iter().step_by(ids.len().div_ceil(SAMPLES).max(1)) {
            let address = graph.address(id);
            let head = memory.read_up_to(address, (graph.blocks.usable(id).end - address).min(SAMPLE_SIZE) as usize);
            let is_gone = graph.kind(id) != BlockKind::Raw && graph.count_in(memory, id).is_none();
            samples.push(Sample { kind, address, has_changed: is_gone || head.is_empty(), head });
        }
    }
    samples
}

/// Rules out most words at once.
struct Filter {
    /// As bits, which fit in the processor's cache.
    flags: Vec<u64>,
    lowest: u64,
    span: u64,
}

impl Filter {
    fn of(graph: &Graph, kinds: &[&[BlockId]]) -> Self {
        let mut flags = vec![0; FILTER_LENGTH / 64];
        let (mut lowest, mut highest) = (u64::MAX, 0);
        for &id in kinds.iter().copied().flatten() {
            let address = graph.address(id);
            let end = if graph.kind(id) == BlockKind::Raw { graph.blocks.usable(id).end } else { address + 2 };
            for step in (address / FILTER_STEP..end.div_ceil(FILTER_STEP)).take(FILTER_LENGTH) {
                flags[step as usize % FILTER_LENGTH / 64] |= 1 << (step % 64);
            }
            lowest = lowest.min(address);
            highest = highest.max(end);
        }
        Self { flags, lowest, span: highest.saturating_sub(lowest) }
    }

    /// Tags in the highest bits are ignored.
    #[inline]
    fn may_have(&self, pointer: u64) -> bool {
        let step = pointer / FILTER_STEP;
        self.flags[step as usize % FILTER_LENGTH / 64] >> (step % 64) & 1 != 0
            && (pointer << 16 >> 16).wrapping_sub(self.lowest) < self.span
    }
}
