//! The whole graph with its names, for `--save-heap`.
//!
//! `naming.rs` reads all that is still needed from the target, and `object_graph.rs` keeps it in the graph's own
//! arrays. So `heapsnapshot.rs` can write the file when the target has been let go, and needs no copy of the graph.

mod heapsnapshot;
mod links;
mod names;
mod naming;
mod node_ids;
mod object_graph;

pub use heapsnapshot::write_heapsnapshot;
pub use object_graph::ObjectGraph;
