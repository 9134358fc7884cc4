// Turns a net.Socket into one whose bytes go through Python.
const { override } = require('./patching.cjs');
const { setTimeout } = require('./timers.cjs');
const { handlers, keepingAlive, lastAction, tell } = require('./turns.cjs');

/** @typedef {{ host: string, port?: number }} Address A Unix socket has a path for a host. */
/** @typedef {{ chunk: string | Buffer, encoding: BufferEncoding }} Write */

/** @type {Map<number, Link>} */
const links = new Map();

/** One connection of a socket. A socket that has closed may connect again. */
class Link {
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #idleTimer;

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

  connected() {
    const { socket } = this;
    socket.connecting = false;
    socket.emit('connect');
    socket.emit('ready');
    if (socket.encrypted) socket.emit('secureConnect');
    if (!socket.isPaused()) socket.read(0);
  }

  /** @param {string} bytes In Latin-1. */
  received(bytes) {
    this.#idleTimer?.refresh();
    this.socket.push(Buffer.from(bytes, 'latin1'));
  }

  /** @param {string} code @param {string} syscall */
  failed(code, syscall) {
    const { host, port } = this.address;
    const where = syscall === 'connect' ? ` ${host}${port ? `:${port}` : ''}` : '';
    const error = new Error(`${syscall} ${code}${where}`);
    this.socket.destroy(Object.assign(error, { code, syscall, address: host, port }));
  }

  ended() {
    if (!this.socket._readableState.ended) this.socket.push(null);
    this.socket.read(0);
  }

  /** @param {Write[]} writes @param {() => void} done */
  #write(writes, done) {
    let bytes = '';
    for (const { chunk, encoding } of writes) {
      const buffer = typeof chunk === 'string' ? Buffer.from(chunk, encoding) : chunk;
      bytes += buffer.toString('latin1');
    }
    const last = lastAction();
    if (last?.[0] === 'write' && last[1] === this.id) last[2] += bytes;
    else if (bytes) tell('write', this.id, bytes);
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
    tell('close', this.id);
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
    const onceConnected = (action) =>
      socket.connecting ? socket.once('connect', action) : action();
    return {
      remoteAddress: '127.0.0.1',
      remoteFamily: 'IPv4',
      remotePort: address.port,
      localAddress: '127.0.0.1',
      _read() {},
      /** @param {Write['chunk']} chunk @param {BufferEncoding} encoding @param {() => void} done */
      _write: (chunk, encoding, done) => socket._writev([{ chunk, encoding }], done),
      /** @param {Write[]} writes @param {() => void} done */
      _writev: (writes, done) => onceConnected(() => this.#write(writes, done)),
      /** @param {() => void} done */
      _final: (done) => {
        onceConnected(() => {
          tell('end', id);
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

handlers.connected = (id) => links.get(id)?.connected();
handlers.data = (id, parts) => links.get(id)?.received(parts.join(''));
handlers.failed = (id, code, syscall) => links.get(id)?.failed(code, syscall);
handlers.ended = (id) => links.get(id)?.ended();

module.exports = { Link };
