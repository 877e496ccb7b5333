//! Puts what all sessions deliver into one recording.

use super::sender::{Key, Message};
use super::sources::Sources;
use crate::capture::allowance::Allowance;
use crate::capture::identity::{describe_module, provenance};
use crate::capture::raw_stacks::{NewStacks, RawFrame, number};
use crate::recording::{Frame, FrameId, Node, NodeId, Record, Update, Writer};
use crate::unwind::Symbolizer;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::mpsc::Receiver;

/// A further process is left out until it runs Python or has this much memory.
const SMALLEST_PROCESS: u64 = 16 << 20;
/// Beyond this many, a new process takes the place of the smallest that has ended.
const MOST_PROCESSES: usize = 128;
/// Until then its updates wait; of a long-lived one, only the first and the latest ones.
const MOST_WAITING: usize = 2000;

struct OpenProcess {
    pid: i32,
    sources: Sources,
    /// For each raw frame its frames, outermost first: inlining puts several at one address.
    named_frames: Vec<Vec<FrameId>>,
    named_nodes: Vec<NodeId>,
    described_modules: FxHashSet<u32>,
    /// In the recording, once it is worth a place there.
    index: Option<u32>,
    waiting: Vec<Update>,
    warnings: Vec<String>,
}

pub struct RecordWriter<'a> {
    writer: &'a mut Writer,
    symbolizer: Symbolizer,
    frames: FxHashMap<Frame, FrameId>,
    nodes: FxHashMap<Node, NodeId>,
    open: FxHashMap<Key, OpenProcess>,
    places: u32,
    /// The job's own process, whose later programs are wanted once one of them has a place.
    root: i32,
    has_root: bool,
}

impl<'a> RecordWriter<'a> {
    /// Returns when every sender has hung up.
    pub fn run(writer: &'a mut Writer, root: i32, messages: Receiver<Message>) {
        let mut this = Self {
            writer,
            symbolizer: Symbolizer::within(|| Allowance::now().left()),
            frames: FxHashMap::default(),
            nodes: FxHashMap::default(),
            open: FxHashMap::default(),
            places: 0,
            root,
            has_root: false,
        };
        while let Ok(first) = messages.recv() {
            let mut records = Vec::new();
            let (mut flushes, mut readers) = (Vec::new(), Vec::new());
            for message in [first].into_iter().chain(messages.try_iter().take(256)) {
                match message {
                    Message::Flush(done) => flushes.push(done),
                    Message::Read(reader) => readers.push(reader),
                    message => this.take(message, &mut records),
                }
            }
            if !records.is_empty() {
                // After a failure it keeps everything and tries again. If the last try fails too, the command says so.
                let _ = this.writer.append(records);
            }
            for done in flushes {
                let _ = done.send(());
            }
            for reader in readers {
                reader(this.writer.recording());
            }
        }
    }

    fn take(&mut self, message: Message, records: &mut Vec<Record>) {
        match message {
            Message::Open { key, target, is_wanted } => {
                let pid = target.process.pid;
                let started = target.process.started();
                let provenance = provenance(target.process.platform, true);
                let index = self.open.remove(&key).and_then(|replaced| replaced.index);
                if let Some(index) = index {
                    records.push(Record::Process(index, Update::Forget));
                }
                let mut process = OpenProcess {
                    pid,
                    sources: Sources::new(target, started).of_process(pid),
                    named_frames: Vec::new(),
                    named_nodes: Vec::new(),
                    index,
                    described_modules: FxHashSet::default(),
                    waiting: vec![Update::Provenance(provenance)],
                    warnings: Vec::new(),
                };
                self.hand_over(&mut process, is_wanted || (pid == self.root && self.has_root), records);
                self.open.insert(key, process);
            }
            Message::Delivery { key, stacks, updates, warnings } => {
                let Some(mut process) = self.open.remove(&key) else { return };
                let is_notable = updates.iter().any(|update| match update {
                    Update::Identity(identity) => identity.python.is_some(),
                    Update::Progress(progress) => progress.rss_end >= SMALLEST_PROCESS,
                    Update::Rss(_, rss) => *rss >= SMALLEST_PROCESS,
                    update => matches!(update, Update::Event(..) | Update::Device(..)),
                });
                self.name(&mut process, stacks, records);
                process.waiting.extend(updates);
                process.warnings.extend(warnings);
                self.hand_over(&mut process, is_notable, records);
                self.open.insert(key, process);
            }
            Message::Close { key, is_wanted_if_alone } => {
                let Some(mut process) = self.open.remove(&key) else { return };
                self.hand_over(&mut process, is_wanted_if_alone && self.places == 0, records);
                if process.index.is_none() {
                    records.push(Record::Omitted(1));
                }
            }
            Message::BlindSpot(spot) => records.push(Record::BlindSpot(spot)),
            Message::Warning(warning) => records.push(Record::warning(warning)),
            Message::Shrink => self.symbolizer.shrink(),
            Message::Flush(_) | Message::Read(_) => {}
        }
    }

    fn hand_over(&mut self, process: &mut OpenProcess, is_notable: bool, records: &mut Vec<Record>) {
        if process.index.is_none() && is_notable {
            process.index = Some(self.make_place(records));
        }
        match process.index {
            Some(index) => {
                self.has_root |= process.pid == self.root;
                records.extend(process.waiting.drain(..).map(|update| Record::Process(index, update)));
                records.extend(process.warnings.drain(..).map(Record::warning));
            }
            None if process.waiting.len() > MOST_WAITING => process.waiting.retain(|update| match update {
                Update::Step(step) => step.concerns_stacks(),
                Update::Identity(_) | Update::Provenance(_) | Update::Threads(_) | Update::Stacks(_) => true,
                update => matches!(update, Update::Modules(_) | Update::FrameAddresses(_)),
            }),
            None => {}
        }
    }

    fn make_place(&mut self, records: &mut Vec<Record>) -> u32 {
        let is_taken = |index: u32| self.open.values().any(|process| process.index == Some(index));
        let ended = self
            .writer
            .recording()
            .processes
            .iter()
            .zip(0..)
            .skip(1)
            .filter(|(it, index)| it.ending.is_some() && !is_taken(*index));
        let smallest =
            ended.min_by_key(|(process, _)| (!process.events.is_empty(), process.rss_peak())).map(|(_, index)| index);
        match smallest.filter(|_| self.places as usize >= MOST_PROCESSES) {
            Some(index) => {
                records.extend([Record::Process(index, Update::Forget), Record::Omitted(1)]);
                index
            }
            None => {
                records.push(Record::Process(self.places, Update::Forget));
                self.places += 1;
                self.places - 1
            }
        }
    }

    fn name(&mut self, process: &mut OpenProcess, raw: NewStacks, records: &mut Vec<Record>) {
        if raw.stacks.is_empty() && raw.frames.is_empty() {
            return;
        }
        let mut new_frames = Vec::new();
        let mut new_nodes = Vec::new();
        let mut modules = Vec::new();
        let mut addresses = Vec::new();
        for frame in &raw.frames {
            let frames = process.sources.name(&mut self.symbolizer, frame).into_iter();
            let ids: Vec<FrameId> =
                frames.map(|frame| number(&mut self.frames, frame.clone(), &mut new_frames, || frame)).collect();
            if let RawFrame::Native(module, linked_address) = frame {
                let address = linked_address.wrapping_add(module.image().map_or(module.base, |image| image.bias));
                addresses.extend(ids.iter().map(|&id| (id, address)));
                if process.described_modules.insert(module.id) {
                    modules.push(describe_module(module));
                }
            }
            process.named_frames.push(ids);
        }
        if !addresses.is_empty() {
            process.waiting.extend([Update::Modules(modules), Update::FrameAddresses(addresses)]);
        }
        for node in &raw.nodes {
            let parent = node.parent.map(|parent| process.named_nodes[parent as usize]);
            let innermost = process.named_frames[node.frame as usize].iter().fold(parent, |parent, &frame| {
                let node = Node { parent, frame };
                Some(number(&mut self.nodes, node, &mut new_nodes, || node))
            });
            process.named_nodes.extend(innermost);
        }
        let stacks = raw.stacks.iter().map(|stack| stack.renumbered(&process.named_nodes)).collect();
        process.waiting.extend([Update::Threads(raw.threads), Update::Stacks(stacks)]);
        records.extend(new_frames.iter().filter_map(|frame| process.sources.context(frame)));
        records.extend([Record::Frames(new_frames), Record::Nodes(new_nodes)]);
    }
}
