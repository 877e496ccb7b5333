// Memory over time, in three lanes with a scale each, so that a small change is not flattened by a large process.

import { byId, html, svg } from "page/dom";
import { lineNames } from "page/lines";
import { rangeMs } from "page/sums";
import { bytes, roundTicks, time } from "page/units";

/** @import { State, Update } from "page/state" */
/** @typedef {(value: number) => number} Scale */

const [LEFT, RIGHT, TITLE, AXIS] = [76, 8, 32, 22];
const [RSS_HEIGHT, HELD_HEIGHT, RATE_HEIGHT] = [90, 120, 44];
const LANES_HEIGHT = 3 * TITLE + RSS_HEIGHT + HELD_HEIGHT + RATE_HEIGHT;
const [SECTION_HEIGHT, MOST_SECTION_ROWS, LETTER_WIDTH] = [19, 6, 7];
/** Shades of the colour of the user's own code, since these are the user's lines. */
const SHADES = ["#e29a12", "#fbdc9a", "#f5b942", "#fdeecb", "#c98a2b"];
const SMALLEST_SCALE = 100 * 1024;
const TICK_SECONDS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400];

export class Timeline {
  #range = svg("rect", { class: "range", y: 1 });
  #cursor = svg("line", { class: "cursor", visibility: "hidden" });
  #width = 0;

  /** All are set before anything is drawn. */
  data = /** @type {Data} */ ({});
  /** @type {ReturnType<typeof largestSites>} */
  sites = [];
  /** @type {Section[]} */
  sections = [];
  bottom = 0;

  /** @param {Update} update */
  constructor(update) {
    this.inputs = ["from", "to"].map((id) => /** @type {HTMLInputElement} */ (byId(id)));
    /** @param {number[]} times */
    const covering = (times) => {
      const { widthMs, count } = this.data.history;
      const from = Math.max(0, Math.min(count - 1, Math.floor(Math.min(...times) / widthMs + 1e-9)));
      const to = Math.max(from + 1, Math.min(count, Math.ceil(Math.max(...times) / widthMs - 1e-9)));
      return to - from < count ? [from, to] : [];
    };
    const chart = byId("chart");
    /** @param {PointerEvent} event */
    const timeAt = (event) =>
      ((event.clientX - chart.getBoundingClientRect().left - LEFT) / this.#width) * this.data.timeline.lengthMs;
    /** @type {PointerEvent | undefined} */
    let pressed;
    chart.addEventListener("pointerdown", (event) => chart.setPointerCapture((pressed = event).pointerId));
    chart.addEventListener("pointermove", (event) => {
      this.#read(timeAt(event));
      if (pressed) this.#mark(covering([timeAt(pressed), timeAt(event)]));
    });
    chart.addEventListener("pointerup", (event) => {
      const isDrag = pressed && Math.abs(event.clientX - pressed.clientX) > 2;
      update({ range: pressed && isDrag ? covering([timeAt(pressed), timeAt(event)]) : [] });
    });
    chart.addEventListener("lostpointercapture", () => (pressed = undefined));
    chart.addEventListener("pointerleave", () => this.#read(NaN));
    for (const input of this.inputs) {
      input.addEventListener("change", () => {
        const [from, to] = this.inputs.map((it) => 1000 * Number(it.value));
        // The time that was typed stands, and the other end gives way.
        const widened = input === this.inputs[0] ? [from, Infinity] : [0, to || Infinity];
        update({ range: covering(from < to ? [from, to] : widened) });
      });
    }
    byId("whole-time").addEventListener("click", () => update({ range: [] }));
  }

  /** @param {Data} data */
  #load(data) {
    [this.data, this.sites, this.#width] = [data, largestSites(data), 0];
    this.sections = data.timeline.sections.filter(({ row }) => row < MOST_SECTION_ROWS);
    const rows = Math.max(0, ...this.sections.map(({ row }) => row + 1));
    this.bottom = LANES_HEIGHT + (rows && TITLE + rows * SECTION_HEIGHT);
    this.#range.setAttribute("height", String(this.bottom));
    this.#cursor.setAttribute("y2", String(this.bottom));
    for (const input of this.inputs) input.step = String(data.history.widthMs / 1000);
    const entry = (/** @type {{place: string, text: string}} */ { place, text }, /** @type {number} */ index) =>
      html("li", {}, html("span", { class: "swatch", style: `background:${SHADES[index]}` }, `${index + 1}`), place, html("code", {}, text));
    byId("chart-legend").replaceChildren(...this.sites.map(entry));
  }

  /**
   * @param {Data} data
   * @param {State} state
   */
  draw(data, { range }) {
    if (data !== this.data) this.#load(data);
    const width = byId("chart").clientWidth - LEFT - RIGHT;
    if (width !== this.#width) {
      this.#width = width;
      this.#drawLanes();
    }
    this.#mark(range);
    const ends = range.length ? range : [0, this.data.history.count];
    this.inputs.forEach((input, index) => (input.value = String((ends[index] * this.data.history.widthMs) / 1000)));
    byId("whole-time").toggleAttribute("disabled", range.length === 0);
  }

  /** @param {number} milliseconds */
  #x(milliseconds) {
    return LEFT + this.#width * Math.min(1, milliseconds / this.data.timeline.lengthMs);
  }

  #drawLanes() {
    const { rss, held, rate, widthMs } = this.data.timeline;
    const chart = svg("svg", { width: LEFT + this.#width + RIGHT, height: this.bottom + AXIS, role: "img", "aria-label": "Memory over time" });
    let top = 0;
    /** @type {(title: string, height: number, low: number, high: number, suffix?: string) => Scale} */
    const lane = (title, height, low, high, suffix = "") => {
      const bottom = (top += TITLE + height);
      const ticks = roundTicks(low, Math.max(high, SMALLEST_SCALE), height > RATE_HEIGHT ? 4 : 2);
      const [least, most] = [ticks[0].value, ticks[ticks.length - 1].value];
      /** @type {Scale} */
      const y = (value) => bottom - (height * (Math.max(value, least) - least)) / (most - least);
      chart.append(svg("text", { class: "lane-title", x: LEFT, y: bottom - height - 7 }, least ? `${title}; the scale does not start at zero` : title));
      for (const { value, label } of ticks) {
        chart.append(
          svg("line", { class: "grid", x1: LEFT, x2: LEFT + this.#width, y1: y(value), y2: y(value) }),
          svg("text", { class: "tick", x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, value ? label + suffix : label),
        );
      }
      return y;
    };
    /** @type {(values: number[], y: Scale) => string[]} */
    const steps = (values, y) =>
      values.flatMap((value, index) => [index, index + 1].map((edge) => `${this.#x(edge * widthMs).toFixed(1)},${y(value).toFixed(1)}`));
    /** @type {(look: string, band: Band, y: Scale) => void} */
    const area = (look, { low, high }, y) =>
      chart.append(svg("polygon", { class: look, points: [...steps(high, y), ...steps(low, y).reverse()].join(" ") }));

    const [least, most] = [Math.min(...rss.low), Math.max(...rss.high)];
    // Close enough to show what changes, but not so close that noise looks like a leak.
    const margin = Math.max(0.05 * (most - least), (0.05 * most - (most - least)) / 2);
    const floor = least - margin > 0.25 * most ? least - margin : 0;
    area("band", rss, lane(this.data.timeline.total, RSS_HEIGHT, floor, most + margin));

    const y = lane("Allocated while recording and held, with the largest lines", HELD_HEIGHT, 0, Math.max(...held.high));
    this.#stackSites(chart, y);
    area("band over", held, y);

    area("rate", { low: rate.map(() => 0), high: rate }, lane("Allocation rate (requested)", RATE_HEIGHT, 0, Math.max(...rate), "/s"));

    if (this.sections.length) this.#drawSections(chart, top + TITLE);

    const { lengthMs } = this.data.timeline;
    const tick = 1000 * (TICK_SECONDS.find((seconds) => (this.#width * seconds * 1000) / lengthMs >= 80) ?? lengthMs / 8000);
    for (let at = 0; this.#x(at) < LEFT + this.#width - 24; at += tick) {
      chart.append(svg("text", { x: this.#x(at), y: this.bottom + AXIS - 6, "text-anchor": "middle" }, time(at)));
    }
    chart.append(this.#range, this.#cursor);
    byId("chart").replaceChildren(chart);
    byId("last-seconds").replaceChildren();
    if (this.data.timeline.lastSeconds) this.#drawLastSeconds(this.data.timeline.lastSeconds);
  }

  /**
   * A name that does not fit is left out, and shows when the pointer is over its section.
   * @param {SVGElement} chart
   * @param {number} top
   */
  #drawSections(chart, top) {
    const kinds = new Set(this.sections.map(({ isPhase }) => (isPhase ? "The phases of the training step that was traced" : "Sections")));
    chart.append(svg("text", { class: "lane-title", x: LEFT, y: top - 7 }, [...kinds].join(". ")));
    for (const { name, row, startMs, endMs, isPhase } of this.sections) {
      const [x, y] = [this.#x(startMs), top + row * SECTION_HEIGHT];
      const width = Math.max(this.#x(endMs) - x, 1);
      chart.append(svg("rect", { class: isPhase ? "phase" : "section", x, y, width, height: SECTION_HEIGHT - 2 }));
      if (LETTER_WIDTH * (name.length + 1) <= width) chart.append(svg("text", { class: "section-name", x: x + 4, y: y + 13 }, name));
    }
  }

  /** @param {number[][]} points */
  #drawLastSeconds(points) {
    const [length, sizes] = [Math.max(points[0][0], 1), points.map(([, size]) => size)];
    const ticks = roundTicks(Math.min(...sizes), Math.max(...sizes), 3);
    const [least, most, bottom] = [ticks[0].value, ticks[ticks.length - 1].value, TITLE + RSS_HEIGHT];
    const placed = points.map(([before, size]) => [LEFT + this.#width * (1 - before / length), bottom - (RSS_HEIGHT * (size - least)) / Math.max(most - least, 1)]);
    /** @type {(tick: number, y: number) => SVGElement} */
    const mark = (tick, y) => svg("text", { x: LEFT - 6, y: y + 4, "text-anchor": "end" }, ticks.at(tick)?.label ?? "");
    const title = svg("text", { class: "lane-title", x: LEFT, y: TITLE - 7 }, `Memory in the last ${time(length)}`);
    const line = svg("polyline", { class: "band", style: "fill:none", points: placed.join(" ") });
    byId("last-seconds").replaceChildren(svg("svg", { width: LEFT + this.#width + RIGHT, height: bottom + 8 }, title, mark(-1, TITLE), mark(0, bottom), line));
  }

  /**
   * @param {SVGElement} chart
   * @param {Scale} y
   */
  #stackSites(chart, y) {
    const { widthMs, count } = this.data.history;
    /** @param {number[]} values */
    const points = (values) => values.map((value, edge) => `${this.#x(edge * widthMs).toFixed(1)},${y(value).toFixed(1)}`);
    let below = Array(count + 1).fill(0);
    const numbers = this.sites.map(({ held }, index) => {
      const [base, above] = [below, below.map((value, edge) => value + held[edge])];
      chart.append(svg("polygon", { class: "site", fill: SHADES[index], points: [...points(above), ...points(base).reverse()].join(" ") }));
      below = above;
      const inner = held.slice(1, Math.ceil(0.95 * count));
      const thickest = 1 + inner.lastIndexOf(Math.max(...inner));
      const [upper, lower] = [y(above[thickest]), y(base[thickest])];
      const place = { class: "site-number", x: this.#x(thickest * widthMs), y: (upper + lower) / 2 + 4 };
      return lower - upper >= 12 ? svg("text", place, `${index + 1}`) : "";
    });
    chart.append(...numbers);
  }

  /** @param {number[]} range */
  #mark(range) {
    const [from = 0, to = 0] = rangeMs(this.data, range).map((at) => this.#x(at));
    this.#range.setAttribute("x", String(from));
    this.#range.setAttribute("width", String(to - from));
  }

  /** @param {number} milliseconds */
  #read(milliseconds) {
    const { rss, held, rate, widthMs } = this.data.timeline;
    const index = Math.floor(milliseconds / widthMs);
    const isInside = index in rate;
    /** @param {Band} band */
    const span = ({ low, high }) => [...new Set([low[index], high[index]].map(bytes))].join(" to ");
    this.#cursor.setAttribute("visibility", isInside ? "visible" : "hidden");
    for (const end of isInside ? ["x1", "x2"] : []) this.#cursor.setAttribute(end, String(this.#x(milliseconds)));
    const slack = this.data.timeline.lengthMs / this.#width;
    const here = this.sections.filter(({ startMs, endMs }) => startMs - slack <= milliseconds && milliseconds <= endMs + slack);
    here.sort((a, b) => b.peak - a.peak);
    const inside = here.slice(0, 3).map(({ name, peak }) => ` ${name} peaks at ${bytes(peak)}.`).join("");
    byId("readout").textContent = isInside
      ? `At ${time(index * widthMs)}: in all ${span(rss)}; held ${span(held)}; allocating ${bytes(rate[index])} a second.${inside}`
      : "";
  }
}

/**
 * The lines that held most, with what they held at the edge of each epoch. One instant's samples are noisy, so they
 * only give each line's share of the timeline's own, steadier curve.
 * @param {Data} data
 */
function largestSites(data) {
  const { history, timeline, stacks } = data;
  /** @type {Map<number, number[]>} */
  const byLine = new Map();
  for (const epoch of history.epochs) {
    epoch.stack.forEach((row, at) => {
      const gains = byLine.get(stacks.line[row]) ?? Array(history.count + 1).fill(0);
      gains[epoch.index + 1] += epoch.gained[at];
      byLine.set(stacks.line[row], gains);
    });
  }
  const lines = lineNames(data);
  /** @type {(values: number[]) => number} */
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const sites = [...byLine].map(([line, gains]) => {
    let level = 0;
    const held = gains.map((gain) => (level += gain));
    return { ...lines[line], held, mean: sum(held) / held.length };
  });
  sites.sort((a, b) => b.mean - a.mean);
  for (let edge = 1; edge <= history.count; edge++) {
    const before = Math.min(Math.ceil((edge * history.widthMs) / timeline.widthMs), timeline.rate.length) - 1;
    // Where no sample was held, the lines' usual shares stand in.
    const weights = sites.map((site) => site.held[edge] + 0.01 * site.mean);
    const scale = timeline.held.low[before] / Math.max(sum(weights), 1);
    sites.forEach((site, index) => (site.held[edge] = weights[index] * scale));
  }
  return sites.slice(0, SHADES.length).filter((site) => site.mean > 0.01 * sites[0].mean);
}
