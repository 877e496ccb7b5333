//! Works out everything about a planting that can be known while the target runs. This only reads.

use super::bootstrap::{InjectedCall, Script};
use super::entry_points::{self, ProbePlan};
use super::headroom;
use super::hook::{Hook, HookGroup};
use super::installed::InstalledProbes;
use super::layout::{channel, state, trampoline};
use super::padding::CodePadding;
use super::placement::{FreeSpace, NEAR_THE_STACK, is_within_reach};
use super::shared_region::SharedRegion;
use super::trampoline::{PythonSettings, TrampolinePage};
use crate::pyframes::Runtime;
use crate::remote::Process;
use crate::remote::modules::Modules;
use crate::remote::procfs::maps::Mapping;
use crate::write_errors;
use anyhow::{Context, Result, bail};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE};

pub struct Preparation {
    pub plan: ProbePlan,
    pub installed: InstalledProbes,
    pub region: SharedRegion,
    pub pages: Vec<TrampolinePage>,
    /// What a borrowed thread must do to map the region and the new pages.
    pub script: Script,
}

/// Where the shared region goes.
struct RegionPlacement {
    region: SharedRegion,
    /// The calls that map it.
    steps: Vec<InjectedCall>,
    /// What is left for trampoline pages.
    space: FreeSpace,
}

struct PlacedPage {
    page: TrampolinePage,
    /// False if an earlier recording has left the very same page there.
    is_new: bool,
}

pub fn prepare(
    process: &Process,
    modules: &Modules,
    python: Option<&Runtime>,
    new_channel: bool,
) -> Result<Preparation> {
    let page_bytes = process.platform.page_size.round_up(trampoline::SIZE);
    let mappings = process.mappings()?;
    let installed = InstalledProbes::find(process, &mappings);
    let mut plan = ProbePlan::new(process, modules, python, &installed);
    if plan.groups.is_empty() {
        bail!("it has no allocator that can be probed");
    }
    let RegionPlacement { region, mut steps, mut space } =
        place_region(&mappings, &installed, process.heap_start(), new_channel)?;

    let mut pages = Vec::new();
    let mut content = Vec::new();
    for group in &plan.groups {
        let settings = if group.hooks[0].kind.is_python() {
            PythonSettings { largest_request: plan.python_limit, teardown_flag: plan.teardown_flag }
        } else {
            PythonSettings::default()
        };
        let build = |address, hooks: &[Hook]| TrampolinePage::build(address, region, hooks, settings);
        let placed = place_group(group, &installed, &mut space, build).context("its address space is full")?;
        let mut is_usable = true;
        for (hook, reason) in placed.iter().flat_map(|placed| &placed.page.declined) {
            plan.warnings.extend(entry_points::declined(&group.module, &hook.name, hook.kind, reason));
            is_usable &= !hook.kind.ends_blocks();
        }
        if !is_usable {
            continue;
        }
        for PlacedPage { page, is_new } in placed {
            if is_new {
                let flags = MAP_PRIVATE | MAP_FIXED_NOREPLACE;
                let offset = channel::SIZE + content.len() as u64;
                steps.push(InjectedCall::map(page.address, page_bytes, PROT_READ | PROT_EXEC, flags, offset));
                content.extend(&page.bytes);
                content.resize(content.len().next_multiple_of(page_bytes as usize), 0);
            }
            pages.push(page);
        }
    }
    if !steps.is_empty() {
        headroom::check_before_mapping(process, mappings.len())?;
    }
    // The limit on our files holds for the memory file too.
    if write_errors::file_size_limit().is_some_and(|limit| limit < channel::SIZE + content.len() as u64) {
        bail!(write_errors::cause(&std::io::ErrorKind::FileTooLarge.into()));
    }
    let padding = CodePadding::find(modules, &mappings).context("its code has no padding to start from")?;
    Ok(Preparation { plan, installed, region, pages, script: Script { padding, steps, hole: channel::SIZE, content } })
}

/// `None` if the address space is full.
fn place_group(
    group: &HookGroup,
    installed: &InstalledProbes,
    space: &mut FreeSpace,
    build: impl Fn(u64, &[Hook]) -> TrampolinePage,
) -> Option<Vec<PlacedPage>> {
    let near = group.module.code.start;
    let mut placed = Vec::new();
    for hooks in group.by_page() {
        let mut within_reach = installed.pages.iter().filter(|old| is_within_reach(old.address, near));
        let reusable = within_reach.find_map(|old| {
            let page = build(old.address, &hooks);
            (page.bytes == old.bytes).then_some(page)
        });
        placed.push(match reusable {
            Some(page) => PlacedPage { page, is_new: false },
            None => PlacedPage { page: build(space.take(trampoline::SIZE, near)?, &hooks), is_new: true },
        });
    }
    Some(placed)
}

/// Reuses an earlier recording's region where it can.
fn place_region(
    mappings: &[Mapping],
    installed: &InstalledProbes,
    heap_start: u64,
    new_channel: bool,
) -> Result<RegionPlacement> {
    const DATA: i32 = PROT_READ | PROT_WRITE;
    const PRIVATE: i32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    if let Some(region) = installed.region {
        let replace = InjectedCall::map(region.channel(), channel::SIZE, DATA, MAP_SHARED | MAP_FIXED, 0);
        if installed.has_tables {
            let steps = if new_channel { vec![replace] } else { Vec::new() };
            return Ok(RegionPlacement { region, steps, space: FreeSpace::new(mappings, heap_start) });
        }
        let tables = region.channel() + channel::KEPT..region.channel() + channel::SIZE;
        let next = mappings.partition_point(|mapping| mapping.range.end <= tables.start);
        if mappings.get(next).is_none_or(|mapping| mapping.range.start >= tables.end) {
            // This fails, and replaces nothing, if the target has taken the tables' place meanwhile.
            let reserve = InjectedCall::map(tables.start, tables.end - tables.start, DATA, PRIVATE, 0);
            let mut mappings = mappings.to_vec();
            mappings.insert(next, Mapping { range: tables, ..Mapping::default() });
            let space = FreeSpace::new(&mappings, heap_start);
            return Ok(RegionPlacement { region, steps: vec![reserve, replace], space });
        }
    }
    let mut space = FreeSpace::new(mappings, heap_start);
    let region =
        SharedRegion { state: space.take(SharedRegion::SIZE, NEAR_THE_STACK).context("its address space is full")? };
    let steps = vec![
        InjectedCall::map(region.state, state::SIZE, DATA, PRIVATE, 0),
        InjectedCall::wipe_on_fork(region.state, state::SIZE),
        InjectedCall::map(region.channel(), channel::SIZE, DATA, MAP_SHARED | MAP_FIXED_NOREPLACE, 0),
    ];
    Ok(RegionPlacement { region, steps, space })
}

impl Preparation {
    /// Says under `-v` and `-vv` what is about to be planted.
    pub fn log(&self, pid: i32) {
        self.plan.log(pid);
        if !self.installed.pages.is_empty() {
            let count = self.installed.pages.len();
            log::debug!("process {pid}: found {count} trampoline pages of an earlier planting");
        }
        log::debug!("process {pid}: the probes' shared region goes to {:#x}", self.region.state);
        for page in &self.pages {
            log::debug!("process {pid}: a trampoline page at {:#x} has {} patches", page.address, page.patches.len());
            for (hook, reason) in &page.declined {
                log::info!("process {pid}: not probing {}, because {reason}", hook.name);
            }
        }
    }
}
