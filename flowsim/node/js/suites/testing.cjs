// Puts one test file under flowsim, whatever its runner. `setup.cjs` loads this afresh for each.
const { syncBuiltinESMExports } = require('node:module');
const path = require('node:path');
const { setImmediate } = require('node:timers/promises');
const { MessagePort } = require('node:worker_threads');
const waits = require('../faults/waits.cjs');
const { isRedisAddress } = require('../network/redis-clients.cjs');
const { links } = require('../network/virtual-socket.cjs');
const { onRestore, patch, restoreAll } = require('../patching.cjs');
const { keepingAlive, referencedObjects, setAside } = require('../real/handles.cjs');
const { hold, realNow } = require('../real/work.cjs');
const { SETTINGS } = require('../settings.cjs');
const { takeOver } = require('../takeover.cjs');
const turns = require('../turns.cjs');
const sim = require('./api.cjs');
const { makePollingVirtual, unreferenceThoseOfTheRunner } = require('./real-timers.cjs');
const { connect } = require('./test-server.cjs');
const { failRunning, running, watch } = require('./watching.cjs');

// Real milliseconds in which one of the runner's own timers may still end a test's wait.
const GRACE = 100;

/**
 * @typedef {object} Runner
 * @property {string} file The test file, on which its random numbers depend.
 * @property {number} [exitsAfter] For a runner that never says when it has ended: the process may
 *   exit once nothing has happened for so many real milliseconds, and no test is running.
 */

/** Fails a test that waits when nothing is left to happen. @param {Runner} runner */
function handleIdleness({ exitsAfter = Infinity }) {
  function rest() {
    let quietSince = realNow();
    turns.rest((mayStillAct) => {
      const quiet = realNow() - quietSince;
      if (mayStillAct) quietSince = realNow();
      else if (running.size > 0 && quiet > GRACE) failRunning(turns.ask('WhyIdle', {}));
      else if (running.size === 0 && quiet >= exitsAfter) keepingAlive.clear();
    });
  }
  turns.on('Idle', rest);
  turns.on('FailTest', ({ message, is_endless }) => {
    if (running.size > 0) failRunning(message, is_endless);
    else if (is_endless) rest();
    else console.error(`flowsim: ${message}`);
  });
}

/** The ports that are open as a file begins are the runner's, and no work of a test's. */
function beginFile() {
  for (const port of referencedObjects().filter((each) => each instanceof MessagePort)) {
    const giveBack = setAside(port);
    onRestore(() => giveBack(true));
  }
}

/**
 * Closes the file's sockets, apart from Redis's. Node's own pools, such as that of `fetch`, outlive
 * a file and would hand them to the next one.
 */
async function closeSharedSockets() {
  const release = hold();
  const shared = [...links.values()].filter((link) => !isRedisAddress(link.address));
  for (const { socket } of shared) socket.on('error', () => {}).destroy();
  if (shared.length > 0) await setImmediate();
  release();
}

function tearDown() {
  turns.finish()?.close();
  restoreAll();
  syncBuiltinESMExports();
}

/**
 * Returns what the code for each runner needs.
 * @param {any} global The one that the tests see.
 * @param {import('./setup.cjs').Settings} settings
 * @param {Runner} runner
 */
function setUp(global, { python, seed, allow, start }, runner) {
  const file = path.relative(process.cwd(), runner.file);
  const opened = { node: process.versions.node, file, seed, allow, start };
  const { channel, welcome } = connect(python, opened);
  if (typeof welcome === 'string') throw new Error(`flowsim: ${welcome}`);
  SETTINGS.folder = String(welcome.folder);
  takeOver(global, channel, welcome);
  waits.install(global, true);
  if (runner.exitsAfter !== 0) keepingAlive.add(runner);
  unreferenceThoseOfTheRunner();
  makePollingVirtual(global);
  handleIdleness(runner);
  /** @param {unknown} options @param {NodeJS.Require} [testRequire] */
  const explore = (options, testRequire) => {
    return require('../exploring/explore.cjs').explore(global, sim, options, testRequire);
  };
  global.flowsim = { ...sim, explore };
  /** Lets the clock rest until the process has another file to run. */
  const endFile = () => void turns.tell('EndedFile', {});
  return { watch, hold, patch, beginFile, endFile, closeSharedSockets, tearDown };
}

module.exports = { setUp };
