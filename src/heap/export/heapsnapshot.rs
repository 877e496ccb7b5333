//! Writes V8's heap snapshot, which Chrome's DevTools open: JSON with two flat arrays of numbers, and the names.

use super::names::NameId;
use super::node_ids::NodeIds;
use super::object_graph::{EdgeName, Node, NodeKind, ObjectGraph, Vertex};
use serde_json::json;
use std::io::{self, Write};

const NODE_FIELDS: [&str; 6] = ["type", "name", "id", "self_size", "edge_count", "detachedness"];
/// Both lists are V8's own, since some readers go by the places in them.
const NODE_TYPES: [&str; 10] =
    ["hidden", "array", "string", "object", "code", "closure", "regexp", "number", "native", "synthetic"];
const EDGE_TYPES: [&str; 7] = ["context", "element", "property", "internal", "hidden", "shortcut", "weak"];
const OBJECT: u8 = 3;
const NATIVE: u8 = 8;
const SYNTHETIC: u8 = 9;
const ELEMENT: u8 = 1;
const PROPERTY: u8 = 2;
const INTERNAL: u8 = 3;
const WEAK: u8 = 6;
/// Readers keep each number in 32 bits. So a larger node is cut into pieces, which come after all other nodes.
const LARGEST_PIECE: u64 = u32::MAX as u64;

/// `out` gets many small writes.
pub fn write_heapsnapshot(mut graph: ObjectGraph, out: &mut impl Write) -> io::Result<()> {
    let [pointer, entry, rest] = ["[pointer]", "[*]", "[continued]"].map(|name| graph.names.add(name));
    let mut snapshot = Snapshot { graph: &graph, pointer, entry, rest, whole_nodes: 0, edges: 0, pieces: Vec::new() };
    snapshot.count();
    write!(out, "{{\"snapshot\":{},\n\"nodes\":[", snapshot.header())?;
    snapshot.write_nodes(out)?;
    out.write_all(b"],\n\"edges\":[")?;
    snapshot.write_edges(out)?;
    out.write_all(
        b"],\n\"trace_function_infos\":[],\n\"trace_tree\":[],\n\"samples\":[],\n\"locations\":[],\n\"strings\":",
    )?;
    serde_json::to_writer(&mut *out, &graph.names.list())?;
    out.write_all(b"}\n")
}

struct Snapshot<'g> {
    graph: &'g ObjectGraph,
    /// The names of the edges that the graph has none for.
    pointer: NameId,
    entry: NameId,
    rest: NameId,
    whole_nodes: usize,
    edges: usize,
    /// What is left of the large nodes, in their order.
    pieces: Vec<Node>,
}

/// How many nodes it needs beside its own.
fn further_pieces(node: &Node) -> u64 {
    node.bytes.saturating_sub(1) / LARGEST_PIECE
}

impl Snapshot<'_> {
    fn count(&mut self) {
        for node in self.graph.nodes() {
            self.whole_nodes += 1;
            self.edges += self.edge_count(&node);
            self.pieces.extend((1..=further_pieces(&node)).map(|number| Node {
                bytes: node.bytes - number * LARGEST_PIECE,
                identity: node.identity.wrapping_add(number),
                ..node
            }));
        }
    }

    fn edge_count(&self, node: &Node) -> usize {
        let mut count = further_pieces(node) as usize;
        self.graph.each_edge(node.vertex, &mut |_| count += 1);
        count
    }

    fn header(&self) -> serde_json::Value {
        json!({
            "meta": {
                "node_fields": NODE_FIELDS,
                "node_types": [NODE_TYPES, "string", "number", "number", "number", "number"],
                "edge_fields": ["type", "name_or_index", "to_node"],
                "edge_types": [EDGE_TYPES, "string_or_number", "node"],
                "trace_function_info_fields": ["function_id", "name", "script_name", "script_id", "line", "column"],
                "trace_node_fields": ["id", "function_info_index", "count", "size", "children"],
                "sample_fields": ["timestamp_us", "last_assigned_id"],
                "location_fields": ["object_index", "script_id", "line", "column"],
            },
            "node_count": self.whole_nodes + self.pieces.len(),
            "edge_count": self.edges,
            "trace_function_count": 0,
        })
    }

    fn write_nodes(&self, out: &mut impl Write) -> io::Result<()> {
        let identities = self.graph.nodes().map(|node| node.identity).chain(self.pieces.iter().map(|it| it.identity));
        let mut ids = NodeIds::new(identities, self.whole_nodes + self.pieces.len());
        let mut separator = "";
        let mut write_node = |node: &Node, edges: usize| {
            let kind = match node.kind {
                NodeKind::Synthetic => SYNTHETIC,
                NodeKind::Object => OBJECT,
                NodeKind::Native => NATIVE,
            };
            let (name, id, bytes) = (node.name, ids.assign(node.identity), node.bytes.min(LARGEST_PIECE));
            writeln!(out, "{}{kind},{name},{id},{bytes},{edges},0", std::mem::replace(&mut separator, ","))
        };
        self.graph.nodes().try_for_each(|node| write_node(&node, self.edge_count(&node)))?;
        self.pieces.iter().try_for_each(|piece| write_node(piece, 0))
    }

    fn write_edges(&self, out: &mut impl Write) -> io::Result<()> {
        let mut places = vec![0u32; self.graph.block_count()];
        for (node, place) in self.graph.nodes().zip(0..) {
            if let Vertex::Block(id) = node.vertex {
                places[id as usize] = place;
            }
        }
        let place_of = |vertex| match vertex {
            Vertex::Root => 0,
            Vertex::Group(index) => 1 + index,
            Vertex::Block(id) => places[id as usize] as usize,
        };
        let mut separator = "";
        let mut write_edge = |kind: u8, name: u64, to: usize| {
            writeln!(out, "{}{kind},{name},{}", std::mem::replace(&mut separator, ","), to * NODE_FIELDS.len())
        };
        let mut pieces = self.whole_nodes..;
        for node in self.graph.nodes() {
            let mut outcome = Ok(());
            self.graph.each_edge(node.vertex, &mut |edge| {
                if outcome.is_ok() {
                    let (kind, name) = self.type_and_name(edge.name, edge.counts);
                    outcome = write_edge(kind, name, place_of(edge.to));
                }
            });
            outcome?;
            for piece in pieces.by_ref().take(further_pieces(&node) as usize) {
                write_edge(INTERNAL, self.rest.into(), piece)?;
            }
        }
        Ok(())
    }

    fn type_and_name(&self, name: EdgeName, counts: bool) -> (u8, u64) {
        let or_weak = |kind| if counts { kind } else { WEAK };
        match name {
            EdgeName::Index(index) if counts => (ELEMENT, index),
            // A weak edge cannot have a number.
            EdgeName::Index(_) => (WEAK, self.entry.into()),
            EdgeName::Text(name) => (or_weak(PROPERTY), name.into()),
            EdgeName::None => (or_weak(INTERNAL), self.pointer.into()),
        }
    }
}
