//! Drives a recording. Three threads form a line, so that nothing slow ever keeps the target waiting:
//! the sampler copies stacks, the ledger unwinds and adds up, and the scribe names frames and writes.

mod arrivals;
mod attendants;
mod books;
mod checkup;
mod events;
mod fault_polling;
mod faults;
mod governor;
mod journal;
mod ledger;
mod mappings;
mod sampler;
mod scene;
mod scribe;
mod session;
mod sources;
mod stack_copy;
mod stacks;
mod territory;
mod weigher;

pub use checkup::{Check, Health, check_machine, check_process};
pub use session::{Observer, Options, Probing, Session};
