// Finds the jobs that fit the filters, or that a link names.
import { FAILED, NONE, PRIORITIZED, REMOVED, WAITING } from './run.js';

/**
 * @import { Row } from './rows.js'
 * @import { RunIndex } from './run.js'
 */

/**
 * @typedef {object} Filter
 * @property {string} text
 * @property {string} state one of `stateWords`
 * @property {string} queue
 * @property {'' | 'ran' | 'waited' | 'took'} order
 * @property {number[]} [among]
 * @property {number[]} [span] two times, between which a job was unfinished
 */

export const READY = 'waiting or prioritized';
export const FAILED_AND_REMOVED = 'failed, then removed';

/**
 * A test for the jobs that are in a state, or have had a setback, after `changeCount` changes.
 * @param {RunIndex} run @param {string} word @param {number} changeCount
 * @returns {(job: number) => boolean}
 */
export function inState(run, word, changeCount) {
  const stateOf = (/** @type {number} */ job) => run.stateAfter(job, changeCount);
  if (word === READY) return (job) => [WAITING, PRIORITIZED].includes(stateOf(job));
  if (word === FAILED_AND_REMOVED) {
    return (job) =>
      stateOf(job) === REMOVED && run.before[run.changeAfter(job, changeCount)] === FAILED;
  }
  const state = run.tables.states.indexOf(word);
  if (state === NONE) return (job) => run.firstSetback(job, word) < changeCount;
  return (job) => stateOf(job) === state;
}

/** The words for `inState` that fit some job at some time. @param {RunIndex} run */
export function stateWords(run) {
  const { states } = run.tables;
  const used = new Set(run.changes.state);
  const words = states.filter((_, state) => used.has(state));
  if (used.has(PRIORITIZED)) words.push(READY);
  const wasFailed = (/** @type {number} */ change) => run.before[change] === FAILED;
  if (run.changes.state.some((state, change) => state === REMOVED && wasFailed(change))) {
    words.push(FAILED_AND_REMOVED);
  }
  const setbacks = [...new Set(run.changes.setback)].map((bit) => run.setbackNames.get(bit));
  const others = Object.keys(run.tables.setbacks).filter((word) => !states.includes(word));
  return [...words, ...others.filter((word) => setbacks.includes(word))];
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
      // The reason of a stall is no error, and the filter by state finds those.
      const isError = reason && run.setback(change) !== 'stalled';
      if (isError) this.errors.push([run.changes.job[change], reason]);
    });
    const { prefix, queue } = run.jobs;
    const queues = Map.groupBy(run.all, (job) => prefix[job] * 2 ** 26 + queue[job]);
    this.queues = new Map([...queues.values()].map((jobs) => [run.queueLabel(jobs[0]), jobs]));
  }

  /** @param {Filter} filter @param {number} changeCount how many changes precede the cursor */
  rows({ text, state, queue, order, among, span }, changeCount) {
    let jobs = this.#sorted(order);
    for (const allowed of [among, this.queues.get(queue)]) {
      if (!allowed) continue;
      const isAllowed = new Uint8Array(this.ids.length);
      for (const job of allowed) isAllowed[job] = 1;
      jobs = jobs.filter((job) => isAllowed[job]);
    }
    if (span) jobs = jobs.filter((job) => this.run.wasUnfinishedIn(job, span));
    if (state) jobs = jobs.filter(inState(this.run, state, changeCount));
    if (text) jobs = jobs.filter(this.#containing(text.toLowerCase()));
    return jobs.map((job) => this.flatRows[job]);
  }

  /**
   * The jobs that a link names: as QUEUE:ID, or else by id, label, name or a part of an id.
   * @param {string} reference
   */
  referred(reference) {
    const { run } = this;
    const text = reference.toLowerCase();
    const keys = [reference, `bull:${reference}`];
    /** @type {((job: number) => boolean)[]} */
    const tests = [
      (job) =>
        reference.endsWith(run.ids[job]) && keys.includes(`${run.queueKey(job)}:${run.ids[job]}`),
      (job) => run.ids[job] === reference,
      this.#labelled(text),
      (job) => run.name(job) === reference,
      // Labels show at least 8 characters of an id. Fewer could fit another job by chance.
      (job) => text.length >= 8 && (this.ids[job].startsWith(text) || this.ids[job].endsWith(text)),
    ];
    for (const test of tests) {
      const jobs = run.all.filter(test);
      if (jobs.length) return jobs;
    }
    return [];
  }

  /**
   * A test for the jobs whose name, id, error, QUEUE:ID or label has a text.
   * @param {string} text
   */
  #containing(text) {
    const { run } = this;
    const matches = this.texts.map((each) => each.includes(text));
    const byError = new Uint8Array(this.ids.length);
    for (const [job, error] of this.errors) if (matches[error]) byError[job] = 1;
    const isLabelled = this.#labelled(text);
    const mayBeKey = text.includes(':');
    return (/** @type {number} */ job) =>
      matches[run.jobs.name[job]] ||
      byError[job] ||
      this.ids[job].includes(text) ||
      (mayBeKey && `${run.queueKey(job).toLowerCase()}:${this.ids[job]}`.includes(text)) ||
      isLabelled(job);
  }

  /**
   * A test for the jobs with a label as rows and findings write it: `NAME #ID`, `#ID` or, for a
   * numbered copy, `NAME (3)`. It may be in quotes, and `…` stands for what was cut out.
   * @param {string} text @returns {(job: number) => boolean}
   */
  #labelled(text) {
    const label = text.replace(/^'(.*)'$/s, '$1');
    const [, name = label, id, copy] = /^(.*?) ?(?:#([^#]*)|\((\d+)\))$/s.exec(label) ?? [];
    const fitter = (/** @type {string} */ pattern) => {
      const pieces = pattern.split('…');
      return (/** @type {string} */ whole) => pieces.every((piece) => whole.includes(piece));
    };
    const nameFits = this.texts.map(fitter(name));
    const hasName = (/** @type {number} */ job) => nameFits[this.run.jobs.name[job]];
    const idFits = fitter(id ?? label);
    if (id !== undefined) return (job) => hasName(job) && idFits(this.ids[job]);
    if (copy !== undefined) return (job) => hasName(job) && this.ids[job].endsWith(`-${copy}`);
    if (label === text && !label.includes('…')) return () => false;
    return (job) => hasName(job) || idFits(this.ids[job]);
  }

  /** @param {Filter['order']} order */
  #sorted(order) {
    const measure = this.run[order || 'took'];
    const jobs = this.orders.get(order) ?? this.run.all.toSorted((a, b) => measure[b] - measure[a]);
    this.orders.set(order, jobs);
    return jobs;
  }
}
