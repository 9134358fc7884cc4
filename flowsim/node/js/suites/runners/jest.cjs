// Puts a file of jest 29 or 30 under flowsim.
const { join, leave } = require('../setup.cjs');

// jest says nothing to a set-up file when a test file fails to load, or runs no test. So the
// process may exit after this many real milliseconds in which nothing has happened.
const EXITS_AFTER = 1000;
// These are Node's own. Those of an environment such as jsdom would not be seen as the runner's.
const REAL_TIMERS = { setTimeout, clearTimeout };

/** @typedef {import('../setup.cjs').Settings} Settings */

/** @param {any} block One of jest-circus's. @param {import('../setup.cjs').Suite} suite */
function watchAll(block, suite) {
  for (const part of [...block.hooks, ...block.children]) {
    if (part.type === 'describeBlock') watchAll(part, suite);
    else if (part.fn) part.fn = suite.watch(part.fn, 0);
  }
}

/** jest sets its status only at the end, so an earlier exit would count as a pass. */
function failIfUnfinished() {
  process.exitCode ||= 1;
}

/**
 * Does the work of jest's `testRunner`.
 * @param {() => Promise<unknown>} runCircus
 * @param {any} environment @param {Settings} settings @param {string} file
 */
async function runFile(runCircus, environment, settings, file) {
  const { global, handleTestEvent } = environment;
  const suite = join(global, settings, { file });
  environment.handleTestEvent = (/** @type {any} */ event, /** @type {any} */ state) => {
    if (event.name === 'run_start') watchAll(state.rootDescribeBlock, suite);
    return handleTestEvent?.call(environment, event, state);
  };
  // jest-circus takes its timers from the global object as it loads, and timeouts must stay real.
  const { setTimeout, clearTimeout } = global;
  Object.assign(global, REAL_TIMERS);
  const result = runCircus();
  Object.assign(global, { setTimeout, clearTimeout });
  process.on('exit', failIfUnfinished);
  return result.finally(() => process.off('exit', failIfUnfinished) && leave());
}

/**
 * Does the same from a file in `setupFilesAfterEnv`, for which jest has no public interface.
 * @param {any} global @param {Settings} settings
 */
function attach(global, settings) {
  const file = global.expect.getState().testPath;
  const suite = join(global, settings, { file, exitsAfter: EXITS_AFTER });
  const key = Object.getOwnPropertySymbols(global).find((symbol) => {
    return symbol.description === 'JEST_STATE_SYMBOL';
  });
  global.afterAll(leave);
  global.beforeAll(() => {
    const root = global[/** @type {symbol} */ (key)].rootDescribeBlock;
    // Our `afterAll` must run last. jest holds the hook objects already, so their contents move.
    const hooks = root.hooks.filter((/** @type {any} */ hook) => hook.type === 'afterAll');
    const contents = hooks.map((/** @type {object} */ hook) => ({ ...hook }));
    const own = contents.findIndex((/** @type {any} */ hook) => hook.fn === leave);
    contents.push(...contents.splice(own, 1));
    for (const hook of hooks) Object.assign(hook, contents.shift());
    watchAll(root, suite);
  });
}

module.exports = { attach, runFile };
