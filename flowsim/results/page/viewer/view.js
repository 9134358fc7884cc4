// What the reader is looking at: a span of time, a cursor, and perhaps one job.
import { bisect, clamp } from './dom.js';
import { NONE } from './run.js';

/** @import { RunIndex } from './run.js' */

const SHORTEST_SPAN = 1;

export class View {
  /** @param {RunIndex} run @param {() => void} redraw */
  constructor(run, redraw) {
    this.run = run;
    this.redraw = redraw;
    this.whole = Math.max(run.tables.endTime, SHORTEST_SPAN);
    this.from = 0;
    this.to = this.whole;
    this.chosen = NONE;

    // An act is a fault or a call. The cursor steps through events, which are the acts and the
    // changes of state in one order.
    const placed = [...run.tables.faults, ...run.tables.calls]
      .map((act) => ({ act, changes: run.changesBeforeAct(act) }))
      .sort((a, b) => a.act.time - b.act.time || a.changes - b.changes);
    this.acts = placed.map(({ act }) => act);
    this.actPlaces = placed.map(({ changes }, index) => changes + index);
    this.eventCount = run.next.length + this.acts.length;
    /** How many events have happened at the cursor. */
    this.step = this.eventCount;
    this.time = run.tables.endTime;
  }

  /** How many of the first `step` events are changes. */
  changeCount(step = this.step) {
    return step - bisect(this.acts.length, (index) => this.actPlaces[index] >= step);
  }

  /** The last of the first `step` events: an act, or the index of a change. */
  event(step = this.step) {
    const changes = this.changeCount(step);
    const act = step - changes - 1;
    return this.actPlaces[act] === step - 1 ? this.acts[act] : changes - 1;
  }

  /** @param {number} step */
  timeOf(step) {
    const event = this.event(step);
    return typeof event === 'number' ? (this.run.changes.time[event] ?? 0) : event.time;
  }

  /** @param {number} step */
  goToStep(step) {
    this.step = clamp(step, 0, this.eventCount);
    this.time = this.timeOf(this.step);
    this.#followCursor();
  }

  /** Puts the cursor after all that happened up to a time. @param {number} time */
  goToTime(time) {
    this.time = clamp(Math.round(time), 0, this.run.tables.endTime);
    this.step = bisect(this.eventCount, (index) => this.timeOf(index + 1) > this.time);
    this.#followCursor();
  }

  #followCursor() {
    const half = (this.to - this.from) / 2;
    if (this.time < this.from || this.time > this.to) this.show(this.time - half, this.time + half);
    else this.redraw();
  }

  /** @param {number} from @param {number} to */
  show(from, to) {
    const length = clamp(to - from, SHORTEST_SPAN, this.whole);
    this.from = clamp(from, 0, this.whole - length);
    this.to = this.from + length;
    this.redraw();
  }

  /** A factor above 1 zooms in. The time `fixed` stays where it is. @param {number} factor */
  zoom(factor, fixed = this.#focus()) {
    const scale = Math.max(1 / factor, SHORTEST_SPAN / (this.to - this.from));
    this.show(fixed - (fixed - this.from) * scale, fixed + (this.to - fixed) * scale);
  }

  #focus() {
    const isInside = this.from < this.time && this.time < this.to;
    return isInside ? this.time : (this.from + this.to) / 2;
  }

  /** @param {number} share of the span that is shown */
  pan(share) {
    const shift = share * (this.to - this.from);
    this.show(this.from + shift, this.to + shift);
  }

  /** Zooms to the time in which these jobs were unfinished. @param {number[]} jobs */
  fit(jobs, bringsCursor = true) {
    let [from, to] = [Infinity, 0];
    for (const job of jobs) {
      from = Math.min(from, this.run.addedAt(job));
      to = Math.max(to, this.run.endedAt[job]);
    }
    const margin = Math.max((to - from) * 0.03, SHORTEST_SPAN);
    this.show(from - margin, to + margin);
    if (bringsCursor && (this.time < this.from || this.time > this.to)) this.goToTime(to);
  }
}
