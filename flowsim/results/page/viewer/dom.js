// Builds elements and formats numbers. Users' text only ever goes into text nodes.

/** @typedef {Node | string} Part */

const MOST_AT_ONCE = 200;

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, unknown>} properties
 * @param {Part[]} children
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return /** @type {HTMLElementTagNameMap[Tag]} */ (element);
}

/**
 * Like `replaceChildren`, but keeps each child that would look the same. A reader may be in the
 * middle of clicking it, or have it focused.
 * @param {Element} parent
 * @param {Part[]} parts
 */
export function update(parent, parts) {
  const old = [...parent.childNodes];
  parts.forEach((part, index) => {
    const node = typeof part === 'string' ? new Text(part) : part;
    if (!old[index]) parent.append(node);
    else if (!old[index].isEqualNode(node)) old[index].replaceWith(node);
  });
  for (const extra of old.slice(parts.length)) extra.remove();
}

/**
 * @template {HTMLElement} [Kind=HTMLElement]
 * @param {string} selector
 * @param {new () => Kind} [_kind] tells the type checker what the element is
 */
export function find(selector, _kind) {
  return /** @type {Kind} */ (document.querySelector(selector));
}

/** @param {string} text @param {() => void} onclick */
export function linkButton(text, onclick) {
  return make('button', { type: 'button', className: 'link', onclick }, text);
}

/** @param {string} colour */
export function swatch(colour) {
  return make('span', { className: 'swatch', style: `background:${colour}` });
}

/**
 * Shows the first few items, and perhaps the last few, with a button that reveals the rest.
 * @template Item
 * @param {Item[]} items
 * @param {(item: Item) => Part} show
 * @returns {Part[]}
 */
export function someOf(items, show, { first = 5, last = 0, separator = ', ' } = {}) {
  const joined = (/** @type {Part[]} */ parts) =>
    parts.flatMap((part, index) => (index && separator ? [separator, part] : [part]));
  if (items.length <= first + last + 1) return joined(items.map(show));
  const hidden = items.slice(first, items.length - last);
  const opener = linkButton(`${thousands(hidden.length)} more`, () => {
    const rest = someOf(hidden, show, { first: MOST_AT_ONCE, separator });
    const opened = make(separator ? 'span' : 'div', { tabIndex: -1 }, ...rest);
    opener.replaceWith(opened);
    opened.focus({ preventScroll: true }); // so that Tab goes on from here
  });
  const ending = items.slice(items.length - last);
  return joined([...items.slice(0, first).map(show), opener, ...ending.map(show)]);
}

const NUMBERS = new Intl.NumberFormat('en');

/** @param {number} number */
export function thousands(number) {
  return NUMBERS.format(number);
}

/** @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${thousands(count)} ${noun}${count === 1 ? '' : 's'}`;
}

/** @param {string} text */
export function capitalised(text) {
  return text[0].toUpperCase() + text.slice(1);
}

/** Writes a time in milliseconds without rounding, such as `1h 5m 2.25s`. @param {number} time */
export function clock(time) {
  if (time < 1000) return `${time}ms`;
  const amounts = {
    d: Math.floor(time / 86_400_000),
    h: Math.floor(time / 3_600_000) % 24,
    m: Math.floor(time / 60_000) % 60,
    s: (time % 60_000) / 1000,
  };
  const used = Object.entries(amounts).filter(([, amount]) => amount);
  return used.map(([unit, amount]) => amount + unit).join(' ');
}

/**
 * A binary search for the first index below `length` that passes. Returns `length` if none does.
 * @param {number} length
 * @param {(index: number) => boolean} passes
 */
export function bisect(length, passes) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (passes(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** @param {number} value @param {number} low @param {number} high */
export function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}
