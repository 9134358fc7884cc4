// Tells Python of each wait in a processor, and lets a fault hit there. It is loaded only for a
// run that asks for it. `../waits.py` is the other side.
const { AsyncLocalStorage } = require('node:async_hooks');
const EventEmitter = require('node:events');
const { Socket } = require('node:net');
const timers = require('node:timers');
const timersPromises = require('node:timers/promises');
const { promisify } = require('node:util');
const { processing, reportIfAssertion } = require('./bullmq.cjs');
const { callStack, override, patch } = require('./patching.cjs');
const { setTimeout } = require('./timers.cjs');
const { ask, reportNow } = require('./turns.cjs');

const FRAMES = 40;
const USERS_LINE = /([^/\\(]+:\d+):\d+\)?$/;
const LIBRARY_FRAME = /node:|\/node_modules\//;
const ANY_ORDER = ['crash', 'freeze', 'fail'];

/** @typedef {[kindOrCommand: string, lines: string[]]} Wait */

/** @type {AsyncLocalStorage<Attempt>} */
const current = new AsyncLocalStorage();

class Attempt {
  isOver = false;
  isDead = false;
  wasLetGo = false;
  /** @type {(() => void)[] | undefined} What has come due while it is frozen. */
  #held;
  #number;
  #letGo;

  /** @param {number} number @param {() => void} letGo Makes the worker forget the job. */
  constructor(number, letGo) {
    this.#number = number;
    this.#letGo = letGo;
  }

  /**
   * Reports a moment, and returns the error to fail with, if any.
   * @param {string} moment @param {Wait | null} wait
   * @param {string[]} orders The faults on this attempt alone that can be carried out here.
   */
  reach(moment, wait, orders) {
    if (this.isOver || this.isDead || this.#held) return undefined;
    let order = ask('reached', this.#number, moment, wait, orders);
    if (order === true) {
      reportNow();
      order = ask('order', this.#number, orders);
    }
    const [name, detail] = order ?? [];
    if (name === 'fail') return new Error(detail);
    if (name === 'crash') this.isDead = true;
    if (name === 'freeze') this.#freeze(detail);
    if (name) {
      this.wasLetGo = true;
      this.#letGo();
    }
    return undefined;
  }

  /**
   * Lets the code go on from a moment, unless a fault stops it.
   * @param {string} moment @param {Wait | null} wait
   * @param {() => void} proceed @param {(error: Error) => void} [fail]
   */
  pass(moment, wait, proceed, fail) {
    const error = this.reach(moment, wait, fail ? ANY_ORDER : ['crash', 'freeze']);
    if (this.#held) this.#held.push(proceed);
    else if (error) fail?.(error);
    else if (!this.isDead) proceed();
  }

  /** Whether a call may be made. @param {Wait} wait */
  begin(wait) {
    this.reach('before-wait', wait, ['crash']);
    return !this.isDead;
  }

  /** @param {number} duration */
  #freeze(duration) {
    /** @type {(() => void)[]} */
    const held = [];
    this.#held = held;
    setTimeout(() => {
      this.#held = undefined;
      for (const proceed of held) proceed();
    }, duration);
  }
}

/** FILE:LINE for each of the processor's own frames, innermost first. */
function usersLines() {
  const frames = callStack(FRAMES).split('\n').slice(1);
  const end = frames.findIndex((frame) => /\b(callP|p)rocessJob\b.*node_modules/.test(frame));
  return frames
    .slice(0, end < 0 ? undefined : end)
    .filter((frame) => !LIBRARY_FRAME.test(frame) && !frame.includes(__dirname))
    .flatMap((frame) => USERS_LINE.exec(frame)?.[1] ?? []);
}

function running() {
  const attempt = current.getStore();
  return attempt?.isOver ? undefined : attempt;
}

/** @param {any} worker @param {any} job @param {() => unknown} process */
function watch(worker, job, process) {
  const prefix = worker.opts.prefix ?? 'bull';
  const number = ask('watch', prefix, worker.name, job.id, !!worker.childPool);
  if (number === null) return process();
  return new Promise((resolve, reject) => {
    const attempt = new Attempt(number, () => reject(processing.LET_GO));
    /** @param {(outcome: unknown) => void} settle */
    const end = (settle) => (/** @type {unknown} */ outcome) => {
      attempt.isOver = true;
      settle(outcome);
    };
    new Promise((started) => started(current.run(attempt, process))).then(
      (value) => attempt.pass('returning', null, () => end(resolve)(value), end(reject)),
      (error) => {
        if (attempt.wasLetGo) reportIfAssertion(error); // since the worker will not hear of it
        end(reject)(error);
      },
    );
  });
}

/**
 * Makes a wait of each call of a function that returns a promise.
 * @param {Function} original @param {(...args: any[]) => string} kindOf
 */
function promising(original, kindOf) {
  /** @this {unknown} @param {unknown[]} args */
  return function (...args) {
    const attempt = running();
    if (!attempt) return original.apply(this, args);
    /** @type {Wait} */
    const wait = [kindOf(...args), usersLines()];
    return new Promise((resolve, reject) => {
      if (!attempt.begin(wait)) return;
      Promise.resolve(current.exit(() => original.apply(this, args))).then(
        (value) => attempt.pass('after-wait', wait, () => resolve(value), reject),
        (error) => attempt.pass('after-wait', wait, () => reject(error)),
      );
    });
  };
}

/** @param {Function} original */
function timing(original) {
  /** @param {any} callback @param {unknown} delay @param {unknown[]} args */
  function set(callback, delay, ...args) {
    const attempt = running();
    const lines = attempt && typeof callback === 'function' ? usersLines() : [];
    if (!attempt || lines.length === 0) return original(callback, delay, ...args);
    // In `new Promise((resolve) => setTimeout(resolve))`, the promise can be made to reject.
    const isResolve = callback.name === '' && String(callback).includes('[native code]');
    const fail = (/** @type {Error} */ error) => callback(Promise.reject(error));
    /** @type {Wait} */
    const wait = [isResolve ? 'timer' : 'other', lines];
    attempt.begin(wait);
    /** @this {unknown} */
    function fire() {
      const proceed = () => callback.apply(this, args);
      attempt?.pass('after-wait', wait, proceed, isResolve ? fail : undefined);
    }
    return original(fire, delay);
  }
  return Object.assign(set, { [promisify.custom]: timersPromises.setTimeout });
}

/** A pipeline is one wait, which ends with its first command or else its EXEC. @param {any} client */
function watchIoredis(client) {
  const { sendCommand } = Object.getPrototypeOf(client);
  const seen = new WeakSet(); // ioredis sends a command again when it has connected
  /** @type {WeakMap<object, { wait: Wait, isSent: boolean, isMulti: boolean }>} */
  const calls = new WeakMap();
  override(client, 'sendCommand', (/** @type {any} */ command, /** @type {any[]} */ ...rest) => {
    const attempt = seen.has(command) ? undefined : running();
    seen.add(command);
    const pipeline = rest[0]?.isPipeline ? rest[0] : undefined;
    const isFirst = !calls.has(pipeline ?? command);
    const lines = attempt && isFirst ? usersLines() : [];
    // A client that a processor has made shakes hands in the processor's context.
    const isHandshake = /^(info|hello|auth|select|client)$/.test(command.name);
    if (!attempt || isHandshake) return sendCommand.call(client, command, ...rest);
    if (isFirst) {
      /** @type {Wait} */
      const wait = [pipeline ? 'write' : command.name, lines];
      const isMulti = !!pipeline && command.name === 'multi';
      calls.set(pipeline ?? command, { wait, isSent: attempt.begin(wait), isMulti });
    }
    const call = calls.get(pipeline ?? command);
    if (!call?.isSent) return command.promise;
    if (call.isMulti ? command.name === 'exec' : isFirst) {
      const { resolve, reject } = command;
      command.resolve = (/** @type {unknown} */ reply) => {
        attempt.pass('after-wait', call.wait, () => resolve(reply), reject);
      };
    }
    return current.exit(() => sendCommand.call(client, command, ...rest));
  });
}

/** @param {any} client */
function watchNodeRedis(client) {
  const { sendCommand, _executeMulti, _executePipeline } = Object.getPrototypeOf(client);
  for (const [name, method] of Object.entries({ sendCommand, _executeMulti, _executePipeline })) {
    const kindOf = (/** @type {unknown[]} */ words) =>
      method === sendCommand ? String(words[0]) : 'write';
    if (method) override(client, name, promising(method, kindOf));
  }
}

/** Any other request. Its socket may be shared, so only a fault on the process hits it exactly. */
function watchSockets() {
  patch(Socket.prototype, 'write', (write) => {
    /** @this {any} @param {unknown[]} args */
    return function (...args) {
      const attempt = running();
      if (attempt && !this._isStdio && !awaitingReply.has(this)) {
        /** @type {Wait} */
        const wait = ['write', usersLines()];
        attempt.reach('before-wait', wait, []);
        awaitingReply.add(this);
        this.prependOnceListener('data', () => {
          awaitingReply.delete(this);
          attempt.reach('after-wait', wait, []);
        });
      }
      return write.apply(this, args);
    };
  });
}
const awaitingReply = new WeakSet();

/** @param {typeof globalThis} global */
function install(global) {
  processing.watch = watch;
  patch(timersPromises, 'setTimeout', (sleep) => promising(sleep, () => 'timer'));
  patch(timersPromises.scheduler, 'wait', (wait) => promising(wait, () => 'timer'));
  for (const owner of [global, timers]) patch(owner, 'setTimeout', timing);
  patch(global, 'fetch', (fetch) => promising(fetch, () => 'write'));
  watchSockets();
  patch(EventEmitter, 'init', (init) => {
    /** @this {any} @param {unknown[]} args */
    return function (...args) {
      init.apply(this, args);
      if ('sendCommand' in this && 'defineCommand' in this) watchIoredis(this);
      else if ('sendCommand' in this && 'isOpen' in this) watchNodeRedis(this);
    };
  });
}

module.exports = { install };
