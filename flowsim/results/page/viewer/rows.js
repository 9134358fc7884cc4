// The rows that the timeline lists when no filter is set: the tree, with similar siblings folded.
import { COMPLETED, NONE, REMOVED } from './run.js';

/** @import { RunIndex } from './run.js' */

/**
 * @typedef {object} Row One job, or a group of similar siblings.
 * @property {number} job for a group, its first job
 * @property {number} depth
 * @property {number[]} [group]
 * @property {boolean} [open] absent if there is nothing to open
 */

const MOST_UNFOLDED_SIBLINGS = 20;
const SMALLEST_GROUP = 6;

export class FoldedTree {
  /** @param {RunIndex} run */
  constructor(run) {
    this.run = run;
    /** @type {Map<number, Row[]>} The rows directly under each job. */
    this.levels = new Map();
    /** @type {Map<Row, Row[]>} The rows in each group that has been opened. */
    this.members = new Map();
  }

  /** The rows that are not inside a closed one, from top to bottom. */
  rows() {
    const rows = [];
    const stack = this.#level(NONE, 0).toReversed();
    for (let row = stack.pop(); row; row = stack.pop()) {
      rows.push(row);
      const below = row.open ? this.#below(row) : [];
      for (let index = below.length - 1; index >= 0; index--) stack.push(below[index]);
    }
    return rows;
  }

  /** Opens the ancestors and groups that hide a job's row. @param {number} job */
  reveal(job) {
    let level = this.#level(NONE, 0);
    for (const each of this.run.lineage(job)) {
      const group = level.find((row) => row.group?.includes(each));
      if (group) group.open = true;
      const row = (group ? this.#below(group) : level).find((row) => row.job === each);
      if (!row || each === job) return;
      row.open = true;
      level = this.#below(row);
    }
  }

  /** @param {Row} row */
  #below(row) {
    if (!row.group) return this.#level(row.job, row.depth + 1);
    const rows = this.members.get(row) ?? row.group.map((job) => this.#row(job, row.depth + 1));
    this.members.set(row, rows);
    return rows;
  }

  /** @param {number} parent @param {number} depth */
  #level(parent, depth) {
    const rows = this.levels.get(parent) ?? this.#folded(this.run.children(parent), depth);
    this.levels.set(parent, rows);
    return rows;
  }

  /** @param {number[]} siblings @param {number} depth @returns {Row[]} */
  #folded(siblings, depth) {
    const opened = (/** @type {number} */ job) => this.#row(job, depth, true);
    if (siblings.length <= MOST_UNFOLDED_SIBLINGS) return siblings.map(opened);
    const { jobs, ending } = this.run;
    const isFine = (/** @type {number} */ job) => [COMPLETED, REMOVED].includes(ending[job]);
    const dullness = (/** @type {number} */ job) => 2 * +isFine(job) + +!jobs.setbacks[job];
    return [...Map.groupBy(siblings, (job) => jobs.kind[job]).values()]
      .sort((a, b) => dullness(a[0]) - dullness(b[0]))
      .flatMap((group) =>
        group.length < SMALLEST_GROUP
          ? group.map(opened)
          : { job: group[0], depth, group, open: false },
      );
  }

  /** @param {number} job @param {number} depth @returns {Row} */
  #row(job, depth, open = false) {
    return { job, depth, open: this.run.family.has(job) ? open : undefined };
  }
}
