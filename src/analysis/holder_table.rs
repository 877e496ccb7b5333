//! The holders of one memory or of a whole job as one tree, with how each has changed since the first snapshot.

use super::{Analysis, Label};
use crate::recording::{Account, HolderId, Process, StackId, Tally};
use rustc_hash::FxHashMap;

pub struct HolderRow {
    /// Parents come before their children.
    pub parent: Option<usize>,
    pub label: Label,
    /// With the rows below it.
    pub bytes: u64,
    pub exclusive: u64,
    /// In the processes that have an earlier snapshot, and its bytes in the others.
    known_change: f64,
    uncompared: u64,
    /// Whether the earlier snapshot has listed it. If not, it was absent or small.
    pub was_listed: bool,
    pub second_path: Option<String>,
    /// What it holds outside the rows below it: by type, and by the process and the stack that allocated it.
    pub contents: Vec<(String, Tally)>,
    pub links: Vec<(usize, StackId, u64)>,
}

#[derive(Default)]
pub struct HolderTable {
    pub rows: Vec<HolderRow>,
    /// By parent and step, the rows of the processes so far.
    known: FxHashMap<(Option<usize>, String), usize>,
}

/// The first snapshot that a later one's holders can be compared with.
pub fn baseline_among<'a>(snapshots: impl IntoIterator<Item = &'a Account>, last: &Account) -> Option<&'a Account> {
    snapshots.into_iter().find(|account| !account.holders.is_empty() && account.time_ms < last.time_ms)
}

fn ids_by_path(account: &Account) -> FxHashMap<String, usize> {
    (0..account.holders.len()).map(|id| (account.path(id as HolderId), id)).collect()
}

/// For each holder of a fork and each type in it, how much the process that it shares pages with has as well.
fn inherited(fork: &Process, account: &Account, relative: &Account) -> Vec<Vec<Tally>> {
    let theirs = ids_by_path(relative);
    let common = |id: usize, name: &str, own: Tally| {
        let same = &relative.holders[*theirs.get(&account.path(id as HolderId))?];
        let (_, other) = same.contents.iter().find(|(other, _)| other == name)?;
        Some(Tally { count: own.count.min(other.count), bytes: own.bytes.min(other.bytes) })
    };
    let mut tallies: Vec<Vec<Tally>> = Vec::new();
    for (id, holder) in account.holders.iter().enumerate() {
        tallies.push(holder.contents.iter().map(|(name, own)| common(id, name, *own).unwrap_or_default()).collect());
    }
    // A shared page lowers the process's share by at least half of its size, which bounds how much it shares.
    let most = 2.0 * account.rss().saturating_sub(account.share.or(fork.share()).unwrap_or(0)) as f64;
    let found: f64 = tallies.iter().flatten().map(|tally| tally.bytes as f64).sum();
    if found > most {
        let scaled = |figure: u64| (figure as f64 * most / found) as u64;
        for tally in tallies.iter_mut().flatten() {
            *tally = Tally { count: scaled(tally.count), bytes: scaled(tally.bytes) };
        }
    }
    tallies
}

impl HolderTable {
    pub fn of_account(process: usize, account: &Account, baseline: Option<&Account>) -> Self {
        let mut table = Self::default();
        table.add(process, account, baseline, &[]);
        table
    }

    /// Holders with the same path are one. What a fork has inherited is left out, since that is there already.
    pub fn of_job(analysis: &Analysis) -> Self {
        let mut table = Self::default();
        let mut added: Vec<(&Process, &Account)> = Vec::new();
        for (number, process) in analysis.recording.processes.iter().enumerate() {
            let Some(account) = process.account.as_ref().filter(|it| !it.holders.is_empty()) else { continue };
            if analysis.closing_share(process).is_none() {
                continue;
            }
            let is_relative = |other: &Process| {
                let (own, other) = (&process.identity, &other.identity);
                other.host == own.host
                    && other.command == own.command
                    && [other.pid, other.parent].contains(&own.parent)
            };
            let relative = added.iter().find(|(other, _)| is_relative(other)).filter(|_| analysis.is_fork(process));
            let inherited = relative.map_or(Vec::new(), |(_, relative)| inherited(process, account, relative));
            table.add(number, account, baseline_among(process.snapshots(), account), &inherited);
            added.push((process, account));
        }
        table
    }

    fn add(&mut self, process: usize, account: &Account, baseline: Option<&Account>, inherited: &[Vec<Tally>]) {
        let mut left_out = vec![0u64; account.holders.len()];
        for (id, tallies) in (0..).zip(inherited) {
            let bytes = tallies.iter().map(|tally| tally.bytes).fold(0, u64::saturating_add);
            for above in account.ancestry(id) {
                left_out[above as usize] = left_out[above as usize].saturating_add(bytes);
            }
        }
        let baseline = baseline.map(|baseline| (baseline, ids_by_path(baseline)));
        let mut numbers: Vec<usize> = Vec::new();
        for (id, holder) in account.holders.iter().enumerate() {
            let parent = holder.parent.map(|parent| numbers[parent as usize]);
            numbers.push(self.known.get(&(parent, holder.step.clone())).copied().unwrap_or(self.rows.len()));
            if numbers[id] == self.rows.len() {
                self.rows.push(HolderRow::empty(parent, Label::of_holder(holder)));
            }
            let row = &mut self.rows[numbers[id]];
            let bytes = holder.bytes.saturating_sub(left_out[id]);
            row.bytes = row.bytes.saturating_add(bytes);
            row.exclusive = row.exclusive.saturating_add(holder.exclusive.saturating_sub(left_out[id]));
            row.second_path = row.second_path.take().or(holder.second_path.clone());
            if let Some((baseline, ids)) = &baseline {
                let before = ids.get(&account.path(id as HolderId)).map(|&id| baseline.holders[id].bytes);
                row.was_listed |= before.is_some();
                let change = before.map_or(bytes as f64, |before| holder.bytes as f64 - before as f64);
                row.known_change += change;
            } else {
                row.uncompared = row.uncompared.saturating_add(bytes);
            }
            for (index, (name, own)) in holder.contents.iter().enumerate() {
                let common = inherited.get(id).map_or(Tally::default(), |tallies| tallies[index]);
                row.add_contents(name, Tally { count: own.count - common.count, bytes: own.bytes - common.bytes });
            }
        }
        for &(stack, holder, bytes) in &account.links {
            self.rows[numbers[holder as usize]].links.push((process, stack, bytes));
        }
        // Only now, since two holders of one process may have the same path, as the frames of two threads do.
        for number in numbers {
            let row = &self.rows[number];
            self.known.entry((row.parent, row.label.name.clone())).or_insert(number);
        }
    }
}

impl HolderRow {
    fn empty(parent: Option<usize>, label: Label) -> Self {
        let (bytes, exclusive, known_change, uncompared, was_listed, second_path, contents, links) = Default::default();
        Self { parent, label, bytes, exclusive, known_change, uncompared, was_listed, second_path, contents, links }
    }

    /// `None` if more than a trifle of it is in processes without an earlier snapshot.
    pub fn change(&self) -> Option<f64> {
        (self.uncompared <= self.bytes / 100).then_some(self.known_change)
    }

    pub fn add_contents(&mut self, name: &str, tally: Tally) {
        match self.contents.iter_mut().find(|(own, _)| own == name) {
            Some((_, sum)) => *sum += tally,
            None => self.contents.push((name.into(), tally)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::{Ending, Holder, Identity, Part, Recording};

    /// Its one holder has all of its memory, in objects of ten bytes.
    fn process(pid: i32, parent: i32, bytes: u64, share: u64) -> Process {
        let contents = vec![("dict".into(), Tally { count: bytes / 10, bytes })];
        let holders = vec![Holder { step: "app".into(), bytes, exclusive: bytes, contents, ..Holder::default() }];
        let account =
            Account { parts: [(Part::PythonObjects, bytes)].into(), share: Some(share), holders, ..Account::default() };
        let identity = Identity { pid, parent, ..Identity::default() };
        Process { identity, account: Some(account), ending: Some(Ending::Inspected), ..Process::default() }
    }

    fn count_and_bytes(processes: Vec<Process>) -> (u64, u64) {
        let recording = Recording { processes, ..Recording::default() };
        let [row] = &HolderTable::of_job(&Analysis::new(&recording)).rows[..] else { panic!("not merged") };
        assert_eq!(row.change(), None);
        assert_eq!([row.exclusive, row.contents[0].1.bytes], [row.bytes; 2]);
        (row.contents[0].1.count, row.bytes)
    }

    #[test]
    fn what_forks_share_counts_once_and_all_else_adds_up() {
        assert_eq!(
            count_and_bytes(vec![process(1, 0, 600, 200), process(2, 1, 600, 200), process(3, 1, 700, 300)]),
            (70, 700)
        );
        assert_eq!(count_and_bytes(vec![process(1, 0, 600, 600), process(2, 1, 600, 600)]), (120, 1200), "all copied");
        assert_eq!(count_and_bytes(vec![process(1, 0, 600, 300), process(2, 0, 600, 300)]), (120, 1200), "no fork");
    }
}
