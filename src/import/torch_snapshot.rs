//! Makes a recording of what `torch.cuda.memory._dump_snapshot()` has written.

use super::pickle::{Pickle, SHORTER, Value};
use super::replay::{self, DeviceSnapshot};
use crate::analysis::units::bytes;
use crate::recording::builder::Builder;
use crate::recording::*;
use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// Of segments, blocks, events and frames together. One list may stand in many places, so a small file can have many.
const MOST_ITEMS: usize = 50_000_000;
const MOST_STACK_NODES: usize = 4_000_000;
const LONGEST_NAME: usize = 4096;
/// No block is larger, and no trace is longer.
const LARGEST: u64 = 1 << 40;
const LONGEST_MS: u64 = 365 * 86_400_000;
const NO_STACKS_KEPT: &str = "[allocated while PyTorch kept no stacks]";
/// Where other blocks have stacks, this one may be older than the history, or its event may have left the trace.
const STACK_UNKNOWN: &str = "[the snapshot has no stack for this]";
/// CPython's own functions, which PyTorch leaves between the Python frames.
const INTERPRETER_FOLDERS: [&str; 4] = ["/Objects/", "/Python/", "/Include/", "/Modules/"];

const NOT_A_SNAPSHOT: &str = "it is a pickle, but not one of PyTorch's memory snapshots\n\
    Give a file that torch.cuda.memory._dump_snapshot() wrote.";

struct Importer<'a> {
    pickle: &'a Pickle<'a>,
    builder: Builder,
    /// By the list of frames, and by the frame.
    stacks: FxHashMap<Value, Option<StackId>>,
    frames: FxHashMap<Value, Option<FrameId>>,
    pools: FxHashMap<[u64; 2], u32>,
    items: usize,
}

/// `name` stands for the program, of which a snapshot says nothing.
pub fn read(content: &[u8], name: &str) -> Result<Recording> {
    let (pickle, root) = Pickle::parse(content)?;
    // `torch.cuda.memory_snapshot()` gives the segments alone.
    let segments = if matches!(root, Value::List(_)) { root } else { pickle.get(root, "segments") };
    ensure!(matches!(segments, Value::List(_)), NOT_A_SNAPSHOT);
    let mut builder = Builder::default();
    let identity = Identity { name: name.into(), executable: name.into(), missed_ms: 1, ..Identity::default() };
    builder.process(identity)?;
    let (stacks, frames) = Default::default();
    let mut importer =
        Importer { pickle: &pickle, builder, stacks, frames, pools: [([0, 0], 0)].into_iter().collect(), items: 0 };

    let mut devices = BTreeMap::<DeviceIndex, DeviceSnapshot>::new();
    for &segment in importer.items(segments)? {
        let index = pickle.number(pickle.get(segment, "device")).unwrap_or(0);
        devices.entry(index.try_into().context(NOT_A_SNAPSHOT)?).or_default().segments.push(importer.segment(segment)?);
    }
    let traces = importer.items(pickle.get(root, "device_traces"))?;
    let first_events = traces.iter().filter_map(|&trace| pickle.items(trace).first());
    let began_us = first_events.filter_map(|&event| pickle.number(pickle.get(event, "time_us"))).min().unwrap_or(0);
    for (index, &trace) in (0..=DeviceIndex::MAX).zip(traces) {
        for &event in importer.items(trace)? {
            if let Some(entry) = importer.event(event, began_us)? {
                devices.entry(index).or_default().trace.push(entry);
            }
        }
    }
    // Taking a snapshot is an event on every device.
    devices.retain(|_, it| !it.segments.is_empty() || it.trace.iter().any(|entry| entry.action != Action::Snapshot));
    ensure!(!devices.is_empty(), "the snapshot is empty: PyTorch had used no GPU memory\nTake it later in the job.");
    importer.finish(devices, began_us > 0)
}

/// PyTorch writes one before the name of a template, as in `void at::native::fill<float>(…)`.
fn without_return_type(name: &str) -> &str {
    let head = name.split(['<', '(']).next().unwrap_or_default();
    match head.rsplit_once(' ') {
        Some((kind, _)) if !head.contains("operator") => &name[kind.len() + 1..],
        _ => name,
    }
}

impl<'a> Importer<'a> {
    fn items(&mut self, list: Value) -> Result<&'a [Value]> {
        let items = self.pickle.items(list);
        self.items += items.len();
        ensure!(
            self.items <= MOST_ITEMS,
            "the snapshot has more than {} million events, blocks and frames\n{SHORTER}",
            MOST_ITEMS / 1_000_000
        );
        Ok(items)
    }

    fn number(&self, dict: Value, key: &str) -> Option<u64> {
        self.pickle.number(self.pickle.get(dict, key))
    }

    fn size(&self, dict: Value, key: &str) -> Result<u64> {
        self.number(dict, key).filter(|&size| size < LARGEST).context(NOT_A_SNAPSHOT)
    }

    fn text(&self, dict: Value, key: &str) -> String {
        let text = self.pickle.bytes(self.pickle.get(dict, key));
        String::from_utf8_lossy(&text[..text.len().min(LONGEST_NAME)]).into_owned()
    }

    fn segment(&mut self, segment: Value) -> Result<Segment> {
        let mut address = self.number(segment, "address").context(NOT_A_SNAPSHOT)?;
        let mut blocks = Vec::new();
        for &block in self.items(self.pickle.get(segment, "blocks"))? {
            let size = self.size(block, "size")?;
            let state = match self.pickle.bytes(self.pickle.get(block, "state")) {
                b"inactive" => BlockState::Free,
                b"active_allocated" => BlockState::Allocated,
                _ => BlockState::Pending,
            };
            // Up to PyTorch 2.0, a block has a history whose first entry is its present use.
            let history = self.pickle.items(self.pickle.get(block, "history")).first().copied().unwrap_or(block);
            let requested = self.number(block, "requested_size").or(self.number(history, "real_size")).unwrap_or(size);
            let stack = if state == BlockState::Free { None } else { self.stack(history)? };
            blocks.push(DeviceBlock { address, size, requested: requested.min(size), state, stack, tensor: None });
            address = address.checked_add(size).context(NOT_A_SNAPSHOT)?;
        }
        ensure!(!blocks.is_empty(), NOT_A_SNAPSHOT);
        let id = self.pickle.items(self.pickle.get(segment, "segment_pool_id"));
        let id = [0, 1].map(|part| id.get(part).and_then(|&number| self.pickle.number(number)).unwrap_or(0));
        let next = self.pools.len() as u32;
        Ok(Segment {
            stream: self.number(segment, "stream").unwrap_or(0),
            pool: *self.pools.entry(id).or_insert(next),
            is_small: self.text(segment, "segment_type") == "small",
            is_expandable: self.number(segment, "is_expandable") == Some(1),
            blocks,
        })
    }

    /// `None` for an action that changes no memory, and that this build does not know.
    fn event(&mut self, event: Value, began_us: u64) -> Result<Option<TraceEntry>> {
        let name = self.pickle.bytes(self.pickle.get(event, "action"));
        let Some((action, _)) = Action::NAMED.into_iter().find(|(_, own)| own.as_bytes() == name) else {
            return Ok(None);
        };
        let is_oom = action == Action::Oom;
        Ok(Some(TraceEntry {
            time_ms: (self.number(event, "time_us").unwrap_or(0).saturating_sub(began_us) / 1000).min(LONGEST_MS),
            action,
            address: self.number(event, if is_oom { "device_free" } else { "addr" }).unwrap_or(0),
            size: if is_oom || action == Action::Snapshot {
                self.number(event, "size").unwrap_or(0)
            } else {
                self.size(event, "size")?
            },
            stream: self.number(event, "stream").unwrap_or(0),
            stack: self.stack(event)?,
        }))
    }

    /// That of a block or an event.
    fn stack(&mut self, owner: Value) -> Result<Option<StackId>> {
        let list = self.pickle.get(owner, "frames");
        if let Some(&known) = self.stacks.get(&list) {
            return Ok(known);
        }
        let frames: Vec<FrameId> = self.items(list)?.iter().rev().filter_map(|&frame| self.frame(frame)).collect();
        let stack = if frames.is_empty() { None } else { Some(self.ending_in_allocator(frames)?) };
        self.stacks.insert(list, stack);
        Ok(stack)
    }

    fn ending_in_allocator(&mut self, mut frames: Vec<FrameId>) -> Result<StackId> {
        ensure!(self.builder.node_count() < MOST_STACK_NODES, "the snapshot has too many different stacks\n{SHORTER}");
        frames.push(self.builder.frame(Frame::named(FrameKind::Device, "CUDA caching allocator")));
        Ok(self.builder.stack_of(0, frames)?)
    }

    /// `None` for the interpreter's own, and for one without a name.
    fn frame(&mut self, value: Value) -> Option<FrameId> {
        if let Some(&known) = self.frames.get(&value) {
            return known;
        }
        let (name, file) = (self.text(value, "name"), self.text(value, "filename"));
        let line = self.number(value, "line").and_then(|line| u32::try_from(line).ok());
        let is_python = file.ends_with(".py") || file.starts_with('<');
        let is_interpreter =
            name.trim_start_matches('_').starts_with("Py") || INTERPRETER_FOLDERS.iter().any(|it| file.contains(it));
        let frame = if is_python {
            Some(Frame { file: Some(file), line, ..Frame::named(FrameKind::Python, name) })
        } else {
            // A native frame without debug data has `??` or nothing for its file, and 0 for its line.
            let line = line.filter(|&line| line > 0);
            (!is_interpreter && !matches!(&*name, "" | "??")).then(|| Frame {
                file: line.map(|_| file),
                line,
                ..Frame::named(FrameKind::Native, without_return_type(&name))
            })
        };
        let id = frame.map(|frame| self.builder.frame(frame));
        self.frames.insert(value, id);
        id
    }

    fn finish(mut self, devices: BTreeMap<DeviceIndex, DeviceSnapshot>, has_times: bool) -> Result<Recording> {
        let has_stacks = self.builder.node_count() > 0;
        let name = if has_stacks { STACK_UNKNOWN } else { NO_STACKS_KEPT };
        let marker = self.builder.frame(Frame::named(FrameKind::Missing, name));
        let no_stack = self.builder.stack_of(0, vec![marker])?;
        let entries = || devices.values().flat_map(|device| &device.trace);
        let elapsed_ms = entries().map(|entry| entry.time_ms.max(has_times.into())).max().unwrap_or(0);
        let samples = entries().filter(|entry| entry.action == Action::Alloc).count() as u64;
        let mut warnings = Vec::new();
        if entries().next().is_none() {
            let text = "The snapshot has no trace, so its peak is unknown, and so is any request that failed.";
            warnings.push(Warning::new(WarningKind::NoTrace, text));
        } else if elapsed_ms == 0 {
            warnings.push("The snapshot's events have no times, so nothing can be said of growth.".to_owned().into());
        }
        if !has_stacks {
            let text = "The snapshot has no stacks. For lines, call torch.cuda.memory._record_memory_history() early in the job.";
            warnings.push(text.to_owned().into());
        }

        let mut account = Account { time_ms: elapsed_ms, reason: SnapshotReason::End, ..Account::default() };
        for (index, device) in devices {
            let replayed = replay::replay(index, device, no_stack, elapsed_ms);
            let older = bytes(replayed.held_at_start as f64);
            if replayed.is_wrapped {
                let text = format!(
                    "The trace of cuda:{index} has wrapped: its first events are gone, and it starts with {older} allocated. \
                     The peak is that of what is left. A higher max_entries keeps more."
                );
                warnings.push(Warning::new(WarningKind::WrappedTrace, text));
            } else if replayed.held_at_start > 0 {
                let text = format!(
                    "The trace of cuda:{index} starts with {older} allocated: it began late, or has wrapped. An earlier peak would not show."
                );
                warnings.push(text.into());
            }
            for update in replayed.updates {
                self.builder.update(0, Update::Device(index, update)).context(NOT_A_SNAPSHOT)?;
            }
            account.devices.push(replayed.account);
        }
        let progress = Progress { elapsed_ms, samples, ..Progress::default() };
        for update in [Update::Progress(progress), Update::Account(Box::new(account)), Update::Ending(Ending::Imported)]
        {
            self.builder.update(0, update).context(NOT_A_SNAPSHOT)?;
        }
        let mut recording = self.builder.finish();
        recording.warnings.extend(warnings);
        Ok(recording)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Analysis;
    use proptest::prelude::*;
    use serde_json::json;

    fn pickled(events: &[(usize, u64, u64, u64)]) -> Vec<u8> {
        let frames = json!([{"filename": "a.py", "line": 1, "name": "f"}]);
        let event = |&(action, address, size, time): &(usize, u64, u64, u64)| json!({"action": Action::NAMED[action].1, "addr": address, "size": size, "time_us": time, "frames": frames});
        let blocks = json!([{"size": 1024, "requested_size": 1000, "state": "active_allocated"}, {"size": 1024, "state": "inactive"}]);
        let trace: Vec<_> = events.iter().map(event).collect();
        let snapshot = json!({"segments": [{"address": 4096, "blocks": blocks}], "device_traces": [trace]});
        serde_pickle::to_vec(&snapshot, Default::default()).unwrap()
    }

    fn number() -> impl Strategy<Value = u64> {
        prop_oneof![8 => (0..16u64).prop_map(|n| 512 * n), 1 => any::<u64>(), 1 => Just(u64::MAX - 600)]
    }

    /// Whatever is read must be fit for the analysis.
    fn check(bytes: &[u8]) -> bool {
        let Ok(recording) = read(bytes, "a") else { return false };
        let (view, _) = recording.on_devices(None).unwrap();
        Analysis::new(&view).findings.iter().all(|finding| finding.process < view.processes.len())
    }

    #[test]
    fn native_names_start_with_their_namespace() {
        let names =
            ["_object* torch::add<&f>(a, b c)", "operator new(unsigned long)", "at::(anonymous namespace)::f()"];
        assert_eq!(names.map(without_return_type), ["torch::add<&f>(a, b c)", names[1], names[2]]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_events_give_a_recording(events in prop::collection::vec((0..9usize, number(), 0..9000u64, number()), 0..40)) {
            prop_assert!(check(&pickled(&events)));
        }

        #[test]
        fn a_damaged_snapshot_is_refused_or_read(bytes in crate::testing::damage(pickled(&[(0, 4096, 1000, 5), (8, 0, 7, 9)]), 0..400)) {
            prop_assert_eq!(check(&bytes), read(&bytes, "a").is_ok());
        }
    }
}
