// Follows the connections to real servers that have been allowed. Where the protocol is known, so
// is the end of each call. Bytes are read where the client writes and reads them, above TLS.
const diagnostics = require('node:diagnostics_channel');
const net = require('node:net');
const { onRestore, patch } = require('../patching.cjs');
const { Companion } = require('./companion.cjs');
const { Mongodb } = require('./protocols/mongodb.cjs');
const { Mysql } = require('./protocols/mysql.cjs');
const { Postgres } = require('./protocols/postgres.cjs');
const { GRACE, LONGEST_SILENCE, hooks, realNow } = require('./work.cjs');

// Real milliseconds. Once calls have been seen to wait for locks, the clock waits less for each.
const GRACE_AMONG_LOCKS = 50;
// After a call ends, another that has long been waiting gets this many real milliseconds, since its
// lock may just have been released.
const WAKING = 100;

/** @type {WeakMap<object, RealConnection>} By TCP handle, which TLS and mocks pass around. */
const connections = new WeakMap();
let grace = GRACE;
let lastReplyAt = 0;

/** HTTP clients say themselves where a reply ends. */
class Http {
  /** @type {Set<() => boolean>} Each says whether one request is over. */
  requests = new Set();

  get isOwed() {
    for (const isOver of this.requests) if (isOver()) this.requests.delete(isOver);
    return this.requests.size > 0;
  }

  sent() {}

  /** @param {Buffer} bytes */
  received(bytes) {
    return bytes;
  }
}

class RealConnection extends Companion {
  /** @type {import('./protocols/framing.cjs').Protocol | undefined} */
  protocol;
  #transport;
  #handle;
  /** The socket that the client uses. An upgrade to TLS replaces it with a second one. */
  socket;
  #onRedis;
  #counts = { written: 0, read: 0 };
  #hasSpoken = false;
  #isUnanswering = false;
  #callBeganAt = realNow();
  #signAt = realNow();

  /**
   * @param {any} socket One that has just connected. @param {string} address
   * @param {(bytes: Buffer) => boolean} onRedis Given its first bytes, it may take the socket over.
   */
  constructor(socket, address, onRedis) {
    super(`a call to ${address}`);
    this.#transport = this.socket = socket;
    this.#handle = tcpHandleOf(socket);
    this.#onRedis = onRedis;
    connections.set(this.#handle, this);
    this.follow({ _handle: this.#handle });
    this.answered(GRACE); // the server may be about to send a greeting
    // Clients remove listeners that they do not know, so the end is seen at the handle.
    const { close } = this.#handle;
    this.#handle.close = (/** @type {unknown[]} */ ...args) => {
      this.end();
      return close.apply(this.#handle, args);
    };
  }

  /** Returns false if the bytes must not be sent. @param {any} socket @param {Buffer} bytes */
  sending(socket, bytes) {
    const isFirst = !this.#hasSpoken;
    this.#hasSpoken = true;
    this.socket = socket;
    if (isFirst && this.#onRedis(bytes)) return false;
    if (isFirst && !this.protocol) this.protocol = recognise([Postgres, Mongodb], bytes);
    if (!this.protocol?.isOwed) this.#callBeganAt = this.#signAt = realNow();
    const request = socket._httpMessage;
    if (request && !this.protocol?.isOwed) {
      this.expectHttp(() => request.destroyed || request.res?.complete === true);
      request.prependOnceListener('close', () => request.res?.upgrade && this.#giveUp());
    }
    this.protocol?.sent(bytes);
    return true;
  }

  /** @param {any} socket @param {Buffer} bytes */
  receiving(socket, bytes) {
    if (!this.#hasSpoken) this.protocol ??= recognise([Mysql], bytes);
    this.#hasSpoken = true;
    this.socket = socket;
    this.#signAt = lastReplyAt = realNow();
    hooks.changed();
    return this.protocol?.received(bytes) ?? bytes;
  }

  /** @param {() => boolean} isOver */
  expectHttp(isOver) {
    const http = this.protocol instanceof Http ? this.protocol : new Http();
    this.#callBeganAt = this.#signAt = realNow();
    this.protocol = http;
    http.requests.add(isOver);
  }

  isOwed() {
    return this.protocol?.isOwed ?? super.isOwed();
  }

  isListening() {
    return this.protocol?.isListening ?? false;
  }

  askForNotifications() {
    const probe = this.protocol?.probe?.();
    if (probe) this.socket.write(probe);
  }

  /** @returns {import('./work.cjs').State} */
  state() {
    const socket = this.socket;
    // A full socket is waiting for its reader, who may be waiting for the clock.
    if (socket.readableLength > 0 && socket.readableFlowing !== true) return 'idle';
    // After `end()`, the client waits for the server to close too.
    const isOwed = this.protocol?.isOwed;
    if (isOwed === undefined) return this.#guessState();
    if (!isOwed && !socket.writableEnded && !this.#transport.writableEnded) return 'idle';
    if (!isOwed && this.#callBeganAt <= this.#signAt) this.#callBeganAt = realNow();
    const now = realNow();
    if (now < this.#callBeganAt + grace) return 'working';
    grace = GRACE_AMONG_LOCKS;
    const isQuiet = now > this.#signAt + LONGEST_SILENCE && now > lastReplyAt + WAKING;
    return isQuiet ? 'dormant' : 'unknown';
  }

  /** The handle's counts show traffic even if JavaScript never sees it, as with HTTP/2. */
  #guessState() {
    const { bytesWritten: written, bytesRead: read } = this.#handle;
    const before = this.#counts;
    this.#counts = { written, read };
    if (read > before.read) this.#isUnanswering = false;
    // If bytes went both ways, the write may have come last, so assume that an answer is owed.
    if (written > before.written && !this.#isUnanswering) this.asked();
    else if (read > before.read) this.answered();
    const state = super.state();
    // A server that never answers, such as one for logs, is not waited for again.
    this.#isUnanswering ||= state === 'dormant' && read === 0;
    return state;
  }

  #giveUp() {
    this.protocol = undefined;
  }
}

/**
 * @param {{ recognises(first: Buffer): boolean, new (): any }[]} protocols @param {Buffer} first
 */
function recognise(protocols, first) {
  const Found = protocols.find((protocol) => protocol.recognises(first));
  return Found && new Found();
}

/** @param {any} socket */
function tcpHandleOf(socket) {
  return socket._handle?._parent ?? socket._handle;
}

/** @param {any} socket */
function connectionOf(socket) {
  return socket?._handle ? connections.get(tcpHandleOf(socket)) : undefined;
}

/**
 * Calls `before` with the bytes of each write to a connected socket. If it returns false, they are
 * written again through the socket's own methods, which it has replaced.
 * @param {(socket: any, bytes: () => Buffer) => boolean} before
 */
function observeWrites(before) {
  patch(net.Socket.prototype, '_writeGeneric', (write) => {
    /** @this {any} @param {boolean} isMany @param {any} data @param {any} encoding @param {any} done */
    return function (isMany, data, encoding, done) {
      const writes = isMany ? data : [{ chunk: data, encoding }];
      if (this.connecting || before(this, () => joined(writes))) {
        return write.call(this, isMany, data, encoding, done);
      }
      return this._writev(writes, done);
    };
  });
}

/** @param {{ chunk: string | Buffer, encoding: BufferEncoding }[]} writes */
function joined(writes) {
  const parts = writes.map(({ chunk, encoding }) => {
    return typeof chunk === 'string' ? Buffer.from(chunk, encoding) : chunk;
  });
  return parts.length === 1 ? parts[0] : Buffer.concat(parts);
}

/** @param {string} name @param {(message: any) => void} listener */
function subscribe(name, listener) {
  diagnostics.subscribe(name, listener);
  onRestore(() => diagnostics.unsubscribe(name, listener));
}

function install() {
  observeWrites((socket, bytes) => {
    const connection = connectionOf(socket);
    return !connection || bytes().length === 0 || connection.sending(socket, bytes());
  });
  patch(net.Socket.prototype, 'push', (push) => {
    /** @this {net.Socket} @param {Buffer | null} bytes @param {unknown} encoding */
    return function (bytes, encoding) {
      const connection = bytes && !isMocked(this) ? connectionOf(this) : undefined;
      return push.call(
        this,
        bytes && connection ? connection.receiving(this, bytes) : bytes,
        encoding,
      );
    };
  });

  const finished = new WeakSet(); // the requests of fetch
  subscribe('undici:client:sendHeaders', ({ request, socket }) => {
    if (!request.upgrade) connectionOf(socket)?.expectHttp(() => finished.has(request));
  });
  for (const name of ['undici:request:trailers', 'undici:request:error']) {
    subscribe(name, ({ request }) => {
      finished.add(request);
      hooks.changed();
    });
  }
}

/** A mock such as nock's takes a socket over by replacing its writes. @param {object} socket */
function isMocked(socket) {
  return Object.hasOwn(socket, '_writeGeneric');
}

module.exports = { RealConnection, connectionOf, isMocked, joined, install };
