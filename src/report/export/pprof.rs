//! A heap profile for pprof, Parca and Alloy, with Go's four values. The messages are those of `profile.proto`.

use crate::analysis::{Analysis, Selection, Shown, View};
use crate::recording::{FrameKind, Process};
use crate::report::printable;
use prost::Message;
use rustc_hash::FxHashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

const VALUES: [(&str, &str); 4] =
    [("alloc_objects", "count"), ("alloc_space", "bytes"), ("inuse_objects", "count"), ("inuse_space", "bytes")];
/// Made-up addresses lie below this.
const ADDRESS_LIMIT: u64 = 1 << 47;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    period: u64,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    name: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Clone, Message)]
struct Label {
    #[prost(uint64, tag = "1")]
    key: u64,
    #[prost(uint64, tag = "2")]
    text: u64,
}

/// It has no build ID, so that no reader looks up the made-up addresses in the real file.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "3")]
    limit: u64,
    #[prost(uint64, tag = "5")]
    file: u64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
    #[prost(bool, tag = "8")]
    has_files: bool,
    #[prost(bool, tag = "9")]
    has_lines: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    /// Alloy tells stacks apart by their addresses alone, from one profile to the next. Python's frames have none,
    /// and inlined ones share theirs, so each is a hash of what the frame is.
    #[prost(uint64, tag = "3")]
    address: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint32, tag = "2")]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

struct Builder<'a> {
    analysis: &'a Analysis<'a>,
    profile: Profile,
    strings: FxHashMap<String, u64>,
    /// By the index of the file's name.
    mappings: FxHashMap<u64, u64>,
    locations: FxHashMap<Shown, u64>,
}

impl<'a> Builder<'a> {
    fn new(analysis: &'a Analysis<'a>, default_value: usize) -> Self {
        let (profile, strings, mappings, locations) = Default::default();
        let mut this = Self { analysis, profile, strings, mappings, locations };
        this.string("");
        this.profile.sample_types = VALUES.into_iter().map(|names| this.value_type(names)).collect();
        this.profile.default_sample_type = this.string(VALUES[default_value].0);
        // Collectors name a heap profile by Go's period type. The values are scaled already, so the period is 1.
        this.profile.period_type = Some(this.value_type(("space", "bytes")));
        this.profile.period = 1;
        // The first mapping is the program, and takes the frames that are not native.
        let program = analysis.recording.processes.first().map_or("", |process| &process.identity.executable);
        this.mapping(program);
        this
    }

    fn string(&mut self, text: &str) -> u64 {
        *self.strings.entry(printable(text)).or_insert_with_key(|text| {
            self.profile.strings.push(text.clone());
            self.profile.strings.len() as u64 - 1
        })
    }

    fn value_type(&mut self, (name, unit): (&str, &str)) -> ValueType {
        ValueType { name: self.string(name), unit: self.string(unit) }
    }

    fn mapping(&mut self, path: &str) -> u64 {
        let file = self.string(path);
        *self.mappings.entry(file).or_insert_with(|| {
            let (id, limit) = (self.profile.mappings.len() as u64 + 1, ADDRESS_LIMIT);
            self.profile.mappings.push(Mapping {
                id,
                limit,
                file,
                has_functions: true,
                has_files: true,
                has_lines: true,
            });
            id
        })
    }

    fn location(&mut self, shown: Shown) -> u64 {
        if let Some(&id) = self.locations.get(&shown) {
            return id;
        }
        let (analysis, id) = (self.analysis, self.profile.locations.len() as u64 + 1);
        let frame = analysis.frame(shown);
        let name = frame.map_or_else(|| analysis.full_name(shown), |frame| frame.name.clone());
        let file = frame.and_then(|frame| frame.file.as_deref().or(frame.module.as_deref())).unwrap_or_default();
        let line = frame.and_then(|frame| frame.line).unwrap_or(0);
        let module = frame.filter(|frame| frame.kind == FrameKind::Native).and_then(|frame| frame.module.as_deref());
        let mut hasher = DefaultHasher::new();
        (&name, file, line, module).hash(&mut hasher);
        let (mapping, address) = (module.map_or(1, |path| self.mapping(path)), hasher.finish() % ADDRESS_LIMIT);
        let function = Function { id, name: self.string(&name), file: self.string(file) };
        self.profile.functions.push(function);
        self.profile.locations.push(Location { id, mapping, address, lines: vec![Line { function: id, line }] });
        self.locations.insert(shown, id);
        id
    }

    fn labels(&mut self, process: &Process) -> Vec<Label> {
        let identity = &process.identity;
        let pid = (!process.is_imported()).then(|| identity.pid.to_string());
        let labels =
            [("pid", pid), ("program", Some(identity.title())), ("rank", identity.rank.map(|it| it.to_string()))];
        let known = labels.into_iter().filter_map(|(key, text)| Some((key, text.filter(|text| !text.is_empty())?)));
        known.map(|(key, text)| Label { key: self.string(key), text: self.string(&text) }).collect()
    }

    /// `held` gives the two `inuse` values.
    fn add_process(&mut self, number: usize, held: &Selection) {
        let analysis = self.analysis;
        let process = &analysis.recording.processes[number];
        let labels = self.labels(process);
        let mut add = |path: Vec<Shown>, values: Vec<u64>| {
            let locations = path.into_iter().rev().map(|shown| self.location(shown)).collect();
            self.profile.samples.push(Sample { locations, values, labels: labels.clone() });
        };
        if held.view == View::Holders {
            for (path, tally) in analysis.holder_paths(number) {
                add(path, vec![0, 0, tally.count, tally.bytes]);
            }
            return;
        }
        for (stack, id) in process.stacks.iter().zip(0..) {
            let columns = [&Selection::ALLOCATED, held].into_iter();
            let values = columns.flat_map(|it| [it.blocks(process, id), it.amount(process, id).bytes as u64]).collect();
            add(analysis.recording.frames_of(stack).into_iter().map(Shown::Frame).collect(), values);
        }
    }

    fn finish(mut self, unix_ms: u64, duration_ms: u64) -> Vec<u8> {
        self.profile.time_nanos = unix_ms.saturating_mul(1_000_000);
        self.profile.duration_nanos = duration_ms.saturating_mul(1_000_000);
        crate::report::gzipped(&self.profile.encode_to_vec())
    }
}

/// The two `inuse` values are those of the selected view.
pub fn render(analysis: &Analysis, selection: &Selection) -> Vec<u8> {
    let (default_value, held) = if selection.view == View::Allocated { (1, &Selection::LIVE) } else { (3, selection) };
    let (mut builder, processes) = (Builder::new(analysis, default_value), &analysis.recording.processes);
    for number in 0..processes.len() {
        builder.add_process(number, held);
    }
    let began = processes.iter().map(|process| process.identity.began_unix_ms).min();
    builder.finish(began.unwrap_or(0), analysis.quality.elapsed_ms)
}

/// The processes that run, as they are at the end of a recording that goes on. `None` if there are none.
/// It has no duration, since Parca takes a profile with one for a difference and adds it to the others.
pub fn render_present(analysis: &Analysis) -> Option<Vec<u8>> {
    let (mut builder, mut now) = (Builder::new(analysis, 3), None);
    for (number, process) in analysis.recording.processes.iter().enumerate().filter(|(_, it)| it.ending.is_none()) {
        builder.add_process(number, &Selection::LIVE);
        now = now.max(Some(process.identity.began_unix_ms.saturating_add(process.progress.elapsed_ms)));
    }
    Some(builder.finish(now?, 0))
}
