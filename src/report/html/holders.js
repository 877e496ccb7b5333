// The table of holders: a tree that unfolds, or a list of those that have one type's objects or one line's blocks.

import { button, byId, html } from "page/dom";
import { ancestry, holdersOf } from "page/holder_tree";
import { lineNames } from "page/lines";
import { bytes, count, signed } from "page/units";

/** @import { State, Update } from "page/state" */
/** @import { Holder } from "page/holder_tree" */
/** @typedef {"count" | "bytes" | "exclusive" | "change"} Order */

/** How many neighbours are listed at first, and how many more a click adds. */
const [FIRST_SHOWN, MORE_SHOWN] = [8, 50];
const LINES_SHOWN = 3;
const MOST_MATCHES = 200;
/** At first, the tree is unfolded for as long as one holder has this share of the one above it. */
const UNFOLDED_SHARE = 0.5;
const TOP = -1;
const NO_FILTER = { type: "", line: "" };

/** @type {(depth: number, name: (Node | string)[], kind: string, figures: string[], share?: number) => HTMLElement} */
function rowOf(depth, name, kind, figures, share = 0) {
  const cells = [0, 1, 2, 3].map((column) => html("td", column === 1 ? { class: "bytes", style: `--share:${100 * share}%` } : {}, figures[column] ?? ""));
  return html("tr", {}, html("td", { class: "name", style: `--depth:${depth}` }, ...name), html("td", { class: "name place" }, kind), ...cells);
}

export class Holders {
  /**
   * By subject and unfolded holder, how many of those below it are listed.
   * @type {WeakMap<Data, Map<number, number>>}
   */
  #unfolded = new WeakMap();
  /** @type {Order} */
  #order = "bytes";
  #drawnFor = "";
  #redraw = () => {};

  /** @param {Update} update */
  constructor(update) {
    this.update = update;
    this.headings = /** @type {HTMLElement[]} */ ([...byId("holders").querySelectorAll("[data-order]")]);
    for (const heading of this.headings) {
      heading.addEventListener("click", () => {
        this.#order = /** @type {Order} */ (heading.dataset.order);
        this.#redraw();
      });
    }
    byId("holders-filter").lastElementChild?.addEventListener("click", () => update(NO_FILTER, "holders"));
  }

  /**
   * @param {Data} data
   * @param {State} state
   */
  draw(data, state) {
    const choices = JSON.stringify([data.key, state.holder, state.type, state.line]);
    if (choices === this.#drawnFor) return;
    this.#drawnFor = choices;
    const holders = holdersOf(data);
    const unfolded = this.#unfolded.get(data) ?? unfoldedAtFirst(holders);
    this.#unfolded.set(data, unfolded);
    const marked = holders.filter(({ path }) => path === state.holder).sort((a, b) => b.bytes - a.bytes)[0];
    for (const { id } of marked ? ancestry(marked) : []) unfolded.set(id, unfolded.get(id) ?? FIRST_SHOWN);

    const { remark, since } = data.holders;
    byId("holders-remark").textContent = remark;
    byId("holders-help").textContent =
      "Unfold a holder for what is in it, and for the lines that allocated that while recording. Click a type to see who else holds it." +
      (since ? ` The change is since ${since}. What is new was absent then, or too small to be listed.` : "");
    byId("holders").classList.toggle("without-change", !since);
    byId("holders-filter").hidden = !state.type && !state.line;
    this.#redraw = () => {
      const rows = state.type || state.line ? this.#matches(data, state) : this.#tree(data, unfolded, marked);
      const focused = /** @type {HTMLElement | null} */ (document.activeElement)?.dataset?.key;
      byId("holder-rows").replaceChildren(...rows);
      /** @type {HTMLElement | null} */ (byId("holder-rows").querySelector(`[data-key="${focused}"]`))?.focus();
      for (const { dataset, parentElement } of this.headings) {
        if (dataset.order === this.#order) parentElement?.setAttribute("aria-sort", "descending");
        else parentElement?.removeAttribute("aria-sort");
      }
    };
    this.#redraw();
  }

  /** @type {(data: Data, unfolded: Map<number, number>, marked: Holder | undefined) => HTMLElement[]} */
  #tree(data, unfolded, marked) {
    const tops = holdersOf(data).filter((holder) => !holder.above && holder.bytes > 0);
    const total = tops.reduce((sum, holder) => sum + holder.bytes, 0);
    const toMarked = new Set(marked ? ancestry(marked) : []);
    /** @type {(id: number, shown: number | undefined) => void} */
    const unfold = (id, shown) => {
      if (shown) unfolded.set(id, shown);
      else unfolded.delete(id);
      this.#redraw();
    };

    /** @type {(holder: Holder, depth: number) => HTMLElement[]} */
    const branch = (holder, depth) => {
      const { id, caption, change } = holder;
      const isOpen = unfolded.has(id);
      const name = button(caption.name, () => unfold(id, isOpen ? undefined : FIRST_SHOWN), { "aria-expanded": String(isOpen), "data-key": id, title: holder.path });
      const changed = typeof change !== "number" ? "unknown" : holder.wasListed ? signed(change) : "new";
      const row = rowOf(depth, [name], caption.place, [count(holder.count), bytes(holder.bytes), bytes(holder.exclusive), changed], holder.bytes / total);
      row.classList.toggle("marked", holder === marked);
      row.dataset.path = holder.path;
      return isOpen ? [row, ...level(id, holder.children, depth + 1), ...this.#inside(data, holder, depth + 1, total)] : [row];
    };

    /** @type {(id: number, holders: Holder[], depth: number) => HTMLElement[]} */
    const level = (id, holders, depth) => {
      const most = unfolded.get(id) ?? FIRST_SHOWN;
      const ranked = holders.toSorted((a, b) => (b[this.#order] ?? 0) - (a[this.#order] ?? 0));
      /** @type {(holder: Holder, rank: number) => boolean} */
      const isShown = (holder, rank) => rank < most || ranked.length === most + 1 || toMarked.has(holder);
      const rest = ranked.filter((holder, rank) => !isShown(holder, rank));
      const rows = ranked.filter(isShown).flatMap((holder) => branch(holder, depth));
      if (rest.length === 0) return rows;
      // The first row that it adds takes over the focus.
      const more = button(`${count(rest.length)} more`, () => unfold(id, most + MORE_SHOWN), { class: "leaf", "data-key": rest[0].id });
      const size = rest.reduce((sum, holder) => sum + holder.bytes, 0);
      return [...rows, rowOf(depth, [more], "", [count(rest.reduce((sum, holder) => sum + holder.count, 0)), bytes(size)], size / total)];
    };
    return level(TOP, tops, 0);
  }

  /** @type {(data: Data, holder: Holder, depth: number, total: number) => HTMLElement[]} */
  #inside(data, holder, depth, total) {
    /** @param {(Node | string)[]} content */
    const remark = (...content) => html("tr", {}, html("td", { class: "name remark", colspan: 6, style: `--depth:${depth}` }, ...content));
    const isWorthListing = (/** @type {number} */ size) => size >= holder.bytes / 200;
    const contents = holder.contents.filter(([, , size]) => isWorthListing(size)).sort((a, b) => b[2] - a[2]);
    const rows = contents.map(([label, number, size]) => {
      const { name } = data.paths.labels[label];
      const type = button(name, () => this.update({ ...NO_FILTER, type: name }, "holders"), { class: "leaf" });
      return rowOf(depth, [type], "", [count(number), bytes(size)], size / total);
    });
    const lines = holder.lines.toSorted((a, b) => b[1] - a[1]).slice(0, LINES_SHOWN);
    for (const [line, size] of lines.filter(([, size]) => size >= lines[0][1] / 20)) {
      const { place, text } = lineNames(data)[line];
      const link = button(place, () => this.update({ source: String(line) }, "lines"));
      rows.push(remark(`About ${bytes(size)} allocated by `, link, " ", html("code", {}, text)));
    }
    if (holder.secondPath) rows.push(remark(`${holder.secondPath} refers to it too.`));
    return rows;
  }

  /** @type {(data: Data, state: State) => HTMLElement[]} */
  #matches(data, { type, line }) {
    const found = holdersOf(data).flatMap((holder) => {
      const ofType = holder.contents.filter(([label]) => data.paths.labels[label].name === type);
      const ofLine = holder.lines.filter(([own]) => String(own) === line);
      return [...ofType.map(([, number, size]) => ({ holder, number, size })), ...ofLine.map(([, size]) => ({ holder, number: 0, size }))];
    });
    found.sort((a, b) => (this.#order === "count" && b.number - a.number) || b.size - a.size);
    const total = found.reduce((sum, { size }) => sum + size, 0);
    const heading = /** @type {HTMLElement} */ (byId("holders-filter").firstElementChild);
    heading.textContent = type
      ? `The holders of ${type} have ${bytes(total)} of it. Only those are listed in which it is one of the five largest types.`
      : `About ${bytes(total)} of what ${lineNames(data)[Number(line)]?.place} allocated is in these holders.`;
    return found.slice(0, MOST_MATCHES).map(({ holder, number, size }) => {
      const name = button(holder.path, () => this.update({ ...NO_FILTER, holder: holder.path }, "holders"), { class: "leaf" });
      return rowOf(0, [name], holder.caption.place, [number ? count(number) : "", bytes(size)], size / total);
    });
  }
}

/** @param {Holder[]} holders */
function unfoldedAtFirst(holders) {
  /** @type {(among: Holder[]) => Holder | undefined} */
  const largest = (among) => among.toSorted((a, b) => b.bytes - a.bytes)[0];
  const unfolded = new Map();
  for (let at = largest(holders.filter((holder) => !holder.above)); at; ) {
    unfolded.set(at.id, FIRST_SHOWN);
    const least = UNFOLDED_SHARE * at.bytes;
    at = largest(at.children.filter((child) => child.bytes >= least));
  }
  return unfolded;
}
