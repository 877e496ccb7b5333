//! What each frame is called in a picture, whose code it is, and whether it is mere plumbing.

use super::names::{cython_name, file_name, project_path, without_lists};
use crate::recording::{Frame, FrameKind, Holder, Origin, Recording, command_name, is_installed, is_libc};
use rustc_hash::FxHashSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    User,
    Library,
    Native,
    Allocator,
    /// Stands for other frames, folded or unknown.
    Marker,
    Gpu,
}

impl Role {
    pub const ALL: [Self; 6] = [Self::User, Self::Library, Self::Native, Self::Allocator, Self::Marker, Self::Gpu];

    pub fn description(self, of_holders: bool) -> &'static str {
        match self {
            Self::Allocator if of_holders => "what is held",
            Self::Marker if of_holders => "no holder",
            Self::User => "your code",
            Self::Library => "Python library",
            Self::Native => "native code",
            Self::Allocator => "allocator",
            Self::Marker => "folded or unknown frames",
            Self::Gpu => "GPU allocator",
        }
    }
}

/// Frames that say nothing about why memory was allocated. In a mixed run, the last kind here names the fold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Plumbing {
    /// Starting a thread, or passing a call on.
    Calling,
    Interpreter,
    Dispatcher,
    Import,
    /// No frame's own kind: it stands for repeats of the frame before it.
    Recursion,
}

impl Plumbing {
    pub fn marker(self) -> &'static str {
        match self {
            Self::Calling => "[call plumbing]",
            Self::Interpreter => "[Python interpreter]",
            Self::Dispatcher => "[PyTorch internals]",
            Self::Import => "[import machinery]",
            Self::Recursion => "[recursion]",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub name: String,
    /// Such as `model.py:88` or `libc.so.6`; may be empty.
    pub place: String,
    pub role: Role,
    pub plumbing: Option<Plumbing>,
}

impl Label {
    /// Whether it is where a program or a thread begins, which is behind every stack alike.
    pub fn is_thread_start(&self) -> bool {
        THREAD_STARTS.contains(&self.name.as_str())
    }

    pub fn marker(name: impl Into<String>) -> Self {
        Self { name: name.into(), place: String::new(), role: Role::Marker, plumbing: None }
    }

    pub fn of_holder(holder: &Holder) -> Self {
        let (place, role) = match holder.origin {
            Origin::User => (holder.type_name.clone(), Role::User),
            Origin::Library => (holder.type_name.clone(), Role::Library),
            Origin::Native => (String::new(), Role::Native),
            _ => (String::new(), Role::Marker),
        };
        Self { name: holder.step.clone(), place, role, plumbing: None }
    }

    /// Name first, then place.
    pub fn text(&self) -> String {
        if self.place.is_empty() { self.name.clone() } else { format!("{}  {}", self.name, self.place) }
    }
}

/// `torch.compile` names the files that it writes by a hash, wherever its cache is.
fn is_from_inductor(file: &str) -> bool {
    let hash = file_name(file).strip_prefix('c').and_then(|name| name.strip_suffix(".py"));
    hash.is_some_and(|hash| hash.len() == 51 && hash.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'2'..=b'7')))
}

const THREAD_STARTS: [&str; 12] = [
    "_start",
    "__libc_start_main",
    "__libc_start_call_main",
    "libc_start_main_stage2",
    "clone",
    "clone3",
    "__clone",
    "__clone3",
    "start_thread",
    "execute_native_thread_routine",
    "std::rt::lang_start_internal",
    "std::rt::lang_start",
];
const TORCH_LIBRARIES: [&str; 2] = ["libtorch", "libc10"];
/// Of PyTorch's own native frames, only operators, the steps of a backward pass and this one tell a reader anything.
const TORCH_ALLOCATOR: &str = "c10::alloc_cpu";
/// Python frames that only pass a call on, by the end of their path and of their name.
const CALL_WRAPPERS: [(&str, &str); 7] = [
    ("torch/nn/modules/module.py", "_call_impl"),
    ("torch/utils/_contextlib.py", "decorate_context"),
    ("threading.py", "._bootstrap"),
    ("threading.py", "._bootstrap_inner"),
    ("threading.py", "Thread.run"),
    ("<frozen runpy>", "_run_module_as_main"),
    ("<frozen runpy>", "_run_code"),
];
/// How the lines of a package's launcher begin. One of them tidies the command's name.
const LAUNCHER_LINES: [&str; 5] = ["import ", "from ", "if ", "sys.argv[0] =", "sys.exit("];
/// Native functions that only lead from Python into an extension, by a part of their name.
const TRAMPOLINES: [&str; 12] = [
    "__Pyx_CyFunction",
    "__Pyx_PyObject_Call",
    "__Pyx_PyObject_FastCall",
    "__Pyx__PyObject_Call",
    "__Pyx_PyFunction_FastCall",
    "__pyx_FusedFunction",
    "pybind11::cpp_function",
    "pybind11::detail::",
    "nanobind::detail::",
    "::trampoline",
    "dispatcher_vectorcall",
    "ffi_call",
];
const STANDARD_NAMESPACES: [&str; 6] = ["std::", "core::", "alloc::", "__gnu_cxx::", "__rust", "operator new"];

/// A label for each of these frames of the recording.
pub fn of_frames(recording: &Recording, frames: &[Frame]) -> Vec<Label> {
    let identities = || recording.processes.iter().map(|process| &process.identity);
    let scripts = identities().filter_map(|identity| identity.command.iter().find(|word| word.ends_with(".py")));
    let script_folders = scripts.filter_map(|script| Some(script.rsplit_once('/')?.0));
    let context = Context {
        recording,
        roots: script_folders.chain(identities().map(|identity| identity.working_directory.as_str())).collect(),
        interpreters: identities().filter_map(|identity| Some(identity.python.as_ref()?.1.as_str())).collect(),
        executables: identities().map(|identity| identity.executable.as_str()).collect(),
        launchers: launchers(&recording.frames),
    };
    frames.iter().map(|frame| context.label(frame)).collect()
}

/// The commands that installers write for a package, such as `bin/pytest`. They only import a function and call it.
fn launchers(frames: &[Frame]) -> FxHashSet<&str> {
    let is_command = |file: &&str| command_name(file).is_some();
    let in_commands = || frames.iter().filter_map(|frame| Some((frame.file.as_deref().filter(is_command)?, frame)));
    let starts_with = |frame: &Frame, start: &str| {
        frame.name == "<module>" && frame.source.as_ref().is_some_and(|line| line.starts_with(start))
    };
    let mut files: FxHashSet<_> =
        in_commands().filter(|(_, frame)| starts_with(frame, "sys.exit(")).map(|(file, _)| file).collect();
    for (file, frame) in in_commands() {
        if !LAUNCHER_LINES.iter().any(|start| starts_with(frame, start)) {
            files.remove(file);
        }
    }
    files
}

struct Context<'a> {
    recording: &'a Recording,
    roots: Vec<&'a str>,
    interpreters: Vec<&'a str>,
    executables: Vec<&'a str>,
    launchers: FxHashSet<&'a str>,
}

impl Context<'_> {
    fn label(&self, frame: &Frame) -> Label {
        match frame.kind {
            FrameKind::Python => self.python(frame),
            FrameKind::Native => self.native(frame),
            FrameKind::Missing => Label::marker(&frame.name),
            FrameKind::Device => Label { role: Role::Gpu, ..Label::marker(&frame.name) },
            _ => Label { role: Role::Allocator, ..Label::marker(&frame.name) },
        }
    }

    fn python(&self, frame: &Frame) -> Label {
        let file = frame.file.as_deref().unwrap_or_default();
        let in_library = frame.library_path();
        let path = in_library.unwrap_or_else(|| project_path(file, &self.roots));
        let plumbing = in_library.and_then(|path| match path {
            _ if path.starts_with("<frozen importlib") || path.starts_with("importlib/") => Some(Plumbing::Import),
            _ if path == "torch/_ops.py" => Some(Plumbing::Dispatcher),
            _ => CALL_WRAPPERS
                .iter()
                .any(|&(file, name)| path == file && frame.name.ends_with(name))
                .then_some(Plumbing::Calling),
        });
        let is_launcher = self.launchers.contains(file);
        let plumbing = plumbing.or(is_launcher.then_some(Plumbing::Calling));
        // Code made by `exec` or typed at a prompt has no file to send the user to.
        let is_generated =
            file.starts_with('<') && frame.name != "<module>" && !file.contains("input") && file != "<stdin>";
        let is_generated = is_generated || is_launcher || is_from_inductor(file);
        let role = if (in_library.is_some() && !self.recording.is_own(frame)) || is_generated {
            Role::Library
        } else {
            Role::User
        };
        Label { name: frame.name.clone(), place: format!("{path}:{}", frame.line.unwrap_or(0)), role, plumbing }
    }

    fn native(&self, frame: &Frame) -> Label {
        let module = frame.module.as_deref().unwrap_or_default();
        let mut name = cython_name(&frame.name).unwrap_or_else(|| without_lists(&frame.name));
        let is_libc = is_libc(module);
        let is_python = self.interpreters.contains(&module)
            || (!self.interpreters.is_empty() && file_name(module).starts_with("python"));
        let operator = name
            .strip_prefix("at::_ops::")
            .and_then(|rest| rest.strip_suffix("::call"))
            .map(|op| format!("aten::{op}"))
            .or_else(|| Some(name.strip_prefix("torch::autograd::generated::")?.strip_suffix("::apply")?.to_owned()));
        let is_torch = TORCH_LIBRARIES.iter().any(|prefix| file_name(module).starts_with(prefix))
            || ["at::", "c10::", "torch::"].iter().any(|prefix| name.starts_with(prefix));
        let plumbing = if operator.is_some() {
            None
        } else if THREAD_STARTS.contains(&name.as_str()) || (is_libc && name.contains("+0x")) {
            Some(Plumbing::Calling)
        } else if is_python {
            Some(Plumbing::Interpreter)
        } else if TRAMPOLINES.iter().any(|part| name.contains(part)) {
            Some(Plumbing::Calling)
        } else if is_torch && !name.ends_with(TORCH_ALLOCATOR) {
            Some(Plumbing::Dispatcher)
        } else {
            None
        };
        // In `<T as alloc::Trait>::method`, a type without a path is not the user's, so the trait tells whose code it is.
        let of_trait = frame.name.split_once(" as ").filter(|(own_type, _)| !own_type.contains("::"));
        let owner = of_trait.map_or(name.as_str(), |(_, rest)| rest);
        let is_standard = STANDARD_NAMESPACES.iter().any(|prefix| owner.starts_with(prefix))
            || frame.file.as_deref().is_some_and(is_installed);
        // A library is the user's if its source is here; without Python, so is the program itself.
        let is_installed_library = frame.package.is_some() || module.contains("/lib-dynload/");
        let is_own = (frame.source.is_some() && !is_installed_library)
            || (self.interpreters.is_empty() && self.executables.contains(&module));
        let role = if is_own && !is_standard && !is_libc && plumbing.is_none() { Role::User } else { Role::Native };
        let place = match (&frame.file, frame.line) {
            (Some(file), Some(line)) if role == Role::User => format!("{}:{line}", project_path(file, &self.roots)),
            (Some(file), Some(line)) => format!("{}:{line}", file_name(file)),
            _ if operator.is_some() || name.starts_with(file_name(module)) => String::new(),
            _ => file_name(module).to_owned(),
        };
        name = operator.unwrap_or(name);
        Label { name, place, role, plumbing }
    }
}
