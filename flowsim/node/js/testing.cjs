// Puts one test file of vitest or jest under flowsim. The file that `flowsim node-setup` writes
// loads this afresh for each test file.
const { AsyncLocalStorage } = require('node:async_hooks');
const { syncBuiltinESMExports } = require('node:module');
const path = require('node:path');
const { setTimeout: setRealTimeout } = require('node:timers');
const { processing, workerIds } = require('./bullmq.cjs');
const { blockRedis } = require('./outside.cjs');
const { restoreAll } = require('./patching.cjs');
const { findRunner } = require('./runners.cjs');
const { SETTINGS } = require('./settings.cjs');
const { takeOver } = require('./takeover.cjs');
const { connect } = require('./test-server.cjs');
const { filter } = require('./timers.cjs');
const turns = require('./turns.cjs');

// Real milliseconds for which something that flowsim cannot see may still end a test's wait.
const GRACE = 100;

/** @type {Set<(error: Error) => void>} Each fails a test or a hook that is running. */
const running = new Set();
/** @type {Map<number, { resolve: (value: unknown) => void, reject: (error: Error) => void }>} */
const calls = new Map();
/** @type {AsyncLocalStorage<object>} The test, or the worker, that the code belongs to. */
const owner = new AsyncLocalStorage();
/** Crashed workers and endless tests. Their timers never fire. */
const stopped = new WeakSet();
let realTimersAtStart = 0;
let callCount = 0;
let graceCount = 0;

function realTimers() {
  return process.getActiveResourcesInfo().filter((name) => name === 'Timeout').length;
}

/** @type {import('./runners.cjs').Watch} */
function watch(testOrHook, takesDone) {
  /** @param {(error: Error) => void} fail */
  function begin(fail) {
    running.add(fail);
    realTimersAtStart = realTimers();
    turns.tell('began');
    return () => running.delete(fail);
  }
  return new Proxy(testOrHook, {
    apply(target, self, args) {
      if (takesDone) {
        const done = (/** @type {unknown} */ error) => end() && args[0](error);
        const end = begin(done);
        return owner.run(done, () => target.call(self, done));
      }
      let fail = (/** @type {Error} */ _error) => {};
      const failure = new Promise((_, reject) => {
        fail = reject;
      });
      const [end, start] = [begin(fail), turns.state.now];
      let result;
      try {
        result = owner.run(fail, () => Reflect.apply(target, self, args));
      } finally {
        if (typeof result?.then !== 'function') end();
      }
      if (typeof result?.then !== 'function') return result;
      const explained = Promise.resolve(result).catch((error) => {
        if (running.has(fail)) addCauses(error, start);
        throw error;
      });
      return Promise.race([explained, failure]).finally(end);
    },
  });
}

/**
 * Tells a test that has failed what went wrong with the flows that it added.
 * @param {any} error @param {number} since
 */
function addCauses(error, since) {
  const { message, stack } = error ?? {};
  if (typeof message !== 'string' || typeof stack !== 'string') return;
  const told = message + (turns.ask('why-failed', since) ?? '');
  // Some errors are read-only, and Reflect.set does not throw for those.
  Reflect.set(error, 'message', told);
  Reflect.set(error, 'stack', stack.split(message).join(message && told));
}

/** @param {string} message */
function failRunning(message) {
  const error = new Error(message);
  error.stack = `Error: ${message}`;
  for (const fail of running) fail(error);
}

/** A test may be waiting for a real timer, as vi.waitFor does. */
function failIfStillIdle() {
  const [count, turn] = [++graceCount, turns.state.turn];
  setRealTimeout(() => {
    if (count !== graceCount || turn !== turns.state.turn || running.size === 0) return;
    if (realTimers() > realTimersAtStart || !turns.isAtRest()) failIfStillIdle();
    else failRunning(turns.ask('why-idle'));
  }, GRACE).unref();
}

turns.handlers.idle = () => {
  turns.rest();
  failIfStillIdle();
};
turns.handlers.endless = (/** @type {string} */ message) => {
  for (const test of running) stopped.add(test);
  failRunning(message);
};
turns.handlers.stopped = (/** @type {string} */ message) => {
  if (running.size > 0) failRunning(message);
  else console.error(`flowsim: ${message}`);
};
turns.handlers.answer = (/** @type {number} */ id, /** @type {unknown} */ value, error) => {
  if (error) calls.get(id)?.reject(new Error(error));
  else calls.get(id)?.resolve(value);
  calls.delete(id);
};

/** @param {string} name @param {unknown[]} args */
function call(name, ...args) {
  return new Promise((resolve, reject) => {
    calls.set(++callCount, { resolve, reject });
    turns.tell('call', callCount, name, args);
  });
}

/** What tests get as the global `flowsim`. */
const api = {
  /**
   * Stops a Worker as if its process had been killed. Its jobs stay active until they stall.
   * @param {any} worker
   */
  async crash(worker) {
    if (!workerIds.has(worker)) throw new TypeError('flowsim.crash needs a Worker that has run.');
    stopped.add(worker);
    turns.tell('status', workerIds.get(worker), 'crashed');
    worker.removeAllListeners().on('error', () => {});
    await owner.exit(() => worker.close(true));
  },
  /** @param {number | string} duration */
  outage: (duration) => call('outage', duration),
  explain: () => call('explain'),
  /** @param {string} file */
  save: (file) => call('save', path.resolve(file)),
};

/** A crashed worker's processors never wake from a timer, and it never hears their results. */
function enableCrashes() {
  const never = new Promise(() => {});
  filter.mayFire = () => !stopped.has(owner.getStore() ?? api);
  processing.around = (worker, process) => {
    if (stopped.has(worker)) return never;
    const result = new Promise((resolve) => resolve(owner.run(worker, process)));
    return result.finally(() => stopped.has(worker) && never);
  };
}

/**
 * Returns a function that undoes it all.
 * @param {any} global The one that the tests see.
 * @param {{ python: string }} settings The rest is for Python.
 */
function setUp(global, { python, ...settings }) {
  const runner = findRunner(global);
  const file = path.relative(process.cwd(), runner.file);
  const { channel, welcome } = connect(python, { file, ...settings });
  if (welcome.error) throw new Error(`flowsim: ${welcome.error}`);
  SETTINGS.socket = welcome.socket;
  takeOver(global, channel, welcome);
  enableCrashes();
  global.flowsim = api;

  function tearDown() {
    turns.finish()?.close();
    owner.disable();
    restoreAll();
    syncBuiltinESMExports();
  }
  runner.attach(watch, () => {
    tearDown();
    // Code that a test has left running may still try to connect.
    blockRedis((address) => new Error(`flowsim keeps a finished test from reaching ${address}`));
  });
  return tearDown;
}

module.exports = { setUp };
