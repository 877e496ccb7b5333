//! Finds the processes of the tree as they appear: when one runs a program, and by scanning for children.

use super::ProcessTree;
use crate::capture::context::SMALLEST_CHILD;
use crate::capture::loaded_modules::LoadedModules;
use crate::capture::messages::SessionHandle;
use crate::capture::session::start;
use crate::capture::state::SessionState;
use crate::common::cause;
use crate::probe::channel::Switch;
use crate::remote::procfs::group::Group;
use crate::remote::procfs::live_thread::live_folder;
use crate::remote::procfs::refusal::Refusal;
use crate::remote::procfs::status::Status;
use crate::remote::ptrace::launch;
use crate::remote::{Memory, Process};
use rustc_hash::FxHashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

/// Children are looked for this often, in at most one part in so many of the time.
const SCAN_PERIOD: Duration = Duration::from_millis(100);
const SCAN_RATIO: u32 = 300;
/// A child that is gone sooner is never touched.
const YOUNGEST: Duration = Duration::from_millis(100);
/// One scan takes on no more processes than this allows, so that limits are still watched.
const LONGEST_SCAN: Duration = Duration::from_millis(250);
/// On a machine so slow that the search alone takes long, it may last this many times as long as that.
const SEARCHES_PER_SCAN: u32 = 4;
const MOST_COUNTED: usize = 2048;

/// The program that a thread is about to run, if it can be followed there. `path` is the address of its name.
fn followable_program(caller: &Process, tid: i32, path: u64) -> Option<PathBuf> {
    // Only a process's main thread, outside any PID namespace of its own, can be followed.
    let process = Process::open(tid).ok()?;
    if process.pid != tid || caller.own_tid(caller.pid) != Some(caller.pid as u32) {
        return None;
    }
    let path = PathBuf::from(process.read_text(path, 4095)?);
    let program = match path.strip_prefix("/") {
        Ok(inside) => process.path("root").join(inside),
        Err(_) => process.path("cwd").join(&path),
    };
    (program.is_file() && !launch::grants_privileges(&program)).then_some(program)
}

impl ProcessTree<'_, '_> {
    pub(super) fn follow_exec(&mut self, state: Arc<SessionState>, tid: i32, path: u64) {
        let context = self.context;
        let is_worthwhile = context.follows_exec()
            && !context.is_over()
            && !self.trying.contains(&tid)
            && !self.counters.processes.contains_key(&tid)
            && self.admits(tid);
        if is_worthwhile && followable_program(&state.target.process, tid, path).is_some() {
            self.spawn(tid, move || start::record_from_exec(context, tid, || state.channel.allow_exec(tid)));
        } else {
            state.channel.allow_exec(tid);
        }
    }

    pub(super) fn scan_children(&mut self) {
        let context = self.context;
        let began = Instant::now();
        let mut tree = vec![context.root.pid];
        // A command that we have started is among our own descendants.
        let descendants = self.children.descendants(|pid| context.plantings.are_inherited_by(pid));
        tree.extend(descendants.iter().filter(|&&pid| pid != context.root.pid));
        let mut pids: FxHashSet<i32> = tree.iter().copied().collect();
        let members = context.options.group.iter().flat_map(Group::pids).collect::<Vec<_>>();
        tree.extend(members.iter().filter(|&&pid| pids.insert(pid)));
        self.known.retain(|pid| pids.contains(pid) || self.session_counts.contains_key(pid));
        let sessions = context.sessions().clone();
        let searching = began.elapsed();
        self.next_scan = began + SCAN_PERIOD.max(searching * SCAN_RATIO).min(20 * SCAN_PERIOD);
        let deferred = std::mem::take(&mut self.deferred);
        for &pid in deferred.iter().filter(|pid| !pids.contains(pid)) {
            self.coverage.note_unrecorded(pid);
        }
        tree.retain(|pid| !self.known.contains(pid) && !self.trying.contains(pid));
        for pid in tree {
            if began.elapsed() < searching + LONGEST_SCAN.max(searching * SEARCHES_PER_SCAN) {
                self.consider(pid, &sessions);
                let has_ended = || !self.known.contains(&pid) && live_folder(pid).is_none();
                if deferred.contains(&pid) && has_ended() {
                    self.coverage.note_unrecorded(pid);
                }
            } else {
                self.deferred.push(pid);
                self.next_scan = Instant::now();
            }
        }
        if self.follows_nothing() && members.is_empty() && !context.root.is_launched {
            context.close();
        }
    }

    /// Begins to follow a process, if it is time for that.
    fn consider(&mut self, pid: i32, sessions: &[SessionHandle]) {
        let context = self.context;
        let is_root = pid == context.root.pid && !context.root.is_launched;
        let process = match Process::open(pid) {
            Ok(process) => process,
            Err(_) if is_root && context.options.group.is_none() => return context.close(),
            Err(refusal @ (Refusal::Denied(_) | Refusal::Not64Bit | Refusal::Traced { .. })) => {
                if Status::read(format!("/proc/{pid}")).is_ok_and(|status| status.bytes("VmRSS") >= 4 * SMALLEST_CHILD)
                {
                    self.known.insert(pid);
                    let reason = cause(&refusal.into());
                    if context.options.is_driven {
                        self.denied.insert(pid, reason);
                    } else {
                        self.note_refusal(pid, &reason);
                    }
                }
                return;
            }
            Err(_) => return,
        };
        let is_old_enough = SystemTime::now().duration_since(process.started()).is_ok_and(|age| age >= YOUNGEST);
        if !is_root && (process.rss() < Some(SMALLEST_CHILD) || process.runs_memattach()) {
            return;
        }
        if !is_root && !is_old_enough {
            // One slow search can put the next off for seconds, which is too long for a child that we know of.
            self.next_scan = self.next_scan.min(Instant::now() + 2 * YOUNGEST);
            return;
        }
        // Until its `exec`, the child of a `vfork` is its parent's memory.
        if sessions.iter().any(|it| it.state.has_probes() && it.state.channel.switch(&process) == Switch::Ours) {
            return;
        }
        self.known.insert(pid);
        if self.admits(pid) {
            self.spawn(pid, move || start::record_running(context, process, None));
        } else if self.counters.processes.len() >= MOST_COUNTED {
            self.coverage.note_unrecorded(pid);
        } else if let Ok(loaded) = LoadedModules::without_python(process) {
            self.count(&loaded);
        }
    }
}
