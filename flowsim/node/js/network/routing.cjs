// Asks Python where each connection leads: to the simulated Redis, to a server of this run, or to
// a real server that has been allowed. Only the last kind is ever opened.
const dns = require('node:dns');
const net = require('node:net');
const tls = require('node:tls');
const { processName } = require('../faults/life.cjs');
const { patch } = require('../patching.cjs');
const connections = require('../real/connections.cjs');
const { ask, tell } = require('../turns.cjs');
const { parse, written } = require('./addresses.cjs');
const { guardDatagramsAndLookups } = require('./guards.cjs');
const onread = require('./onread.cjs');
const { isRedisAddress, isRedisCommand, watchForClients } = require('./redis-clients.cjs');
const { Link } = require('./virtual-socket.cjs');

/** @typedef {import('./addresses.cjs').Address} Address */

const LOOPBACK = { address: '127.0.0.1', family: 4 };

/** @param {Address} address */
function route(address, isRedis = isRedisAddress(address)) {
  return ask('Route', { ...address, is_redis: isRedis, process: processName() });
}

/** @param {any} socket @param {number} id @param {Address} address */
function connectVirtually(socket, id, address) {
  if (socket.destroyed) socket._undestroy();
  socket.connecting = true;
  new Link(socket, id, address);
  tell('Connect', { socket: id });
  return socket;
}

/** @param {any} socket One that is about to connect to an allowed address. @param {Address} address */
function followOnceConnected(socket, address) {
  /** An unknown Redis client shows itself by its first command. @param {Buffer} bytes */
  function redirectIfRedis(bytes) {
    if (!isRedisCommand(bytes)) return false;
    const handle = socket._handle;
    socket._handle = null;
    handle.close(() => {});
    const { socket: id } = route(address, true);
    new Link(socket, id, address).connectQuietly();
    tell('Connect', { socket: id });
    return true;
  }
  socket.prependOnceListener('connect', () => {
    new connections.RealConnection(socket, written(address), redirectIfRedis);
  });
}

function patchSocketConnect() {
  patch(net.Socket.prototype, 'connect', (connect) => {
    /** @this {net.Socket} @param {any[]} args */
    function routed(...args) {
      if (connections.isMocked(this)) return connectMock(this, () => connect.apply(this, args));
      const { listener, address } = parse(args);
      const { to, socket: id } = route(address);
      if (to === 'real') followOnceConnected(this, address);
      if (to === 'real' || to === 'launcher') return connect.apply(this, args);
      if (listener) this.once('connect', listener);
      return connectVirtually(this, id, address);
    }
    return Object.assign(routed, { routes: true });
  });
}

/**
 * A mock such as nock's lets Node begin to connect, and replaces the last step, in the handle.
 * In case it does not, that step is guarded.
 * @param {any} socket @param {() => unknown} connect
 */
function connectMock(socket, connect) {
  socket.prependListener('connect', () => Link.standInFor(socket));
  const result = connect();
  const handles = Object.getPrototypeOf(socket._handle?._parent ?? socket._handle ?? {});
  for (const name of ['connect', 'connect6']) {
    if (!Object.hasOwn(handles, name) || 'isGuarded' in handles[name]) continue;
    patch(handles, name, (original) => {
      /** @this {unknown} @param {unknown} request @param {string} host @param {number} [port] */
      function guarded(request, host, port) {
        const refusal = ask('MayReach', { host, port: port ?? null, use: 'connect' });
        return refusal ? -1 : original.call(this, request, host, port);
      }
      return Object.assign(guarded, { isGuarded: true });
    });
  }
  return result;
}

/** @param {any} options Those of `net.connect`. */
function newSocket({ signal, onread }) {
  return new net.Socket(/** @type {any} */ ({ signal, onread }));
}

/** Connections to Redis are made here, out of reach of any mock that replaces Socket#connect. */
function patchFactories() {
  for (const name of ['connect', 'createConnection']) {
    patch(net, name, (connect) => (/** @type {any[]} */ ...args) => {
      const { options, listener, address } = parse(args);
      if (!isRedisAddress(address)) return connect(...args);
      const socket = newSocket(options);
      if (options.timeout) socket.setTimeout(options.timeout);
      if (listener) socket.once('connect', listener);
      return connectVirtually(socket, route(address).socket, address);
    });
  }
  patch(tls, 'connect', (connect) => (/** @type {any[]} */ ...args) => {
    const { options, listener, address } = parse(args);
    const isMocking = !('routes' in net.Socket.prototype.connect);
    if (options.socket || (isMocking && !isRedisAddress(address))) return connect(...args);
    const { to, socket: id } = route(address);
    if (to === 'real' || to === 'launcher') return connect(...args);
    const socket = connectVirtually(newSocket(to === 'server' ? {} : options), id, address);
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

/** node-redis looks up the name of its server, which need not exist. */
function answerLookupsOfRedis() {
  patch(dns.promises, 'lookup', (lookup) => {
    return async (/** @type {string} */ host, /** @type {any} */ options) => {
      if (!ask('IsRedisHost', { host: String(host) })) return lookup(host, options);
      return options?.all ? [LOOPBACK] : LOOPBACK;
    };
  });
}

function install() {
  onread.install();
  watchForClients();
  patchSocketConnect();
  patchFactories();
  writeBeforeEnding();
  guardDatagramsAndLookups((use) => ask('MayReach', use));
  answerLookupsOfRedis();
  connections.install();
}

module.exports = { install };
