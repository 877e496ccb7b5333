//! Borrows one stopped thread to create a memory file in the target and map it.
//!
//! The thread runs `memattach_bootstrap_text` from the padding behind a module's code. Its stack holds the calls to
//! make and everything needed to go back, so it is unharmed if we die at any point.

use super::layout::FILE_NAME;
use super::text::BOOTSTRAP;
use crate::sys::{self, Stop};
use crate::target::modules::Modules;
use crate::target::stop::{BadMoment, ERESTART_RESTARTBLOCK, Thread};
use crate::target::{Memory, Process};
use anyhow::{Context, Result, anyhow, bail};
use libc::user_regs_struct as Registers;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::ptrace;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

const RED_ZONE: u64 = 128;
/// No step takes long. If one does, we let go, and the thread finishes by itself.
const STEP_LIMIT: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
#[error("its mappings keep changing")]
pub struct AddressTaken;

/// A system call whose fifth argument is the new file's descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub number: i64,
    /// The first four arguments and the sixth.
    pub arguments: [u64; 5],
}

impl Step {
    pub fn map(address: u64, length: u64, protection: i32, flags: i32, offset: u64) -> Self {
        Self { number: libc::SYS_mmap, arguments: [address, length, protection as u64, flags as u64, offset] }
    }
}

/// Unused executable bytes that can hold the bootstrap.
pub struct Padding {
    address: u64,
    in_file: Vec<u8>,
}

impl Padding {
    pub fn find(modules: &Modules) -> Option<Self> {
        modules.executable().into_iter().chain(modules.iter()).find_map(|module| {
            let image = module.image()?;
            let (room, offset) =
                image.elf.code_padding().find(|(room, _)| room.end - room.start >= BOOTSTRAP.len() as u64)?;
            let skipped = room.end - room.start - BOOTSTRAP.len() as u64;
            let rest = image.elf.bytes().get(offset.saturating_add(skipped) as usize..).unwrap_or_default();
            let in_file = rest.iter().copied().chain(std::iter::repeat(0)).take(BOOTSTRAP.len()).collect();
            Some(Self { address: (room.start + skipped).wrapping_add(image.bias), in_file })
                .filter(|it| module.code.contains(&it.address))
        })
    }
}

pub struct Script {
    pub padding: Padding,
    pub steps: Vec<Step>,
    /// The file holds this many zero bytes, and then `content`.
    pub hole: u64,
    pub content: Vec<u8>,
}

/// Runs the script in the target, and returns the file.
pub fn run(process: &Process, threads: &mut [Thread], script: &Script) -> Result<File> {
    let padding = script.padding.address;
    let mut original = process.read_vec(padding, BOOTSTRAP.len())?;
    if original == BOOTSTRAP {
        let is_inside = |address: u64| (padding..padding + BOOTSTRAP.len() as u64).contains(&address);
        let uses_it = |thread: &Thread| {
            is_inside(thread.registers.rip) || thread.signal_returns(process).any(|(_, to)| is_inside(to))
        };
        if threads.iter().any(uses_it) {
            bail!(BadMoment("it is stopped half-way through an earlier attach; let it run for a moment"));
        }
        original.clone_from(&script.padding.in_file);
    }
    // A thread that sleeps in the kernel loses least.
    let candidates = threads.iter_mut().filter(|thread| thread.signal == 0);
    let thread =
        candidates.min_by_key(|thread| !thread.is_in_system_call()).ok_or(BadMoment("it keeps taking signals"))?;
    leave_restartable_sequence(process, thread)?;

    process.write(padding, &BOOTSTRAP).context("the kernel does not let debuggers write to its code")?;
    let home = thread.registers;
    let file = match start(process, thread, script) {
        // If we lose track of the thread, the text must stay for it to find its way home.
        Ok(first_step) => follow(process, thread, script, first_step)?,
        Err(error) => Err(error),
    };
    thread.set_registers(home)?;
    process.write(padding, &original)?;
    file
}

/// Being stopped aborts such a sequence, but the kernel would not notice that once we have moved the thread.
fn leave_restartable_sequence(process: &Process, thread: &mut Thread) -> Result<()> {
    let abort_address = || {
        let section = process.read_field(sys::rseq_area(thread.tid)?, 8).ok()?;
        let [start, length, abort] = [8, 16, 24].map(|offset| process.read_field(section, offset).ok());
        (thread.registers.rip.wrapping_sub(start?) < length?).then_some(abort?)
    };
    abort_address().map_or(Ok(()), |rip| thread.set_registers(Registers { rip, ..thread.registers }))
}

/// The registers with which the kernel would resume the thread if it took no signal.
fn resumed(stopped: &Registers) -> Registers {
    const RESTART_SAME_CALL: [i64; 3] = [-512, -513, -514];
    let rax = match stopped.rax as i64 {
        _ if (stopped.orig_rax as i64) < 0 => return *stopped,
        result if RESTART_SAME_CALL.contains(&result) => stopped.orig_rax,
        ERESTART_RESTARTBLOCK => libc::SYS_restart_syscall as u64,
        _ => return *stopped,
    };
    Registers { rax, rip: stopped.rip - 2, ..*stopped }
}

/// Returns where the first step's number goes. It is 0 for now, which skips all steps: a file that we did not
/// live to fill must not be mapped.
fn start(process: &Process, thread: &mut Thread, script: &Script) -> Result<u64> {
    let r = resumed(&thread.registers);
    let mut name = [0; 16];
    name[..FILE_NAME.len()].copy_from_slice(FILE_NAME.as_bytes());
    let calls = script.steps.iter().flat_map(|step| [step.number as u64].into_iter().chain(step.arguments));
    let (end_of_calls, all_signals, old_mask) = (0, u64::MAX, 0);
    let way_home = [old_mask, r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11, r.eflags, r.rip];
    let rest = [end_of_calls].into_iter().chain(calls.skip(1)).chain([end_of_calls, all_signals]).chain(way_home);
    let stack: Vec<u8> = name.into_iter().chain(rest.flat_map(u64::to_le_bytes)).collect();

    let top = r.rsp.wrapping_sub(RED_ZONE);
    let (rsp, mask_at) = (top.wrapping_sub(stack.len() as u64), top.wrapping_sub(size_of_val(&way_home) as u64));
    process.write(rsp, &stack).map_err(|_| BadMoment("its threads have no room on their stacks"))?;
    thread.set_registers(Registers {
        rip: script.padding.address,
        rsp,
        rbx: mask_at,
        orig_rax: u64::MAX,
        rax: libc::SYS_rt_sigprocmask as u64,
        rdi: libc::SIG_SETMASK as u64,
        rsi: mask_at - 8,
        rdx: mask_at,
        r10: 8,
        ..thread.registers
    })?;
    Ok(rsp + name.len() as u64)
}

/// Steps the thread through the text, and leaves it stopped where its old registers can be put back.
/// The outer error means that we lost it on the way.
fn follow(process: &Process, thread: &mut Thread, script: &Script, first_step: u64) -> Result<Result<File>> {
    let mut file = Err(anyhow!("no memory file was made"));
    let mut steps = script.steps.iter();
    let (mut inside_call, mut masks_set, mut signal) = (false, 0, 0);
    while masks_set < 2 {
        match advance(thread, std::mem::take(&mut signal))? {
            // Its handler must see the thread's own state, and be free to interrupt its system call.
            Stop::Signal(early) if masks_set == 0 => {
                thread.signal = early;
                return Ok(Err(BadMoment("it keeps taking signals").into()));
            }
            // Only SIGSTOP gets through the mask. The thread obeys it once we detach.
            Stop::Signal(unblockable) => signal = unblockable,
            Stop::SystemCall if inside_call => {
                inside_call = false;
                let registers = ptrace::getregs(thread.tid)?;
                let (number, result) = (registers.orig_rax as i64, registers.rax as i64);
                let failure =
                    |call| anyhow!(Errno::from_raw(-result as i32)).context(format!("{call} failed in the target"));
                match number {
                    libc::SYS_rt_sigprocmask => masks_set += 1,
                    libc::SYS_close => {}
                    libc::SYS_memfd_create if result < 0 => file = Err(failure("memfd_create")),
                    libc::SYS_memfd_create => file = fill(process, result, script, first_step),
                    _ if result == -i64::from(libc::EEXIST) => file = Err(AddressTaken.into()),
                    _ if result < 0 => file = Err(failure("mapping memory")),
                    _ if steps
                        .next()
                        .is_some_and(|step| number == libc::SYS_mmap && step.arguments[0] != result as u64) =>
                    {
                        file = Err(anyhow!("this kernel is too old; memattach needs Linux 4.17"));
                    }
                    _ => {}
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
    let open = || -> std::io::Result<File> {
        let file = File::options().read(true).write(true).open(process.path(&format!("fd/{descriptor}")))?;
        file.set_len(script.hole)?;
        file.write_all_at(&script.content, script.hole)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
        process.write(first_step, &script.steps[0].number.to_le_bytes())?;
        Ok(file)
    };
    open().context("cannot fill the memory file made in the target")
}
