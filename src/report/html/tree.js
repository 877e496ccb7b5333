// Stacks merged into a tree. Only the branches that are looked at are ever worked out.

/** @import { Forest } from "page/forest" */

/** The labels of the root, and of a group of narrow neighbours. */
export const [EVERYTHING, GROUP] = [-1, -2];

export class Branch {
  /** @type {Branch[] | undefined} */
  #children;
  /** @type {number[]} */
  rows = [];
  depth = 0;
  bytes = 0;
  variance = 0;
  blocks = 0;

  /**
   * @param {Forest} forest
   * @param {Branch | null} parent
   * @param {number} label
   */
  constructor(forest, parent, label) {
    this.forest = forest;
    this.parent = parent;
    this.label = label;
    this.key = String(label);
    this.depth = parent ? parent.depth + 1 : 0;
  }

  /** @param {number} row */
  add(row) {
    const { bytes, deviation, blocks } = this.forest.sums;
    this.rows.push(row);
    this.bytes += bytes[row];
    this.variance += deviation[row] ** 2;
    this.blocks += blocks[row];
  }

  /** Largest first. */
  get children() {
    if (!this.#children) {
      /** @type {Map<number, Branch>} */
      const byLabel = new Map();
      for (const row of this.rows) {
        const label = this.forest.paths[row][this.depth];
        if (label === undefined) continue;
        let child = byLabel.get(label);
        if (!child) byLabel.set(label, (child = new Branch(this.forest, this, label)));
        child.add(row);
      }
      this.#children = [...byLabel.values()].sort((a, b) => b.bytes - a.bytes || a.label - b.label);
    }
    return this.#children;
  }

  /** The branches from the top down to this one. */
  get ancestry() {
    const line = [];
    for (let at = /** @type {Branch | null} */ (this); at; at = at.parent) line.push(at);
    return line.reverse();
  }

  /**
   * Its children from one rank up to another, as a branch of their own.
   * @param {number} from
   * @param {number} to
   */
  group(from, to) {
    const group = new Branch(this.forest, this, GROUP);
    group.#children = this.children.slice(from, to).map((child) => child.#under(group));
    [group.depth, group.key] = [this.depth, `${from}to${to}`];
    for (const child of group.#children) for (const row of child.rows) group.add(row);
    return group;
  }

  /** @param {Branch} parent */
  #under(parent) {
    const { rows, depth, bytes, variance, blocks } = this;
    return Object.assign(new Branch(this.forest, parent, this.label), { rows, depth, bytes, variance, blocks });
  }

  /**
   * As far as the keys lead.
   * @param {string[]} keys
   */
  follow(keys) {
    let at = /** @type {Branch} */ (this);
    for (const key of keys) {
      const [from, to] = key.split("to").map(Number);
      const child = to ? at.group(from, to) : at.children.find((branch) => branch.key === key);
      if (!child?.bytes) break;
      at = child;
    }
    return at;
  }

  /**
   * The part with the wanted rows.
   * @param {(row: number) => boolean} isWanted
   */
  where(isWanted) {
    const part = new Branch(this.forest, null, EVERYTHING);
    for (const row of this.rows) if (isWanted(row)) part.add(row);
    return part;
  }
}

/** @param {Forest} forest */
export function treeOf(forest) {
  const root = new Branch(forest, null, EVERYTHING);
  for (let row = 0; row < forest.sums.bytes.length; row++) if (forest.sums.bytes[row] >= 1) root.add(row);
  return root;
}
