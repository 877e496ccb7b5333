//! The snapshots of a process while it is recorded: at a trigger, at a CUDA OOM, and at the end.

use super::account::{self, with_caveat};
use super::thread_dump::ThreadDumper;
use crate::capture::context::{LONGEST_HOLD, RecorderContext};
use crate::capture::messages::{Followed, SessionHandle};
use crate::capture::requests::Reader;
use crate::capture::state::SessionState;
use crate::capture::write::sender::RecordSender;
use crate::common::{cause, locked};
use crate::heap::Samples;
use crate::interruption::Interruption;
use crate::probe::channel::Hold;
use crate::recording::{
    Account, BlindSpot, CudaOom, DeviceIndex, DeviceUpdate, Ending, Event, SnapshotReason, TraceEntry, Trigger,
    TriggerKind, Unseen, Update,
};
use crate::remote::procfs::status::Status;
use anyhow::Result;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// A further process with less memory of its own is accounted for without its objects, which are mostly its parent's.
const SMALLEST_OWN: u64 = 96 << 20;
/// Unless it holds this much from the recording, as a leaking worker does, and there is time.
const SMALLEST_HELD: u64 = 2 << 20;
const TIME_FOR_SMALL: Duration = Duration::from_secs(3);

struct Request {
    reason: SnapshotReason,
    samples: Option<Samples>,
    wants_objects: bool,
    interruption: Interruption,
}

impl Request {
    /// Asking also has the aggregator deliver what it has.
    fn while_recording(session: &SessionHandle, reason: SnapshotReason, wants_objects: bool) -> Self {
        Self { reason, samples: session.ask_for_samples(), wants_objects, interruption: Interruption::from_now() }
    }
}

fn take_account(state: &SessionState, request: Request, context: &RecorderContext) -> Result<Account> {
    let Request { reason, samples, wants_objects, interruption } = request;
    context.accounts_wanted.fetch_add(1, SeqCst);
    let mut time_on_small = locked(&context.account_time);
    context.accounts_wanted.fetch_sub(1, SeqCst);
    let began = Instant::now();
    let time_ms = state.elapsed_ms();
    let is_large = is_large(state, context);
    let held: u64 = samples.iter().flat_map(|samples| &samples.live).map(|(.., bytes)| bytes).sum();
    let is_small_exception = !is_large && held >= SMALLEST_HELD && *time_on_small < TIME_FOR_SMALL;
    let reads_objects = wants_objects && (is_large || is_small_exception);
    let has_samples = samples.is_some();
    let mut account = account::take(&state.loaded(), samples.unwrap_or_default(), reads_objects, interruption)?;
    if is_small_exception {
        *time_on_small += began.elapsed();
    }
    if !has_samples {
        account.warnings.push("The samples were not ready for the account, so its holders have no lines.".into());
    }
    // Rates come from the time between the listings of blocks. The other accounts mark an event.
    let time_ms = if reason == SnapshotReason::End { time_ms + account.time_ms } else { time_ms };
    let account = with_caveat(Account { time_ms, reason, ..account }, state.is_intact());
    Ok(if reason == SnapshotReason::CudaOom { account } else { account::with_cards(account, &state.loaded()) })
}

/// Whether its objects are worth reading in any case.
pub fn is_large(state: &SessionState, context: &RecorderContext) -> bool {
    let process = &state.target.process;
    let pythons = context.sessions().iter().filter(|session| session.state.loaded().python.is_some()).count();
    if process.pid == context.root.pid || pythons <= 1 {
        return true;
    }
    Status::from_file(process.path("smaps_rollup")).map_or(true, |rollup| rollup.bytes("Private_Dirty") >= SMALLEST_OWN)
}

/// The account that ends a process's recording.
pub fn close(
    state: &SessionState,
    samples: Samples,
    context: &RecorderContext,
    sender: &RecordSender,
    interruption: Interruption,
) {
    let pid = state.target.process.pid;
    let note_missing = |reason: &str| {
        let sentence = format!("Process {pid} has no closing account: {reason}.");
        sender.note_blind_spot(BlindSpot::new(Unseen::Account, sentence));
    };
    if state.is_intact() {
        let request =
            Request { reason: SnapshotReason::End, samples: Some(samples), wants_objects: true, interruption };
        match take_account(state, request, context) {
            Ok(account) => return sender.update([Update::Account(Box::new(account))]),
            Err(error) if state.is_intact() => return note_missing(&cause(&error)),
            Err(_) => {}
        }
    }
    // Workers end without `exit` as a rule, and a program that runs another has nothing left to explain.
    if pid == context.root.pid && state.ending() != Some(Ending::Replaced) {
        note_missing("it was gone before its memory could be read");
    }
}

/// What `watch` takes at a trigger. The quickest comes first, since the process may be about to die.
pub fn capture(session: &SessionHandle, trigger: Trigger, context: &RecorderContext) {
    let SessionHandle { state, sender, .. } = session;
    let process = &state.target.process;
    let time_ms = state.elapsed_ms();
    sender.update([Update::Event(time_ms, Event::Trigger(trigger))]);
    dump_threads(session, time_ms);
    let request = Request::while_recording(session, SnapshotReason::Trigger, true);
    if context.options.accounts {
        let outcome = take_account(state, request, context);
        // A whole account from before is worth more than one that its death has cut short.
        if process.has_memory() {
            match outcome {
                Ok(account) => sender.update([Update::Account(Box::new(account))]),
                Err(error) => sender.warn(format!("A capture has no account: {}.", cause(&error))),
            }
        }
    }
    sender.flush();
}

/// Hands the recording so far to a reader. The account that it may want is not stored.
pub fn read(session: &SessionHandle, wants_account: bool, reader: Reader, context: &RecorderContext) {
    let request = Request::while_recording(session, SnapshotReason::Trigger, true);
    let account = wants_account.then(|| take_account(&session.state, request, context).ok()).flatten();
    session.sender.read(move |recording| reader(recording, account));
}

fn dump_threads(session: &SessionHandle, time_ms: u64) {
    let loaded = session.state.loaded();
    let process = &loaded.target.process;
    let mut dumper =
        ThreadDumper::new(&loaded.modules, loaded.python.as_deref(), process.started()).of_process(process.pid);
    let send = |stacks: Vec<_>| {
        if !stacks.is_empty() {
            session.sender.update([Update::ThreadDump(time_ms, stacks)]);
        }
    };
    send(dumper.python_only());
    // Where no probes could be planted, a stop may not be safe either.
    if session.state.has_probes() {
        send(dumper.of_live(process));
    }
}

/// Of a process that has only its counters, there is nothing more to take.
pub fn capture_counters(followed: &Followed, trigger: Trigger) {
    followed.sender.update([Update::Event(followed.elapsed_ms(), Event::Trigger(trigger))]);
    followed.sender.flush();
}

/// Takes the state of a device whose allocator is about to throw, and then lets it.
pub fn capture_cuda_oom(
    session: &SessionHandle,
    index: DeviceIndex,
    request: TraceEntry,
    names_tensors: bool,
    context: &RecorderContext,
) {
    let SessionHandle { state, sender, .. } = session;
    let reads_objects = names_tensors && context.options.accounts;
    let account =
        take_account(state, Request::while_recording(session, SnapshotReason::CudaOom, reads_objects), context).ok();
    // Once the thread has gone on, the device is no longer as it was when the request failed.
    let was_held_throughout = state.channel.is_holding(Hold::CudaOom);
    state.channel.hold(Hold::CudaOom, false);
    sender.note_stop(Duration::from_millis(state.elapsed_ms().saturating_sub(request.time_ms)).min(LONGEST_HOLD));
    let account = account.map(|account| account::with_cards(account, &state.loaded()));

    let mut updates = Vec::new();
    if was_held_throughout
        && let Some(device) = account.iter().flat_map(|account| &account.devices).find(|device| device.index == index)
    {
        let oom = CudaOom { request, account: device.clone() };
        updates.push(Update::Device(index, DeviceUpdate::CudaOom(Box::new(oom))));
    }
    if context.options.triggers.is_some() {
        updates.push(Update::Event(request.time_ms, Event::Trigger(cuda_oom_trigger(index))));
    }
    if reads_objects && let Some(account) = account {
        updates.push(Update::Account(Box::new(account)));
    }
    sender.update(updates);
    sender.flush();
}

pub fn cuda_oom_trigger(index: DeviceIndex) -> Trigger {
    Trigger::new(TriggerKind::CudaOom, format!("cuda:{index} ran out of memory"))
}
