//! One look at a process: its account, and its threads' stacks.

use super::house::{House, Member};
use super::scene::{Scene, Stage};
use super::scribe::Outlet;
use super::standing::{Stackreader, standing};
use crate::heap::{self, Samples};
use crate::probe::channel::Hold;
use crate::pyframes::Runtime;
use crate::recording::{
    Account, DeviceIndex, DeviceUpdate, Ending, Event, Identity, Progress, Record, Shortage, ThreadStack, TraceEntry,
    Update,
};
use crate::target::Process;
use crate::target::limits::Limits;
use crate::target::modules::Modules;
use crate::target::stop::while_stopped;
use crate::torch::Allocator;
use anyhow::{Context, Result};
use std::fs::File;
use std::sync::PoisonError;
use std::time::Duration;

/// A further process with less memory of its own is accounted for without its objects, which are mostly its parent's.
const SMALLEST_OWN: u64 = 96 << 20;
pub const CORE_IS_PARTIAL: &str = "The core could not be written whole";

pub fn identify(modules: &Modules, python: Option<&Runtime>) -> Identity {
    let text = |path: &std::path::Path| path.to_string_lossy().into_owned();
    Identity {
        executable: modules.executable().map(|module| text(&module.path)).unwrap_or_default(),
        working_directory: text(&modules.subject.files().working_directory),
        python: python.map(|python| (python.version.clone(), text(&python.module.path))),
        ..Identity::default()
    }
}

/// How much memory an account may take: half of what is left under our own limits, which may be the job's too.
pub fn room() -> u64 {
    Limits::of(std::process::id()).tightest().map_or(u64::MAX, |limit| limit.headroom() / 2)
}

/// The whole recording of something that was only read.
pub fn records(identity: Identity, account: Account, threads: Vec<ThreadStack>, ending: Ending) -> Vec<Record> {
    let progress = Progress { rss_start: account.total(), rss_end: account.total(), ..Progress::default() };
    let updates = [
        Update::Identity(identity),
        Update::Progress(progress),
        Update::Standing(0, threads),
        Update::Account(Box::new(account)),
        Update::Ending(ending),
    ];
    updates.map(|update| Record::Process(0, update)).into()
}

/// A process that has been opened for `inspect`.
pub struct Inspection {
    scene: Scene,
    warnings: Vec<String>,
}

impl Inspection {
    pub fn open(process: Process) -> Result<Self> {
        Scene::of(process).map(|(scene, warnings)| Self { scene, warnings })
    }

    pub fn identity(&self) -> Identity {
        self.scene.identity()
    }

    /// With `pauses`, or a file for its `core`, the process stands still meanwhile.
    pub fn take(mut self, pauses: bool, core: Option<&File>) -> Result<Vec<Record>> {
        let pauses = pauses || core.is_some();
        let (Scene { target, modules, python, .. }, identity) = (&self.scene, self.identity());
        let (process, python) = (&target.process, python.as_deref());
        let account = || self.scene.account(Samples::default(), true).context("cannot read its memory");
        let reader = || Stackreader::new(modules, python, process.started());
        let ((account, threads), pause) = match pauses {
            true => while_stopped(process, |threads| {
                let mut reader = reader();
                if let Some(Err(error)) = core.map(|file| crate::target::core::save(file, modules, process, threads)) {
                    self.warnings.push(format!("{CORE_IS_PARTIAL}: {error}."));
                }
                Ok((account()?, threads.iter().map(|thread| reader.whole(standing(process, thread))).collect()))
            })?,
            false => ((account()?, reader().python_only()), Duration::ZERO),
        };
        let mut records = records(identity, with_caveat(account, process.has_memory()), threads, Ending::Inspected);
        records.extend(pauses.then_some(Record::Process(0, Update::Stop(pause.as_nanos() as u64))));
        records.extend(self.warnings.into_iter().map(Record::Warning));
        Ok(records)
    }
}

impl Scene {
    fn account(&self, samples: Samples, reads_objects: bool) -> std::io::Result<Account> {
        let process = &self.target.process;
        let parent = process
            .status()
            .ok()
            .filter(|_| process.is_forked())
            .and_then(|status| Process::open(status.number("PPid") as i32).ok());
        let inherited = parent
            .iter()
            .flat_map(|parent| Allocator::all(process, &self.modules).into_iter().filter(|it| it.is_also_in(parent)));
        let samples = Samples { inherited: inherited.collect(), ..samples };
        let mut account =
            heap::take_account(&self.modules, self.python.as_deref(), &samples, reads_objects.then(room))?;
        if samples.inherited.is_empty() {
            crate::cuda::add_cards(&mut account, process, &self.modules.updated(&process.mappings()?));
        }
        Ok(account)
    }
}

fn with_caveat(mut account: Account, is_whole: bool) -> Account {
    account.warnings.extend(
        (!is_whole).then(|| "The process ended while its memory was being read, so the account is partial.".into()),
    );
    account
}

/// `None` if the process is gone.
fn account_of(stage: &Stage, samples: Samples, wants_objects: bool, house: &House) -> Option<Account> {
    let _turn = house.account_turn.lock().unwrap_or_else(PoisonError::into_inner);
    let (scene, process, time_ms) = (stage.scene(), &stage.target.process, stage.elapsed_ms());
    let own = || {
        crate::target::process::Status::from_file(process.path("smaps_rollup"))
            .map_or(u64::MAX, |it| it.bytes("Private_Dirty"))
    };
    let is_alone = house.members().iter().filter(|member| member.stage.scene().python.is_some()).count() <= 1;
    let reads_objects = process.pid == house.root || is_alone || own() >= SMALLEST_OWN;
    let account = scene.account(samples, wants_objects && reads_objects).ok()?;
    Some(with_caveat(Account { time_ms, ..account }, stage.is_intact()))
}

/// The account that ends a process's recording.
pub fn close(stage: &Stage, samples: Samples, house: &House, outlet: &Outlet) {
    if let Some(account) = stage.is_intact().then(|| account_of(stage, samples, true, house)).flatten() {
        outlet.tell(vec![Update::Account(Box::new(account))], Vec::new());
    }
}

/// What `watch` takes at a trigger. The quickest comes first, since the process may be about to die.
pub fn capture(Member { stage, outlet }: &Member, reason: &str, house: &House) {
    let (scene, process, time_ms) = (stage.scene(), &stage.target.process, stage.elapsed_ms());
    outlet.tell(vec![Update::Event(time_ms, Event::Trigger(reason.into()))], Vec::new());
    let mut reader = Stackreader::new(&scene.modules, scene.python.as_deref(), process.started());
    let tell_stacks = |stacks: Vec<_>| {
        outlet.tell(Vec::from_iter((!stacks.is_empty()).then_some(Update::Standing(time_ms, stacks))), Vec::new())
    };
    tell_stacks(reader.python_only());
    // Where no probes could be planted, a stop may not be safe either.
    if stage.has_probes() {
        tell_stacks(reader.of_live(process));
    }
    drop(reader);
    let samples = stage.ask_for_samples();
    let account = house.options.accounts.then(|| account_of(stage, samples, true, house)).flatten();
    // A whole account from before is worth more than one that its death has cut short.
    let account = account.filter(|_| process.has_memory());
    outlet.tell(Vec::from_iter(account.map(|account| Update::Account(Box::new(account)))), Vec::new());
    outlet.flush();
}

/// Takes the state of a device whose allocator is about to throw, and then lets it.
pub fn capture_shortage(
    Member { stage, outlet }: &Member,
    (index, request): (DeviceIndex, TraceEntry),
    names_tensors: bool,
    house: &House,
) {
    let reads_objects = names_tensors && house.options.accounts;
    let account = account_of(stage, stage.ask_for_samples(), reads_objects, house);
    let is_unchanged = stage.channel.is_holding(Hold::Shortage);
    stage.channel.hold(Hold::Shortage, false);
    let device = account
        .iter()
        .flat_map(|account| &account.devices)
        .find(|device| device.index == index)
        .filter(|_| is_unchanged);
    let shortage = device.map(|device| DeviceUpdate::Shortage(Box::new(Shortage { request, account: device.clone() })));
    let mut updates = Vec::from_iter(shortage.map(|shortage| Update::Device(index, shortage)));
    updates.extend(
        house
            .options
            .triggers
            .is_some()
            .then(|| Update::Event(request.time_ms, Event::Trigger(shortage_reason(index)))),
    );
    updates.extend(account.filter(|_| reads_objects).map(|account| Update::Account(Box::new(account))));
    outlet.tell(updates, Vec::new());
    outlet.flush();
}

pub fn shortage_reason(index: DeviceIndex) -> String {
    format!("cuda:{index} ran out of memory")
}
