//! What a capture knows, and its file. Every report is made from this alone.

mod file;
mod history;
mod model;
mod paths;
mod series;

pub use file::{FILE_NAME, Writer, read};
pub use history::*;
pub use model::*;
pub use paths::{is_installed, library_path};
pub use series::Series;
