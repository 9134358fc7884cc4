// Judges real work that never says whether it has finished: a program, a thread, or a connection
// whose protocol is unknown. All that shows is when it was asked, spoke or used the CPU.
const { handlesOf, keepingAlive, setAside } = require('./handles.cjs');
const { GRACE, LONGEST_SILENCE, hooks, realNow, works } = require('./work.cjs');

// The real milliseconds of quiet after which work counts as dormant, by whether it owes an answer.
// The wait is longer while a processor that asked is still running, since skipping too soon could
// make its job look stuck.
const QUIET = {
  owed: { forProcessor: LONGEST_SILENCE, otherwise: 10_000 },
  answered: { forProcessor: 5000, otherwise: 1500 },
};
// After an answer, it has this long to say more or to exit before the clock moves.
const SETTLING = 50;
// The clock moves after this long even if it is still computing, in case it never stops.
const LONGEST_STANDSTILL = 30_000;
const CPU_SAMPLED_EVERY = 40;
// Servers use a little CPU time even when they have nothing to do.
const BUSY_SHARE_OF_CPU = 0.05;

/** @type {Set<number>} The attempts whose processors are running. `../bullmq.cjs` fills it. */
const runningAttempts = new Set();

class Companion {
  /** @type {any[]} */
  #handles = [];
  /** @type {((isStillOpen: boolean) => void)[]} */
  #releases = [];
  /** @type {number[]} The attempts that were running when it was last asked. */
  #askers = [];
  #isOwed = false;
  #askedAt = 0;
  #signAt = 0;
  #stillUntil = 0;
  #sample = { at: 0, cpu: Number.NaN };
  #cpuTime;

  /**
   * @param {string} name
   * @param {() => number} [cpuTime] In milliseconds, so far.
   */
  constructor(name, cpuTime) {
    this.name = name;
    this.#cpuTime = cpuTime;
  }

  /** Sets an object's handles aside, and counts as real work until `end`. @param {any} owner */
  follow(owner) {
    const handles = handlesOf(owner);
    this.#handles = handles.length > 0 ? handles : [owner];
    // Pools of threads, and services such as esbuild, are referenced only while they work.
    const onChange = (/** @type {boolean} */ isReferenced) => {
      if (isReferenced) this.asked();
      else if (!this.isReferenced()) this.answered();
    };
    this.#releases = this.#handles.map((handle) => setAside(handle, onChange));
    works.add(this);
    return this;
  }

  end(isStillOpen = false) {
    for (const release of this.#releases.splice(0)) release(isStillOpen);
    works.delete(this);
    hooks.changed();
  }

  asked() {
    this.#isOwed = true;
    this.#askers = [...runningAttempts];
    this.#askedAt = realNow();
    this.#noteSign(GRACE);
  }

  /** @param {number} settling For how long the clock stands still in case it says more. */
  answered(settling = SETTLING) {
    this.#isOwed = false;
    this.#noteSign(settling);
    hooks.changed();
  }

  isOwed() {
    return this.#isOwed;
  }

  isReferenced() {
    return this.#handles.some((handle) => keepingAlive.has(handle));
  }

  /** @returns {import('./work.cjs').State} */
  state() {
    const isReferenced = this.isReferenced();
    if (!isReferenced && !this.#isOwed) return 'idle';
    const quiet = QUIET[isReferenced && this.isOwed() ? 'owed' : 'answered'];
    const isForProcessor = this.#askers.some((attempt) => runningAttempts.has(attempt));
    const now = realNow();
    if (now > this.#sample.at + CPU_SAMPLED_EVERY) this.#sampleCpu(now);
    if (now < this.#stillUntil && now < this.#askedAt + LONGEST_STANDSTILL) return 'working';
    if (now < this.#signAt + quiet[isForProcessor ? 'forProcessor' : 'otherwise']) return 'unknown';
    this.#isOwed &&= isReferenced;
    return isReferenced ? 'dormant' : 'idle';
  }

  /** @param {number} standstill */
  #noteSign(standstill) {
    this.#signAt = realNow();
    this.#stillUntil = this.#signAt + standstill;
    this.#sample = { at: this.#signAt, cpu: Number.NaN };
  }

  /** @param {number} now */
  #sampleCpu(now) {
    const cpu = this.#cpuTime?.() ?? 0;
    const span = Math.max(now - this.#sample.at, GRACE / 2); // CPU time comes in steps of 10 ms
    if (cpu - this.#sample.cpu > span * BUSY_SHARE_OF_CPU) this.#noteSign(GRACE);
    else if (now < this.#sample.at + GRACE / 2 && !Number.isNaN(this.#sample.cpu)) return;
    this.#sample = { at: now, cpu };
  }
}

/** The CPU time of the whole process, in milliseconds. */
function processCpuTime() {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1000;
}

/**
 * The real milliseconds that a thread has spent outside its event loop's wait. Node's own figure
 * for this reads the virtual clock.
 * @param {{ eventLoopUtilization(): { idle: number } }} performance That thread's.
 */
function activeTime(performance) {
  return realNow() - performance.eventLoopUtilization().idle;
}

module.exports = { Companion, activeTime, runningAttempts, processCpuTime };
