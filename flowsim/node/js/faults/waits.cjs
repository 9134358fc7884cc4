// Tells Python of each wait in a processor, and lets a fault hit there. It is loaded only for a
// run that asks for it. `../../waits.py` is the other side.
const { ClientRequest } = require('node:http');
const timers = require('node:timers');
const timersPromises = require('node:timers/promises');
const { promisify } = require('node:util');
const { keyOf, processing, reportIfAssertion } = require('../bullmq.cjs');
const { isIoredis, isNodeRedis, onNewEmitter } = require('../network/redis-clients.cjs');
const { override, patch } = require('../patching.cjs');
const { ask } = require('../turns.cjs');
const { Attempt, running, waitHere } = require('./attempt.cjs');
const dropping = require('./dropping.cjs');
const life = require('./life.cjs');
const { watchRequest, watchSockets } = require('./request-waits.cjs');
const sandboxes = require('./sandbox-waits.cjs');

const { current } = life;

/** @typedef {import('../messages').NodeWait} Wait */

/** @param {any} worker @param {any} job @param {() => unknown} process */
function watch(worker, job, process) {
  const number = ask('Watch', { job: keyOf(worker, job) });
  if (number === null) return process();
  return new Promise((resolve, reject) => {
    const attempt = new Attempt(number, () => reject(processing.LET_GO));
    if (worker.childPool) sandboxes.follow(attempt, keyOf(worker, job));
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
 * @param {Function} original @param {(...args: any[]) => Wait} describe
 */
function promising(original, describe) {
  /** @this {unknown} @param {unknown[]} args */
  return function (...args) {
    const attempt = running();
    if (!attempt) return original.apply(this, args);
    const wait = describe(...args);
    return new Promise((resolve, reject) => {
      if (!attempt.begin(wait)) return;
      Promise.resolve(current.exit(() => original.apply(this, args))).then(
        (value) => attempt.pass('after-wait', wait, () => resolve(value), reject),
        (error) => attempt.pass('after-wait', wait, () => reject(error)),
      );
    });
  };
}

/** Makes a wait of each timer that the processor's own code sets. @param {Function} original */
function timing(original) {
  /** @param {any} callback @param {unknown} delay @param {unknown[]} args */
  function set(callback, delay, ...args) {
    const attempt = running();
    const wait = attempt && typeof callback === 'function' && waitHere('other');
    if (!wait || wait.lines.length === 0) return original(callback, delay, ...args);
    // In `new Promise((resolve) => setTimeout(resolve))`, the promise can be made to reject.
    const isResolve = callback.name === '' && String(callback).includes('[native code]');
    const fail = (/** @type {Error} */ error) => callback(Promise.reject(error));
    if (isResolve) wait.kind = 'timer';
    attempt.begin(wait);
    /** @this {unknown} */
    function fire() {
      const proceed = () => callback.apply(this, args);
      attempt?.pass('after-wait', wait || null, proceed, isResolve ? fail : undefined);
    }
    return original(fire, delay);
  }
  return Object.assign(set, { [promisify.custom]: timersPromises.setTimeout });
}

/**
 * Makes a wait of each command. A pipeline is one wait, which ends with the reply to its first
 * command, or to its EXEC if it has one.
 * @param {any} client
 */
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
    // A client that a processor has made shakes hands in the processor's context.
    const isHandshake = /^(info|hello|auth|select|client)$/.test(command.name);
    const send = () => current.exit(() => sendCommand.call(client, command, ...rest));
    if (!attempt || isHandshake) return send();
    if (isFirst) {
      const wait = pipeline ? waitHere('write') : waitHere('command', { command: command.name });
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
    const describe = (/** @type {unknown[]} */ words) =>
      method === sendCommand
        ? waitHere('command', { command: String(words[0]) })
        : waitHere('write');
    if (method) override(client, name, promising(method, describe));
  }
}

/** @param {typeof globalThis} global */
function install(global) {
  life.install(global);
  dropping.install();
  processing.watch = watch;
  patch(timersPromises, 'setTimeout', (sleep) => promising(sleep, () => waitHere('timer')));
  patch(timersPromises.scheduler, 'wait', (wait) => promising(wait, () => waitHere('timer')));
  for (const owner of [global, timers]) patch(owner, 'setTimeout', timing);
  patch(global, 'fetch', (fetch) => promising(fetch, () => waitHere('write')));
  watchSockets();
  sandboxes.install();
  onNewEmitter((emitter) => {
    if (emitter instanceof ClientRequest) watchRequest(emitter);
    else if (isIoredis(emitter)) watchIoredis(emitter);
    else if (isNodeRedis(emitter)) watchNodeRedis(emitter);
  });
}

module.exports = { install };
