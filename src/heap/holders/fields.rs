//! Spells the step from an object to what one of its fields points to.

use crate::heap::blocks::BlockId;
use crate::heap::graph::Graph;
use crate::heap::objects::{Shape, Type, locals};

/// Many fields have no member that describes them, and are told by the type of what they point to.
pub fn field_step(graph: &Graph, owner: BlockId, offset: u64, target: &Type) -> Option<String> {
    let class = graph.type_of(owner)?;
    match (class.shape, target.shape) {
        (Shape::Traceback, Shape::Traceback) => Some(".tb_next".into()),
        (Shape::Traceback, Shape::Frame) => Some(".tb_frame".into()),
        (Shape::Frame | Shape::Generator, _) => field_of_frame(graph, owner, offset, target.shape),
        (_, Shape::Traceback) => Some(".__traceback__".into()),
        shapes => match class.member_at(graph.memory, graph.layout(), offset) {
            Some(member) => Some(format!(".{member}")),
            None if shapes == (Shape::Function, Shape::Tuple) => Some(".__defaults__".into()),
            // An extension's own field, which Python may have no name for.
            None if class.shape == Shape::Other => Some(format!(".<{}>", target.short_name())),
            None => None,
        },
    }
}

/// `owner` is a frame object or a generator.
fn field_of_frame(graph: &Graph, owner: BlockId, offset: u64, target: Shape) -> Option<String> {
    let class = graph.type_of(owner)?;
    let frame = if class.shape == Shape::Generator { ".gi_frame" } else { "" };
    // Before 3.11 a generator's frame is an object of its own.
    if class.shape == Shape::Generator && graph.layout().body_frame_data.is_none() {
        return Some(frame.into());
    }
    match locals::name_in_object(graph.memory, graph.runtime, graph.address(owner), class.basic_size, offset) {
        Some(name) => Some(format!("{frame}.f_locals['{name}']")),
        None if target == Shape::Frame => Some(".f_back".into()),
        None => None,
    }
}
