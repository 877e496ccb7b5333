//! Holders that grow, and lost memory, each with its cause.

use super::Ruling;
use super::growth::real_rise;
use crate::analysis::Amount;
use crate::analysis::evidence::ProcessEvidence;
use crate::analysis::evidence::blame::Blame;
use crate::analysis::evidence::holders::{self, HolderEvidence, NATIVE_BLOCKS};
use crate::analysis::evidence::rise::Rise;
use crate::analysis::evidence::snapshots::{Snapshots, piled_up};
use crate::analysis::findings::*;
use crate::analysis::thresholds::*;
use crate::recording::{Account, FrameKind, Holder, HolderId, Origin};
use std::collections::BTreeMap;

/// What is known of one holder's growth.
#[derive(Default)]
struct Growth {
    /// The growing lines whose blocks it has, each with its rise.
    lines: Vec<(usize, Rise)>,
    /// From the snapshots.
    exact: Option<Rise>,
}

pub fn of_holders(evidence: &ProcessEvidence, account: &Account) -> Vec<Ruling> {
    let mut rulings = Vec::new();
    let mut growths = BTreeMap::<HolderId, Growth>::new();
    if let Some(snapshots) = &evidence.snapshots {
        for id in grown_holders(snapshots) {
            let bytes = snapshots.bytes_gained(id);
            if let Some(rise) = confirmed_rise(evidence, snapshots, id) {
                growths.entry(id).or_default().exact = Some(rise);
            } else if bytes >= SMALLEST_GAIN {
                let dismissal = Dismissal::new(FindingKind::Growth, evidence.number, bytes, DismissalReason::NoTrend);
                rulings.push(Dismissal { holder_path: Some(account.path(id)), ..dismissal }.into());
            }
        }
    }
    for site in &evidence.large_sites {
        // These are the line's own affair, whoever holds the result.
        let is_special =
            site.enlargement.is_some() || matches!(site.obtained_by, Some(FrameKind::FirstTouch | FrameKind::Mapped));
        let (Some(rise), Some(id)) = (real_rise(evidence, site), site.holder) else { continue };
        let is_on_path = |a, b| account.ancestry(a).any(|above| above == b);
        let overlaps =
            |other| holders::alike(account, other).any(|other| is_on_path(id, other) || is_on_path(other, id));
        let known = growths.keys().copied().find(|&other| overlaps(other));
        if is_special {
            growths.retain(|&other, _| Some(other) != known);
        } else {
            growths.entry(known.unwrap_or(id)).or_default().lines.push((site.index, rise));
        }
    }
    let mut findings: Vec<_> =
        growths.iter().filter_map(|(&id, growth)| growing(evidence, account, id, growth)).collect();
    if let [only] = &mut findings[..] {
        add_line_from_faults(evidence, only);
    }
    rulings.extend(findings.into_iter().map(Ruling::from));
    let others = holders::children(account, None).filter(|(id, _)| !growths.contains_key(id));
    rulings.extend(others.filter_map(|(id, _)| standing(evidence, account, id)).map(Ruling::from));
    rulings
}

/// Page faults do not tell which block they were in. A line that rose beside the only holder that did is likely its.
fn add_line_from_faults(evidence: &ProcessEvidence, finding: &mut Finding) {
    let Detail::Leak(leak) = &mut finding.detail else { return };
    let unlinked = evidence
        .large_sites
        .iter()
        .filter(|site| site.obtained_by == Some(FrameKind::PageFault) && site.holder.is_none());
    let rising = unlinked.filter_map(|site| Some((site.index, real_rise(evidence, site)?.gained.bytes)));
    let largest = rising.max_by(|a, b| a.1.total_cmp(&b.1));
    if let Some((site, _)) =
        largest.filter(|(_, gained)| finding.site.is_none() && *gained <= 2.0 * finding.amount.bytes)
    {
        (finding.site, finding.certainty) = (Some(site), Certainty::Likely);
        (leak.sites, leak.is_line_from_faults) = (vec![site], true);
    }
}

/// The accumulation point of each variable, and each group without paths, that has gained much.
fn grown_holders(snapshots: &Snapshots) -> Vec<HolderId> {
    let account = snapshots.last;
    let is_judged = |&(id, top): &(HolderId, &Holder)| match top.origin {
        Origin::Garbage => snapshots.has_garbage_outlived_a_collection(id),
        origin => origin == Origin::Interpreter || origin == Origin::Native || origin.is_lost(),
    };
    let groups = holders::children(account, None).filter(is_judged).map(|(id, _)| id);
    let grown = account.variables().chain(groups).filter(|&id| snapshots.bytes_gained(id) >= SMALLEST_EXACT_GAIN);
    grown.map(|id| holders::as_users_know_it(account, snapshots.accumulation_point(id))).collect()
}

/// Two snapshots alone cannot tell a leak from work in progress, unless what was gained can never be freed.
fn confirmed_rise(evidence: &ProcessEvidence, snapshots: &Snapshots, id: HolderId) -> Option<Rise> {
    let holder = &snapshots.last.holders[id as usize];
    let bytes = snapshots.bytes_gained_by_all_like(id);
    let has_more_entries = snapshots.entries_gained(id) >= FEWEST_ENTRIES_GAINED;
    let in_rss = evidence.rss_rise.filter(|rise| HOLDER_SHARES_OF_RISE.contains(&(bytes / rise.gained.bytes)));
    if let Some(rss) = in_rss.filter(|_| has_more_entries || is_native(Some(snapshots), snapshots.last, id)) {
        return Some(Rise { is_slowing: rss.is_slowing, ..snapshots.rise(bytes, rss.since_ms, true) });
    }
    let is_sure = has_more_entries && (holder.origin.is_lost() || snapshots.grows_steadily(id));
    is_sure.then(|| snapshots.rise(bytes, 0, false))
}

/// Whether what it has gained, or else what it has, is mostly native blocks.
fn is_native(snapshots: Option<&Snapshots>, account: &Account, id: HolderId) -> bool {
    match snapshots.filter(|snapshots| snapshots.bytes_gained(id) >= SMALLEST_EXACT_GAIN) {
        Some(snapshots) => snapshots.contents_gained(id, NATIVE_BLOCKS) > snapshots.bytes_gained(id) / 2.0,
        None => holders::is_mostly_native(&account.holders[id as usize]),
    }
}

fn growing(evidence: &ProcessEvidence, account: &Account, id: HolderId, growth: &Growth) -> Option<Finding> {
    let holder = &account.holders[id as usize];
    let has_better_rule = holders::is_mostly_saved_for_backward(holder) || holders::is_mostly_kept_by_views(holder);
    let mut finding = diagnose(evidence, account, id);
    let is_plain = matches!(finding.cause, Cause::Container | Cause::Unknown) && holder.chain_step.is_none();
    if (is_plain || has_better_rule) && !growth.lines.is_empty() {
        return None;
    }

    let snapshots = evidence.snapshots.as_ref().filter(|it| it.bytes_gained(id) >= SMALLEST_EXACT_GAIN);
    let largest_line =
        growth.lines.iter().map(|(_, rise)| *rise).max_by(|a, b| a.gained.bytes.total_cmp(&b.gained.bytes));
    let rise = match (snapshots, largest_line) {
        (Some(snapshots), Some(line)) => Rise {
            is_slowing: line.is_slowing,
            ..snapshots.rise(snapshots.bytes_gained_by_all_like(id), line.since_ms, true)
        },
        (None, Some(line)) => {
            let sum = |figure: fn(&Rise) -> Amount| growth.lines.iter().map(|(_, rise)| figure(rise)).sum();
            Rise { gained: sum(|rise| rise.gained), per_second: sum(|rise| rise.per_second), ..line }
        }
        (_, None) => growth.exact?,
    };
    let Detail::Leak(leak) = &mut finding.detail else { return None };
    leak.sites = growth.lines.iter().map(|(site, _)| *site).collect();
    leak.total = finding.count;
    leak.compared_ms =
        snapshots.map(|it| it.last.time_ms - it.baseline().time_ms.max(rise.since_ms).min(it.last.time_ms));
    finding.count = snapshots
        .map(|it| holders::alike(account, id).map(|id| it.entries_gained(id)).sum())
        .filter(|&count| count > 0 && leak.total.is_some());
    if rise.is_slowing {
        finding.certainty = Certainty::Likely;
    }
    Some(Finding {
        kind: FindingKind::Growth,
        severity: Severity::Problem,
        amount: rise.gained,
        rise: Some(rise),
        ..finding
    })
}

/// A group that is large, and was not seen to grow.
fn standing(evidence: &ProcessEvidence, account: &Account, id: HolderId) -> Option<Finding> {
    let holder = &account.holders[id as usize];
    let (bytes, total) = (holder.bytes as f64, account.total() as f64);
    let is_large = bytes >= SMALLEST_HOLDING.max(HOLDING_SHARE * total);
    let is_worth_saying = match holder.origin {
        origin if origin.is_lost() => is_large || (bytes >= SMALLEST_LOSS && !evidence.process.was_recorded()),
        Origin::Interpreter => is_large,
        Origin::Native => is_large && holder.package.is_some() && !evidence.process.was_recorded(),
        _ => false,
    };
    if !is_worth_saying {
        return None;
    }
    let mut finding = diagnose(evidence, account, id);
    if holder.origin.is_lost()
        && evidence.snapshots.is_none()
        && bytes >= SMALLEST_LOSS_PROBLEM.max(LOSS_PROBLEM_SHARE * total)
    {
        finding.severity = Severity::Problem;
    }
    Some(finding)
}

/// A note about all that the holder has, with its cause and whose code is behind it.
fn diagnose(evidence: &ProcessEvidence, account: &Account, id: HolderId) -> Finding {
    let stored = &account.holders[id as usize];
    let mut holder = HolderEvidence::new(account, id);
    let blame = match stored.origin {
        Origin::LostReferences => evidence.blame_for_references(account, id),
        Origin::LostBlocks => evidence.blame_for_blocks(account, id),
        _ => evidence.blame_among(&evidence.stacks_under(account, id)),
    };
    // The user's own code may fill a container inside a package's object.
    let is_filled_by = |package| blame.frames.is_empty() || evidence.passes_through(&blame.frames, package);
    if stored.origin == Origin::User && !holder.inside.as_ref().is_some_and(|(package, _)| is_filled_by(package)) {
        holder.inside = None;
    }
    let is_native = is_native(evidence.snapshots.as_ref(), account, id);
    let cause = match stored.origin {
        Origin::User if is_native && holder.inside.is_none() => Cause::NativeOwner,
        // Python keeps nothing of its own in `builtins`. A pickled function has no other place for a cache.
        Origin::Library if holder.path.starts_with("builtins.") && holder.is_container() && holder.inside.is_none() => {
            Cause::Container
        }
        Origin::Native if is_native && (stored.package.is_some() || blame.package.is_some()) => Cause::LibraryState,
        Origin::Interpreter if is_native && blame.package.is_some() => Cause::LibraryState,
        Origin::Garbage if evidence.snapshots.as_ref().is_some_and(|it| it.has_garbage_outlived_a_collection(id)) => {
            Cause::HiddenCycle
        }
        _ => Cause::of_holder(&holder),
    };

    let of_contents = stored.packaged_type.as_ref().map(|(_, package)| package);
    let around = holder.inside.as_ref().map(|(package, _)| package);
    let (of_stack, of_type) = (blame.package.as_ref(), stored.package.as_ref());
    let package = match cause {
        Cause::Container | Cause::Unknown => None,
        Cause::HiddenCycle => of_type,
        // A type's own package is seldom the one that loses it.
        Cause::LostReference => of_stack,
        Cause::NativeOwner => of_stack.or(of_type).or(of_contents),
        Cause::InterpreterState => of_contents.or(of_stack),
        _ if stored.origin.is_named() => around,
        _ => of_stack.or(of_type),
    };
    let package = package.cloned();
    let is_guess =
        cause == Cause::LostReference && blame.library.is_some() && (!blame.was_watched || blame.taken_by.is_some());
    let piled = match (cause, &stored.packaged_type) {
        (Cause::InterpreterState, _) if is_native => None,
        (Cause::InterpreterState, Some((name, _))) => piled_up(stored).map(|(_, count)| (name.as_str(), count)),
        (Cause::NativeOwner | Cause::LibraryState, _) if is_native => {
            piled_up(stored).filter(|(_, count)| *count >= FEWEST_ENTRIES_GAINED)
        }
        _ => piled_up(stored),
    };
    let Blame { site, frames, function, library, is_line_late, was_watched, taken_by, .. } = blame;
    let detail = Detail::Leak(Leak { library, is_line_late, was_watched, taken_by, ..Leak::default() });
    Finding {
        cause,
        certainty: if is_guess { Certainty::Likely } else { Certainty::Measured },
        site,
        frames: site.map(|_| frames),
        type_name: piled.map(|(name, _)| name.to_owned()).filter(|name| !name.is_empty()),
        count: piled.map(|(_, count)| count),
        package,
        function,
        holder: Some(holder),
        ..Finding::note(FindingKind::Held, evidence.number, stored.bytes as f64, detail)
    }
}
