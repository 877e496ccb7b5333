//! A live process, seen through `/proc`.

use super::maps::{self, Mapping};
use super::{Memory, PAGE};
use rustc_hash::FxHashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

/// Why a process cannot be opened. Each message ends with the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "there is no such process\nCheck the PID with `ps`; inside a container, use the PID that the container sees."
    )]
    Missing,
    #[error(
        "it has already exited (a zombie that its parent {parent} has not collected)\nIts memory is gone. Start it again, and attach while it runs."
    )]
    Zombie { parent: String },
    #[error("it is a kernel thread, which has no memory of its own\nGive the PID of a program.")]
    KernelThread,
    #[error("it is a 32-bit program\nmemattach records only 64-bit x86-64 programs; use a 64-bit build.")]
    Not64Bit,
    #[error("that is memattach itself\nGive the PID of the program to record.")]
    Ourselves,
    #[error("{name} (pid {pid}) is already tracing it\nDetach {name}, then retry.")]
    Traced { name: String, pid: i32 },
    #[error("permission denied\n{0}")]
    Denied(String),
    #[error("{0}\nCheck that /proc is mounted and that the process is still running.")]
    Other(io::Error),
}

/// The `Key: value` lines of a `status` file.
pub struct Status(String);

impl Status {
    pub fn read(folder: impl Into<PathBuf>) -> io::Result<Self> {
        Self::from_file(folder.into().join("status"))
    }

    /// Any other file of that form.
    pub fn from_file(path: impl AsRef<std::path::Path>) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&fs::read(path)?).into_owned()))
    }

    /// Empty where the kernel has no such line.
    pub fn get(&self, key: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).unwrap_or_default().trim()
    }

    pub fn numbers(&self, key: &str) -> Vec<u32> {
        self.get(key).split_whitespace().filter_map(|number| number.parse().ok()).collect()
    }

    pub fn number(&self, key: &str) -> u32 {
        self.numbers(key).first().copied().unwrap_or(0)
    }

    /// Of a line in kB.
    pub fn bytes(&self, key: &str) -> u64 {
        self.get(key).trim_end_matches(" kB").parse::<u64>().map_or(0, |kibibytes| kibibytes << 10)
    }

    pub fn is_dead(&self) -> bool {
        self.get("State").starts_with(['Z', 'X'])
    }
}

pub struct Process {
    pub pid: i32,
    /// The `/proc` folder of a thread that runs: the main thread may have ended before the others.
    folder: PathBuf,
    /// Stays bound to the address space that was opened, so neither `exec` nor a reused PID can fool us.
    memory: File,
    statm: File,
}

impl Process {
    /// Opens the process that `id` names, or that thread `id` belongs to. Does not disturb it.
    pub fn open(id: i32) -> Result<Self, Refusal> {
        let explain = |error: io::Error| match error.kind() {
            ErrorKind::NotFound => Refusal::Missing,
            _ if error.raw_os_error() == Some(libc::ESRCH) => Refusal::Missing,
            ErrorKind::PermissionDenied => Refusal::Denied(super::permission::remedy(id)),
            _ => Refusal::Other(error),
        };
        let status = Status::read(format!("/proc/{id}")).map_err(explain)?;
        let pid = status.number("Tgid") as i32;
        if pid as u32 == std::process::id() {
            return Err(Refusal::Ourselves);
        }
        let (folder, status) = thread_ids(pid)
            .into_iter()
            .map(|tid| PathBuf::from(format!("/proc/{tid}")))
            .find_map(|folder| Status::read(&folder).ok().filter(|status| !status.is_dead()).map(|s| (folder, s)))
            .ok_or_else(|| Refusal::Zombie { parent: status.get("PPid").to_owned() })?;
        if status.get("VmSize").is_empty() {
            return Err(Refusal::KernelThread);
        }
        let memory = File::options().read(true).write(true).open(folder.join("mem")).map_err(explain)?;
        let statm = File::open(folder.join("statm")).map_err(explain)?;
        let mut identity = [0; 5];
        let executable = File::open(folder.join("exe")).and_then(|file| file.read_exact_at(&mut identity, 0));
        if executable.is_ok() && identity[4] != object::elf::ELFCLASS64.0 {
            return Err(Refusal::Not64Bit);
        }
        let is_ours = Status::read(format!("/proc/self/task/{}", status.number("TracerPid"))).is_ok();
        match tracer(&status).filter(|_| !is_ours) {
            Some(refusal) => Err(refusal),
            None => Ok(Self { pid, folder, memory, statm }),
        }
    }

    /// A file in the process's `/proc` folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn status(&self) -> io::Result<Status> {
        Status::read(&self.folder)
    }

    pub fn thread_status(&self, tid: i32) -> io::Result<Status> {
        Status::read(format!("/proc/{}/task/{tid}", self.pid))
    }

    pub fn threads(&self) -> Vec<i32> {
        thread_ids(self.pid)
    }

    pub fn descendants(&self) -> Vec<i32> {
        descendants(self.pid)
    }

    pub fn mappings(&self) -> io::Result<Vec<Mapping>> {
        Ok(maps::parse(&fs::read(self.path("maps"))?))
    }

    pub fn name(&self) -> String {
        self.status().map(|status| status.get("Name").to_owned()).unwrap_or_default()
    }

    pub fn command(&self) -> Vec<String> {
        command_line(&fs::read(self.path("cmdline")).unwrap_or_default())
    }

    pub fn auxiliary_vector(&self) -> Vec<u64> {
        super::memory::words(&fs::read(self.path("auxv")).unwrap_or_default()).collect()
    }

    fn statistic(&self, number: usize) -> Option<u64> {
        stat_field(self.path("stat"), number)?.parse().ok()
    }

    fn thread_field(&self, tid: i32, number: usize) -> Option<String> {
        stat_field(format!("/proc/{}/task/{tid}/stat", self.pid).into(), number)
    }

    pub fn thread_faults(&self, tid: i32) -> Option<u64> {
        self.thread_field(tid, 10)?.parse().ok()
    }

    pub fn is_running(&self, tid: i32) -> bool {
        self.thread_field(tid, 3).is_some_and(|state| state == "R")
    }

    /// The number by which a thread knows itself, which differs from ours inside a PID namespace.
    pub fn own_tid(&self, tid: i32) -> Option<u32> {
        self.thread_status(tid).ok()?.numbers("NSpid").last().copied()
    }

    /// All threads' together.
    pub fn faults(&self) -> u64 {
        stat_field(format!("/proc/{}/stat", self.pid).into(), 10).and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    /// A variable of the environment that it was started with.
    pub fn variable(&self, name: &str) -> Option<String> {
        variable(&command_line(&fs::read(self.path("environ")).ok()?), name)
    }

    /// As `waitpid` would give it, until its parent has collected that.
    pub fn exit_status(&self) -> Option<u64> {
        self.statistic(52).filter(|_| self.status().is_ok_and(|status| status.is_dead()))
    }

    /// Such as one of our own helpers.
    pub fn runs_memattach(&self) -> bool {
        let identity = |path: PathBuf| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        identity(self.path("exe")) == identity("/proc/self/exe".into())
    }

    /// Whether it has come from `fork`, and run no program of its own since.
    pub fn is_forked(&self) -> bool {
        const PF_FORKNOEXEC: u64 = 0x40;
        self.statistic(9).is_some_and(|flags| flags & PF_FORKNOEXEC != 0)
    }

    pub fn virtual_size(&self) -> u64 {
        self.statistic(23).unwrap_or(0)
    }

    pub fn started(&self) -> SystemTime {
        const TICK: Duration = Duration::from_millis(10);
        let uptime =
            nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from);
        // Rounded up, so that a file written just before the start is not taken for a newer one.
        let after_boot = TICK.mul_f64(self.statistic(22).unwrap_or(0) as f64 + 2.0);
        SystemTime::now() - uptime + after_boot
    }

    pub fn heap_start(&self) -> u64 {
        self.statistic(47).unwrap_or(0)
    }

    /// The main thread's first stack pointer.
    pub fn stack_start(&self) -> u64 {
        self.statistic(28).unwrap_or(0)
    }

    /// Resident bytes, or `None` once the process has let go of its memory.
    pub fn rss(&self) -> Option<u64> {
        let mut text = [0; 128];
        let length = self.statm.read_at(&mut text, 0).ok()?;
        let pages: u64 = std::str::from_utf8(&text[..length]).ok()?.split(' ').nth(1)?.parse().ok()?;
        (pages > 0).then_some(pages * PAGE)
    }

    /// False once the address space that we opened is gone, by death or by `exec`.
    pub fn has_memory(&self) -> bool {
        // Nothing is mapped there, which is an error only for as long as there is an address space to ask.
        !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// Writes as a debugger does, into code as well.
    pub fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, at)
    }
}

impl Memory for Process {
    // Not `process_vm_readv`: it pins pages, which un-shares what `fork` shared.
    fn read_some(&self, at: u64, into: &mut [u8]) -> usize {
        self.memory.read_at(into, at).unwrap_or(0)
    }
}

pub fn all_pids() -> Vec<i32> {
    numbered_entries("/proc")
}

/// Parents come before their children.
pub fn descendants(pid: i32) -> Vec<i32> {
    let mut children = FxHashMap::<i32, Vec<i32>>::default();
    for child in all_pids() {
        let parent = stat_field(format!("/proc/{child}/stat").into(), 4).and_then(|parent| parent.parse().ok());
        parent.into_iter().for_each(|parent| children.entry(parent).or_default().push(child));
    }
    // Each list is taken once, so a PID that was reused meanwhile cannot make a loop.
    let (mut family, mut visited) = (children.remove(&pid).unwrap_or_default(), 0);
    while let Some(member) = family.get(visited) {
        family.extend(children.remove(member).unwrap_or_default());
        visited += 1;
    }
    family
}

pub fn variable(environment: &[String], name: &str) -> Option<String> {
    environment.iter().find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

pub fn command_line(bytes: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').split('\0').map(str::to_owned).collect()
}

/// A field of a `stat` file from the third on, counted as proc(5) does.
fn stat_field(path: PathBuf, number: usize) -> Option<String> {
    let text = fs::read(path).ok()?;
    // The second field is the name, which may hold anything.
    let after_name = text.rsplit(|&byte| byte == b')').next()?;
    Some(std::str::from_utf8(after_name).ok()?.split_whitespace().nth(number - 3)?.to_owned())
}

/// Names the debugger that holds a thread, if one does.
pub fn tracer(thread: &Status) -> Option<Refusal> {
    let pid = Some(thread.number("TracerPid") as i32).filter(|&pid| pid != 0)?;
    let name = Status::read(format!("/proc/{pid}")).map_or("a debugger".into(), |status| status.get("Name").into());
    Some(Refusal::Traced { name, pid })
}

/// The main thread comes first.
fn thread_ids(pid: i32) -> Vec<i32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

fn numbered_entries(folder: &str) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
