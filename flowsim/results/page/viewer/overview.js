// The whole run in a few lanes, with the span that the timeline shows marked on it.
import { clamp, clock, counted, find, linkButton, make, swatch, thousands } from './dom.js';
import { watchGestures } from './gestures.js';
import { tallyText } from './labels.js';
import { AXIS_HEIGHT, PAUSE_COLOUR, Painter, placeCursor, Scale } from './paint.js';
import { backlogOf, highest, peaksOf } from './peaks.js';
import { ACTIVE, COMPLETED } from './run.js';
import { READY } from './search.js';

/**
 * @import { Column } from './peaks.js'
 * @import { View } from './view.js'
 */

const TITLE_HEIGHT = 20;
const LANE_HEIGHT = 38;
const MARKED = ['retried', 'stalled', 'rolled back', 'lost', 'failed']; // the last is on top
const MARKS_HEIGHT = 14;
const BAR_WIDTH = 4;
const FEWEST_FLOWS_FOR_A_LANE = 10;

export class Overview {
  /**
   * @param {View} view
   * @param {(state: string, time: number) => void} listAt lists the jobs in a state at a time
   */
  constructor(view, listAt) {
    this.listAt = listAt;
    /** @type {number[] | undefined} The jobs of the one queue that is shown, if one is chosen. */
    this.queue = undefined;
    /** What each column of the lanes shows. */
    this.unfinished = /** @type {Column[]} */ ([]);
    this.slowest = this.completions = new Float64Array();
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
    this.element.addEventListener('pointermove', (event) => this.#readOut(event));
    this.element.addEventListener('pointerleave', () => {
      find('#readout').hidden = true;
    });
    this.#writeLegend();
  }

  /** Paints the lanes, which change only with the queue and with the page's width and colours. */
  paint() {
    const { run, queue } = this;
    this.scale = new Scale(0, this.view.whole, 0, this.element.clientWidth);
    const changes = run.changesOfAll(queue ?? run.all);
    const key = queue && run.queueKey(queue[0]);
    const flows = run.tables.flows.filter(([, , root]) => !key || run.queueKey(root) === key);
    const hasFlows = flows.length >= FEWEST_FLOWS_FOR_A_LANE;
    const lane = TITLE_HEIGHT + LANE_HEIGHT;
    const height = (hasFlows ? 3 : 2) * lane + MARKS_HEIGHT;
    const canvas = find('#overview canvas', HTMLCanvasElement);
    const painter = new Painter(canvas, height + AXIS_HEIGHT, this.scale, run);
    painter.pauses(key, 0, height);

    this.unfinished = peaksOf(run, changes, this.scale, this.#columnCount());
    painter.stack(this.unfinished, lane, LANE_HEIGHT);
    const peak = highest(this.unfinished, (column) => column.total);
    const where = queue ? ` in ${run.queueLabel(queue[0])}` : '';
    const titles = [
      `Unfinished jobs${where}, up to ${thousands(peak.total)} at ${clock(peak.time)}`,
    ];
    this.#writeBacklog(changes);

    this.slowest = new Float64Array(this.#columnCount());
    if (hasFlows) {
      for (const [addedAt, latency] of flows) {
        const column = this.#columnOf(addedAt);
        this.slowest[column] = Math.max(this.slowest[column], latency);
      }
      const most = this.#bars(painter, this.slowest, 2 * lane, ACTIVE);
      titles.push(`Slowest flow by time of arrival, up to ${clock(most)}`);
    }

    this.completions = new Float64Array(this.#columnCount());
    const marks = new Map(MARKED.map((kind) => [kind, new Set()]));
    for (const change of changes) {
      const time = run.changes.time[change];
      if (run.changes.state[change] === COMPLETED) this.completions[this.#columnOf(time)]++;
      else marks.get(run.setback(change) ?? '')?.add(Math.round(this.scale.x(time) / 3) * 3);
    }
    const total = this.completions.reduce((sum, count) => sum + count, 0);
    this.#bars(painter, this.completions, height - MARKS_HEIGHT, COMPLETED);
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

  #columnCount() {
    return Math.ceil(this.scale.width / BAR_WIDTH);
  }

  /** @param {number} time */
  #columnOf(time) {
    const count = this.#columnCount();
    return clamp(Math.floor((time / this.view.whole) * count), 0, count - 1);
  }

  /**
   * Says when the most jobs were ready to start, with a link to list them.
   * @param {Int32Array} changes
   */
  #writeBacklog(changes) {
    const [peak] = peaksOf(this.run, changes, this.scale, 1, backlogOf);
    const size = backlogOf(peak.counts);
    const text = `${counted(size, 'job')} at ${clock(peak.time)}`;
    const link = linkButton(text, () => this.listAt(READY, peak.time));
    find('#peaks').replaceChildren(...(size ? ['Longest backlog: ', link] : []));
  }

  /** Shows the values of the column under the pointer. @param {PointerEvent} event */
  #readOut(event) {
    const x = event.clientX - this.element.getBoundingClientRect().left;
    const column = this.#columnOf(this.scale.time(x));
    const { time, counts } = this.unfinished[column];
    const tally = counts.map((jobs, state) => ({ state, jobs })).filter(({ jobs }) => jobs);
    const parts = [`${clock(time)}: ${tallyText(this.run, tally) || 'no unfinished job'}`];
    if (this.slowest[column]) parts.push(`slowest flow ${clock(this.slowest[column])}`);
    parts.push(`${counted(this.completions[column], 'completion')} in this bar`);
    const readout = Object.assign(find('#readout'), {
      hidden: false,
      textContent: parts.join(' · '),
    });
    readout.style.left = '0'; // so that it is measured with room to spare
    readout.style.left = `${clamp(x, 0, this.element.clientWidth - readout.offsetWidth - 1)}px`;
  }

  /**
   * Draws a bar for each column in the colour of a state, and returns the largest value.
   * @param {Painter} painter @param {Float64Array} values @param {number} bottom
   * @param {number} state
   */
  #bars({ pen }, values, bottom, state) {
    const most = Math.max(...values);
    pen.fillStyle = this.run.tables.colours[state];
    const width = this.scale.width / values.length;
    values.forEach((value, column) => {
      const rise = value && Math.max((value / most) * LANE_HEIGHT, 1);
      pen.fillRect(this.scale.left + column * width, bottom - rise, width - 1, rise);
    });
    return most;
  }

  #writeLegend() {
    const { states, colours, faults, pauses, path } = this.run.tables;
    const had = (/** @type {string} */ word) =>
      this.run.jobs.setbacks.some((bits) => bits & this.run.tables.setbacks[word]);
    const symbols = [
      had('retried') && '▽ retried',
      had('stalled') && '◇ stalled',
      had('rolled back') && '◁ rolled back',
      had('lost') && '△ lost',
      faults.some((fault) => !fault.quiet) && '┊ fault',
      faults.some((fault) => fault.quiet) && '╵ worker started or stopped',
      path.length > 0 && '▁ critical path',
    ];
    const used = [...new Set(this.run.changes.state)].sort();
    find('#legend').append(
      ...used.map((state) => make('span', {}, swatch(colours[state]), states[state])),
      ...(pauses.length ? [make('span', {}, swatch(PAUSE_COLOUR), 'queue paused')] : []),
      ...symbols.flatMap((symbol) => (symbol ? [make('span', {}, symbol)] : [])),
    );
  }
}
