// Holds the clock for the whole of each call to a real server that has been allowed.
const diagnostics = require('node:diagnostics_channel');
const { checks, realNow } = require('./real-work.cjs');

// Real milliseconds. Nothing marks the end of a reply in an unknown protocol, so it is over when
// the server has been silent for a moment. A write that is never answered was not a request.
const END_OF_REPLY = 15;
const LONGEST_WAIT_FOR_REPLY = 30_000;

/** @type {WeakMap<object, { calls: number, isHttp: boolean }>} */
const usage = new WeakMap();
/** @type {WeakMap<object, () => void>} What to do when each request of fetch ends. */
const endings = new WeakMap();

/** @param {any} socket A real one, which is connecting. */
function holdWhileInUse(socket) {
  const use = { calls: 0, isHttp: false };
  let busyUntil = realNow() + LONGEST_WAIT_FOR_REPLY;
  let isAnswered = true;
  const { write, push } = socket;
  socket.write = (/** @type {unknown[]} */ ...args) => {
    if (isAnswered) busyUntil = realNow() + LONGEST_WAIT_FOR_REPLY;
    return write.apply(socket, args);
  };
  socket.push = (/** @type {unknown[]} */ ...args) => {
    busyUntil = realNow() + END_OF_REPLY;
    return push.apply(socket, args);
  };

  function isInUse() {
    // A full socket is waiting for its reader, who may be waiting for the clock.
    if (socket.readableLength > 0 && socket.readableFlowing !== true) return false;
    if (use.isHttp) return use.calls > 0;
    const timeLeft = busyUntil - realNow();
    if (timeLeft < 0 && socket.bytesRead === 0) isAnswered = false;
    return timeLeft > 0;
  }
  usage.set(socket, use);
  checks.add(isInUse);
  socket.once('close', () => checks.delete(isInUse));
}

/**
 * Returns a function to call when the HTTP request has ended.
 * @param {object} socket
 */
function beginCall(socket) {
  const use = usage.get(socket) ?? { calls: 0 };
  Object.assign(use, { calls: use.calls + 1, isHttp: true });
  return () => void use.calls--;
}

/** HTTP says where a reply ends, however long the server pauses in the middle of it. */
function install() {
  diagnostics.subscribe('undici:client:sendHeaders', (/** @type {any} */ { request, socket }) => {
    endings.set(request, beginCall(socket));
  });
  for (const name of ['undici:request:trailers', 'undici:request:error']) {
    diagnostics.subscribe(name, (/** @type {any} */ { request }) => {
      endings.get(request)?.();
      endings.delete(request);
    });
  }
  diagnostics.subscribe('http.client.response.finish', (/** @type {any} */ { response }) => {
    // Node publishes this when the headers have come.
    const { socket } = response;
    if (!usage.has(socket)) return;
    const isReading = () => !response.complete && !socket.destroyed && !socket.isPaused();
    checks.add(isReading);
    response.once('close', () => checks.delete(isReading));
  });
}

module.exports = { install, holdWhileInUse };
