//! What the job's cgroup is charged for, on the page.

use super::chart;
use super::table::{Cell, paragraph, sizes};
use crate::analysis::Analysis;
use crate::report::messages::cgroup::{heading, part_names, working_set, worth_showing};

pub fn render(analysis: &Analysis) -> String {
    let Some(usage) = worth_showing(analysis) else { return String::new() };
    let parts = usage.parts().into_iter().enumerate().filter(|(_, (_, size))| *size > 0);
    let pieces: Vec<_> = parts.map(|(colour, (part, size))| (colour, part_names(part).1.to_owned(), size)).collect();
    let rows = pieces.iter().map(|(colour, name, size)| (*size, vec![Cell::Markup(chart::swatch(*colour) + name)]));
    format!(
        "<section id=\"cgroup\"><h2>What its container is charged for</h2>{}{}{}{}</section>",
        paragraph("total", &format!("{}. {}", heading(usage), working_set(usage))),
        chart::bar(&pieces, usage.total),
        sizes("cgroup", usage.total, &["Part"], rows),
        paragraph("help", &format!("That is the cgroup {}.", usage.name))
    )
}
