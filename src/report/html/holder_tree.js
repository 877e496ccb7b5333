// A subject's holders as a tree, with what each has in all.

/**
 * @typedef {object} Links
 * @property {number} id
 * @property {Caption} caption
 * @property {string} path
 * @property {Holder | null} above
 * @property {Holder[]} children
 * @property {number} count The objects and blocks in it and below it.
 */

/** @typedef {HolderRow & Links} Holder */

/** @type {WeakMap<Data, Holder[]>} */
const known = new WeakMap();

/**
 * Parents come before their children.
 * @param {Data} data
 */
export function holdersOf(data) {
  const holders = known.get(data) ?? linked(data);
  known.set(data, holders);
  return holders;
}

/** @param {Data} data */
function linked(data) {
  /** @type {Holder[]} */
  const holders = [];
  for (const [id, row] of data.holders.rows.entries()) {
    const [above, caption] = [row.parent === null ? null : holders[row.parent], data.paths.labels[row.label]];
    const holder = { ...row, id, caption, above, path: (above?.path ?? "") + caption.name, children: [], count: 0 };
    holders.push(holder);
    if (row.bytes > 0) above?.children.push(holder);
    for (const at of ancestry(holder)) {
      for (const [, count] of row.contents) at.count += count;
    }
  }
  return holders;
}

/**
 * From the start of its path down to the holder.
 * @param {Holder} holder
 */
export function ancestry(holder) {
  const line = [];
  for (let at = /** @type {Holder | null} */ (holder); at; at = at.above) line.unshift(at);
  return line;
}
