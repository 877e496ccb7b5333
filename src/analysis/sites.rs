//! Groups stacks by the line to blame: the innermost frame of the user's own code.

use super::labels::Plumbing;
use super::names::function_of_statement;
use super::thresholds::DEEPEST_CALLBACK;
use super::{Amount, Analysis, Label, Role, Selection};
use crate::recording::{Frame, FrameId, FrameKind, PROBABLY_FOR, Recording, StackId, WAITED_FOR, is_system_library};
use rustc_hash::FxHashMap;

pub struct Site {
    pub process: usize,
    pub frame: FrameId,
    pub stacks: Vec<StackId>,
}

pub fn of(recording: &Recording, labels: &[Label]) -> Vec<Site> {
    // How well a frame would serve. Without any code of the user's, the nearest to it must do.
    let rank = |frame: FrameId| match (recording.frames[frame as usize].kind, &labels[frame as usize]) {
        (FrameKind::Python, Label { role: Role::User, .. }) => 5,
        (_, Label { role: Role::User, .. }) => 4,
        (FrameKind::Python, Label { plumbing: None, .. }) => 3,
        (FrameKind::Native, label @ Label { plumbing: None, .. }) if !is_allocation_helper(label) => 2,
        (FrameKind::Native | FrameKind::Python, _) => 1,
        _ => 0,
    };
    // A comprehension or a lambda is on the same line as the statement that holds it, whose function names the line.
    let is_part_of = |inner: FrameId, outer: FrameId| {
        let (inner, outer) = (&recording.frames[inner as usize], &recording.frames[outer as usize]);
        inner.line == outer.line && inner.file == outer.file && is_expression(inner)
    };
    let mut blamed: Vec<FrameId> = Vec::with_capacity(recording.nodes.len());
    for node in &recording.nodes {
        let outer = node.parent.map(|parent| blamed[parent as usize]);
        let serves_better = |&outer: &FrameId| rank(outer) > rank(node.frame) || is_part_of(node.frame, outer);
        blamed.push(outer.filter(serves_better).unwrap_or(node.frame));
    }

    let mut sites = Vec::<Site>::new();
    for (number, process) in recording.processes.iter().enumerate() {
        let mut known = FxHashMap::default();
        let mut site_of = |sites: &mut Vec<Site>, frame: FrameId| {
            let facts = &recording.frames[frame as usize];
            let key = (&facts.file, facts.line, facts.line.is_none().then_some(&facts.name));
            let index = *known.entry(key).or_insert_with(|| {
                sites.push(Site { process: number, frame, stacks: Vec::new() });
                sites.len() - 1
            });
            // A generator or a lambda may also run after its statement.
            if is_expression(&recording.frames[sites[index].frame as usize]) && !is_expression(facts) {
                sites[index].frame = frame;
            }
            index
        };
        for (stack, id) in process.stacks.iter().zip(0..) {
            let index = site_of(&mut sites, blamed[stack.node as usize]);
            sites[index].stacks.push(id);
        }
        // A line that makes an extension lose references may allocate nothing itself.
        for sample in process.account.iter().flat_map(|account| &account.lost_samples) {
            let frames = recording.frames_of(&process.stacks[sample.stack as usize]);
            if let Some((at, _)) = reference_owner(recording, labels, &frames)
                && let Some(line) = line_outside(recording, labels, &frames[..at])
            {
                site_of(&mut sites, line);
            }
        }
    }
    sites
}

/// Whether Python has made the function out of a part of a statement.
fn is_expression(frame: &Frame) -> bool {
    function_of_statement(&frame.name) != frame.name
}

/// Where a stack has the native function outside the interpreter that is nearest to its end. Python code that this
/// function has called back may lie between them, but not much of it.
pub fn extension_frame(recording: &Recording, labels: &[Label], frames: &[FrameId]) -> Option<usize> {
    let mut python_frames = 0;
    let mut fallback = None;
    for (at, &id) in frames.iter().enumerate().rev() {
        let (frame, label) = (&recording.frames[id as usize], &labels[id as usize]);
        python_frames += usize::from(frame.kind == FrameKind::Python);
        if python_frames > DEEPEST_CALLBACK || (frame.kind == FrameKind::Python && fallback.is_some()) {
            break;
        }
        let is_pythons =
            label.plumbing == Some(Plumbing::Interpreter) || frame.module.as_deref().is_none_or(is_system_library);
        if frame.kind != FrameKind::Native || is_pythons || label.is_thread_start() {
            continue;
        }
        if label.plumbing.is_none()
            && !frame.inlined
            && !is_allocation_helper(label)
            && !is_of_pythons_api(label)
            && !label.name.contains("+0x")
        {
            return Some(at);
        }
        fallback.get_or_insert(at);
    }
    fallback
}

/// The same for a reference that stays. One package often takes a reference for another that has called it, as NumPy's
/// C API does, and that caller must release it. The second value is the frame that took it, if that is another.
pub fn reference_owner(recording: &Recording, labels: &[Label], frames: &[FrameId]) -> Option<(usize, Option<usize>)> {
    let taker = extension_frame(recording, labels, frames)?;
    let frame = |at: usize| &recording.frames[frames[at] as usize];
    let mut callers = (0..taker).rev().take_while(|&at| frame(at).kind != FrameKind::Python);
    let is_of_another = |&at: &usize| frame(at).package.is_some() && frame(at).package != frame(taker).package;
    match callers.find(is_of_another).filter(|_| frame(taker).package.is_some()) {
        Some(caller) => Some((extension_frame(recording, labels, &frames[..=caller])?, Some(taker))),
        None => Some((taker, None)),
    }
}

/// The innermost of these frames that is the user's Python, or else anyone's.
pub fn line_outside(recording: &Recording, labels: &[Label], frames: &[FrameId]) -> Option<FrameId> {
    let python = || frames.iter().copied().rev().filter(|&id| recording.frames[id as usize].kind == FrameKind::Python);
    python().find(|&id| labels[id as usize].role == Role::User).or_else(|| python().next())
}

/// The inline functions of Python's headers, which are compiled into every extension.
fn is_of_pythons_api(label: &Label) -> bool {
    ["Py_", "_Py", "__Pyx_", "pyo3::", "pyo3_ffi::"].iter().any(|prefix| label.name.starts_with(prefix))
}

/// Functions that every allocation passes through, whatever it is for.
fn is_allocation_helper(label: &Label) -> bool {
    let name = label.name.to_lowercase();
    ["alloc", "operator new", "std::", "__gnu_cxx::", "empty", "make_storage", "c10::"]
        .iter()
        .any(|part| name.contains(part))
}

impl Site {
    pub fn amount(&self, recording: &Recording, selection: &Selection) -> Amount {
        self.stacks.iter().map(|&stack| selection.amount(&recording.processes[self.process], stack)).sum()
    }

    /// The innermost frame of one of its stacks.
    pub fn allocator<'a>(&self, recording: &'a Recording, stack: StackId) -> &'a Frame {
        let node = recording.processes[self.process].stacks[stack as usize].node;
        &recording.frames[recording.nodes[node as usize].frame as usize]
    }

    /// Its stacks that end in this kind of frame.
    pub fn stacks_through(&self, recording: &Recording, kind: FrameKind) -> impl Iterator<Item = StackId> {
        self.stacks.iter().copied().filter(move |&stack| self.allocator(recording, stack).kind == kind)
    }

    /// The bytes that it still holds through those.
    pub fn held_through(&self, recording: &Recording, kind: FrameKind) -> f64 {
        let process = &recording.processes[self.process];
        self.stacks_through(recording, kind).map(|stack| Selection::LIVE.amount(process, stack).bytes).sum()
    }

    pub fn blocks(&self, recording: &Recording, selection: &Selection) -> u64 {
        self.stacks
            .iter()
            .map(|&stack| selection.blocks(&recording.processes[self.process], stack))
            .fold(0, u64::saturating_add)
    }

    /// The frames of its largest stack, outermost first.
    pub fn main_stack(&self, recording: &Recording, selection: &Selection) -> Vec<FrameId> {
        let process = &recording.processes[self.process];
        let size = |stack: &&StackId| selection.amount(process, **stack).bytes as u64;
        self.stacks
            .iter()
            .max_by_key(size)
            .map_or(Vec::new(), |&stack| recording.frames_of(&process.stacks[stack as usize]))
    }

    /// The telling calls between this line and the allocator, in one of its stacks.
    pub fn calls(&self, analysis: &Analysis, frames: &[FrameId]) -> Vec<String> {
        let label = |frame: &FrameId| &analysis.labels[*frame as usize];
        let own = label(&self.frame);
        let inner = &frames[frames.iter().rposition(|frame| label(frame).place == own.place).map_or(0, |at| at + 1)..];
        let Some((allocator, between)) = inner.split_last() else { return Vec::new() };
        let named =
            || between.iter().filter(|frame| label(frame).role != Role::Marker && !label(frame).name.contains("+0x"));
        let telling = || named().filter(|frame| label(frame).plumbing.is_none());
        // The last of a library's Python functions, the native one that it called, the operator that did the work,
        // and who asked the allocator.
        let is_python = |frame: &&FrameId| analysis.recording.frames[**frame as usize].kind == FrameKind::Python;
        let last_python = telling().rfind(is_python);
        let is_way_in =
            |frame: &&FrameId| matches!(label(frame).plumbing, Some(Plumbing::Interpreter | Plumbing::Calling));
        let last_call = between.iter().rev().skip_while(is_way_in).take_while(|it| !is_python(it) && !is_way_in(it));
        let first_native = last_call.filter(|&frame| telling().any(|other| other == frame)).last();
        // On another thread, the first function is only that thread's start.
        let other_thread = between.iter().find(|frame| [WAITED_FOR, PROBABLY_FOR].contains(&&*label(frame).name));
        let first_native = other_thread.or(first_native);
        let operator = telling().find(|frame| label(frame).name.starts_with("aten::"));
        let is_outlined = |frame: &&FrameId| !analysis.recording.frames[**frame as usize].inlined;
        let in_interpreter = || {
            let functions = named().filter(|frame| label(frame).plumbing != Some(Plumbing::Calling));
            functions.filter(is_outlined).rfind(|frame| !is_allocation_helper(label(frame)))
        };
        let asker = telling().rfind(is_outlined).or_else(in_interpreter);
        let mut calls: Vec<String> = [last_python, first_native, operator, asker, Some(allocator)]
            .into_iter()
            .flatten()
            .map(|frame| label(frame).name.clone())
            .collect();
        calls.dedup();
        calls
    }
}
