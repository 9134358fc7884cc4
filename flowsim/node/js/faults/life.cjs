// Crashes a worker or an attempt inside a process that lives on. After the crash none of the
// victim's own code runs, and its connections and programs are gone, as if its process had died.
//
// Libraries do go on, because other jobs share their pools and clients.
const { AsyncLocalStorage } = require('node:async_hooks');
const { ChildProcess } = require('node:child_process');
const EventEmitter = require('node:events');
const { onRestore, patch, patchGetter } = require('../patching.cjs');
const { callers } = require('../stacks.cjs');
const timers = require('../timers.cjs');
const { caller, isOwnSite, ownLines, processorFrames } = require('../own-code.cjs');

/**
 * What the running code belongs to: a Life, a test, or the housekeeping of a library.
 * @typedef {object} Owner
 * @property {boolean} isDead
 * @property {boolean} [isQuiet] Its calls are a library's own, and no effects of the user's code.
 * @property {any} [process] The process of a test's search that it is part of.
 */

/** @type {AsyncLocalStorage<Owner>} */
const current = new AsyncLocalStorage();
const { queueMicrotask } = globalThis; // a test may fake it
const FRAMES_OF_AN_AWAIT = 12;
const NEVER = new Promise(() => {});
const QUIET = { isDead: false, isQuiet: true };

class Life {
  isDead = false;
  hasSeenProcessor = false;
  /** @type {NodeJS.CallSite[][]} The stack of each `await` that V8's async traces lack as yet. */
  newAwaits = [];
  /** @type {(() => void)[]} */
  #cleanUps = [];

  /** @param {() => void} cleanUp */
  onCrash(cleanUp) {
    if (this.isDead) process.nextTick(cleanUp);
    else this.#cleanUps.push(cleanUp);
  }

  crash() {
    this.isDead = true;
    current.exit(() => {
      for (const cleanUp of this.#cleanUps.splice(0)) cleanUp();
    });
  }
}

/** Returns the Life that the running code belongs to, if any. */
function currentLife() {
  const life = current.getStore();
  if (!(life instanceof Life)) return undefined;
  if (!life.hasSeenProcessor) processorFrames();
  life.hasSeenProcessor = true;
  return life;
}

/**
 * Keeps the victim's `await` and `then` from ever going on, whatever they wait for.
 *
 * `await` cannot be replaced. But it reads the promise's `constructor`, and if that is not Promise
 * it calls `then`, which can.
 * @param {PromiseConstructor} NativePromise
 */
function stopContinuations(NativePromise) {
  const standIn = new Proxy(NativePromise, {});
  const awaited = new WeakSet();
  let isInsideThen = false;
  patchGetter(NativePromise.prototype, 'constructor', (original, promise) => {
    const life = isInsideThen ? undefined : currentLife();
    const sites = life ? callers(FRAMES_OF_AN_AWAIT) : [];
    if (!life || !isOwnSite(sites[0])) return original;
    awaited.add(promise);
    // V8 calls `then` a microtask later, and only from then on do its traces lead back to here.
    life.newAwaits.push(sites);
    queueMicrotask(() => life.newAwaits.shift());
    return standIn;
  });

  /** Query builders are awaited through a `then` of their own, which calls this one. */
  function isForOwnCode() {
    const site = caller((file) => file === '');
    return isOwnSite(site) || /(^|\.)then$/.test(site?.getFunctionName() ?? '');
  }
  patch(NativePromise.prototype, 'then', (nativeThen) => {
    /** @this {Promise<unknown>} @param {any} onValue @param {any} onError */
    return function then(onValue, onError) {
      const life = currentLife();
      if (!life) return nativeThen.call(this, onValue, onError);
      const pass = (/** @type {unknown} */ value) => value;
      const passError = (/** @type {unknown} */ error) => NativePromise.reject(error);
      const isAwaited = awaited.has(this);
      const isGated = isAwaited || isForOwnCode();
      isInsideThen = true;
      try {
        if (!isGated) return nativeThen.call(this, onValue, onError);
        const handlers = isAwaited ? [] : [onValue, onError];
        const gated = nativeThen.call(
          this,
          whileAlive(life, handlers[0], pass),
          whileAlive(life, handlers[1], passError),
        );
        // V8 finds the `await` for its async stack traces only if it sees its own handlers.
        return isAwaited ? nativeThen.call(gated, onValue, onError) : gated;
      } finally {
        isInsideThen = false;
      }
    };
  });
}

/** @param {Life} life @param {any} handler @param {(outcome: unknown) => unknown} byDefault */
function whileAlive(life, handler, byDefault) {
  const handle = typeof handler === 'function' ? handler : byDefault;
  return (/** @type {unknown} */ outcome) => (life.isDead ? NEVER : handle(outcome));
}

function removeListenersOnCrash() {
  const { addListener } = EventEmitter.prototype;
  for (const name of ['on', 'addListener', 'prependListener']) {
    patch(EventEmitter.prototype, name, (add) => {
      /** @this {EventEmitter} @param {string} event @param {() => void} listener */
      return function (event, listener) {
        const life = currentLife();
        if (life && isOwnSite(caller((file) => file === '' || file.startsWith('node:')))) {
          life.onCrash(() => {
            this.removeListener(event, listener);
            // Without a listener, an error would end the whole process.
            if (event === 'error') addListener.call(this, event, () => {});
          });
        }
        return add.call(this, event, listener);
      };
    });
  }
}

function killProgramsOnCrash() {
  patch(ChildProcess.prototype, 'spawn', (spawn) => {
    /** @this {ChildProcess} @param {object} options */
    return function (options) {
      const life = currentLife();
      if (life && ownLines().length > 0) life.onCrash(() => this.kill('SIGKILL'));
      return spawn.call(this, options);
    };
  });
}

/** @param {typeof globalThis} global */
function install(global) {
  for (const NativePromise of new Set([Promise, global.Promise])) stopContinuations(NativePromise);
  removeListenersOnCrash();
  killProgramsOnCrash();
  timers.hooks.ownerOfTimer = () => {
    const owner = current.getStore();
    if (owner?.process === owner) return owner;
    // A timer that a library sets by itself, such as to reconnect, serves other jobs too.
    return currentLife() && ownLines().length === 0 ? owner?.process : owner;
  };
  onRestore(() => current.disable());
}

/**
 * Runs a library's own work, which belongs to the process but to no attempt, and has no points.
 * @template T @param {() => T} work
 */
function quietly(work) {
  return current.run(current.getStore()?.process?.quiet ?? QUIET, work);
}

/** Returns the name of the process of a test's search that the running code is part of. */
function processName() {
  return current.getStore()?.process?.name ?? null;
}

module.exports = { Life, NEVER, QUIET, current, currentLife, install, processName, quietly };
