// The whole run in a few lanes, with the span that the timeline shows marked on it.
import { clock, counted, find, make, swatch, thousands } from './dom.js';
import { watchGestures } from './gestures.js';
import { AXIS_HEIGHT, densityOf, Painter, placeCursor, Scale } from './paint.js';
import { ACTIVE, COMPLETED } from './run.js';

/** @import { View } from './view.js' */

const TITLE_HEIGHT = 20;
const LANE_HEIGHT = 38;
const MARKS_HEIGHT = 14;
const BAR_WIDTH = 4;
const FEWEST_FLOWS_FOR_A_LANE = 10;

export class Overview {
  /** @param {View} view */
  constructor(view) {
    this.view = view;
    this.run = view.run;
    this.element = find('#overview');
    this.scale = new Scale(0, view.whole, 0, 0);
    watchGestures(this.element, {
      tap: (x) => view.goToTime(this.scale.time(x)),
      drag: (x, _, start) =>
        view.show(
          Math.max(this.scale.time(Math.min(x, start)), 0),
          Math.min(this.scale.time(Math.max(x, start)), view.whole),
        ),
      zoom: (factor) => view.zoom(factor),
      scroll: (pixels) => view.pan(pixels / this.scale.width),
    });
    this.#writeLegend();
  }

  /** Paints the lanes, which change only with the page's width and colours. */
  paint() {
    const { run } = this;
    this.scale = new Scale(0, this.view.whole, 0, this.element.clientWidth);
    const hasFlows = run.tables.flows.length >= FEWEST_FLOWS_FOR_A_LANE;
    const lane = TITLE_HEIGHT + LANE_HEIGHT;
    const height = (hasFlows ? 3 : 2) * lane + MARKS_HEIGHT;
    const canvas = find('#overview canvas', HTMLCanvasElement);
    const painter = new Painter(canvas, height + AXIS_HEIGHT, this.scale, run);
    /** @type {string[]} */
    const titles = [];

    painter.stack(densityOf(run, run.all, this.scale), lane, LANE_HEIGHT);
    titles.push(`Unfinished jobs, up to ${thousands(run.mostUnfinished)}`);

    if (hasFlows) {
      const longest = this.#bins();
      for (const [addedAt, latency] of run.tables.flows) {
        const bin = this.#binOf(addedAt);
        longest[bin] = Math.max(longest[bin], latency);
      }
      const most = this.#bars(painter, longest, 2 * lane, ACTIVE);
      titles.push(`Slowest flow by time of arrival, up to ${clock(most)}`);
    }

    const completions = this.#bins();
    const marks = new Map(['retried', 'stalled', 'failed'].map((kind) => [kind, new Set()]));
    run.changes.time.forEach((time, change) => {
      if (run.changes.state[change] === COMPLETED) completions[this.#binOf(time)]++;
      else marks.get(run.setback(change) ?? '')?.add(Math.round(this.scale.x(time) / 3) * 3);
    });
    const total = completions.reduce((sum, count) => sum + count, 0);
    this.#bars(painter, completions, height - MARKS_HEIGHT, COMPLETED);
    titles.push(counted(total, 'completion'));
    for (const [kind, places] of marks) {
      // Retries that are everywhere would only hide the failures.
      if (kind === 'retried' && places.size > this.scale.width / 12) continue;
      for (const x of places) painter.mark(kind, x, height - MARKS_HEIGHT / 2, 3.5);
    }

    painter.faults(0, height);
    painter.axis(height);
    titles.forEach((title, index) => {
      const { pen } = painter;
      pen.fillStyle = painter.paper;
      pen.fillRect(this.scale.left, index * lane + 5, pen.measureText(title).width + 4, 14);
      pen.fillStyle = painter.quiet;
      pen.fillText(title, this.scale.left, index * lane + 16);
    });
    canvas.ariaLabel = titles.join('. ');
  }

  draw() {
    const { view, scale } = this;
    const frame = find('#window');
    frame.hidden = view.to - view.from >= view.whole;
    frame.style.left = `${scale.x(view.from)}px`;
    frame.style.width = `${scale.x(view.to) - scale.x(view.from)}px`;
    placeCursor(find('#overview .cursor'), scale, view.time);
  }

  #bins() {
    return new Float64Array(Math.floor(this.scale.width / BAR_WIDTH) + 1);
  }

  /** @param {number} time */
  #binOf(time) {
    return Math.floor(
      Math.min(this.scale.x(time) - this.scale.left, this.scale.width - 1) / BAR_WIDTH,
    );
  }

  /**
   * Draws a bar for each bin in the colour of a state, and returns the largest value.
   * @param {Painter} painter @param {Float64Array} values @param {number} bottom
   * @param {number} state
   */
  #bars({ pen }, values, bottom, state) {
    const most = Math.max(...values);
    pen.fillStyle = this.run.tables.colours[state];
    values.forEach((value, bin) => {
      const rise = value && Math.max((value / most) * LANE_HEIGHT, 1);
      pen.fillRect(this.scale.left + bin * BAR_WIDTH, bottom - rise, BAR_WIDTH - 1, rise);
    });
    return most;
  }

  #writeLegend() {
    const { states, colours, faults, path } = this.run.tables;
    const had = (/** @type {string} */ word) =>
      this.run.jobs.setbacks.some((bits) => bits & this.run.tables.setbacks[word]);
    const symbols = [
      had('retried') && '▽ retried',
      had('stalled') && '◇ stalled',
      faults.some((fault) => !fault.quiet) && '┊ fault',
      faults.some((fault) => fault.quiet) && '╵ worker started or stopped',
      path.length > 0 && '▁ critical path',
    ];
    const used = [...new Set(this.run.changes.state)].sort();
    find('#legend').append(
      ...used.map((state) => make('span', {}, swatch(colours[state]), states[state])),
      ...symbols.flatMap((symbol) => (symbol ? [make('span', {}, symbol)] : [])),
    );
  }
}
