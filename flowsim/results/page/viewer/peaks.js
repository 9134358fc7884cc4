// Counts unfinished jobs over time. Each column of a chart shows its highest moment, since a mean
// would flatten a short burst to nothing.
import { COMPLETED, NONE, PRIORITIZED, WAITING } from './run.js';

/** @import { RunIndex } from './run.js' */

/** @typedef {{time: number, counts: number[], total: number}} Column `counts` is by state. */

/** @param {number[]} counts */
function sumOf(counts) {
  return counts.reduce((sum, count) => sum + count, 0);
}

/** How many jobs are ready to start. @param {number[]} counts */
export function backlogOf(counts) {
  return counts[WAITING] + counts[PRIORITIZED];
}

/**
 * Splits a span into columns, and finds in each the first moment at which `measure` is greatest.
 * Jobs are counted once all that happens in a millisecond has happened, as at the cursor.
 * @param {RunIndex} run @param {Int32Array} changes in order
 * @param {{from: number, to: number}} span @param {number} columnCount
 * @returns {Column[]}
 */
export function peaksOf(run, changes, { from, to }, columnCount, measure = sumOf) {
  const { time, state } = run.changes;
  const counts = Array(COMPLETED).fill(0);
  let next = 0;
  const advanceTo = (/** @type {number} */ moment) => {
    for (; time[changes[next]] <= moment; next++) {
      const [before, after] = [run.before[changes[next]], state[changes[next]]];
      if (before !== NONE && before < COMPLETED) counts[before]--;
      if (after < COMPLETED) counts[after]++;
    }
  };
  const snapshot = (/** @type {number} */ moment) => ({
    time: moment,
    counts: [...counts],
    total: sumOf(counts),
  });
  const edge = (/** @type {number} */ column) => from + ((to - from) * column) / columnCount;
  return Array.from({ length: columnCount }, (_, column) => {
    advanceTo(edge(column));
    let peak = snapshot(Math.floor(edge(column)));
    const end = column === columnCount - 1 ? Math.floor(to) + 1 : edge(column + 1);
    while (time[changes[next]] < end) {
      const moment = time[changes[next]];
      advanceTo(moment);
      if (measure(counts) > measure(peak.counts)) peak = snapshot(moment);
    }
    return peak;
  });
}

/**
 * The first column with the greatest measure.
 * @param {Column[]} columns @param {(column: Column) => number} measure
 */
export function highest(columns, measure) {
  return columns.reduce((best, column) => (measure(column) > measure(best) ? column : best));
}
