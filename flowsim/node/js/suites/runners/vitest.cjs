// Puts a file of vitest 3, 4 or 5 under flowsim. A set-up file calls this before each test file.
const { join, leave } = require('../setup.cjs');

const HOOKS = ['beforeAll', 'afterAll', 'beforeEach', 'afterEach'];

/** @typedef {import('../setup.cjs').Suite} Suite */
/** @typedef {(name: string) => Promise<any>} Import Imports a module as a test file would. */

/** @type {WeakSet<object>} The objects that have been adapted, which later files may share. */
const adapted = new WeakSet();

/** @param {object} object */
function isNew(object) {
  return !adapted.has(object) && Boolean(adapted.add(object));
}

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

/**
 * Keeps the clock still while the worker waits for vitest's main process, as it does to load a
 * module. vitest has no public way to see those calls.
 * @param {any} worker @param {Suite} suite
 */
function holdDuringCalls(worker, suite) {
  if (!isNew(worker.rpc)) return;
  suite.patch(worker, 'rpc', (rpc) => {
    const holding = new Proxy(rpc, {
      get(_, name) {
        if (typeof rpc[name] !== 'function' || String(name).startsWith('$')) return rpc[name];
        const call = (/** @type {unknown[]} */ ...args) => {
          return Promise.resolve(rpc[name](...args)).finally(suite.hold());
        };
        return Object.assign(call, rpc[name]);
      },
    });
    adapted.delete(rpc);
    adapted.add(holding);
    return holding;
  });
}

/** Returns vitest's interface for custom runners. @param {any} vitest @param {Import} load */
async function runnerInterface({ TestRunner }, load) {
  if (TestRunner) {
    return { TestRunner, getFn: TestRunner.getTestFn, getHooks: TestRunner.getSuiteHooks };
  }
  const [runners, suites] = await Promise.all([load('vitest/runners'), load('vitest/suite')]);
  return { TestRunner: runners.VitestTestRunner, getFn: suites.getFn, getHooks: suites.getHooks };
}

/**
 * Extends the runner's class in place, so that a project's own subclass still works.
 * @param {any} prototype @param {Function} getFn @param {Suite} suite @param {() => unknown} onEnd
 */
function extendRunner(prototype, getFn, suite, onEnd) {
  const { onAfterRunFiles } = prototype;
  prototype.runTask = (/** @type {object} */ test) => suite.watch(getFn(test))();
  prototype.onAfterRunFiles = async function (/** @type {unknown} */ files) {
    await onAfterRunFiles?.call(this, files);
    await onEnd();
  };
}

/** @param {any} task @param {Function} getHooks @param {Suite} suite */
function watchHooks(task, getHooks, suite) {
  if (task.type !== 'suite') return;
  for (const hooks of HOOKS.map((name) => getHooks(task)?.[name] ?? [])) {
    for (const [index, hook] of hooks.entries()) hooks[index] = suite.watch(hook);
  }
  for (const inner of task.tasks) watchHooks(inner, getHooks, suite);
}

/**
 * @param {any} global @param {import('../setup.cjs').Settings} settings
 * @param {any} vitest What `import('vitest')` gives. @param {Import} load
 */
function attach(global, settings, vitest, load) {
  const { __vitest_worker__: worker, Date: DateBefore } = global;
  const suite = join(global, settings, { file: worker.filepath });
  if (isNew(suite)) keepVirtualDate(global, DateBefore);
  holdDuringCalls(worker, suite);
  const onEnd = global === globalThis ? suite.endFile : leave;
  const ready = runnerInterface(vitest, load).then(({ TestRunner, getFn, getHooks }) => {
    if (isNew(TestRunner)) extendRunner(TestRunner.prototype, getFn, suite, onEnd);
    return getHooks;
  });
  vitest.beforeAll(async () => watchHooks(worker.current, await ready, suite));
}

module.exports = { attach };
