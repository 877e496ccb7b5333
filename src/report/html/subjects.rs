//! Chooses the page's subjects, and packs each one's markup and figures.

use super::stacks::Stacks;
use super::subject::{Scope, Subject, view_name};
use super::view::View;
use super::{holders, timeline};
use crate::analysis::findings::Detail;
use crate::analysis::{Analysis, Memory};
use crate::report::Options;
use crate::report::escape::markup;
use crate::report::messages::verdict::why_empty;
use serde_json::{Value, json};
use std::cmp::Reverse;

/// Of processes, and again of GPUs. Each takes an analysis of its own and room on the page.
const MOST_SUBJECTS: usize = 24;

pub struct Subjects {
    /// The one that the page opens on, which needs no script.
    pub first: View,
    /// The options of the switch.
    pub choices: String,
    pub data: Value,
}

/// Those with findings first, and then the largest.
fn ranked(analysis: &Analysis, mut sized: Vec<(Subject, u64)>) -> Vec<Subject> {
    let first_finding = |subject| analysis.findings.iter().position(|it| Subject::Job.of_finding(it) == subject);
    sized.sort_by_cached_key(|&(subject, peak)| (first_finding(subject).unwrap_or(usize::MAX), Reverse(peak)));
    sized.into_iter().map(|(subject, _)| subject).collect()
}

/// All in the order of the recording, and the one to open on. PyTorch's snapshot has only GPUs.
fn choose(analysis: &Analysis, gpus: &[Subject], opens_on: Memory) -> (Vec<Subject>, Subject) {
    let processes = &analysis.recording.processes;
    let peak = |gpu: Subject| Some((gpu, processes[gpu.process()?].device_peak(gpu.device()?)));
    let mut gpus = ranked(analysis, gpus.iter().copied().filter_map(peak).collect());
    if let Memory::Cuda(Some(index)) = opens_on {
        gpus.sort_by_key(|gpu| gpu.device() != Some(index));
    }
    let hosts = processes.iter().enumerate().filter(|(_, process)| !process.is_imported());
    let hosts = ranked(analysis, hosts.map(|(number, process)| (Subject::Process(number), process.peak())).collect());
    let job = (hosts.len() > 1).then_some(Subject::Job);
    let (host, gpu) = (job.or(hosts.first().copied()), gpus.first().copied());
    let first = if opens_on == Memory::Host { host.or(gpu) } else { gpu.or(host) }.unwrap_or(Subject::Job);
    let mut all: Vec<_> = [hosts, gpus].into_iter().flat_map(|kind| kind.into_iter().take(MOST_SUBJECTS)).collect();
    all.extend(job.or(all.is_empty().then_some(first)));
    all.sort_by_key(|subject| (subject.device().is_some(), subject.process(), subject.device()));
    (all, first)
}

impl Subjects {
    pub fn new(whole: &Analysis, options: &Options) -> Self {
        let on_devices = whole.recording.on_devices(None);
        let of_devices = on_devices.as_ref().map(|(view, _)| Analysis::new(view));
        let views = on_devices.iter().flat_map(|(view, numbers)| view.processes.iter().zip(numbers));
        let gpus: Vec<_> =
            views.filter_map(|(view, &number)| Some(Subject::Gpu(number, view.viewed_device?))).collect();
        let (subjects, opening) = choose(whole, &gpus, options.opens_on);
        let mut sources: Vec<Stacks> = [whole].into_iter().chain(&of_devices).map(Stacks::new).collect();

        let (mut first, mut choices, mut packed) = (View::default(), String::new(), Vec::new());
        for &subject in &subjects {
            let gpu = gpus.iter().position(|&gpu| gpu == subject);
            let (source, number) = (usize::from(gpu.is_some()), gpu.or(subject.process()));
            let stacks = &mut sources[source];
            let all = stacks.analysis;
            let alone = number.filter(|_| all.recording.processes.len() > 1);
            let alone = alone.map(|number| all.recording.with_processes(vec![all.recording.processes[number].clone()]));
            let own = alone.as_ref().map(Analysis::new);
            let scope = Scope { subject, analysis: own.as_ref().unwrap_or(all), whole, subjects: &subjects };
            let view = View::new(&scope, all, number);
            let selected = if subject == opening { " selected" } else { "" };
            choices += &format!("<option value=\"{}\"{selected}>{}</option>", subject.key(), markup(&view.choice));
            packed.push(json!({
                "key": subject.key(),
                "source": source,
                "process": number,
                "markup": (subject != opening).then_some(&view),
                "leadsWithAccount": leads_with_account(scope.analysis),
                "whyEmpty": why_empty(scope.analysis),
                "failed": failed_request(&scope, stacks),
                "holders": holders::data(&scope, stacks, number),
                "timeline": timeline::data(&scope, stacks, number),
            }));
            if subject == opening {
                first = view;
            }
        }
        let selection = options.selection;
        let data = json!({
            "first": {"subject": opening.key(), "view": view_name(selection.view), "measure": selection.measure_name()},
            "sources": sources.into_iter().map(Stacks::into_data).collect::<Value>(),
            "subjects": packed,
        });
        Self { first, choices, data }
    }
}

/// Whether the first finding is about what there is, and not about what happened over time.
fn leads_with_account(analysis: &Analysis) -> bool {
    let is_about_state = |detail: &Detail| {
        matches!(detail, Detail::LargeHolder { .. } | Detail::Retained(_) | Detail::Garbage(_) | Detail::Pool)
            || matches!(detail, Detail::DeviceOom(_) | Detail::Fragmented { .. } | Detail::Cgroup(_))
    };
    !analysis.recording.was_recorded() || analysis.findings.first().is_none_or(|first| is_about_state(&first.detail))
}

/// A call that got no memory is in no other view.
fn failed_request(scope: &Scope, stacks: &mut Stacks) -> Option<Value> {
    let mut own = scope.analysis.findings.iter().filter(|it| scope.subject.of_finding(it) == scope.subject);
    let finding = own.find(|finding| finding.is_failed_request())?;
    let frames = Some(scope.analysis.frames_of(finding)).filter(|frames| !frames.is_empty())?;
    let [folded, whole] = stacks.paths.stack(stacks.analysis, &frames, None);
    Some(json!({"folded": folded, "whole": whole, "bytes": finding.amount.bytes as u64}))
}
