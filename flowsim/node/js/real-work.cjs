// Knows whether the process is waiting for something real: a file, a thread, another program or
// an allowed server. Virtual time stands still until it is over.
const asyncHooks = require('node:async_hooks');
const crypto = require('node:crypto');
const workerThreads = require('node:worker_threads');
const zlib = require('node:zlib');
const { patch } = require('./patching.cjs');

const realNow = performance.now.bind(performance);
// Node's names for requests that are under way, such as FSReqCallback and ConnectWrap.
const REQUEST = /Req|Wrap$/;
const HANDLE = /^(Pipe|TTY|TCPSocket|TCPServer|UDP|Process|Signal|FSEvent)Wrap$/;
const ASYNC_CRYPTO = [
  ...['checkPrime', 'generateKey', 'generateKeyPair', 'generatePrime'],
  ...['hkdf', 'pbkdf2', 'scrypt', 'sign', 'verify'],
];
const JAVASCRIPT_RESOURCES = ['Immediate', 'Microtask', 'TickObject', 'Timeout'];
const SYNCHRONOUS_ADD_ON = /msgpackr|better.sqlite3/;
// A thread or an add-on that has not answered after this many real milliseconds is taken to be
// idle. Neither says whether it is working.
const LONGEST_SILENCE = 10_000;

/** @type {Set<() => boolean>} Each says whether its work is still going on. */
const checks = new Set();
/** @type {Map<object, number>} Since when each message port has been referenced. */
let portsSince = new Map();
const ignoredPorts = new WeakSet();
let holds = 0;

/** @returns {'work' | 'immediate' | undefined} */
function pending() {
  if (holds > 0) return 'work';
  const resources = process.getActiveResourcesInfo();
  if (resources.some((name) => REQUEST.test(name) && !HANDLE.test(name))) return 'work';
  if ((portsSince.size > 0 || resources.includes('MessagePort')) && waitsForThread()) return 'work';
  for (const isGoingOn of checks) if (isGoingOn()) return 'work';
  return resources.includes('Immediate') ? 'immediate' : undefined;
}

/** Holds the clock until the returned function is called. */
function hold() {
  let isHeld = true;
  holds++;
  return () => {
    if (isHeld) holds--;
    isHeld = false;
  };
}

/**
 * Holds the clock until a promise settles.
 * @template T
 * @param {Promise<T>} promise
 */
function holdFor(promise) {
  return promise.finally(hold());
}

/** @returns {object[]} */
function openPorts() {
  const handles = /** @type {any} */ (process)._getActiveHandles();
  return handles.filter((/** @type {unknown} */ one) => one instanceof workerThreads.MessagePort);
}

/** Node's module hooks, and pools of threads, keep a port referenced while they are working. */
function waitsForThread() {
  const ports = openPorts().filter((port) => !ignoredPorts.has(port));
  portsSince = new Map(ports.map((port) => [port, portsSince.get(port) ?? realNow()]));
  return anyIsRecent(portsSince);
}

/** @param {Map<unknown, number>} startTimes */
function anyIsRecent(startTimes) {
  return [...startTimes.values()].some((time) => realNow() - time < LONGEST_SILENCE);
}

/** @param {any} thread One that has joined the run, and so takes its own turns. */
function ignorePortsOf(thread) {
  for (const key of Object.getOwnPropertySymbols(thread)) {
    if (thread[key] instanceof workerThreads.MessagePort) ignoredPorts.add(thread[key]);
  }
}

/**
 * Holds the clock from each call of a function until it calls back.
 * @param {Function} original
 */
function holdingUntilCallback(original) {
  return new Proxy(original, {
    apply(target, self, args) {
      const callback = args.at(-1);
      if (typeof callback !== 'function') return Reflect.apply(target, self, args);
      const release = hold();
      args[args.length - 1] = (/** @type {unknown[]} */ ...results) => {
        release();
        callback(...results);
      };
      try {
        return Reflect.apply(target, self, args);
      } catch (error) {
        release();
        throw error;
      }
    },
  });
}

/** @param {(...args: unknown[]) => Promise<unknown>} original */
function holdingUntilSettled(original) {
  return new Proxy(original, { apply: (target, self, args) => holdFor(target.apply(self, args)) });
}

/** Node does not list the work that it gives to its pool of threads, apart from file I/O. */
function watchThreadPool() {
  for (const name of ASYNC_CRYPTO) patch(crypto, name, holdingUntilCallback);
  const subtle = Object.getPrototypeOf(crypto.subtle);
  for (const name of Object.keys(subtle)) patch(subtle, name, holdingUntilSettled);
  for (const name of ['compile', 'instantiate']) {
    patch(Reflect.get(globalThis, 'WebAssembly'), name, holdingUntilSettled); // as fetch does
  }
  const zlibBase = Object.getPrototypeOf(
    Object.getPrototypeOf(Reflect.get(zlib, 'Gzip').prototype),
  );
  patch(zlibBase, '_transform', (transform) => {
    /** @this {zlib.Gzip} @param {Buffer} chunk @param {string} encoding @param {Function} done */
    return function (chunk, encoding, done) {
      // A full stream is waiting for its reader, who may be waiting for the clock.
      const isWorking = () => !this.destroyed && this.readableLength < this.readableHighWaterMark;
      checks.add(isWorking);
      transform.call(this, chunk, encoding, (/** @type {unknown} */ error) => {
        checks.delete(isWorking);
        done(error);
      });
    };
  });
}

/** Work of native add-ons shows only in async hooks. Those are slow, so they wait for an add-on. */
function watchAddOns() {
  const ownTypes = new Set([
    ...Object.keys(asyncHooks.asyncWrapProviders),
    ...JAVASCRIPT_RESOURCES,
  ]);
  /** @type {Map<number, number>} */
  const startTimes = new Map();
  let isLoading = false;
  const hook = asyncHooks.createHook({
    init(id, type, _trigger, resource) {
      const isWork =
        !ownTypes.has(type) && !(resource instanceof asyncHooks.AsyncResource) && !isLoading;
      if (isWork) startTimes.set(id, realNow());
    },
    before: (id) => startTimes.delete(id),
  });
  const isWorking = () => anyIsRecent(startTimes);
  patch(process, 'dlopen', (dlopen) => (/** @type {[object, string]} */ ...args) => {
    if (!SYNCHRONOUS_ADD_ON.test(args[1])) {
      hook.enable();
      checks.add(isWorking);
    }
    isLoading = true;
    try {
      return dlopen.apply(process, args);
    } finally {
      isLoading = false;
    }
  });
}

function install() {
  watchThreadPool();
  watchAddOns();
  for (const port of [...openPorts(), workerThreads.parentPort ?? {}]) ignoredPorts.add(port);
}

module.exports = { install, pending, hold, holdFor, checks, ignorePortsOf, realNow };
