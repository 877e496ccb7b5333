//! Where one memory is: its parts as a bar, and below that its objects, tables, tensors and threads.

use super::chart::{self, COLOURS};
use super::subject::Scope;
use super::table::{Cell, ROWS_SHOWN, folded, paragraph, sizes};
use crate::analysis::units::{bytes, time};
use crate::analysis::{Analysis, part_names, role_names};
use crate::recording::{Account, Column, NamedArray, Part, Process, Table, Tally};
use crate::report::escape::markup;
use crate::report::messages::account::{heading, remarks, thread_title};
use crate::report::messages::tables;
use std::borrow::Cow;

/// A part has a row of its own if it is at least one in so many of all bytes.
const SMALLEST_SHARE: u64 = 200;

impl Scope<'_> {
    /// All that were kept of a process or of one GPU, oldest first.
    pub fn snapshots(&self) -> Vec<Cow<'_, Account>> {
        let Some(process) = self.subject.process().map(|number| &self.whole.recording.processes[number]) else {
            return Vec::new();
        };
        let Some(index) = self.subject.device() else { return process.snapshots().map(Cow::Borrowed).collect() };
        let on_device = |host: &Account| {
            let own = host.devices.iter().find(|device| device.index == index)?;
            Some(Cow::Owned(Account { time_ms: host.time_ms, ..own.as_account() }))
        };
        process.snapshots().filter_map(on_device).collect()
    }
}

/// `more` follows the parts.
pub fn render(scope: &Scope, more: &str) -> String {
    let process = &scope.analysis.recording.processes[0];
    let content = [
        process.account.as_ref().map_or(String::new(), |account| parts(scope, process, account)),
        more.into(),
        process.account.as_ref().map_or(String::new(), |account| contents(scope, account)),
        threads(scope.analysis, process),
    ];
    section(&content.concat())
}

pub fn section(content: &str) -> String {
    if content.is_empty() {
        return String::new();
    }
    format!("<section id=\"account\"><h2>Where the memory is</h2>{content}</section>")
}

fn parts(scope: &Scope, process: &Process, account: &Account) -> String {
    let total = account.total();
    let mut ranked = account.ranked_parts();
    ranked.retain(|&(_, size)| size > 0);
    let (large, small) = ranked.split_at(ranked.partition_point(|(_, size)| *size >= total / SMALLEST_SHARE));
    let row = |(colour, &(part, size)): (usize, &(Part, u64))| {
        let regions = account.regions.iter().filter(|(own, _, inside)| *own == part && *inside >= size / 10).take(3);
        let named: Vec<_> = regions.map(|(_, name, size)| format!("{name} {}", bytes(*size as f64))).collect();
        (size, vec![Cell::Markup(chart::swatch(colour) + part_names(part).1), named.join(", ").into()])
    };
    let rest = (!small.is_empty()).then(|| {
        let named: Vec<_> =
            small.iter().map(|&(part, size)| format!("{} {}", part_names(part).1, bytes(size as f64))).collect();
        let size = small.iter().map(|(_, size)| *size).fold(0, u64::saturating_add);
        (size, vec![Cell::Markup(chart::swatch(COLOURS) + "smaller parts"), named.join("; ").into()])
    });
    [
        paragraph("total", &format!("{}. {}", heading(process, account), remarks(account).join(" "))),
        bars(scope, process, account, large),
        sizes("parts", total, &["Part", "Mostly"], large.iter().enumerate().map(row).chain(rest)),
    ]
    .concat()
}

/// One bar, or with earlier snapshots one for each, on the same scale and with the colours of the `large` parts.
fn bars(scope: &Scope, process: &Process, last: &Account, large: &[(Part, u64)]) -> String {
    let snapshots = scope.snapshots();
    let earlier = snapshots.iter().map(|it| &**it).filter(|it| it.time_ms < last.time_ms);
    let all: Vec<&Account> = earlier.chain([last]).collect();
    let most = all.iter().map(|account| account.total()).max().unwrap_or(0);
    // What was large only in an earlier snapshot has no row in the table, so it gets a legend.
    let mut coloured: Vec<Part> = large.iter().map(|(part, _)| *part).collect();
    for (&part, &size) in all.iter().flat_map(|account| &account.parts) {
        coloured.extend((size > most / SMALLEST_SHARE && !coloured.contains(&part)).then_some(part));
    }
    let entry = |(colour, &part)| format!("<li>{}{}</li>", chart::swatch(colour), part_names(part).1);
    let legend: String = coloured.iter().enumerate().skip(large.len()).map(entry).collect();
    let bar = |account: &Account| {
        let piece = |(&part, &size)| {
            let colour = coloured.iter().position(|&own| own == part).unwrap_or(COLOURS);
            (colour, part_names(part).1.to_owned(), size)
        };
        let mut pieces: Vec<_> = account.parts.iter().filter(|(_, size)| **size > 0).map(piece).collect();
        pieces.sort_by_key(|(colour, ..)| *colour);
        chart::bar(&pieces, most)
    };
    if all.len() == 1 {
        return bar(last);
    }
    let row = |it: &&Account| {
        let when = if it.time_ms >= process.progress.elapsed_ms { "the end".into() } else { time(it.time_ms) };
        format!("<span>At {when}</span>{}<span>{}</span>", bar(it), bytes(it.total() as f64))
    };
    let rows: String = all.iter().map(row).collect();
    format!("<div class=\"snapshots\">{rows}</div><ul class=\"legend\">{legend}</ul>")
}

fn contents(scope: &Scope, account: &Account) -> String {
    let total = account.total();
    let types = account.objects.as_ref().map_or(&[][..], |objects| &objects.by_type);
    let by_type = |(name, tally): &(String, Tally)| {
        let link = scope.link(scope.subject, "holders", &[("type", name)], name);
        (tally.bytes, vec![Cell::Count(tally.count), Cell::Markup(link)])
    };
    let array =
        |it: &NamedArray| (it.bytes, vec![it.name.clone().into(), format!("{} {:?}", it.dtype, it.shape).into()]);
    [
        folded("Python objects by type", types.len(), || {
            paragraph("help", "Click a type to see who holds its objects.")
                + &sizes("types", total, &["Count", "Type"], types.iter().map(by_type))
        }),
        folded("Tables by column", account.tables.len(), || account.tables.iter().map(columns).collect()),
        folded("Arrays by name", account.arrays.len(), || {
            sizes("arrays", total, &["Name", "Type and shape"], account.arrays.iter().map(array))
        }),
        tensors(account, scope.subject.device().is_some()),
    ]
    .concat()
}

/// A process's account lists those on its GPUs too, which take none of its RSS.
fn tensors(account: &Account, is_on_gpu: bool) -> String {
    let is_here = |device: &str| is_on_gpu || !device.starts_with("cuda");
    let tensors = account.tensors.iter().filter(|tensor| is_here(&tensor.device)).cloned().collect();
    let here = Account { tensors, ..Account::default() };
    let totals = || account.tensor_totals.iter().filter(|((device, _), _)| is_here(device));
    let whole = totals().fold(0, |sum, (_, tally)| tally.bytes.saturating_add(sum));
    let counted = |name: &str, tally: &Tally| (tally.bytes, vec![Cell::Count(tally.count), name.into()]);
    let modules = here.tensors_by_module();
    let by_name = here
        .tensors
        .iter()
        .map(|it| (it.bytes, vec![it.name.clone().into(), format!("{} {:?}", it.dtype, it.shape).into()]));
    folded("Tensors by purpose and by name", here.tensors.len().max(totals().count()), || {
        let roles = totals().map(|((_, role), tally)| counted(role_names(*role).1, tally));
        sizes("purposes", whole, &["Count", "Purpose"], roles)
            + &sizes("tensors", whole, &["Name", "Type and shape"], by_name)
    }) + &folded("Tensors by module", modules.len(), || {
        sizes("modules", whole, &["Count", "Module"], modules.iter().map(|(name, tally)| counted(name, tally)))
    })
}

fn columns(of: &Table) -> String {
    let row = |it: &Column| {
        (
            it.bytes,
            [it.name.clone(), it.dtype.clone(), tables::conversion(it).unwrap_or_default()].map(Cell::Text).into(),
        )
    };
    let title = format!("({}) has {} in {}", of.kind, bytes(of.bytes() as f64), tables::shape(of));
    let rows = sizes("columns", of.bytes(), &["Column", "Type", "Remark"], of.ranked_columns().into_iter().map(row));
    format!("<p><b>{}</b> {}.</p>{rows}", markup(&of.name), markup(&title))
}

fn threads(analysis: &Analysis, process: &Process) -> String {
    let Some((time_ms, threads)) = &process.thread_dump else { return String::new() };
    let stack = |thread| {
        let labels = analysis.thread_labels(thread).into_iter();
        let steps: String = labels.map(|(label, source)| super::evidence::step(&label, source)).collect();
        format!("<p><b>{}</b></p><ol class=\"stack\">{steps}</ol>", markup(&thread_title(thread)))
    };
    let when = if process.was_recorded() { format!(" at {}", time(*time_ms)) } else { String::new() };
    folded(&format!("Where each thread was{when}"), threads.len(), || {
        threads.iter().take(ROWS_SHOWN).map(stack).collect()
    })
}
