//! Gives frames their names, and puts what all sessions deliver into one recording.

pub mod fetched_names;
mod fileless;
pub mod record_writer;
pub mod sender;
mod source_text;
pub mod sources;
