//! Hardware watchpoints. The kernel takes a sample after each write to a word, and the thread goes on.

use super::event::{PerfEvent, PerfRing, attributes};
use perf_event_open_sys::bindings as perf;
use std::io;

/// Room for 31 samples.
const RING_BYTES: u64 = 512 << 10;

/// Sees the writes of one thread.
pub struct Watchpoint {
    pub ring: PerfRing,
}

fn watching(address: u64) -> perf::perf_event_attr {
    let mut attributes = attributes(perf::PERF_TYPE_BREAKPOINT);
    attributes.bp_type = perf::HW_BREAKPOINT_W;
    attributes.__bindgen_anon_3.bp_addr = address;
    attributes.__bindgen_anon_4.bp_len = perf::HW_BREAKPOINT_LEN_8.into();
    attributes
}

impl Watchpoint {
    pub fn open(tid: i32, address: u64) -> io::Result<Self> {
        if let Some(reason) = crate::arch::WATCHPOINT_REFUSAL {
            return Err(io::Error::new(io::ErrorKind::Unsupported, reason));
        }
        Ok(Self { ring: PerfRing::of(PerfEvent::open(watching(address), tid, None)?, RING_BYTES)? })
    }

    /// Far quicker than opening another.
    pub fn move_to(&self, address: u64) -> io::Result<()> {
        self.ring.owner.modify(watching(address))
    }

    pub fn disable(&self) {
        self.ring.owner.disable();
    }
}
