// Deals with the real timers that a test runner kept for itself before flowsim took over.
const { createHook } = require('node:async_hooks');
const { setTimeout: setRealTimeout, clearTimeout: clearRealTimeout } = require('node:timers');
const { onRestore, patch, patchGetter } = require('../patching.cjs');
const { callers, fileOf } = require('../stacks.cjs');
const timers = require('../timers.cjs');

const LONGEST_DELAY_SOUGHT = 60_000;
const RUNNER = /\/node_modules\/(@?vitest|@?jest|jest-[\w-]+|tinypool|birpc|mocha|workerpool)\//;
// The file of vi.waitFor, vi.waitUntil and expect.poll, in vitest 3, 4 and 5.
const POLLING_HELPERS = /\/vitest\/dist\/chunks\/(vi|test|index)\.[\w-]+\.js/;

/**
 * A runner's timers, such as a test's timeout, are no work that the test waits for. Any other real
 * timer keeps Node from being idle, and so holds the clock to real time.
 */
function unreferenceThoseOfTheRunner() {
  const unreferenced = new Set(referencedTimers().map((timer) => timer.unref()));
  const hook = createHook({
    init(_id, type, _trigger, /** @type {any} */ timer) {
      if (type !== 'Timeout' || !timer.hasRef?.()) return;
      const file = callers(12)
        .map(fileOf)
        .find((each) => each && !each.startsWith('node:'));
      if (!RUNNER.test(file ?? '')) return;
      for (const each of unreferenced) if (each._destroyed) unreferenced.delete(each);
      unreferenced.add(timer.unref());
    },
  }).enable();
  onRestore(() => {
    hook.disable();
    for (const timer of unreferenced) timer.ref();
  });
}

/**
 * Finds the real timers that are set already, such as that of jest's progress line. Node gives only
 * their number, but it links the timers that have the same delay.
 * @returns {any[]}
 */
function referencedTimers() {
  const count = process.getActiveResourcesInfo().filter((name) => name === 'Timeout').length;
  const found = [];
  for (let delay = 1; found.length < count && delay <= LONGEST_DELAY_SOUGHT; delay++) {
    const probe = /** @type {any} */ (setRealTimeout(() => {}, delay));
    for (let each = probe._idleNext; each !== probe; each = each._idleNext) {
      if (each.hasRef?.()) found.push(each);
    }
    clearRealTimeout(probe);
  }
  return found;
}

/**
 * Puts vitest's polling helpers on the virtual clock, where a test's own loop would be. They avoid
 * the global timers so that fake timers cannot stop them.
 * @param {any} global
 */
function makePollingVirtual(global) {
  const key = Object.getOwnPropertySymbols(global).find((symbol) => {
    return symbol.description === 'vitest:SAFE_TIMERS';
  });
  if (!key) return;
  for (const name of /** @type {const} */ (['setTimeout', 'setInterval'])) {
    patchGetter(global[key], name, (real) => {
      const [_getSafeTimers, user] = callers(8);
      return user && POLLING_HELPERS.test(fileOf(user)) ? timers[name] : real;
    });
  }
  for (const name of ['clearTimeout', 'clearInterval']) patch(global[key], name, timers.clearing);
}

module.exports = { makePollingVirtual, unreferenceThoseOfTheRunner };
