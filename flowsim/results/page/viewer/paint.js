// Drawing that the overview and the timeline share.
import { clamp, clock } from './dom.js';
import { COMPLETED, FAILED, NONE } from './run.js';

/** @import { RunIndex } from './run.js' */

export const AXIS_HEIGHT = 22;
export const MARGIN = 8;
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
  /** @param {HTMLCanvasElement} canvas @param {number} height @param {Scale} scale @param {RunIndex} run */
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
   * Stacks the states of a `density`, so that its peak fills the height.
   * @param {Density} density @param {number} bottom @param {number} height
   */
  stack({ layers, peak }, bottom, height) {
    const floors = new Float64Array(this.scale.width).fill(bottom);
    for (let state = layers.length - 1; state >= 0; state--) {
      this.pen.beginPath();
      layers[state].forEach((mean, pixel) => {
        if (mean < 1e-9) return;
        const rise = (mean / peak) * height;
        floors[pixel] -= rise;
        this.pen.rect(this.scale.left + pixel, floors[pixel], 1, rise);
      });
      this.pen.fillStyle = this.run.tables.colours[state];
      this.pen.fill();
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
  removed: [[-0.7, -0.7], [0.7, -0.7], [0.7, 0.7], [-0.7, 0.7]],
};

/** @typedef {{layers: Float64Array[], peak: number}} Density */

/**
 * For each unfinished state, the mean number of the jobs that are in it at each pixel.
 * @param {RunIndex} run @param {number[]} jobs @param {Scale} scale @returns {Density}
 */
export function densityOf(run, jobs, scale) {
  const { from, width } = scale;
  const perMillisecond = width / (scale.to - from);
  // Each layer first holds how much the mean changes at each pixel, and is then summed.
  const layers = Array.from({ length: COMPLETED }, () => new Float64Array(width + 2));
  /** @param {Float64Array} layer @param {number} time @param {number} sign */
  const add = (layer, time, sign) => {
    const x = clamp((time - from) * perMillisecond, 0, width);
    const pixel = Math.floor(x);
    layer[pixel] += sign * (1 - (x - pixel));
    layer[pixel + 1] += sign * (x - pixel);
  };
  const { state, time } = run.changes;
  for (const job of jobs) {
    if (run.endedAt[job] < from || run.addedAt(job) > scale.to) continue;
    for (let change = run.first[job]; change !== NONE; change = run.next[change]) {
      if (state[change] >= COMPLETED) continue;
      add(layers[state[change]], time[change], 1);
      add(layers[state[change]], run.until(change), -1);
    }
  }
  let peak = 0;
  for (let pixel = 0; pixel < width; pixel++) {
    let total = 0;
    for (const layer of layers) {
      if (pixel) layer[pixel] += layer[pixel - 1];
      total += layer[pixel];
    }
    peak = Math.max(peak, total);
  }
  return { layers: layers.map((layer) => layer.subarray(0, width)), peak };
}

/** Puts a cursor line at a time. @param {HTMLElement} line @param {Scale} scale @param {number} time */
export function placeCursor(line, scale, time) {
  line.hidden = !scale.shows(time);
  line.style.left = `${scale.x(time)}px`;
}
