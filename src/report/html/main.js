// Unpacks the data, and draws again whatever the reader's choices change.

import { byId, copyOnClick, goTo } from "page/dom";
import { Flame } from "page/flame";
import { Holders } from "page/holders";
import { Lines } from "page/lines";
import { watchSegments } from "page/segments";
import { fromAddress, OF_ONE_SUBJECT, toAddress } from "page/state";
import { Subjects } from "page/subjects";
import { sumsOf } from "page/sums";
import { watchTables } from "page/tables";
import { Timeline } from "page/timeline";

/** @import { State, Update } from "page/state" */

/** @returns {Promise<Page>} */
function unpack() {
  const text = atob(byId("data").textContent ?? "");
  const packed = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/**
 * The nearest choices that this subject can show.
 * @type {(page: Page, data: Data, state: State) => State}
 */
function possible(page, data, state) {
  /** @param {string} view */
  const exists = (view) => view === "holders" || (view === "failed" ? data.failed : data.hasStacks);
  /** @param {string} view */
  const hasBytes = (view) => (view === "failed" ? data.failed : Array.from(sumsOf(data, view, state.measure, []).bytes).some(Boolean));
  const telling = () => [page.first.view, "failed", "peak"].find((view) => view === "holders" || hasBytes(view));
  const view = state.view && exists(state.view) ? state.view : (telling() ?? (data.holders.rows.length || !data.hasStacks ? "holders" : "allocated"));
  const lacksSplit = (state.split === "process" && data.process !== null) || (state.split === "module" && data.noLayer === null);
  return { ...state, view, split: lacksSplit || ["holders", "failed"].includes(view) ? "" : state.split };
}

/** @type {(controls: HTMLInputElement[], data: Data, state: State) => void} */
function showChoices(controls, data, state) {
  const isOfStacks = !["holders", "failed"].includes(state.view);
  const isRequested = ["allocated", "failed"].includes(state.view);
  const isFixed = isRequested || !isOfStacks || state.range.length > 0;
  const shown = { ...state, measure: isFixed ? (isRequested ? "requested" : "resident") : state.measure };
  for (const control of controls) {
    const value = shown[/** @type {keyof State} */ (control.name)];
    if (control.type === "radio") control.checked = control.value === value;
    else if (control.type === "checkbox") control.checked = value === true;
    else control.value = String(value);
    const needsStacks = !["holders", "failed"].includes(control.value);
    control.disabled = { measure: isFixed, split: !isOfStacks, view: needsStacks && !data.hasStacks }[control.name] ?? false;
  }
  byId("measures").hidden = data.isOfGpus || !data.hasStacks;
  byId("view-failed").hidden = !data.failed;
  byId("split-process").hidden = data.process !== null;
  byId("split-module").hidden = data.noLayer === null;
}

/** @param {Page} page */
function start(page) {
  const subjects = new Subjects(page);
  let state = fromAddress(page, location.hash);
  // Inside a notebook, the page has no address of its own.
  const hasAddress = location.protocol !== "about:";
  /**
   * What had the focus when the reader left for another part. Entries of the history have their numbers.
   * @type {Element[]}
   */
  const origins = [];

  /** @type {Update} */
  const update = (change, part = "") => {
    const isTyping = Object.keys(change).join() === "search";
    if (hasAddress && part) history.replaceState({ origin: origins.push(document.activeElement ?? document.body) - 1 }, "");
    state = { ...state, ...change, at: part };
    if (hasAddress) history[isTyping ? "replaceState" : "pushState"](null, "", toAddress(state));
    draw();
    if (part) goTo(part);
  };
  const [timeline, holders, flame, lines] = [new Timeline(update), new Holders(update), new Flame(update), new Lines(update)];
  const controls = /** @type {HTMLInputElement[]} */ ([...document.querySelectorAll(".controls [name]")]);

  function draw() {
    const data = subjects.show(state.subject);
    const shown = possible(page, data, state);
    showChoices(controls, data, shown);
    for (const [id, part] of Object.entries({ timeline, holders, flame, lines })) {
      if (!byId(id).hidden) part.draw(data, shown);
    }
  }

  for (const control of controls) {
    const value = () => (control.type === "checkbox" ? control.checked : control.value);
    const reshapes = ["split", "inverted", "every"].includes(control.name);
    control.addEventListener("input", () => update({ [control.name]: value(), ...(reshapes && { zoom: [] }) }));
  }
  const choice = /** @type {HTMLSelectElement} */ (byId("subject"));
  choice.addEventListener("change", () => {
    // The host and the GPUs may have clocks of their own.
    const [before, after] = [state.subject, choice.value].map((key) => page.subjects.find((it) => it.key === key)?.source);
    update({ ...OF_ONE_SUBJECT, subject: choice.value, ...(before !== after && { range: [] }) });
  });
  addEventListener("click", (event) => {
    const link = /** @type {Element} */ (event.target).closest("a");
    if (!link || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    link.focus();
    const hash = link.getAttribute("href") ?? "";
    const target = hash.includes("=") ? fromAddress(page, hash) : { at: hash.slice(1) };
    update(target, target.at);
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || (event.target instanceof HTMLInputElement && event.target.type === "search")) return;
    event.preventDefault();
    controls.find((control) => control.type === "search")?.focus();
  });
  addEventListener("popstate", (event) => {
    state = fromAddress(page, location.hash);
    draw();
    const origin = origins[event.state?.origin];
    if (origin instanceof HTMLElement && origin.isConnected) origin.focus();
    else if (state.at) goTo(state.at);
  });
  addEventListener("resize", draw);
  byId("lines").addEventListener("toggle", draw);
  watchTables();
  watchSegments();
  copyOnClick(byId("copy-link"), () => `${location.href.split("#")[0]}${toAddress({ ...state, at: "flame" })}`);
  draw();
  if (state.at) goTo(state.at);
  document.body.dataset.ready = "";
}

start(await unpack());
