//! Formats that other tools read.

pub mod folded;
pub mod metrics;
pub mod pprof;
pub mod speedscope;
pub mod trace;
