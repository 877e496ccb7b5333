//! A finding's evidence: its curve, the references that keep its memory, its stack, and links to the graphs.

use super::chart::{Plot, TOP};
use super::subject::{Scope, view_name};
use crate::analysis::findings::Detail;
use crate::analysis::units::{bytes, count, time};
use crate::analysis::{Analysis, Finding, HolderEvidence, Label, Plotted, Role};
use crate::recording::Origin;
use crate::report::escape::markup;

const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 160.0;

pub fn picture(analysis: &Analysis, finding: &Finding) -> String {
    let chain = finding.holder.as_ref().map(|holder| chain(holder, finding.is_problem()));
    match curve(analysis, finding).into_iter().chain(chain).collect::<String>() {
        figures if figures.is_empty() => figures,
        figures => format!("<div class=\"picture\">{figures}</div>"),
    }
}

/// The moment that the finding turns on, and what happened then.
fn moment(finding: &Finding) -> Option<(u64, String)> {
    Some(match (&finding.detail, finding.rise) {
        (Detail::Spike(spike), _) => (spike.at_ms, format!("the peak, at {}", time(spike.at_ms))),
        (&Detail::FailedAllocation { at_ms, .. }, _) => (at_ms, format!("failed at {}", time(at_ms))),
        (Detail::DeviceOom(oom), _) => (oom.at_ms, format!("failed at {}", time(oom.at_ms))),
        (_, Some(rise)) if rise.since_ms == 0 => (0, "rising from the start".into()),
        (_, Some(rise)) => (rise.since_ms, format!("rising from {}", time(rise.since_ms))),
        _ => return None,
    })
}

fn curve(analysis: &Analysis, finding: &Finding) -> Option<String> {
    let curve = analysis.curve_of(finding)?;
    let caption = match curve.plotted {
        Plotted::Lines if matches!(&finding.detail, Detail::Leak(leak) if leak.sites.len() > 1) => {
            "What its lines held"
        }
        Plotted::Lines => "What the line held",
        Plotted::Holder => "The holder's size in each snapshot",
        Plotted::Total if finding.device.is_some() => "Allocated on the GPU",
        Plotted::Total => "The process's memory (RSS)",
        Plotted::Copies => "Shared pages that it has copied",
        Plotted::Files => "Mapped files, above their first reading",
        Plotted::SharedMemory => "Shared memory, above its first reading",
    };
    let most = curve.points.iter().map(|&(_, size)| size).fold(0.0, f64::max);
    let elapsed_ms = analysis.recording.processes[finding.process].progress.elapsed_ms as f64;
    let plot = Plot::new(WIDTH, HEIGHT, curve.points.last()?.0.max(elapsed_ms), most);
    let places = || curve.points.iter().map(|&(at, size)| (plot.x(at), plot.y(size)));
    let points: String = places().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
    let mut shapes = format!("<polyline class=\"curve\" points=\"{points}\"/>");
    if curve.plotted == Plotted::Holder {
        shapes.extend(places().map(|(x, y)| format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3\"/>")));
    }
    let mut description = format!("{caption}, up to {}", bytes(most));
    if let Some((at_ms, text)) = moment(finding) {
        let x = plot.x(at_ms as f64);
        let anchor = if x > WIDTH / 2.0 { "end" } else { "start" };
        shapes += &format!(
            "<path class=\"moment\" d=\"M{x:.1} {}V{:.1}\"/><text class=\"moment\" x=\"{x:.1}\" y=\"12\" text-anchor=\"{anchor}\">{text}</text>",
            TOP - 6.0,
            plot.y(0.0)
        );
        description += &format!("; {text}");
    }
    Some(format!("<figure><figcaption>{caption}</figcaption>{}</figure>", plot.finish(&description, &shapes)))
}

fn chain(holder: &HolderEvidence, is_problem: bool) -> String {
    let remark = match holder.origin {
        origin if origin.is_lost() || origin == Origin::Garbage => "nothing leads here",
        _ if is_problem => "this link keeps it",
        _ => "it is held here",
    };
    let item = |class: &str, name: &str, kind: &str, size: u64, remark: &str| {
        let remark = if remark.is_empty() { String::new() } else { format!(" <em>{remark}</em>") };
        format!(
            "<li class=\"{class}\"><span><code>{}</code> <span class=\"place\">{}</span>{remark}</span><b>{}</b></li>",
            markup(name),
            markup(kind),
            bytes(size as f64)
        )
    };
    let mut items = String::new();
    for (index, link) in holder.chain.iter().enumerate() {
        let (class, remark) = if index + 1 == holder.chain.len() { ("guilty", remark) } else { ("link", "") };
        items += &item(class, &link.step, &link.type_name, link.bytes, remark);
    }
    for part in &holder.parts {
        let number = part.count.map_or(String::new(), |number| format!("× {}", count(number)));
        items += &item("pile", &part.name, &number, part.bytes, "");
    }
    format!("<figure><figcaption>What keeps it alive</figcaption><ol class=\"chain\">{items}</ol></figure>")
}

/// One frame of a stack.
pub fn step(label: &Label, source: Option<&str>) -> String {
    let [name, place, source] =
        [&label.name, &label.place, source.filter(|_| label.role == Role::User).unwrap_or_default()].map(markup);
    format!(
        "<li><i class=\"role{}\"></i>{name} <span class=\"place\">{place}</span> <code>{source}</code></li>",
        label.role as usize
    )
}

pub fn stack(analysis: &Analysis, finding: &Finding) -> String {
    let frames = analysis.fold(&analysis.frames_of(finding));
    let steps: String = frames.into_iter().map(|shown| step(&analysis.label(shown), analysis.source(shown))).collect();
    if steps.is_empty() {
        return steps;
    }
    let what = if finding.is_failed_request() { "made the request" } else { "allocated most of it" };
    format!("<p>The calls that {what}, outermost first:</p><ol class=\"stack\">{steps}</ol>")
}

pub fn links(scope: &Scope, finding: &Finding) -> String {
    let subject = scope.subject.of_finding(finding);
    if !scope.subjects.contains(&subject) {
        return String::new();
    }
    let mut links = Vec::new();
    if let Some(holder) = &finding.holder {
        links.push(scope.link(subject, "holders", &[("holder", &holder.path)], "Explore its holder"));
    }
    if finding.is_failed_request() && !scope.analysis.frames_of(finding).is_empty() {
        links.push(scope.link(subject, "flame", &[("view", "failed")], "Show the failed call in the flame graph"));
    } else if let Some(site) = finding.site {
        let (view, line) = (view_name(finding.selection.view), scope.analysis.site_label(site).text());
        let choices = [("view", &*view), ("measure", finding.selection.measure_name()), ("search", &line)];
        links.push(scope.link(subject, "flame", &choices, "Show it in the flame graph"));
    }
    if matches!(finding.detail, Detail::Cgroup(_)) {
        links.push(scope.link(scope.subject, "cgroup", &[], "See what the cgroup is charged for"));
    }
    if links.is_empty() || matches!(finding.detail, Detail::DeviceOom(_) | Detail::Retained(_)) {
        links.push(scope.link(subject, "account", &[], "See where the memory is"));
    }
    links.concat()
}
