// A test's `explore`. Python makes the search, and has this process make each of its runs in a
// new simulation. `search/in_tests.py` and `search/borrowing.py` are the other side.
const { syncBuiltinESMExports } = require('node:module');
const { processing } = require('../bullmq.cjs');
const { current } = require('../faults/life.cjs');
const places = require('../faults/places.cjs');
const { watchedFetch } = require('../faults/request-waits.cjs');
const { scene } = require('../faults/waiter.cjs');
const { isRedisClient, onNewEmitter } = require('../network/redis-clients.cjs');
const { servers } = require('../network/servers.cjs');
const { links } = require('../network/virtual-socket.cjs');
const random = require('../random.cjs');
const { realNow } = require('../real/work.cjs');
const timers = require('../timers.cjs');
const { ask, on, state, tell } = require('../turns.cjs');
const { seeAssertions, seeUncaughtErrors } = require('./failures.cjs');
const { OwnModules } = require('./modules.cjs');
const processes = require('./process.cjs');
const { Run } = require('./run.cjs');

// A search stops this many real milliseconds before its test's timeout, so that it can say why.
const MARGIN = 500;

/** @type {Search | undefined} */
let search;
let isInstalled = false;

class Search {
  /** @type {InstanceType<typeof Run> | undefined} */
  run;
  #global;
  #test;
  #timeout;
  #deadline;
  #epochOfTheFile = state.epoch;
  #timersOfTheFile = new Set(timers.waiting.keys());
  /** @type {{ original: unknown, watched: unknown } | undefined} */
  #fetch;

  /** @param {any} global @param {import('./run.cjs').Test} test @param {boolean} isReplay */
  constructor(global, test, isReplay) {
    this.isReplay = isReplay;
    this.#global = global;
    this.#test = test;
    this.#timeout = timeoutOfTest(global);
    this.#deadline = realNow() + this.#timeout - MARGIN;
  }

  /** @param {import('../messages').Events['BeginRun']} begin */
  beginRun({ epoch, seed }) {
    this.#moveTo(epoch);
    const run = new Run(this.#test);
    this.run = run;
    if (realNow() > this.#deadline) {
      const reason = `the test's timeout of ${this.#timeout} ms was about to pass. Raise it`;
      return run.end(undefined, reason);
    }
    return run.play(() => {
      random.reseed(seed);
      this.#watchFetch();
    });
  }

  finish() {
    this.#moveTo(this.#epochOfTheFile);
    this.#test.modules.restore();
    if (this.#fetch && this.#global.fetch === this.#fetch.watched) {
      this.#global.fetch = this.#fetch.original;
    }
  }

  /** Reports calls of `fetch` as waits. It is done for each run, since a mock may replace it. */
  #watchFetch() {
    const original = this.#global.fetch;
    if (!original || original === this.#fetch?.watched) return;
    const watched = watchedFetch(original);
    // A test may ask the mock how it was called.
    this.#global.fetch = new Proxy(original, {
      apply: (_, self, args) => watched.apply(self, args),
    });
    this.#fetch = { original, watched: this.#global.fetch };
  }

  /** Moves the test's own timers and servers to the next simulation. @param {number} epoch */
  #moveTo(epoch) {
    state.epoch = epoch;
    timers.dropThoseOfTheDead();
    for (const [number, timer] of [...timers.waiting]) {
      if (!this.#timersOfTheFile.has(number)) timer.refresh();
    }
    for (const { socket } of [...links.values()]) socket.destroy();
    for (const place of servers.keys()) ask('Listen', { place });
  }
}

/** Returns the real milliseconds that the running test may take, if its runner says.
 * @param {any} global @returns {number} */
function timeoutOfTest(global) {
  const key = Object.getOwnPropertySymbols(global).find((symbol) => {
    return symbol.description === 'JEST_STATE_SYMBOL';
  });
  const jest = key && global[key];
  const ofJest = jest && (jest.currentlyRunningTest?.timeout || jest.testTimeout);
  return global.__vitest_worker__?.current?.timeout || ofJest || Infinity;
}

/** @param {any} global */
function install(global) {
  const fail = (/** @type {unknown} */ error) => search?.run?.end(error);
  processes.install(global);
  processes.muteOutput(global, () => search?.isReplay === false);
  seeAssertions(global, fail);
  seeUncaughtErrors(() => search !== undefined, fail);
  // A client that `run` leaves open would reconnect in every later run.
  onNewEmitter((emitter) => {
    const owner = current.getStore();
    if (!(owner instanceof Run) || !isRedisClient(emitter)) return;
    owner.onCrash(() =>
      current.run(owner, async () => /** @type {any} */ (emitter).disconnect()).catch(() => {}),
    );
  });
  scene.afterFault = () => search?.run?.takeOrders();
  on('ProcessesChanged', scene.afterFault);
  on('BeginRun', (begin) => search?.beginRun(begin));
  on('CloseRun', () => {
    search?.run?.crash();
    ask('RunClosed', {});
  });
  syncBuiltinESMExports();
}

/** @param {any} options */
function checkFunctions({ processes: given, beforeRun, run }) {
  const isFunction = (/** @type {unknown} */ value) => typeof value === 'function';
  const functions = Object.values(given ?? {});
  if (functions.length === 0 || !functions.every(isFunction) || Array.isArray(given)) {
    throw new TypeError("explore: give `processes`, as in { api: () => import('./api') }.");
  }
  if (!isFunction(run)) throw new TypeError('explore: `run` must be a function.');
  if (beforeRun !== undefined && !isFunction(beforeRun)) {
    throw new TypeError('explore: `beforeRun` must be a function.');
  }
}

/**
 * @param {any} global The one that the tests see. @param {object} sim
 * @param {any} given The user's options. @param {NodeJS.Require} [testRequire]
 */
async function explore(global, sim, given, testRequire) {
  checkFunctions(given ?? {});
  if (search) throw new Error('explore: another search is running. Await one before the next.');
  if (!isInstalled) install(global);
  isInstalled = true;
  const { processes: functions, beforeRun, run, ...options } = given;
  const modules = new OwnModules(global, testRequire);
  if (modules.isCompiledInMemory) places.hooks.addressOfMap = (file) => modules.addressOfMap(file);
  const test = { processes: functions, beforeRun, run, sim, modules };
  const ours = new Search(global, test, options.replay !== undefined);
  const { around, injects } = processing;
  Object.assign(processing, {
    around: (/** @type {unknown} */ _, /** @type {Function} */ call) => call(),
    injects: true,
  });
  [search, scene.isWatched] = [ours, true];

  /** @type {import('../messages').Events['Explored']} */
  const answer = await new Promise((resolve) => {
    on('Explored', resolve);
    tell('Explore', { processes: Object.keys(functions), options });
  });
  [search, scene.isWatched] = [undefined, false];
  Object.assign(processing, { around, injects });
  ours.finish();
  if (answer.failure === null) {
    return { runs: answer.runs, exhaustive: answer.is_exhaustive, coverage: answer.coverage };
  }
  const cause = answer.is_find ? ours.run?.error : undefined;
  throw new Error(answer.failure, cause === undefined ? {} : { cause });
}

module.exports = { explore };
