//! Tables by name. The buffers of Arrow's and polars's are known exactly, so they get them before any guess is made.

use super::names::Namer;
use super::tensors::full_name;
use super::tree::HolderTree;
use crate::heap::blocks::BlockId;
use crate::heap::objects::{MemberReader, Type};
use crate::heap::tables::arrow::ArrowReader;
use crate::heap::tables::polars::PolarsReader;
use crate::heap::tables::{FoundTable, pandas};
use crate::recording::{Column, Table};
use crate::remote::memory::ranges::Ranges;
use rustc_hash::FxHashSet;
use std::cmp::Reverse;

/// Of pyarrow's objects and of frames, so many are read, from those with the shortest paths on.
const MOST_OF_ARROW: usize = 50_000;
const MOST_FRAMES: usize = 200;
const MOST_LISTED: usize = 64;
const SMALLEST_LISTED: u64 = 1 << 20;
/// A slice pins its parent if it shows at most one part in this many.
const MOST_SHOWN_BY_SLICE: u64 = 4;

pub struct HeldTable {
    pub id: BlockId,
    table: Table,
}

fn is_of_arrow(class: &Type) -> bool {
    let is_data = |name: &str| ["Table", "RecordBatch"].contains(&name) || name.ends_with("Array");
    class.name.strip_prefix("pyarrow.lib.").is_some_and(is_data)
}

/// The objects that have a holder by now and are of a wanted type.
pub fn objects_of(tree: &HolderTree, is_wanted: impl Fn(&Type) -> bool, most: usize) -> Vec<BlockId> {
    let graph = tree.graph;
    let types: Vec<u64> = graph.types.iter().filter(|class| is_wanted(class)).map(|class| class.address).collect();
    let has_type = |id: &BlockId| graph.type_of(*id).is_some_and(|class| types.contains(&class.address));
    if types.is_empty() { Vec::new() } else { tree.order.iter().copied().filter(has_type).take(most).collect() }
}

/// Reads the tables, and gives pyarrow's and polars's objects their buffers. Returns the large tables, largest first, and the
/// objects that show little of what they alone keep alive, each with the rest.
pub fn claim(tree: &mut HolderTree) -> (Vec<HeldTable>, Vec<(BlockId, u64)>) {
    let graph = tree.graph;
    let (objects, arrow) = (MemberReader::new(graph.memory, graph.layout()), ArrowReader::new(graph.memory));
    let read_arrow = |id: BlockId| Some((id, arrow.read(graph.address(id))?));
    let mut found: Vec<_> =
        graph.cancellation.cut(objects_of(tree, is_of_arrow, MOST_OF_ARROW)).filter_map(read_arrow).collect();
    let frames = objects_of(tree, |class| class.name == "DataFrame", MOST_FRAMES);
    let polars = PolarsReader::new(graph.memory);
    let read_polars = |id: BlockId| Some((id, polars.read(objects.attribute(graph.address(id), "_df")?)?));
    found.extend(graph.cancellation.cut(frames.iter().copied()).filter_map(read_polars));
    // A whole table comes before its slices.
    found.sort_by_key(|(_, table)| Reverse(shown_by(table)));
    let mut pinned = Vec::new();
    for (id, table) in &found {
        let mut adopted = 0;
        for buffer in table.columns.iter().flat_map(|column| &column.buffers).filter(|buffer| !buffer.is_empty()) {
            if let Some((block, _)) =
                graph.blocks.containing(buffer.start).filter(|&(block, _)| tree.is_unclaimed(block))
            {
                tree.adopt(*id, block);
                adopted += graph.footprint().present.bytes_in(graph.blocks.usable(block));
            }
        }
        let whole = buffers_of(table).total().min(adopted);
        if shown_by(table) <= whole / MOST_SHOWN_BY_SLICE {
            pinned.push((*id, whole - shown_by(table)));
        }
    }

    found.retain(|&(id, _)| graph.type_of(id).is_some_and(|class| !class.name.ends_with("Array")));
    let pandas = pandas::FrameReader::new(&objects, &arrow);
    found.extend(graph.cancellation.cut(frames).filter_map(|id| Some((id, pandas.read(graph.address(id))?))));
    (largest(tree, found), pinned)
}

fn shown_by(table: &FoundTable) -> u64 {
    table.columns.iter().fold(0, |sum, column| sum.saturating_add(column.shown).saturating_add(column.in_objects))
}

fn buffers_of(table: &FoundTable) -> Ranges {
    table.columns.iter().flat_map(|column| column.buffers.iter().cloned()).collect()
}

/// A buffer counts for the table that shows most.
fn largest(tree: &HolderTree, mut found: Vec<(BlockId, FoundTable)>) -> Vec<HeldTable> {
    found.retain(|(_, table)| shown_by(table).max(buffers_of(table).total()) >= SMALLEST_LISTED);
    found.sort_by_key(|(_, table)| Reverse(shown_by(table)));
    found.truncate(MOST_LISTED);
    let mut counted = Ranges::default();
    let mut tables = Vec::new();
    for (id, found) in found {
        let kind = tree.graph.type_of(id).map_or(String::new(), |class| class.name.clone());
        let mut table = Table { kind, rows: found.rows, shown: shown_by(&found), ..Table::default() };
        let of_table = buffers_of(&found);
        let mut in_earlier_columns = FxHashSet::default();
        for column in found.columns {
            let all: Ranges = column.buffers.iter().cloned().collect();
            let new: Ranges = column.buffers.into_iter().filter(|it| in_earlier_columns.insert(it.clone())).collect();
            let own = new.without(&counted).total();
            table.shared = table.shared.saturating_add(all.total() - own);
            let smaller_as = column.smaller_as.map(|(dtype, bytes)| (dtype.into(), bytes));
            let bytes = own.saturating_add(column.in_objects);
            table.columns.push(Column { name: column.name, dtype: column.dtype, bytes, smaller_as });
        }
        counted = counted.iter().chain(of_table.iter()).collect();
        tables.push(HeldTable { id, table });
    }
    tables.sort_by_key(|held| Reverse(held.table.bytes()));
    tables
}

/// Those that have a path.
pub fn named(tables: Vec<HeldTable>, namer: &mut Namer) -> Vec<Table> {
    tables.into_iter().filter_map(|held| Some(Table { name: full_name(namer, held.id)?, ..held.table })).collect()
}
