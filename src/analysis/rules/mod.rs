//! The rules. Each is a pure function from the evidence of one process to what it finds and what it dismisses.
//!
//! No rule sees another's findings. Where two describe the same memory, `resolution.rs` keeps the better one.
//! Their numbers are in `thresholds.rs`.

mod account;
mod cgroup;
mod concurrency;
mod gpu;
mod growth;
mod leaks;
mod lines;
mod native;
mod oom;
mod process;

use super::evidence::ProcessEvidence;
use super::findings::{Dismissal, Finding};

/// What a rule says about one suspect. About anything too small to be a suspect, it says nothing.
pub enum Ruling {
    Found(Box<Finding>),
    Dismissed(Dismissal),
}

impl From<Finding> for Ruling {
    fn from(finding: Finding) -> Self {
        Self::Found(Box::new(finding))
    }
}

impl From<Dismissal> for Ruling {
    fn from(dismissal: Dismissal) -> Self {
        Self::Dismissed(dismissal)
    }
}

/// Applies every rule. A new rule gets a line here.
pub fn apply(evidence: &ProcessEvidence) -> Vec<Ruling> {
    let mut rulings = Vec::new();
    for site in &evidence.large_sites {
        rulings.extend(growth::of_line(evidence, site));
        rulings.extend(lines::holding(evidence, site));
        rulings.extend(lines::reservation(evidence, site));
        rulings.extend(lines::churn(evidence, site));
    }
    rulings.extend(process::copies(evidence));
    rulings.extend(process::mappings(evidence));
    rulings.extend(process::peak_of_batch(evidence).or_else(|| process::spike(evidence)));
    if let Some(account) = &evidence.process.account {
        rulings.extend(account::large_holders(evidence, account));
        rulings.extend(account::reservation(evidence, account));
        rulings.extend(account::garbage(evidence, account));
        rulings.extend(account::retained(evidence, account));
        rulings.extend(account::pool(evidence, account));
        if evidence.process.viewed_device.is_none() {
            rulings.extend(leaks::of_holders(evidence, account));
            rulings.extend(concurrency::piling_up(evidence, account));
        }
    }
    rulings.extend(native::fragmentation(evidence));
    rulings.extend(native::unread_heap(evidence));
    rulings.extend(cgroup::filled_from_outside(evidence));
    rulings.extend(oom::kill(evidence));
    rulings.extend(oom::failed_allocation(evidence));
    if let Some(index) = evidence.process.viewed_device {
        rulings.extend(gpu::failed_request(evidence, index));
        rulings.extend(gpu::refusal(evidence, index));
        rulings.extend(gpu::fragmentation(evidence, index));
        for ruling in &mut rulings {
            match ruling {
                Ruling::Found(finding) => finding.device = Some(index),
                Ruling::Dismissed(dismissal) => dismissal.device = Some(index),
            }
        }
    }
    rulings
}
