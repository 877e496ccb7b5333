//! A thread that waits for its account goes on as soon as memattach seems dead. This shows that it is not.

use super::context::{LONGEST_HOLD, RecorderContext};
use crate::probe::channel::Hold;
use rustc_hash::FxHashMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(20);
/// While no thread is held. One that comes to be waits several times as long for the first beat.
const IDLE_PERIOD: Duration = Duration::from_millis(150);

/// Returns when the other end of `stop` is dropped.
pub fn run(context: &RecorderContext, stop: Receiver<()>) {
    crate::sys::prefer_prompt_scheduling();
    let mut held_since = FxHashMap::default();
    loop {
        let follows_exec = context.follows_exec();
        let mut still_held = FxHashMap::default();
        for session in context.sessions().iter() {
            let channel = &session.state.channel;
            for hold in [Hold::End, Hold::CudaOom] {
                if channel.is_holding(hold) {
                    let since = held_since.remove(&(session.key(), hold)).unwrap_or_else(Instant::now);
                    still_held.insert((session.key(), hold), since);
                    if since.elapsed() > LONGEST_HOLD {
                        channel.hold(hold, false);
                    }
                }
                channel.pulse(hold);
            }
            if session.answers_probes {
                channel.follow_exec(follows_exec);
            }
        }
        held_since = still_held;
        let period = if follows_exec || !held_since.is_empty() { PERIOD } else { IDLE_PERIOD };
        if stop.recv_timeout(period) != Err(RecvTimeoutError::Timeout) {
            return;
        }
    }
}
