// Puts a process of mocha under flowsim. mocha loads all its files before it runs any, so they
// share one simulation, or with --parallel one for each worker.
const { existsSync, realpathSync } = require('node:fs');
const path = require('node:path');
const { guardRedis, join, leave } = require('../setup.cjs');
const { beginRun } = require('../test-server.cjs');

const SCRIPT = /^(.*\/node_modules\/mocha)\/(bin\/_?mocha|lib\/cli\/cli|lib\/nodejs\/worker)\b/;

/** Returns mocha's folder and the name of its script, if this process is mocha's. */
function findMocha() {
  const script = process.argv[1] ?? '';
  const found = SCRIPT.exec(existsSync(script) ? realpathSync(script) : script);
  return found && { folder: found[1], script: path.basename(found[2]) };
}

/** @param {string} folder @param {string} name Its ending differs between versions. */
function loadPart(folder, name) {
  const file = path.join(folder, 'lib', name);
  return require(existsSync(`${file}.cjs`) ? `${file}.cjs` : file);
}

/** @param {any} Mocha @param {import('../setup.cjs').Suite} suite @param {() => unknown} onEnd */
function watchRuns(Mocha, suite, onEnd) {
  const watched = new WeakSet();
  suite.patch(Mocha.Runnable.prototype, 'run', (run) => {
    /** @this {any} @param {Function} done */
    return function (done) {
      if (typeof this.fn === 'function' && !watched.has(this.fn)) {
        this.fn = suite.watch(this.fn, 0);
        watched.add(this.fn);
      }
      return run.call(this, done);
    };
  });
  suite.patch(Mocha.prototype, 'run', (run) => {
    /** @this {unknown} @param {Function} [done] */
    return function (done) {
      return run.call(this, async (/** @type {unknown} */ failures) => {
        await onEnd();
        done?.(failures);
      });
    };
  });
}

/**
 * @param {import('../setup.cjs').Settings} settings
 * @param {{ folder: string, script: string }} mocha
 * @param {string} importOption Makes another Node process load flowsim too.
 */
function attach(settings, { folder, script }, importOption) {
  // mocha is loaded first, so that it keeps the real clock for its timeouts and its report.
  const Mocha = loadPart(folder, 'mocha');
  const isWorker = script === 'worker';
  const options = isWorker
    ? {}
    : loadPart(folder, 'cli/options').loadOptions(process.argv.slice(2));
  const { isNodeFlag } = loadPart(folder, 'cli/node-flags');
  const isNodeOption = (/** @type {string} */ name) => name === 'node-option' || isNodeFlag(name);
  if (script === 'mocha' && Object.keys(options).some(isNodeOption)) {
    // mocha is about to start a new Node with those options, which would drop our `--import`.
    process.env.NODE_OPTIONS = `${process.env.NODE_OPTIONS ?? ''} ${importOption}`;
    return;
  }
  if (!isWorker) beginRun(settings.python);
  if (options.parallel && (options.jobs ?? 2) > 1) return guardRedis(settings.python);
  const suite = join(globalThis, settings, { file: '' });
  watchRuns(Mocha, suite, isWorker || options.watch ? suite.endFile : leave);
}

module.exports = { attach, findMocha };
