//! Where the paths start. Whoever comes first gets to name a block: the user's variables, then libraries', then
//! temporaries, and last native code.

use super::buffers::LargeBlocks;
use super::modules::{ModuleIndex, PythonModule};
use super::new_blocks::NewBlocks;
use super::notebook::Notebook;
use super::root_rescan::RootRescan;
use super::tables::{self, HeldTable};
use super::tree::{EdgeRank, HolderTree};
use super::{garbage, interpreter, jax, lost, native_roots};
use crate::heap::blocks::BlockId;
use crate::heap::graph::{Graph, LiveObjectReader};
use crate::heap::objects::{MemberReader, Shape, locals};
use crate::pyframes::PythonFrame;
use crate::recording::Origin;
use crate::remote::memory::Paged;
use crate::remote::memory::ranges::Ranges;
use rustc_hash::FxHashMap;

struct FrameRoots {
    name: String,
    file: String,
    origin: Origin,
    /// Its objects, by the names of their variables. Temporaries have none.
    slots: Vec<(Option<String>, BlockId)>,
}

/// Frames of the same function share a group, which this finds by its name.
type FrameGroups = FxHashMap<String, usize>;

/// The objects of these shapes that libraries' modules have.
fn library_globals(graph: &Graph, modules: &[PythonModule], shapes: &[Shape]) -> Vec<BlockId> {
    let libraries = modules.iter().filter(|module| module.origin == Origin::Library);
    let tables = libraries.flat_map(|module| graph.edges(module.dict)).filter(|&&id| graph.kind(id).is_storage());
    let values = tables.flat_map(|&table| graph.edges(table)).copied();
    values.filter(|&id| graph.shape_of(id).is_some_and(|shape| shapes.contains(&shape))).collect()
}

/// What has imported the user's modules. pytest's loader leads to all of its state.
fn loaders(graph: &Graph, modules: &[PythonModule]) -> Vec<BlockId> {
    const EARLY_ENTRIES: u64 = 8;
    let reader = MemberReader::new(graph.memory, graph.layout());
    let own = modules.iter().filter(|module| module.origin == Origin::User);
    let members = own.flat_map(|module| reader.members(graph.address(module.dict), EARLY_ENTRIES));
    members.filter(|it| it.name == "__loader__").filter_map(|it| graph.resolve(it.object)).collect()
}

fn group_name(frame: &PythonFrame) -> String {
    format!("{}.<locals>", frame.function.name)
}

fn frames(graph: &Graph, index: &mut ModuleIndex) -> Vec<FrameRoots> {
    let mut frames = Vec::new();
    // The list of threads starts with the newest, whose state may lie in memory that is newer than the graph.
    let memory = &Paged::new(LiveObjectReader(graph));
    for frame in locals::running_frames(memory, graph.runtime) {
        let mut slots = Vec::new();
        for local in locals::of_frame(memory, graph.layout(), &frame) {
            if let Some(id) = graph.resolve(locals::target_at(memory, local.slot))
                && graph.type_of(id).is_some()
            {
                slots.push((local.name, id));
            }
        }
        let file = frame.function.file.clone();
        frames.push(FrameRoots { name: group_name(&frame), origin: index.origin_of(Some(&file)), file, slots });
    }
    frames
}

/// What turns up while the tree is grown.
pub struct Discoveries {
    /// How many objects have been freed meanwhile.
    pub torn: u64,
    pub tables: Vec<HeldTable>,
    /// Slices of tables, each with the bytes that it keeps alive and does not show.
    pub slices: Vec<(BlockId, u64)>,
}

/// Gives every block a holder.
pub fn grow<'g, 'a>(
    graph: &'g Graph<'a>,
    stacks: &Ranges,
    index: &mut ModuleIndex,
) -> (HolderTree<'g, 'a>, Discoveries) {
    let frames = frames(graph, index);
    let modules = &index.modules;
    let mut tree = HolderTree::new(graph);
    native_roots::add_pools(&mut tree);
    let frame_groups = add_variables(&mut tree, modules, &frames);
    jax::claim_data(&mut tree);
    tree.spread(EdgeRank::Owned);
    interpreter::add_roots(&mut tree, modules);

    // What has changed since the graph was read.
    graph.each_moved_entry(|container, entry| {
        if tree.parent(container).is_some() && tree.is_unclaimed(entry) {
            tree.adopt(container, entry);
        }
    });
    tree.spread(EdgeRank::Owned);
    let mut rescan = rescan_variables(&mut tree, modules, &frame_groups);
    let mut large = LargeBlocks::of(graph);
    rescan.replace_buffers(&mut tree, &mut large, false);
    let mut new_blocks = NewBlocks::new();
    new_blocks.follow(&mut tree, EdgeRank::Owned);

    // The pointers that are left may be stale, and must not claim what is known to be garbage.
    let unreached = garbage::find(&tree);
    for &id in unreached.cycles.iter().chain(&unreached.freed) {
        tree.reserve(id);
    }
    add_temporaries(&mut tree, &frames, &frame_groups);
    let (tables, slices) = tables::claim(&mut tree);
    native_roots::add(&mut tree, stacks, &mut new_blocks, |tree| rescan.replace_buffers(tree, &mut large, true));

    let torn = unreached.freed.len() as u64;
    add_ownerless(&mut tree, unreached, large.short_lived());
    (tree, Discoveries { torn, tables, slices })
}

/// All that no root leads to.
fn add_ownerless(tree: &mut HolderTree, unreached: garbage::Unreached, short_lived: Vec<BlockId>) {
    let graph = tree.graph;
    let temporary = tree.add_group("[temporary buffers]".into(), Origin::Native, true);
    add_rest(tree, temporary, short_lived);
    let unknown = tree.add_group("[no holder found]".into(), Origin::Unknown, true);
    let start = tree.order.len();
    lost::claim_unreferenced(tree, unknown, &unreached.cycles);
    lost::claim_hidden_cycles(tree, &unreached.cycles);
    let garbage = tree.add_group("[unreachable cycles]".into(), Origin::Garbage, true);
    let mut cycles = unreached.cycles;
    cycles.retain(|&id| tree.parent(id).is_none());
    tree.groups[garbage].class = lost::extension_type_among(graph, &cycles);
    add_rest(tree, garbage, graph.cancellation.cut(cycles));
    tree.spread(EdgeRank::Doubtful);
    // What is left lies in cycles that something unseen refers to, or that native code has lost.
    for wants_objects in [true, false] {
        for id in graph.ids().filter(|&id| graph.type_of(id).is_some() == wants_objects) {
            if tree.is_unclaimed(id) {
                tree.add_root(unknown, "", id);
                tree.spread_new(|_, _, _| true);
            }
        }
    }
    lost::separate(tree, unknown, start);
    add_rest(tree, unknown, graph.ids());
}

fn add_variables(tree: &mut HolderTree, modules: &[PythonModule], frames: &[FrameRoots]) -> FrameGroups {
    // No path leads through another module.
    for module in modules {
        tree.reserve(module.object);
        tree.reserve(module.dict);
    }
    // What a library's functions and classes lead to is the library's, also where the user has imported them.
    let mut definitions = library_globals(tree.graph, modules, &[Shape::Function, Shape::Type]);
    definitions.extend(loaders(tree.graph, modules));
    for &id in &definitions {
        tree.reserve(id);
    }
    let notebook = Notebook::find(tree.graph, modules);
    notebook.set_aside(tree);
    let mut groups = FrameGroups::default();
    add_modules(tree, modules, Origin::User, EdgeRank::Plain);
    // A library's own container lasts, while a local variable that leads to it may not.
    let containers = library_globals(tree.graph, modules, &[Shape::Dict, Shape::List, Shape::Set, Shape::Deque]);
    let containers: Vec<_> = containers.into_iter().filter(|id| tree.is_unclaimed(*id)).collect();
    for &id in &containers {
        tree.reserve(id);
    }
    add_frames(tree, frames, Origin::User, EdgeRank::Plain, &mut groups);
    notebook.add_roots(tree);
    for &id in definitions.iter().chain(&containers) {
        tree.release(id);
    }
    add_modules(tree, modules, Origin::Library, EdgeRank::Alias);
    add_frames(tree, frames, Origin::Library, EdgeRank::Alias, &mut groups);
    groups
}

fn add_modules(tree: &mut HolderTree, modules: &[PythonModule], origin: Origin, most: EdgeRank) {
    for module in modules.iter().filter(|module| module.origin == origin) {
        let group = tree.add_group(module.name.clone(), origin, false);
        tree.groups[group].file = module.file.clone();
        tree.release(module.object);
        tree.release(module.dict);
        tree.add_root(group, "", module.object);
        if tree.is_unclaimed(module.dict) {
            tree.adopt(module.object, module.dict);
        }
    }
    if origin == Origin::Library {
        // What a class has for all its instances is not the affair of a library that has one, such as a logger.
        tree.spread_where(|tree, from, to| tree.rank(from, to) <= most && is_namespace(tree, from));
    }
    tree.spread(most);
}

/// Whether the block is a class, or the dictionary of a module or a class, or the table of such a dictionary.
fn is_namespace(tree: &HolderTree, id: BlockId) -> bool {
    let shape = |id| tree.graph.shape_of(id);
    let mut owners = tree.path_up(id).filter(|&id| !tree.graph.kind(id).is_storage()).map(shape);
    match owners.next().flatten() {
        Some(Shape::Type) => true,
        Some(Shape::Dict) => matches!(owners.next().flatten(), Some(Shape::Module | Shape::Type)),
        _ => false,
    }
}

fn add_frames(tree: &mut HolderTree, frames: &[FrameRoots], origin: Origin, most: EdgeRank, groups: &mut FrameGroups) {
    for frame in frames.iter().filter(|frame| frame.origin == origin) {
        let group =
            *groups.entry(frame.name.clone()).or_insert_with(|| tree.add_group(frame.name.clone(), origin, false));
        tree.groups[group].file = Some(frame.file.clone());
        for (name, id) in &frame.slots {
            let Some(name) = name else { continue };
            // A parameter is better named through its model, if that turns up.
            let is_parameter = tree.graph.shape_of(*id) == Some(Shape::TorchParameter);
            if origin == Origin::User && is_parameter && tree.is_unclaimed(*id) {
                continue;
            }
            tree.add_root(group, &format!(".{name}"), *id);
            tree.spread_new(|tree, from, to| tree.rank(from, to) <= most);
        }
    }
    tree.spread(EdgeRank::Alias);
}

/// Follows the user's own variables as they are now.
fn rescan_variables(tree: &mut HolderTree, modules: &[PythonModule], groups: &FrameGroups) -> RootRescan {
    let graph = tree.graph;
    let memory = LiveObjectReader(graph);
    let mut rescan = RootRescan::new(tree);
    let own = modules.iter().filter(|module| module.origin == Origin::User);
    let (main, others): (Vec<_>, Vec<_>) = own.partition(|module| module.name == "__main__");
    for module in main {
        rescan.follow_globals(tree, module.dict);
    }
    for frame in locals::running_frames(&memory, graph.runtime) {
        let Some(&group) = groups.get(&group_name(&frame)) else { continue };
        if tree.groups[group].origin != Origin::User {
            continue;
        }
        for local in locals::of_frame(&memory, graph.layout(), &frame) {
            if let Some(name) = &local.name {
                rescan.follow_local(tree, group, name, local.slot);
            }
        }
    }
    for module in others {
        rescan.follow_globals(tree, module.dict);
    }
    rescan
}

/// Also the parameters that no model has claimed.
fn add_temporaries(tree: &mut HolderTree, frames: &[FrameRoots], groups: &FrameGroups) {
    for frame in frames {
        let unclaimed: Vec<_> = frame.slots.iter().filter(|(_, id)| tree.is_unclaimed(*id)).collect();
        for (name, id) in unclaimed {
            tree.add_root(groups[&frame.name], &format!(".{}", name.as_deref().unwrap_or("<temporary>")), *id);
        }
    }
    tree.spread(EdgeRank::Owned);
}

/// Puts those of these blocks that have no holder into a group.
fn add_rest(tree: &mut HolderTree, group: usize, ids: impl IntoIterator<Item = BlockId>) {
    for id in ids {
        tree.release(id);
        tree.add_root(group, "", id);
        tree.spread_new(|tree, from, to| tree.rank(from, to) < EdgeRank::Doubtful);
    }
}
