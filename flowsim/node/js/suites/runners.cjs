// What flowsim needs of vitest and of jest: to know when a test or a hook is running, and to be
// able to fail it. Neither has a public way for a set-up file to do that.
const { createRequire } = require('node:module');
const { pathToFileURL } = require('node:url');
const { patch } = require('../patching.cjs');
const { hold } = require('../real/work.cjs');
const { makePollingVirtual } = require('./real-timers.cjs');

// Calls with which a vitest worker loads a module from the main process.
const LOADING_CALL = /^(fetch|resolve|resolveId|transform)$/;

/**
 * @typedef {object} Runner
 * @property {string} file The test file.
 * @property {() => boolean} isWorking Whether a test may be waiting for the runner itself.
 * @property {(watch: Watch, onEnd: () => void) => void} attach
 */
/** @typedef {(testOrHook: Function, takesDone: boolean) => Function} Watch */

/**
 * Keeps Date virtual. After vi.setSystemTime, vitest puts back the Date that it found before
 * any set-up file ran.
 * @param {any} global @param {DateConstructor} RealDate
 */
function keepVirtualDate(global, RealDate) {
  const VirtualDate = global.Date;
  let current = VirtualDate;
  Object.defineProperty(global, 'Date', {
    get: () => current,
    set(value) {
      current = value === RealDate ? VirtualDate : value;
    },
  });
}

/** @param {any} global @returns {Runner} */
function vitest(global) {
  const { __vitest_worker__: worker, Date: RealDate } = global;
  let callsToMainProcess = 0;
  return {
    file: worker.filepath,
    isWorking: () => callsToMainProcess > 0,
    attach(watch) {
      keepVirtualDate(global, RealDate);
      makePollingVirtual(global);
      patch(worker, 'rpc', (rpc) => {
        return new Proxy(rpc, {
          get(_, name) {
            if (typeof rpc[name] !== 'function') return rpc[name];
            const counted = (/** @type {unknown[]} */ ...args) => {
              const release = LOADING_CALL.test(String(name)) ? hold() : () => {};
              callsToMainProcess++;
              return Promise.resolve(rpc[name](...args)).finally(() => {
                callsToMainProcess--;
                release();
              });
            };
            return Object.assign(counted, rpc[name]);
          },
        });
      });
      global.__vitest_index__.beforeAll(async () => {
        const home = createRequire(worker.filepath).resolve('vitest/package.json');
        const url = pathToFileURL(createRequire(home).resolve('@vitest/runner'));
        const { getFn, getHooks, setFn } = await import(url.href);
        const tasks = [worker.current];
        for (const task of tasks) {
          if (task.type === 'suite') {
            tasks.push(...task.tasks);
            for (const hooks of Object.values(getHooks(task) ?? {})) {
              hooks.splice(
                0,
                Infinity,
                ...hooks.map((/** @type {Function} */ h) => watch(h, false)),
              );
            }
          } else if (getFn(task)) setFn(task, watch(getFn(task), false));
        }
      });
    },
  };
}

/** @param {any} global @returns {Runner} */
function jest(global) {
  const key = Object.getOwnPropertySymbols(global).find((symbol) => {
    return symbol.description === 'JEST_STATE_SYMBOL';
  });
  return {
    file: global.expect.getState().testPath,
    isWorking: () => false,
    attach(watch, onEnd) {
      global.afterAll(onEnd);
      global.beforeAll(() => {
        const root = global[/** @type {symbol} */ (key)].rootDescribeBlock;
        // jest has listed the hooks already, so ours becomes the last by trading places.
        const lastHooks = root.hooks.filter((/** @type {any} */ hook) => hook.type === 'afterAll');
        const contents = lastHooks.map((/** @type {object} */ hook) => ({ ...hook }));
        contents.push(
          ...contents.splice(
            contents.findIndex((/** @type {any} */ h) => h.fn === onEnd),
            1,
          ),
        );
        for (const hook of lastHooks) Object.assign(hook, contents.shift());
        const parts = [root];
        for (const part of parts) {
          if (part.type === 'describeBlock') parts.push(...part.hooks, ...part.children);
          else if (part.fn) part.fn = watch(part.fn, part.fn.length > 0);
        }
      });
    },
  };
}

/** @param {any} global @returns {Runner} */
function findRunner(global) {
  if (global.__vitest_worker__) return vitest(global);
  if (global.beforeAll && global.expect?.getState) return jest(global);
  throw new Error(
    "flowsim's set-up file belongs in vitest's `setupFiles` or jest's `setupFilesAfterEnv`." +
      ' To run an application, use `flowsim run`.',
  );
}

module.exports = { findRunner };
