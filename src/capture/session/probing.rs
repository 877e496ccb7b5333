//! Decides whether a process may have probes.

use crate::capture::options::Probing;
use crate::probe;
use crate::remote::Process;
use crate::remote::ptrace::seccomp::{self, Verdict};
use crate::remote::ptrace::stop::{self, Blocked, Obstacles};

/// What the probes may do in a process.
pub struct Clearance {
    pub may_queue: bool,
}

/// The error completes the sentence "No probes were planted, because …".
pub fn clear_for_probes(process: &Process, probing: Probing, is_held: bool) -> Result<Clearance, String> {
    if probing == Probing::Never {
        return Err("--no-probes was given".into());
    }
    if process.has_shadow_stack() {
        return Err("it runs with a shadow stack, which would take them for an attack".into());
    }
    // Reading a filter takes a stop.
    if !is_held
        && process.status().is_ok_and(|status| status.number("Seccomp") != 0)
        && let Err(blocked) = Obstacles::new(process).await_clear(stop::PATIENCE_WITH_BLOCKED)
    {
        return Err(because_of(&blocked));
    }
    match seccomp::judge(process, &probe::planned_calls(), is_held) {
        Verdict::Forbidden(call) => Err(format!("its seccomp filter forbids {call}")),
        Verdict::Unknown if probing != Probing::Forced => Err(
            "its seccomp filter might kill it for them. Run memattach in the same container, or as root on the host, where it \
             can check the filter. So can a container with CAP_SYS_ADMIN and no filter of its own, as from `kubectl debug \
             --profile=sysadmin`. If you know the filter to be a container runtime's default, add --force-probes"
                .into(),
        ),
        verdict => Ok(Clearance { may_queue: verdict <= Verdict::Allowed }),
    }
}

pub fn because_of(blocked: &Blocked) -> String {
    format!("{blocked}. Attach again when that is over")
}
