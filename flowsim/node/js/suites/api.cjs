// What tests get as `sim`, and as the global `flowsim`. `npm/index.d.ts` describes it for users.
const path = require('node:path');
const { processing, workerIds } = require('../bullmq.cjs');
const { Life, NEVER, current } = require('../faults/life.cjs');
const { keepingAlive } = require('../real/handles.cjs');
const { ask, on, state, tell } = require('../turns.cjs');

/** @type {Map<number, (value: unknown, problem: string | null) => void>} */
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

/** @param {import('../messages').Actions['CallApi']['method']} method @param {unknown[]} args */
async function call(method, ...args) {
  const [value, problem] = await new Promise((resolve) => {
    calls.set(++callCount, (...answer) => resolve(answer));
    keepingAlive.add(calls);
    tell('CallApi', { call: callCount, method, arguments: args });
  });
  // An error that is made after the `await` has the test's own line in its stack.
  if (problem) throw new Error(`sim.${method}: ${problem}`);
  return value ?? undefined;
}

on('ApiReturned', ({ call, value, error }) => {
  calls.get(call)?.(value, error);
  calls.delete(call);
  if (calls.size === 0) keepingAlive.delete(calls);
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
    if (!id) throw new TypeError('sim.crash needs a Worker that has run.');
    tell('WorkerCrashed', { worker: id });
    lifeOf(worker).crash();
    worker.removeAllListeners().on('error', () => {});
    await current.exit(() => worker.close(true));
  },

  /** Lets the tests of this file reach one more real server. @param {string} address */
  async allow(address) {
    const answer = ask('Allow', { address: address ?? null });
    if (typeof answer === 'string') throw new Error(`sim.allow: ${answer}`);
    state.epoch = answer;
  },

  settle: () => call('settle'),
  /** @param {number | string} duration */
  advance: (duration) => call('advance', duration),
  /** @param {number | string} duration */
  outage: (duration) => call('outage', duration),
  /** @param {number | string} duration @param {number | string} lose */
  restartRedis: (duration, lose = 0) => call('restartRedis', duration, lose),
  /** @param {number | string} duration @param {number | string} lose */
  failover: (duration, lose = 0) => call('failover', duration, lose),
  /** @param {number | string} size */
  limitMemory: (size, policy = 'noeviction') => call('limitMemory', size, policy),
  explain: () => call('explain'),
  /** @param {string} file */
  save: (file) => call('save', path.resolve(file)),
};
