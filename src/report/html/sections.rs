//! The table of sections on the page.

use super::table::sizes;
use crate::analysis::Analysis;
use crate::analysis::units::count;
use crate::report::messages::sections::{HEADING, rows};

const ROWS_SHOWN: usize = 15;

pub fn render(analysis: &Analysis) -> String {
    let (rows, others) = rows(analysis, ROWS_SHOWN);
    let Some(highest) = rows.iter().map(|(peak, _)| peak.bytes as u64).max() else { return String::new() };
    let rest = if others > 0 { format!("There are {} more. ", count(others)) } else { String::new() };
    format!(
        "<section id=\"sections\"><h2>{HEADING}</h2>{}<p class=\"help\">{rest}\
         <code>memattach report --section NAME</code> makes a report of one.</p></section>",
        sizes(
            "sections",
            highest,
            &["Range", "Section"],
            rows.into_iter().map(|(peak, text)| (peak.bytes as u64, vec![peak.range().into(), text.into()]))
        )
    )
}
