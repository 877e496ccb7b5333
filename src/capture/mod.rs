//! Drives a recording. Samples pass through three threads, so that nothing slow keeps the target waiting:
//! `sample/` copies stacks, `aggregate/` unwinds and adds them up, and `write/` names their frames and writes.
//! The threads talk through the channels of `messages.rs`.

mod aggregate;
mod allowance;
mod context;
mod doctor;
mod faults;
mod heartbeat;
mod identity;
mod inherited;
mod loaded_modules;
mod lock;
mod messages;
mod options;
mod raw_stacks;
mod requests;
mod sample;
mod session;
mod snapshot;
mod state;
mod tree;
mod watch;
mod write;

pub use aggregate::{Block, HeapTracker};
pub use allowance::Allowance;
pub use doctor::{Check, Health, check_machine, check_process};
pub use identity::{host_name, rank};
pub use options::{Options, Probing, Triggers};
pub use requests::Requests;
pub use session::Session;
pub use snapshot::core_inspection::CoreInspection;
pub use snapshot::inspection::Inspection;
pub use tree::{Observer, Start, record};
pub use watch::late_attach::await_trigger;
pub use write::fetched_names::fetch_names;
