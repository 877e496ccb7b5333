//! A live process, seen through `/proc`.

use super::environment::command_line;
use super::environment::variable;
use super::live_thread::{LiveThread, Resident};
use super::maps::{self, Mapping};
use super::permission;
use super::pids::{descendants, stat, thread_ids};
use super::refusal::Refusal;
use super::refusal::{tracer, why_without_memory};
use super::status::Status;
use crate::arch::{self, Architecture, PageSize, Platform};
use crate::common::locked;
use crate::remote::Memory;
use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

pub struct Process {
    pub pid: i32,
    pub platform: Platform,
    thread: Mutex<LiveThread>,
    /// Can be read until the process has been collected, so a reused PID is not taken for it.
    main_statm: File,
    /// Stays bound to the address space that was opened, so neither `exec` nor a reused PID can fool us.
    memory: File,
}

/// A stop by job control or SIGSTOP.
#[derive(Clone, Copy)]
pub struct JobStop {
    /// How long the process had run its own code by then.
    user_ticks: u64,
}

/// By the class in its ELF header. A program that cannot be read is taken to be like ourselves.
fn pointer_width(executable: &std::path::Path) -> u8 {
    let mut identity = [0; 5];
    match File::open(executable).and_then(|file| file.read_exact_at(&mut identity, 0)) {
        Ok(()) => arch::pointer_width(object::elf::FileClass(identity[4])),
        Err(_) => size_of::<usize>() as u8,
    }
}

impl Process {
    /// Opens the process that `id` names, or that thread `id` belongs to. Does not disturb it.
    pub fn open(id: i32) -> Result<Self, Refusal> {
        if permission::is_barred_by_gvisor() {
            return Err(Refusal::Gvisor);
        }
        let explain = |error: io::Error| match error.kind() {
            ErrorKind::NotFound if permission::is_hidden(id) => Refusal::Denied(permission::remedy(id)),
            ErrorKind::NotFound => Refusal::Missing,
            _ if error.raw_os_error() == Some(libc::ESRCH) => Refusal::Missing,
            ErrorKind::PermissionDenied => Refusal::Denied(permission::remedy(id)),
            _ => Refusal::Other(error),
        };
        let pid = Status::read(format!("/proc/{id}")).map_err(explain)?.number("Tgid") as i32;
        if pid as u32 == std::process::id() {
            return Err(Refusal::Ourselves);
        }
        let main_statm = File::open(format!("/proc/{pid}/statm")).map_err(explain)?;
        let thread = LiveThread::find(pid).ok_or_else(|| why_without_memory(pid))?;
        let folder = PathBuf::from(format!("/proc/{}", thread.tid));
        let status = Status::read(&folder).map_err(explain)?;
        let memory = File::options().read(true).write(true).open(folder.join("mem")).map_err(explain)?;
        let pointer_width = pointer_width(&folder.join("exe"));
        if pointer_width != 8 {
            return Err(Refusal::Not64Bit);
        }
        let platform = Platform { architecture: Architecture::HOST, pointer_width, page_size: PageSize::of_host() };
        let is_ours = Status::read(format!("/proc/self/task/{}", status.number("TracerPid"))).is_ok();
        match tracer(&status).filter(|_| !is_ours) {
            Some(refusal) => Err(refusal),
            None => Ok(Self { pid, platform, thread: Mutex::new(thread), main_statm, memory }),
        }
    }

    /// A thread that has the memory, and the resident bytes. Moves on to another thread when the last one has ended.
    fn follow_threads(&self) -> Option<(i32, Resident)> {
        let mut thread = locked(&self.thread);
        loop {
            if let Some(resident) = thread.resident() {
                return Some((thread.tid, resident));
            }
            self.main_statm.read_at(&mut [0], 0).ok()?;
            *thread = LiveThread::find(self.pid)?;
        }
    }

    /// A thread that still runs, or the main one if none does.
    pub fn live_thread(&self) -> i32 {
        self.follow_threads().map_or(self.pid, |(tid, _)| tid)
    }

    /// A file in the process's `/proc` folder. Use it at once: the folder is that of a thread, which may end.
    pub fn path(&self, name: &str) -> PathBuf {
        PathBuf::from(format!("/proc/{}/{name}", self.live_thread()))
    }

    /// Reads again through another thread if the first ends meanwhile.
    fn read_file(&self, name: &str) -> io::Result<Vec<u8>> {
        const MOST_THREADS_TRIED: usize = 8;
        for _ in 1..MOST_THREADS_TRIED {
            let path = self.path(name);
            let bytes = fs::read(&path);
            if path == self.path(name) {
                return bytes;
            }
        }
        fs::read(self.path(name))
    }

    pub fn status(&self) -> io::Result<Status> {
        Ok(Status::parse(&self.read_file("status")?))
    }

    /// Whether job control or SIGSTOP has stopped it. A stop by a tracer does not count.
    pub fn is_stopped(&self) -> bool {
        self.job_stop().is_some()
    }

    /// That stop, if there is one now.
    pub fn job_stop(&self) -> Option<JobStop> {
        let stat = self.thread_stat(self.live_thread()).filter(|stat| stat.state == 'T')?;
        Some(JobStop { user_ticks: stat.utime })
    }

    /// Being runnable is no sign of that, since a stopped thread is woken for a moment whenever a tracer lets it go.
    pub fn has_run_since(&self, stop: JobStop) -> bool {
        // Even such a moment may complete a tick.
        self.thread_stat(self.live_thread()).is_none_or(|stat| stat.state == 'S' || stat.utime > stop.user_ticks + 1)
    }

    /// `None` if a thread is running, since the kernel adds up that one's time only now and then.
    pub fn run_time_at_rest(&self) -> Option<Duration> {
        let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(self.pid)).ok()?;
        let is_at_rest = |tid: i32| self.thread_stat(tid).is_some_and(|stat| stat.state != 'R');
        self.threads().into_iter().all(is_at_rest).then(|| clock.now().ok().map(Duration::from))?
    }

    pub fn thread_status(&self, tid: i32) -> io::Result<Status> {
        Status::read(format!("/proc/{}/task/{tid}", self.pid))
    }

    /// How often its present threads have given up their processors.
    pub fn context_switches(&self) -> u64 {
        let of_thread = |tid| self.thread_status(tid).ok()?.get("voluntary_ctxt_switches").parse::<u64>().ok();
        self.threads().into_iter().filter_map(of_thread).sum()
    }

    pub fn threads(&self) -> Vec<i32> {
        thread_ids(self.pid)
    }

    pub fn descendants(&self) -> Vec<i32> {
        descendants(self.pid)
    }

    /// Its living children that run no program of their own, and so share its pages. In order.
    pub fn forked_children(&self) -> Vec<i32> {
        let mut children = Vec::new();
        for tid in self.threads() {
            let list = fs::read_to_string(format!("/proc/{}/task/{tid}/children", self.pid)).unwrap_or_default();
            children.extend(list.split_whitespace().filter_map(|child| child.parse::<i32>().ok()));
        }
        children.retain(|&child| stat(child).is_some_and(|stat| is_forked(&stat) && stat.vsize > 0));
        children.sort_unstable();
        children
    }

    pub fn mappings(&self) -> io::Result<Vec<Mapping>> {
        Ok(maps::parse(&self.read_file("maps")?))
    }

    pub fn name(&self) -> String {
        self.thread_status(self.pid).map(|status| status.get("Name").to_owned()).unwrap_or_default()
    }

    pub fn command(&self) -> Vec<String> {
        command_line(&self.read_file("cmdline").unwrap_or_default())
    }

    pub fn auxiliary_vector(&self) -> Vec<u64> {
        crate::remote::memory::words(&self.read_file("auxv").unwrap_or_default()).collect()
    }

    /// With the figures of its memory, which the main thread lacks once it has ended.
    fn live_stat(&self) -> Option<Stat> {
        Stat::from_read(self.read_file("stat").ok()?.as_slice()).ok()
    }

    fn thread_stat(&self, tid: i32) -> Option<Stat> {
        Stat::from_file(format!("/proc/{}/task/{tid}/stat", self.pid)).ok()
    }

    pub fn thread_faults(&self, tid: i32) -> Option<u64> {
        self.thread_stat(tid).map(|stat| stat.minflt + stat.majflt)
    }

    pub fn is_running(&self, tid: i32) -> bool {
        self.thread_stat(tid).is_some_and(|stat| stat.state == 'R')
    }

    /// The number by which a thread knows itself, which differs from ours inside a PID namespace.
    pub fn own_tid(&self, tid: i32) -> Option<u32> {
        self.thread_status(tid).ok()?.numbers("NSpid").last().copied()
    }

    /// Found without stopping the thread. This works only with glibc.
    pub fn thread_pointer(&self, tid: i32) -> Option<u64> {
        arch::thread_pointer_near(self, crate::sys::robust_list(tid))
    }

    /// Whether this signal has no effect on it.
    pub fn ignores(&self, signal: i32) -> bool {
        let Ok(status) = self.status() else { return false };
        let is_in = |key| u64::from_str_radix(status.get(key), 16).is_ok_and(|set| set >> ((signal - 1) % 64) & 1 == 1);
        is_in("SigIgn") || ([libc::SIGCHLD, libc::SIGURG, libc::SIGWINCH].contains(&signal) && !is_in("SigCgt"))
    }

    /// Whether the processor checks its return addresses against a second stack.
    pub fn has_shadow_stack(&self) -> bool {
        let capabilities = crate::remote::subject::auxiliary_entry(&self.auxiliary_vector(), libc::AT_HWCAP);
        let Some(sign) = arch::shadow_stack_sign(capabilities.unwrap_or(0)) else { return false };
        let text = self.read_file(sign.file).unwrap_or_default();
        let has_word = |rest: &str| rest.split_whitespace().any(|word| word == sign.word);
        String::from_utf8_lossy(&text).lines().filter_map(|line| line.strip_prefix(sign.key)).any(has_word)
    }

    /// The page faults of all its threads together.
    pub fn faults(&self) -> u64 {
        stat(self.pid).map_or(0, |stat| stat.minflt + stat.majflt)
    }

    /// The page faults of the children that have ended, and that it has waited for.
    pub fn collected_faults(&self) -> u64 {
        stat(self.pid).map_or(0, |stat| stat.cminflt + stat.cmajflt)
    }

    /// A variable of the environment that it was started with.
    pub fn variable(&self, name: &str) -> Option<String> {
        variable(&command_line(&self.read_file("environ").ok()?), name)
    }

    /// As `waitpid` would give it, until its parent has collected that.
    pub fn exit_status(&self) -> Option<u64> {
        let code = stat(self.pid)?.exit_code?;
        self.status().ok()?.is_dead().then_some(code as u64)
    }

    /// Whether it runs the same program as we do, as our own child processes do.
    pub fn runs_memattach(&self) -> bool {
        let identity = |path: PathBuf| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        identity(self.path("exe")) == identity("/proc/self/exe".into())
    }

    /// Whether it has come from `fork`, and run no program of its own since.
    pub fn is_forked(&self) -> bool {
        self.thread_stat(self.pid).is_some_and(|stat| is_forked(&stat))
    }

    pub fn virtual_size(&self) -> u64 {
        self.live_stat().map_or(0, |stat| stat.vsize)
    }

    pub fn started(&self) -> SystemTime {
        const TICK: Duration = Duration::from_millis(10);
        let uptime =
            nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from);
        // Rounded up, so that a file written just before the start is not taken for a newer one.
        let after_boot = TICK.mul_f64(self.thread_stat(self.pid).map_or(0, |stat| stat.starttime) as f64 + 2.0);
        SystemTime::now() - uptime + after_boot
    }

    pub fn heap_start(&self) -> u64 {
        self.live_stat().and_then(|stat| stat.start_brk).unwrap_or(0)
    }

    /// The main thread's first stack pointer.
    pub fn stack_start(&self) -> u64 {
        self.live_stat().map_or(0, |stat| stat.startstack)
    }

    /// Resident bytes, or `None` once the process has let go of its memory.
    pub fn rss(&self) -> Option<u64> {
        self.follow_threads().map(|(_, resident)| resident.all)
    }

    /// Resident bytes: all, and those that belong to no file. Both are 0 once it has let go of its memory.
    pub fn rss_and_anonymous(&self) -> (u64, u64) {
        let (_, resident) = self.follow_threads().unwrap_or_default();
        (resident.all, resident.anonymous)
    }

    /// False once the address space that we opened is gone, by death or by `exec`.
    pub fn has_memory(&self) -> bool {
        // Nothing is mapped there, which is an error only for as long as there is an address space to ask.
        !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// The address space of a process that exits outlasts its threads for a moment, so both are asked.
    pub fn is_alive(&self) -> bool {
        self.has_memory() && self.rss().is_some()
    }

    /// Writes as a debugger does, into code as well.
    pub fn write(&self, at: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, at)
    }
}

impl Memory for Process {
    // Not `process_vm_readv`: it pins pages, which un-shares what `fork` shared.
    fn read_some(&self, at: u64, into: &mut [u8]) -> usize {
        self.memory.read_at(into, Architecture::HOST.untagged(at)).unwrap_or(0)
    }
}

fn is_forked(main_thread: &Stat) -> bool {
    main_thread.flags & StatFlags::PF_FORKNOEXEC.bits() != 0
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sys::ptrace;
    use nix::sys::signal::{Signal, kill};
    use nix::sys::wait::{WaitPidFlag, waitpid};
    use std::process::{Command, Stdio};

    #[test]
    fn a_stopped_process_has_not_run_when_a_tracer_has_held_it() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = nix::unistd::Pid::from_raw(child.id() as i32);
        kill(pid, Signal::SIGSTOP).unwrap();
        waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
        let process = Process::open(pid.as_raw()).unwrap();
        let stop = process.job_stop().unwrap();

        ptrace::seize(pid, ptrace::Options::empty()).unwrap();
        waitpid(pid, None).unwrap();
        let while_held = (process.is_stopped(), process.has_run_since(stop));
        ptrace::detach(pid, None).unwrap();
        let once_released = process.has_run_since(stop);
        kill(pid, Signal::SIGCONT).unwrap();
        assert_eq!((while_held, once_released), ((false, false), false));

        let deadline = std::time::Instant::now() + Duration::from_secs(60);
        while !process.has_run_since(stop) {
            assert!(std::time::Instant::now() < deadline, "it was continued");
            std::thread::yield_now();
        }
        child.wait().unwrap();
    }
}
