// Turns a net.Socket into one whose bytes go through Python.
const { override } = require('../patching.cjs');
const { joined } = require('../real/connections.cjs');
const { keepingAlive } = require('../real/handles.cjs');
const { setTimeout } = require('../timers.cjs');
const { lastAction, on, tell } = require('../turns.cjs');
const { written } = require('./addresses.cjs');

/** @typedef {import('./addresses.cjs').Address} Address */
/** @typedef {{ chunk: string | Buffer, encoding: BufferEncoding }} Piece */

/** @type {Map<number, Link>} */
const links = new Map();
/** @type {Link | undefined} The one whose socket is emitting 'connect'. */
let justConnected;

/** One connection of a socket. A socket that has closed may connect again. */
class Link {
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #idleTimer;
  /** @type {(() => void) | undefined} Set while it replaces a real connection. */
  #onConnected;

  /**
   * @param {any} socket
   * @param {number} id
   * @param {Address} address
   */
  constructor(socket, id, address) {
    this.socket = socket;
    this.id = id;
    this.address = address;
    links.set(id, this);
    keepingAlive.add(this);
    for (const [name, value] of Object.entries(this.#socketMembers()))
      override(socket, name, value);
    Object.defineProperty(socket, 'pending', { get: () => socket.connecting, configurable: true });
    if (socket.timeout) socket.setTimeout(socket.timeout);
  }

  /**
   * A mock that lets a request through connects a second socket, and then writes to that one's
   * handle. A virtual socket has none, so the mock's writes are led to its link.
   * @param {any} mock A socket that is emitting 'connect'.
   */
  static standInFor(mock) {
    const inner = justConnected?.socket;
    if (!inner || mock._handle) return;
    Object.defineProperty(mock, '_handle', { value: handleLeadingTo(inner), writable: true });
  }

  /** Connects without emitting 'connect' a second time. Writes are held back until then. */
  connectQuietly() {
    this.#onConnected = () => {};
  }

  connected() {
    const { socket } = this;
    if (this.#onConnected) {
      const write = this.#onConnected;
      this.#onConnected = undefined;
      return write();
    }
    socket.connecting = false;
    justConnected = this;
    socket.emit('connect');
    justConnected = undefined;
    socket.emit('ready');
    if (socket.encrypted) socket.emit('secureConnect');
    if (!socket.isPaused()) socket.read(0);
  }

  /** @param {string} bytes In Latin-1. */
  received(bytes) {
    this.#idleTimer?.refresh();
    this.socket.push(Buffer.from(bytes, 'latin1'));
  }

  refused() {
    const { host, port } = this.address;
    const error = new Error(`connect ECONNREFUSED ${written(this.address)}`);
    const details = { code: 'ECONNREFUSED', syscall: 'connect', address: host, port };
    this.socket.destroy(Object.assign(error, details));
  }

  ended() {
    if (!this.socket._readableState.ended) this.socket.push(null);
    this.socket.read(0);
  }

  /** @param {Piece[]} writes @param {() => void} done */
  #write(writes, done) {
    const data = joined(writes).toString('latin1');
    const last = lastAction('Write');
    if (last?.socket === this.id) last.data += data;
    else if (data) tell('Write', { socket: this.id, data });
    this.#idleTimer?.refresh();
    done();
  }

  /** @param {Error | null} error @param {(error: Error | null) => void} done */
  #destroy(error, done) {
    const { socket } = this;
    socket.connecting = false;
    links.delete(this.id);
    keepingAlive.delete(this);
    this.#idleTimer?.close();
    tell('Close', { socket: this.id });
    done(error);
    process.nextTick(() => socket.emit('close', Boolean(error)));
    if (socket._server) {
      socket._server._connections--;
      socket._server._emitCloseIfDrained();
    }
  }

  /** @param {number} delay @param {() => void} [listener] */
  #setIdleTimeout(delay, listener) {
    const { socket } = this;
    socket.timeout = delay;
    this.#idleTimer?.close();
    if (delay > 0 && !socket.destroyed) {
      this.#idleTimer = setTimeout(() => socket.emit('timeout'), delay).unref();
    }
    if (listener) socket[delay > 0 ? 'once' : 'off']('timeout', listener);
    return socket;
  }

  #socketMembers() {
    const { socket, id, address } = this;
    /** @param {() => void} action */
    const onceConnected = (action) => {
      if (this.#onConnected) this.#onConnected = action;
      else if (socket.connecting) socket.once('connect', action);
      else action();
    };
    return {
      remoteAddress: '127.0.0.1',
      remoteFamily: 'IPv4',
      remotePort: address.port,
      localAddress: '127.0.0.1',
      _read() {},
      /** @param {Piece['chunk']} chunk @param {BufferEncoding} encoding @param {() => void} done */
      _write: (chunk, encoding, done) => socket._writev([{ chunk, encoding }], done),
      /** @param {Piece[]} writes @param {() => void} done */
      _writev: (writes, done) => onceConnected(() => this.#write(writes, done)),
      /** @param {() => void} done */
      _final: (done) => {
        onceConnected(() => {
          tell('End', { socket: id });
          done();
        });
      },
      _destroy: this.#destroy.bind(this),
      setTimeout: this.#setIdleTimeout.bind(this),
      ref: () => {
        if (!socket.destroyed) keepingAlive.add(this);
        return socket;
      },
      unref: () => {
        keepingAlive.delete(this);
        return socket;
      },
    };
  }
}

/** Returns as much of a libuv handle as a socket needs to write. @param {any} socket */
function handleLeadingTo(socket) {
  /** @param {any} request @param {unknown[]} pieces Each is followed by its encoding. */
  function write(request, ...pieces) {
    for (let at = 0; at < pieces.length; at += 2) socket.write(pieces[at], pieces[at + 1]);
    // Node sets `async` from a flag of the last real write, and only then expects `oncomplete`.
    process.nextTick(() => request.async && request.oncomplete(0));
    return 0;
  }
  /** @param {string} encoding */
  const writing = (encoding) => (/** @type {any} */ request, /** @type {unknown} */ data) => {
    return write(request, data, encoding);
  };
  return {
    writeBuffer: writing('buffer'),
    writeUtf8String: writing('utf8'),
    writeLatin1String: writing('latin1'),
    writeAsciiString: writing('ascii'),
    /** @param {any} request @param {unknown[]} pieces @param {boolean} areBuffers */
    writev: (request, pieces, areBuffers) =>
      write(request, ...(areBuffers ? pieces.flatMap((piece) => [piece, 'buffer']) : pieces)),
    getAsyncId: () => -1,
    readStart: () => 0,
    readStop: () => 0,
    ref: () => socket.ref(),
    unref: () => socket.unref(),
    close: (/** @type {() => void} */ done) => socket.destroy() && done && process.nextTick(done),
  };
}

on('Connected', ({ socket }) => links.get(socket)?.connected());
on('Data', ({ socket, parts }) => links.get(socket)?.received(parts.join('')));
on('Refused', ({ socket }) => links.get(socket)?.refused());
on('Ended', ({ socket }) => links.get(socket)?.ended());

module.exports = { Link, links };
