//! The labels and paths that the page's graphs share, each stored once.

use crate::analysis::{Analysis, Label, Shown};
use crate::recording::FrameId;
use crate::report::printable;
use rustc_hash::FxHashMap;
use serde::Serialize;

#[derive(Serialize)]
struct Caption {
    name: String,
    place: String,
    role: usize,
    full: String,
    source: String,
}

/// Every path that the flame graph can draw, as one tree.
#[derive(Default, Serialize)]
pub struct Paths {
    labels: Vec<Caption>,
    parent: Vec<i64>,
    label: Vec<usize>,
    #[serde(skip)]
    by_look: FxHashMap<(Label, Option<String>), usize>,
    #[serde(skip)]
    by_frame: FxHashMap<(Shown, bool), usize>,
    #[serde(skip)]
    nodes: FxHashMap<(i64, usize), i64>,
}

impl Paths {
    /// Labels that differ only in `full` are one, unless `is_exact`.
    fn add_label(&mut self, label: Label, full: String, source: &str, is_exact: bool) -> usize {
        *self.by_look.entry((label.clone(), is_exact.then(|| full.clone()))).or_insert_with(|| {
            let [name, place, full, source] = [&label.name, &label.place, &full, source].map(printable);
            self.labels.push(Caption { name, place, role: label.role as usize, full, source });
            self.labels.len() - 1
        })
    }

    /// A step of a holder's path or a type, whose whole path the scripts put together.
    pub fn step(&mut self, label: Label) -> usize {
        self.add_label(label, String::new(), "", false)
    }

    /// The nodes of a stack: with its plumbing folded, and with every frame. `top` is a label to put above them.
    pub fn stack(&mut self, analysis: &Analysis, frames: &[FrameId], top: Option<usize>) -> [i64; 2] {
        let whole = frames.iter().copied().map(Shown::Frame).collect();
        [(analysis.fold(frames), false), (whole, true)].map(|(path, is_exact)| {
            let labels = path.into_iter().map(|shown| self.frame(analysis, shown, is_exact));
            let labels = top.into_iter().chain(labels).collect();
            self.add(labels)
        })
    }

    pub fn marker(&mut self, text: String) -> usize {
        self.add_label(Label::marker(&text), text, "", false)
    }

    fn frame(&mut self, analysis: &Analysis, shown: Shown, is_exact: bool) -> usize {
        if let Some(&known) = self.by_frame.get(&(shown, is_exact)) {
            return known;
        }
        let source = analysis.source(shown);
        let label = self.add_label(analysis.label(shown), analysis.full_name(shown), source.unwrap_or(""), is_exact);
        self.by_frame.insert((shown, is_exact), label);
        label
    }

    pub fn add(&mut self, labels: Vec<usize>) -> i64 {
        labels.into_iter().fold(-1, |parent, label| {
            *self.nodes.entry((parent, label)).or_insert_with(|| {
                self.parent.push(parent);
                self.label.push(label);
                self.label.len() as i64 - 1
            })
        })
    }
}
