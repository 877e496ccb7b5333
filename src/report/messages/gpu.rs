//! The words for findings that only a GPU has.

use super::names::place;
use super::{Wording, holders};
use crate::analysis::Analysis;
use crate::analysis::findings::{DeviceObstacle, DeviceOom, Finding, Fragments};
use crate::analysis::units::{bytes, time};

const EXPAND_ADVICE: &str = "Start the job with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, so that free space \
    can be joined. Tensors of fewer different sizes, such as by padding, help too.";
const PIECES_ADVICE: &str = "The free space is in pieces or in other pools. Release tensors before the large request, \
    and use fewer streams and different sizes.";
const OTHERS_ADVICE: &str =
    "It would have fitted without the other processes on this GPU. End them, or choose another GPU.";
const SMALLER_ADVICE: &str = "The tensors in use fill the GPU. Use a smaller batch, a smaller dtype or activation \
    checkpointing, or release what the largest holders keep.";
const LIMIT_ADVICE: &str = "The GPU had room for it, so a limit on the process kept it out. Raise or remove \
    torch.cuda.set_per_process_memory_fraction, or per_process_memory_fraction in PYTORCH_CUDA_ALLOC_CONF.";
const PLAN_ADVICE: &str = "PyTorch was trying ways to run a convolution, and catches this itself. The next way may be \
    slower, so free some memory if speed matters.";
const UNKNOWN_ADVICE: &str = "The state of PyTorch's allocator at that moment is unknown, and so is the cause. Check the \
    shape that this request comes from, and what else uses the GPU.";
const REFUSED_ADVICE: &str = "The driver had no room for it, and no retry for at least half as much was seen to \
    succeed. Ask for less, or free what this or another process holds on the GPU.";
const TOO_LARGE_ADVICE: &str = "This one request is larger than the GPU. Check the shape that it comes from.";

fn device_name(finding: &Finding) -> String {
    finding.device.map_or("the GPU".into(), |index| format!("cuda:{index}"))
}

fn describe_fragments(fragments: &Fragments) -> String {
    let sizes = [fragments.largest_free_block, fragments.external, fragments.internal];
    let [largest, external, internal] = sizes.map(|size| bytes(size as f64));
    format!(
        "The largest free block is {largest}; {external} lie free between blocks in use (external fragmentation), and \
         {internal} are rounding inside them (internal)."
    )
}

fn fragmentation_advice(is_expandable: bool) -> &'static str {
    if is_expandable { PIECES_ADVICE } else { EXPAND_ADVICE }
}

pub fn fragmented(finding: &Finding, reserved: u64, fragments: &Fragments) -> Wording {
    let device = device_name(finding);
    let message = format!(
        "PyTorch has reserved {} on {device}, and the GPU is nearly full. {}",
        bytes(reserved as f64),
        describe_fragments(fragments)
    );
    let headline = format!("{} on {device} are free but in pieces.", finding.amount);
    Wording::new(message, fragmentation_advice(fragments.is_expandable)).with_headline(headline)
}

pub fn no_piece_fits(finding: &Finding, available: u64, request: u64, is_expandable: bool) -> Wording {
    let [available, request] = [available, request].map(|size| bytes(size as f64));
    let message = format!("{available} on {} were free, but in no piece of {request}.", device_name(finding));
    Wording::new(message, fragmentation_advice(is_expandable))
}

pub fn out_of_memory(analysis: &Analysis, finding: &Finding, oom: &DeviceOom) -> Wording {
    let device = device_name(finding);
    let size = finding.amount;
    let asker = place(analysis, finding).unwrap_or("the job");
    let message = if analysis.recording.processes[finding.process].lacks_times() {
        format!("A request for {size} on {device} failed.")
    } else {
        format!("At {}, a request for {size} on {device} failed.", time(oom.at_ms))
    };
    let headline = match oom.obstacle {
        DeviceObstacle::PlanSearch => format!("{device} had no room for a workspace of {size} that cuDNN tried."),
        _ => format!("{device} ran out of memory: {asker} asked for {size}."),
    };
    let mut wording = Wording::new(message, oom_advice(oom)).with_headline(headline);
    let Some(state) = &oom.state else { return wording };

    let [allocated, reserved, free] = [state.allocated, state.reserved, state.free].map(|size| bytes(size as f64));
    wording.message += &format!(
        " PyTorch had {allocated} in use of the {reserved} that it had reserved, and the GPU had {free} more. {}",
        describe_fragments(&state.fragments)
    );
    if !state.largest_holders.is_empty() {
        let largest: Vec<String> = state.largest_holders.iter().map(holders::with_size).collect();
        wording.message += &format!(" The largest holders were {}.", largest.join(", "));
    }
    if let Some(others) = state.others {
        wording.facts.push(format!("Other processes had {} of this GPU.", bytes(others as f64)));
    }
    wording
}

fn oom_advice(oom: &DeviceOom) -> String {
    match oom.obstacle {
        DeviceObstacle::LargerThanDevice => TOO_LARGE_ADVICE.into(),
        DeviceObstacle::Limit => LIMIT_ADVICE.into(),
        DeviceObstacle::Fragmentation => {
            fragmentation_advice(oom.state.as_ref().is_some_and(|state| state.fragments.is_expandable)).into()
        }
        DeviceObstacle::PrivatePools(free) => format!(
            "{} were free in private pools, those of CUDA graphs or of a MemPool, which other requests cannot use. \
             Delete the graphs and pools that are done with, or let graphs share one pool.",
            bytes(free as f64)
        ),
        DeviceObstacle::OtherProcesses => OTHERS_ADVICE.into(),
        DeviceObstacle::LargerThanRoom(room) => format!(
            "Even without any other tensor, PyTorch could have had only {} of this GPU. Check the shape that this one \
             request comes from, and what else uses the GPU.",
            bytes(room as f64)
        ),
        DeviceObstacle::TensorsInUse => SMALLER_ADVICE.into(),
        DeviceObstacle::PlanSearch => PLAN_ADVICE.into(),
        DeviceObstacle::Refused(0) => REFUSED_ADVICE.into(),
        DeviceObstacle::Refused(cached) => format!(
            "This request did not go through PyTorch, which kept {} of the GPU unused in its cache. Call \
             torch.cuda.empty_cache() before it, or limit PyTorch with torch.cuda.set_per_process_memory_fraction.",
            bytes(cached as f64)
        ),
        DeviceObstacle::Unknown => UNKNOWN_ADVICE.into(),
    }
}
