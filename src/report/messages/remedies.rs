//! Well-known remedies. They add to a diagnosis, and never make one. `tests/suite/real_leaks.rs` proves each.

use crate::analysis::findings::{Cause, Finding};
use crate::analysis::{Analysis, HolderEvidence};

struct Remedy {
    cause: Cause,
    /// Part of the name of a frame in the finding's stack, or of its holder's path.
    signs: &'static [&'static str],
    advice: &'static str,
}

const REMEDIES: [Remedy; 2] = [
    Remedy {
        cause: Cause::Fragmentation,
        signs: &["dnnl", "ideep::", "mkldnn"],
        advice: "oneDNN caches a kernel for each input shape. Pad inputs to a few shapes, or start the job with \
            ONEDNN_PRIMITIVE_CACHE_CAPACITY=1 and LRU_CACHE_CAPACITY=1.",
    },
    Remedy {
        cause: Cause::LibraryState,
        signs: &["Gcf.figs"],
        advice: "pyplot keeps every figure until it is closed. Call plt.close(figure) when you are done with one.",
    },
];

pub fn for_finding(analysis: &Analysis, finding: &Finding) -> Option<&'static str> {
    let frames = analysis.frames_of(finding);
    let names = frames.iter().map(|&frame| &analysis.recording.frames[frame as usize].name);
    let texts: Vec<&String> = names.chain(finding.holder.as_ref().map(|holder| &holder.path)).collect();
    let applies = |remedy: &&Remedy| {
        remedy.cause == finding.cause && remedy.signs.iter().any(|sign| texts.iter().any(|text| text.contains(sign)))
    };
    REMEDIES.iter().find(applies).map(|remedy| remedy.advice)
}

/// For what is in the cache of a decorated function. `tests/suite/findings.rs` proves it.
pub fn for_function_cache(holder: &HolderEvidence) -> Option<String> {
    let wrapper = holder.chain.iter().rposition(|link| link.type_name.ends_with("_lru_cache_wrapper"))?;
    let (to_function, below) = holder.chain.split_at(wrapper + 1);
    // The cache is in fields that have no name, and the function's attributes are not.
    let is_in_cache = below.first().is_none_or(|link| link.step.starts_with(".<"));
    let function: String = to_function.iter().map(|link| link.step.as_str()).collect();
    is_in_cache.then(|| {
        format!(
            "functools caches the calls of {function}, with their arguments and results. For a method, that includes \
             self. Use functools.lru_cache with a small maxsize, or functools.cached_property for a value of each object."
        )
    })
}

pub fn for_loggers(path: &str) -> Option<String> {
    path.ends_with(".manager.loggerDict").then(|| {
        "logging keeps every logger for ever, with its handlers. Use a fixed name in getLogger(), and put what varies \
         into the message or a LoggerAdapter."
            .into()
    })
}

/// For what IPython keeps by itself, by the path of its holder. `tests/suite/notebooks.rs` proves each.
pub fn for_notebook(path: &str) -> Option<String> {
    if path.starts_with("sys.last_traceback") {
        return Some(
            "The notebook keeps the last error for %debug, with the variables of every call that led to it. Run a cell \
             with a small error, such as 1/0, and then one with import gc; gc.collect()."
                .into(),
        );
    }
    let (number, _) = path.strip_prefix("Out[")?.split_once(']')?;
    Some(format!(
        "The notebook keeps every result that a cell has shown. Run %xdel _{number} to drop this one, or %reset -f out \
         to drop them all. Show less of large data, as with .head(), or end the cell with a semicolon."
    ))
}
