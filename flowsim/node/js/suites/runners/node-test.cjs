// Puts a process of node:test under flowsim.
const { createHook } = require('node:async_hooks');
const { existsSync, realpathSync } = require('node:fs');
const { guardRedis, join } = require('../setup.cjs');
const { beginRun, hasBegunRun } = require('../test-server.cjs');

function nodeOptions() {
  return `${process.execArgv.join(' ')} ${process.env.NODE_OPTIONS ?? ''}`;
}

/** Whether this process only starts others, one for each test file. */
function startsTheFiles() {
  const runsThemItself = /-test-isolation[= ]none\b/.test(nodeOptions());
  return process.execArgv.includes('--test') && !process.env.NODE_TEST_CONTEXT && !runsThemItself;
}

/** Whether this is a tool such as npm or tsx, which got the import through NODE_OPTIONS. */
function isTool() {
  const script = process.argv[1] ?? '';
  const file = existsSync(script) ? realpathSync(script) : script;
  return /\/node_modules\/|\/(pnpm|yarn)[^/]*$/.test(file) && !process.env.NODE_TEST_CONTEXT;
}

/** @param {import('../setup.cjs').Settings} settings */
function attach(settings) {
  if (!process.env.NODE_TEST_CONTEXT) beginRun(settings.python);
  else if (!hasBegunRun() && /--test-global-setup[= ]\S/.test(nodeOptions())) {
    throw new Error(
      'flowsim: Node runs --test-global-setup without any --import, so that code could reach a' +
        ' real Redis. Use --require bullmq-flowsim/register instead.',
    );
  }
  if (startsTheFiles() || isTool()) return guardRedis(settings.python);
  require('node:test'); // so that it keeps the real timers for its timeouts
  const suite = join(globalThis, settings, { file: process.argv[1] ?? '', exitsAfter: 0 });
  // Each test and hook is an async resource. Its function cannot be reached in any other way, short
  // of wrapping `test` itself, which would make every test seem to be defined in this file.
  createHook({
    init(_id, type, _trigger, test) {
      if (type !== 'Test') return;
      /** @type {unknown} */
      let watched;
      Object.defineProperty(test, 'fn', {
        configurable: true,
        get: () => watched,
        set(fn) {
          watched = typeof fn === 'function' ? suite.watch(fn, 1) : fn;
        },
      });
    },
  }).enable();
}

module.exports = { attach };
