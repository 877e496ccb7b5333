//! What a recording would get, on this machine or from one process, and how to get more. Plants nothing.

use super::faults::perf::check_perf;
use super::options::Probing;
use super::session::Session;
use super::session::probing::{Clearance, clear_for_probes};
use crate::probe::ProbePlan;
use crate::remote::Process;
use crate::remote::modules::{Module, Modules};
use crate::remote::procfs::permission::{self, CAP_SYS_PTRACE, CONTAINER_FIX};
use crate::unwind::has_debug_file;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Good,
    Limited,
    Blocked,
}

pub struct Check {
    pub health: Health,
    pub topic: &'static str,
    pub text: String,
}

fn check(health: Health, topic: &'static str, text: impl Into<String>) -> Check {
    Check { health, topic, text: text.into() }
}

pub fn check_machine() -> Vec<Check> {
    vec![kernel(), attaching(), page_faults(0), gpus()]
}

pub fn check_process(pid: i32) -> Vec<Check> {
    let session = match Process::open(pid).map_err(Into::into).and_then(Session::prepare) {
        Ok(session) => session,
        Err(error) => {
            return vec![kernel(), check(Health::Blocked, "Attaching", format!("Cannot attach to {pid}: {error:#}"))];
        }
    };
    let (loaded, identity) = (&session.loaded, session.identity());
    let process = &loaded.target.process;
    let attaching =
        check(Health::Good, "Attaching", format!("{} (pid {}) can be attached to.", identity.title(), identity.pid));
    let seccomp = match clear_for_probes(process, Probing::WhereSafe, false) {
        Ok(Clearance { may_queue: true }) => check(Health::Good, "Seccomp", "No filter is in the probes' way."),
        Ok(_) => check(
            Health::Good,
            "Seccomp",
            "Its filter allows probes. It forbids process_vm_readv, so samples are fewer.",
        ),
        Err(reason) => {
            check(Health::Limited, "Seccomp", format!("Only page faults would be sampled, because {reason}."))
        }
    };
    let python = match (&identity.python, session.warnings.first()) {
        (Some((version, path)), _) => check(Health::Good, "Python", format!("{version}, in {path}.")),
        (None, Some(warning)) => check(Health::Limited, "Python", format!("{warning} A newer memattach may know it.")),
        (None, None) => check(Health::Good, "Python", "None is loaded, so stacks will be native."),
    };
    let plan = ProbePlan::of(process, &loaded.modules, loaded.python.as_deref());
    let mut checks = vec![kernel(), attaching, seccomp, python, allocators(&plan)];
    checks.extend(plan.warnings.iter().map(|warning| check(Health::Limited, "Allocators", warning)));
    checks.extend([symbols(&loaded.modules), page_faults(process.live_thread()), gpus()]);
    checks
}

fn gpus() -> Check {
    match crate::cuda::query_gpus(|name| std::env::var(name).ok(), None) {
        Ok(gpus) if gpus.is_empty() => check(Health::Good, "GPU", "NVIDIA's driver has no devices."),
        Ok(gpus) => {
            check(Health::Good, "GPU", gpus.iter().map(|gpu| gpu.name.as_str()).collect::<Vec<_>>().join(", ") + ".")
        }
        Err(reason) => check(
            Health::Limited,
            "GPU",
            format!("There are no figures from a driver: {reason}. That matters only for jobs on a GPU."),
        ),
    }
}

fn kernel() -> Check {
    if permission::is_barred_by_gvisor() {
        return check(Health::Blocked, "Kernel", format!("This is a gVisor sandbox. {}", permission::GVISOR_FIX));
    }
    let release = nix::sys::utsname::uname().map(|system| system.release().to_string_lossy().into_owned());
    let release = release.unwrap_or_default();
    let version: Vec<u32> =
        release.split(|c: char| !c.is_ascii_digit()).take(2).filter_map(|part| part.parse().ok()).collect();
    if version[..] >= [4, 17][..] {
        check(Health::Good, "Kernel", format!("Linux {}.", release.trim()))
    } else {
        check(
            Health::Limited,
            "Kernel",
            format!("Linux {} is older than 4.17, so only page faults can be sampled.", release.trim()),
        )
    }
}

fn attaching() -> Check {
    let (health, text) = match permission::yama_scope() {
        Some(3) => (Health::Blocked, permission::remedy(0)),
        _ if permission::holds(CAP_SYS_PTRACE) => {
            (Health::Good, "You hold CAP_SYS_PTRACE, so any user's processes can be recorded.".into())
        }
        Some(1..) => (Health::Limited, permission::remedy(0)),
        _ if nix::unistd::geteuid().is_root() => {
            (Health::Limited, format!("Only root's own processes can be recorded. {CONTAINER_FIX}"))
        }
        _ => (Health::Good, "Your own processes can be recorded. For another user's, use sudo.".into()),
    };
    check(health, "Attaching", text)
}

fn page_faults(tid: i32) -> Check {
    let Err(error) = check_perf(tid) else {
        return check(Health::Good, "Page faults", "Growth that calls no allocator can be traced to its line.");
    };
    let text = format!(
        "perf_event_open fails ({error}), so growth that calls no allocator is traced less exactly, by polling. To allow it: \
         `sudo sysctl kernel.perf_event_paranoid=2`, or in Docker `--cap-add PERFMON`."
    );
    check(Health::Limited, "Page faults", text)
}

fn allocators(plan: &ProbePlan) -> Check {
    let names: Vec<String> = plan.allocators().collect();
    if names.is_empty() {
        check(
            Health::Limited,
            "Allocators",
            "None was found, so only page faults would be sampled. Use a build that is not stripped.",
        )
    } else {
        check(Health::Good, "Allocators", format!("{}.", names.join(", ")))
    }
}

fn symbols(modules: &Modules) -> Check {
    let has_names = |module: &Module| {
        let has = |elf: &crate::remote::modules::elf::Elf| {
            !elf.symbol_table().symbols.is_empty() || has_debug_file(modules.subject.files(), elf, &module.path)
        };
        module.name() == "[vdso]" || module.image().is_some_and(|image| has(&image.elf))
    };
    let mut stripped: Vec<_> = modules.iter().filter(|module| !has_names(module)).collect();
    stripped.sort_by_key(|module| std::cmp::Reverse(module.code.end - module.code.start));
    let largest: Vec<String> = stripped.iter().take(3).map(|module| module.name()).collect();
    if stripped.is_empty() {
        return check(Health::Good, "Symbols", "Every loaded file has its function names.");
    }
    let text = format!(
        "{} of {} loaded files are stripped, such as {}. Their internal functions show as offsets; Python lines are not affected. \
         To name them, install their debug packages (Debian: NAME-dbgsym; Fedora: `dnf debuginfo-install NAME`), \
         or set DEBUGINFOD_URLS.",
        stripped.len(),
        modules.iter().count(),
        largest.join(", ")
    );
    check(Health::Limited, "Symbols", text)
}
