// Drawing that the overview and the timeline share.
import { clock } from './dom.js';
import { COMPLETED, FAILED } from './run.js';

/**
 * @import { Column } from './peaks.js'
 * @import { RunIndex } from './run.js'
 */

export const AXIS_HEIGHT = 22;
export const PAUSE_COLOUR = '#9467bd44';
const MARGIN = 8;
// The steps between ticks, in milliseconds. Longer ones are whole days.
const TICK_STEPS = [
  ...[1, 2, 5, 10, 20, 50, 100, 200, 500],
  ...[1000, 60_000].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((count) => count * unit)),
  ...[1, 2, 3, 6, 12].map((hours) => hours * 3_600_000),
  ...[1, 10, 100, 1000, 10_000].flatMap((days) => [1, 2, 5].map((n) => n * days * 86_400_000)),
];

/** Maps the times from `from` to `to` onto `width` pixels that start at `left`. */
export class Scale {
  /** @param {number} from @param {number} to @param {number} left @param {number} right */
  constructor(from, to, left, right) {
    this.from = from;
    this.to = to;
    this.left = Math.round(left) + MARGIN;
    this.width = Math.max(Math.round(right) - MARGIN - this.left, 1);
  }

  /** @param {number} time */
  x(time) {
    return this.left + ((time - this.from) / (this.to - this.from)) * this.width;
  }

  /** @param {number} x */
  time(x) {
    return this.from + ((x - this.left) / this.width) * (this.to - this.from);
  }

  /** @param {number} time */
  shows(time) {
    return this.from <= time && time <= this.to;
  }
}

/** A canvas that has been cleared and sized, in CSS pixels. */
export class Painter {
  /**
   * @param {HTMLCanvasElement} canvas
   * @param {number} height
   * @param {Scale} scale
   * @param {RunIndex} run
   */
  constructor(canvas, height, scale, run) {
    canvas.style.height = `${height}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    this.pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext('2d'));
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = '12px system-ui, sans-serif';
    this.scale = scale;
    this.run = run;
    const style = getComputedStyle(canvas);
    this.paper = style.getPropertyValue('--paper');
    this.ink = style.getPropertyValue('--ink');
    this.quiet = style.getPropertyValue('--quiet');
  }

  /**
   * A bar between two times, cut to the view and at least a pixel wide.
   * @param {number} start @param {number} end @param {number} top @param {number} height
   * @param {string} colour
   */
  bar(start, end, top, height, colour) {
    const { scale, pen } = this;
    if (end < scale.from || start > scale.to) return;
    const left = scale.x(Math.max(start, scale.from));
    pen.fillStyle = colour;
    pen.fillRect(left, top, Math.max(scale.x(Math.min(end, scale.to)) - left, 1), height);
  }

  /** @param {string} kind @param {number} x @param {number} y */
  mark(kind, x, y, size = 4.5) {
    const { pen } = this;
    const { colours, states } = this.run.tables;
    pen.beginPath();
    const corner = (/** @type {number} */ right, /** @type {number} */ down) =>
      pen.lineTo(x + right * size, y + down * size);
    if (kind === 'failed') {
      for (const side of [1, -1]) {
        pen.moveTo(x - size, y - side * size);
        corner(1, side);
      }
    } else if (kind === 'completed') pen.arc(x, y, size - 0.5, 0, 2 * Math.PI);
    else for (const [right, down] of OUTLINES[kind]) corner(right, down);
    if (kind !== 'failed') pen.closePath();
    const colour = colours[states.indexOf(kind)];
    pen.fillStyle = colour ?? this.paper;
    pen.fill();
    pen.strokeStyle = kind === 'failed' ? colours[FAILED] : colour ? this.paper : this.ink;
    pen.lineWidth = kind === 'failed' ? 2.5 : 1;
    pen.stroke();
  }

  /**
   * Stacks the counts of the unfinished states in each column. The tallest fills the height.
   * @param {Column[]} columns @param {number} bottom @param {number} height
   */
  stack(columns, bottom, height) {
    const { pen, scale } = this;
    const most = Math.max(...columns.map((column) => column.total));
    const floors = columns.map(() => bottom);
    const width = scale.width / columns.length;
    for (let state = COMPLETED - 1; state >= 0; state--) {
      pen.beginPath();
      columns.forEach(({ counts, total }, index) => {
        if (!counts[state]) return;
        const rise = (counts[state] / total) * Math.max((total / most) * height, 1);
        floors[index] -= rise;
        pen.rect(scale.left + index * width, floors[index], width, rise);
      });
      pen.fillStyle = this.run.tables.colours[state];
      pen.fill();
    }
  }

  /**
   * Shades the times in which a queue, or else any queue, was paused.
   * @param {string | undefined} queueKey @param {number} top @param {number} height
   */
  pauses(queueKey, top, height) {
    const { pauses, endTime } = this.run.tables;
    for (const { queue_key, start, end } of pauses) {
      if ((queueKey ?? queue_key) !== queue_key) continue;
      this.bar(start, end ?? endTime, top, height, PAUSE_COLOUR);
    }
  }

  /** Draws faults as dashed lines, shaded while they last, and routine ones as short ticks. */
  faults(/** @type {number} */ top, /** @type {number} */ height) {
    const { pen, scale } = this;
    const drawn = new Set();
    for (const { time, until, quiet } of this.run.tables.faults) {
      if (until !== null) this.bar(time, until, top, height, '#8888882e');
      const x = Math.round(scale.x(time));
      if (!scale.shows(time) || drawn.has(quiet ? -x : x)) continue;
      drawn.add(quiet ? -x : x);
      pen.fillStyle = quiet ? this.quiet : this.ink;
      for (let y = 0; y < (quiet ? 1 : height); y += 7) pen.fillRect(x, top + y, 1, 4);
    }
  }

  /** Labels the times, as closely as the labels fit. @param {number} top */
  axis(top) {
    const { pen, scale } = this;
    const ticksOf = (/** @type {number} */ step) => {
      const first = Math.ceil(scale.from / step);
      const length = Math.floor(scale.to / step) - first + 1;
      return Array.from({ length }, (_, index) => (first + index) * step);
    };
    const widthOf = (/** @type {number} */ time) => pen.measureText(clock(time)).width;
    const step = TICK_STEPS.find((step) => {
      const room = scale.x(scale.from + step) - scale.left;
      return room > 60 && ticksOf(step).every((time) => widthOf(time) + 16 < room);
    });
    pen.fillStyle = this.quiet;
    for (const time of step ? ticksOf(step) : []) {
      const x = Math.round(scale.x(time));
      const fits = x + 4 + widthOf(time) <= scale.left + scale.width + MARGIN;
      pen.fillRect(x, top + 4, 1, AXIS_HEIGHT - 6);
      if (fits) pen.fillText(clock(time), x + 4, top + 16);
    }
  }
}

/** @type {Record<string, number[][]>} The corners of each mark that is a polygon. */
// biome-ignore format: one shape a line
const OUTLINES = {
  retried: [[-1, -1], [1, -1], [0, 1]],
  stalled: [[0, -1.1], [1.1, 0], [0, 1.1], [-1.1, 0]],
  'rolled back': [[1, -1], [1, 1], [-1, 0]],
  lost: [[-1, 1], [1, 1], [0, -1]],
  removed: [[-0.7, -0.7], [0.7, -0.7], [0.7, 0.7], [-0.7, 0.7]],
};

/**
 * Puts a cursor line at a time.
 * @param {HTMLElement} line @param {Scale} scale @param {number} time
 */
export function placeCursor(line, scale, time) {
  line.hidden = !scale.shows(time);
  line.style.left = `${scale.x(time)}px`;
}
