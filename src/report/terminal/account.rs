//! The account in a terminal.

use super::screen::{BOLD, FAINT, PLAIN, Screen};
use crate::analysis::units::bytes;
use crate::analysis::{part_names, role_names};
use crate::recording::{Account, CgroupUsage, HolderId, Part, Process};
use crate::report::messages::account::{heading, remarks};
use crate::report::messages::{cgroup, tables};

const ROWS_SHOWN: usize = 6;
const TABLES_SHOWN: usize = 2;
const THREADS_SHOWN: usize = 32;

/// As one paragraph, for a summary that has other things to say.
pub fn briefly(screen: &mut Screen, process: &Process, account: &Account) {
    let (parts, total) = (account.ranked_parts(), account.total());
    let (large, small) = parts.split_at(parts.partition_point(|(_, size)| *size >= total / 50).min(ROWS_SHOWN));
    let rest = bytes(small.iter().fold(0.0, |sum, (_, size)| sum + *size as f64));
    let words: Vec<_> =
        large.iter().map(|&(part, size)| format!("{} {}", bytes(size as f64), part_names(part).1)).collect();
    screen.say("", &format!("{}: {}; {rest} the rest.", heading(process, account), words.join("; ")), PLAIN);
}

pub fn fully(screen: &mut Screen, process: &Process, account: &Account) {
    let row =
        |screen: &mut Screen, size: u64, text: &str| screen.say(&format!("{:>10}  ", bytes(size as f64)), text, PLAIN);
    screen.say("", &heading(process, account), BOLD);
    let (parts, total) = (account.ranked_parts(), account.total());
    let (large, small) = parts.split_at(parts.partition_point(|(_, size)| *size >= total / 100));
    for &(part, size) in large {
        row(screen, size, part_names(part).1);
    }
    let unexplained = small.iter().find(|(part, _)| *part == Part::Unexplained);
    let rest = unexplained
        .map_or("smaller parts".into(), |&(_, size)| format!("smaller parts, with {} unexplained", bytes(size as f64)));
    row(screen, small.iter().fold(0, |sum, (_, size)| size.saturating_add(sum)), &rest);
    for remark in remarks(account) {
        screen.say("", &remark, FAINT);
    }

    let mut variables: Vec<HolderId> =
        account.variables().filter(|&id| account.holders[id as usize].bytes >= total / 200).collect();
    variables.sort_by_key(|&id| std::cmp::Reverse(account.holders[id as usize].bytes));
    if !variables.is_empty() {
        screen.say("", "The largest variables", BOLD);
    }
    for (id, holder) in variables.into_iter().take(ROWS_SHOWN - 2).map(|id| (id, &account.holders[id as usize])) {
        row(screen, holder.bytes, &format!("{} ({})", account.path(id), holder.type_name));
    }
    for table in account.tables.iter().filter(|table| table.bytes() >= total / 50).take(TABLES_SHOWN) {
        let text =
            format!("{} has {}. The largest are {}.", table.name, tables::shape(table), tables::largest_columns(table));
        screen.say("Table: ", &text, PLAIN);
    }
    let totals = account.tensor_totals.iter().filter(|(_, tally)| tally.bytes >= total / 1000);
    let totals: Vec<_> = totals
        .map(|((device, role), tally)| format!("{} {} ({device})", bytes(tally.bytes as f64), role_names(*role).1))
        .collect();
    if !totals.is_empty() {
        screen.say("Tensors: ", &totals.join("; "), PLAIN);
    }
}

pub fn of_cgroup(screen: &mut Screen, usage: &CgroupUsage) {
    let large = usage.parts().into_iter().filter(|(_, size)| *size > usage.total / 100);
    let words: Vec<_> =
        large.map(|(part, size)| format!("{} {}", bytes(size as f64), cgroup::part_names(part).1)).collect();
    screen.say("", &format!("{}: {}. {}", cgroup::heading(usage), words.join("; "), cgroup::working_set(usage)), PLAIN);
}

pub fn threads(screen: &mut Screen, threads: &[(String, Vec<String>)]) {
    for (title, frames) in threads.iter().take(THREADS_SHOWN) {
        screen.say("", title, BOLD);
        for frame in frames {
            screen.say("  ", frame, PLAIN);
        }
    }
    if threads.len() > THREADS_SHOWN {
        screen.say("", &format!("{} more threads are in the report.", threads.len() - THREADS_SHOWN), FAINT);
    }
}
