// A job's story: all that happened to it, in order and in words.
import { clock, make, someOf } from './dom.js';
import { actText, jobLink } from './labels.js';
import { ACTIVE, COMPLETED, DELAYED, FAILED, NONE, REMOVED, WAITING_CHILDREN } from './run.js';

/**
 * @import { Part } from './dom.js'
 * @import { Note, RunIndex } from './run.js'
 */

/**
 * @typedef {object} Moment
 * @property {number} time
 * @property {number} order among the moments of one millisecond
 * @property {() => Part[]} parts built only if the moment is shown
 * @property {boolean} [isTrouble]
 */

/** @type {Record<string, string[]>} For each script that an operator can run, the calls that do. */
const CALLS = {
  changeDelay: ['changeDelay'],
  changePriority: ['changePriority'],
  cleanJobsInSet: ['clean'],
  drain: ['drain'],
  moveJobsToWait: ['retryJobs', 'promoteJobs'],
  obliterate: ['obliterate'],
  promote: ['promote'],
  removeChildDependency: ['removeChildDependency'],
  removeJob: ['remove'],
  removeUnprocessedChildren: ['removeUnprocessedChildren'],
  reprocessJob: ['retry'],
};

/** @param {RunIndex} run @param {number} job */
export function storyOf(run, job) {
  return new Story(run, job).moments.sort((a, b) => a.time - b.time || a.order - b.order);
}

class Story {
  /** @param {RunIndex} run @param {number} job */
  constructor(run, job) {
    this.run = run;
    this.job = job;
    /** @type {Moment[]} */
    this.moments = [];
    this.attempt = 0;
    this.notes = new Set(run.notes.get(job));
    /** Faults that have been told, since one can span several states. */
    this.told = new Set();
    /** @type {Map<number, number>} By time, the change before which that time's notes are told. */
    this.turns = new Map();
    let previous = NONE;
    for (const change of run.changesOf(job)) {
      this.#tellMove(previous, change);
      if (run.changes.state[change] < COMPLETED) this.#tellStay(change);
      previous = change;
    }
    for (const note of this.notes) {
      const turn = this.turns.get(note.time) ?? run.next.length;
      const order = (typeof note.position === 'number' ? run.changesBeforeAct(note) : turn) - 0.5;
      const parts = () => [
        run.texts[note.text],
        ...(note.jobs ? [' ', ...this.#links(note.jobs)] : []),
        ...this.#error(note.error, note),
      ];
      this.moments.push({ time: note.time, order, parts });
    }
  }

  /** Tells how the job came into a state. @param {number} previous @param {number} change */
  #tellMove(previous, change) {
    const { texts, changes, tables } = this.run;
    const [time, state] = [changes.time[change], changes.state[change]];
    const before = changes.state[previous];
    const calls = CALLS[texts[changes.script[change]]] ?? [];
    const call = calls.map((name) => `${name}()`).join(' or ');
    if ((before === ACTIVE || call) && !this.turns.has(time)) this.turns.set(time, change);
    if (this.run.setback(change) === 'rolled back') {
      const where =
        state === REMOVED
          ? 'it no longer knew of the job'
          : `the job was ${tables.states[state]} again`;
      const why = `: Redis lost its latest writes, so ${where}.`;
      this.#tell(change, () => [make('b', {}, 'Rolled back'), why], true);
    } else if (previous === NONE || before === REMOVED) {
      this.attempt = 0;
      this.#tell(change, () => [previous === NONE ? 'Added.' : 'Added again.']);
    } else if (before === ACTIVE && state !== REMOVED && tables.endings[previous] !== 'unrun') {
      this.#tellEndOfAttempt(previous, change);
    } else if (call) {
      this.#takeNote(time, (note) => !note.error && calls.includes(note.call ?? ''));
      const verb = state === REMOVED ? 'Removed' : `Moved to ${tables.states[state]}`;
      this.#tell(change, () => [make('b', {}, verb), ` by a call of ${call}.`]);
    } else if (state === REMOVED) {
      this.#tell(change, () => ['Removed from Redis.']);
    } else if (state >= COMPLETED) {
      const heading = make('b', {}, state === FAILED ? 'Failed' : 'Completed');
      const error = this.#error(changes.reason[change]);
      this.#takeNote(time, (note) => note.error === changes.reason[change]);
      this.#tell(change, () => [heading, ' without running.', ...error], state === FAILED);
    } else if (before >= COMPLETED) {
      this.#tell(change, () => [`Moved back to ${tables.states[state]}.`]);
    }
  }

  /** @param {number} start @param {number} change */
  #tellEndOfAttempt(start, change) {
    const { changes, tables } = this.run;
    const { attempt } = this;
    const [time, state] = [changes.time[change], changes.state[change]];
    const setback = this.run.setback(change);
    const after = ` after ${clock(time - changes.time[start])}`;
    const heading = (/** @type {string} */ verb) => make('b', {}, `Attempt ${attempt} ${verb}`);
    if (tables.endings[start] === 'stalled') {
      const deed = state === FAILED ? 'failed the job:' : 'took the job back.';
      const why = `: its lock had expired, so a stalled check ${deed}`;
      const error = state === FAILED ? this.#error(changes.reason[change]) : [];
      this.#tell(change, () => [heading('stalled'), after + why, ...error], true);
    } else if (setback) {
      // The worker's own note of the same error has the traceback.
      const reason = changes.reason[change];
      const note = this.#takeNote(time, (note) => note.error === reason);
      const next = setback === 'retried' ? ', and the job will be retried:' : ':';
      this.#tell(
        change,
        () => [heading('failed'), after + next, ...this.#error(reason, note)],
        true,
      );
    } else if (state === COMPLETED) {
      this.#tell(change, () => [heading('completed'), `${after}.`]);
    } else {
      this.#tell(change, () => [
        heading('ended'),
        `${after}, in a move to ${tables.states[state]}.`,
      ]);
    }
  }

  /** Tells what happened to the job while it was in a state. @param {number} change */
  #tellStay(change) {
    const { run, job } = this;
    const [start, end] = [run.changes.time[change], run.until(change)];
    const state = run.changes.state[change];
    const lasts = run.next[change] === NONE;
    const length = clock(end - start);
    const unended = lasts ? ' It was still so when the run ended.' : '';
    const worker = run.texts[run.changes.worker[change]];
    if (run.tables.endings[change] === 'unrun') {
      this.#tell(change, () => [`Taken by ${worker}, only to be failed.`]);
    } else if (state === ACTIVE && run.setback(change) === 'rolled back') {
      this.#tell(change, () => ['No worker was running it.']);
    } else if (state === ACTIVE) {
      const text = `Attempt ${++this.attempt} started${worker && ` on ${worker}`}.`;
      this.#tell(change, () => [text, lasts ? ' It was still active when the run ended.' : '']);
    } else if (state === WAITING_CHILDREN && lasts) {
      const pending = run.tables.pending[job] ?? [];
      const whom = () => (pending.length ? this.#links(pending) : ['no child that is left']);
      this.#tell(change, () => ['Waited, to the end of the run, for ', ...whom(), '.']);
    } else if (state === WAITING_CHILDREN) {
      this.#tell(change, () => {
        const child = this.#releaser(run.next[change]);
        const last = child === NONE ? [] : [' The last was ', jobLink(run, child), '.'];
        return [`Waited ${length} for its children.`, ...last];
      });
    } else if (state === DELAYED) {
      const verb = run.changes.reason[change] ? 'Backed off' : 'Was delayed';
      const due = run.tables.dues[change];
      const text = due === undefined ? `${length}.${unended}` : `${clock(due - start)}.`;
      this.#tell(change, () => [`${verb} for ${text}`]);
      if (due !== undefined) this.#tellWait(change, due);
    } else if (end > start || lasts) {
      this.#tellWait(change, start);
    }
    this.#tellFaults(change, start, end);
  }

  /**
   * Tells why the job did not start once it was ready.
   * @param {number} change @param {number} start
   */
  #tellWait(change, start) {
    const { run, job } = this;
    const parts = () => {
      const end = run.until(change);
      const reasons = run.reasonsToWait(job, start, end);
      const each = reasons.map(([reason, length]) => `${clock(length)} ${reason}`).join(', ');
      const why = reasons.length > 1 ? `: ${each}` : ` ${reasons[0][0]}`;
      const unended =
        run.next[change] === NONE ? ' No worker had taken it when the run ended.' : '';
      return [`Waited ${clock(end - start)} in ${run.queueLabel(job)}${why}.${unended}`];
    };
    this.moments.push({ time: start, order: change, parts });
  }

  /** Tells of Redis's faults during a state, and of faults of the worker that was running the job. */
  #tellFaults(
    /** @type {number} */ change,
    /** @type {number} */ start,
    /** @type {number} */ end,
  ) {
    const { run } = this;
    const isActive = run.changes.state[change] === ACTIVE;
    const worker = isActive ? run.texts[run.changes.worker[change]] : undefined;
    const isLost =
      isActive && (run.next[change] === NONE || run.tables.endings[change] === 'stalled');
    for (const fault of run.tables.faults) {
      if (this.told.has(fault) || (!fault.ofRedis && fault.target !== worker)) continue;
      const overlaps = fault.time < end && (fault.until ?? fault.time) > start;
      if (!overlaps && !(isLost && start <= fault.time && fault.time <= end)) continue;
      this.told.add(fault);
      const parts = () => [make(fault.quiet ? 'span' : 'b', {}, `${actText(fault)}.`)];
      const time = Math.max(fault.time, start);
      const order = fault.time < start ? change : run.changesBeforeAct(fault) - 0.5;
      this.moments.push({ time, order, parts, isTrouble: !fault.quiet });
    }
  }

  /** The child whose end moved this job out of waiting-children. @param {number} release */
  #releaser(release) {
    const { changes, jobs } = this.run;
    for (let change = release; changes.time[change] === changes.time[release]; change--) {
      const child = changes.job[change];
      if (jobs.parent[child] === this.job && changes.state[change] >= COMPLETED) return child;
    }
    return NONE;
  }

  /**
   * Removes and returns a note that would only repeat what a change says.
   * @param {number} time @param {(note: Note) => boolean} fits
   */
  #takeNote(time, fits) {
    for (const note of this.notes) {
      if (note.time === time && fits(note) && this.notes.delete(note)) return note;
    }
    return undefined;
  }

  /** @param {number} change @param {() => Part[]} parts */
  #tell(change, parts, isTrouble = false) {
    this.moments.push({ time: this.run.changes.time[change], order: change, parts, isTrouble });
  }

  /** @param {number[]} jobs */
  #links(jobs) {
    return someOf(jobs, (job) => jobLink(this.run, job));
  }

  /** @param {number | undefined} text @param {Note} [note] */
  #error(text, note) {
    const block = (/** @type {number} */ index) => make('pre', {}, this.run.texts[index]);
    const summary = make('summary', { className: 'quiet' }, 'Traceback');
    return [
      ...(text ? [block(text)] : []),
      ...(note?.traceback ? [make('details', {}, summary, block(note.traceback))] : []),
    ];
  }
}
