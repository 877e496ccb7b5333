//! Tables of sizes, which `tables.js` makes sortable, and other small pieces of markup.

use crate::analysis::units::{bytes, count};
use crate::report::escape::markup;

pub const ROWS_SHOWN: usize = 200;

pub enum Cell {
    Text(String),
    Count(u64),
    Size(u64),
    Percent(f64),
    Markup(String),
}

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::Text(text.into())
    }
}

impl Cell {
    fn is_number(&self) -> bool {
        matches!(self, Self::Count(_) | Self::Size(_) | Self::Percent(_))
    }

    fn render(&self) -> String {
        let number = |value: u64, text: String| format!("<td class=\"amount\" data-value=\"{value}\">{text}</td>");
        match self {
            Self::Text(text) => format!("<td>{}</td>", markup(text)),
            Self::Markup(content) => format!("<td>{content}</td>"),
            Self::Percent(share) => {
                format!(
                    "<td class=\"amount bar\" data-value=\"{share:.4}\" style=\"--share:{share:.1}%\">{share:.1}%</td>"
                )
            }
            &Self::Count(value) => number(value, count(value)),
            &Self::Size(value) => number(value, bytes(value as f64)),
        }
    }
}

/// `name` tells it from the page's other tables. A column without any text is left out.
pub fn plain(name: &str, headings: &[&str], rows: &[Vec<Cell>]) -> String {
    let Some(first) = rows.first() else { return String::new() };
    let is_blank = |cell: &Cell| matches!(cell, Cell::Text(text) if text.is_empty());
    let columns: Vec<usize> =
        (0..headings.len()).filter(|&column| !rows.iter().all(|row| is_blank(&row[column]))).collect();
    let heading = |&column: &usize| {
        let class = if first[column].is_number() { " class=\"amount\"" } else { "" };
        format!("<th scope=\"col\"{class}><button type=\"button\">{}</button></th>", headings[column])
    };
    let row =
        |cells: &Vec<Cell>| format!("<tr>{}</tr>", columns.iter().map(|&it| cells[it].render()).collect::<String>());
    format!(
        "<table class=\"sizes\" data-name=\"{name}\"><thead><tr>{}</tr></thead><tbody>{}</tbody></table>",
        columns.iter().map(heading).collect::<String>(),
        rows.iter().map(row).collect::<String>()
    )
}

/// Each row is a size, which gets a bar as a share of `whole`, and the cells under `headings`.
pub fn sizes(name: &str, whole: u64, headings: &[&str], rows: impl IntoIterator<Item = (u64, Vec<Cell>)>) -> String {
    let row = |(size, cells): (u64, Vec<Cell>)| {
        let share = Cell::Percent(100.0 * size as f64 / whole.max(1) as f64);
        [Cell::Size(size), share].into_iter().chain(cells).collect()
    };
    let rows: Vec<_> = rows.into_iter().take(ROWS_SHOWN).map(row).collect();
    plain(name, &[&["Size", "Share"], headings].concat(), &rows)
}

/// Behind a click, or left out if it has no rows.
pub fn folded(title: &str, length: usize, content: impl FnOnce() -> String) -> String {
    let cut = if length > ROWS_SHOWN {
        format!(", the largest {ROWS_SHOWN} of {}", count(length as u64))
    } else {
        String::new()
    };
    if length == 0 { String::new() } else { format!("<details><summary>{title}{cut}</summary>{}</details>", content()) }
}

pub fn paragraph(class: &str, text: &str) -> String {
    format!("<p class=\"{class}\">{}</p>", markup(text))
}
