// The paths that the flame graph draws in each view, with their bytes.

import { ancestry, holdersOf } from "page/holder_tree";
import { sumsOf } from "page/sums";

/** @import { State } from "page/state" */
/** @typedef {{paths: number[][], sums: Sums}} Forest Each row of the sums has a path of labels. */

/** @type {WeakMap<object, Map<string, number[][]>>} */
const knownPaths = new WeakMap();

/** @type {(paths: Paths, leaf: number) => number[]} */
function labelsDownTo({ parent, label }, leaf) {
  const path = [];
  for (let node = leaf; node >= 0; node = parent[node]) path.push(label[node]);
  return path.reverse();
}

/** @type {(data: Data, state: State) => number[][]} */
function pathsOfStacks({ stacks, paths, processes, noLayer }, { every, inverted, split }) {
  /** @type {(row: number) => number[]} */
  const partOf = (row) => {
    if (split === "thread") return [stacks.thread[row]];
    if (split === "process") return [processes[stacks.process[row]]];
    if (!split || noLayer === null) return [];
    return stacks.layer[row] < 0 ? [noLayer] : labelsDownTo(paths, stacks.layer[row]);
  };
  /** @type {(leaf: number, row: number) => number[]} */
  const pathOf = (leaf, row) => [...partOf(row), ...(inverted ? labelsDownTo(paths, leaf).reverse() : labelsDownTo(paths, leaf))];
  const [key, known] = [[every, inverted, split].join(), knownPaths.get(stacks) ?? new Map()];
  if (!known.has(key)) known.set(key, (every ? stacks.whole : stacks.folded).map(pathOf));
  knownPaths.set(stacks, known);
  return known.get(key);
}

/** @type {(state: State, title: string, measure: string, rows: {path: number[], bytes: number, blocks: number}[]) => Forest} */
function exact({ view, inverted }, title, measure, rows) {
  const [bytes, blocks] = [rows.map((row) => row.bytes), rows.map((row) => row.blocks)];
  const sums = { view, measure, title, bytes, blocks, deviation: new Float64Array(rows.length) };
  return { paths: rows.map(({ path }) => (inverted ? path.toReversed() : path)), sums };
}

/** @type {(data: Data, state: State) => Forest} */
function ofHolders(data, state) {
  const rows = holdersOf(data).flatMap((holder) => {
    const path = ancestry(holder).map(({ label }) => label);
    const own = holder.contents.map(([label, blocks, bytes]) => ({ path: [...path, label], bytes, blocks }));
    const rest = [...own, ...holder.children].reduce((left, { bytes }) => left - bytes, holder.bytes);
    return rest > 0 ? [...own, { path, bytes: rest, blocks: 0 }] : own;
  });
  return exact(state, data.holders.title, "", rows);
}

/** @type {(data: Data, state: State) => Forest} */
export function forestOf(data, state) {
  if (state.view === "holders") return ofHolders(data, state);
  if (state.view === "failed" && data.failed) {
    const path = labelsDownTo(data.paths, state.every ? data.failed.whole : data.failed.folded);
    return exact(state, "The request that failed (requested bytes)", "requested", [{ path, bytes: data.failed.bytes, blocks: 1 }]);
  }
  return { paths: pathsOfStacks(data, state), sums: sumsOf(data, state.view, state.measure, state.range) };
}
