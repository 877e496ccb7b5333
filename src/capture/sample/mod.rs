//! Answers the probes. Threads of the target wait for this, so it only copies.

pub mod address_classifier;
mod backward_caller;
pub mod batch_builder;
mod burst;
pub mod clock;
mod device_sampler;
pub mod events;
mod filling_blocks;
pub mod intervals;
mod loss_search;
mod mappings;
mod marks;
mod open_sections;
pub mod pool;
mod queueing;
pub mod sampler;
pub mod stack_copy;
mod step_sampler;
mod training_calls;
pub mod waiters;
mod watchpoints;
