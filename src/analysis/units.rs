//! Sizes and times as people read them.

/// Three significant digits in binary units.
pub fn bytes(bytes: f64) -> String {
    const UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
    // A sum of nothing is minus zero.
    let (mut value, mut unit) = (bytes + 0.0, 0);
    while value.abs() >= 999.5 && unit + 1 < UNITS.len() {
        (value, unit) = (value / 1024.0, unit + 1);
    }
    let decimals = match value.abs() {
        _ if unit == 0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {}", UNITS[unit])
}

pub fn signed(change: f64) -> String {
    format!("{}{}", if change < 0.0 { "-" } else { "+" }, bytes(change.abs()))
}

pub fn time(milliseconds: u64) -> String {
    let seconds = (milliseconds + 500) / 1000;
    match seconds {
        0..10 => format!("{:.1} s", milliseconds as f64 / 1000.0),
        10..120 => format!("{seconds} s"),
        120..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        _ => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

/// In one unit, for a forecast.
pub fn rough_time(seconds: u64) -> String {
    let (unit, name) = match seconds {
        0..120 => (1, "s"),
        120..7200 => (60, "min"),
        7200..172_800 => (3600, "h"),
        _ => (86_400, "days"),
    };
    format!("{} {name}", seconds.saturating_add(unit / 2) / unit)
}

pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        assert_eq!(
            [0.0, 999.0, 1023.0, 10_240.0, 209_715_200.0].map(bytes),
            ["0 B", "999 B", "1.00 KiB", "10.0 KiB", "200 MiB"]
        );
        assert_eq!([1540, 60_020, 3_700_000].map(time), ["1.5 s", "60 s", "1 h 1 min"]);
        assert_eq!([119, 170, 9000, 200_000].map(rough_time), ["119 s", "3 min", "3 h", "2 days"]);
        assert_eq!(count(1_234_567), "1,234,567");
    }
}
