// The maps of a GPU's segments. Each is one stop of the Tab key, and the arrows move within it.

/** @param {Event} event */
const blockOf = (event) => (event.target instanceof HTMLElement && event.target.matches(".segments i") ? event.target : null);

/** @param {Event} event */
function describe(event) {
  const block = blockOf(event);
  const readout = block?.closest(".segments")?.previousElementSibling;
  if (block && readout) readout.textContent = block.title;
}

/** @param {KeyboardEvent} event */
function move(event) {
  const block = blockOf(event);
  if (!block || event.altKey) return;
  const rows = [...(block.closest(".segments")?.querySelectorAll("div") ?? [])];
  const row = rows.findIndex((other) => other === block.parentElement);
  const next = {
    ArrowLeft: block.previousElementSibling,
    ArrowRight: block.nextElementSibling,
    ArrowUp: rows[row - 1]?.firstElementChild,
    ArrowDown: rows[row + 1]?.firstElementChild,
  }[event.key];
  if (event.key.startsWith("Arrow")) event.preventDefault();
  if (!(next instanceof HTMLElement)) return;
  block.removeAttribute("tabindex");
  next.tabIndex = 0;
  next.focus();
}

export function watchSegments() {
  addEventListener("pointerover", describe);
  addEventListener("focusin", describe);
  addEventListener("keydown", move);
}
