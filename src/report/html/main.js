// Unpacks the data, and draws again whatever the reader's choices change.

import { byId, copyOnClick } from "page/dom";
import { Flame } from "page/flame";
import { Lines } from "page/lines";
import { fromAddress, toAddress } from "page/state";
import { sumsOf } from "page/sums";
import { Timeline } from "page/timeline";

/** @import { State, Update } from "page/state" */

/** @returns {Promise<Data>} */
function unpack() {
  const text = atob(byId("data").textContent ?? "");
  const packed = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** @param {Data} data */
function start(data) {
  let state = fromAddress(data);
  /** @type {Update} */
  const update = (change) => {
    state = { ...state, ...change };
    // Inside a notebook, the page has no address of its own.
    if (location.protocol !== "about:") history["search" in change ? "replaceState" : "pushState"](null, "", toAddress(state));
    draw();
  };
  const hasStacks = data.stacks.line.some((line) => line >= 0);
  byId("timeline").hidden = data.timeline.rate.length < 2;
  byId("flame").hidden = data.stacks.line.length === 0;
  byId("lines").hidden = !hasStacks;
  byId("empty").hidden = hasStacks || data.first.view === "holders";
  byId("split-module").hidden = data.noLayer === null;
  if (!hasStacks) state.view = data.first.view = "holders";
  byId("empty").textContent = `There are no stacks to draw. ${data.whyEmpty}`;
  const [timeline, flame, lines] = [new Timeline(data, update), new Flame(data, update), new Lines(data, update)];
  const controls = /** @type {HTMLInputElement[]} */ ([...document.querySelectorAll(".controls [name]")]);

  let linesDrawnFor = "";
  function draw() {
    const { measure } = sumsOf(data, state.view, state.measure, []);
    const isFixed = state.view === "allocated" || state.view === "holders" || state.range.length > 0;
    const shown = { ...state, measure: isFixed && state.view !== "allocated" ? "resident" : measure };
    for (const control of controls) {
      const value = shown[/** @type {keyof State} */ (control.name)];
      if (control.type === "radio") control.checked = control.value === value;
      else if (control.type === "checkbox") control.checked = value === true;
      else control.value = String(value);
      control.disabled = control.name === "measure" ? isFixed : control.name === "view" && !hasStacks && control.value !== "holders";
    }
    if (!byId("timeline").hidden) timeline.draw(state);
    flame.draw(state);
    const choices = [state.measure, state.range, state.sort].join();
    if (choices !== linesDrawnFor) lines.draw(state);
    linesDrawnFor = choices;
  }

  for (const control of controls) {
    const value = () => (control.type === "checkbox" ? control.checked : control.value);
    const reshapes = ["split", "inverted", "every"].includes(control.name);
    control.addEventListener("input", () => update({ [control.name]: value(), ...(reshapes && { zoom: [] }) }));
  }
  for (const link of document.querySelectorAll(".to-flame")) {
    link.addEventListener("click", () => byId("flame").scrollIntoView());
  }
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || (event.target instanceof HTMLInputElement && event.target.type === "search")) return;
    event.preventDefault();
    controls.find((control) => control.type === "search")?.focus();
  });
  addEventListener("popstate", () => {
    state = fromAddress(data);
    draw();
  });
  addEventListener("resize", draw);
  copyOnClick(byId("copy-link"), () => location.href);
  draw();
  if (location.hash.includes("=")) byId("flame").scrollIntoView();
  document.body.dataset.ready = "";
}

start(await unpack());
