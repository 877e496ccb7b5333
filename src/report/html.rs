//! A page that needs no network and no script.

use super::escape::markup;
use super::svg;
use super::text::{overview, small_print, source};
use crate::analysis::{Analysis, Finding, Selection};

const STYLE: &str = "body{font:16px/1.5 system-ui,sans-serif;margin:2rem auto;max-width:90rem;padding:0 1rem}\
                     code{overflow-wrap:anywhere}article{border-left:4px solid #999;padding-left:1rem}\
                     article.problem{border-color:#c2410c}svg{max-width:100%;height:auto}summary{cursor:pointer}";

pub fn render(analysis: &Analysis, first: &Selection) -> String {
    let paragraph = |text: &String| format!("<p>{}</p>\n", markup(text));
    let mut body = format!("<h1>{}</h1>\n", markup(&analysis.verdict()));
    body.extend(analysis.recording.processes.iter().map(|process| paragraph(&overview(process))));
    body.extend(analysis.warnings.iter().map(paragraph));
    body.extend(analysis.findings.iter().map(|found| finding(analysis, found)));
    let others =
        [Selection::LIVE, Selection::PEAK, Selection::ALLOCATED].into_iter().filter(|other| other.view != first.view);
    for selection in [*first].into_iter().chain(others) {
        let (open, graph) = (if selection == *first { " open" } else { "" }, svg::render(analysis, &selection));
        body += &format!("<details{open}><summary>{}</summary>\n{graph}</details>\n", selection.title());
    }
    body += &paragraph(&small_print(analysis));
    format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><title>memattach</title><style>{STYLE}</style>\n{body}</html>\n"
    )
}

fn finding(analysis: &Analysis, finding: &Finding) -> String {
    let site = &analysis.sites[finding.site];
    format!(
        "<article class=\"{}\"><h2>{}: {}</h2><p><code>{}</code></p><p>{} {}</p><p>Through <code>{}</code></p></article>\n",
        finding.severity.name(),
        finding.kind.name(),
        markup(&analysis.labels[site.frame as usize].text()),
        markup(&source(analysis, site).unwrap_or_default()),
        markup(&finding.message),
        finding.advice,
        markup(&site.calls(analysis, &finding.kind.evidence()).join(" > ")),
    )
}
