// A socket that was made with the `onread` option hands its bytes to a callback, bypassing `push`.
// This leads them through `push` first, so that flowsim has one place to see and deliver bytes.
const { Socket } = require('node:net');
const { onRestore, patch } = require('../patching.cjs');

const keys = Object.getOwnPropertySymbols(new Socket());
const [BUFFER, CALLBACK] = ['kBuffer', 'kBufferCb'].map((name) => {
  return /** @type {symbol} */ (keys.find((key) => key.description === name));
});

/** @type {WeakMap<object, (size: number, buffer: Uint8Array) => unknown>} */
const callbacks = new WeakMap();

/** @this {Socket} @param {number} size @param {Uint8Array} buffer */
function pushRead(size, buffer) {
  return this.push(Buffer.from(buffer.subarray(0, size)));
}

/** @param {any} socket @param {Buffer} bytes Returns false if the callback wants no more. */
function callBack(socket, bytes) {
  let wantsMore = true;
  for (let at = 0; at < bytes.length; ) {
    const buffer = socket[BUFFER] === true ? Buffer.alloc(bytes.length) : socket[BUFFER];
    const size = bytes.copy(buffer, 0, at);
    wantsMore = callbacks.get(socket)?.call(socket, size, buffer) !== false;
    at += size;
  }
  return wantsMore;
}

/** Call this before anything else patches `push`. */
function install() {
  Object.defineProperty(Socket.prototype, CALLBACK, {
    configurable: true,
    set(callback) {
      if (!callback) return;
      callbacks.set(this, callback);
      // A socket may outlive the patches, as when a test runner reuses its process.
      const get = () => (CALLBACK in Socket.prototype ? pushRead : callback);
      Object.defineProperty(this, CALLBACK, { get });
    },
  });
  onRestore(() => Reflect.deleteProperty(Socket.prototype, CALLBACK));
  patch(Socket.prototype, 'push', (push) => {
    /** @this {Socket} @param {Buffer | null} bytes @param {unknown} encoding */
    return function (bytes, encoding) {
      if (bytes && callbacks.has(this)) return callBack(this, bytes);
      return push.call(this, bytes, encoding);
    };
  });
}

module.exports = { install };
