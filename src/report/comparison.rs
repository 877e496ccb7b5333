//! The differences between two captures, in each format.

use super::flame::svg::{self, Picture};
use super::markdown::{code, escaped, table};
use super::messages::comparison::{causes, verdict, warnings};
use super::terminal::screen::{BOLD, FAINT, PLAIN, Screen};
use super::{Options, json};
use crate::analysis::units::signed;
use crate::analysis::{Change, Comparison, Direction, Grouping};
use crate::report::messages::names::view_title;
use serde_json::{Value, json};

const ROWS_SHOWN: usize = 8;
const MOST_ENTRIES: usize = 200;
const LOOKS: [(Direction, &str, &str); 3] = [
    (Direction::Grew, "#f6a06b", "grew"),
    (Direction::Shrank, "#8ccbf0", "shrank"),
    (Direction::Noise, "#e6e6e6", "noise"),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    /// For a pull request, or $GITHUB_STEP_SUMMARY
    Markdown,
    /// A differential flame graph
    Svg,
}

pub fn render(comparison: &Comparison, format: Format, options: &Options) -> String {
    match format {
        Format::Text => text(comparison, options),
        Format::Json => data(comparison),
        Format::Markdown => markdown(comparison),
        Format::Svg => picture(comparison),
    }
}

/// Each group's heading, its largest real changes, and a word on the rest.
fn sections<'a>(comparison: &'a Comparison) -> impl Iterator<Item = (String, Vec<&'a Change>, String)> {
    comparison.groups.iter().filter(|(_, changes)| !changes.is_empty()).map(|(key, changes)| {
        let (noise, mut real): (Vec<_>, Vec<_>) =
            changes.iter().partition(|change| change.direction() == Direction::Noise);
        let smaller = real.split_off(real.len().min(ROWS_SHOWN)).len();
        let view = if *key == Grouping::Line {
            format!(". {}", view_title(comparison.sides[1], &comparison.selection))
        } else if *key == Grouping::Section {
            ". The peak above its start".into()
        } else {
            String::new()
        };
        (
            format!("By {}{view}", key.name()),
            real,
            format!("Smaller changes: {smaller}. Unchanged but for noise: {}.", noise.len()),
        )
    })
}

fn text(comparison: &Comparison, options: &Options) -> String {
    let mut screen = Screen::new(options);
    screen.say("", &verdict(comparison), BOLD);
    for (_, headline, explanation) in causes(comparison) {
        screen.skip_line();
        screen.say("", &headline, BOLD);
        screen.say("  ", &explanation, PLAIN);
    }
    for (heading, changes, rest) in sections(comparison) {
        screen.skip_line();
        screen.say("", &heading, BOLD);
        for change @ Change { name, source, sides: [before, after] } in changes {
            screen.say(
                &format!("{:>11}  ", signed(change.difference())),
                &format!("{name}  (from {before} to {after})"),
                PLAIN,
            );
            if let Some(source) = source {
                screen.say("             | ", source, FAINT);
            }
        }
        screen.say("             ", &rest, FAINT);
    }
    for warning in warnings(comparison) {
        screen.say("Warning: ", &warning, PLAIN);
    }
    screen.text
}

fn markdown(comparison: &Comparison) -> String {
    let mut blocks = vec![format!("**{}**", escaped(&verdict(comparison)))];
    for (_, headline, explanation) in causes(comparison) {
        blocks.push(format!("> {} {}", escaped(&headline), escaped(&explanation)));
    }
    for (heading, changes, rest) in sections(comparison) {
        let row = |change: &Change| {
            let what = [Some(&change.name), change.source.as_ref()]
                .into_iter()
                .flatten()
                .map(|text| code(text))
                .collect::<Vec<_>>();
            [signed(change.difference()), change.sides[0].to_string(), change.sides[1].to_string(), what.join("<br>")]
        };
        blocks.push(format!("#### {heading}"));
        blocks.extend(
            table(["Change", "Before", "After", "What"], changes.into_iter().map(row)).into_iter().chain([rest]),
        );
    }
    blocks.extend(warnings(comparison).iter().map(|warning| format!("> {}", escaped(warning))));
    blocks.join("\n\n") + "\n"
}

fn data(comparison: &Comparison) -> String {
    let entry = |change: &Change| {
        json!({
            "name": (!change.name.is_empty()).then_some(&change.name), "source": change.source,
            "before": change.sides[0].bytes as u64, "after": change.sides[1].bytes as u64,
            "change": change.difference() as i64, "verdict": LOOKS[change.direction() as usize].2,
        })
    };
    let groups = comparison
        .groups
        .iter()
        .map(|(key, changes)| (key.name(), changes.iter().take(MOST_ENTRIES).map(entry).collect::<Value>()));
    let cause = |(cause, headline, message)| json!({"cause": cause, "headline": headline, "message": message});
    json::text(json!({
        "schema": 1, "verdict": verdict(comparison), "peak": entry(&comparison.peak), "end": entry(&comparison.end),
        "by": groups.collect::<Value>(), "findings": causes(comparison).into_iter().map(cause).collect::<Value>(),
        "warnings": warnings(comparison),
    }))
}

fn picture(comparison: &Comparison) -> String {
    let (tree, changes) = comparison.tree();
    let look = |change: &Change| {
        (
            LOOKS[change.direction() as usize].1,
            format!("{}, from {} to {}", signed(change.difference()), change.sides[0], change.sides[1]),
        )
    };
    let how = "A box's width is its memory in whichever capture has more, so what has vanished is drawn too. Its colour says how it \
        has changed, and the boxes below it are its parts.";
    svg::draw(&Picture {
        heading: format!("What has changed. {}", view_title(comparison.sides[1], &comparison.selection)),
        paragraphs: vec![verdict(comparison), how.into()],
        legend: LOOKS.iter().map(|&(_, fill, meaning)| (fill, meaning)).collect(),
        looks: changes.iter().map(look).collect(),
        tree,
    })
}
