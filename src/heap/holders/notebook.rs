//! What IPython keeps for its user: the results that cells have shown, and the last error.
//!
//! Its shell leads to both, and lies among the user's own variables. So that is set aside, and they get roots of their own.

use super::modules::PythonModule;
use super::tree::{EdgeRank, HolderTree};
use crate::heap::blocks::BlockId;
use crate::heap::graph::Graph;
use crate::heap::objects::{MemberReader, Shape};
use crate::recording::Origin;
use rustc_hash::FxHashSet;

const MOST_VARIABLES: u64 = 1 << 16;
/// These lead to the shell, or repeat other variables.
const OF_SHELL: [&str; 5] = ["get_ipython", "exit", "quit", "Out", "_oh"];

#[derive(Default)]
pub struct Notebook {
    /// Each by its number. Those that a variable has too are left to that.
    results: Vec<(u32, BlockId)>,
    /// Variables that have a result. `_` may come earlier in their dictionary, and must not name it.
    variables: Vec<(String, BlockId)>,
    last_traceback: Option<BlockId>,
    of_shell: Vec<BlockId>,
}

fn variables_of(graph: &Graph, module: Option<&PythonModule>) -> Vec<(String, BlockId)> {
    let reader = MemberReader::new(graph.memory, graph.layout());
    let members = module.map(|module| reader.members(graph.address(module.dict), MOST_VARIABLES)).unwrap_or_default();
    members.into_iter().filter_map(|member| Some((member.name, graph.resolve(member.object)?))).collect()
}

impl Notebook {
    /// Empty outside IPython.
    pub fn find(graph: &Graph, modules: &[PythonModule]) -> Self {
        let named = |name: &'static str| modules.iter().filter(move |module| module.name == name);
        if named("IPython").next().is_none() {
            return Self::default();
        }
        // The kernel's launcher has a `__main__` of its own.
        let mut candidates = named("__main__").map(|module| variables_of(graph, Some(module)));
        let Some(all) = candidates.find(|all| all.iter().any(|(name, _)| name == "_oh")) else {
            return Self::default();
        };
        let number_of = |name: &str| name.strip_prefix('_')?.parse::<u32>().ok();
        let shown: FxHashSet<BlockId> =
            all.iter().filter(|(name, _)| number_of(name).is_some()).map(|it| it.1).collect();
        let is_own = |name: &str| number_of(name).is_none() && !name.chars().all(|letter| letter == '_');
        let variables: Vec<_> = all.iter().filter(|(name, id)| is_own(name) && shown.contains(id)).cloned().collect();
        let results = all.iter().filter_map(|(name, id)| Some((number_of(name)?, *id)));
        let of_sys = variables_of(graph, named("sys").next());
        let traceback = of_sys.into_iter().find(|(name, _)| name == "last_traceback").map(|(_, id)| id);
        Self {
            results: results.filter(|(_, id)| variables.iter().all(|(_, other)| other != id)).collect(),
            variables,
            last_traceback: traceback.filter(|&id| graph.shape_of(id) == Some(Shape::Traceback)),
            of_shell: all
                .iter()
                .filter(|(name, _)| OF_SHELL.contains(&name.as_str()))
                .map(|it| it.1)
                .chain(shell(graph, &all))
                .collect(),
        }
    }

    /// Before the user's variables are followed.
    pub fn set_aside(&self, tree: &mut HolderTree) {
        let others = self.results.iter().map(|it| it.1).chain(self.variables.iter().map(|it| it.1));
        for id in self.of_shell.iter().copied().chain(others) {
            tree.reserve(id);
        }
    }

    /// After the user's variables, and before the libraries'.
    pub fn add_roots(&self, tree: &mut HolderTree) {
        let add = |tree: &mut HolderTree, group, step: String, id| {
            tree.release(id);
            tree.add_root(group, &step, id);
        };
        if let Some(main) = tree.groups.iter().position(|group| group.name == "__main__") {
            for (name, id) in &self.variables {
                add(tree, main, format!(".{name}"), *id);
            }
        }
        if !self.results.is_empty() {
            let group = tree.add_group("Out".into(), Origin::User, false);
            for &(number, id) in &self.results {
                add(tree, group, format!("[{number}]"), id);
            }
        }
        tree.spread_new(|tree, from, to| tree.rank(from, to) <= EdgeRank::Alias);
        if let Some(id) = self.last_traceback {
            let group = tree.add_group("sys".into(), Origin::User, false);
            add(tree, group, ".last_traceback".into(), id);
            tree.spread_new(|tree, from, to| tree.rank(from, to) <= EdgeRank::Alias);
        }
        for &id in &self.of_shell {
            tree.release(id);
        }
    }
}

/// `get_ipython` is one of its methods.
fn shell(graph: &Graph, variables: &[(String, BlockId)]) -> Vec<BlockId> {
    let method = variables.iter().filter(|(name, _)| name == "get_ipython");
    let parts = method.flat_map(|(_, id)| graph.edges(*id)).copied();
    parts.filter(|&id| graph.shape_of(id) == Some(Shape::Other)).collect()
}
