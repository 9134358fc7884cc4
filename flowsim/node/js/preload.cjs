// Node loads this first in every process and thread that flowsim's command leads to. The
// application joins the run. Launchers such as npm, npx and tsx stay outside it, on the real
// clock, and so do most of the programs and threads that the application starts.
const EventEmitter = require('node:events');
const { existsSync, realpathSync } = require('node:fs');
const Module = require('node:module');
const net = require('node:net');
const { isMainThread } = require('node:worker_threads');
const { Channel } = require('./channel.cjs');
const { isBullmqObject, isRedisClient } = require('./network/redis-clients.cjs');
const { patch, restoreAll } = require('./patching.cjs');
const { SETTINGS, channelPath } = require('./settings.cjs');
require('./add-ons.cjs'); // now, since a process may load one before it joins the run

const LAUNCHER = /\/node_modules\/|\/(corepack|npm|npx|pnpm|pnpx|yarn)(-[\w.]+)?(\.[cm]?js)?$/;
// These tools always run the application inside their own process.
const LOADER = /\/node_modules\/(ts-node|vite-node|jiti)\//;
const REDIS_MODULE = /(^|\/node_modules\/)(bullmq|ioredis|redis|@redis\/client)($|\/)/;
// The name of one of BullMQ's scripts, which a bundler leaves as it is.
const BUNDLED_BULLMQ = 'moveToWaitingChildren';

/** @returns {never} */
function die() {
  // A thread that exits leaves its process running. Python kills what a process leaves behind.
  if (isMainThread) process.kill(process.pid, 'SIGKILL');
  process.removeAllListeners('exit');
  return process.exit(1);
}

/** @param {boolean} [isLate] Whether some of its script has run already. */
function join(isLate = false) {
  const { takeOver } = require('./takeover.cjs');
  const { reportIfAssertion } = require('./bullmq.cjs');
  const turns = require('./turns.cjs');
  const { child = null, isPiped = [], isStructured = false } = SETTINGS;
  const channel = new Channel(channelPath(), die);
  const hello = { node: process.versions.node, child, is_late: isLate };
  takeOver(globalThis, channel, channel.ask('Hello', hello));
  if (child !== null) require('./children.cjs').connectToParent({ isPiped, isStructured });

  turns.on('Signal', ({ signal }) => {
    if (!isMainThread) process.exit(1);
    if (signal === 'SIGKILL' || !(/** @type {EventEmitter} */ (process).emit(signal, signal))) {
      turns.finish();
      process.kill(process.pid, signal);
    }
  });
  patch(process, 'emit', (emit) => (/** @type {string} */ event, /** @type {any[]} */ ...args) => {
    if (event === 'unhandledRejection' || event === 'uncaughtExceptionMonitor') {
      reportIfAssertion(args[0]);
    }
    const hadListeners = emit.call(process, event, ...args);
    if (event === 'exit') turns.finish();
    return hadListeners;
  });
  // A signal that the process sends to itself must not race with the clock.
  patch(process, 'kill', (kill) => (/** @type {number} */ pid, signal = 'SIGTERM') => {
    if (pid !== process.pid || !process.listenerCount(signal)) return kill(pid, signal);
    turns.tell('Kill', { child: null, signal });
    return true;
  });
}

/** @param {'launcher' | 'child'} outsider */
function stayOutside(outsider) {
  /** @type {import('./channel.cjs').Ask} */
  function ask(name, fields) {
    const channel = new Channel(channelPath(), die);
    const answer = channel.ask(name, fields);
    channel.close();
    return answer;
  }
  const script = isMainThread ? (process.argv[1] ?? 'node') : 'a thread';
  const guards = require('./network/guards.cjs');
  guards.guardEverything((use) => ask('MayReach', { ...use, outsider, script }));
  guards.observeServers((place) => ask('Serving', { place, pid: process.pid }));
  require('./inheriting.cjs').passOn({ isOutside: outsider === 'child' });
  Module.syncBuiltinESMExports();
}

/**
 * Joins when a launcher proves to be the application, as `next start` does: when it loads or makes
 * a Redis client, or listens on a port.
 */
function joinOnceItIsTheApplication() {
  let hasJoined = false;
  /**
   * @param {any} owner @param {string} name
   * @param {(self: any, ...args: any[]) => boolean} isSign
   */
  function joinAt(owner, name, isSign) {
    patch(owner, name, (original) => {
      /** @this {unknown} @param {unknown[]} args */
      return function (...args) {
        if (hasJoined || !isSign(this, ...args)) return original.apply(this, args);
        hasJoined = true;
        restoreAll();
        join(true);
        // Joining has patched EventEmitter again, and the new patch must see this object too.
        return (owner === EventEmitter ? owner[name] : original).apply(this, args);
      };
    });
  }
  joinAt(Module, '_load', (_, name) => REDIS_MODULE.test(name));
  joinAt(Module.prototype, '_compile', (_, source) => source.includes(BUNDLED_BULLMQ));
  joinAt(EventEmitter, 'init', (emitter) => isRedisClient(emitter) || isBullmqObject(emitter));
  joinAt(net.Server.prototype, 'listen', (_, where) => /^\d+$/.test(where?.port ?? where));
}

function isLauncher() {
  const script = process.argv[1] ?? '';
  const file = existsSync(script) ? realpathSync(script) : script;
  return LAUNCHER.test(file) && !LOADER.test(file);
}

if (!SETTINGS.folder)
  die(); // its environment has been emptied, so nothing could guard it
else if (SETTINGS.child) join();
else if (SETTINGS.isOutside || !isMainThread) stayOutside('child');
else if (!isLauncher()) join();
else {
  stayOutside('launcher');
  joinOnceItIsTheApplication();
}
