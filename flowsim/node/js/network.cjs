// Every connection asks Python where it leads: to the simulated Redis, to a server of this run,
// or to a real server that has been allowed. Servers listen inside the run only.
const dgram = require('node:dgram');
const dns = require('node:dns');
const net = require('node:net');
const tls = require('node:tls');
const allowed = require('./allowed.cjs');
const { blockRedisCommands, caller, parse } = require('./connections.cjs');
const { patch } = require('./patching.cjs');
const { ask, handlers, keepingAlive, tell } = require('./turns.cjs');
const { Link } = require('./virtual-socket.cjs');

/** @typedef {import('./virtual-socket.cjs').Address} Address */

/** @type {Map<string | number, any>} By port, or by path. */
const servers = new Map();
let isInsideRealTls = false;

/**
 * @param {Address} address
 * @returns {{ to: 'real' | 'server' | 'redis', id: number }}
 */
function route(address) {
  const who = caller(address);
  if (who === 'tool') return { to: 'real', id: 0 };
  return ask('route', address.host, address.port ?? null, who === 'redis');
}

/** @param {any} socket @param {number} id @param {Address} address */
function connectVirtually(socket, id, address) {
  if (socket.destroyed) socket._undestroy();
  socket.connecting = true;
  new Link(socket, id, address);
  tell('connect', id);
  return socket;
}

/** @param {net.Socket} socket @param {number} id @param {Address} address */
function watchReal(socket, id, { host, port }) {
  if (id !== 0) {
    blockRedisCommands(socket, () => tell('allowed-redis', host, port ?? null));
    allowed.holdWhileInUse(socket);
  }
  return socket;
}

function patchConnect() {
  patch(net.Socket.prototype, 'connect', (connect) => {
    /** @this {net.Socket} @param {any[]} args */
    return function (...args) {
      if (isInsideRealTls) return connect.apply(this, args);
      const { listener, address } = parse(args);
      const { to, id } = route(address);
      if (to === 'real') return watchReal(connect.apply(this, args), id, address);
      if (listener) this.once('connect', listener);
      return connectVirtually(this, id, address);
    };
  });
  patch(tls, 'connect', (connect) => (/** @type {any[]} */ ...args) => {
    const { options, listener, address } = parse(args);
    if (options.socket) return connect(...args);
    const { to, id } = route(address);
    if (to === 'real') {
      isInsideRealTls = true;
      try {
        return watchReal(connect(...args), id, address);
      } finally {
        isInsideRealTls = false;
      }
    }
    const socket = connectVirtually(new net.Socket(), id, address);
    if (to === 'server') return connect({ ...options, socket }, listener);
    // The simulated Redis needs no encryption.
    if (listener) socket.once('secureConnect', listener);
    return Object.assign(socket, { encrypted: true, authorized: true });
  });
}

/** `end(data)` bypasses `write`, which is where flowsim sees that a request has begun. */
function writeBeforeEnding() {
  patch(net.Socket.prototype, 'end', (end) => {
    /** @this {any} @param {any[]} args */
    return function (...args) {
      const [data, encoding] = args;
      const hasData = typeof data === 'string' || data instanceof Uint8Array;
      if (!hasData || !this.writable) return end.apply(this, args);
      this.write(data, typeof encoding === 'string' ? encoding : undefined);
      return end.apply(
        this,
        args.filter((arg) => typeof arg === 'function'),
      );
    };
  });
}

/** Stands in for the operating system's listening socket. */
class Listener {
  /** @param {string | number} place @param {string | null} host */
  constructor(place, host) {
    this.place = place;
    this.host = host ?? '::';
    if (typeof place === 'number') this.getsockname = this.#describe;
    this.ref();
  }

  listen() {
    return 0;
  }

  ref() {
    keepingAlive.add(this);
  }

  unref() {
    keepingAlive.delete(this);
  }

  close() {
    this.unref();
    servers.delete(this.place);
    ask('unlisten', this.place);
  }

  /** @param {object} into */
  #describe(into) {
    const family = this.host.includes(':') ? 'IPv6' : 'IPv4';
    Object.assign(into, { address: this.host, family, port: this.place });
    return 0;
  }
}

function patchListen() {
  // Every form of listen() ends up here, and uses a handle that the server has already.
  patch(net.Server.prototype, '_listen2', (listen) => {
    /** @this {any} @param {string | null} host @param {number} port @param {unknown[]} rest */
    return function (host, port, ...rest) {
      const place = ask('listen', port === -1 ? host : (port ?? 0));
      if (place === null) {
        const error = new Error(
          `listen EADDRINUSE: address already in use ${host ?? '::'}:${port}`,
        );
        Object.assign(error, { code: 'EADDRINUSE', syscall: 'listen', port });
        return process.nextTick(() => this.emit('error', error));
      }
      servers.set(place, this);
      this._handle = new Listener(place, host);
      return listen.call(this, host, port, ...rest);
    };
  });
}

handlers.accepted = (/** @type {string | number} */ place, /** @type {number} */ id) => {
  const server = servers.get(place);
  if (!server) return tell('close', id);
  const socket = new net.Socket({ allowHalfOpen: server.allowHalfOpen });
  new Link(socket, id, { host: '127.0.0.1', port: id });
  Object.assign(socket, { server, _server: server });
  server._connections++;
  server.emit('connection', socket);
};

/**
 * Lets a function go ahead only if Python allows the address that it is about to reach.
 * @param {object} owner
 * @param {string} name
 * @param {(args: any[]) => [host: string, port: number | null]} addressOf
 */
function guard(owner, name, addressOf) {
  patch(owner, name, (original) => {
    return new Proxy(original, {
      apply(target, self, args) {
        const [host, port] = addressOf(args);
        if (ask('may-reach', host, port)) return Reflect.apply(target, self, args);
        throw new Error(`flowsim refused network I/O with ${host}`);
      },
    });
  });
}

function guardDatagramsAndLookups() {
  for (const owner of [
    dns,
    dns.promises,
    dns.Resolver.prototype,
    dns.promises.Resolver.prototype,
  ]) {
    for (const name of Object.getOwnPropertyNames(owner)) {
      if (/^(lookup$|resolve|reverse)/.test(name)) guard(owner, name, ([host]) => [host, null]);
    }
  }
  guard(dgram.Socket.prototype, 'connect', ([port, host]) => [hostOrLocal(host), port]);
  guard(dgram.Socket.prototype, 'send', (args) => {
    // The port is the last number, except after an offset and a length on a connected socket.
    const numbers = args.filter((arg) => typeof arg === 'number');
    if (numbers.length % 2 === 0) return ['localhost', null];
    return [hostOrLocal(args[numbers.length + 1]), numbers[numbers.length - 1]];
  });
}

/** node-redis looks up the name of its server, which need not exist. */
function answerLookupsOfRedis() {
  const found = { address: '127.0.0.1', family: 4 };
  patch(dns.promises, 'lookup', (lookup) => {
    return async (/** @type {string} */ host, /** @type {any} */ options) => {
      if (!ask('is-simulated', String(host))) return lookup(host, options);
      return options?.all ? [found] : found;
    };
  });
}

/** @param {unknown} host */
function hostOrLocal(host) {
  return typeof host === 'string' && host ? host : 'localhost';
}

function install() {
  patchConnect();
  writeBeforeEnding();
  patchListen();
  guardDatagramsAndLookups();
  answerLookupsOfRedis();
  allowed.install();
}

module.exports = { install };
