//! Gives frames their names and source lines, and writes the recording.

use super::sources::Sources;
use super::stacks::{NewStacks, RawFrame, number};
use crate::recording::{Frame, FrameId, FrameKind, Node, NodeId, Record, Stack, Update, Writer};
use crate::target::modules::Target;
use crate::unwind::Symbolizer;
use rustc_hash::FxHashMap;
use std::sync::mpsc::Receiver;
use std::time::SystemTime;

#[derive(Default)]
pub struct Delivery {
    pub stacks: NewStacks,
    pub updates: Vec<Update>,
    pub warnings: Vec<String>,
}

pub struct Scribe<'a> {
    target: &'a Target,
    symbolizer: Symbolizer,
    sources: Sources<'a>,
    frames: FxHashMap<Frame, FrameId>,
    nodes: FxHashMap<Node, NodeId>,
    /// For each raw frame its frames, outermost first: inlining puts several at one address.
    named_frames: Vec<Vec<FrameId>>,
    named_nodes: Vec<NodeId>,
}

impl<'a> Scribe<'a> {
    pub fn new(target: &'a Target, process_started: SystemTime) -> Self {
        Self {
            target,
            symbolizer: Symbolizer::default(),
            sources: Sources::new(&target.files, process_started),
            frames: FxHashMap::default(),
            nodes: FxHashMap::default(),
            named_frames: Vec::new(),
            named_nodes: Vec::new(),
        }
    }

    /// Returns when every sender has hung up.
    pub fn run(mut self, deliveries: Receiver<Delivery>, writer: &mut Writer) {
        for delivery in deliveries {
            let mut records = self.name(delivery.stacks);
            records.extend(delivery.updates.into_iter().map(|update| Record::Process(0, update)));
            records.extend(delivery.warnings.into_iter().map(Record::Warning));
            // The writer keeps everything and tries again. If the last try fails too, the session says so.
            let _ = writer.append(records);
        }
    }

    fn name(&mut self, raw: NewStacks) -> Vec<Record> {
        let (mut new_frames, mut new_nodes) = (Vec::new(), Vec::new());
        for frame in &raw.frames {
            let frames = self.frames_of(frame).into_iter();
            let ids = frames.map(|frame| number(&mut self.frames, frame.clone(), &mut new_frames, || frame)).collect();
            self.named_frames.push(ids);
        }
        for node in &raw.nodes {
            let parent = node.parent.map(|parent| self.named_nodes[parent as usize]);
            let innermost = self.named_frames[node.frame as usize].iter().fold(parent, |parent, &frame| {
                let node = Node { parent, frame };
                Some(number(&mut self.nodes, node, &mut new_nodes, || node))
            });
            self.named_nodes.extend(innermost);
        }
        let stacks =
            raw.stacks.iter().map(|stack| Stack { node: self.named_nodes[stack.node as usize], ..*stack }).collect();
        let updates = [Update::Threads(raw.threads), Update::Stacks(stacks)].map(|update| Record::Process(0, update));
        let sources: Vec<_> = new_frames.iter().filter_map(|frame| self.sources.context(frame)).collect();
        [Record::Frames(new_frames), Record::Nodes(new_nodes)].into_iter().chain(sources).chain(updates).collect()
    }

    /// Never empty.
    fn frames_of(&mut self, raw: &RawFrame) -> Vec<Frame> {
        let mut frames = match raw {
            RawFrame::Fixed(kind, name) => vec![Frame::named(*kind, *name)],
            RawFrame::Python(function, line) => {
                let frame = Frame::named(FrameKind::Python, self.sources.qualified_name(function));
                vec![Frame { file: Some(function.file.clone()), line: Some(*line), ..frame }]
            }
            RawFrame::Native(module, address) => {
                let places = self.symbolizer.places(&self.target.files, module, *address).into_iter().rev();
                let frame = |place: crate::unwind::Place| Frame {
                    file: place.file,
                    line: place.line,
                    module: Some(module.path.to_string_lossy().into_owned()),
                    inlined: place.inlined,
                    ..Frame::named(FrameKind::Native, place.function)
                };
                places.map(frame).collect()
            }
        };
        frames.iter_mut().for_each(|frame| self.sources.add_text(frame));
        frames
    }
}
