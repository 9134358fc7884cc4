// Turns the events of a mouse, a pen or fingers into taps, drags and pinches.

const SLOP = 5; // how many pixels a pointer may move and still make a tap

/**
 * Positions are in pixels from the element's left edge.
 * @param {HTMLElement} element
 * @param {object} on
 * @param {(x: number, target: Element) => void} on.tap
 * @param {(x: number, previous: number, start: number) => void} on.drag
 * @param {(factor: number, x: number) => void} on.zoom
 * @param {(pixels: number) => void} on.scroll sideways, by a wheel or a touchpad
 */
export function watchGestures(element, on) {
  /** @type {Map<number, number>} */
  const pointers = new Map();
  let start = 0;
  let moved = false;
  let target = /** @type {Element} */ (element);
  const xOf = (/** @type {MouseEvent} */ event) =>
    event.clientX - element.getBoundingClientRect().left;

  element.addEventListener('pointerdown', (event) => {
    if (event.button !== 0) return;
    if (event.isPrimary) pointers.clear();
    // Rows are replaced as the view moves, so the element itself takes the pointer's events.
    target = /** @type {Element} */ (event.target);
    element.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, xOf(event));
    start = xOf(event);
    moved = pointers.size > 1;
  });
  element.addEventListener('pointermove', (event) => {
    const previous = pointers.get(event.pointerId);
    const x = xOf(event);
    if (previous === undefined || (!moved && Math.abs(x - start) < SLOP)) return;
    moved = true;
    pointers.set(event.pointerId, x);
    const other = [...pointers].find(([id]) => id !== event.pointerId)?.[1];
    const gap = (/** @type {number} */ to) => Math.max(Math.abs(to - (other ?? 0)), 4 * SLOP);
    if (other === undefined) on.drag(x, previous, start);
    else on.zoom(gap(x) / gap(previous), other);
  });
  element.addEventListener('pointerup', (event) => {
    if (pointers.delete(event.pointerId) && !moved) on.tap(start, target);
  });
  element.addEventListener('pointercancel', (event) => pointers.delete(event.pointerId));

  // A pinch on a touchpad comes as a wheel event with Ctrl. A plain wheel is left to scroll.
  const onWheel = (/** @type {WheelEvent} */ event) => {
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    const [across, down] = [event.deltaX * pixels, event.deltaY * pixels];
    if (event.ctrlKey || event.metaKey) on.zoom(Math.exp(-down / 200), xOf(event));
    else if (event.shiftKey || Math.abs(across) > Math.abs(down)) on.scroll(across || down);
    else return;
    event.preventDefault();
  };
  element.addEventListener('wheel', onWheel, { passive: false });
}
