// Puts one test file of vitest or jest under flowsim. The file that `flowsim node-setup` writes
// loads this afresh for each test file.
const { syncBuiltinESMExports } = require('node:module');
const net = require('node:net');
const path = require('node:path');
const { MessagePort } = require('node:worker_threads');
const dropping = require('../faults/dropping.cjs');
const life = require('../faults/life.cjs');
const { parse, written } = require('../network/addresses.cjs');
const { isRedisAddress, watchForClients } = require('../network/redis-clients.cjs');
const { onRestore, patch, restoreAll } = require('../patching.cjs');
const { keepingAlive, referencedObjects, setAside } = require('../real/handles.cjs');
const { realNow } = require('../real/work.cjs');
const { SETTINGS } = require('../settings.cjs');
const { takeOver } = require('../takeover.cjs');
const turns = require('../turns.cjs');
const api = require('./api.cjs');
const { unreferenceThoseOfTheRunner } = require('./real-timers.cjs');
const { findRunner } = require('./runners.cjs');
const { connect } = require('./test-server.cjs');

// Real milliseconds in which one of the runner's own timers may still end a test's wait.
const GRACE = 100;

/**
 * The tests and hooks that are running, each by the function that fails it.
 * @type {Map<(error: Error) => void, { isDead: boolean }>}
 */
const running = new Map();

/** Runs code as part of a test, so that its timers stop if the test proves endless.
 * @param {(error: Error) => void} fail @param {() => any} code */
function asTest(fail, code) {
  return life.current.run(running.get(fail) ?? { isDead: false }, code);
}

/** Wraps a test or a hook so that flowsim can fail it. @type {import('./runners.cjs').Watch} */
function watch(testOrHook, takesDone) {
  /** @param {(error: Error) => void} fail */
  function begin(fail) {
    running.set(fail, { isDead: false });
    turns.tell('BeganTest', {});
    return () => running.delete(fail);
  }
  return new Proxy(testOrHook, {
    apply(target, self, args) {
      if (takesDone) {
        const done = (/** @type {unknown} */ error) => end() && args[0](error);
        const end = begin(done);
        return asTest(done, () => target.call(self, done));
      }
      let fail = (/** @type {Error} */ _error) => {};
      const failure = new Promise((_, reject) => {
        fail = reject;
      });
      const [end, start] = [begin(fail), turns.state.now];
      let result;
      try {
        result = asTest(fail, () => Reflect.apply(target, self, args));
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
  const told = message + (turns.ask('WhyFailed', { since }) ?? '');
  // Some errors are read-only, and Reflect.set does not throw for those.
  Reflect.set(error, 'message', told);
  Reflect.set(error, 'stack', stack.split(message).join(message && told));
}

/** @param {string} message */
function failRunning(message) {
  const error = new Error(message);
  error.stack = `Error: ${message}`;
  for (const fail of running.keys()) fail(error);
}

turns.on('FailTest', ({ message, is_endless }) => {
  for (const test of running.values()) test.isDead ||= is_endless === true;
  if (running.size > 0) failRunning(message);
  else if (!is_endless) console.error(`flowsim: ${message}`);
});

/** Fails a test that waits when nothing, real or virtual, is left to happen.
 * @param {import('./runners.cjs').Runner} runner */
function failTestsThatWaitInVain(runner) {
  turns.on('Idle', () => {
    let quietSince = realNow();
    turns.rest((mayStillAct) => {
      if (mayStillAct || runner.isWorking() || running.size === 0) quietSince = realNow();
      else if (realNow() > quietSince + GRACE) failRunning(turns.ask('WhyIdle', {}));
    });
  });
}

/** The runner decides when its process ends, and its own ports are no work of a test's. */
function setRunnerAside() {
  keepingAlive.add(running);
  unreferenceThoseOfTheRunner();
  for (const port of referencedObjects().filter((each) => each instanceof MessagePort)) {
    const giveBack = setAside(port);
    onRestore(() => giveBack(true));
  }
}

/** Code that a test has left running may still try to connect. The runner itself is left alone. */
function keepFromRedis() {
  watchForClients();
  patch(net.Socket.prototype, 'connect', (connect) => {
    /** @this {net.Socket} @param {unknown[]} args */
    return function (...args) {
      const { address } = parse(args);
      if (!isRedisAddress(address)) return connect.apply(this, args);
      return this.destroy(new Error(`flowsim keeps a finished test from ${written(address)}`));
    };
  });
}

/**
 * Returns a function that undoes it all.
 * @param {any} global The one that the tests see.
 * @param {{ python: string, seed: number, allow: string[], start: string | null }} settings
 */
function setUp(global, { python, ...settings }) {
  const runner = findRunner(global);
  const file = path.relative(process.cwd(), runner.file);
  const { channel, welcome } = connect(python, { node: process.versions.node, file, ...settings });
  if (typeof welcome === 'string') throw new Error(`flowsim: ${welcome}`);
  SETTINGS.folder = String(welcome.folder);
  takeOver(global, channel, welcome);
  life.install(global);
  dropping.install();
  setRunnerAside();
  failTestsThatWaitInVain(runner);
  global.flowsim = api;

  function tearDown() {
    turns.finish()?.close();
    restoreAll();
    syncBuiltinESMExports();
  }
  runner.attach(watch, () => {
    tearDown();
    keepFromRedis();
  });
  return tearDown;
}

module.exports = { setUp };
