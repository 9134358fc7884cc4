// Tells Python of each wait in a processor, and lets a fault hit there. It is loaded only for a
// run that asks for it. `../waits.py` is the other side.
const EventEmitter = require('node:events');
const { ClientRequest } = require('node:http');
const timers = require('node:timers');
const timersPromises = require('node:timers/promises');
const { promisify } = require('node:util');
const { Attempt, current, running, usersLines } = require('./attempt.cjs');
const { prefixOf, processing, reportIfAssertion } = require('./bullmq.cjs');
const { override, patch } = require('./patching.cjs');
const { watchRequest, watchSockets } = require('./request-waits.cjs');
const sandboxes = require('./sandbox-waits.cjs');
const { ask } = require('./turns.cjs');

/** @typedef {import('./attempt.cjs').Wait} Wait */

/** @param {any} worker @param {any} job @param {() => unknown} process */
function watch(worker, job, process) {
  const prefix = prefixOf(worker);
  const number = ask('watch', prefix, worker.name, job.id);
  if (number === null) return process();
  return new Promise((resolve, reject) => {
    const attempt = new Attempt(number, () => reject(processing.LET_GO));
    if (worker.childPool) sandboxes.follow(attempt, prefix, worker.name, job.id);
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
    const send = () => current.exit(() => sendCommand.call(client, command, ...rest));
    if (!attempt || isHandshake) return send();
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
    return send();
  });
}

/** @param {any} client */
function watchNodeRedis(client) {
  const { connect, sendCommand, _executeMulti, _executePipeline } = Object.getPrototypeOf(client);
  /** Its handshake is not a request of the processor's. @this {unknown} */
  function connectOutside() {
    return current.exit(() => connect.call(this));
  }
  override(client, 'connect', connectOutside);
  for (const [name, method] of Object.entries({ sendCommand, _executeMulti, _executePipeline })) {
    const kindOf = (/** @type {unknown[]} */ words) =>
      method === sendCommand ? String(words[0]) : 'write';
    if (method) override(client, name, promising(method, kindOf));
  }
}

/** @param {typeof globalThis} global */
function install(global) {
  processing.watch = watch;
  patch(timersPromises, 'setTimeout', (sleep) => promising(sleep, () => 'timer'));
  patch(timersPromises.scheduler, 'wait', (wait) => promising(wait, () => 'timer'));
  for (const owner of [global, timers]) patch(owner, 'setTimeout', timing);
  patch(global, 'fetch', (fetch) => promising(fetch, () => 'write'));
  watchSockets();
  sandboxes.install();
  patch(EventEmitter, 'init', (init) => {
    /** @this {any} @param {unknown[]} args */
    return function (...args) {
      init.apply(this, args);
      if (this instanceof ClientRequest) watchRequest(this);
      else if ('sendCommand' in this && 'defineCommand' in this) watchIoredis(this);
      else if ('sendCommand' in this && 'isOpen' in this) watchNodeRedis(this);
    };
  });
}

module.exports = { install };
