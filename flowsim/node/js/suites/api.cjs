// What tests get as the global `flowsim`.
const path = require('node:path');
const { processing, workerIds } = require('../bullmq.cjs');
const { Life, NEVER, current } = require('../faults/life.cjs');
const { ask, on, state, tell } = require('../turns.cjs');

/** @type {Map<number, { resolve: (value: unknown) => void, reject: (error: Error) => void }>} */
const calls = new Map();
/** @type {WeakMap<object, Life>} */
const lives = new WeakMap();
let callCount = 0;

/** @param {object} worker */
function lifeOf(worker) {
  const life = lives.get(worker) ?? new Life();
  lives.set(worker, life);
  return life;
}

/** @param {import('../messages').Actions['CallApi']['method']} method @param {unknown} argument */
function call(method, argument = null) {
  return new Promise((resolve, reject) => {
    calls.set(++callCount, { resolve, reject });
    tell('CallApi', { call: callCount, method, argument });
  });
}

on('ApiReturned', ({ call, value, error }) => {
  if (error) calls.get(call)?.reject(new Error(error));
  else calls.get(call)?.resolve(value);
  calls.delete(call);
});

/** A crashed worker starts no more processors, and never hears how its running ones end. */
processing.around = (worker, process) => {
  const life = lifeOf(worker);
  if (life.isDead) return NEVER;
  const result = new Promise((resolve) => resolve(current.run(life, process)));
  return result.finally(() => life.isDead && NEVER);
};

module.exports = {
  /**
   * Stops a Worker as if its process had been killed. Its jobs stay active until they stall.
   * @param {any} worker
   */
  async crash(worker) {
    const id = workerIds.get(worker);
    if (!id) throw new TypeError('flowsim.crash needs a Worker that has run.');
    tell('WorkerCrashed', { worker: id });
    lifeOf(worker).crash();
    worker.removeAllListeners().on('error', () => {});
    await current.exit(() => worker.close(true));
  },

  /** Lets the tests of this file reach one more real server. @param {string} address */
  async allow(address) {
    const answer = ask('Allow', { address: address ?? null });
    if (typeof answer === 'string') throw new Error(answer);
    state.epoch = answer;
  },

  /** @param {number | string} duration */
  outage: (duration) => call('outage', duration),
  explain: () => call('explain'),
  /** @param {string} file */
  save: (file) => call('save', path.resolve(file)),
};
