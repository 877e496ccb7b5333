//! End-to-end tests: the built command against real programs. `scripts/test` installs what they need.

mod account;
mod allocators;
mod bad_input;
mod cores;
mod doctor;
mod environments;
mod findings;
mod gpu;
mod guest;
mod launching;
mod lifecycle;
mod native_stacks;
mod neighbours;
mod other_allocators;
mod page;
mod page_faults;
mod patients;
mod python_stacks;
mod recordings;
mod seccomp;
mod support;
mod targets;
mod terminal;
mod torture;
mod workflow;
