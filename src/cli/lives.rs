//! Waits for a job that `watch` follows to start, or to start again.

use super::attach::{Arguments, Plan};
use super::terminal::tell;
use crate::analysis::units::time;
use crate::common::cause;
use crate::remote::procfs::live_thread::live_folder;
use anyhow::{Result, ensure};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// Kubernetes waits for up to five minutes before it restarts a container.
const LONGEST_WAIT: Duration = Duration::from_secs(6 * 60);
/// The pauses between two looks are a tenth of the wait so far, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Lives<'a> {
    arguments: &'a Arguments,
    interrupted: &'a AtomicBool,
    waits_for_ever: bool,
    began: Instant,
    restarts: u64,
}

impl<'a> Lives<'a> {
    pub fn new(arguments: &'a Arguments, interrupted: &'a AtomicBool, waits_for_ever: bool) -> Self {
        Self { arguments, interrupted, waits_for_ever, began: Instant::now(), restarts: 0 }
    }

    pub fn await_first(&mut self) -> Result<Option<Plan>> {
        ensure!(self.arguments.process.is_given(), "nothing to follow\nGive --name, --container or --cgroup.");
        self.await_life()
    }

    /// `None` if it is time to end.
    pub fn await_restart(&mut self) -> Result<Option<Plan>> {
        if self.is_over() {
            return Ok(None);
        }
        self.restarts += 1;
        let length =
            if self.waits_for_ever { String::new() } else { format!(" for {}", time(LONGEST_WAIT.as_millis() as u64)) };
        tell(&format!("The job has ended. Waiting{length} for it to start again; Ctrl-C ends that."));
        self.await_life()
    }

    fn time_left(&self) -> Option<Duration> {
        self.arguments.duration.map(|duration| duration.saturating_sub(self.began.elapsed()))
    }

    fn is_over(&self) -> bool {
        self.interrupted.load(SeqCst) || self.time_left() == Some(Duration::ZERO)
    }

    fn await_life(&self) -> Result<Option<Plan>> {
        let (since, mut last_reason) = (Instant::now(), String::new());
        while !self.is_over() && (self.waits_for_ever || since.elapsed() < LONGEST_WAIT) {
            match self.arguments.choose() {
                Ok(choice) => {
                    let pid = choice.pid;
                    match self.arguments.plan(choice, self.restarts) {
                        Ok(mut plan) => {
                            plan.options.duration = self.time_left();
                            return Ok(Some(plan));
                        }
                        Err(error) if live_folder(pid).is_some() => return Err(error),
                        // It has ended again meanwhile.
                        Err(_) => {}
                    }
                }
                Err(error) if cause(&error) != last_reason => {
                    last_reason = cause(&error);
                    tell(&format!("Waiting, because {last_reason}."));
                }
                Err(_) => {}
            }
            std::thread::sleep((since.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
        Ok(None)
    }
}
