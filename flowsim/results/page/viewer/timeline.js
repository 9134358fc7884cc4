// The rows of jobs with their bars. Only the rows in view exist in the page.
import { clamp, clock, find, make, update } from './dom.js';
import { watchGestures } from './gestures.js';
import { rowLines } from './labels.js';
import { AXIS_HEIGHT, Painter, placeCursor, Scale } from './paint.js';
import { peaksOf } from './peaks.js';
import { COMPLETED, NONE } from './run.js';

/**
 * @import { Column } from './peaks.js'
 * @import { Row } from './rows.js'
 * @import { Filter } from './search.js'
 * @import { View } from './view.js'
 */

/** @typedef {{key: string, changes: Int32Array, columns: Column[], marks: Map<number, string>}} GroupPicture */

// Browsers limit an element's height, so a longer list scrolls faster than its scroll bar.
const TALLEST_SPACER = 8_000_000;
const MEASURES = { ran: 'active', waited: 'waiting', took: 'in all' };
const INDENT = 12;
const MOST_INDENTS = 8;

export class Timeline {
  /**
   * @param {View} view
   * @param {{choose: (job: number) => void, refold: () => void, isStoryBeside: () => boolean}} on
   */
  constructor(view, on) {
    this.view = view;
    this.run = view.run;
    this.on = on;
    this.element = find('#timeline');
    /** @type {Row[]} */
    this.rows = [];
    /** @type {Filter['order']} */
    this.order = '';
    this.focused = 0; // the row that the arrow keys move from
    this.rowHeight = 0;
    this.height = 0; // the height of the part that shows rows
    this.offset = 0; // how far down the list that part starts
    this.scrolledTo = 0; // the element's scrollTop when `offset` was last set
    this.scale = new Scale(0, 1, 0, 0);
    /** @type {WeakMap<number[], GroupPicture>} */
    this.groupPictures = new WeakMap();

    this.element.addEventListener('scroll', () => this.#onScroll());
    this.element.addEventListener('keydown', (event) => this.#onKey(event));
    watchGestures(find('#stage'), {
      tap: (x, target) => this.#onTap(x, target),
      drag: (x, previous) => view.pan((previous - x) / this.scale.width),
      zoom: (factor, x) => view.zoom(factor, clamp(this.scale.time(x), view.from, view.to)),
      scroll: (pixels) => view.pan(pixels / this.scale.width),
    });
  }

  /** Lists other rows, from the top unless `inPlace`. @param {Row[]} rows */
  list(rows, inPlace = false) {
    const focused = this.rows[this.focused];
    const first = Math.floor(this.offset / this.rowHeight) || 0;
    // In place, the topmost row that is still listed stays where it is.
    const inView = inPlace ? this.rows.slice(first, first + this.height / this.rowHeight + 1) : [];
    const anchor = inView.findIndex((row) => rows.includes(row));
    const shift = anchor === NONE ? 0 : rows.indexOf(inView[anchor]) - first - anchor;
    this.rows = rows;
    this.focused = inPlace ? Math.max(rows.indexOf(focused), 0) : 0;
    this.layOut(inPlace ? this.offset + shift * this.rowHeight : 0);
  }

  layOut(offset = this.offset) {
    this.rowHeight = this.#styled('--row-height');
    const tallest = Math.max(innerHeight * 0.78 - AXIS_HEIGHT, 3 * this.rowHeight);
    this.height = Math.floor(clamp(this.rows.length * this.rowHeight, this.rowHeight, tallest));
    this.element.style.height = `${this.height + AXIS_HEIGHT + 2}px`;
    find('#lanes').style.height = `${this.height}px`;
    find('#spacer').style.height = `${this.#overflow() / this.#speed()}px`;
    this.#scrollTo(offset);
  }

  /** Scrolls to a job's row, and says whether it is listed. @param {number} job */
  goTo(job) {
    const index = this.rows.findIndex((row) => row.job === job && !row.group);
    if (index !== NONE) this.#focus(index, this.height / 3);
    return index !== NONE;
  }

  draw() {
    const { view, run, rowHeight } = this;
    const width = this.element.clientWidth;
    const labelWidth = width * this.#styled('--label-share');
    this.scale = new Scale(view.from, view.to, labelWidth, width);
    new Painter(find('#axis', HTMLCanvasElement), AXIS_HEIGHT, this.scale, run).axis(0);
    const painter = new Painter(find('#bars', HTMLCanvasElement), this.height, this.scale, run);
    placeCursor(find('#stage .cursor'), this.scale, view.time);

    const first = Math.floor(this.offset / rowHeight);
    const top = first * rowHeight - this.offset;
    const shown = this.rows.slice(first, first + Math.ceil(this.height / rowHeight) + 1);
    // On a phone the bars have a strip of their own, under the labels.
    const band = labelWidth ? rowHeight : 20;
    if (labelWidth) painter.faults(0, this.height);
    shown.forEach((row, index) => {
      const middle = top + (index + 1) * rowHeight - band / 2;
      if (!labelWidth) painter.faults(middle - band / 2, band);
      painter.pauses(run.queueKey(row.job), middle - band / 2, band);
      if (row.group) this.#paintGroup(painter, row.group, middle, band - 8);
      else this.#paintJob(painter, row.job, middle, Math.min(band - 8, 16));
    });
    find('#rows').style.top = `${top}px`;
    const elements = shown.map((row, index) => this.#rowElement(row, first + index));
    update(find('#rows'), elements);
    this.element.setAttribute('aria-activedescendant', `row-${this.focused}`);
  }

  /** @param {Row} row @param {number} index */
  #rowElement(row, index) {
    const { run, order } = this;
    const depth = row.depth > MOST_INDENTS ? `level ${row.depth + 1} · ` : '';
    const measure = order ? `${clock(run[order][row.job])} ${MEASURES[order]} · ` : '';
    const twisty = row.open === undefined ? '' : row.open ? '▼' : '►';
    const label = make(
      'div',
      { className: 'label', style: `padding-left:${Math.min(row.depth, MOST_INDENTS) * INDENT}px` },
      make('span', { className: 'twisty', ariaHidden: 'true' }, twisty),
      rowLines(run, row, this.view.changeCount(), depth + measure),
    );
    const properties = {
      id: `row-${index}`,
      className: index === this.focused ? 'row focused' : 'row',
      role: 'treeitem',
      ariaLevel: row.depth + 1,
      ariaExpanded: row.open,
      ariaSelected: !row.group && row.job === this.view.chosen,
    };
    return make('div', properties, label);
  }

  /** @param {Painter} painter @param {number} job @param {number} middle @param {number} height */
  #paintJob(painter, job, middle, height) {
    const { run, scale } = this;
    const { time, state } = run.changes;
    const changes = run.changesOf(job);
    for (const change of changes) {
      if (state[change] >= COMPLETED || run.until(change) === time[change]) continue;
      const colour = run.tables.colours[state[change]];
      painter.bar(time[change], run.until(change), middle - height / 2, height, colour);
    }
    for (const step of run.path.get(job) ?? []) {
      painter.bar(step.start, step.end, middle + height / 2 + 1, 2, painter.ink);
    }
    const marks = new Map();
    for (const change of changes.filter((each) => scale.shows(time[each]))) {
      const end = state[change] >= COMPLETED ? run.tables.states[state[change]] : undefined;
      const kind = run.setback(change) ?? end;
      const x = Math.round(scale.x(time[change]));
      // A job that is removed as it finishes keeps the mark of how it finished.
      if (kind && !(kind === 'removed' && marks.has(x))) marks.set(x, kind);
    }
    for (const [x, kind] of marks) painter.mark(kind, x, middle);
  }

  /**
   * Draws a group's jobs and their descendants as one stacked chart.
   * @param {Painter} painter @param {number[]} group
   * @param {number} middle @param {number} height
   */
  #paintGroup(painter, group, middle, height) {
    const { run, scale } = this;
    const key = JSON.stringify(scale);
    let picture = this.groupPictures.get(group);
    if (picture?.key !== key) {
      const changes = picture?.changes ?? run.changesOfAll(run.subtrees(group));
      const columns = peaksOf(run, changes, scale, scale.width);
      picture = { key, changes, columns, marks: new Map() };
      for (const change of changes.filter((each) => run.changes.setback[each])) {
        const [kind, time] = [run.setback(change), run.changes.time[change]];
        const x = Math.round(scale.x(time) / 7) * 7;
        if (kind && scale.shows(time) && (kind === 'failed' || !picture.marks.has(x))) {
          picture.marks.set(x, kind);
        }
      }
      this.groupPictures.set(group, picture);
    }
    painter.stack(picture.columns, middle + height / 2, height);
    for (const [x, kind] of picture.marks) painter.mark(kind, x, middle - height / 2 + 1, 3);
  }

  /** @param {number} x @param {Element} target */
  #onTap(x, target) {
    const index = Number(target.closest('.row')?.id.replace('row-', ''));
    const row = this.rows[index];
    const isOnBars = !target.closest('.label') && x >= this.scale.left;
    if (row) this.focused = index;
    if (isOnBars) this.view.goToTime(this.scale.time(x));
    // On a narrow page, opening a story would scroll away from the cursor that was just placed.
    if (!row || (isOnBars && !this.on.isStoryBeside())) return;
    const isOnTwisty = target.closest('.twisty') && row.open !== undefined;
    if (isOnTwisty || (row.group && target.closest('.label'))) this.#toggle(row);
    else if (!row.group) this.on.choose(row.job);
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const { focused, rows } = this;
    const row = rows[focused];
    const page = Math.floor(this.height / this.rowHeight);
    const activate = () => (row.group ? this.#toggle(row) : this.on.choose(row.job));
    const parent = () => rows.findLastIndex((each, i) => i < focused && each.depth < row.depth);
    /** @type {Record<string, () => void>} */
    const keys = {
      ArrowDown: () => this.#focus(focused + 1),
      ArrowUp: () => this.#focus(focused - 1),
      PageDown: () => this.#focus(focused + page),
      PageUp: () => this.#focus(focused - page),
      Home: () => this.#focus(0),
      End: () => this.#focus(rows.length),
      ArrowRight: () =>
        row.open === false ? this.#toggle(row) : this.#focus(focused + +!!row.open),
      ArrowLeft: () => (row.open ? this.#toggle(row) : this.#focus(row.depth ? parent() : focused)),
      Enter: activate,
      ' ': activate,
    };
    if (!row || !keys[event.key] || event.altKey || event.metaKey) return;
    event.preventDefault();
    keys[event.key]();
  }

  /** @param {Row} row */
  #toggle(row) {
    row.open = !row.open;
    this.on.refold();
  }

  /**
   * Focuses a row. If it is out of view, scrolls it `inset` pixels past the edge.
   * @param {number} index
   */
  #focus(index, inset = 0) {
    this.focused = clamp(index, 0, this.rows.length - 1);
    const top = this.focused * this.rowHeight;
    const highest = top + this.rowHeight - this.height;
    if (this.offset > top) this.#scrollTo(top - inset);
    else this.#scrollTo(this.offset < highest ? highest + inset : this.offset);
  }

  /** @param {number} offset */
  #scrollTo(offset) {
    this.offset = clamp(offset, 0, this.#overflow());
    this.element.scrollTop = this.offset / this.#speed();
    this.scrolledTo = this.element.scrollTop;
    this.draw();
  }

  #onScroll() {
    if (this.element.scrollTop === this.scrolledTo) return;
    this.scrolledTo = this.element.scrollTop;
    this.offset = clamp(this.scrolledTo * this.#speed(), 0, this.#overflow());
    this.draw();
  }

  #overflow() {
    return Math.max(this.rows.length * this.rowHeight - this.height, 0);
  }

  #speed() {
    return Math.max(this.#overflow() / TALLEST_SPACER, 1);
  }

  /** @param {string} variable */
  #styled(variable) {
    return Number.parseFloat(getComputedStyle(this.element).getPropertyValue(variable));
  }
}
