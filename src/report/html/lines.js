// The user's source, with memory beside each line.

import { button, byId, html } from "page/dom";
import { sumsOf } from "page/sums";
import { amount, count } from "page/units";

/** @import { State, Update } from "page/state" */
/** @typedef {{bytes: number, variance: number, blocks: number}} Cell */
/** @typedef {{file: SourceFile, number: number | null, text: string, cells: Cell[], isMarked: boolean, link?: Node}} Line */

const VIEWS = ["live", "peak", "allocated"];
/** In source order, lines are listed this close to one that has memory. */
const CONTEXT = 6;
const MOST_LINES = 200;

/** @type {WeakMap<SourceFile[], {place: string, text: string}[]>} */
const knownNames = new WeakMap();

/**
 * For each line of all files, such as `app.py:8` and its source.
 * @param {Data} data
 */
export function lineNames({ files }) {
  const names =
    knownNames.get(files) ??
    files.flatMap(({ title, lines }) =>
      lines.map(({ number, text }) => (number ? { place: `${title}:${number}`, text: text.trim() } : { place: text, text: "" })),
    );
  knownNames.set(files, names);
  return names;
}

export class Lines {
  #drawnFor = "";

  /** @param {Update} update */
  constructor(update) {
    this.update = update;
    this.buttons = [...byId("lines").querySelectorAll("button")];
    for (const heading of this.buttons) heading.addEventListener("click", () => update({ sort: heading.dataset.sort }));
  }

  /**
   * @param {Data} data
   * @param {State} state
   */
  draw(data, state) {
    const choices = [data.key, state.measure, state.range, state.sort, state.source].join();
    const isWanted = /** @type {HTMLDetailsElement} */ (byId("lines")).open || state.at === "lines";
    if (choices === this.#drawnFor || !isWanted) return;
    this.#drawnFor = choices;
    const columns = VIEWS.map((view) => sumsOf(data, view, state.measure, state.range));
    const empty = () => VIEWS.map(() => ({ bytes: 0, variance: 0, blocks: 0 }));
    /** @type {Line[]} */
    const lines = data.files.flatMap((file) => file.lines.map((line) => ({ ...line, file, cells: empty(), isMarked: false })));
    for (const line of new Set(data.holders.rows.flatMap((holder) => holder.lines.map(([line]) => line)))) {
      lines[line].link = button("Who holds it", () => this.update({ type: "", line: String(line) }, "holders"));
      lines[line].isMarked = String(line) === state.source;
    }
    const totals = columns.map((sums, column) =>
      data.stacks.line.reduce((total, line, row) => {
        const cell = lines[line].cells[column];
        cell.bytes += sums.bytes[row];
        cell.variance += sums.deviation[row] ** 2;
        cell.blocks += sums.blocks[row];
        return total + sums.bytes[row];
      }, 1),
    );

    const [view, byBlocks] = state.sort.split("-");
    const column = VIEWS.indexOf(view);
    /** @param {Line} line */
    const weight = ({ cells }) =>
      column < 0 ? Math.max(...cells.map((cell, at) => cell.bytes / totals[at])) : cells[column][byBlocks ? "blocks" : "bytes"];
    const ranked = lines.filter((line) => weight(line) > 0).sort((a, b) => weight(b) - weight(a));
    const shown = [...new Set([...ranked.slice(0, MOST_LINES), ...lines.filter((line) => line.isMarked)])];
    const rows = column < 0 ? inSourceOrder(lines, new Set(shown), totals) : shown.map((line) => rowOf(line, totals, true));
    byId("line-rows").replaceChildren(...rows);

    for (const { dataset, parentElement } of this.buttons) {
      if (dataset.sort === state.sort) parentElement?.setAttribute("aria-sort", state.sort ? "descending" : "ascending");
      else parentElement?.removeAttribute("aria-sort");
    }
    byId("lines-help").textContent =
      "What each line allocated, itself or through libraries. Click a heading to sort. " +
      ["Held", "Peak", "Allocated"].map((name, at) => `${name}: ${columns[at].title.replace(/^A/, "a")}.`).join(" ") +
      (ranked.length > shown.length ? ` These are the largest ${shown.length} of ${count(ranked.length)} lines.` : "");
  }
}

/** @type {(lines: Line[], chosen: Set<Line>, totals: number[]) => HTMLElement[]} */
function inSourceOrder(lines, chosen, totals) {
  /** @type {(a: Line, b: Line, distance: number) => boolean} */
  const areNear = (a, b, distance) => a.file === b.file && Math.abs((a.number ?? NaN) - (b.number ?? NaN)) <= distance;
  const listed = lines.filter((line, index) => {
    const around = lines.slice(Math.max(0, index - CONTEXT), index + CONTEXT + 1);
    return chosen.has(line) || around.some((other) => chosen.has(other) && areNear(line, other, CONTEXT));
  });
  return listed.flatMap((line, index) => {
    const [row, previous, { file }] = [rowOf(line, totals, false), listed[index - 1], line];
    if (previous?.file === file) {
      row.classList.toggle("after-gap", !areNear(line, previous, 1));
      return [row];
    }
    const caveat = file.isNewer ? " (changed since the process started, so lines may have moved)" : "";
    return [html("tr", { class: "file" }, html("th", { colspan: 8 }, file.title + caveat)), row];
  });
}

/** @type {(line: Line, totals: number[], withFile: boolean) => HTMLElement} */
function rowOf({ file, number, text, cells, isMarked, link }, totals, withFile) {
  const figures = cells.flatMap((cell, column) => [
    html("td", { class: "bytes", style: `--share:${(100 * cell.bytes) / totals[column]}%` }, cell.bytes ? amount(cell) : ""),
    html("td", { class: "count" }, cell.bytes ? count(cell.blocks) : ""),
  ]);
  const place = withFile && number ? html("span", { class: "place" }, `  ${file.title}`) : "";
  return html(
    "tr",
    { class: isMarked ? "marked" : cells.some((cell) => cell.bytes) ? "" : "context" },
    ...figures,
    html("td", { class: "line" }, String(number ?? "")),
    html("td", { class: "source" }, withFile ? text.trim() : text, place, link ?? ""),
  );
}
