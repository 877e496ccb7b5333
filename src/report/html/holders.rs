//! A subject's holders, for the page's tree and for the flame graph of them. `data.d.ts` describes them.

use super::stacks::Stacks;
use super::subject::Scope;
use crate::analysis::units::{bytes, time};
use crate::analysis::{HolderRow, HolderTable, Label, Role, Selection, baseline_among, part_names};
use crate::recording::{Account, Part, Process};
use crate::report::messages::names::view_title;
use crate::report::printable;
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// Smaller holders than the largest this many count as the contents of the one above them.
const MOST_ROWS: usize = 5000;
const NO_ACCOUNT: &str = "The process was gone before its memory could be read, or --no-account was given.";
const NO_OBJECTS: &str = "No Python objects were read, so no holder is known.";
/// The parts that are made of blocks in use, which all have a holder.
const HELD_PARTS: [Part; 5] = [Part::PythonObjects, Part::TensorData, Part::ArrayData, Part::MallocLive, Part::Pinned];

/// `number` is the subject's among the processes of `stacks`.
pub fn data(scope: &Scope, stacks: &mut Stacks, number: Option<usize>) -> Value {
    let title = view_title(scope.analysis, &Selection::HOLDERS);
    let Some(number) = number else {
        let table = HolderTable::of_job(scope.analysis);
        let since = "the first snapshot of each process";
        return json!({"title": title, "remark": job_remark(scope, &table), "since": since, "rows": rows(table, stacks)});
    };
    let process = &scope.analysis.recording.processes[0];
    if let Some(account) = before_unwinding(process) {
        let table = HolderTable::of_account(number, &account, None);
        let remark = remark("When the request failed, holders kept", &account, &table);
        return json!({"title": title, "remark": remark, "rows": rows(table, stacks)});
    }
    let Some(account) = &process.account else {
        return json!({"title": title, "remark": NO_ACCOUNT, "rows": []});
    };
    if account.holders.is_empty() {
        let remark = format!("{NO_OBJECTS} These are the parts of its memory.");
        return json!({"title": title, "remark": remark, "areParts": true, "rows": parts(account, stacks)});
    }
    let snapshots = scope.snapshots();
    let baseline = baseline_among(snapshots.iter().map(|it| &**it), account);
    let table = HolderTable::of_account(number, account, baseline);
    let since = baseline.map(|baseline| format!("the snapshot at {}", time(baseline.time_ms)));
    let opening = match process.closing_account() {
        _ if !process.was_recorded() => "Holders keep".into(),
        Some(_) => "At the end, holders kept".into(),
        None => format!("At {}, holders kept", time(account.time_ms)),
    };
    json!({"title": title, "remark": remark(&opening, account, &table), "since": since, "rows": rows(table, stacks)})
}

/// A GPU as it stood at its failed request, if the exception has since let go of all tensors.
fn before_unwinding(process: &Process) -> Option<Account> {
    let oom = process.devices.get(&process.viewed_device?)?.oom.as_ref()?;
    let has_holders = |account: &Account| account.holders.iter().any(|holder| holder.bytes > 0);
    Some(oom.account.as_account())
        .filter(|then| has_holders(then) && !process.account.as_ref().is_some_and(has_holders))
}

fn held(table: &HolderTable) -> u64 {
    table.rows.iter().filter(|row| row.parent.is_none()).map(|row| row.bytes).fold(0, u64::saturating_add)
}

/// Says why the holders have less than the whole.
fn remark(opening: &str, account: &Account, table: &HolderTable) -> String {
    let (held, total) = (held(table), account.total());
    let unheld =
        account.ranked_parts().into_iter().filter(|(part, size)| !HELD_PARTS.contains(part) && *size > total / 50);
    let named: Vec<_> =
        unheld.take(3).map(|(part, size)| format!("{} {}", bytes(size as f64), part_names(part).1)).collect();
    let rest = if named.is_empty() { String::new() } else { format!(" The rest is mostly {}.", named.join("; ")) };
    format!("{opening} {} of the {} in all.{rest}", bytes(held as f64), bytes(total as f64))
}

fn job_remark(scope: &Scope, table: &HolderTable) -> String {
    let (held, total) = (held(table), scope.analysis.footprint());
    if table.rows.is_empty() {
        return "No process that lasted to the end has known holders. Choose a process for the parts of its memory."
            .into();
    }
    let lacks_holders = |process: &Process| {
        process.account.as_ref().is_none_or(|it| it.holders.is_empty())
            && scope.analysis.closing_share(process).is_some()
    };
    let rest = if held > total {
        "Memory that processes share in another way counts for each of them"
    } else if scope.analysis.recording.processes.iter().any(lacks_holders) {
        "The rest is code, freed memory, pages that forks have copied, and processes whose holders were not read"
    } else {
        "The rest is code, freed memory, and pages that forks have copied"
    };
    format!(
        "Holders keep {}, and the job takes {}. What a fork has under the same name as its parent counts once. {rest}.",
        bytes(held as f64),
        bytes(total as f64)
    )
}

fn rows(table: HolderTable, stacks: &mut Stacks) -> Vec<Value> {
    let mut sizes: Vec<u64> = table.rows.iter().map(|row| row.bytes).collect();
    sizes.sort_unstable_by_key(|&size| std::cmp::Reverse(size));
    let too_small = sizes.get(MOST_ROWS).copied().unwrap_or(0);
    let mut kept: Vec<HolderRow> = Vec::new();
    // For each row of the table, the one that it has become or has joined.
    let mut numbers: Vec<usize> = Vec::new();
    for mut row in table.rows {
        match row.parent.map(|parent| numbers[parent]) {
            Some(parent) if row.bytes <= too_small => {
                for (name, tally) in &row.contents {
                    kept[parent].add_contents(name, *tally);
                }
                kept[parent].links.extend(row.links);
                numbers.push(parent);
            }
            parent => {
                numbers.push(kept.len());
                row.parent = parent;
                kept.push(row);
            }
        }
    }
    kept.into_iter().map(|row| row_data(row, stacks)).collect()
}

fn row_data(row: HolderRow, stacks: &mut Stacks) -> Value {
    let mut lines = BTreeMap::<usize, u64>::new();
    for &(process, stack, size) in &row.links {
        if let Some(line) = stacks.allocating_line(process, stack) {
            let sum = lines.entry(line).or_default();
            *sum = sum.saturating_add(size);
        }
    }
    let change = row.change();
    let contents = row.contents.iter().filter(|(_, tally)| tally.bytes > 0).map(|(name, tally)| {
        json!([stacks.paths.step(Label { role: Role::Allocator, ..Label::marker(name) }), tally.count, tally.bytes])
    });
    json!({
        "contents": contents.collect::<Value>(),
        "parent": row.parent,
        "label": stacks.paths.step(row.label),
        "bytes": row.bytes,
        "exclusive": row.exclusive,
        "change": change,
        "wasListed": row.was_listed,
        "secondPath": row.second_path.as_deref().map(printable),
        "lines": lines.into_iter().collect::<Vec<_>>(),
    })
}

/// The account's parts with their regions, in the form of holders.
fn parts(account: &Account, stacks: &mut Stacks) -> Vec<Value> {
    let row = |(part, size): (Part, u64)| {
        let regions = account.regions.iter().filter(|(own, ..)| *own == part).map(|(_, name, size)| {
            json!([stacks.paths.step(Label { role: Role::Native, ..Label::marker(name) }), 0, size])
        });
        let contents: Value = regions.collect();
        let label = stacks.paths.step(Label::marker(part_names(part).1));
        json!({"parent": null, "label": label, "bytes": size, "exclusive": size, "contents": contents, "lines": []})
    };
    account.ranked_parts().into_iter().map(row).collect()
}
