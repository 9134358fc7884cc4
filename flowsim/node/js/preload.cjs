// Node loads this first in every process and thread that flowsim's command leads to. It takes
// over the application, and leaves launchers such as npm, npx and tsx on the real clock.
const { existsSync, realpathSync, writeFileSync } = require('node:fs');
const Module = require('node:module');
const { isMainThread } = require('node:worker_threads');
const { patch, restoreAll } = require('./patching.cjs');
const { SETTINGS, environmentFor } = require('./settings.cjs');

const TOOL = /\/node_modules\/|\/(corepack|npm|npx|pnpm|pnpx|yarn)(-[\w.]+)?(\.[cm]?js)?$/;
// These tools run the application inside their own process.
const RUNNER = /\/node_modules\/(ts-node|vite-node|jiti)\//;
const REDIS_MODULE = /(^|\/node_modules\/)(bullmq|ioredis|redis|@redis\/client)($|\/)/;

/** @returns {never} */
function die() {
  // A thread that exits leaves its process running. Python kills what a process leaves behind.
  if (isMainThread) process.kill(process.pid, 'SIGKILL');
  process.removeAllListeners('exit');
  return process.exit(1);
}

function join() {
  const { Channel } = require('./channel.cjs');
  const { takeOver } = require('./takeover.cjs');
  const { reportIfAssertion } = require('./bullmq.cjs');
  const turns = require('./turns.cjs');
  const { child = null, isPiped = [], isStructured = false } = SETTINGS;
  const channel = new Channel(SETTINGS.socket, die);
  takeOver(globalThis, channel, channel.hello({ child }));
  if (child !== null) require('./children.cjs').connectToParent({ isPiped, isStructured });
  Object.assign(process.env, environmentFor(process.env, { isOutside: true }));

  turns.handlers.signal = (/** @type {NodeJS.Signals} */ signal) => {
    if (!isMainThread) process.exit(1);
    if (signal === 'SIGKILL' || !process.emit(signal, signal)) {
      turns.finish();
      process.kill(process.pid, signal);
    }
  };
  patch(process, 'emit', (emit) => (/** @type {string} */ event, /** @type {any[]} */ ...args) => {
    if (/^(unhandledRejection|uncaughtExceptionMonitor)$/.test(event)) reportIfAssertion(args[0]);
    const hadListeners = emit.call(process, event, ...args);
    if (event === 'exit') turns.finish();
    return hadListeners;
  });
  // A signal that the process sends to itself must not race with the clock.
  patch(process, 'kill', (kill) => (/** @type {number} */ pid, signal = 'SIGTERM') => {
    if (pid !== process.pid || !process.listenerCount(signal)) return kill(pid, signal);
    return Boolean(turns.tell('kill', null, signal));
  });
}

function stayOutside() {
  require('./outside.cjs').blockRedis((address) => {
    // Python may be waiting for another process, and finds this when it next looks.
    writeFileSync(`${SETTINGS.socket}.refused`, address);
    return die();
  });
}

/** A tool turns out to be the application if it loads a Redis client. */
function joinOnLoadingRedis() {
  let hasJoined = false;
  patch(Module, '_load', (load) => (/** @type {string} */ name, /** @type {any[]} */ ...rest) => {
    if (REDIS_MODULE.test(name) && !hasJoined) {
      hasJoined = true;
      restoreAll();
      join();
    }
    return load.call(Module, name, ...rest);
  });
}

function isTool() {
  const script = process.argv[1] ?? '';
  const file = existsSync(script) ? realpathSync(script) : script;
  return TOOL.test(file) && !RUNNER.test(file);
}

if (SETTINGS.child) join();
else if (SETTINGS.isOutside || !isMainThread) stayOutside();
else if (!isTool()) join();
else {
  stayOutside();
  joinOnLoadingRedis();
}
