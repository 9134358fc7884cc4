// Knows which tests and hooks are running, and can fail them.
const life = require('../faults/life.cjs');
const { keepingAlive } = require('../real/handles.cjs');
const turns = require('../turns.cjs');

/** @type {Set<RunningTest>} */
const running = new Set();

/** A test or a hook. Its code runs as part of it, so that its timers stop if it proves endless. */
class RunningTest {
  isDead = false;
  wasFailed = false;
  outer = life.current.getStore();
  #start = turns.state.now;

  /** @param {(error: Error) => void} fail */
  constructor(fail) {
    this.fail = fail;
    running.add(this);
    keepingAlive.add(this);
    turns.tell('BeganTest', {});
  }

  /** @param {() => any} code */
  run(code) {
    try {
      return life.current.run(this, code);
    } catch (error) {
      this.end();
      throw error;
    }
  }

  end() {
    running.delete(this);
    keepingAlive.delete(this);
  }

  /** Adds to an error what went wrong with the flows that the test added. @param {any} error */
  explain(error) {
    const { message, stack } = error ?? {};
    if (!running.has(this) || typeof message !== 'string' || typeof stack !== 'string') return;
    const told = message + (turns.ask('WhyFailed', { since: this.#start }) ?? '');
    if (told === message) return;
    // jest writes its own message for a failure of node:assert, unless it was given one.
    if (error.generatedMessage) error.generatedMessage = false;
    // Some errors are read-only, and Reflect.set does not throw for those.
    Reflect.set(error, 'message', told);
    Reflect.set(error, 'stack', stack.split(message).join(message && told));
  }
}

/** @param {(done: Function) => unknown} call @param {Function} done The runner's own. */
function runUntilDone(call, done) {
  const test = new RunningTest((error) => done(error));
  /** @param {unknown[]} args */
  function ownDone(...args) {
    test.explain(args[0]);
    test.end();
    if (!test.wasFailed) life.current.exit(() => done(...args));
  }
  return test.run(() => call(Object.assign(ownDone, done)));
}

/** @param {() => any} call */
function runUntilSettled(call) {
  let fail = (/** @type {Error} */ _error) => {};
  const test = new RunningTest((error) => fail(error));
  const result = test.run(call);
  if (typeof result?.then !== 'function') {
    test.end();
    return result;
  }
  return new Promise((resolve, reject) => {
    fail = reject;
    result.then(resolve, (/** @type {unknown} */ error) => {
      test.explain(error);
      reject(error);
    });
  }).finally(() => test.end());
}

/**
 * Wraps a test or a hook so that flowsim can fail it.
 * @param {Function} testOrHook
 * @param {number} [doneAt] The place among its arguments at which it may take a callback.
 */
function watch(testOrHook, doneAt = Infinity) {
  return new Proxy(testOrHook, {
    apply(target, self, args) {
      if (target.length <= doneAt || typeof args[doneAt] !== 'function') {
        return runUntilSettled(() => Reflect.apply(target, self, args));
      }
      const call = (/** @type {Function} */ done) => target.apply(self, args.with(doneAt, done));
      return runUntilDone(call, args[doneAt]);
    },
  });
}

/** Fails each running test, unless it only waits for a test inside it. @param {string} message */
function failRunning(message, isEndless = false) {
  const outers = new Set([...running].map((test) => test.outer));
  for (const test of [...running].filter((each) => !outers.has(each))) {
    const error = new Error(message);
    error.stack = `Error: ${message}`;
    Object.assign(test, { isDead: isEndless, wasFailed: true }).end();
    test.fail(error);
  }
}

module.exports = { failRunning, running, watch };
