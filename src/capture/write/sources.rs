//! Gives frames their names, and the text of their lines from the target's source files.

use super::fileless::Lineage;
use super::source_text;
use crate::capture::raw_stacks::RawFrame;
use crate::heap::notebook::is_cell;
use crate::heap::pickled::NO_FILE;
use crate::pyframes::{Function, Scopes};
use crate::recording::{Frame, FrameKind, Record, is_installed};
use crate::remote::Subject;
use crate::remote::modules::packages::Packages;
use crate::unwind::{SourceLocation, Symbolizer};
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

const MOST_CACHED_BYTES: usize = 24 << 20;
/// Each takes a search of another process.
const MOST_PICKLED: usize = 256;
/// A longer line is generated or minified, and of no use to a reader.
const LONGEST_LINE: usize = 1000;

/// This many lines before and after each of the user's own are kept, to be listed with it.
const CONTEXT: u32 = 6;

struct SourceFile {
    text: String,
    is_newer: bool,
    scopes: OnceCell<Scopes>,
}

pub struct Sources {
    subject: Arc<dyn Subject>,
    process_started: SystemTime,
    cache: FxHashMap<String, Option<SourceFile>>,
    cached_bytes: usize,
    packages: Packages,
    /// Only of a live process.
    lineage: Option<Lineage>,
    /// Such as `In[12]`, by the file name that IPython has made up.
    cell_names: FxHashMap<String, String>,
    /// The files of pickled functions, where they were found.
    origins: FxHashMap<Arc<Function>, Option<String>>,
}

impl Sources {
    pub fn new(subject: Arc<dyn Subject>, process_started: SystemTime) -> Self {
        let (cache, packages, cell_names, origins) = Default::default();
        Self { subject, process_started, cache, cached_bytes: 0, packages, lineage: None, cell_names, origins }
    }

    /// Also looks for source in this process's memory, and in its ancestors.
    pub fn of_process(self, pid: i32) -> Self {
        Self { lineage: Some(Lineage::of(pid)), ..self }
    }

    fn file_of(&mut self, function: &Arc<Function>) -> String {
        let lineage = self.lineage.as_ref().filter(|_| function.file == NO_FILE && self.origins.len() < MOST_PICKLED);
        if let Some(lineage) = lineage {
            self.origins.entry(function.clone()).or_insert_with(|| lineage.file_of_pickled(function));
        }
        let origin = self.origins.get(function).cloned().flatten();
        self.shown_file(origin.as_ref().unwrap_or(&function.file))
    }

    /// What reports call a Python frame's file.
    fn shown_file(&mut self, file: &str) -> String {
        if let Some(name) = self.cell_names.get(file).filter(|name| self.cache.contains_key(*name)) {
            return name.clone();
        }
        let Some(lineage) = self.lineage.as_ref().filter(|_| is_cell(file)) else { return file.into() };
        let cell = lineage.cell(file);
        let name = cell.as_ref().and_then(|cell| cell.number).map_or(file.into(), |number| format!("In[{number}]"));
        let source = cell.map(|cell| SourceFile { text: cell.text, is_newer: false, scopes: OnceCell::new() });
        self.cache.insert(name.clone(), source);
        self.cell_names.insert(file.into(), name.clone());
        name
    }

    fn read(&self, path: &str) -> Option<(String, SystemTime)> {
        let may_be_pickled = path.ends_with(".py") && !path.starts_with('/');
        let of_ancestor = || self.lineage.as_ref().filter(|_| may_be_pickled)?.file(Path::new(path));
        source_text::read(self.subject.files(), Path::new(path)).or_else(of_ancestor)
    }

    fn get(&mut self, path: &str) -> Option<&SourceFile> {
        if !self.cache.contains_key(path) {
            if self.cached_bytes > MOST_CACHED_BYTES {
                self.cache.clear();
                self.cached_bytes = 0;
            }
            let source = self.read(path).map(|(text, modified)| SourceFile {
                text,
                is_newer: modified > self.process_started,
                scopes: OnceCell::new(),
            });
            self.cached_bytes += source.as_ref().map_or(0, |source| source.text.len());
            self.cache.insert(path.to_owned(), source);
        }
        self.cache.get(path)?.as_ref()
    }

    /// Outermost first, since inlining puts several at one address. Never empty.
    pub fn name(&mut self, symbolizer: &mut Symbolizer, raw: &RawFrame) -> Vec<Frame> {
        let mut frames = match raw {
            RawFrame::Layer(name) => vec![Frame::named(FrameKind::Missing, &**name)],
            RawFrame::Fixed(kind, name) => vec![Frame::named(*kind, *name)],
            RawFrame::Python(function, line) => {
                let file = &self.file_of(function);
                let frame = Frame::named(FrameKind::Python, self.qualified_name(function, file));
                let module =
                    if is_installed(file) { None } else { self.packages.folder_of(self.subject.files(), file) };
                vec![Frame { file: Some(file.clone()), line: Some(*line), module: module.map(Into::into), ..frame }]
            }
            RawFrame::Native(module, address) => {
                let frame = |place: SourceLocation| Frame {
                    file: place.file,
                    line: place.line,
                    module: Some(module.path.to_string_lossy().into_owned()),
                    inlined: place.inlined,
                    ..Frame::named(FrameKind::Native, place.function)
                };
                symbolizer.places(self.subject.files(), module, *address).into_iter().rev().map(frame).collect()
            }
        };
        for frame in &mut frames {
            self.add_text(frame);
            let path = if frame.kind == FrameKind::Python { &frame.file } else { &frame.module };
            frame.package = path.as_ref().and_then(|path| self.packages.package_of(self.subject.files(), path));
        }
        frames
    }

    fn add_text(&mut self, frame: &mut Frame) {
        let Some((source, line)) = frame.file.as_ref().and_then(|file| self.get(file)).zip(frame.line) else { return };
        let text = source.text.lines().nth((line as usize).wrapping_sub(1)).map(str::trim);
        frame.source = text.filter(|text| (1..=LONGEST_LINE).contains(&text.len())).map(str::to_owned);
        frame.source_is_newer = source.is_newer && frame.source.is_some();
    }

    /// The lines around a frame of the user's own code.
    pub fn context(&mut self, frame: &Frame) -> Option<Record> {
        let file = frame
            .file
            .as_ref()
            .filter(|file| frame.source.is_some() && !is_installed(file) && frame.library_path().is_none())?;
        let wanted = frame.line?.saturating_sub(CONTEXT)..=frame.line?.saturating_add(CONTEXT);
        let lines = (1..=*wanted.end()).zip(self.get(file)?.text.lines());
        let near = lines.filter(|(number, text)| wanted.contains(number) && text.len() <= LONGEST_LINE);
        Some(Record::Source(file.clone(), near.map(|(number, text)| (number, text.trim_end().into())).collect()))
    }

    fn qualified_name(&mut self, function: &Function, file: &str) -> String {
        if !function.is_qualified
            && let Some(source) = self.get(file)
        {
            return source
                .scopes
                .get_or_init(|| Scopes::scan(&source.text))
                .qualify(&function.name, function.first_line);
        }
        function.name.clone()
    }
}
