// One run of a test's search. It starts the processes, calls `run`, and obeys Python's orders.
const { setImmediate } = require('node:timers/promises');
const { describeError } = require('../bullmq.cjs');
const { CRASHED } = require('../faults/file-waits.cjs');
const { Life, current } = require('../faults/life.cjs');
const { setTimeout, sleep } = require('../timers.cjs');
const { ask, tell } = require('../turns.cjs');
const { handleUncaught } = require('./failures.cjs');
const { Process } = require('./process.cjs');

// In virtual milliseconds. A module often goes on starting up after it has been imported.
const TIME_TO_COME_UP = 100;
// A function that has not returned by then is taken to be the process's main loop.
const LONGEST_START = 10_000;

/**
 * @typedef {object} Test
 * @property {Record<string, () => unknown>} processes
 * @property {(() => unknown) | undefined} beforeRun
 * @property {(sim: any) => unknown} run
 * @property {any} sim
 * @property {InstanceType<typeof import('./modules.cjs').OwnModules>} modules
 */

class Run extends Life {
  hasEnded = false;
  /** @type {unknown} What was thrown, if that ended the run. */
  error;
  #test;
  /** @type {Map<string, InstanceType<typeof Process>>} The latest life of each. */
  #processes = new Map();
  /** @type {Promise<unknown>} Processes load one at a time, so that they share no module. */
  #starts = Promise.resolve();

  /** @param {Test} test */
  constructor(test) {
    super();
    this.#test = test;
  }

  /** @param {() => void} reseed */
  async play(reseed) {
    const { processes, beforeRun, run, sim } = this.#test;
    try {
      await setImmediate(); // so that clients have seen their last connections close
      await beforeRun?.();
      reseed();
      for (const name of Object.keys(processes)) this.#start(name);
      await this.#allAreUp();
      if (!this.isDead) await current.run(this, async () => run(sim));
      if (!this.isDead) await sim.settle().catch(() => {});
      this.end();
    } catch (error) {
      this.end(error ?? new Error(String(error)));
    }
  }

  /** @param {unknown} [error] @param {string} [reason] Why no more runs can be made. */
  end(error, reason) {
    if (this.hasEnded || this.isDead) return;
    this.hasEnded = true;
    this.error = error;
    const described = error === undefined ? null : describeError(error, true);
    tell('RunEnded', { error: described, stops_search: reason ?? null });
  }

  takeOrders() {
    for (const [name, order] of this.isDead ? [] : ask('TakeProcessOrders', {})) {
      const process = this.#processes.get(name);
      if (order === 'start') this.#start(name);
      else if (order === 'close') setImmediate().then(() => process?.signal('SIGTERM'));
      else process?.[order]();
    }
  }

  crash() {
    for (const process of this.#processes.values()) process.crash();
    super.crash();
  }

  async #allAreUp() {
    let starts;
    // A dead process is about to be started again, unless it exited with status 0 by itself.
    const isDown = () => [...this.#processes.values()].some((each) => each.isDead && !each.isDone);
    while (!this.isDead && (starts !== this.#starts || isDown())) {
      starts = this.#starts;
      await starts;
      await sleep(TIME_TO_COME_UP);
    }
  }

  /** @param {string} name */
  #start(name) {
    const process = new Process(name);
    this.#processes.set(name, process);
    const fail = (/** @type {unknown} */ error) => this.end(error);
    const load = (/** @type {(value?: unknown) => void} */ done) => {
      process.onCrash(done);
      if (process.isDead) return;
      this.#test.modules.forget();
      current.run(process, () => {
        const limit = setTimeout(done, LONGEST_START);
        new Promise((resolve) => resolve(this.#test.processes[name]()))
          .catch((error) => error === CRASHED || handleUncaught('uncaughtException', error, fail))
          .then(() => done(limit.close()));
      });
    };
    this.#starts = current.exit(() => this.#starts.then(() => new Promise(load)));
  }
}

module.exports = { Run };
