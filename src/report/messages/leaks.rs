//! The words for findings with a cause: what piles up, why it stays, and whose bug that is.

use super::lines::{CONTAINER_ADVICE, SLOWING_REMARK};
use super::names::{late_start, period};
use super::{Wording, holders};
use crate::analysis::findings::{Cause, Finding, Leak};
use crate::analysis::units::{bytes, count, time};
use crate::analysis::{Analysis, HolderEvidence};
use crate::recording::{AT_EXIT_HANDLERS, AT_FORK_HANDLERS, INTERNED_STRINGS, Origin};

const UPGRADE: &str = "Try a newer release, or report it with `memattach report DIR --format markdown`.";
const RECORD_TO_FIND: &str = "Record the process while it works, to see which call does it.";

/// What one cause has to say.
struct Explanation {
    /// Follows "Memory is growing by 5 MiB a second: ".
    summary: String,
    /// Follows the figures.
    reason: String,
    advice: String,
}

pub fn describe(analysis: &Analysis, finding: &Finding, leak: &Leak) -> Wording {
    let explanation = match (finding.cause, &finding.holder) {
        (Cause::Threads, _) => threads(finding, leak),
        (Cause::Fragmentation, _) => fragmentation(finding, leak),
        (Cause::LostReference, Some(holder)) => lost_references(finding, leak, holder),
        (Cause::HiddenCycle, Some(holder)) => hidden_cycles(finding, holder),
        (Cause::LostBlock, _) => lost_blocks(analysis, finding, leak),
        (Cause::InterpreterState, Some(holder)) => interpreter_state(finding, holder),
        (Cause::NativeOwner, Some(holder)) => native_owner(finding, leak, holder),
        (_, Some(holder)) if holder.chain_step.is_some() => chain(finding, holder),
        (Cause::LibraryState, Some(holder)) => library_state(finding, holder),
        (Cause::Container | Cause::Unknown, Some(holder)) => container(finding, holder),
        (_, None) => Explanation {
            summary: "what keeps it is unknown".into(),
            reason: "No holder was found for it.".into(),
            advice: "Record for longer, so that two snapshots can be compared.".into(),
        },
    };
    let headline = match finding.rise {
        Some(rise) => {
            format!("Memory is growing by {} a second: {}.", bytes(rise.per_second.bytes), explanation.summary)
        }
        None => format!("{} {}: {}.", finding.amount, standing_state(finding), explanation.summary),
    };
    let start = finding.rise.as_ref().map_or(String::new(), late_start);
    let slowing = if finding.rise.is_some_and(|rise| rise.is_slowing) { SLOWING_REMARK } else { "" };
    let guess = if leak.is_line_from_faults { " Page faults suggest that this line makes them." } else { "" };
    let message = format!("{} {}{guess}{start}{slowing}", figures(analysis, finding, leak), explanation.reason);
    let facts = match &finding.holder {
        Some(holder) if holder.origin.is_named() => holders::facts(holder),
        Some(holder) => vec![format!("In all, that is {}.", holders::parts(holder))],
        None => Vec::new(),
    };
    Wording { headline: Some(headline), message, advice: explanation.advice, facts }
}

fn standing_state(finding: &Finding) -> &'static str {
    if finding.holder.as_ref().is_some_and(|holder| holder.origin.is_lost()) {
        "can never be freed"
    } else {
        "stay in use"
    }
}

/// Such as `26,819 more numpy.flatiter objects (65 MiB) in 10 s.`
fn figures(analysis: &Analysis, finding: &Finding, leak: &Leak) -> String {
    let things = match (&finding.type_name, finding.cause) {
        (_, Cause::Threads) => unit_of_work(leak).into(),
        (Some(name), _) => format!("{name} objects"),
        (None, _) => "native blocks".into(),
    };
    let amount = finding.own_amount();
    let length = leak.compared_ms.map_or_else(|| period(analysis, finding), time);
    match (finding.rise, finding.count, leak.total) {
        (Some(_), Some(gained), _) => format!("{} more {things} ({amount}) in {length}.", count(gained)),
        (Some(_), None, Some(total)) => format!("{amount} more in {length}, and {} {things} by now.", count(total)),
        (Some(_), None, None) if finding.cause == Cause::Fragmentation => {
            format!("The freed memory that glibc keeps grew by {amount} in {length}.")
        }
        (Some(_), None, None) => format!("{amount} more in {length}."),
        (None, Some(total), _) => format!("{} {things} ({amount}).", count(total)),
        (None, None, _) => format!("{amount} in {things}."),
    }
}

fn unit_of_work(leak: &Leak) -> &'static str {
    if leak.are_tasks { "asyncio tasks" } else { "threads" }
}

/// The package with its version, or else the native library's file.
fn owner(finding: &Finding, leak: &Leak) -> Option<String> {
    let library = leak.library.as_ref().and_then(|path| path.rsplit('/').next());
    finding.package.as_ref().map(ToString::to_string).or(library.map(Into::into))
}

fn in_function(finding: &Finding) -> String {
    finding.function.as_ref().map_or(String::new(), |function| format!(", in {function}"))
}

fn lost_references(finding: &Finding, leak: &Leak, holder: &HolderEvidence) -> Explanation {
    let mut reason = "Their reference counts are higher than the references that were found, so gc.collect() \
        cannot free them."
        .to_owned();
    let Some(owner) = owner(finding, leak) else {
        let summary = format!("native code loses references to {} objects", holder.type_name);
        let next = if finding.rise.is_none() {
            RECORD_TO_FIND
        } else {
            "Look at the extensions that these objects are passed to."
        };
        return Explanation { summary, reason, advice: format!("That is a bug in a native extension. {next}") };
    };
    let place = in_function(finding);
    let is_sure = leak.was_watched && leak.taken_by.is_none();
    let probably = if is_sure { "" } else { "probably " };
    reason += &match (leak.was_watched, &leak.taken_by) {
        (true, None) => format!(" A watchpoint saw {owner} take a reference and not give it back{place}."),
        (true, Some(taker)) => {
            format!(" A watchpoint saw {taker} take a reference for {owner}{place}, and not give it back.")
        }
        (false, _) => format!(" The suspect is {owner}, which made them or had them made{place}."),
    };
    if leak.is_line_late {
        reason += " The line was read a moment later, so the call may come just before it.";
    }
    let advice = match finding.package {
        Some(_) => format!("This is {probably}a bug in {owner}, not in your code. {UPGRADE}"),
        None => format!("Look for a missing Py_DECREF in {owner}."),
    };
    Explanation {
        summary: format!("{owner} {probably}loses references to {} objects", holder.type_name),
        reason,
        advice,
    }
}

fn hidden_cycles(finding: &Finding, holder: &HolderEvidence) -> Explanation {
    let name = &holder.type_name;
    let of_package = finding.package.as_ref().map_or(String::new(), |package| format!(" of {package}"));
    // Such cycles were found by outliving a collection.
    let is_half_seen = holder.origin == Origin::Garbage;
    let why = if is_half_seen {
        format!("They have outlived a full collection, so the collector misses a reference in each {name}.")
    } else {
        format!("The collector cannot look into a {name}, so it never sees that cycle.")
    };
    let fault = match &finding.package {
        Some(package) => format!("This is a bug in {package}. {UPGRADE}"),
        None if is_half_seen => format!("The tp_traverse of {name} must visit every object that it refers to."),
        None => format!("{name} needs Py_TPFLAGS_HAVE_GC and a tp_traverse."),
    };
    Explanation {
        summary: format!("{name}{of_package} hides reference cycles from the garbage collector"),
        reason: format!("No variable leads to them, but each is in a cycle with what it refers to. {why}"),
        advice: format!("{fault} Until then, break each cycle by hand before you drop its objects."),
    }
}

fn lost_blocks(analysis: &Analysis, finding: &Finding, leak: &Leak) -> Explanation {
    let reason =
        "A search for pointers to them, in all memory but the data of large arrays, tensors and strings, found none to \
         nearly all of them.".to_owned();
    let Some(owner) = owner(finding, leak) else {
        let grew_while_recorded = finding.rise.is_some() && analysis.recording.was_recorded();
        let next = match finding.site {
            Some(_) => "Look for it in what this line calls.",
            None if grew_while_recorded => "The samples do not show the call. A longer recording with probes may.",
            None => RECORD_TO_FIND,
        };
        return Explanation {
            summary: "native code loses blocks".into(),
            reason,
            advice: format!("A free() is missing. {next}"),
        };
    };
    let advice = match finding.package {
        Some(_) => {
            format!("Unless your code is meant to free what this call returns, this is a bug in {owner}. {UPGRADE}")
        }
        None => format!("Look for a missing free() of what {owner} allocates{}.", in_function(finding)),
    };
    Explanation { summary: format!("blocks that {owner} allocates are never freed"), reason, advice }
}

fn interpreter_state(finding: &Finding, holder: &HolderEvidence) -> Explanation {
    let (table, reason, remedy) = match holder.path.as_str() {
        AT_FORK_HANDLERS => (
            "at-fork handlers",
            "They hang on what was passed to os.register_at_fork, which keeps its argument for ever.",
            "Register one handler once, or one that has only a weak reference to the object.",
        ),
        AT_EXIT_HANDLERS => (
            "at-exit handlers",
            "They hang on what was passed to atexit.register, which keeps its arguments until the program ends.",
            "Call atexit.unregister when the object is done with.",
        ),
        INTERNED_STRINGS => (
            "interned strings",
            "They were interned, by sys.intern or as the names of attributes, and only that table points to them.",
            "Do not make names, or intern strings, that are always new.",
        ),
        _ => (
            "thread states",
            "They hang on the state of a thread, as thread-local data and context variables do.",
            "Clear that data, or do this work in threads that end.",
        ),
    };
    let Some(package) = &finding.package else {
        let summary = format!("objects pile up in the interpreter's {table}");
        return Explanation { summary, reason: reason.into(), advice: remedy.into() };
    };
    Explanation {
        summary: format!("the interpreter's {table} keep objects of {package}"),
        reason: reason.into(),
        advice: format!("If {package} does that itself, it is a bug there. {UPGRADE} If your code does it: {remedy}"),
    }
}

fn native_owner(finding: &Finding, leak: &Leak, holder: &HolderEvidence) -> Explanation {
    let path = &holder.path;
    let whose = owner(finding, leak).unwrap_or("an extension".into());
    if let Some(name) = &finding.type_name {
        let (probably, reason) = if leak.is_in_unread_heap {
            (
                "probably ",
                format!("That memory is with an allocator of {whose} that cannot be read, and grew as {path} did."),
            )
        } else {
            ("", format!("They are small, but each points to native memory of {whose}, and {path} keeps them."))
        };
        return Explanation {
            summary: format!("the {name} objects in {path} {probably}keep native memory of {whose} alive"),
            reason,
            advice: "Keep fewer of them, or keep plain copies of what you need: a slice or a view may keep all of its \
                source alive."
                .into(),
        };
    }
    Explanation {
        summary: format!("{path} keeps ever more native memory of {whose}"),
        reason: format!(
            "{} points to those blocks, as to an arena, a cache or a buffer of its own.",
            holders::with_size(holder)
        ),
        advice: format!("Replace {path} with a new one now and then, or use the package's way to clear it."),
    }
}

fn chain(finding: &Finding, holder: &HolderEvidence) -> Explanation {
    let HolderEvidence { path, type_name, .. } = holder;
    let links = holder.chain_step.as_ref().filter(|step| !step.is_empty());
    let links = links.map_or(String::new(), |step| format!(", each linked to the next by {step}"));
    let advice = holders::chain_advice(type_name);
    let elsewhere = finding
        .package
        .as_ref()
        .map_or(String::new(), |package| format!(" If {package} does that, it is a bug there. {UPGRADE}"));
    Explanation {
        summary: format!("{path} is a chain of {type_name} objects that only gets longer"),
        reason: format!("They form one chain{links}, which starts at {path}."),
        advice: format!("{advice}{elsewhere}"),
    }
}

fn library_state(finding: &Finding, holder: &HolderEvidence) -> Explanation {
    let library = finding.package.as_ref().map_or("a library".into(), ToString::to_string);
    let advice = if finding.rise.is_none() {
        "If that is more than its work needs, record the process to see whether it grows.".into()
    } else if finding.package.is_some() {
        format!(
            "Unless {library} has a way to close or limit these that your code should use, this is a bug there. {UPGRADE}"
        )
    } else {
        "Look for a call that closes, removes or limits these in that module's documentation.".into()
    };
    if !holder.origin.is_named() {
        let reason = "Its own native tables still point to them, as a cache or a registry would.".into();
        return Explanation { summary: format!("{library} keeps native blocks in tables of its own"), reason, advice };
    }
    let within = match &holder.inside {
        Some((_, Some(owner))) if *owner != holder.type_name => format!(", inside a {owner}"),
        _ => String::new(),
    };
    // Without a package, only the pile's place is known, and not who adds to it.
    let summary = match finding.package {
        Some(_) => format!("{library} keeps adding to {}", holder.path),
        None => format!("{}, which is a library's, keeps getting larger", holder.path),
    };
    Explanation {
        summary,
        reason: format!("They pile up in {}{within}{}.", holders::with_size(holder), holders::others_alike(holder)),
        advice,
    }
}

fn container(finding: &Finding, holder: &HolderEvidence) -> Explanation {
    let advice = if finding.cause == Cause::Container {
        CONTAINER_ADVICE
    } else {
        "Check what adds to it, and whether anything removes that again."
    };
    Explanation {
        summary: format!("{} keeps getting larger", holder.path),
        reason: format!("They are kept by {}{}.", holders::with_size(holder), holders::others_alike(holder)),
        advice: advice.into(),
    }
}

fn threads(finding: &Finding, leak: &Leak) -> Explanation {
    let unit = unit_of_work(leak);
    let function = finding.function.as_deref().unwrap_or_default();
    let total = count(leak.total.unwrap_or(0));
    let starter = match (&finding.package, finding.site) {
        (Some(package), _) => format!(" This line has {package} start them."),
        (None, Some(_)) => " This line starts them.".into(),
        (None, None) => String::new(),
    };
    let stack = if leak.are_tasks { "" } else { "its stack and " };
    let advice = if leak.are_tasks {
        "Make each task end: cancel it, give it a timeout, or limit how many may wait."
    } else {
        "Make each thread end, by closing or shutting down what started it, or share one among all."
    };
    Explanation {
        summary: format!(
            "{total} {unit} are in {function}{}",
            if finding.rise.is_some() { ", and more keep coming" } else { "" }
        ),
        reason: format!("Each keeps {stack}all that its variables refer to.{starter}"),
        advice: advice.into(),
    }
}

fn fragmentation(finding: &Finding, leak: &Leak) -> Explanation {
    let pins = match (finding.site, owner(finding, leak)) {
        (Some(_), Some(owner)) => {
            format!(" Most blocks that stay come from this line, through {owner}{}.", in_function(finding))
        }
        (Some(_), None) => " Most blocks that stay come from this line.".into(),
        (None, _) => String::new(),
    };
    let first = if finding.site.is_some() { "Make this line keep fewer blocks, call" } else { "Call" };
    let trimming =
        leak.trimmable.map_or(String::new(), |size| format!(" malloc_trim(0) would give back {}.", bytes(size as f64)));
    Explanation {
        summary: "the heap is probably fragmenting".into(),
        reason: format!(
            "That happens when small blocks stay between the freed ones, so that larger requests do not fit there.\
             {pins}{trimming}"
        ),
        advice: format!("{first} ctypes.CDLL(None).malloc_trim(0) now and then, or preload jemalloc."),
    }
}
