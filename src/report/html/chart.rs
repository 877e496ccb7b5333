//! What the page's still pictures share: axes with round numbers, and stacked bars.

use crate::analysis::units::bytes;
use crate::report::escape::markup;

/// The room around a plot, for its labels.
const LEFT: f64 = 62.0;
const RIGHT: f64 = 22.0;
pub const TOP: f64 = 22.0;
const BOTTOM: f64 = 20.0;
/// The style sheet has so many colours, and a grey one for the rest.
pub const COLOURS: usize = 8;

const SIZE_UNITS: [(f64, &str); 5] =
    [(1.0, "B"), (1024.0, "KiB"), (1_048_576.0, "MiB"), (1_073_741_824.0, "GiB"), (1_099_511_627_776.0, "TiB")];
/// Each is used from two of it on.
const TIME_UNITS: [(f64, &str); 4] = [(1.0, "ms"), (1000.0, "s"), (60_000.0, "min"), (3_600_000.0, "h")];

/// From zero to `most` or just beyond, in up to `steps` steps of 1, 2 or 5 times a power of ten of the unit.
fn ticks(most: f64, steps: f64, (unit, name): (f64, &str)) -> Vec<(f64, String)> {
    let least_step = most.max(1.0) / unit / steps;
    let power = 10f64.powf(least_step.log10().floor());
    let step =
        [1.0, 2.0, 5.0].map(|factor| factor * power).into_iter().find(|&it| it >= least_step).unwrap_or(10.0 * power);
    let decimals = (-step.log10().floor()).max(0.0) as usize;
    let tick = |index: u32| {
        let value = f64::from(index) * step;
        (value * unit, if index == 0 { "0".into() } else { format!("{value:.decimals$} {name}") })
    };
    (0..=(most.max(1.0) / unit / step).ceil() as u32).map(tick).collect()
}

fn unit_for<'a>(units: &[(f64, &'a str)], most: f64) -> (f64, &'a str) {
    *units.iter().rfind(|(unit, _)| *unit <= most).unwrap_or(&units[0])
}

/// Bytes over time, both from zero.
pub struct Plot {
    width: f64,
    height: f64,
    length_ms: f64,
    sizes: Vec<(f64, String)>,
}

impl Plot {
    pub fn new(width: f64, height: f64, length_ms: f64, most: f64) -> Self {
        let sizes = ticks(most, 5.0, unit_for(&SIZE_UNITS, most));
        Self { width, height, length_ms: length_ms.max(f64::MIN_POSITIVE), sizes }
    }

    pub fn x(&self, time_ms: f64) -> f64 {
        LEFT + (self.width - LEFT - RIGHT) * (time_ms / self.length_ms).clamp(0.0, 1.0)
    }

    pub fn y(&self, size: f64) -> f64 {
        let top = self.sizes.last().map_or(1.0, |(size, _)| *size);
        TOP + (self.height - TOP - BOTTOM) * (1.0 - size / top)
    }

    /// An area that reaches down to zero. Each level lasts until the next one's time.
    pub fn steps(&self, class: &str, levels: impl IntoIterator<Item = (f64, f64)>) -> String {
        let outline: String =
            levels.into_iter().map(|(at, size)| format!("H{:.1}V{:.1}", self.x(at), self.y(size))).collect();
        let (left, right, bottom) = (self.x(0.0), self.x(self.length_ms), self.y(0.0));
        format!("<path class=\"{class}\" d=\"M{left} {bottom}{outline}H{right}V{bottom}Z\"/>")
    }

    /// `shapes` with the axes. `description` is for those who cannot see it.
    pub fn finish(&self, description: &str, shapes: &str) -> String {
        let Self { width, height, length_ms, .. } = *self;
        let mut axes = String::new();
        for (size, text) in &self.sizes {
            let (y, right) = (self.y(*size), self.x(length_ms));
            axes += &format!(
                "<path class=\"grid\" d=\"M{LEFT} {y:.1}H{right}\"/>\
                 <text class=\"tick\" x=\"{}\" y=\"{:.1}\" text-anchor=\"end\">{text}</text>",
                LEFT - 6.0,
                y + 4.0
            );
        }
        let times = ticks(length_ms, width / 90.0, unit_for(&TIME_UNITS, length_ms / 2.0));
        for (at, text) in times.iter().filter(|(at, _)| *at <= length_ms) {
            axes += &format!(
                "<text class=\"tick\" x=\"{:.1}\" y=\"{}\" text-anchor=\"middle\">{text}</text>",
                self.x(*at),
                height - 4.0
            );
        }
        format!(
            "<svg class=\"plot\" width=\"{width}\" viewBox=\"0 0 {width} {height}\" role=\"img\" aria-label=\"{}\">{axes}{shapes}</svg>",
            markup(description)
        )
    }
}

/// The mark in a table for a piece of a bar.
pub fn swatch(colour: usize) -> String {
    format!("<i class=\"swatch colour{}\"></i>", colour.min(COLOURS))
}

/// Each piece has its colour, its name and its size. `whole` bytes would fill the width.
pub fn bar(pieces: &[(usize, String, u64)], whole: u64) -> String {
    let words = |(_, name, size): &(usize, String, u64)| markup(&format!("{name}: {}", bytes(*size as f64)));
    let piece = |it: &(usize, String, u64)| {
        let share = 100.0 * it.2 as f64 / whole.max(1) as f64;
        format!("<i class=\"colour{}\" style=\"width:{share:.2}%\" title=\"{}\"></i>", it.0.min(COLOURS), words(it))
    };
    format!(
        "<div class=\"stacked\" role=\"img\" aria-label=\"{}\">{}</div>",
        pieces.iter().take(COLOURS).map(words).collect::<Vec<_>>().join("; "),
        pieces.iter().map(piece).collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_reach_the_highest_value() {
        let labels =
            |most: f64| Plot::new(100.0, 100.0, 1.0, most).sizes.into_iter().map(|it| it.1).collect::<Vec<_>>();
        assert_eq!(labels(739.0 * 1_048_576.0), ["0", "200 MiB", "400 MiB", "600 MiB", "800 MiB"]);
        assert_eq!(labels(1.3 * 1_073_741_824.0), ["0", "0.5 GiB", "1.0 GiB", "1.5 GiB"]);
        assert_eq!(labels(0.0).first().map(String::as_str), Some("0"));
    }
}
