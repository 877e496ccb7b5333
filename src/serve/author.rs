//! Makes the pages that are ordered, within a share of the time and within memattach's allowance of memory.

use super::pages::{Page, Pages};
use crate::analysis::Analysis;
use crate::capture::Allowance;
use crate::common::locked;
use crate::recording::{Event, Process, Recording, Written};
use crate::report::{metrics, pprof};
use nix::time::{ClockId, clock_gettime};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

/// The file grows once a second, and whoever asks that often should see each step.
const SHORTEST_LIFE: Duration = Duration::from_millis(900);
/// A page lasts this many times what it cost, so the two take at most a twentieth of one processor.
const COST_FACTOR: u32 = 40;
/// Reading and analysing a recording is taken to need this many times the size of its file.
const MEMORY_FACTOR: u64 = 32;

#[derive(Clone)]
pub struct Source {
    pub file: Written,
    pub own_packages: Vec<String>,
}

pub struct Author {
    source: Arc<Mutex<Option<Source>>>,
    pages: Arc<Pages>,
    /// From the last reading. It is served on while there is no room for another, so that an alert does not end
    /// just when the limit is near.
    of_job: String,
}

impl Author {
    pub fn new(source: Arc<Mutex<Option<Source>>>, pages: Arc<Pages>) -> Self {
        Self { source, pages, of_job: String::new() }
    }

    pub fn run(mut self, orders: mpsc::Receiver<Page>) {
        for page in orders {
            let (began, spent_before) = (Instant::now(), processor_time(ClockId::CLOCK_THREAD_CPUTIME_ID));
            let body = self.make(page);
            if !Allowance::now().has_room_to_spare() {
                crate::sys::give_back_freed_memory();
            }
            let cost = processor_time(ClockId::CLOCK_THREAD_CPUTIME_ID) - spent_before;
            self.pages.publish(page, body, began + SHORTEST_LIFE.max(cost * COST_FACTOR));
        }
    }

    fn make(&mut self, page: Page) -> Option<Vec<u8>> {
        let source = locked(&self.source).clone();
        let allowance = Allowance::reread();
        let lacks_room = source.as_ref().is_some_and(|source| {
            allowance.is_at_the_limit() || allowance.left() < source.file.size().saturating_mul(MEMORY_FACTOR)
        });
        let recording = source.filter(|_| !lacks_room).and_then(|source| source.read());
        match page {
            Page::Profile => pprof::render_present(&Analysis::new(&present_part(recording?))),
            Page::Metrics => {
                if !lacks_room {
                    let recording = recording.unwrap_or_default();
                    self.of_job = metrics::of_sampling(&recording);
                    self.of_job += &metrics::of_job(&Analysis::new(&present_part(recording)));
                }
                let spent = processor_time(ClockId::CLOCK_PROCESS_CPUTIME_ID);
                Some((metrics::of_memattach(allowance.used, spent, lacks_room) + &self.of_job).into())
            }
        }
    }
}

impl Source {
    /// `None` before its first process.
    fn read(&self) -> Option<Recording> {
        let mut recording = self.file.read().ok()?;
        recording.count_as_own(&self.own_packages);
        Some(recording)
    }
}

/// A worker that has ended holds nothing, and its finding must not stand in for those of the ones that run.
fn present_part(mut recording: Recording) -> Recording {
    let was_killed = |process: &Process| process.events.iter().any(|(_, event)| matches!(event, Event::OomKill(_)));
    recording.processes.retain(|process| process.ending.is_none() || was_killed(process));
    recording
}

fn processor_time(clock: ClockId) -> Duration {
    clock_gettime(clock).map_or(Duration::ZERO, Duration::from)
}
