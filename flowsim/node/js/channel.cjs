// The connection to Python: lines of JSON over a Unix socket. It is read and written
// synchronously, so only one side runs at a time and the order of everything is fixed.
const { readSync, writeSync } = require('node:fs');
const net = require('node:net');

const { connect } = net.Socket.prototype;
const { parse, stringify } = JSON;
const NEWLINE = 10;

/**
 * Sends a question and waits for Python's answer.
 * @typedef {<Name extends keyof import('./messages').Questions>(
 *   name: Name, fields: import('./messages').Questions[Name]
 * ) => import('./messages').Answers[Name]} Ask
 */

class Channel {
  #socket = new net.Socket();
  #buffer = Buffer.allocUnsafe(1 << 16);
  #descriptor;
  #onLost;

  /**
   * @param {string} path
   * @param {() => never} onLost Called when Python has gone.
   */
  constructor(path, onLost) {
    // A Unix socket connects at once. It is paused so that the event loop never reads from it.
    this.#socket.pause().on('error', () => {});
    Reflect.apply(connect, this.#socket, [{ path }]);
    const handle = /** @type {any} */ (this.#socket)._handle;
    handle.setBlocking(true);
    handle.unref();
    this.#descriptor = handle.fd;
    this.#onLost = onLost;
  }

  /** @type {Ask} */
  ask = (name, fields) => {
    const bytes = Buffer.from(`${stringify([name, fields])}\n`);
    for (let sent = 0; sent < bytes.length; ) {
      sent += this.#transfer(() => writeSync(this.#descriptor, bytes, sent));
    }
    let size = 0;
    do {
      if (size === this.#buffer.length) this.#buffer = Buffer.concat([this.#buffer], 2 * size);
      const room = this.#buffer.length - size;
      size += this.#transfer(() => readSync(this.#descriptor, this.#buffer, size, room, null));
    } while (this.#buffer[size - 1] !== NEWLINE);
    return parse(this.#buffer.toString('utf8', 0, size));
  };

  close() {
    this.#socket.destroy();
  }

  /** @param {() => number} readOrWrite */
  #transfer(readOrWrite) {
    for (;;) {
      try {
        return readOrWrite() || this.#onLost();
      } catch (error) {
        if (/** @type {NodeJS.ErrnoException} */ (error).code !== 'EINTR') this.#onLost();
      }
    }
  }
}

module.exports = { Channel };
