//! A training job's peak on the page.

use super::chart::Plot;
use super::table::{Cell, folded, paragraph, plain, sizes};
use crate::analysis::{Analysis, LayerRow, TrainingView};
use crate::recording::{StepMoment, Training};
use crate::report::escape::markup;
use crate::report::messages::training::*;

/// The others are in `summary.json`.
const VIEWS_SHOWN: usize = 2;
const WIDTH: f64 = 960.0;
const HEIGHT: f64 = 260.0;
const WIDTH_OF_A_LETTER: f64 = 7.0;

/// It waits behind a click unless it leads the report.
pub fn render(analysis: &Analysis, is_leading: bool) -> String {
    let views: String = analysis.trainings().iter().take(VIEWS_SHOWN).map(|view| describe(analysis, view)).collect();
    if views.is_empty() {
        return views;
    }
    let open = if is_leading { " open" } else { "" };
    format!(
        "<details id=\"training\" class=\"part\"{open}><summary><h2>What the training's memory is made of</h2></summary>{views}</details>"
    )
}

fn describe(analysis: &Analysis, view: &TrainingView) -> String {
    let training = view.training;
    let total = training.peak.total();
    let by_purpose = purposes(training).into_iter().filter(|it| it.bytes > 0);
    let by_purpose = by_purpose.map(|it| (it.bytes, vec![it.name.into(), it.meaning.into()]));
    let mut parts = vec![
        paragraph("", &headline(training)),
        paragraph("help", &source(analysis, view)),
        chart(training).unwrap_or_default(),
        sizes("training", total, &["Purpose", "Which are"], by_purpose),
    ];
    let savings = training.savings();
    if !savings.is_empty() {
        parts.push("<h3>What would lower the peak</h3>".into());
        let rows = savings.iter().map(|it| (it.bytes as u64, vec![format!("{}.", remedy(it).1).into()]));
        parts.push(sizes("savings", total, &["Change"], rows));
        parts.push(paragraph("help", SAVINGS_HELP));
    }
    parts.extend(larger_batch(view).map(|sentence| paragraph("", &sentence)));
    parts.push(folded("By module, each with all that is in it", training.layers.len().min(1), || layers(training)));
    parts.extend(caveats(training).into_iter().map(|caveat| paragraph("help", caveat)));
    parts.concat()
}

fn layers(training: &Training) -> String {
    let row = |row: LayerRow| {
        let name = format!("<span style=\"padding-left:{}em\">{}</span>", row.depth, markup(&layer_name(&row)));
        vec![Cell::Size(row.parameters), Cell::Size(row.activations), Cell::Markup(name)]
    };
    let rows: Vec<_> = training.layer_rows().into_iter().map(row).collect();
    plain("layers", &["Parameters", "Activations", "Module"], &rows)
}

/// The step over time, stacked by purpose, under a band for each phase.
fn chart(training: &Training) -> Option<String> {
    let at_ms = |moment: &StepMoment| moment.time_us as f64 / 1000.0;
    // The last moment needs some width too.
    let length_ms = 1.03 * at_ms(training.step.last()?);
    let highest = training.step.iter().map(|moment| moment.bytes.total()).max()?;
    let plot = Plot::new(WIDTH, HEIGHT, length_ms, highest as f64);

    let mut shapes = String::new();
    let starts: Vec<&StepMoment> = training.phases().map(|run| &run[0]).collect();
    for (index, start) in starts.iter().enumerate() {
        let (left, name) = (plot.x(at_ms(start)), phase_names(start.phase).0);
        let width = plot.x(starts.get(index + 1).map_or(length_ms, |next| at_ms(next))) - left;
        shapes += &format!(
            "<rect class=\"phase{}\" x=\"{left:.1}\" width=\"{width:.1}\" height=\"{}\"><title>{name}</title></rect>",
            index % 2,
            plot.y(0.0)
        );
        if width > WIDTH_OF_A_LETTER * (name.len() + 1) as f64 {
            shapes += &format!("<text x=\"{:.1}\" y=\"15\">{name}</text>", left + 4.0);
        }
    }
    let mut legend = String::new();
    // Each area reaches down to zero, and the lower ones are drawn over it.
    for (index, PurposeText { key, name, .. }) in purposes(training).into_iter().enumerate().rev() {
        let top = |moment: &StepMoment| moment.bytes.named()[..=index].iter().map(|(_, size)| *size as f64).sum();
        shapes += &plot.steps(&format!("purpose {key}"), training.step.iter().map(|it| (at_ms(it), top(it))));
        legend += &format!("<li><i class=\"purpose {key}\"></i>{name}</li>");
    }
    Some(format!(
        "{}<ul class=\"legend\">{legend}</ul>",
        plot.finish("The step's tensors over time, by purpose", &shapes)
    ))
}
