//! The words for findings from the account: holders, reservations and garbage.

use super::Wording;
use super::names::on_device;
use crate::analysis::findings::{Cause, Finding, HolderContents};
use crate::analysis::units::{bytes, count};
use crate::analysis::{Analysis, HolderEvidence};
use crate::recording::Ending;

pub const HELD_ADVICE: &str = "To use less memory, make this data smaller or release it sooner.";
const PACKAGE_ADVICE: &str = "If that is more than its work needs, record the process to see whether it grows, and \
    which of your lines makes it.";
pub const RESERVED_ADVICE: &str =
    "Nothing to do: untouched pages are free. They become real memory only when the program writes to them.";
pub const GARBAGE_ADVICE: &str = "gc.collect() frees them. Turn the collector back on if it is off (gc.enable()), or \
    break the cycle, such as with a weakref for the link back.";
pub const GRAPH_ADVICE: &str =
    "Store loss.item() or loss.detach() instead of the tensor, and evaluate under torch.no_grad().";
pub const VIEWS_ADVICE: &str = "Store a copy of the part that you need: .copy() in NumPy and pandas, .clone() in PyTorch, \
    .take() in Arrow, pl.read_ipc(part.write_ipc(None).getvalue()) in polars.";

/// Such as `app.CACHE (dict, 120 MiB)`.
pub fn with_size(holder: &HolderEvidence) -> String {
    let kind = if holder.type_name.is_empty() { String::new() } else { format!("{}, ", holder.type_name) };
    format!("{} ({kind}{})", holder.path, bytes(holder.bytes as f64))
}

pub fn chain_advice(type_name: &str) -> &'static str {
    if type_name != "traceback" {
        return "Cut the chain: let no new link refer to all the older ones.";
    }
    "Raising a stored exception again adds to its traceback, which keeps every caller's frame and variables. Store a \
     result or a new exception instead, or raise it with .with_traceback(None)."
}

/// Such as `, and in 3 more like it`.
pub fn others_alike(holder: &HolderEvidence) -> String {
    if holder.others_alike == 0 { String::new() } else { format!(", and in {} more like it", holder.others_alike) }
}

/// `extension_type` is empty unless an extension's objects are in the cycles.
pub fn garbage_advice(extension_type: &str) -> String {
    if extension_type.is_empty() {
        return GARBAGE_ADVICE.into();
    }
    format!(
        "Try gc.collect(). If they stay, {extension_type} hides a reference from the collector, which is a bug in its \
         extension. If they go, turn the collector back on if it is off (gc.enable()), or break the cycle."
    )
}

/// Such as `90 MiB in .frames, 30 MiB in 1,200 × bytes`.
pub fn parts(holder: &HolderEvidence) -> String {
    let mut words = Vec::new();
    for part in &holder.parts {
        let number = part.count.map_or(String::new(), |number| format!("{} × ", count(number)));
        words.push(format!("{} in {number}{}", bytes(part.bytes as f64), part.name));
    }
    words.join(", ")
}

fn effect_of_dropping(holder: &HolderEvidence) -> String {
    if let Some(second) = &holder.second_path {
        return format!("Dropping it alone would free nothing, because {second} refers to it too.");
    }
    if holder.is_sole_keeper() {
        return "Nothing else keeps that alive.".into();
    }
    format!("Dropping it would free {}; the rest is reachable in other ways too.", bytes(holder.exclusive as f64))
}

pub fn facts(holder: &HolderEvidence) -> Vec<String> {
    vec![format!("{} holds {}.", holder.path, parts(holder)), effect_of_dropping(holder)]
}

pub fn large_holder(finding: &Finding, share: f64, contents: HolderContents) -> Wording {
    let holder = finding.holder.as_ref().expect("its rule names the holder");
    let path = &holder.path;
    let size = bytes(holder.bytes as f64);
    let device = on_device(finding.device);
    let (remark, advice) = match contents {
        HolderContents::StoredAutogradGraphs => (" Most of that is saved for a backward pass.", GRAPH_ADVICE),
        HolderContents::OneAutogradGraph => (" Most of that is saved for a backward pass.", HELD_ADVICE),
        HolderContents::BasesOfViews => {
            (" Most of that is the bases of small views, which keep them alive whole.", VIEWS_ADVICE)
        }
        HolderContents::Data if holder.chain_step.is_some() => {
            (" It starts a long chain, in which each link keeps the next.", chain_advice(&holder.type_name))
        }
        HolderContents::Data => ("", HELD_ADVICE),
    };
    let whose = match (&finding.package, finding.cause) {
        (Some(package), Cause::NativeOwner) => format!(" That native memory belongs to objects of {package}."),
        (Some(package), _) => match &holder.inside {
            Some((_, Some(owner))) => format!(" It lies inside a {owner}, of {package}."),
            _ => format!(" It lies inside {package}."),
        },
        (None, _) => String::new(),
    };
    let second = holder.second_path.as_ref().map_or(String::new(), |second| format!(" {second} refers to it too."));
    let advice = if finding.package.is_some() && advice == HELD_ADVICE { PACKAGE_ADVICE } else { advice };
    let message = format!(
        "{path} ({}) holds {size}, {:.0}% of the process{device}: {}.{remark}{whose}{second}",
        holder.type_name,
        100.0 * share,
        parts(holder)
    );
    let headline = if contents == HolderContents::StoredAutogradGraphs {
        format!("Stored autograd graphs in {path} keep {size} alive{device}.")
    } else {
        format!("The largest holder{device} is {path}, with {size}.")
    };
    Wording { headline: Some(headline), message, advice: advice.into(), facts: vec![effect_of_dropping(holder)] }
}

pub fn reservation(analysis: &Analysis, finding: &Finding) -> Wording {
    let holder = with_size(finding.holder.as_ref().expect("its rule names the holder"));
    let is_core = analysis.recording.processes[finding.process].ending == Some(Ending::Dumped);
    let state = if is_core { "is empty in the core" } else { "takes no memory" };
    Wording::new(format!("{holder} has {} more of address space that {state}.", finding.amount), RESERVED_ADVICE)
}

pub fn garbage(garbage: &HolderEvidence) -> Wording {
    let size = bytes(garbage.bytes as f64);
    let message =
        format!("{size} are in objects that nothing can reach, but that refer to each other: {}.", parts(garbage));
    let headline = format!("{size} of unreachable objects are waiting for the cycle collector.");
    Wording::new(message, garbage_advice(&garbage.type_name)).with_headline(headline)
}
