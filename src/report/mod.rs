//! One renderer for each format.

pub mod comparison;
mod escape;
mod export;
mod flame;
mod html;
mod json;
mod markdown;
pub mod messages;
pub mod outcomes;
mod terminal;

pub use escape::printable;
pub use export::{metrics, pprof};
pub use terminal::dashboard;

use crate::analysis::{Analysis, Memory, Selection};
use clap::ValueEnum;
use std::io::Read;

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
    /// For a pull request, or $GITHUB_STEP_SUMMARY
    Markdown,
    /// A heap profile for `go tool pprof`
    Pprof,
    /// A profile for speedscope
    Speedscope,
    /// inferno's flame graph, which cuts long labels
    Inferno,
    /// The events of PyTorch's CUDA allocator, as text
    Trace,
    /// A pickle for PyTorch's memory_viz
    TorchSnapshot,
    /// A training step's peak by purpose, phase and layer
    Training,
}

impl Format {
    pub fn is_binary(self) -> bool {
        matches!(self, Self::Pprof | Self::TorchSnapshot)
    }

    pub fn is_for_devices(self) -> bool {
        matches!(self, Self::Trace | Self::TorchSnapshot)
    }

    pub fn can_explain(self) -> bool {
        matches!(self, Self::Text | Self::Json | Self::Markdown)
    }

    pub fn carries_warnings(self) -> bool {
        matches!(self, Self::Text | Self::Html | Self::Json | Self::Markdown)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub selection: Selection,
    /// For text: where to wrap, and whether to use terminal colours.
    pub width: usize,
    pub colour: bool,
    /// Whether to list the suspects that were dismissed.
    pub explains: bool,
    /// For the page, which has every memory: the one that it opens on.
    pub opens_on: Memory,
}

impl Default for Options {
    fn default() -> Self {
        Self { selection: Selection::default(), width: 100, colour: false, explains: false, opens_on: Memory::Host }
    }
}

pub fn render(analysis: &Analysis, format: Format, options: &Options) -> Vec<u8> {
    let selection = &analysis.shown(&options.selection);
    let options = &Options { selection: *selection, ..*options };
    match format {
        Format::Text => terminal::summary::render(analysis, options).into(),
        Format::Html => html::render(analysis, options).into(),
        Format::Svg => flame::svg::render(analysis, selection).into(),
        Format::Json => json::render(analysis, options).into(),
        Format::Lines => terminal::lines::render(analysis, options).into(),
        Format::Training => terminal::training::render(analysis, options).into(),
        Format::Folded => export::folded::render(analysis, selection).into(),
        Format::Markdown => markdown::render(analysis, options).into(),
        Format::Pprof => pprof::render(analysis, selection),
        Format::Speedscope => export::speedscope::render(analysis, selection).into(),
        Format::Inferno => export::folded::through_inferno(analysis, selection).into(),
        Format::Trace => export::trace::text(analysis).into(),
        Format::TorchSnapshot => export::trace::snapshot(analysis),
    }
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(bytes, flate2::Compression::default())
        .read_to_end(&mut packed)
        .expect("it is in memory");
    packed
}
