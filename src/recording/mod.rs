//! What a capture knows, and its file. Every report is made from this alone.

mod file;
mod model;
mod series;

pub use file::{FILE_NAME, Writer, read};
pub use model::*;
