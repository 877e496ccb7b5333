//! Makes a recording without a live process, for importers and tests. It numbers frames, nodes and stacks.

#[cfg(test)]
mod simulation;

#[cfg(test)]
pub use simulation::{SimulatedProcess, SimulatedSite, simulate};

use super::consistency::Inconsistent;
use super::model::{Record, Recording};
use super::process::{Identity, Update};
use super::stacks::{Frame, FrameId, Node, NodeId, Stack, StackId, Thread};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Builder {
    recording: Recording,
    frame_ids: FxHashMap<Frame, FrameId>,
    node_ids: FxHashMap<Node, NodeId>,
    /// By the index of their process.
    stack_ids: FxHashMap<(u32, Stack), StackId>,
}

impl Builder {
    pub fn frame(&mut self, frame: Frame) -> FrameId {
        let frames = &mut self.recording.frames;
        *self.frame_ids.entry(frame).or_insert_with_key(|frame| {
            frames.push(frame.clone());
            frames.len() as FrameId - 1
        })
    }

    pub(super) fn node(&mut self, parent: Option<NodeId>, frame: FrameId) -> NodeId {
        let nodes = &mut self.recording.nodes;
        *self.node_ids.entry(Node { parent, frame }).or_insert_with_key(|node| {
            nodes.push(*node);
            nodes.len() as NodeId - 1
        })
    }

    pub(super) fn recording_mut(&mut self) -> &mut Recording {
        &mut self.recording
    }

    pub fn finish(self) -> Recording {
        self.recording
    }

    pub fn node_count(&self) -> usize {
        self.recording.nodes.len()
    }

    /// Adds a process with one thread, and returns its index.
    pub fn process(&mut self, identity: Identity) -> Result<u32, Inconsistent> {
        let index = self.recording.processes.len() as u32;
        let main_thread = Thread { tid: identity.pid as u32, name: identity.name.clone() };
        self.update(index, Update::Identity(identity))?;
        self.update(index, Update::Threads(vec![main_thread]))?;
        Ok(index)
    }

    #[cfg(test)]
    pub fn stack(&mut self, process: u32, frames: impl IntoIterator<Item = Frame>) -> Result<StackId, Inconsistent> {
        let frames = frames.into_iter().map(|frame| self.frame(frame)).collect();
        self.stack_of(process, frames)
    }

    /// The stack with these frames, outermost first, on the process's first thread. It needs at least one frame.
    pub fn stack_of(&mut self, process: u32, frames: Vec<FrameId>) -> Result<StackId, Inconsistent> {
        let mut innermost = None;
        for frame in frames {
            innermost = Some(self.node(innermost, frame));
        }
        let stack = Stack { node: innermost.ok_or(Inconsistent)?, thread: 0, is_whole: true, layer: None };
        if let Some(&id) = self.stack_ids.get(&(process, stack)) {
            return Ok(id);
        }
        self.update(process, Update::Stacks(vec![stack]))?;
        let id = self.recording.processes[process as usize].stacks.len() as StackId - 1;
        self.stack_ids.insert((process, stack), id);
        Ok(id)
    }

    pub fn update(&mut self, process: u32, update: Update) -> Result<(), Inconsistent> {
        self.recording.apply(Record::Process(process, update))
    }
}
