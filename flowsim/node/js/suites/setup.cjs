// The way in for every test runner. A runner may use one process for many test files. Files that
// share a global object share their modules, and so one simulation. Any other file gets a new
// simulation, and new copies of flowsim's modules with no state left from the last.
const path = require('node:path');
const { guardRedis } = require('./stand-in.cjs');

const FLOWSIM = path.dirname(__dirname);
const LASTING = [__filename, path.join(__dirname, 'runners'), path.join(FLOWSIM, 'add-ons.cjs')];

/**
 * @typedef {object} Settings
 * @property {string} python The program that runs flowsim's engine.
 * @property {unknown} seed
 * @property {unknown} allow
 * @property {unknown} start
 */
/** @typedef {ReturnType<typeof import('./testing.cjs').setUp>} Suite */

/** @type {{ global: object, suite: Suite } | undefined} */
let current;

/**
 * Puts a global object under flowsim, unless it is already.
 * @param {object} global The one that the tests see.
 * @param {Settings} settings
 * @param {import('./testing.cjs').Runner} runner
 */
function join(global, settings, runner) {
  if (current?.global !== global) {
    current?.suite.tearDown();
    current = undefined;
    guardRedis(settings.python);
    forgetModules();
    current = { global, suite: require('./testing.cjs').setUp(global, settings, runner) };
  }
  current.suite.beginFile();
  return current.suite;
}

function forgetModules() {
  for (const [file, loaded] of Object.entries(require.cache)) {
    if (!file.startsWith(FLOWSIM) || !loaded) continue;
    if (LASTING.some((start) => file.startsWith(start))) loaded.children = [];
    else delete require.cache[file];
  }
}

/** Gives the process back to its runner. */
async function leave() {
  const suite = current?.suite;
  current = undefined;
  await suite?.closeSharedSockets();
  suite?.tearDown();
}

module.exports = { join, leave, guardRedis };
