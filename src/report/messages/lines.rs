//! The words for findings about one line.

use super::Wording;
use super::holders::{self, GARBAGE_ADVICE, GRAPH_ADVICE, HELD_ADVICE, RESERVED_ADVICE, VIEWS_ADVICE};
use super::names::{late_start, on_device, period, place};
use crate::analysis::findings::{Finding, GrowthPattern, LineGrowth};
use crate::analysis::units::{bytes, count};
use crate::analysis::{Amount, Analysis};
use crate::recording::Origin;

const GROWTH_ADVICE: &str = "What keeps these blocks is not known. Check where this line's results go, and whether \
    each is released again. `memattach inspect --pause PID` reads the heap while it stands still.";
pub const CONTAINER_ADVICE: &str = "Remove its entries when they are no longer needed, or give it a limit, such as with \
    collections.deque(maxlen=…) or functools.lru_cache(maxsize=…).";
const NATIVE_ADVICE: &str = "Native code keeps these blocks, and no Python variable was found to lead to them. \
    Look for a cache, or for a missing close() or destroy call, in what this line calls.";
const ENLARGING_ADVICE: &str = "Keep only the part that you need, or write it out as you go. If you need it all, \
    collect the pieces in a list and join them once: every copy needs room for the old block and the new one.";
const FILLING_ADVICE: &str = "If it fills a buffer of fixed size, growth ends when that is full: check that the whole \
    buffer fits in memory. If a library manages this memory itself, look for what keeps the line's results.";
const CACHE_ADVICE: &str =
    "That is how a full cache looks. If it is no cache, record for longer and see whether RSS starts to rise.";
pub const SLOWING_REMARK: &str =
    " It is slowing down, so it may be a cache that is still filling: record for longer to tell.";
const MINOR_ADVICE: &str = "Look at the larger lines first.";
const IMPORT_ADVICE: &str = "That is what loading these modules costs, once.";
const CHURN_ADVICE: &str =
    "What is freed again costs time, not memory. If speed matters here, reuse a buffer or work in place.";

fn in_blocks(blocks: u64) -> String {
    if blocks <= 1 { "in one block".into() } else { format!("in about {} blocks", count(blocks)) }
}

/// Such as `12 MiB in about 300 blocks`.
fn holding_in_words(finding: &Finding, held: Amount, blocks: u64) -> String {
    if finding.is_from_faults {
        format!("{held} (estimated from page faults)")
    } else {
        format!("{held} {}", in_blocks(blocks))
    }
}

/// Adds the variable that keeps the line's blocks, where one is known.
fn with_holder(mut wording: Wording, finding: &Finding) -> Wording {
    if let Some(holder) = &finding.holder {
        wording.message += &format!(" It is kept by {}.", holders::with_size(holder));
        if let (Some(name), Some(gained)) = (&finding.type_name, finding.count) {
            wording.message += &format!(" That gained {} {name} objects.", count(gained));
        }
        wording.facts = holders::facts(holder);
    }
    wording
}

pub fn growth(analysis: &Analysis, finding: &Finding, growth: &LineGrowth) -> Wording {
    let rate = bytes(finding.rise.map_or(0.0, |rise| rise.per_second.bytes));
    let opening = match growth.enlargement {
        Some(trend) => format!(
            "This line keeps replacing a block with a larger one, from {} to {}, which adds {rate} a second",
            bytes(trend.first.1 as f64),
            bytes(trend.last.1 as f64)
        ),
        None => {
            let holding = holding_in_words(finding, growth.held, growth.blocks);
            format!("This line holds {holding} and keeps adding {rate} a second")
        }
    };
    let closing = match growth.pattern {
        GrowthPattern::NotInRss => {
            ", but the process has not grown to match: its blocks take the place of older ones, or fill memory that \
             was free"
        }
        GrowthPattern::FirstTouch => ", by writing to address space that was reserved earlier and never used",
        _ => "",
    };
    let (remark, advice) = match growth.pattern {
        GrowthPattern::NotInRss => ("", CACHE_ADVICE),
        GrowthPattern::Minor => (" That is little beside what else the process gained meanwhile.", MINOR_ADVICE),
        GrowthPattern::FirstTouch => ("", FILLING_ADVICE),
        GrowthPattern::UnreachableCycles => {
            (" Nothing can reach these objects, but they refer to each other.", GARBAGE_ADVICE)
        }
        GrowthPattern::AutogradGraphs => {
            (" Most of that is saved for a backward pass, in the graphs behind stored tensors.", GRAPH_ADVICE)
        }
        GrowthPattern::Views => {
            (" Only small views are stored there, but each keeps its whole base alive.", VIEWS_ADVICE)
        }
        GrowthPattern::EnlargedBlock => ("", ENLARGING_ADVICE),
        GrowthPattern::NamedHolder => ("", CONTAINER_ADVICE),
        GrowthPattern::NativeBlocks => ("", NATIVE_ADVICE),
        GrowthPattern::Mapping | GrowthPattern::UnknownHolder => ("", GROWTH_ADVICE),
    };
    let start = finding.rise.as_ref().map_or(String::new(), late_start);
    let slowing = if finding.rise.is_some_and(|rise| rise.is_slowing) { SLOWING_REMARK } else { "" };
    let mut wording = with_holder(Wording::new(format!("{opening}{closing}.{start}{slowing}"), advice), finding);
    wording.message += remark;
    if growth.pattern == GrowthPattern::UnreachableCycles {
        let account = analysis.recording.processes[finding.process].account.iter();
        let garbage = account.flat_map(|account| &account.holders).find(|holder| holder.origin == Origin::Garbage);
        wording.advice = holders::garbage_advice(garbage.map_or("", |holder| &holder.type_name));
    }
    wording.with_headline(growth_headline(analysis, finding))
}

fn growth_headline(analysis: &Analysis, finding: &Finding) -> String {
    let place = place(analysis, finding).unwrap_or("the job");
    if finding.is_in_doubt() {
        return format!(
            "{place} keeps adding blocks, but the process has not grown to match: a full cache, or a leak into free \
             memory."
        );
    }
    let keeper = finding.holder.as_ref().map_or(String::new(), |holder| format!(", kept by {}", holder.path));
    format!(
        "Memory{} is growing: {place} gained {} in {}{keeper}.",
        on_device(finding.device),
        finding.own_amount(),
        period(analysis, finding)
    )
}

pub fn holding(finding: &Finding, blocks: u64, is_import: bool) -> Wording {
    let holding = holding_in_words(finding, finding.amount, blocks);
    let message = format!("This line held {holding} at the end, but is not growing steadily.");
    with_holder(Wording::new(message, if is_import { IMPORT_ADVICE } else { HELD_ADVICE }), finding)
}

pub fn reservation(requested: Amount, resident: f64) -> Wording {
    let resident = bytes(resident);
    let message = format!("This line reserved {requested} of address space, of which only {resident} takes memory.");
    Wording::new(message, RESERVED_ADVICE)
}

pub fn churn(finding: &Finding, blocks: u64, per_second: f64) -> Wording {
    let message = format!(
        "This line requested and freed again {} {}, which is {} a second.",
        finding.amount,
        in_blocks(blocks),
        bytes(per_second)
    );
    Wording::new(message, CHURN_ADVICE)
}
