// Makes waits of the requests that a processor sends with `node:http` or on a raw socket.
const { Socket } = require('node:net');
const { override, patch } = require('../patching.cjs');
const { running, waitHere } = require('./attempt.cjs');
const { current } = require('./life.cjs');

const ENDS_OF_A_REQUEST = ['response', 'upgrade', 'connect', 'error'];

/** @typedef {import('../messages').NodeWait} Wait */

/** Makes an error look as a lost reply does to a client. @param {Error} error */
function asReset(error) {
  return Object.assign(error, { code: 'ECONNRESET' });
}

/**
 * Makes a wait of an HTTP request. It has its socket to itself, so a fault can hold back its
 * events without harming another job.
 * @param {any} request One whose constructor has only just begun.
 */
function watchRequest(request) {
  const attempt = running();
  if (!attempt) return;
  const wait = waitHere('write');
  const { emit } = request;
  let hasEnded = false;
  let isLost = false;

  /** @param {unknown[]} args */
  const deliver = (...args) => current.run(attempt, () => emit.apply(request, args));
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

  override(request, 'emit', (/** @type {string} */ event, /** @type {unknown[]} */ ...args) => {
    if (isLost) return true;
    // Node discards a response that nobody listens for.
    const isHeard = request.listenerCount(event) > 0;
    const proceed = () => deliver(event, ...args);
    if (hasEnded || !ENDS_OF_A_REQUEST.includes(event)) attempt.whenAwake(proceed);
    else {
      hasEnded = true;
      attempt.pass('after-wait', wait, proceed, event === 'error' ? undefined : lose);
    }
    if (attempt.isDead && !isLost) lose();
    return isHeard;
  });
  if (!attempt.begin(wait)) lose();
}

/**
 * Makes a wait of each write on a raw socket.
 *
 * Other jobs may need the socket after this one, and only its client knows which reply is whose.
 * So an attempt cannot be stopped there alone, and it fails by losing the connection.
 */
function watchSockets() {
  /** @type {WeakMap<object, { attempt: NonNullable<ReturnType<typeof running>>, wait: Wait }>} */
  const awaitingReply = new WeakMap();
  const writing = new WeakSet(); // one request may be written in several pieces
  patch(Socket.prototype, 'write', (write) => {
    /** @this {any} @param {unknown[]} args */
    return function (...args) {
      const attempt = running();
      if (attempt && !this._isStdio && !this._httpMessage && !writing.has(this)) {
        const wait = waitHere('write', { on_raw_socket: true });
        writing.add(this);
        queueMicrotask(() => writing.delete(this));
        attempt.reach('before-wait', wait, []);
        awaitingReply.set(this, { attempt, wait });
      }
      return write.apply(this, args);
    };
  });
  patch(Socket.prototype, 'push', (push) => {
    /** @this {Socket} @param {unknown[]} args */
    return function (...args) {
      const call = awaitingReply.get(this);
      awaitingReply.delete(this);
      const error = call?.attempt.reach('after-wait', call.wait, ['fail']);
      if (!error) return push.apply(this, args);
      this.destroy(asReset(error));
      return false;
    };
  });
}

module.exports = { watchRequest, watchSockets };
