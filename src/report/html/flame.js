// The flame graph. The browser wraps each label and the box grows to hold it, so nothing can be cut.

import { button, byId, captioned, captionedNarrowly, copyOnClick, html, piecesOf } from "page/dom";
import { forestOf } from "page/forest";
import { OF_ONE_SUBJECT } from "page/state";
import { rangeMs } from "page/sums";
import { EVERYTHING, GROUP, treeOf } from "page/tree";
import { amount, count, share, time } from "page/units";

/** @import { State, Update } from "page/state" */
/** @import { Branch } from "page/tree" */
/** @typedef {{branch: Branch, left: number, width: number, parent?: Box, children: Box[], node: HTMLElement}} Box */

/** Boxes of this share of the width carry their whole label; narrower ones, down to the second, at least a key. */
const LABELLED = 0.05;
const KEYED = 0.01;
/** The narrowest box that is drawn: the first of these that keeps the boxes few enough. */
const NARROWEST = [0.002, 0.005, KEYED];
const MOST_BOXES = 1500;
const MOST_CRUMBS = 12;
/** Among holders, the role of a type whose objects they hold. */
const TYPE_ROLE = 3;
/** Neighbours that are too narrow to be drawn share boxes of up to this width. */
const WIDEST_GROUP = 0.1;
/** A name with a word that is too long for a narrower box is set in small type, or keyed. */
const WIDE = 0.25;
const SMALL_TYPE = 10 / 12;
/** The pointer must rest so many milliseconds, so that boxes which it only crosses do not take over the panel. */
const REST_MS = 80;
const AT_OWN_TIMES = "Each process is taken at its own peak or its own end, those that ended early too.";
const INVERTED =
  "Inverted: the top boxes are where memory was finally taken, and below each are its callers. Width is memory, " +
  "and neighbours are sorted largest first, not by time.";

export class Flame {
  /** @type {Map<EventTarget, Box>} */
  #boxes = new Map();
  /** @type {Box | undefined} */
  #top;
  #described = "";
  #drawnFor = "";
  #resting = 0;
  #ruler = /** @type {CanvasRenderingContext2D} */ (document.createElement("canvas").getContext("2d"));

  /** Both are set before any box exists. */
  data = /** @type {Data} */ ({});
  state = /** @type {State} */ ({});

  /** @param {Update} update */
  constructor(update) {
    this.update = update;
    const area = byId("boxes");
    /** @type {<E extends Event>(act: (box: Box, event: E) => void) => (event: E) => void} */
    const onBox = (act) => (event) => {
      const box = this.#boxes.get(/** @type {Element} */ (event.target).closest(".box") ?? area);
      if (box) act(box, event);
    };
    for (const move of ["pointermove", "pointerleave"]) area.addEventListener(move, () => clearTimeout(this.#resting));
    area.addEventListener("click", onBox((box) => this.#zoom(box === this.#top ? box.branch.parent : box.branch)));
    area.addEventListener("pointermove", onBox((box) => (this.#resting = setTimeout(() => this.#describe(box.branch), REST_MS))));
    area.addEventListener("focusin", onBox((box) => this.#describe(box.branch)));
    area.addEventListener("keydown", onBox((box, /** @type {KeyboardEvent} */ event) => this.#press(box, event)));
    copyOnClick(byId("copy-frame"), () => this.#described);
  }

  /**
   * @param {Data} data
   * @param {State} state
   */
  draw(data, state) {
    const { view, measure, split, inverted, every, search, zoom, range } = state;
    const choices = JSON.stringify([data.key, view, measure, split, inverted, every, search, zoom, range, innerWidth]);
    if (choices === this.#drawnFor) return;
    [this.#drawnFor, this.data, this.state] = [choices, data, state];
    const root = treeOf(forestOf(data, state));
    const top = root.follow(zoom);
    const wanted = search.trim() ? this.#matches(search) : undefined;
    byId("flame-title").replaceChildren(`${root.forest.sums.title}: ${amount(root)}`, wanted ? html("mark", {}, this.#found(root, wanted)) : "");
    for (const wording of byId("flame").querySelectorAll("span")) {
      if (wording.dataset.stacks) wording.textContent = wording.dataset[view === "holders" ? "holders" : "stacks"] ?? "";
    }
    if (inverted) byId("how-to-read").textContent = INVERTED;

    byId("panel").hidden = root.bytes === 0;
    const narrowest = NARROWEST.find((least) => countBoxes(top, least * top.bytes) <= MOST_BOXES) ?? KEYED;
    this.#show(root.bytes > 0 ? place(top, narrowest) : [], wanted);
    this.#showBreadcrumbs(top);
    const merged = view === "holders" ? 0 : data.mergedStacks;
    byId("flame-notes").textContent = [
      root.bytes === 0 ? `There is nothing to draw here. ${this.#whyEmpty()}` : "",
      view === "holders" ? data.holders.remark : "",
      ["holders", "failed"].includes(view) && range.length ? "The range of time does not apply to this view." : "",
      ["live", "peak"].includes(view) && data.process === null ? AT_OWN_TIMES : "",
      byId("keys").hasChildNodes() ? "The numbered boxes are named below." : "",
      merged ? `The ${count(merged)} smallest stacks are merged by line; the recording has each of them.` : "",
    ].join(" ");
    this.#describe(top);
  }

  #whyEmpty() {
    const { view, range } = this.state;
    if (view === "holders") return "";
    if (range.length === 0) return this.data.whyEmpty;
    const [from, to] = rangeMs(this.data, range).map(time);
    if (view === "allocated") return `No allocation was sampled between ${from} and ${to}.`;
    return `Nothing that was sampled was held ${view === "live" ? `at ${to}` : `between ${from} and ${to}`}.`;
  }

  /**
   * Frames that are folded away count too.
   * @param {Branch} root
   * @param {boolean[]} wanted
   */
  #found(root, wanted) {
    const [drawn, whole] = [root.forest, forestOf(this.data, { ...this.state, every: true })];
    /** @type {(paths: number[][], row: number) => boolean} */
    const has = (paths, row) => paths[row].some((label) => wanted[label]);
    const found = root.where((row) => has(drawn.paths, row) || has(whole.paths, row));
    const folded = found.where((row) => !has(drawn.paths, row));
    const hint = folded.bytes > 0.01 * found.bytes ? `; “Every frame” unfolds the ${amount(folded)} in folded frames` : "";
    return `Matches: ${amount(found)}, ${share(found.bytes / Math.max(root.bytes, 1))} of that${hint}`;
  }

  /**
   * @param {Branch} branch
   * @returns {Caption}
   */
  #caption(branch) {
    const plain = { place: "", role: -1, full: "", source: "" };
    if (branch.label === EVERYTHING) return { ...plain, name: "everything" };
    if (branch.label === GROUP) return { ...plain, name: `[${count(branch.children.length)} smaller]` };
    const label = this.data.paths.labels[branch.label];
    return this.state.view === "holders" && label.role === TYPE_ROLE ? { ...label, place: `× ${count(branch.blocks)}` } : label;
  }

  /** @param {string} search */
  #matches(search) {
    const words = search.trim().split(/\s+/).map((word) => word.replace(/[^\w\s]/g, "\\$&"));
    // `model.py:8` must not find line 88.
    const pattern = new RegExp(words.join("\\s+") + (/:\d+\s*$/.test(search) ? "(?!\\d)" : ""), "i");
    return this.data.paths.labels.map((label) => pattern.test(`${label.name} ${label.place}`) || pattern.test(label.full));
  }

  /**
   * @param {Box[]} boxes Parents first.
   * @param {boolean[] | undefined} wanted
   */
  #show(boxes, wanted) {
    const area = byId("boxes");
    const [fullWidth, hadFocus] = [area.clientWidth, area.contains(document.activeElement)];
    const { fontSize, fontFamily } = getComputedStyle(area);
    this.#ruler.font = `${fontSize} ${fontFamily}`;
    /** @type {Map<string, {label: Caption, key: number}>} */
    const keys = new Map();
    /** @param {string} text */
    const widthOf = (text) => this.#ruler.measureText(text).width;
    for (const box of boxes) {
      const { node, branch, width } = box;
      const label = this.#caption(branch);
      const [text, room] = [`${label.name} ${label.place}`, width * fullWidth - 8];
      const longestWord = () => Math.max(...piecesOf(text).map((piece) => widthOf(piece.trim())));
      let look = "labelled";
      if (width >= KEYED && widthOf(text) + 6 < room) node.append(...captioned(label));
      else if (width >= WIDE || (width >= LABELLED && SMALL_TYPE * longestWord() <= room)) {
        if (width < WIDE && longestWord() > room) look = "labelled small";
        node.append(...captionedNarrowly(label));
      } else if (width >= KEYED) {
        const entry = keys.get(text) ?? { label, key: keys.size + 1 };
        keys.set(text, entry);
        look = widthOf(String(entry.key)) > room + 7 ? "keyed sideways" : "keyed";
        node.append(String(entry.key));
      } else look = "blank";
      const search = wanted ? (wanted[branch.label] ? "found" : "missed") : "";
      node.className = `box ${look} ${roleClass(label)} ${search}`;
      node.style.cssText = `left:${100 * box.left}%;width:${100 * width}%`;
      node.setAttribute("aria-label", `${text}, ${amount(branch)}${look.startsWith("keyed") ? ` in box ${node.textContent}` : ""}`);
    }
    area.replaceChildren(...boxes.map((box) => box.node));
    // All heights are read before any place is set, which costs one layout.
    const heights = boxes.map((box) => box.node.offsetHeight);
    /** @type {Map<Box | undefined, number>} */
    const bottoms = new Map([[undefined, 0]]);
    boxes.forEach((box, index) => {
      const y = bottoms.get(box.parent) ?? 0;
      box.node.style.top = `${y}px`;
      bottoms.set(box, y + heights[index]);
    });
    area.style.height = `${Math.max(...bottoms.values())}px`;

    this.#boxes = new Map(boxes.map((box) => [box.node, box]));
    this.#top = boxes[0];
    boxes[0]?.node.setAttribute("tabindex", "0");
    if (hadFocus) boxes[0]?.node.focus({ preventScroll: true });
    const entry = (/** @type {{label: Caption, key: number}} */ { label, key }) =>
      html("li", {}, html("b", { class: roleClass(label) }, String(key)), html("span", {}, ...captioned(label)));
    byId("keys").replaceChildren(...[...keys.values()].map(entry));
  }

  /** @param {Branch} top */
  #showBreadcrumbs(top) {
    const line = top.parent ? top.ancestry : [];
    const skipped = line.splice(1, Math.max(0, line.length - MOST_CRUMBS));
    const crumbs = line.flatMap((branch, index) => {
      const crumb = button(this.#caption(branch).name, () => {
        this.#zoom(branch);
        this.#top?.node.focus({ preventScroll: true });
      });
      const between = index === 1 && skipped.length ? `› ${skipped.length} more ›` : "›";
      return index ? [html("span", {}, between), crumb] : [crumb];
    });
    byId("breadcrumbs").replaceChildren(...crumbs);
  }

  /** @param {Branch} branch */
  #describe(branch) {
    clearTimeout(this.#resting);
    const [label, line, { view, inverted }] = [this.#caption(branch), branch.ancestry, this.state];
    const measure = this.data.isOfGpus && view !== "failed" ? "on the GPU" : branch.forest.sums.measure;
    const [size, blocks] = [`${amount(branch)} ${measure}`.trim(), Math.round(branch.blocks)];
    const unit = view === "holders" && !this.data.isOfGpus ? "object" : "block";
    const pieces = blocks === 1 ? ` in one ${unit}` : blocks ? ` in ${view === "holders" ? "" : "about "}${count(blocks)} ${unit}s` : "";
    const facts = `${pieces}, ${share(branch.bytes / Math.max(line[0].bytes, 1))} of everything`;
    const steps = line.filter((step) => step.label >= 0).map((step) => this.#caption(step));
    const full = view === "holders" ? holderPath(inverted ? steps.toReversed() : steps) : label.full;
    const hint = "Rest the pointer on a box for its whole signature and path.";
    this.#described = [full, label.source, size + facts].filter(Boolean).join("\n");
    byId("panel-text").replaceChildren(
      html("div", {}, html("b", {}, size), facts),
      full ? html("code", {}, full) : html("div", { class: "help" }, hint),
      html("code", { class: "place" }, label.source),
    );
  }

  /** @param {Branch | null} branch */
  #zoom(branch) {
    if (!branch) return;
    const subject = this.data.processKeys[this.data.processes.indexOf(branch.label)];
    if (subject) this.update({ ...OF_ONE_SUBJECT, subject }, "flame");
    else this.update({ zoom: branch.ancestry.slice(1).map((step) => step.key) });
    if (byId("breadcrumbs").getBoundingClientRect().top < 0) byId("flame").scrollIntoView();
  }

  /**
   * @param {Box} box
   * @param {KeyboardEvent} event
   */
  #press(box, event) {
    const neighbours = box.parent?.children ?? [];
    /** @param {Box | undefined} other */
    const go = (other) => other?.node.focus();
    const action = {
      ArrowUp: () => go(box.parent),
      ArrowDown: () => go(box.children[0]),
      ArrowLeft: () => go(neighbours[neighbours.indexOf(box) - 1]),
      ArrowRight: () => go(neighbours[neighbours.indexOf(box) + 1]),
      Enter: () => this.#zoom(box.branch),
      " ": () => this.#zoom(box.branch),
      Escape: () => this.#zoom(this.#top?.branch.parent ?? null),
    }[event.key];
    if (action && !event.altKey) {
      event.preventDefault();
      action();
    }
  }
}

/** @param {Caption} label */
const roleClass = ({ role }) => (role < 0 ? "everything" : `role${role}`);

/**
 * Such as `app.CACHE['users']: dict`.
 * @param {Caption[]} steps
 */
const holderPath = (steps) => steps.map(({ name, role }, index) => (role === TYPE_ROLE && index ? `: ${name}` : name)).join("");

/**
 * Those that are wide enough, and then groups of the others, through which a zoom reaches them.
 * @type {(branch: Branch, leastBytes: number, groupBytes: number) => Branch[]}
 */
function drawnChildren(branch, leastBytes, groupBytes) {
  const { children } = branch;
  const drawn = children.filter((child) => child.bytes >= leastBytes);
  for (let from = drawn.length, to = from; from < children.length; from = to) {
    let bytes = 0;
    while (to < children.length && bytes + children[to].bytes <= groupBytes) bytes += children[to++].bytes;
    if (bytes >= leastBytes) drawn.push(branch.group(from, to));
  }
  return drawn;
}

/** @type {(top: Branch, leastBytes: number) => number} */
function countBoxes(top, leastBytes) {
  const found = [top];
  for (const branch of found) {
    if (found.length > MOST_BOXES) break;
    found.push(...branch.children.filter((child) => child.bytes >= leastBytes));
  }
  return found.length;
}

/**
 * Column by column, so that the keys of one stack follow each other.
 * @type {(top: Branch, narrowest: number) => Box[]}
 */
function place(top, narrowest) {
  /** @type {(branch: Branch, left: number, parent?: Box) => Box} */
  const boxOf = (branch, left, parent) => {
    const node = html("div", { tabindex: -1, role: "button" });
    return { branch, left, width: branch.bytes / top.bytes, parent, children: [], node };
  };
  const [boxes, pending] = [/** @type {Box[]} */ ([]), [boxOf(top, 0)]];
  for (let box = pending.pop(); box; box = pending.pop()) {
    let left = box.left;
    const isClosed = box.branch.label === GROUP && box.branch !== top;
    for (const child of isClosed ? [] : drawnChildren(box.branch, narrowest * top.bytes, WIDEST_GROUP * top.bytes)) {
      box.children.push(boxOf(child, left, box));
      left += child.bytes / top.bytes;
    }
    boxes.push(box);
    pending.push(...box.children.toReversed());
  }
  return boxes;
}
