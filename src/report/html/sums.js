// Each stack's bytes in a view, over the whole recording or a range of it.

import { time } from "page/units";

/** @type {(data: Data, view: string, measure: string) => Sums} */
function stored(data, view, measure) {
  const ofView = data.sums.filter((sums) => sums.view === view);
  return ofView.find((sums) => sums.measure === measure) ?? ofView[0];
}

/** @type {(data: Data, range: number[]) => number[]} */
export const rangeMs = (data, range) => range.map((at) => Math.min(at * data.history.widthMs, data.timeline.lengthMs));

/** @type {(data: Data, view: string, range: number[]) => Float64Array} */
function bytesWithin(data, view, [from, to]) {
  const bytes = new Float64Array(data.stacks.line.length);
  const epochs = data.history.epochs.filter((epoch) => epoch.index < to);
  /** @type {(epoch: Epoch, values: number[]) => void} */
  const add = (epoch, values) => epoch.stack.forEach((stack, index) => (bytes[stack] += values[index]));
  /** @type {Map<number, Epoch>} */
  const highest = new Map();
  for (const epoch of epochs) {
    if (epoch.index >= from && epoch.peak > (highest.get(epoch.process)?.peak ?? -1)) highest.set(epoch.process, epoch);
  }
  for (const epoch of epochs) {
    const peak = highest.get(epoch.process);
    if (view === "allocated") {
      if (epoch.index >= from) add(epoch, epoch.allocated);
    } else if (view === "live" || !peak || epoch.index < peak.index) add(epoch, epoch.gained);
    else if (epoch === peak) add(epoch, epoch.toPeak);
  }
  return bytes;
}

/**
 * A range has no requested bytes but the allocated ones. Its errors and counts are scaled from each stack's totals.
 * @type {(data: Data, view: string, measure: string, range: number[]) => Sums}
 */
export function sumsOf(data, view, measure, range) {
  if (range.length === 0) return stored(data, view, measure);
  const whole = stored(data, view, "resident");
  const bytes = bytesWithin(data, view, range);
  const models = [whole, ...data.sums];
  /** @type {(scale: (model: Sums, row: number, factor: number) => number) => Float64Array} */
  const scaled = (scale) =>
    bytes.map((value, row) => {
      const model = value > 0 && models.find((sums) => sums.bytes[row] > 0);
      return model ? scale(model, row, value / model.bytes[row]) : 0;
    });
  const [from, to] = rangeMs(data, range).map(time);
  const what = {
    live: `Allocated while recording and held at ${to}`,
    peak: `Allocated while recording and held at the highest point between ${from} and ${to}`,
    allocated: `Allocated between ${from} and ${to}, freed or not`,
  }[view];
  return {
    ...whole,
    title: `${what} (${whole.measure} bytes)`,
    bytes,
    deviation: scaled((model, row, factor) => model.deviation[row] * Math.sqrt(factor)),
    blocks: scaled((model, row, factor) => Math.max(1, model.blocks[row] * factor)),
  };
}
