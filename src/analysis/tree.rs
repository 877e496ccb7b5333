//! Stacks merged into the tree that a flame graph draws, with their plumbing folded.

use super::labels::Plumbing;
use super::{Amount, Analysis, Label, Selection};
use crate::recording::FrameId;
use rustc_hash::FxHashMap;

/// Up to this many frames in a row that look the same are overloads handing a call on, and are shown as one.
const MOST_OVERLOADS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shown {
    Frame(FrameId),
    Fold(Plumbing),
}

pub struct Branch {
    /// `None` for the root.
    pub shown: Option<Shown>,
    pub amount: Amount,
    /// Largest first.
    pub children: Vec<usize>,
}

/// The root is branch 0.
pub struct Tree(pub Vec<Branch>);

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

    pub fn label(&self, shown: Shown) -> Label {
        match shown {
            Shown::Frame(frame) => self.labels[frame as usize].clone(),
            Shown::Fold(plumbing) => Label::marker(plumbing.marker()),
        }
    }

    pub fn tree(&self, selection: &Selection) -> Tree {
        let mut branches = vec![Branch { shown: None, amount: Amount::default(), children: Vec::new() }];
        let mut known = FxHashMap::default();
        // Overloads and template instances look the same, so they are drawn as one.
        let mut alike = FxHashMap::default();
        let mut first_alike = |shown| match shown {
            Shown::Frame(frame) => *alike.entry(&self.labels[frame as usize]).or_insert(shown),
            Shown::Fold(_) => shown,
        };
        for process in &self.recording.processes {
            for (stack, amount) in selection.stacks(process) {
                let mut at = 0;
                branches[0].amount += amount;
                for shown in self.fold(&self.recording.frames_of(&process.stacks[stack as usize])) {
                    let shown = first_alike(shown);
                    at = *known.entry((at, shown)).or_insert_with(|| {
                        let new = branches.len();
                        branches[at].children.push(new);
                        branches.push(Branch { shown: Some(shown), amount: Amount::default(), children: Vec::new() });
                        new
                    });
                    branches[at].amount += amount;
                }
            }
        }
        let sizes: Vec<f64> = branches.iter().map(|branch| branch.amount.bytes).collect();
        branches.iter_mut().for_each(|branch| branch.children.sort_by(|&a, &b| sizes[b].total_cmp(&sizes[a])));
        Tree(branches)
    }
}
