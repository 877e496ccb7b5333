//! The words for freed memory that an allocator keeps. `docs/allocators.md` says how each remedy was tried.

use super::Wording;
use crate::analysis::Analysis;
use crate::analysis::findings::{Cause, Finding, Keeper, Retained};
use crate::analysis::units::bytes;
use crate::recording::AllocatorFigures;

const TRIM_ADVICE: &str = "Call ctypes.CDLL(None).malloc_trim(0) after such a phase, or preload jemalloc.";
const LARGE_BLOCKS_ADVICE: &str = "Call ctypes.CDLL(None).malloc_trim(0) after such a phase, or start the job with \
    MALLOC_MMAP_THRESHOLD_=1048576, or preload jemalloc.";
const SCATTERED_ADVICE: &str = "It lies scattered between live blocks, so it cannot be given back, but new blocks \
    will reuse it. To avoid it, build temporary data in pieces or in a process of its own.";

const ARROW: &str = "libarrow";
const ARROW_SYSTEM_ADVICE: &str = "Start the job with \
    ARROW_DEFAULT_MEMORY_POOL=system, and call pyarrow.default_memory_pool().release_unused() after such a phase.";

/// A copy of an allocator whose owner has a name and a remedy of its own.
struct Owner {
    /// Part of the name of the file that has the copy.
    sign: &'static str,
    package: &'static str,
    name: &'static str,
    release: &'static str,
    advice: &'static str,
}

const OWNERS: [Owner; 4] = [
    Owner {
        sign: ARROW,
        package: "pyarrow",
        name: "Arrow's memory pool",
        release: "release_unused()",
        advice: "Call pyarrow.default_memory_pool().release_unused() after such a phase. Older releases also need \
            ARROW_DEFAULT_MEMORY_POOL=system for that.",
    },
    Owner {
        sign: "polars",
        package: "polars",
        name: "polars's allocator",
        release: "Purging it",
        advice: "Nothing to do: with its default settings, polars gives it back by itself.",
    },
    Owner {
        sign: "duckdb",
        package: "duckdb",
        name: "DuckDB's allocator",
        release: "Purging it",
        advice: "Run SET allocator_background_threads = true, and DuckDB gives it back by itself.",
    },
    Owner {
        sign: "redis-server",
        package: "redis",
        name: "Redis's allocator",
        release: "MEMORY PURGE",
        advice: "Send the command MEMORY PURGE.",
    },
];

fn owner_of(figures: &AllocatorFigures) -> Option<&'static Owner> {
    OWNERS.iter().find(|owner| figures.library.contains(owner.sign))
}

/// The package or program that a private copy belongs to, or else the file that has it.
pub fn allocator_owner(figures: &AllocatorFigures) -> Option<&str> {
    let is_private = !figures.library.is_empty() && !figures.library.contains(&figures.name);
    let other = if figures.is_pythons { Some("python") } else { is_private.then_some(&*figures.library) };
    owner_of(figures).map(|owner| owner.package).or(other)
}

/// Such as `Arrow's memory pool (mimalloc)`.
pub fn allocator_name(figures: &AllocatorFigures) -> String {
    owner_of(figures).map_or_else(|| figures.title(), |owner| format!("{} ({})", owner.name, figures.name))
}

fn advice_for(figures: &AllocatorFigures) -> &'static str {
    match (owner_of(figures), figures.name.as_str()) {
        (Some(owner), _) => owner.advice,
        // The names of a private copy's settings have a prefix that we do not know.
        (None, "jemalloc") if figures.library.contains("jemalloc") => {
            "Start the job with MALLOC_CONF=background_thread:true, and jemalloc gives it back within 20 s."
        }
        (None, "mimalloc") => {
            "Start the job with MIMALLOC_PURGE_DELAY=0, or before mimalloc 2.1 with MIMALLOC_DECOMMIT_DELAY=0."
        }
        (None, "tcmalloc") => "Call ctypes.CDLL(None).MallocExtension_ReleaseFreeMemory() after such a phase.",
        (None, _) => "New blocks of that library will reuse it. Its manual may tell how to have it given back.",
    }
}

pub(super) fn describe(analysis: &Analysis, finding: &Finding, retained: &Retained) -> Wording {
    let was_recorded = analysis.recording.was_recorded();
    let size = finding.amount;
    let (keeper, release, advice) = match &retained.keeper {
        Keeper::Glibc if retained.had_large_blocks => ("glibc".into(), "malloc_trim(0)", LARGE_BLOCKS_ADVICE),
        Keeper::Glibc => ("glibc".into(), "malloc_trim(0)", TRIM_ADVICE),
        Keeper::Python => ("Python's allocator".into(), "", SCATTERED_ADVICE),
        Keeper::Other(it) => {
            (allocator_name(it), owner_of(it).map_or("Purging it", |owner| owner.release), advice_for(it))
        }
    };
    // Where no call has a name, it is not worth saying that it would not help.
    let has_call = !matches!(&retained.keeper, Keeper::Other(it) if owner_of(it).is_none());
    let trimming = match retained.trimmable.filter(|_| has_call || retained.is_worth_trimming) {
        Some(trimmable) => format!(" {release} would give back {}.", bytes(trimmable as f64)),
        None => String::new(),
    };
    let whose =
        if finding.site.is_some() { " Of the sampled blocks that were there, most came from this line." } else { "" };
    // One look cannot tell whether it is still growing.
    let judgement = match (was_recorded, analysis.has_problem()) {
        (false, _) => "That is no leak, unless it keeps growing.",
        (true, false) => "That is no leak.",
        (true, true) => "That comes on top of what the program still holds.",
    };
    let message =
        format!("The program has freed {size}, but {keeper} keeps it for reuse. {judgement}{trimming}{whose}");
    let headline = format!("{keeper} keeps {size} that the program has freed.{trimming}");
    let advice = match &retained.keeper {
        _ if finding.cause == Cause::Fragmentation => SCATTERED_ADVICE,
        Keeper::Other(it) if !retained.is_worth_trimming && it.library.contains(ARROW) => ARROW_SYSTEM_ADVICE,
        _ => advice,
    };
    Wording::new(message, advice).with_headline(headline)
}

pub(super) fn pool(finding: &Finding) -> Wording {
    let size = finding.amount;
    let message = format!(
        "ONNX Runtime's arena has {size}. It is a pool, of which it is unknown how much is in use: it grows to fit the \
         largest run so far, and keeps that size."
    );
    let advice = "Set enable_cpu_mem_arena = False in the SessionOptions, or run smaller batches.";
    Wording::new(message, advice).with_headline(format!("ONNX Runtime's arena has {size}, in use or not."))
}
