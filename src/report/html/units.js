// Sizes and times as people read them, the same as in the terminal.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/** By the number of decimals. A half goes to the even digit, as it does in the terminal. */
const FORMATS = [0, 1, 2].map(
  (digits) => new Intl.NumberFormat("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits, roundingMode: "halfEven" }),
);

/** @param {number} value */
export function bytes(value) {
  let unit = 0;
  for (; Math.abs(value) >= 999.5 && unit + 1 < UNITS.length; unit++) value /= 1024;
  const size = Math.abs(value);
  return `${FORMATS[unit === 0 || size >= 99.95 ? 0 : size < 9.995 ? 2 : 1].format(value)} ${UNITS[unit]}`;
}

/** @param {number} change */
export const signed = (change) => (change ? `${change < 0 ? "-" : "+"}${bytes(Math.abs(change))}` : "0");

/**
 * Round sizes from `low` or just below to `high` or just beyond, each with its label.
 * @type {(low: number, high: number, steps: number) => {value: number, label: string}[]}
 */
export function roundTicks(low, high, steps) {
  const unit = Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(high, 1)) / 10));
  const [from, to] = [low, Math.max(high, low + 1)].map((value) => value / 1024 ** unit);
  const least = (to - from) / steps;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5].map((factor) => factor * power).find((size) => size >= least) ?? 10 * power;
  const [first, decimals] = [Math.floor(from / step), Math.max(0, -Math.floor(Math.log10(step)))];
  return Array.from({ length: Math.ceil(to / step) - first + 1 }, (_, index) => {
    const value = (first + index) * step;
    return { value: value * 1024 ** unit, label: value ? `${value.toFixed(decimals)} ${UNITS[unit]}` : "0" };
  });
}

/**
 * With its 95% range, unless it is exact.
 * @param {{bytes: number, variance: number}} sum
 */
export function amount(sum) {
  const percent = (200 * Math.sqrt(sum.variance)) / Math.max(sum.bytes, 1);
  return percent < 0.5 ? bytes(sum.bytes) : `${bytes(sum.bytes)} ±${percent.toFixed(0)}%`;
}

/** @param {number} value */
export const count = (value) => FORMATS[0].format(value);

/** @param {number} part */
export const share = (part) => `${(100 * part).toFixed(part < 0.0995 ? 1 : 0)}%`;

/** @param {number} milliseconds */
export function time(milliseconds) {
  const seconds = Math.round(milliseconds / 1000);
  if (seconds < 120) return `${Number((milliseconds / 1000).toFixed(2))} s`;
  const parts = [[Math.floor(seconds / 3600), "h"], [Math.floor(seconds / 60) % 60, "min"], [seconds % 60, "s"]];
  return parts.filter(([number]) => number).flat().join(" ");
}
