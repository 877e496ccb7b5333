//! Turns samples into numbered stacks of frames that have no names yet.

use super::events::Sample;
use super::scene::Scene;
use crate::probe::Kind;
use crate::pyframes::{self, Function, Woven};
use crate::recording::{Node, Stack, StackId, Thread};
use crate::target::Process;
use crate::target::modules::Module;
use crate::unwind::{self, End, Unwinder};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Past this many, new stacks keep only their innermost frames, and past twice as many none.
const MOST_NODES: usize = 1 << 20;
const INNERMOST_KEPT: usize = 24;
/// A server that starts a thread per request must not multiply its stacks for ever.
const MOST_THREADS: usize = 256;

pub enum RawFrame {
    /// By linked address.
    Native(Arc<Module>, u64),
    Python(Arc<Function>, u32),
    Allocator(&'static str),
    Missing(&'static str),
}

#[derive(PartialEq, Eq, Hash)]
enum FrameKey {
    Native(u32, u64),
    Python(usize, u32),
    Fixed(&'static str),
}

impl RawFrame {
    fn key(&self) -> FrameKey {
        match self {
            Self::Native(module, address) => FrameKey::Native(module.id, *address),
            Self::Python(function, line) => FrameKey::Python(Arc::as_ptr(function).addr(), *line),
            Self::Allocator(name) | Self::Missing(name) => FrameKey::Fixed(name),
        }
    }
}

/// What has been numbered since the last hand-over. Numbers go on counting across hand-overs.
#[derive(Default)]
pub struct NewStacks {
    pub frames: Vec<RawFrame>,
    pub nodes: Vec<Node>,
    pub threads: Vec<Thread>,
    pub stacks: Vec<Stack>,
}

pub struct Stacks {
    scene: Arc<Scene>,
    unwinder: Unwinder,
    frames: FxHashMap<FrameKey, u32>,
    nodes: FxHashMap<Node, u32>,
    threads: FxHashMap<u32, u32>,
    stacks: FxHashMap<Stack, StackId>,
    pub new: NewStacks,
}

/// The number of `key`, counting it as `new` if it has none yet.
pub fn number<K: std::hash::Hash + Eq, V>(
    known: &mut FxHashMap<K, u32>,
    key: K,
    new: &mut Vec<V>,
    value: impl FnOnce() -> V,
) -> u32 {
    let next = known.len() as u32;
    *known.entry(key).or_insert_with(|| {
        new.push(value());
        next
    })
}

impl Stacks {
    pub fn new(scene: Arc<Scene>) -> Self {
        Self {
            unwinder: Unwinder::new(scene.modules.clone()),
            scene,
            frames: FxHashMap::default(),
            nodes: FxHashMap::default(),
            threads: FxHashMap::default(),
            stacks: FxHashMap::default(),
            new: NewStacks::default(),
        }
    }

    /// `None` for a sample taken inside another probed call, which counts those bytes itself.
    pub fn add(&mut self, sample: &Sample) -> Option<StackId> {
        if !Arc::ptr_eq(&self.scene, &sample.scene) {
            self.scene = sample.scene.clone();
            self.unwinder.set_modules(self.scene.modules.clone());
        }
        let (mut native, mut end) = self.unwinder.walk(sample.call.caller, &sample.stack);
        let is_probed = |frame: &unwind::Frame| self.scene.probed_code.iter().any(|code| code.contains(&frame.address));
        if native.iter().take_while(|frame| !frame.interrupted).any(is_probed) {
            return None;
        }
        // A guess by frame pointer that leaves all known code was wrong, unless it finds its way back.
        while native.len() > 1
            && end == End::NoTables
            && native[native.len() - 2..].iter().all(|frame| frame.function.is_none())
        {
            native.pop();
        }
        if sample.python_is_cut {
            end = End::Cut;
        }

        let mut frames = vec![RawFrame::Allocator(allocator_name(sample))];
        let woven = match &self.scene.python {
            Some(runtime) => pyframes::weave(runtime, &native, &sample.python),
            None => native.iter().map(Woven::Native).collect(),
        };
        frames.extend(woven.into_iter().map(|frame| self.raw(frame)));
        frames.extend(match end {
            End::ThreadStart => None,
            End::NoTables => Some(RawFrame::Missing("[outer frames unknown: code without unwind tables]")),
            End::Cut => Some(RawFrame::Missing("[outer frames unknown: stack cut short]")),
        });
        let node = self.add_frames(frames)?;
        let stack = Stack { node, thread: self.add_thread(sample.call.tid), is_whole: end == End::ThreadStart };
        Some(number(&mut self.stacks, stack, &mut self.new.stacks, || stack))
    }

    fn raw(&self, frame: Woven) -> RawFrame {
        match frame {
            Woven::Python(frame) => RawFrame::Python(frame.function.clone(), frame.line),
            Woven::Native(frame) => match self.unwinder.modules().find(frame.address) {
                Some(module) => {
                    let bias = module.image().map_or(module.base, |image| image.bias);
                    RawFrame::Native(module.clone(), frame.address.wrapping_sub(bias))
                }
                None => RawFrame::Missing("[generated code]"),
            },
        }
    }

    /// `frames` are innermost first.
    fn add_frames(&mut self, mut frames: Vec<RawFrame>) -> Option<u32> {
        if self.nodes.len() > MOST_NODES {
            let step = |parent, frame: &RawFrame| {
                self.nodes.get(&Node { parent, frame: *self.frames.get(&frame.key())? }).map(|&node| Some(node))
            };
            if let Some(known) = frames.iter().rev().try_fold(None, step) {
                return known;
            }
            frames.truncate(if self.nodes.len() > 2 * MOST_NODES { 1 } else { INNERMOST_KEPT });
            frames.push(RawFrame::Missing("[outer frames not kept: too many different stacks]"));
        }
        frames.into_iter().rev().fold(None, |parent, frame| {
            let node = Node { parent, frame: number(&mut self.frames, frame.key(), &mut self.new.frames, || frame) };
            Some(number(&mut self.nodes, node, &mut self.new.nodes, || node))
        })
    }

    fn add_thread(&mut self, tid: u32) -> u32 {
        let tid = if self.threads.len() < MOST_THREADS || self.threads.contains_key(&tid) { tid } else { 0 };
        let process = &self.scene.modules.target.process;
        number(&mut self.threads, tid, &mut self.new.threads, || Thread { tid, name: thread_name(process, tid) })
    }
}

fn allocator_name(sample: &Sample) -> &'static str {
    match sample.call.kind {
        Kind::Mmap if sample.call.maps_a_file => "mmap of a file",
        kind => kind.allocator_name(),
    }
}

/// `tid` is the target's own number for the thread, which differs from ours inside a PID namespace.
fn thread_name(process: &Process, tid: u32) -> String {
    if tid == 0 {
        return "other threads".into();
    }
    let candidates = std::iter::once(tid as i32).chain(std::iter::once_with(|| process.threads()).flatten());
    let mut statuses = candidates.filter_map(|candidate| process.thread_status(candidate).ok());
    statuses
        .find(|status| status.numbers("NSpid").last() == Some(&tid))
        .map_or(String::new(), |status| status.get("Name").into())
}
