//! Folded stacks: every frame, outermost first, then the bytes.

use super::printable;
use crate::analysis::{Analysis, Selection, Shown};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

pub fn render(analysis: &Analysis, selection: &Selection) -> String {
    let (mut names, mut lines) = (FxHashMap::<Shown, String>::default(), BTreeMap::<String, f64>::new());
    for (path, amount) in analysis.paths(selection, false) {
        let name = |shown| {
            names.entry(shown).or_insert_with(|| printable(&analysis.full_name(shown)).replace(';', ",")).clone()
        };
        *lines.entry(path.into_iter().map(name).collect::<Vec<_>>().join(";")).or_default() += amount.bytes;
    }
    lines.into_iter().map(|(line, bytes)| format!("{line} {bytes:.0}\n")).collect()
}
