// Sorts any table of sizes by the heading that is clicked: down, then up, then as it was.

/** @type {WeakMap<Element, HTMLTableRowElement[]>} */
const firstOrders = new WeakMap();

/** @param {HTMLTableCellElement} heading */
function sortBy(heading) {
  const table = /** @type {HTMLTableElement} */ (heading.closest("table"));
  const rows = firstOrders.get(table) ?? [...table.tBodies[0].rows];
  firstOrders.set(table, rows);
  const isNumber = heading.classList.contains("amount");
  const directions = isNumber ? ["descending", "ascending"] : ["ascending", "descending"];
  const direction = directions[directions.indexOf(heading.getAttribute("aria-sort") ?? "") + 1];
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  if (direction) heading.setAttribute("aria-sort", direction);

  /** @type {(a: HTMLTableRowElement, b: HTMLTableRowElement) => number} */
  const ascending = (a, b) => {
    const [one, other] = [a, b].map((row) => row.cells[heading.cellIndex]);
    if (isNumber) return Number(one.dataset.value) - Number(other.dataset.value);
    return (one.textContent ?? "").localeCompare(other.textContent ?? "", "en", { numeric: true });
  };
  const sign = direction === "ascending" ? 1 : -1;
  table.tBodies[0].append(...(direction ? rows.toSorted((a, b) => sign * ascending(a, b)) : rows));
}

export function watchTables() {
  addEventListener("click", (event) => {
    const heading = /** @type {Element} */ (event.target).closest(".sizes th");
    if (heading instanceof HTMLTableCellElement) sortBy(heading);
  });
}
