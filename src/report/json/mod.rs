//! `summary.json`. Its keys are a released interface: add, never rename.

mod cgroup;
mod sections;
mod training;

use super::Options;
use super::messages::names::{role, signal_name};
use super::messages::overview::odd_rank;
use super::messages::retained::allocator_owner;
use super::messages::sections::of_finding;
use super::messages::verdict::limitation;
use super::messages::{dismissals, findings};
use crate::analysis::findings::Dismissal;
use crate::analysis::{Amount, Analysis, Finding, Limitation, Selection, Site, part_names, role_names};
use crate::recording::{
    Account, DeviceIndex, Ending, Frame, FrameKind, Holder, HolderId, NamedArray, Origin, Package, Part, Process,
    Table, Tally, Unseen,
};
use crate::report::messages::verdict::verdict;
use crate::report::messages::warnings::warnings;
use serde_json::{Value, json};

/// For each view.
const MOST_SITES: usize = 20;
const MOST_HOLDERS: usize = 100;

pub fn render(analysis: &Analysis, options: &Options) -> String {
    let quality = &analysis.quality;
    let seconds = |nanoseconds: u64| nanoseconds as f64 / 1e9;
    let processes = &analysis.recording.processes;
    let sampling = json!({
        "samples": quality.samples,
        "lost": quality.lost,
        "overhead": quality.overhead,
        "whole_stacks": quality.whole_stacks,
        "longest_pause_seconds": seconds(quality.longest_pause_ns),
        "p999_pause_seconds": seconds(quality.usual_pause_ns),
        "median_pause_seconds": seconds(quality.median_pause_ns),
    });
    let blind_spot = |it: &Limitation| json!({"kind": unseen_name(it.unseen()), "sentence": limitation(analysis, it)});
    text(json!({
        "schema": 1,
        "verdict": verdict(analysis),
        "total": analysis.footprint(),
        "cgroup": analysis.recording.cgroup().map(|(_, usage)| cgroup::describe(usage)),
        "odd_rank": analysis.odd_rank().map(|odd| json!({"rank": odd.rank, "message": odd_rank(analysis, &odd)})),
        "processes": processes.iter().enumerate().map(|(index, process)| describe(analysis, index, process)).collect::<Value>(),
        "findings": analysis.findings.iter().map(|found| finding(analysis, found)).collect::<Value>(),
        "sampling": (analysis.recording.was_recorded() && !analysis.is_imported()).then_some(sampling),
        "blind_spots": analysis.limitations().iter().map(blind_spot).collect::<Value>(),
        "dismissed": options.explains.then(|| analysis.dismissals.iter().map(|it| dismissal(analysis, it)).collect::<Value>()),
        "warnings": warnings(analysis),
    }))
}

fn unseen_name(unseen: Unseen) -> &'static str {
    match unseen {
        Unseen::Processes => "processes",
        Unseen::Allocations => "allocations",
        Unseen::Account => "account",
        Unseen::Objects => "objects",
        Unseen::Memory => "memory",
        Unseen::Limit => "limit",
    }
}

pub fn text(value: Value) -> String {
    // JSON leaves these characters as they are, and the text may end up in a terminal.
    let mut text = String::new();
    for character in format!("{:#}\n", without_nulls(value)).chars() {
        if character.is_control() && character != '\n' {
            text += &format!("\\u{:04x}", character as u32);
        } else {
            text.push(character);
        }
    }
    text
}

/// A key is absent when its part was not captured.
pub fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(map) => {
            map.into_iter().filter(|(_, v)| !v.is_null()).map(|(key, v)| (key, without_nulls(v))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn joined(mut first: Value, second: Option<Value>) -> Value {
    if let (Value::Object(first), Some(Value::Object(second))) = (&mut first, second) {
        first.extend(second);
    }
    first
}

fn view(analysis: &Analysis, index: usize, selection: Selection) -> Value {
    let process = &analysis.recording.processes[index];
    let total: Amount = selection.stacks(process).map(|(_, amount)| amount).sum();
    let entry = |(own, amount): (&Site, Amount)| {
        json!({
            "site": site(analysis, own),
            "calls": own.calls(analysis, &own.main_stack(analysis.recording, &selection)),
            "bytes": amount.bytes as u64,
            "error": amount.error() as u64,
            "blocks": own.blocks(analysis.recording, &selection),
        })
    };
    json!({
        "bytes": total.bytes as u64,
        "error": total.error() as u64,
        "unweighed": selection.is_resident().then(|| selection.unweighed(process) as u64),
        "sites": analysis.ranked_among(&selection, |site| site.process == index).into_iter().take(MOST_SITES).map(entry).collect::<Value>(),
    })
}

fn known_pid(process: &Process) -> Option<i32> {
    (!process.is_imported()).then_some(process.identity.pid)
}

fn describe(analysis: &Analysis, index: usize, process: &Process) -> Value {
    let identity = &process.identity;
    let has_peak = !process.lacks_trace();
    let triggers = process.triggers().map(|(at, reason)| json!({"seconds": at as f64 / 1000.0, "reason": reason}));
    let threads = process.thread_dump.as_ref().map(|(_, threads)| {
        let frames = |frames: &[Frame]| {
            frames
                .iter()
                .map(|it| joined(frame(it), Some(json!({"python": it.kind == FrameKind::Python}))))
                .collect::<Value>()
        };
        threads
            .iter()
            .map(|it| json!({"tid": (it.tid != 0).then_some(it.tid), "name": it.name, "frames": frames(&it.frames)}))
            .collect::<Value>()
    });
    let own = json!({
        "pid": known_pid(process),
        "parent": (identity.parent != 0).then_some(identity.parent),
        "host": (!identity.host.is_empty()).then_some(&identity.host),
        "rank": identity.rank,
        "role": role(analysis, process),
        "command": identity.command,
        "python": identity.python.as_ref().map(|(version, _)| version),
        "ended": process.ending.map(|ending| match ending {
            Ending::TimeUp => "duration",
            Ending::Interrupted => "interrupt",
            Ending::Exiting => "exit",
            Ending::Vanished => "death",
            Ending::Replaced => "exec",
            Ending::TakenOver => "takeover",
            Ending::Sandboxed => "seccomp",
            Ending::Inspected => "inspection",
            Ending::Dumped => "core",
            Ending::Imported => "snapshot",
        }),
        "signal": process.signal().map(signal_name),
        "limit": process.limit.as_ref().map(|limit| json!({"name": limit.name, "bytes": limit.bytes, "used": limit.used})),
        "triggers": Some(triggers.collect::<Vec<_>>()).filter(|all| !all.is_empty()),
        "rss": {"start": has_peak.then_some(process.progress.rss_start), "peak": has_peak.then(|| process.peak()), "end": process.rss_end()},
        "pss": process.share(),
        "snapshots": process.account.is_some().then(|| process.snapshots().map(snapshot).collect::<Value>()),
        "provenance": process.provenance.as_ref().map(|it| json!({
            "memattach": it.memattach_version, "command": it.command, "kernel": (!it.kernel.is_empty()).then_some(&it.kernel),
            "architecture": it.architecture, "page_size": it.page_size,
        })),
        "device": process.viewed_device,
        "training": process.training_on(process.viewed_device).map(training::describe),
        "cuda": Some(process.device_indexes().into_iter().map(|index| device(process, index)).collect::<Vec<_>>()).filter(|all| !all.is_empty()),
    });
    let recorded = process.was_recorded().then(|| {
        json!({
            "seconds": (!process.lacks_times()).then_some(process.progress.elapsed_ms as f64 / 1000.0),
            "whole_life": (!process.is_imported()).then_some(identity.missed_ms == 0),
            "live": view(analysis, index, Selection::LIVE),
            "peak": has_peak.then(|| view(analysis, index, Selection::PEAK)),
            "allocated": has_peak.then(|| view(analysis, index, Selection::ALLOCATED)),
            "sections": sections::describe(analysis, index, |own| site(analysis, own)),
            "sections_omitted": Some(process.sections.omitted).filter(|&count| count > 0),
        })
    });
    let known = joined(joined(own, recorded), process.account.as_ref().map(|it| account(process, it)));
    joined(known, Some(json!({ "threads": threads })))
}

fn snapshot(account: &Account) -> Value {
    json!({"seconds": account.time_ms as f64 / 1000.0, "reason": account.reason.name(), "rss": account.rss()})
}

fn parts(account: &Account) -> Value {
    account.parts.iter().map(|(part, bytes)| (part_names(*part).0, *bytes)).collect()
}

fn device(process: &Process, index: DeviceIndex) -> Value {
    let (account, recorded) = (process.device_account(index), process.devices.get(&index));
    let (card, understood) = (account.and_then(|it| it.card.as_ref()), account.filter(|it| it.segments.is_some()));
    let oom = recorded.and_then(|device| device.oom.as_ref()).map(|oom| {
        let then = &oom.account;
        json!({
            "request": oom.request.size, "allocated": then.allocated(), "reserved": then.reserved(),
            "largest_free_block": then.largest_free_block(),
            "internal_fragmentation": then.part(Part::Rounding), "external_fragmentation": then.part(Part::FreeInSegments),
        })
    });
    json!({
        "device": index,
        "name": card.map(|it| &it.name), "uuid": card.map(|it| &it.uuid), "capacity": card.map(|it| it.capacity),
        "allocated": understood.map(|it| it.allocated()), "reserved": understood.map(|it| it.reserved()),
        "process_total": card.and_then(|it| it.process_total),
        "peak": (!process.lacks_trace()).then(|| process.device_peak(index)),
        "account": account.map(|it| parts(&it.as_account())),
        "trace": recorded.map(|it| json!({"events": it.events, "kept": it.trace.len(), "lost": it.lost})),
        "oom": oom,
        "training": process.training_on(Some(index)).map(training::describe),
    })
}

fn tallies<'a>(key: &str, tallies: impl IntoIterator<Item = (&'a str, Tally)>) -> Value {
    tallies.into_iter().map(|(name, tally)| json!({key: name, "count": tally.count, "bytes": tally.bytes})).collect()
}

fn account(process: &Process, account: &Account) -> Value {
    let mut holders: Vec<(HolderId, &Holder)> =
        (0..).zip(&account.holders).filter(|(_, holder)| holder.bytes > 0).collect();
    holders.sort_by_key(|(_, holder)| std::cmp::Reverse(holder.bytes));
    let holder = |(id, holder): (HolderId, &Holder)| {
        json!({
            "path": account.path(id),
            "type": (!holder.type_name.is_empty()).then_some(&holder.type_name),
            "bytes": holder.bytes,
            "exclusive": holder.exclusive,
            "second_path": holder.second_path,
            "package": holder.package.as_ref().map(package),
            "pinned_by_views": (holder.kept_by_views > 0).then_some(holder.kept_by_views),
            "contents": tallies("type", holder.contents.iter().map(|(name, tally)| (name.as_str(), *tally))),
        })
    };
    let objects = account.objects.as_ref().map(|objects| {
        let garbage = account.holders.iter().find(|holder| holder.origin == Origin::Garbage).map(|holder| holder.bytes);
        let tensors = account.tensors.iter().map(|it| {
            json!({"name": it.name, "device": it.device, "shape": it.shape, "dtype": it.dtype, "bytes": it.bytes, "role": role_names(it.role).0})
        });
        let totals = account.tensor_totals.iter().map(|((device, role), tally)| {
            json!({"device": device, "role": role_names(*role).0, "count": tally.count, "bytes": tally.bytes})
        });
        json!({
            "objects": tallies("type", objects.by_type.iter().map(|(name, tally)| (name.as_str(), *tally))),
            "object_totals": {
                "tracked": objects.tracked, "blocks": objects.blocks, "torn": objects.torn,
                "live_bytes": objects.live_bytes, "named_bytes": objects.named_bytes, "garbage_bytes": garbage,
            },
            "holders": holders.into_iter().take(MOST_HOLDERS).map(holder).collect::<Value>(),
            "tensors": tensors.collect::<Value>(),
            "tensor_totals": totals.collect::<Value>(),
            "tables": (!account.tables.is_empty()).then(|| account.tables.iter().map(table).collect::<Value>()),
            "arrays": (!account.arrays.is_empty()).then(|| account.arrays.iter().map(array).collect::<Value>()),
            "tensor_modules": tallies("module", account.tensors_by_module()),
        })
    });
    let regions = account
        .regions
        .iter()
        .map(|(part, name, bytes)| json!({"part": part_names(*part).0, "name": name, "bytes": bytes}));
    let allocators = account.allocators.iter().map(|it| {
        json!({
            "name": it.name, "owner": allocator_owner(it), "library": (!it.library.is_empty()).then_some(&it.library),
            "in_use": it.in_use, "live": it.live, "free": it.free, "releasable": it.releasable, "metadata": it.metadata,
            "not_understood": it.not_understood,
        })
    });
    let own = json!({
        "allocators": (!account.allocators.is_empty()).then(|| allocators.collect::<Value>()),
        "account": parts(account),
        "account_seconds": process.closing_account().is_none().then_some(account.time_ms as f64 / 1000.0),
        "swap": (!matches!(process.ending, Some(Ending::Dumped | Ending::Imported))).then_some(account.swap),
        "regions": regions.collect::<Value>(),
        "malloc": account.heap.as_ref().map(|heap| json!({
            "arenas": heap.arenas, "live": heap.live, "cached": heap.cached, "free": heap.free, "mapped": heap.mapped.bytes,
            "mapped_blocks": heap.mapped.count, "trimmable": heap.trimmable, "torn": heap.torn,
        })),
    });
    joined(own, objects)
}

fn array(array: &NamedArray) -> Value {
    json!({"name": array.name, "type": array.kind, "dtype": array.dtype, "shape": array.shape, "bytes": array.bytes})
}

fn table(table: &Table) -> Value {
    let columns = table.columns.iter().map(|it| {
        let smaller_as = it.smaller_as.as_ref().map(|(dtype, bytes)| json!({"type": dtype, "bytes": bytes}));
        json!({"name": it.name, "dtype": it.dtype, "bytes": it.bytes, "smaller_as": smaller_as})
    });
    json!({
        "name": table.name, "type": table.kind, "rows": table.rows, "bytes": table.bytes(), "shown": table.shown,
        "shared": table.shared, "columns": columns.collect::<Value>(),
    })
}

fn package(package: &Package) -> Value {
    json!({"name": package.name, "version": package.version})
}

fn frame(frame: &Frame) -> Value {
    json!({
        "file": frame.file,
        "line": frame.line,
        "function": frame.name,
        "module": frame.module,
        "source": frame.source,
        "source_is_newer": frame.source_is_newer.then_some(true),
    })
}

fn site(analysis: &Analysis, site: &Site) -> Value {
    frame(&analysis.recording.frames[site.frame as usize])
}

fn finding(analysis: &Analysis, finding: &Finding) -> Value {
    let own = finding.site.map(|site| &analysis.sites[site]);
    let text = findings::describe(analysis, finding);
    json!({
        "kind": finding.kind.name(),
        "severity": finding.severity.name(),
        "cause": finding.cause.name(),
        "certainty": finding.certainty.name(),
        "bytes_per_second": finding.rise.map(|rise| rise.per_second.bytes as u64),
        "since_seconds": finding.rise.map(|rise| rise.since_ms as f64 / 1000.0),
        "seconds_to_limit": analysis.deadline(finding).map(|deadline| deadline.seconds),
        "pid": known_pid(&analysis.recording.processes[finding.process]),
        "bytes": finding.amount.bytes as u64,
        "error": finding.amount.error() as u64,
        "site": own.map(|own| site(analysis, own)),
        "holder": finding.holder.as_ref().map(|holder| &holder.path),
        "type": finding.type_name,
        "count": finding.count,
        "package": finding.package.as_ref().map(package),
        "function": finding.function,
        "device": finding.device,
        "section": of_finding(analysis, finding).map(|(section, _)| &section.name),
        "from_page_faults": finding.is_from_faults.then_some(true),
        "calls": analysis.calls_of(finding),
        "message": text.message,
        "advice": text.advice,
        "evidence": (!text.facts.is_empty()).then_some(&text.facts),
    })
}

fn dismissal(analysis: &Analysis, dismissal: &Dismissal) -> Value {
    let (reason, message) = dismissals::reason(dismissal);
    json!({
        "kind": dismissal.kind.name(),
        "pid": known_pid(&analysis.recording.processes[dismissal.process]),
        "bytes": dismissal.amount.bytes as u64,
        "site": dismissal.site.map(|index| site(analysis, &analysis.sites[index])),
        "holder": dismissal.holder_path,
        "device": dismissal.device,
        "reason": reason,
        "message": message,
    })
}
