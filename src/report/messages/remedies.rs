//! Well-known remedies. They add to a diagnosis, and never make one. A test applies each.

use super::holders::HELD_ADVICE;
use super::lines::CONTAINER_ADVICE;
use crate::analysis::Analysis;
use crate::analysis::findings::{Cause, Finding};

/// What a remedy is chosen by.
struct Case<'a> {
    analysis: &'a Analysis<'a>,
    finding: &'a Finding,
    /// Its own advice would fit any data.
    has_general_advice: bool,
}

/// The first that applies is taken.
const REMEDIES: [fn(&Case) -> Option<String>; 5] =
    [for_notebook, for_loggers, for_function_cache, for_figures, for_onednn];

/// Better advice than the finding's own, if there is any.
pub fn for_finding(analysis: &Analysis, finding: &Finding, own_advice: &str) -> Option<String> {
    let case = Case { analysis, finding, has_general_advice: [CONTAINER_ADVICE, HELD_ADVICE].contains(&own_advice) };
    REMEDIES.iter().find_map(|remedy| remedy(&case))
}

impl Case<'_> {
    /// Whether the finding has this cause, and one of `signs` in its holder's path or in the name of a frame.
    fn shows(&self, cause: Cause, signs: &[&str]) -> bool {
        let frames = self.analysis.frames_of(self.finding);
        let names = frames.iter().map(|&frame| &self.analysis.recording.frames[frame as usize].name);
        let mut texts = names.chain(self.finding.holder.as_ref().map(|holder| &holder.path));
        self.finding.cause == cause && texts.any(|text| signs.iter().any(|sign| text.contains(sign)))
    }
}

fn for_onednn(case: &Case) -> Option<String> {
    case.shows(Cause::Fragmentation, &["dnnl", "ideep::", "mkldnn"]).then(|| {
        "oneDNN caches a kernel for each input shape. Pad inputs to a few shapes, or start the job with \
         ONEDNN_PRIMITIVE_CACHE_CAPACITY=1 and LRU_CACHE_CAPACITY=1."
            .into()
    })
}

fn for_figures(case: &Case) -> Option<String> {
    case.shows(Cause::LibraryState, &["Gcf.figs"]).then(|| {
        "pyplot keeps every figure until it is closed. Call plt.close(figure) when you are done with one.".into()
    })
}

/// For what is in the cache of a decorated function.
fn for_function_cache(case: &Case) -> Option<String> {
    let holder = case.finding.holder.as_ref().filter(|_| case.has_general_advice)?;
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

fn for_loggers(case: &Case) -> Option<String> {
    let [.., owner, table] = case.finding.holder.as_ref()?.chain.as_slice() else { return None };
    (owner.type_name.ends_with("Manager") && table.step == ".loggerDict").then(|| {
        "logging keeps every logger for ever, with its handlers. Use a fixed name in getLogger(), and put what varies \
         into the message or a LoggerAdapter."
            .into()
    })
}

/// For what IPython keeps by itself, by the path of its holder.
fn for_notebook(case: &Case) -> Option<String> {
    let path = &case.finding.holder.as_ref()?.path;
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
