// Everything that the reader has chosen. It lives in the address, so a link restores it.

/**
 * @typedef {object} State
 * @property {string} subject
 * @property {string} view Empty until the reader chooses one.
 * @property {string} measure
 * @property {string} split
 * @property {boolean} inverted
 * @property {boolean} every
 * @property {string} search
 * @property {string} sort
 * @property {string[]} zoom The keys of the branches from the top down to the box that fills the width.
 * @property {number[]} range The first epoch and the one after the last, or nothing.
 * @property {string} holder The path of the holder that is marked in the tree.
 * @property {string} type Only the holders of this type's objects are listed.
 * @property {string} line The same for what this line allocated.
 * @property {string} source The line that is marked in the listing.
 * @property {string} at The part of the page that a link has led to.
 */

/**
 * With `part`, the reader is taken to that part of the page, and Back returns.
 * @typedef {(change: Partial<State>, part?: string) => void} Update
 */

/** What no other subject has. */
export const OF_ONE_SUBJECT = { zoom: [], holder: "", type: "", line: "", source: "" };

/**
 * Whatever an edited link gets wrong falls back to its default.
 * @param {Page} page
 * @param {string} hash
 * @returns {State}
 */
export function fromAddress(page, hash) {
  const given = new URLSearchParams(hash.slice(1));
  /** @type {(name: string, known: string[], otherwise: string) => string} */
  const oneOf = (name, known, otherwise) => known.find((value) => value === given.get(name)) ?? otherwise;
  /** @param {string} name */
  const text = (name) => given.get(name) ?? "";
  const subject = oneOf("subject", page.subjects.map(({ key }) => key), page.first.subject);
  const { history } = page.sources[page.subjects.find(({ key }) => key === subject)?.source ?? 0];
  const [from, to] = (text("range").match(/\d+/g) ?? []).map(Number);
  return {
    subject,
    view: oneOf("view", ["live", "peak", "allocated", "holders", "failed"], ""),
    measure: oneOf("measure", ["resident", "requested"], page.first.measure),
    split: oneOf("split", ["thread", "process", "module"], ""),
    inverted: given.has("inverted"),
    every: given.has("every"),
    search: text("search"),
    sort: text("sort"),
    zoom: text("zoom").split("-").filter(Boolean),
    range: from < to && to <= history.count ? [from, to] : [],
    holder: text("holder"),
    type: text("type"),
    line: text("line"),
    source: text("source"),
    at: text("at"),
  };
}

/** @param {State} state */
export function toAddress(state) {
  const chosen = Object.entries(state).filter(([, value]) => value !== false && String(value) !== "");
  return `#${new URLSearchParams(chosen.map(([name, value]) => [name, Array.isArray(value) ? value.join("-") : String(value)]))}`;
}
