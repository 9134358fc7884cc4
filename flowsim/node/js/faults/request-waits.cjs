// Reports each request that users' code sends with `fetch`, `node:http` or a raw socket as a wait.
const { Socket } = require('node:net');
const { isRedisCommand, onNewEmitter } = require('../network/redis-clients.cjs');
const { override, patch } = require('../patching.cjs');
const { setTimeout } = require('../timers.cjs');
const { isOfPg } = require('./dropping.cjs');
const { QUIET, current } = require('./life.cjs');
const { waitHere, withoutIds } = require('./places.cjs');
const { promising, running } = require('./waiter.cjs');

const ENDS_OF_A_REQUEST = ['response', 'upgrade', 'connect', 'error'];
const HEADERS_TIMEOUT = 300_000; // after which Node's fetch gives up

/** @typedef {import('../messages').NodeWait} Wait */

/** The sockets that outlive a crash, such as those that an HTTP agent lends to its callers. */
const sharedSockets = new WeakSet();

/** Makes an error look as a lost reply does to a client. @param {Error} error */
function asReset(error) {
  return Object.assign(error, { code: 'ECONNRESET' });
}

/** Names a request by its method and the start of its path, since the rest often has ids.
 * @param {string} method @param {string} path */
function nameOfRequest(method, path) {
  const start = /^(\/(api|v\d))*\/[^/?]*/.exec(path)?.[0] ?? '';
  return `${method.toUpperCase()} ${withoutIds(start)}`;
}

/** @param {typeof fetch} original */
function watchedFetch(original) {
  /** @param {unknown} _waiter @param {any} input @param {RequestInit} [options] */
  function describe(_waiter, input, options) {
    const path = String(input?.url ?? input).replace(/^\w+:\/\/[^/]*/, '') || '/';
    return waitHere(
      'write',
      'http',
      nameOfRequest(options?.method ?? input?.method ?? 'GET', path),
    );
  }
  /** @param {any} input @param {RequestInit} [options] @returns {Promise<never>} */
  function hang(input, options) {
    const signal = options?.signal ?? input?.signal;
    return new Promise((_, reject) => {
      signal?.throwIfAborted();
      const cause = Object.assign(new Error('Headers Timeout Error'), {
        code: 'UND_ERR_HEADERS_TIMEOUT',
      });
      const timer = setTimeout(reject, HEADERS_TIMEOUT, new TypeError('fetch failed', { cause }));
      signal?.addEventListener('abort', () => timer.close() && reject(signal.reason));
    });
  }
  // fetch shares its connections among callers, so a crash of one caller must not close them.
  return promising(original, describe, (call) => current.run(QUIET, call), hang);
}

/** Returns a socket that takes every write and never answers. @param {number} timeout */
function silentSocket(timeout) {
  const socket = new Socket();
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  let timer;
  const swallow = (/** @type {any[]} */ ...args) => args.at(-1)();
  for (const name of ['_write', '_writev', '_final']) override(socket, name, swallow);
  override(socket, '_read', () => {});
  override(socket, 'setTimeout', (/** @type {number} */ delay, /** @type {any} */ listener) => {
    timer?.close();
    if (delay > 0) timer = setTimeout(() => socket.emit('timeout'), delay);
    return delay > 0 && listener ? socket.once('timeout', listener) : socket;
  });
  return socket.setTimeout(timeout).once('close', () => timer?.close());
}

/**
 * Makes a wait of an HTTP request. It has its socket to itself, so a fault can hold back its
 * events without harming another job.
 * @param {any} request One whose constructor has only just begun.
 */
function watchRequest(request) {
  const waiter = running();
  if (!waiter) return;
  const wait = waitHere('write', 'http');
  const { emit, onSocket } = request;
  const owner = current.getStore();
  let hasEnded = false;
  let isLost = false;

  /** @param {unknown[]} args */
  const deliver = (...args) =>
    current.run(/** @type {any} */ (owner), () => emit.apply(request, args));
  /** @param {Error} [error] */
  function lose(error) {
    isLost = true;
    process.nextTick(() => {
      request.destroy();
      if (!error) return;
      deliver('error', asReset(error));
      deliver('close');
    });
  }

  override(request, 'onSocket', (/** @type {any} */ socket, /** @type {unknown} */ error) => {
    if (!socket) return onSocket.call(request, socket, error);
    sharedSockets.add(socket);
    wait.call = nameOfRequest(request.method, request.path);
    const fault = waiter.begin(wait);
    if (fault && !fault.hangs) lose(fault.error);
    if (!fault?.hangs) return onSocket.call(request, socket, error);
    socket.on('error', () => {}).destroy();
    const silent = silentSocket(request.timeout ?? socket.timeout ?? 0);
    sharedSockets.add(silent);
    return onSocket.call(request, silent);
  });
  override(request, 'emit', (/** @type {string} */ event, /** @type {unknown[]} */ ...args) => {
    if (isLost) return true;
    // Node discards a response that nobody listens for.
    const isHeard = request.listenerCount(event) > 0;
    const proceed = () => deliver(event, ...args);
    if (hasEnded || !ENDS_OF_A_REQUEST.includes(event)) waiter.whenAwake(proceed);
    else {
      hasEnded = true;
      waiter.pass('after-wait', wait, proceed, event === 'error' ? undefined : lose);
    }
    if (waiter.isDead && !isLost) lose();
    return isHeard;
  });
}

/**
 * Makes a wait of each write on a raw socket, unless its client's calls are followed higher up.
 *
 * Other jobs may need the socket after this one, and only its client knows which reply is whose.
 * So an attempt cannot be stopped there alone, and it fails by losing the connection.
 */
function watchSockets() {
  /** @type {WeakMap<object, { waiter: NonNullable<ReturnType<typeof running>>, wait: Wait }>} */
  const awaitingReply = new WeakMap();
  const writing = new WeakSet(); // one request may be written in several pieces
  /** @type {WeakMap<object, boolean>} */
  const areRaw = new WeakMap();

  /** @param {any} socket @param {any} data The first that is written to it. */
  function isRaw(socket, data) {
    if (socket._isStdio || socket._httpMessage || socket.server || isOfPg(socket)) return false;
    return !sharedSockets.has(socket) && !isRedisCommand(Buffer.from(data.slice(0, 16)));
  }
  onNewEmitter((emitter) => {
    if (emitter instanceof Socket && current.getStore()?.isQuiet) areRaw.set(emitter, false);
  });
  patch(Socket.prototype, 'write', (write) => {
    /** @this {any} @param {any[]} args */
    return function (...args) {
      const waiter = running();
      if (waiter && args[0]?.slice && !areRaw.has(this)) areRaw.set(this, isRaw(this, args[0]));
      if (waiter && areRaw.get(this) && !writing.has(this)) {
        const wait = waitHere('write', 'socket');
        writing.add(this);
        queueMicrotask(() => writing.delete(this));
        waiter.reach('before-wait', wait, []);
        awaitingReply.set(this, { waiter, wait });
      }
      return write.apply(this, args);
    };
  });
  patch(Socket.prototype, 'push', (push) => {
    /** @this {Socket} @param {unknown[]} args */
    return function (...args) {
      const call = awaitingReply.get(this);
      awaitingReply.delete(this);
      const error = call?.waiter.reach('after-wait', call.wait, ['fail'])?.error;
      if (!error) return push.apply(this, args);
      this.destroy(asReset(error));
      return false;
    };
  });
}

module.exports = { sharedSockets, watchRequest, watchSockets, watchedFetch };
