//! The cards at the top of the page. They need no script.

use crate::analysis::{Analysis, Finding, Role, Severity, Shown, Site, View};
use crate::report::escape::markup;
use crate::report::text::source;
use clap::ValueEnum;

/// Notes beyond this many cards wait behind a click.
const CARDS_SHOWN: usize = 3;

pub fn render(analysis: &Analysis) -> String {
    let problems = analysis.findings.iter().filter(|finding| finding.severity == Severity::Problem).count();
    let (shown, rest) = analysis.findings.split_at(problems.max(CARDS_SHOWN).min(analysis.findings.len()));
    let cards = |findings: &[Finding]| findings.iter().map(|finding| card(analysis, finding)).collect::<String>();
    match rest.len() {
        0 => cards(shown),
        more => format!("{}<details><summary>More notes ({more})</summary>{}</details>", cards(shown), cards(rest)),
    }
}

fn card(analysis: &Analysis, finding: &Finding) -> String {
    let site = &analysis.sites[finding.site];
    let label = &analysis.labels[site.frame as usize];
    format!(
        "<article class=\"finding {severity}\"><header><span class=\"badge\">{severity}: {kind}</span>\
         <h2>{name} <span class=\"place\">{place}</span></h2><b class=\"size\">{amount} <small>{measure}</small></b></header>\
         {source}<p>{message}</p><p><b>What to do.</b> {advice}</p>\
         <details><summary>Evidence</summary>{evidence}</details></article>",
        severity = finding.severity.name(),
        kind = finding.kind.name(),
        name = markup(&label.name),
        place = markup(&label.place),
        amount = finding.amount,
        measure = finding.kind.evidence().measure_name(),
        source = source(analysis, site).map_or(String::new(), |text| format!("<pre>{}</pre>", markup(&text))),
        message = markup(&finding.message),
        advice = markup(finding.advice),
        evidence = stack(analysis, finding, site),
    )
}

fn stack(analysis: &Analysis, finding: &Finding, site: &Site) -> String {
    let selection = finding.kind.evidence();
    let step = |shown: Shown| {
        let label = analysis.label(shown);
        let text = match shown {
            Shown::Frame(frame) if label.role == Role::User => {
                analysis.recording.frames[frame as usize].source.as_deref()
            }
            _ => None,
        };
        format!(
            "<li><i class=\"role{}\"></i>{} <span class=\"place\">{}</span> <code>{}</code></li>",
            label.role as usize,
            markup(&label.name),
            markup(&label.place),
            markup(text.unwrap_or_default())
        )
    };
    let steps: String = analysis.fold(&site.main_stack(analysis.recording, &selection)).into_iter().map(step).collect();
    let label = &analysis.labels[site.frame as usize];
    let sought: String = label.text().bytes().map(|byte| format!("%{byte:02x}")).collect();
    format!(
        "<p>The calls that allocated most of it, outermost first:</p><ol class=\"stack\">{steps}</ol>\
         <p><a class=\"to-flame\" href=\"#view={}&amp;measure={}&amp;search={sought}\">Show it in the flame graph</a></p>",
        view_name(selection.view),
        selection.measure_name(),
    )
}

pub fn view_name(view: View) -> String {
    view.to_possible_value().map_or(String::new(), |value| value.get_name().into())
}
