//! What differs between two captures.

use super::call_tree::TreeBuilder;
use super::names::{file_name, function_of_statement};
use super::{Amount, Analysis, Figure, Selection, Shown, Tree};
use crate::recording::{Account, FrameId, Process, Recording};
use std::collections::BTreeMap;

/// Many lines are compared at once. Of a hundred that have not changed, one passes twice its 95% range in about one
/// comparison of a hundred.
const RANGES_OF_DOUBT: f64 = 2.0;
/// Even exact figures differ by about this much between two runs.
const SMALLEST_SHARE: f64 = 0.02;
const SMALLEST_BYTES: f64 = 256.0 * 1024.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Grew,
    Shrank,
    Noise,
}

/// What two captures are compared by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    Line,
    Holder,
    Type,
    Tensor,
    /// The highest peak of each name.
    Section,
}

impl Grouping {
    pub fn name(self) -> &'static str {
        match self {
            Self::Line => "line",
            Self::Holder => "holder",
            Self::Type => "type",
            Self::Tensor => "tensor",
            Self::Section => "section",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Change {
    /// As the later capture has it, if it has it.
    pub name: String,
    pub source: Option<String>,
    pub sides: [Amount; 2],
}

impl Change {
    pub fn difference(&self) -> f64 {
        self.sides[1].bytes - self.sides[0].bytes
    }

    pub fn direction(&self) -> Direction {
        let doubt = RANGES_OF_DOUBT * self.sides.into_iter().sum::<Amount>().error();
        match self.difference() {
            change if change.abs() <= doubt.max(SMALLEST_BYTES).max(SMALLEST_SHARE * self.sides[0].bytes) => {
                Direction::Noise
            }
            change if change > 0.0 => Direction::Grew,
            _ => Direction::Shrank,
        }
    }
}

pub struct Comparison<'a> {
    pub sides: [&'a Analysis<'a>; 2],
    pub selection: Selection,
    /// Of the largest process.
    pub peak: Change,
    pub end: Change,
    /// What they are compared by, and the changes, largest first. One that either lacks is left out.
    pub groups: Vec<(Grouping, Vec<Change>)>,
}

/// Stays the same when the program is installed elsewhere, or lines are added above.
fn lasting_name(analysis: &Analysis, frame: FrameId) -> String {
    let (facts, label) = (&analysis.recording.frames[frame as usize], &analysis.labels[frame as usize]);
    let file = file_name(facts.file.as_deref().or(facts.module.as_deref()).unwrap_or_default());
    // Which of a line's functions names it depends on the samples.
    let function = function_of_statement(label.name.split("+0x").next().unwrap_or_default());
    format!("{function}\n{file}\n{}", facts.source.as_deref().unwrap_or_default())
}

type Entry = (String, Change);

fn compare(sides: [Vec<Entry>; 2]) -> Vec<Change> {
    let mut changes = BTreeMap::<String, Change>::new();
    for (side, entries) in sides.into_iter().enumerate() {
        for (key, Change { name, source, sides: [amount, _] }) in entries {
            let change = changes.entry(key).or_default();
            (change.name, change.source) = (name, source);
            change.sides[side] += amount;
        }
    }
    let mut changes: Vec<Change> = changes.into_values().collect();
    changes.sort_by(|a, b| b.difference().abs().total_cmp(&a.difference().abs()));
    changes
}

fn variables(account: &Account) -> Vec<(String, u64)> {
    account.variables().map(|id| (account.path(id), account.holders[id as usize].bytes)).collect()
}

fn types(account: &Account) -> Vec<(String, u64)> {
    account
        .objects
        .iter()
        .flat_map(|objects| &objects.by_type)
        .map(|(name, tally)| (name.clone(), tally.bytes))
        .collect()
}

fn tensors(account: &Account) -> Vec<(String, u64)> {
    account.tensors.iter().map(|tensor| (format!("{} ({})", tensor.name, tensor.device), tensor.bytes)).collect()
}

fn sections(analysis: &Analysis) -> Vec<Entry> {
    let mut highest = BTreeMap::new();
    for (_, section) in analysis.ranked_sections(Figure::Peak) {
        highest.entry(section.name.clone()).or_insert(section.amount(Figure::Peak));
    }
    highest.into_iter().map(|(name, peak)| (name.clone(), Change { name, source: None, sides: [peak; 2] })).collect()
}

impl<'a> Comparison<'a> {
    pub fn new(sides: [&'a Analysis<'a>; 2], wanted: &Selection) -> Self {
        let processes = |side: &'a Analysis| side.recording.processes.iter();
        let are_recorded = sides.iter().all(|side| side.recording.was_recorded());
        let selection = if are_recorded { *wanted } else { Selection::HOLDERS };
        let by_line = |side: &Analysis| {
            let sites = side.ranked_sites(&selection).into_iter().map(|(site, amount)| {
                let (name, source) = (
                    side.labels[site.frame as usize].text(),
                    side.recording.frames[site.frame as usize].source.clone(),
                );
                (lasting_name(side, site.frame), Change { name, source, sides: [amount; 2] })
            });
            sites.rev().collect()
        };
        let mut groups = Vec::new();
        if selection != Selection::HOLDERS {
            groups.push((Grouping::Line, compare(sides.map(by_line))));
        }
        let accounts = |side: &'a Analysis| processes(side).flat_map(|process| &process.account);
        if sides.iter().all(|side| accounts(side).any(|account| !account.holders.is_empty())) {
            for (key, list) in [
                (Grouping::Holder, variables as fn(&Account) -> _),
                (Grouping::Type, types),
                (Grouping::Tensor, tensors),
            ] {
                let entry = |(name, size): (String, u64)| {
                    (name.clone(), Change { name, source: None, sides: [Amount::from(size as f64); 2] })
                };
                groups.push((key, compare(sides.map(|side| accounts(side).flat_map(list).map(entry).collect()))));
            }
        }
        let of_sections = sides.map(sections);
        if of_sections.iter().all(|side| !side.is_empty()) {
            groups.push((Grouping::Section, compare(of_sections)));
        }
        let total = |figure: fn(&Process) -> u64| Change {
            sides: sides.map(|side| Amount::from(processes(side).map(figure).max().unwrap_or(0) as f64)),
            ..Change::default()
        };
        Self { sides, selection, peak: total(Process::peak), end: total(Process::rss_end), groups }
    }

    /// For two looks at one process: the later one, with the earlier as its first snapshot.
    pub fn as_one_recording(&self) -> Option<Recording> {
        let [[before], [after]] = self.sides.map(|side| side.recording.processes.as_slice()) else { return None };
        let [first, second] = [before, after].map(|process| &process.identity);
        let is_same = (first.pid, &first.host, &first.command) == (second.pid, &second.host, &second.command);
        if !is_same || before.was_recorded() || after.was_recorded() {
            return None;
        }
        let time_ms = second.began_unix_ms.checked_sub(first.began_unix_ms)?;
        let process = Process {
            earlier_accounts: vec![before.account.clone()?],
            account: Some(Account { time_ms, ..after.account.clone()? }),
            ..after.clone()
        };
        Some(Recording { processes: vec![process], ..self.sides[1].recording.clone() })
    }

    /// The line that grew most, or else the holder.
    pub fn culprit(&self) -> Option<&Change> {
        self.groups
            .iter()
            .take(2)
            .filter(|(grouping, _)| *grouping != Grouping::Section)
            .find_map(|(_, changes)| changes.iter().find(|change| change.direction() == Direction::Grew))
    }

    /// Both captures' paths, each as wide as it is in the one that has more of it, and how each branch has changed.
    pub fn tree(&self) -> (Tree, Vec<Change>) {
        let mut builder = TreeBuilder::new();
        let mut changes = Vec::<Change>::new();
        let mut leaves = BTreeMap::<Vec<usize>, [Amount; 2]>::new();
        for (side, analysis) in self.sides.into_iter().enumerate().rev() {
            let key = |shown| {
                if let Shown::Frame(frame) = shown { lasting_name(analysis, frame) } else { analysis.label(shown).name }
            };
            for (path, amount) in analysis.paths(&self.selection, true) {
                leaves.entry(builder.add(analysis, path.into_iter().map(|shown| (key(shown), shown)))).or_default()
                    [side] += amount;
            }
        }
        for (line, sides) in leaves {
            builder.weigh(&line, sides[0].bytes.max(sides[1].bytes).into());
            changes.resize(changes.len().max(line[line.len() - 1] + 1), Change::default());
            for &branch in &line {
                changes[branch].sides[0] += sides[0];
                changes[branch].sides[1] += sides[1];
            }
        }
        (builder.finish(), changes)
    }
}
