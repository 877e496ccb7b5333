//! End-to-end tests: the built command against real programs. `scripts/test` installs what they need.

mod allocators;
mod bad_input;
mod findings;
mod lifecycle;
mod native_stacks;
mod python_stacks;
mod recordings;
mod support;
