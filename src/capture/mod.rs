//! Drives a recording. Three threads form a line, so that nothing slow ever keeps the target waiting:
//! the sampler copies stacks, the ledger unwinds and adds up, and the scribe names frames and writes.

mod attendants;
mod books;
mod events;
mod governor;
mod ledger;
mod mappings;
mod sampler;
mod scene;
mod scribe;
mod session;
mod sources;
mod stack_copy;
mod stacks;
mod weigher;

pub use session::{Observer, Session};
