//! One renderer for each format.

mod account;
pub mod dashboard;
mod escape;
mod flame_layout;
mod folded;
mod json;
mod lines;
mod page;
mod screen;
mod svg;
mod text;

pub use escape::printable;

use crate::analysis::{Analysis, Selection};
use clap::ValueEnum;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// The summary
    #[default]
    Text,
    /// A page that works offline
    Html,
    /// A flame graph
    Svg,
    /// The same as summary.json
    Json,
    /// One stack a line, for other flame-graph tools
    Folded,
    /// Your source, with its memory beside each line
    Lines,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub selection: Selection,
    /// For text: where to wrap, and whether to use terminal colours.
    pub width: usize,
    pub colour: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { selection: Selection::default(), width: 100, colour: false }
    }
}

pub fn render(analysis: &Analysis, format: Format, options: &Options) -> String {
    let options = &Options { selection: analysis.shown(&options.selection), ..*options };
    match format {
        Format::Text => text::render(analysis, options),
        Format::Html => page::render(analysis, &options.selection),
        Format::Svg => svg::render(analysis, &options.selection),
        Format::Json => json::render(analysis),
        Format::Lines => lines::render(analysis, options),
        Format::Folded => folded::render(analysis, &options.selection),
    }
}
