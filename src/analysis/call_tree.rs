//! Stacks merged into the tree that a flame graph draws, with their plumbing folded.

use super::labels::Plumbing;
use super::units::count;
use super::{Amount, Analysis, Label, Role, Selection, View, part_names};
use crate::recording::{Frame, FrameId, HolderId, Part, Tally};
use rustc_hash::FxHashMap;

/// Up to this many frames in a row that look the same are overloads handing a call on, and are shown as one.
const MOST_OVERLOADS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shown {
    Frame(FrameId),
    Fold(Plumbing),
    /// By process: one step of a holder's path, and with a number, that entry of its contents.
    Holder(usize, HolderId, Option<usize>),
    /// By process: a part of its account, and with a number, that region. These stand in where no holders are known.
    Part(usize, Part, Option<usize>),
}

pub struct Branch {
    pub label: Label,
    /// With the whole signature and path.
    pub full_name: String,
    pub amount: Amount,
    /// Largest first.
    pub children: Vec<usize>,
}

/// The root is branch 0.
pub struct Tree(pub Vec<Branch>);

/// Merges paths whose steps have the same keys.
pub struct TreeBuilder<K> {
    branches: Vec<Branch>,
    known: FxHashMap<(usize, K), usize>,
}

impl<K: std::hash::Hash + Eq> TreeBuilder<K> {
    pub fn new() -> Self {
        let root = Branch {
            label: Label::marker("everything"),
            full_name: "everything".into(),
            amount: Amount::default(),
            children: Vec::new(),
        };
        Self { branches: vec![root], known: FxHashMap::default() }
    }

    /// The branches of a path, from the root on.
    pub fn add(&mut self, analysis: &Analysis, path: impl IntoIterator<Item = (K, Shown)>) -> Vec<usize> {
        let mut line = vec![0];
        for (key, shown) in path {
            let (at, new) = (line[line.len() - 1], self.branches.len());
            line.push(*self.known.entry((at, key)).or_insert_with(|| {
                self.branches[at].children.push(new);
                let (label, full_name) = (analysis.label(shown), analysis.full_name(shown));
                self.branches.push(Branch { label, full_name, amount: Amount::default(), children: Vec::new() });
                new
            }));
        }
        line
    }

    pub fn weigh(&mut self, line: &[usize], amount: Amount) {
        for &branch in line.iter() {
            self.branches[branch].amount += amount;
        }
    }

    pub fn finish(mut self) -> Tree {
        let sizes: Vec<f64> = self.branches.iter().map(|branch| branch.amount.bytes).collect();
        for branch in &mut self.branches {
            branch.children.sort_by(|&a, &b| sizes[b].total_cmp(&sizes[a]));
        }
        Tree(self.branches)
    }
}

impl Analysis<'_> {
    /// Each run of plumbing becomes one marker. A run that only gets from one call to the next is left out.
    pub fn fold(&self, frames: &[FrameId]) -> Vec<Shown> {
        let (mut shown, mut run, mut is_in_operator) = (Vec::new(), None, false);
        for repeats in frames.chunk_by(|&a, &b| self.labels[a as usize] == self.labels[b as usize]) {
            let (frame, label) = (repeats[0], &self.labels[repeats[0] as usize]);
            // Every operator gets its result's memory from one of these.
            let is_routine = is_in_operator && label.name.starts_with("aten::empty");
            if let Some(plumbing) = label.plumbing.or(is_routine.then_some(Plumbing::Dispatcher)) {
                run = run.max(Some(plumbing));
                continue;
            }
            let is_allocator = self.recording.frames[frame as usize].kind.ends_a_stack();
            let joins_operators =
                std::mem::replace(&mut is_in_operator, label.name.starts_with("aten::")) && is_in_operator;
            let is_marked = |&run: &Plumbing| (run > Plumbing::Interpreter && !joins_operators) || is_allocator;
            shown.extend(run.take().filter(is_marked).map(Shown::Fold));
            shown.push(Shown::Frame(frame));
            shown.extend((repeats.len() > MOST_OVERLOADS).then_some(Shown::Fold(Plumbing::Recursion)));
        }
        shown.extend(run.map(Shown::Fold));
        shown
    }

    pub fn frame(&self, shown: Shown) -> Option<&Frame> {
        if let Shown::Frame(frame) = shown { Some(&self.recording.frames[frame as usize]) } else { None }
    }

    pub fn source(&self, shown: Shown) -> Option<&str> {
        self.frame(shown)?.source.as_deref()
    }

    pub fn label(&self, shown: Shown) -> Label {
        match shown {
            Shown::Frame(frame) => self.labels[frame as usize].clone(),
            Shown::Fold(plumbing) => Label::marker(plumbing.marker()),
            Shown::Holder(process, id, content) => {
                let Some(holder) =
                    self.recording.processes[process].account.as_ref().map(|it| &it.holders[id as usize])
                else {
                    return Label::marker("");
                };
                let Some((name, tally)) = content.map(|index| &holder.contents[index]) else {
                    return Label::of_holder(holder);
                };
                Label { place: format!("× {}", count(tally.count)), role: Role::Allocator, ..Label::marker(name) }
            }
            Shown::Part(_, part, None) => Label::marker(part_names(part).1),
            Shown::Part(process, _, Some(index)) => Label {
                role: Role::Native,
                ..Label::marker(
                    self.recording.processes[process].account.as_ref().map_or("", |it| &it.regions[index].1),
                )
            },
        }
    }

    /// With the whole signature and path.
    pub fn full_name(&self, shown: Shown) -> String {
        match shown {
            Shown::Frame(frame) => self.recording.frames[frame as usize].full_name(),
            Shown::Holder(process, id, None) => {
                self.recording.processes[process].account.as_ref().map_or(String::new(), |it| it.path(id))
            }
            _ => self.label(shown).name,
        }
    }

    /// The `holders` view of one process: each path, with its bytes and its number of objects.
    pub fn holder_paths(&self, process: usize) -> Vec<(Vec<Shown>, Tally)> {
        let Some(account) = &self.recording.processes[process].account else { return Vec::new() };
        let mut paths = Vec::new();
        for (id, holder) in (0..).zip(&account.holders) {
            let mut steps: Vec<_> = account.ancestry(id).map(|step| Shown::Holder(process, step, None)).collect();
            steps.reverse();
            let contents = holder.contents.iter().enumerate().filter(|(_, (_, tally))| tally.bytes > 0);
            paths.extend(contents.map(|(index, (_, tally))| {
                ([&steps[..], &[Shown::Holder(process, id, Some(index))]].concat(), *tally)
            }));
        }
        for (&part, &bytes) in account.parts.iter().filter(|_| account.holders.is_empty()) {
            let (top, mut rest) = (Shown::Part(process, part, None), bytes);
            for (index, &(_, _, bytes)) in account.regions.iter().enumerate().filter(|(_, region)| region.0 == part) {
                paths.push((vec![top, Shown::Part(process, part, Some(index))], Tally { count: 1, bytes }));
                rest = rest.saturating_sub(bytes);
            }
            paths.extend((rest > 0).then_some((vec![top], Tally { count: 1, bytes: rest })));
        }
        paths
    }

    /// Every path that has bytes in this selection, outermost step first.
    pub fn paths(&self, selection: &Selection, folds: bool) -> impl Iterator<Item = (Vec<Shown>, Amount)> {
        self.recording.processes.iter().enumerate().flat_map(move |(number, process)| {
            let stacks = selection.stacks(process).map(move |(stack, amount)| {
                let frames = self.recording.frames_of(&process.stacks[stack as usize]);
                (if folds { self.fold(&frames) } else { frames.into_iter().map(Shown::Frame).collect() }, amount)
            });
            let holders = if selection.view == View::Holders { self.holder_paths(number) } else { Vec::new() };
            stacks.chain(holders.into_iter().map(|(path, tally)| (path, Amount::from(tally.bytes as f64))))
        })
    }

    pub fn tree(&self, selection: &Selection) -> Tree {
        // Overloads and template instances look the same, so they are drawn as one.
        let (mut builder, mut alike) = (TreeBuilder::new(), FxHashMap::default());
        let mut first_alike = |shown| match shown {
            Shown::Frame(frame) => *alike.entry(&self.labels[frame as usize]).or_insert(shown),
            _ => shown,
        };
        for (path, amount) in self.paths(selection, true) {
            let line = builder.add(self, path.into_iter().map(|shown| (first_alike(shown), shown)));
            builder.weigh(&line, amount);
        }
        let mut tree = builder.finish();
        tree.0[0].label.name = format!("everything: {}", tree.0[0].amount);
        tree
    }
}
