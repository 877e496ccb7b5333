//! Sections in words: their table, the one behind a finding, and their budgets.

use super::names::assigned_variable;
use crate::analysis::findings::Detail;
use crate::analysis::units::{bytes, count, signed};
use crate::analysis::{Amount, Analysis, Doubt, Figure, Finding, Role, SectionLines, Selection, Site, View, holder_of};
use crate::recording::{Account, FrameId, Section};

pub const HEADING: &str = "Sections with the highest peak above their start";
/// Less than this is not worth a remark in a list.
const SMALLEST_GROWTH: f64 = 64.0 * 1024.0;

/// Such as `test a.py::test_b` or `section load`.
fn title(section: &Section) -> String {
    format!("{} {}", if section.is_test() { "test" } else { "section" }, section.name)
}

pub fn figures(section: &Section) -> String {
    let [peak, growth] = [Figure::Peak, Figure::Growth].map(|figure| section.amount(figure));
    format!("The {} peaked at {peak} above its start, and ended at {}.", title(section), signed(growth.bytes))
}

/// The largest, each with its peak and a description, and how many others there are.
pub fn rows(analysis: &Analysis, most: usize) -> (Vec<(Amount, String)>, u64) {
    let ranked = analysis.ranked_sections(Figure::Peak);
    let mut names = rustc_hash::FxHashMap::<&str, u64>::default();
    let mut shown = Vec::new();
    for &(process, section) in &ranked {
        let times = names.entry(&section.name).or_default();
        *times += 1;
        if *times == 1 && shown.len() < most {
            shown.push((process, section));
        }
    }
    let omitted = analysis.recording.processes.iter().map(|it| it.sections.omitted).fold(0, u64::saturating_add);
    let listed: u64 = shown.iter().map(|(_, section)| names[&*section.name]).sum();
    let describe = |(process, section): (usize, &Section)| {
        let mut remarks = Vec::new();
        match SectionLines::new(analysis, process).largest(section, Figure::Peak) {
            Some((site, _)) => remarks.push(format!("largest line: {}", analysis.labels[site.frame as usize].text())),
            None if section.is_unsampled() => remarks.push("known only from RSS".into()),
            None => {}
        }
        let growth = section.amount(Figure::Growth);
        let is_sure = growth.bytes.abs() - growth.error() >= SMALLEST_GROWTH;
        remarks.extend(is_sure.then(|| format!("{} at its end", signed(growth.bytes))));
        let times = names[&*section.name];
        remarks.extend((times > 1).then(|| format!("one of {} with that name", count(times))));
        remarks.extend((!section.is_whole).then(|| "recorded only in part".into()));
        let remarks = if remarks.is_empty() { String::new() } else { format!("  ({})", remarks.join("; ")) };
        (section.amount(Figure::Peak), format!("{}{remarks}", section.name))
    };
    (shown.into_iter().map(describe).collect(), (ranked.len() as u64 - listed).saturating_add(omitted))
}

/// The section that a finding is about, and how many others have a part in it.
pub fn of_finding<'a>(analysis: &'a Analysis, finding: &Finding) -> Option<(&'a Section, usize)> {
    if finding.device.is_some() {
        return None;
    }
    let sections = &analysis.recording.processes[finding.process].sections.list;
    let at_time = |at_ms: u64| {
        let around = sections.iter().filter(|it| (it.start_us / 1000..=it.end_us.div_ceil(1000)).contains(&at_ms));
        around.max_by_key(|section| section.depth)
    };
    match (&finding.detail, finding.selection.view) {
        (Detail::Spike(_), _) => Some((analysis.section_at_peak(finding.process)?, 0)),
        (Detail::Killed(_), _) => {
            let end_us = sections.iter().map(|section| section.end_us).max()?;
            Some((at_time(end_us / 1000).filter(|section| !section.is_whole)?, 0))
        }
        (_, View::Live) if finding.selection == Selection::LIVE => {
            analysis.section_of_line(&analysis.sites[finding.site?], Figure::Growth, finding.amount.bytes)
        }
        _ => None,
    }
}

/// A sentence to append, or nothing.
pub fn place(found: Option<(&Section, usize)>) -> String {
    match found {
        None => String::new(),
        Some((section, 0)) => format!(" That was in the {}.", title(section)),
        Some((section, others)) => format!(" That was in the {} and {} more.", title(section), count(others as u64)),
    }
}

/// How a section stands to a budget.
pub fn against_budget(section: &Section, figure: Figure, most: u64) -> String {
    let (title, amount, limit) = (title(section), section.amount(figure), bytes(most as f64));
    let took = match figure {
        Figure::Peak => format!("peaked at {amount} above its start"),
        Figure::Growth => format!("grew by {amount}"),
    };
    match section.is_within(figure, most) {
        Ok(true) => format!("The {title} {took}, which is within {limit}."),
        Ok(false) => format!("The {title} {took}, which is more than {limit}."),
        Err(Doubt::Incomplete) => format!(
            "Cannot be checked: the {title} was recorded only in part. The recording ended first, or memattach was starved."
        ),
        Err(Doubt::TooCoarse) => format!(
            "Cannot be checked: the {title} {took}, and the samples are too coarse to tell that from {limit}. \
             Raise the limit, or give it less work."
        ),
        Err(Doubt::Unsampled) => format!(
            "Cannot be checked: RSS grew by {} in the {title}. The samples do not explain that, so it is unknown how \
             much of it is in use. Limit its peak instead.",
            bytes(section.last_rise as f64)
        ),
    }
}

/// The line behind a section's figure and what holds its blocks, each as a sentence. The source follows the first.
pub fn blame(
    analysis: &Analysis,
    process: usize,
    section: &Section,
    figure: Figure,
    account: Option<&Account>,
) -> Vec<String> {
    let Some((site, amount)) = SectionLines::new(analysis, process).largest(section, figure) else {
        let is_from_rss = figure == Figure::Peak && section.is_unsampled();
        let reason =
            if is_from_rss { "That is how far RSS rose. The samples do not explain it, so its" } else { "Its" };
        return vec![format!("{reason} line is unknown.")];
    };
    let source = analysis.recording.frames[site.frame as usize].source.as_deref();
    let label = analysis.labels[site.frame as usize].text();
    let line =
        format!("The largest line, with {amount}, is {label}{}", source.map_or(".".into(), |text| format!(": {text}")));
    let holder = account.and_then(|account| Some(account.path(holder_of(account, &site.stacks)?)));
    let holder = holder.map(|path| format!("It is held by {path}."));
    let assignment = || (figure == Figure::Peak).then(|| assignment(analysis, section, site)).flatten();
    [line].into_iter().chain(holder.or_else(assignment)).collect()
}

/// What held a peak is gone by now, so this reads it from the source: the line's own, or that of the caller it returns to.
fn assignment(analysis: &Analysis, section: &Section, site: &Site) -> Option<String> {
    let recording = analysis.recording;
    let own = section.stacks.iter().filter(|it| site.stacks.contains(&it.stack));
    let largest = own.max_by_key(|it| it.at_peak.resident.bytes)?;
    let frames = recording.frames_of(&recording.processes[site.process].stacks[largest.stack as usize]);
    let label = |frame: &FrameId| &analysis.labels[*frame as usize];
    let source = |frame: &FrameId| recording.frames[*frame as usize].source.as_deref().unwrap_or_default();
    let mut lines = frames.iter().rev().filter(|frame| label(frame).role == Role::User);
    let line = lines.find(|frame| !source(frame).starts_with("return "))?;
    let name = assigned_variable(source(line))?;
    Some(if label(line).place == label(&site.frame).place {
        format!("That line assigns it to {name}.")
    } else {
        format!("It is returned to {}, which assigns it to {name}.", label(line).text())
    })
}
