// Timers that look like Node's. Python keeps them, and says when each one fires.
const { AsyncResource } = require('node:async_hooks');
const timers = require('node:timers');
const timersPromises = require('node:timers/promises');
const { promisify } = require('node:util');
const { patch } = require('./patching.cjs');
const { keepingAlive } = require('./real/handles.cjs');
const { on, state, tell } = require('./turns.cjs');

const LONGEST_DELAY = 2 ** 31 - 1;

/** @type {Map<number, Timeout>} The timers that are set, by the number that Python knows. */
const waiting = new Map();
/** @type {Map<number, Timeout>} Timers whose number the application has asked for. */
const known = new Map();
/**
 * A hook that says whose code set a timer. After a crash that timer never fires, and during a
 * freeze it waits.
 * @type {{ ownerOfTimer: () => { isDead: boolean, whenAwake?: Function } | undefined }}
 */
const hooks = { ownerOfTimer: () => undefined };
let numbers = 0;

class Timeout {
  #context = new AsyncResource('Timeout');
  #owner = hooks.ownerOfTimer();
  #callback;
  #repeats;
  #isReferenced = true;
  #isCleared = false;
  #id = ++numbers;
  #number = 0;
  #turn = -1;
  /** @type {unknown[]} */
  #action = [];

  /**
   * @param {Function} callback
   * @param {unknown} delay
   * @param {unknown[]} args
   * @param {boolean} repeats
   */
  constructor(callback, delay, args, repeats) {
    if (typeof callback !== 'function') {
      const error = new TypeError('The "callback" argument must be of type function.');
      throw Object.assign(error, { code: 'ERR_INVALID_ARG_TYPE' });
    }
    this.#callback = () => callback.apply(this, args);
    this.#repeats = repeats;
    const asked = Number(delay);
    this._idleTimeout = asked >= 1 && asked <= LONGEST_DELAY ? Math.trunc(asked) : 1;
    this.refresh();
  }

  get repeats() {
    return this.#repeats;
  }

  get _destroyed() {
    return !waiting.has(this.#number);
  }

  refresh() {
    if (this.#isCleared) return this;
    this.#unset();
    [this.#number, this.#turn] = [++numbers, state.turn];
    waiting.set(this.#number, this);
    if (this.#isReferenced) keepingAlive.add(this);
    const due = state.now + this._idleTimeout;
    this.#action = tell('SetTimer', { timer: this.#number, due, repeats: this.#repeats });
    return this;
  }

  ref() {
    this.#isReferenced = true;
    if (!this._destroyed) keepingAlive.add(this);
    return this;
  }

  unref() {
    this.#isReferenced = false;
    keepingAlive.delete(this);
    return this;
  }

  hasRef() {
    return this.#isReferenced;
  }

  close() {
    this.#isCleared = true;
    this.#unset();
    known.delete(this.#id);
    return this;
  }

  [Symbol.toPrimitive]() {
    known.set(this.#id, this);
    return this.#id;
  }

  [Symbol.dispose]() {
    this.close();
  }

  fire() {
    waiting.delete(this.#number);
    keepingAlive.delete(this);
    const run = () => {
      if (this.#isCleared || this.hasDeadOwner) return;
      if (this.#repeats) this.refresh();
      else known.delete(this.#id);
      this.#context.runInAsyncScope(this.#callback);
    };
    if (this.#owner?.whenAwake) this.#owner.whenAwake(run);
    else run();
  }

  get hasDeadOwner() {
    return this.#owner?.isDead ?? false;
  }

  #unset() {
    keepingAlive.delete(this);
    if (!waiting.delete(this.#number)) return;
    // Python need not hear of a timer that is set and cleared in one turn.
    if (this.#turn === state.turn) this.#action.length = 0;
    else tell('ClearTimer', { timer: this.#number });
  }
}

on('Fire', ({ timer }) => waiting.get(timer)?.fire());

/**
 * Returns the delay of a timer that runs once, keeps the process alive, and has yet to fire.
 * @param {number} after @param {number} upTo It was set between these values of `timersSet()`.
 */
function pendingDelay(after, upTo) {
  for (let number = after + 1; number <= upTo; number++) {
    const timer = waiting.get(number);
    if (timer?.hasRef() && !timer.repeats) return timer._idleTimeout;
  }
  return null;
}

function dropThoseOfTheDead() {
  for (const timer of [...waiting.values()]) if (timer.hasDeadOwner) timer.close();
}

/** @param {Function} clearReal */
function clearing(clearReal) {
  return (/** @type {unknown} */ timer) => {
    const own = typeof timer === 'object' ? timer : known.get(Number(timer));
    if (own instanceof Timeout) own.close();
    else clearReal(timer);
  };
}

/**
 * @param {unknown} delay
 * @param {unknown} [value]
 * @param {{ signal?: AbortSignal, ref?: boolean }} options
 */
function sleep(delay, value, { signal, ref = true } = {}) {
  return new Promise((resolve, reject) => {
    const timer = new Timeout(wake, delay, [], false);
    function wake() {
      signal?.removeEventListener('abort', abort);
      resolve(value);
    }
    function abort() {
      timer.close();
      const error = new Error('The operation was aborted', { cause: signal?.reason });
      reject(Object.assign(error, { name: 'AbortError', code: 'ABORT_ERR' }));
    }
    if (!ref) timer.unref();
    if (signal?.aborted) abort();
    else signal?.addEventListener('abort', abort, { once: true });
  });
}

/** @param {unknown} delay @param {unknown} value @param {object} [options] */
async function* ticks(delay, value, options) {
  const period = Math.max(Number(delay) || 1, 1);
  for (let due = state.now + period; ; due += period) {
    yield due > state.now ? await sleep(due - state.now, value, options) : value;
  }
}

/** @param {number} delay */
function timeoutSignal(delay) {
  const controller = new AbortController();
  const reason = new DOMException('The operation was aborted due to timeout', 'TimeoutError');
  new Timeout(() => controller.abort(reason), delay, [], false).unref();
  return controller.signal;
}

/** @param {Function} callback @param {unknown} [delay] @param {unknown[]} args */
function setTimeout(callback, delay, ...args) {
  return new Timeout(callback, delay, args, false);
}
Object.defineProperty(setTimeout, promisify.custom, { value: sleep, enumerable: true });

/** @param {Function} callback @param {unknown} [delay] @param {unknown[]} args */
function setInterval(callback, delay, ...args) {
  return new Timeout(callback, delay, args, true);
}

/** @param {typeof globalThis} global */
function install(global) {
  for (const owner of [global, timers]) {
    patch(owner, 'setTimeout', () => setTimeout);
    patch(owner, 'setInterval', () => setInterval);
    patch(owner, 'clearTimeout', clearing);
    patch(owner, 'clearInterval', clearing);
  }
  patch(timersPromises, 'setTimeout', () => sleep);
  patch(timersPromises, 'setInterval', () => ticks);
  patch(timersPromises.scheduler, 'wait', () => {
    return (/** @type {number} */ delay, options = {}) => sleep(delay, undefined, options);
  });
  patch(global.AbortSignal, 'timeout', (timeout) => (/** @type {number} */ delay) => {
    // Node's own function throws the right error for any other delay.
    return delay === delay >>> 0 ? timeoutSignal(delay) : timeout(delay);
  });
}

module.exports = {
  install,
  setTimeout,
  setInterval,
  clearing,
  sleep,
  hooks,
  waiting,
  dropThoseOfTheDead,
  pendingDelay,
  timersSet: () => numbers,
};
