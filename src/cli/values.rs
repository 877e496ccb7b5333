//! Parsers for the values of options.

use crate::analysis::Memory;
use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(10 * 365 * 86400);

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let bare_seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let parsed = bare_seconds.or_else(|| humantime::parse_duration(text).ok());
    // To humantime, `5M` is five months.
    let is_sane = |duration: &Duration| !duration.is_zero() && *duration <= LONGEST && !text.contains('M');
    parsed.filter(is_sane).ok_or("give a time above zero, such as 60, 90s, 5m or 1h30m")
}

/// A bare letter is the binary unit, as in Docker and Slurm.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim_start().to_ascii_lowercase();
    let factor = match unit.split_at_checked(1) {
        _ if unit.is_empty() || unit == "b" => Some(1.0),
        Some((letter, rest @ ("" | "i" | "ib" | "b"))) => {
            "kmgt".find(letter).map(|power| if rest == "b" { 1000f64 } else { 1024f64 }.powi(power as i32 + 1))
        }
        _ => None,
    };
    let bytes = number.parse::<f64>().ok().zip(factor).map(|(number, factor)| number * factor);
    bytes.filter(|&bytes| bytes < 1e18).map(|bytes| bytes as u64).ok_or("give a size such as 512M, 2GiB or 1.5g")
}

/// As a share of one.
pub fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    number
        .filter(|number| (0.0..1e9).contains(number))
        .map(|number| number / 100.0)
        .ok_or("give a percentage such as 10%")
}

pub fn memory(text: &str) -> Result<Memory, &'static str> {
    match text {
        "host" => Ok(Memory::Host),
        "cuda" => Ok(Memory::Cuda(None)),
        _ => text
            .strip_prefix("cuda:")
            .and_then(|index| index.parse().ok())
            .map(|index| Memory::Cuda(Some(index)))
            .ok_or("give host, cuda or cuda:N"),
    }
}

pub fn pid(text: &str) -> Result<i32, &'static str> {
    text.parse().ok().filter(|&pid| pid > 0).ok_or("give a process ID (`ps` or `pgrep` shows them) or a command")
}

/// It becomes a folder's name.
pub fn tag(text: &str) -> Result<String, &'static str> {
    let is_plain = !matches!(text, "" | "." | "..") && !text.contains(|c: char| c == '/' || c.is_control());
    is_plain.then(|| text.to_owned()).ok_or("give a plain name without slashes, such as baseline")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_documented() {
        assert_eq!(
            ["512M", "2GiB", "1.5g", "4Gi", "2 kB", "7"].map(size),
            [512 << 20, 2 << 30, 3 << 29, 4 << 30, 2000, 7].map(Ok)
        );
        assert!(["", "G", "-1M", "1.2.3k", "5x", "1é", "9999999T"].iter().all(|text| size(text).is_err()));
    }

    #[test]
    fn durations_read_as_documented() {
        let seconds = |text| duration(text).map(|duration| duration.as_secs_f64());
        assert_eq!(
            ["60", "90s", "5m", "1h30m", "0.5", "200ms"].map(seconds),
            [60.0, 90.0, 300.0, 5400.0, 0.5, 0.2].map(Ok)
        );
        assert!(
            ["", "0", "-3", "soon", "nan", "inf", "1e30", "5M", "3 parsecs"].iter().all(|text| duration(text).is_err())
        );
    }
}
