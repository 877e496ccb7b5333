// Gives the page over to one subject: its markup, and its part of the stacks.

import { byId, html } from "page/dom";

/** The elements that take each piece of a subject's markup. */
const SLOTS = /** @type {const} */ ([["verdict", "summary"], ["accounts", "account"], ["steps", "steps"], ["small-print", "smallPrint"]]);
const PARTS = [["verdict", "Verdict"], ["account", "Where"], ["holders", "Holders"], ["timeline", "Over time"], ["flame", "Flame graph"], ["lines", "Lines"]];

/** @type {(page: Page, subject: Subject) => Data} */
function narrowed(page, subject) {
  const source = page.sources[subject.source];
  /** @param {number} process */
  const isOwn = (process) => subject.process === null || process === subject.process;
  /** @param {ArrayLike<number>} column */
  const masked = (column) => Float64Array.from(column, (value, row) => (isOwn(source.stacks.process[row]) ? value : 0));
  const siblings = page.subjects.filter((other) => other.source === subject.source);
  return {
    ...source,
    ...subject,
    sums: source.sums.map((sums) => ({ ...sums, bytes: masked(sums.bytes), deviation: masked(sums.deviation), blocks: masked(sums.blocks) })),
    history: { ...source.history, epochs: source.history.epochs.filter((epoch) => isOwn(epoch.process)) },
    hasStacks: source.stacks.process.some(isOwn),
    processKeys: source.processes.map((_, process) => siblings.find((other) => other.process === process)?.key),
  };
}

export class Subjects {
  /**
   * Kept, so that a subject comes back as the reader has left it.
   * @type {Map<string, {data: Data, title: string, command: string, nodes: Node[][]}>}
   */
  #known = new Map();
  #shown = "";

  /** @param {Page} page */
  constructor(page) {
    /** @type {Page} */
    this.page = page;
    byId("switch").hidden = page.subjects.length < 2;
    this.#load(page.first.subject);
  }

  /** @param {string} key */
  #load(key) {
    const subject = /** @type {Subject} */ (this.page.subjects.find((other) => other.key === key));
    const { markup } = subject;
    const nodes = SLOTS.map(([id, piece]) => {
      // memattach has made this markup, with all of the target's text escaped.
      const parent = markup ? Object.assign(html("div"), { innerHTML: markup[piece] }) : byId(id);
      return [...parent.childNodes];
    });
    const [title, command] = [markup?.title ?? document.title, markup?.command ?? byId("command").textContent ?? ""];
    const loaded = { data: narrowed(this.page, subject), title, command, nodes };
    this.#known.set(key, loaded);
    return loaded;
  }

  /** @param {string} key */
  show(key) {
    const { data, title, command, nodes } = this.#known.get(key) ?? this.#load(key);
    if (key === this.#shown) return data;
    this.#shown = key;
    document.title = title;
    byId("command").textContent = command;
    /** @type {HTMLSelectElement} */ (byId("subject")).value = key;
    SLOTS.forEach(([id], index) => byId(id).replaceChildren(...nodes[index]));
    byId("history")[data.leadsWithAccount ? "before" : "after"](byId("state"));

    const hasHolders = data.holders.rows.some(({ bytes }) => bytes > 0);
    byId("holders").hidden = !hasHolders || Boolean(data.holders.areParts);
    byId("timeline").hidden = data.timeline.rate.length < 2;
    byId("flame").hidden = !data.hasStacks && !hasHolders && !data.failed;
    byId("lines").hidden = !data.hasStacks;
    byId("empty").hidden = data.hasStacks || this.page.first.view === "holders" || Boolean(data.failed);
    byId("empty").textContent = `There are no stacks to draw. ${data.whyEmpty}`;
    const present = [...document.querySelectorAll(PARTS.map(([id]) => `#${id}:not([hidden])`).join())];
    /** @param {Element} part */
    const link = ({ id }) => html("a", { href: `#${id}` }, PARTS.find(([own]) => own === id)?.[1] ?? id);
    byId("contents").replaceChildren(...present.map(link));
    return data;
  }
}
