// Loads the run that data.py encoded, and indexes it. Throughout the viewer a `job` is an index
// into the table of jobs, and a `change` is an index into the table of changes of state.
import { bisect, clamp, find } from './dom.js';

/**
 * @typedef {{time: number, target: string, position: number?}} Act
 * @typedef {Act & {fault: string, until: number?, quiet: boolean, ofRedis: boolean}} Fault
 * @typedef {Act & {call: string, error: string?}} Call
 * @typedef {{queue_key: string, start: number, end: number?}} Pause
 * @typedef {{job: number, phase: string, start: number, end: number}} Step
 * @typedef {object} Note
 * @property {number} time
 * @property {number} job
 * @property {number} text
 * @property {number} [error]
 * @property {number} [traceback]
 * @property {number[]} [jobs]
 * @property {string} [call]
 * @property {number?} [position]
 * @typedef {object} Finding
 * @property {string} sentence
 * @property {string} remedy
 * @property {boolean} isCause
 * @property {number[]} jobs
 * @property {number[]} involved
 * @typedef {object} Tables Texts in `jobs`, `changes` and `notes` are indexes into RunIndex.texts.
 * @property {string} outcome
 * @property {string?} stopReason
 * @property {string} outsideNote what the run took from outside the simulation
 * @property {number} endTime
 * @property {string[]} states
 * @property {string[]} colours
 * @property {Record<string, number>} setbacks
 * @property {Record<'name'|'queue'|'prefix'|'policy'|'parent'|'setbacks'|'kind', number[]>} jobs
 * @property {Record<'time'|'job'|'state'|'worker'|'reason'|'script'|'setback', number[]>} changes
 * @property {[addedAt: number, latency: number, root: number][]} flows
 * @property {Note[]} notes
 * @property {Fault[]} faults
 * @property {Call[]} calls
 * @property {Pause[]} pauses
 * @property {Record<string, {start: number[], cause: number[]}>} waits by the queue's key
 * @property {Record<number, 'stalled'|'crashed'|'unrun'>} endings by the change to ACTIVE
 * @property {Record<number, number>} dues by the change to DELAYED, if the job stayed past its time
 * @property {Record<number, number[]>} pending
 * @property {{sentence: string, jobs: number[]}[]} unmet
 * @property {Finding[]} findings
 * @property {string?} bottleneck
 * @property {Step[]} path
 */

// The order is that of STATES in record/format.py. A job in COMPLETED or a later state has ended.
export const [WAITING_CHILDREN, DELAYED, PRIORITIZED, WAITING, ACTIVE, COMPLETED, FAILED, REMOVED] =
  Array(8).keys();
export const NONE = -1;

/** @param {string} queueKey */
export function withoutDefaultPrefix(queueKey) {
  return queueKey.replace(/^bull:/, '');
}

export async function loadRun() {
  const binary = atob(find('#tables').textContent ?? '');
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  const body = /** @type {ReadableStream} */ (new Response(bytes).body);
  const tables = await new Response(body.pipeThrough(new DecompressionStream('deflate'))).json();
  return new RunIndex(JSON.parse(find('#words').textContent ?? ''), tables);
}

export class RunIndex {
  /** @param {{ids: string[], texts: string[]}} words @param {Tables} tables */
  constructor({ ids, texts }, tables) {
    this.ids = ids;
    this.texts = texts;
    this.tables = tables;
    this.jobs = tables.jobs;
    this.changes = tables.changes;
    this.all = ids.map((_, job) => job);
    const waitStarts = Object.values(tables.waits).map((spans) => spans.start);
    for (const column of [this.jobs.parent, this.changes.time, this.changes.job, ...waitStarts]) {
      for (let index = 1; index < column.length; index++) column[index] += column[index - 1];
    }
    this.family = Map.groupBy(this.all, (job) => this.jobs.parent[job]);
    this.notes = Map.groupBy(tables.notes, (note) => note.job);
    this.path = Map.groupBy(tables.path, (step) => step.job);

    // Each job's changes form a linked list, from `first` through `next` to `last`.
    this.first = new Int32Array(ids.length).fill(NONE);
    this.last = new Int32Array(ids.length).fill(NONE);
    this.next = new Int32Array(this.changes.job.length).fill(NONE);
    /** The state that each change took its job out of. */
    this.before = new Int8Array(this.next.length).fill(NONE);
    this.changes.job.forEach((job, change) => {
      if (this.last[job] === NONE) this.first[job] = change;
      else this.next[this.last[job]] = change;
      this.before[change] = this.changes.state[this.last[job]] ?? NONE;
      this.last[job] = change;
    });

    // The time that each job spent active, ready to start, and unfinished. As in the result's table
    // of jobs, these are of the last use of its id.
    this.ran = new Float64Array(ids.length);
    this.waited = new Float64Array(ids.length);
    this.took = new Float64Array(ids.length);
    /** When each job was last unfinished. */
    this.endedAt = Float64Array.from(this.all, (job) => this.addedAt(job));
    // Each job's last state. One that finished and was then removed counts as completed or failed.
    this.ending = new Int8Array(ids.length).fill(NONE);
    this.changes.state.forEach((state, change) => {
      const job = this.changes.job[change];
      if (this.isAdd(change)) this.ran[job] = this.waited[job] = this.took[job] = 0;
      if (state !== REMOVED || this.ending[job] < COMPLETED) this.ending[job] = state;
      if (state >= COMPLETED) return;
      const length = this.until(change) - this.changes.time[change];
      if (state === ACTIVE) this.ran[job] += length;
      if (state === WAITING || state === PRIORITIZED) this.waited[job] += length;
      this.took[job] += length;
      this.endedAt[job] = this.until(change);
    });
    this.setbackNames = new Map(Object.entries(tables.setbacks).map(([word, bit]) => [bit, word]));
  }

  /** Whether a change adds its job, for the first time or anew. @param {number} change */
  isAdd(change) {
    return this.before[change] === NONE || this.before[change] === REMOVED;
  }

  /** @param {number} job */
  name(job) {
    return this.texts[this.jobs.name[job]];
  }

  /** @param {number} job */
  queue(job) {
    return this.texts[this.jobs.queue[job]];
  }

  /** @param {number} job */
  queueKey(job) {
    return `${this.texts[this.jobs.prefix[job]]}:${this.queue(job)}`;
  }

  /** The queue's name, with its prefix unless that is the default. @param {number} job */
  queueLabel(job) {
    return withoutDefaultPrefix(this.queueKey(job));
  }

  /** The children of a job, or the roots for NONE. @param {number} job */
  children(job) {
    return this.family.get(job) ?? [];
  }

  /** Some jobs and their descendants, each after its parent. @param {number[]} tops */
  subtrees(tops) {
    const jobs = [...tops];
    for (const each of jobs) for (const child of this.children(each)) jobs.push(child);
    return jobs;
  }

  /** All jobs of the flow that a job is in. @param {number} job */
  flowOf(job) {
    return this.subtrees([this.lineage(job)[0]]);
  }

  /** The jobs from the root down to this one. @param {number} job */
  lineage(job) {
    const jobs = [];
    for (let each = job; each !== NONE; each = this.jobs.parent[each]) jobs.push(each);
    return jobs.reverse();
  }

  /** @param {number} job */
  changesOf(job) {
    const changes = [];
    for (let each = this.first[job]; each !== NONE; each = this.next[each]) changes.push(each);
    return changes;
  }

  /** @param {number} job */
  addedAt(job) {
    return this.changes.time[this.first[job]] ?? 0;
  }

  /** When the job left the state that a change put it in. @param {number} change */
  until(change) {
    return this.next[change] === NONE ? this.tables.endTime : this.changes.time[this.next[change]];
  }

  /** A job's last change among the first `count`, or NONE. @param {number} job */
  changeAfter(job, count = this.next.length) {
    if (this.last[job] < count) return this.last[job];
    let change = NONE;
    for (let each = this.first[job]; each < count; each = this.next[each]) change = each;
    return change;
  }

  /** The state of a job once `count` changes have happened. @param {number} job */
  stateAfter(job, count = this.next.length) {
    return this.changes.state[this.changeAfter(job, count)] ?? NONE;
  }

  /** All changes of these jobs, in the order in which they happened. @param {number[]} jobs */
  changesOfAll(jobs) {
    const changes = [];
    for (const job of jobs) {
      for (let each = this.first[job]; each !== NONE; each = this.next[each]) changes.push(each);
    }
    return Int32Array.from(changes).sort();
  }

  /**
   * Whether a job was unfinished at some time in a span.
   * @param {number} job @param {number[]} span
   */
  wasUnfinishedIn(job, [from, to]) {
    if (this.addedAt(job) > to || this.endedAt[job] < from) return false;
    const { state, time } = this.changes;
    return this.changesOf(job).some(
      (change) => state[change] < COMPLETED && time[change] <= to && this.until(change) >= from,
    );
  }

  /** How many of the jobs are in each state, most first. @param {number[]} jobs */
  tally(jobs, count = this.next.length) {
    const counts = this.tables.states.map((_, state) => ({ state, jobs: 0 }));
    for (const job of jobs) {
      const state = this.stateAfter(job, count);
      if (state !== NONE) counts[state].jobs++;
    }
    return counts.filter((each) => each.jobs).sort((a, b) => b.jobs - a.jobs);
  }

  /**
   * Whether a change is a failure, a stall, a retry, a rollback or a loss. All are called setbacks.
   * @param {number} change
   */
  setback(change) {
    return this.setbackNames.get(this.changes.setback[change]);
  }

  /**
   * The change at which a job first had a setback, or Infinity.
   * @param {number} job @param {string} word
   */
  firstSetback(job, word) {
    if (!(this.jobs.setbacks[job] & this.tables.setbacks[word])) return Infinity;
    return this.changesOf(job).find((change) => this.setback(change) === word) ?? Infinity;
  }

  /**
   * How many changes came before a fault or a call. An old result knows only its millisecond.
   * @param {{time: number, position?: number?}} act
   */
  changesBeforeAct({ time, position }) {
    return clamp(position ?? 0, this.changesBefore(time), this.changesBefore(time + 1));
  }

  /**
   * For each reason that a job's queue started no job between two times, how long it held.
   * @param {number} job @param {number} start @param {number} end
   */
  reasonsToWait(job, start, end) {
    const spans = this.tables.waits[this.queueKey(job)];
    /** @type {Map<string, number>} */
    const totals = new Map();
    let index = bisect(spans.start.length, (each) => spans.start[each] > start) - 1;
    do {
      const reason = this.texts[spans.cause[index]];
      const length =
        Math.min(spans.start[index + 1] ?? end, end) - Math.max(spans.start[index], start);
      totals.set(reason, (totals.get(reason) ?? 0) + length);
    } while (spans.start[++index] < end);
    return [...totals];
  }

  /** How many changes happened before a time. @param {number} time */
  changesBefore(time) {
    return bisect(this.next.length, (change) => this.changes.time[change] >= time);
  }

  /** The text that `#job=` takes for a job. @param {number} job */
  reference(job) {
    return `${this.queueLabel(job)}:${this.ids[job]}`;
  }
}
