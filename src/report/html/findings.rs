//! The cards at the top of the page.

use super::evidence;
use super::subject::Scope;
use crate::analysis::Finding;
use crate::report::escape::markup;
use crate::report::messages::findings;
use crate::report::messages::names::source;

/// Notes beyond this many cards wait behind a click, and so do all notes beside a problem.
const NOTES_SHOWN: usize = 2;

pub fn render(scope: &Scope) -> String {
    let findings = &scope.analysis.findings;
    let problems = findings.iter().filter(|finding| finding.is_problem()).count();
    let mut cards: Vec<_> =
        findings.iter().enumerate().map(|(rank, finding)| card(scope, finding, rank == 0)).collect();
    let rest = cards.split_off(if problems > 0 { problems } else { NOTES_SHOWN.min(cards.len()) });
    match rest.len() {
        0 => cards.concat(),
        more => format!("{}<details><summary>More notes ({more})</summary>{}</details>", cards.concat(), rest.concat()),
    }
}

/// The first card shows its picture at once.
fn card(scope: &Scope, finding: &Finding, is_first: bool) -> String {
    let analysis = scope.analysis;
    let title = findings::title(analysis, finding);
    let text = findings::describe(analysis, finding);
    let picture = evidence::picture(analysis, finding);
    let (shown, folded) = if is_first { (picture, String::new()) } else { (String::new(), picture) };
    let facts: String = text.facts.iter().map(|fact| format!("<p>{}</p>", markup(fact))).collect();
    let mut details = folded + &facts + &evidence::stack(analysis, finding);
    if !details.is_empty() {
        details = format!(
            "<details><summary>{}</summary>{details}</details>",
            if shown.is_empty() { "Evidence" } else { "More evidence" }
        );
    }
    format!(
        "<article class=\"finding {severity}\"><header><span class=\"badge\">{severity}: {kind}</span>\
         <h2>{name} <span class=\"place\">{place}</span></h2><b class=\"size\">{amount} <small>{measure}{together}</small></b></header>\
         {source}<p>{message}</p><p><b>What to do:</b> {advice}</p>{shown}<p class=\"links\">{links}</p>{details}</article>",
        severity = finding.severity.name(),
        kind = findings::subject(finding),
        name = markup(&title.name),
        place = markup(&title.place),
        amount = finding.amount,
        measure = findings::measure(analysis, finding),
        together = finding
            .elsewhere
            .filter(|others| others.amount.is_some())
            .map_or(String::new(), |others| format!(" in all {}", others.processes + 1)),
        source = finding
            .site
            .and_then(|site| source(analysis, &analysis.sites[site]))
            .map_or(String::new(), |text| format!("<pre>{}</pre>", markup(&text))),
        message = markup(&text.message),
        advice = markup(&text.advice),
        links = evidence::links(scope, finding),
    )
}
