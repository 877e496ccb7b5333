// Building elements. Strings only ever become text nodes.

/**
 * @template {Element} T
 * @param {T} node
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 */
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.append(...children);
  return node;
}

/** @type {(tag: string, attributes?: Record<string, string | number>, ...children: (Node | string)[]) => HTMLElement} */
export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Record<string, string | number>, ...children: (Node | string)[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Scrolls to a part of the page, and gives the focus to what is marked in it, or else to its heading.
 * @param {string} id
 */
export function goTo(id) {
  const part = document.getElementById(id);
  if (!part) return;
  const marked = part.querySelector(".marked :is(button, [tabindex])");
  const target = /** @type {HTMLElement} */ (marked ?? part.querySelector(":scope > :is(summary, h1, h2)") ?? part);
  if (part instanceof HTMLDetailsElement) part.open = true;
  if (target.tabIndex < 0) target.tabIndex = -1;
  part.scrollIntoView();
  target.focus();
}

/** @type {(text: string, act: () => void, attributes?: Record<string, string | number>) => HTMLElement} */
export function button(text, act, attributes = {}) {
  const node = html("button", { type: "button", ...attributes }, text);
  node.addEventListener("click", act);
  return node;
}

/**
 * Name first, then place.
 * @param {Caption} label
 */
export const captioned = (label) => [label.name, label.place && html("span", { class: "place" }, " ", label.place)];

/**
 * The pieces of a name between which a line may break.
 * @param {string} text
 */
export const piecesOf = (text) => text.split(/(?<=::|[./_ -])(?!$)|(?<=[a-z])(?=[A-Z[(]|:\d)/);

/**
 * The same for a narrow box, where lines should break at the joints of a name.
 * @param {Caption} label
 */
export function captionedNarrowly({ name, place }) {
  /** @param {string} text */
  const jointed = (text) => piecesOf(text).flatMap((part) => [part, html("wbr")]);
  return [...jointed(name), place && html("div", { class: "place" }, " ", ...jointed(place))];
}

/**
 * @param {HTMLElement} button
 * @param {() => string} text
 */
export function copyOnClick(button, text) {
  const caption = button.textContent;
  button.addEventListener("click", () =>
    navigator.clipboard.writeText(text()).then(
      () => (button.textContent = "Copied"),
      () => prompt("Copy this:", text()),
    ),
  );
  button.addEventListener("blur", () => (button.textContent = caption));
}
