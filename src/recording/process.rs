//! One process's part of a recording.

use super::account::Account;
use super::cgroup::CgroupUsage;
use super::consistency::{Inconsistent, MOST_MS, require};
use super::device::{Device, DeviceIndex, DeviceUpdate};
use super::history::{Band, Interval, Split};
use super::memory_history::{MemoryHistory, Step};
use super::moments::{Event, Limit, ThreadStack, Trigger};
use super::paths::command_name;
use super::provenance::{MappedModule, Provenance};
use super::sections::Sections;
use super::series::Series;
use super::stacks::{FrameId, Stack, StackId, Thread};
use super::training::Training;
use std::collections::{BTreeMap, VecDeque};

/// About ten seconds.
const TAIL_INTERVALS: usize = 500;
const MOST_EVENTS: usize = 100;
const MOST_SNAPSHOTS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub pid: i32,
    pub name: String,
    pub command: Vec<String>,
    pub executable: String,
    pub working_directory: String,
    /// The version, and the path of the module that holds the interpreter.
    pub python: Option<(String, String)>,
    /// When the recording of this process began, in milliseconds since 1970.
    pub began_unix_ms: u64,
    /// How long it had run by then. 0 if it is recorded from its first instruction.
    pub missed_ms: u64,
    pub parent: i32,
    pub host: String,
    /// In a distributed job.
    pub rank: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    TimeUp,
    Interrupted,
    /// It began an orderly exit. Nothing freed during that counts.
    Exiting,
    /// It was killed, or ended without passing a probe.
    Vanished,
    /// It called `exec`.
    Replaced,
    /// Another memattach attached to it.
    TakenOver,
    /// It installed a seccomp filter.
    Sandboxed,
    /// Nothing was recorded; it was only read.
    Inspected,
    /// The same, from a core dump, which cannot tell what was resident.
    Dumped,
    /// It is from PyTorch's own snapshot, which tells of GPU memory alone.
    Imported,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub elapsed_ms: u64,
    pub rss_start: u64,
    pub rss_end: u64,
    /// The kernel's own high-water mark, where that was set during the recording.
    pub rss_high: u64,
    pub samples: u64,
    pub lost: u64,
    /// All threads' waits for the recorder, added up.
    pub waited_ns: u64,
    pub longest_wait_ns: u64,
    /// Entry `n` counts the waits of 2^n to 2^(n+1) nanoseconds.
    pub wait_histogram: Vec<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    pub identity: Identity,
    /// Format 1 has none.
    pub provenance: Option<Provenance>,
    /// By the address where each starts.
    pub modules: BTreeMap<u64, MappedModule>,
    /// For native frames, one of the addresses in this process that have that function and line.
    pub frame_addresses: BTreeMap<FrameId, u64>,
    pub threads: Vec<Thread>,
    pub stacks: Vec<Stack>,
    pub history: MemoryHistory,
    pub devices: BTreeMap<DeviceIndex, Device>,
    /// Never stored: the device whose figures stand in the host's place, in a view made for reports.
    pub viewed_device: Option<DeviceIndex>,
    pub progress: Progress,
    /// Each time that all threads were held, in nanoseconds.
    pub stops_ns: Vec<u64>,
    /// The same for single threads and failed attempts, added up.
    pub other_stops_ns: u64,
    /// From when to when nothing was sampled, in milliseconds.
    pub gaps: Vec<(u64, u64)>,
    /// `None` while recording, and after memattach itself was killed.
    pub ending: Option<Ending>,
    /// The last one taken, unless that was only for comparison.
    pub account: Option<Account>,
    /// Some of the others, oldest first, without their lists of tensors.
    pub earlier_accounts: Vec<Account>,
    /// When each thread's stack was last taken, and those stacks.
    pub thread_dump: Option<(u64, Vec<ThreadStack>)>,
    pub splits: Series<Split>,
    /// The last intervals, each as it was noted.
    pub tail: VecDeque<(u64, Interval)>,
    /// The tightest, as last read.
    pub limit: Option<Limit>,
    /// The last reading from a time when it was the job's largest process.
    pub cgroup: Option<CgroupUsage>,
    pub events: Vec<(u64, Event)>,
    /// The training step that was traced, on each device that it used.
    pub training: Vec<Training>,
    pub sections: Sections,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    Identity(Identity),
    Threads(Vec<Thread>),
    Stacks(Vec<Stack>),
    Step(Step),
    Device(DeviceIndex, DeviceUpdate),
    Progress(Progress),
    Stop(u64),
    Gap(u64, u64),
    Ending(Ending),
    Account(Box<Account>),
    ThreadDump(u64, Vec<ThreadStack>),
    Split(u64, Split),
    Tail(Vec<(u64, Interval)>),
    Limit(Limit),
    Event(u64, Event),
    /// Empties the process, to make room for another.
    Forget,
    /// A time and the RSS then, of a process that is followed by its counters alone.
    Rss(u64, u64),
    /// Further nanoseconds for which threads were held.
    Waited(u64),
    /// Replaces all splits so far.
    Splits(Series<Split>),
    Provenance(Provenance),
    /// Each replaces a module that started at the same address.
    Modules(Vec<MappedModule>),
    FrameAddresses(Vec<(FrameId, u64)>),
    /// Replaces the step so far.
    Training(Vec<Training>),
    /// Further ones that have ended.
    Sections(Sections),
    Cgroup(CgroupUsage),
}

impl Identity {
    /// What a person would call the program: a Python's script or module, or else the process's name.
    pub fn title(&self) -> String {
        self.python_program().unwrap_or(&self.name).to_owned()
    }

    fn python_program(&self) -> Option<&str> {
        self.python.as_ref()?;
        let arguments = self.command.get(1..)?;
        // A package's command, such as `bin/mypy`, may be given Python files of its own to work on.
        let command = arguments.iter().find(|word| !word.starts_with('-')).and_then(|path| command_name(path));
        if command.is_some() && self.command[0].rsplit('/').next()?.starts_with("python") {
            return command;
        }
        let before_script = arguments.iter().take_while(|word| !word.ends_with(".py"));
        if let Some(module) = before_script.skip_while(|word| *word != "-m").nth(1) {
            return Some(module);
        }
        let script = arguments.iter().find(|word| word.ends_with(".py") && !word.contains('\n'))?;
        script.rsplit('/').next()
    }
}

impl Process {
    /// False for what was only read at one moment.
    pub fn was_recorded(&self) -> bool {
        !matches!(self.ending, Some(Ending::Inspected | Ending::Dumped))
    }

    pub fn is_imported(&self) -> bool {
        self.ending == Some(Ending::Imported)
    }

    /// A snapshot without events has no peak, and one of an old PyTorch has no times.
    pub fn lacks_trace(&self) -> bool {
        self.is_imported() && self.devices.values().all(|device| device.events == 0)
    }

    pub fn lacks_times(&self) -> bool {
        self.is_imported() && self.progress.elapsed_ms == 0
    }

    /// The signal that it died of.
    pub fn signal(&self) -> Option<i32> {
        self.events.iter().find_map(|(_, event)| match event {
            Event::Signal(signal) => Some(*signal),
            _ => None,
        })
    }

    /// When `watch` captured it, and why.
    pub fn typed_triggers(&self) -> impl Iterator<Item = (u64, &Trigger)> {
        self.events.iter().filter_map(|(time_ms, event)| match event {
            Event::Trigger(trigger) => Some((*time_ms, trigger)),
            _ => None,
        })
    }

    /// The same with only the text of each trigger.
    pub fn triggers(&self) -> impl Iterator<Item = (u64, &str)> {
        self.typed_triggers().map(|(time_ms, trigger)| (time_ms, trigger.text.as_str()))
    }

    /// All accounts that were kept, oldest first.
    pub fn snapshots(&self) -> impl DoubleEndedIterator<Item = &Account> + Clone {
        let mut all: Vec<&Account> = self.earlier_accounts.iter().chain(&self.account).collect();
        all.sort_by_key(|account| account.time_ms);
        all.into_iter()
    }

    pub fn rss_peak(&self) -> u64 {
        self.history.highest().max(self.progress.rss_start).max(self.progress.rss_end).max(self.progress.rss_high)
    }

    pub(super) fn apply(&mut self, update: Update, frame_count: usize, node_count: usize) -> Result<(), Inconsistent> {
        let exists = |stack: &StackId| (*stack as usize) < self.stacks.len();
        match update {
            Update::Identity(identity) => {
                require(identity.began_unix_ms < 1 << 47)?;
                self.identity = identity;
            }
            Update::Threads(threads) => self.threads.extend(threads),
            Update::Stacks(stacks) => {
                require(stacks.iter().all(|stack| (stack.node.max(stack.layer.unwrap_or(0)) as usize) < node_count))?;
                require(stacks.iter().all(|stack| (stack.thread as usize) < self.threads.len()))?;
                self.stacks.extend(stacks);
            }
            Update::Step(Step::Interval(time, interval)) => self.add_interval(time, interval)?,
            Update::Step(step) => self.history.apply(step, self.stacks.len())?,
            Update::Device(index, update) => self.devices.entry(index).or_default().apply(update, self.stacks.len())?,
            Update::Progress(progress) => {
                require(progress.elapsed_ms < MOST_MS && progress.wait_histogram.len() < 64)?;
                self.progress = progress;
            }
            Update::Stop(nanoseconds) => self.stops_ns.push(nanoseconds),
            Update::Gap(from, to) => {
                require(from <= to && to < MOST_MS)?;
                self.gaps.push((from, to));
            }
            Update::ThreadDump(time, threads) => self.thread_dump = Some((time, threads)),
            Update::Split(time, split) => {
                require(time < MOST_MS)?;
                self.splits.push(time, split);
            }
            Update::Tail(tail) => {
                require(tail.len() <= TAIL_INTERVALS && tail.iter().all(|&(time, _)| time < MOST_MS))?;
                self.tail = tail.into();
            }
            Update::Limit(limit) => self.limit = Some(limit),
            Update::Cgroup(usage) => {
                require(usage.time_ms < MOST_MS)?;
                self.cgroup = Some(usage);
            }
            Update::Event(time, event) => {
                require(time < MOST_MS && !matches!(&event, Event::Failure { stack, .. } if !exists(stack)))?;
                self.events.push((time, event));
                self.events.drain(..self.events.len().saturating_sub(MOST_EVENTS));
            }
            Update::Rss(time, rss) => {
                let last = self.tail.back().map(|(_, interval)| *interval).unwrap_or_default();
                let interval = Interval { rss: Band::at(rss), tracked: last.tracked, ..Interval::default() };
                self.add_interval(time, interval)?;
                self.progress.elapsed_ms = time;
                self.progress.rss_end = rss;
            }
            Update::Waited(nanoseconds) => self.other_stops_ns = self.other_stops_ns.saturating_add(nanoseconds),
            Update::Forget => *self = Self::default(),
            Update::Ending(ending) => self.ending = Some(ending),
            Update::Account(account) => {
                require(account.is_consistent(self.stacks.len()) && account.time_ms < MOST_MS)?;
                self.add_account(*account);
            }
            Update::Splits(splits) => self.splits = splits,
            Update::Provenance(provenance) => self.provenance = Some(provenance),
            Update::Modules(modules) => self.modules.extend(modules.into_iter().map(|module| (module.start, module))),
            Update::FrameAddresses(addresses) => {
                require(addresses.iter().all(|&(frame, _)| (frame as usize) < frame_count))?;
                self.frame_addresses.extend(addresses);
            }
            Update::Training(training) => {
                require(training.iter().all(Training::is_consistent))?;
                self.training = training;
            }
            Update::Sections(sections) => self.sections.extend(sections, self.stacks.len())?,
        }
        Ok(())
    }

    fn add_interval(&mut self, time_ms: u64, interval: Interval) -> Result<(), Inconsistent> {
        self.history.apply(Step::Interval(time_ms, interval), self.stacks.len())?;
        if self.tail.len() >= TAIL_INTERVALS {
            self.tail.pop_front();
        }
        self.tail.push_back((time_ms, interval));
        Ok(())
    }

    /// With too many, the one whose neighbours are closest in time goes. The first and the last two always stay.
    fn add_account(&mut self, account: Account) {
        let other = if account.reason.is_for_comparison() { Some(account) } else { self.account.replace(account) };
        let earlier = &mut self.earlier_accounts;
        earlier.extend(other.map(|other| Account { tensors: Vec::new(), training: Vec::new(), ..other }));
        earlier.sort_by_key(|account| account.time_ms);
        if earlier.len() >= MOST_SNAPSHOTS {
            let gap_without = |&index: &usize| earlier[index + 1].time_ms.abs_diff(earlier[index - 1].time_ms);
            if let Some(index) = (1..earlier.len() - 1).min_by_key(gap_without) {
                earlier.remove(index);
            }
        }
    }

    pub(super) fn to_updates(&self) -> Vec<Update> {
        let mut updates = vec![
            Update::Identity(self.identity.clone()),
            Update::Threads(self.threads.clone()),
            Update::Stacks(self.stacks.clone()),
            Update::Progress(self.progress.clone()),
        ];
        updates.extend(self.history.to_steps().into_iter().map(Update::Step));
        for (&index, device) in &self.devices {
            updates.extend(device.to_updates().into_iter().map(|update| Update::Device(index, update)));
        }
        updates.extend(self.provenance.clone().map(Update::Provenance));
        updates.push(Update::Modules(self.modules.values().cloned().collect()));
        updates.push(Update::FrameAddresses(self.frame_addresses.clone().into_iter().collect()));
        updates.extend(self.stops_ns.iter().copied().map(Update::Stop));
        updates.push(Update::Waited(self.other_stops_ns));
        updates.extend(self.gaps.iter().map(|&(from, to)| Update::Gap(from, to)));
        updates.extend(self.ending.map(Update::Ending));
        updates.push(Update::Tail(self.tail.clone().into()));
        updates.push(Update::Splits(self.splits.clone()));
        updates.extend(self.thread_dump.clone().map(|(time, threads)| Update::ThreadDump(time, threads)));
        updates.push(Update::Training(self.training.clone()));
        if self.sections != Sections::default() {
            updates.push(Update::Sections(self.sections.clone()));
        }
        updates.extend(self.limit.clone().map(Update::Limit));
        updates.extend(self.cgroup.clone().map(Update::Cgroup));
        updates.extend(self.events.iter().cloned().map(|(time, event)| Update::Event(time, event)));
        updates.extend(self.snapshots().cloned().map(|account| Update::Account(Box::new(account))));
        updates
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_python_program_is_named_after_what_it_runs() {
        let title = |command: &str| {
            let command = command.split(' ').map(Into::into).collect();
            Identity { name: "python3".into(), command, python: Some(Default::default()), ..Identity::default() }
                .title()
        };
        assert_eq!(title("/env/bin/python3 -s /env/bin/mypy app.py"), "mypy");
        assert_eq!(title("python3 -u bin/train.py bin/tool"), "train.py");
        assert_eq!(title("python3 -m pytest test_app.py"), "pytest");
    }

    #[test]
    fn snapshots_are_thinned_evenly_and_keep_both_ends() {
        let mut process = Process::default();
        for time_ms in 0..1000 {
            process.apply(Update::Account(Box::new(Account { time_ms, ..Account::default() })), 0, 0).unwrap();
        }
        let times: Vec<u64> = process.snapshots().map(|account| account.time_ms).collect();
        assert_eq!((times.len(), times[0], &times[14..]), (MOST_SNAPSHOTS, 0, &[998, 999][..]));
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] <= 2 * 1000 / 14), "{times:?}");
    }
}
