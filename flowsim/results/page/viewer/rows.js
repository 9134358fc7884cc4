// Decides which rows the timeline lists: the folded tree, or the jobs that match a filter.
import { COMPLETED, NONE, REMOVED } from './run.js';

/** @import { RunIndex } from './run.js' */

/**
 * @typedef {object} Row One job, or a group of similar siblings.
 * @property {number} job for a group, its first job
 * @property {number} depth
 * @property {number[]} [group]
 * @property {boolean} [open] absent if there is nothing to open
 * @typedef {object} Filter
 * @property {string} text
 * @property {string} state a state or a setback
 * @property {string} queue
 * @property {'' | 'ran' | 'waited' | 'took'} order
 * @property {number[]} [among]
 * @property {number[]} [span] two times, between which a job was unfinished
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

export class JobSearch {
  /** @param {RunIndex} run */
  constructor(run) {
    this.run = run;
    this.ids = run.ids.map((id) => id.toLowerCase());
    this.texts = run.texts.map((text) => text.toLowerCase());
    /** @type {Row[]} */
    this.flatRows = run.all.map((job) => ({ job, depth: 0 }));
    /** @type {Map<string, number[]>} */
    this.orders = new Map([['', run.all]]);
    /** @type {[job: number, text: number][]} */
    this.errors = run.tables.notes.map((note) => [note.job, note.error ?? 0]);
    run.changes.reason.forEach((reason, change) => {
      if (reason) this.errors.push([run.changes.job[change], reason]);
    });
    const queues = Map.groupBy(
      run.all,
      (job) => run.jobs.prefix[job] * 2 ** 26 + run.jobs.queue[job],
    );
    this.queues = new Map([...queues.values()].map((jobs) => [run.queueLabel(jobs[0]), jobs]));
  }

  /** @param {Filter} filter */
  rows({ text, state, queue, order, among, span }) {
    let jobs = this.#sorted(order);
    for (const allowed of [among, this.queues.get(queue)]) {
      if (!allowed) continue;
      const isAllowed = new Uint8Array(this.ids.length);
      for (const job of allowed) isAllowed[job] = 1;
      jobs = jobs.filter((job) => isAllowed[job]);
    }
    const { run } = this;
    if (span)
      jobs = jobs.filter((job) => run.addedAt(job) <= span[1] && run.endedAt[job] >= span[0]);
    if (state) jobs = jobs.filter(this.inState(state));
    if (text) jobs = jobs.filter(this.#containing(text.toLowerCase()));
    return jobs.map((job) => this.flatRows[job]);
  }

  /** A test for jobs that ended in a state, or ever had a setback. @param {string} word */
  inState(word) {
    const { run } = this;
    const state = run.tables.states.indexOf(word);
    const bit = state === NONE ? run.tables.setbacks[word] : 0;
    return (/** @type {number} */ job) =>
      bit
        ? run.jobs.setbacks[job] & bit
        : run.ending[job] === state || run.stateAfter(job) === state;
  }

  /** @param {string} text */
  #containing(text) {
    const matches = this.texts.map((each) => each.includes(text));
    const byError = new Uint8Array(this.ids.length);
    for (const [job, error] of this.errors) if (matches[error]) byError[job] = 1;
    const names = this.run.jobs.name;
    return (/** @type {number} */ job) =>
      matches[names[job]] || byError[job] || this.ids[job].includes(text);
  }

  /** @param {Filter['order']} order */
  #sorted(order) {
    const measure = this.run[order || 'took'];
    const jobs = this.orders.get(order) ?? this.run.all.toSorted((a, b) => measure[b] - measure[a]);
    this.orders.set(order, jobs);
    return jobs;
  }
}
