//! The progress line on standard error.

use super::terminal::tell;
use crate::analysis::units::{bytes, count, time};
use crate::capture::Observer;
use crate::recording::{Identity, Progress};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

/// Where the line cannot be redrawn, it is repeated this often at first, and more rarely later.
const FIRST_LOG_MS: u64 = 5000;
const CLEAR_LINE: &str = "\r\x1b[K";

pub struct ProgressLine {
    duration: Option<Duration>,
    redraws: bool,
    next_log_ms: u64,
}

impl ProgressLine {
    pub fn new(duration: Option<Duration>) -> Self {
        let redraws = io::stderr().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb");
        Self { duration, redraws, next_log_ms: FIRST_LOG_MS }
    }
}

impl Observer for ProgressLine {
    fn started(&mut self, identity: &Identity) {
        let until = match self.duration {
            Some(duration) => format!("for {}. Ctrl-C ends it early", time(duration.as_millis() as u64)),
            None => "until it exits. Ctrl-C ends it".into(),
        };
        tell(&format!("Recording {} (pid {}) {until} and writes the reports.", identity.title(), identity.pid));
    }

    fn progressed(&mut self, progress: &Progress, others: &[u64]) {
        let clock = match self.duration {
            Some(duration) => {
                format!("{} left", time((duration.as_millis() as u64).saturating_sub(progress.elapsed_ms)))
            }
            None => format!("{} so far", time(progress.elapsed_ms)),
        };
        let children = match (others.len(), bytes(others.iter().max().map_or(0.0, |&most| most as f64))) {
            (0, _) => String::new(),
            (1, rss) => format!(" (its child: {rss})"),
            (number, rss) => format!(" ({number} children: up to {rss})"),
        };
        let (rss, samples) = (bytes(progress.rss_end as f64), count(progress.samples));
        let line = format!("{clock}, RSS {rss}{children}, {samples} samples");
        if self.redraws {
            let _ = write!(io::stderr(), "{CLEAR_LINE}{line}");
        } else if progress.elapsed_ms >= self.next_log_ms {
            self.next_log_ms += FIRST_LOG_MS.max(self.next_log_ms / 4);
            tell(&line);
        }
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        if self.redraws {
            let _ = write!(io::stderr(), "{CLEAR_LINE}");
        }
    }
}
