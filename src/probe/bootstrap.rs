//! Borrows one stopped thread to create a memory file in the target and map it.
//!
//! The thread runs `arch::bootstrap::CODE` from the padding behind a module's code. Its stack holds the calls to
//! make and everything needed to go back, so it is unharmed if we die at any point.

use super::layout::FILE_NAME;
use super::memory_file::open_memory_file;
use super::padding::CodePadding;
use crate::arch::bootstrap::{self, CODE};
use crate::arch::{OtherRegisters, ThreadRegisters};
use crate::remote::ptrace::stop::{BadMoment, Thread};
use crate::remote::{Memory, Process};
use crate::sys::{self, Stop};
use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::ptrace;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

/// No step takes long. If one does, we let go, and the thread finishes by itself.
const STEP_LIMIT: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
#[error("its mappings keep changing")]
pub struct AddressTaken;

/// A system call whose fifth argument is the new file's descriptor.
#[derive(Clone, Copy, Debug)]
pub struct InjectedCall {
    pub number: i64,
    /// The first four arguments and the sixth.
    pub arguments: [u64; 5],
}

impl InjectedCall {
    pub fn map(address: u64, length: u64, protection: i32, flags: i32, offset: u64) -> Self {
        Self { number: libc::SYS_mmap, arguments: [address, length, protection as u64, flags as u64, offset] }
    }

    pub fn unmap(address: u64, length: u64) -> Self {
        Self { number: libc::SYS_munmap, arguments: [address, length, 0, 0, 0] }
    }

    pub fn wipe_on_fork(address: u64, length: u64) -> Self {
        Self { number: libc::SYS_madvise, arguments: [address, length, libc::MADV_WIPEONFORK as u64, 0, 0] }
    }

    fn words(&self) -> [u64; 6] {
        let [first, second, third, fourth, sixth] = self.arguments;
        [self.number as u64, first, second, third, fourth, sixth]
    }

    /// The step that takes this one back, if it maps something where nothing was.
    fn reversed(&self) -> Option<Self> {
        let [address, length, _, flags, _] = self.arguments;
        let is_new = self.number == libc::SYS_mmap && flags as i32 & libc::MAP_FIXED_NOREPLACE != 0;
        is_new.then_some(Self::unmap(address, length))
    }
}

pub struct Script {
    pub padding: CodePadding,
    pub steps: Vec<InjectedCall>,
    /// The memory file holds this many zero bytes, and then `content`.
    pub hole: u64,
    pub content: Vec<u8>,
}

impl Script {
    pub fn without_content(padding: &CodePadding, steps: Vec<InjectedCall>) -> Self {
        Self { padding: padding.clone(), steps, hole: 0, content: Vec::new() }
    }
}

/// Runs the script in the target, and returns the file. After a failure nothing stays mapped.
pub fn run(process: &Process, threads: &mut [Thread], script: &Script) -> Result<File> {
    let mut done = 0;
    let file = run_steps(process, threads, script, &mut done)?;
    if file.is_err() {
        take_back(process, threads, script, done);
    }
    file
}

/// Unmaps what the script's first steps have mapped. Nothing may lead there yet.
pub fn take_back(process: &Process, threads: &mut [Thread], script: &Script, step_count: usize) {
    let steps: Vec<InjectedCall> = script.steps[..step_count].iter().filter_map(InjectedCall::reversed).collect();
    if !steps.is_empty() {
        // The failure that has led here is the one to report.
        let _ = run_steps(process, threads, &Script::without_content(&script.padding, steps), &mut 0);
    }
}

/// `done` counts the steps that succeed. After the outer error, no thread may be borrowed again in this stop.
fn run_steps(process: &Process, threads: &mut [Thread], script: &Script, done: &mut usize) -> Result<Result<File>> {
    let padding = script.padding.address;
    let mut original = process.read_vec(padding, CODE.len())?;
    if original == CODE {
        let is_inside = |address: u64| (padding..padding + CODE.len() as u64).contains(&address);
        if threads.iter().any(|thread| thread.resumes_in(process, is_inside)) {
            bail!(BadMoment("it is stopped half-way through an earlier attach; let it run for a moment"));
        }
        original.clone_from(&script.padding.in_file);
    }
    // Prefer a thread that sleeps in the kernel, since it has no work to be kept from.
    let candidates = threads.iter_mut().filter(|thread| thread.signal == 0);
    let thread =
        candidates.min_by_key(|thread| !thread.is_in_system_call()).ok_or(BadMoment("it keeps taking signals"))?;
    enter_restart_call(process, thread)?;
    leave_restartable_sequence(process, thread)?;
    let others = OtherRegisters::read(thread.tid).map_err(BadMoment)?;

    process.write(padding, &CODE).context("the kernel does not let debuggers write to its code")?;
    let own_registers = thread.registers();
    let file = match start(process, thread, &others, script) {
        // If we lose track of the thread, the code must stay, since it takes the thread back.
        Ok(first_step) => follow(process, thread, script, first_step, done)?,
        Err(error) => Err(error),
    };
    others.write(thread.tid)?;
    thread.set_registers(own_registers)?;
    process.write(padding, &original)?;
    Ok(file)
}

/// Where only the kernel knows that a timed wait is to go on, moving the thread would start that wait anew.
/// So the thread first runs into the call that goes on with it, and is stopped there.
fn enter_restart_call(process: &Process, thread: &mut Thread) -> Result<()> {
    if !thread.registers().hides_restart_call() {
        return Ok(());
    }
    let mut stop = advance_past_ignored_signals(process, thread, 0)?;
    if stop == Stop::SystemCall {
        // Linux takes the stop on leaving the call for the one that was asked for, so it is asked for twice.
        for _ in 0..2 {
            ptrace::interrupt(thread.tid)?;
            stop = advance(thread, 0)?;
        }
    }
    thread.reread_registers()?;
    if let Stop::Signal(signal) = stop {
        thread.signal = signal;
    }
    ensure!(stop == Stop::Paused, BadMoment("it keeps taking signals"));
    Ok(())
}

/// A stop aborts a restartable sequence, but the kernel would not notice that once we have moved the thread.
fn leave_restartable_sequence(process: &Process, thread: &mut Thread) -> Result<()> {
    match abort_address(process, thread) {
        Some(abort) => thread.set_registers(thread.registers().with_pc(abort)),
        None => Ok(()),
    }
}

/// `None` unless the thread is inside a restartable sequence. The offsets are those of `rseq` and `rseq_cs`.
fn abort_address(process: &Process, thread: &Thread) -> Option<u64> {
    let sequence = process.read_field(sys::rseq_area(thread.tid)?, 8).ok()?;
    let start = process.read_field(sequence, 8).ok()?;
    let length = process.read_field(sequence, 16).ok()?;
    let abort = process.read_field(sequence, 24).ok()?;
    (thread.registers().pc().wrapping_sub(start) < length).then_some(abort)
}

/// Returns where the first step's number goes. It is 0 for now, which skips all steps: a file that we did not
/// live to fill must not be mapped.
fn start(process: &Process, thread: &mut Thread, others: &OtherRegisters, script: &Script) -> Result<u64> {
    let calls: Vec<[u64; 6]> = script.steps.iter().map(InjectedCall::words).collect();
    let entry = bootstrap::entry(&thread.registers(), others, script.padding.address, FILE_NAME, &calls);
    process
        .write(entry.registers.sp(), &entry.stack)
        .map_err(|_| BadMoment("its threads have no room on their stacks"))?;
    thread.set_registers(entry.registers)?;
    Ok(entry.first_call_at)
}

/// Steps the thread through the code, and leaves it stopped where its old registers can be put back.
/// The outer error means that we lost it on the way.
fn follow(
    process: &Process,
    thread: &mut Thread,
    script: &Script,
    first_step: u64,
    done: &mut usize,
) -> Result<Result<File>> {
    let mut file = Err(anyhow!("no memory file was made"));
    let mut inside_call = false;
    let mut signal = 0;
    // The code sets the signal mask with its first call and with its last.
    let mut masks_set = 0;
    while masks_set < 2 {
        match advance_past_ignored_signals(process, thread, std::mem::take(&mut signal))? {
            // Its handler must see the thread's own state, and be free to interrupt its system call.
            Stop::Signal(early) if masks_set == 0 => {
                thread.signal = early;
                return Ok(Err(BadMoment("it keeps taking signals").into()));
            }
            // Only SIGSTOP gets through the mask. The thread obeys it once we detach.
            Stop::Signal(unblockable) => signal = unblockable,
            Stop::SystemCall if inside_call => {
                inside_call = false;
                let registers = ThreadRegisters::read(thread.tid)?;
                let result = registers.call_result();
                let failure =
                    |call| anyhow!(Errno::from_raw(-result as i32)).context(format!("{call} failed in the target"));
                match registers.call_number() {
                    libc::SYS_rt_sigprocmask => masks_set += 1,
                    libc::SYS_close => {}
                    libc::SYS_memfd_create if result < 0 => file = Err(failure("memfd_create")),
                    libc::SYS_memfd_create => file = fill(process, result, script, first_step),
                    _ if result == -i64::from(libc::EEXIST) => file = Err(AddressTaken.into()),
                    libc::SYS_mmap if result == -i64::from(libc::EAGAIN) => {
                        file = Err(anyhow!("too little is left under its limit on locked memory (ulimit -l)"));
                    }
                    _ if result < 0 => file = Err(failure("mapping memory")),
                    libc::SYS_mmap if script.steps.get(*done).is_none_or(|step| step.arguments[0] != result as u64) => {
                        file = Err(anyhow!("this kernel is too old; memattach needs Linux 4.17"));
                    }
                    _ => *done = script.steps.len().min(*done + 1),
                }
            }
            Stop::SystemCall => inside_call = true,
            _ => {}
        }
    }
    // An interrupted call is restarted only on the way out of a signal stop, so get back into one.
    ptrace::interrupt(thread.tid)?;
    if let Stop::Signal(pending) = advance(thread, 0)? {
        thread.signal = pending;
    }
    Ok(file)
}

/// The kernel discards these, so a SIGCHLD that comes during the stop need not spoil it.
fn advance_past_ignored_signals(process: &Process, thread: &Thread, signal: i32) -> Result<Stop> {
    const MOST_SIGNALS: usize = 16;
    let mut stop = advance(thread, signal)?;
    for _ in 0..MOST_SIGNALS {
        match stop {
            Stop::Signal(signal) if process.ignores(signal) => stop = advance(thread, signal)?,
            _ => break,
        }
    }
    Ok(stop)
}

fn advance(thread: &Thread, signal: i32) -> Result<Stop> {
    sys::resume_until_system_call(thread.tid, signal)?;
    let began = Instant::now();
    loop {
        match sys::poll_stop(thread.tid) {
            Some(Stop::Gone) => bail!("it exited while memattach was attaching"),
            Some(stop) => return Ok(stop),
            None if began.elapsed() > STEP_LIMIT => bail!("one of its threads does not get to run"),
            None => sys::pause_briefly(),
        }
    }
}

fn fill(process: &Process, descriptor: i64, script: &Script, first_step: u64) -> Result<File> {
    let open = || -> Result<File> {
        let file = open_memory_file(&process.path(&format!("fd/{descriptor}")))?;
        // Sealed first, so that it never becomes shorter than our own mapping of it.
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
        file.set_len(script.hole)?;
        file.write_all_at(&script.content, script.hole)?;
        process.write(first_step, &script.steps[0].number.to_le_bytes())?;
        Ok(file)
    };
    open().context("cannot fill the memory file made in the target")
}
