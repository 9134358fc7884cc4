// Keeps code that runs outside the test files, such as a suite's globalSetup, from the real Redis.
// Its Redis clients get a stand-in. The clock and the rest of the network stay real, since such
// code starts containers and servers. This lasts as long as the process, beneath any simulation.
const net = require('node:net');
const tls = require('node:tls');
const { parse, written } = require('../network/addresses.cjs');
const { isRedisAddress, isRedisCommand, watchForClients } = require('../network/redis-clients.cjs');
const { observe, patch } = require('../patching.cjs');
const { startServer } = require('./test-server.cjs');

let isGuarded = false;

/**
 * A client that flowsim does not know shows itself by its first command, when it is too late to
 * lead it elsewhere.
 * @param {net.Socket} socket @param {string} address
 */
function refuseIfRedis(socket, address) {
  let isFirst = true;
  observe(socket, 'write', (data) => {
    const isData = typeof data === 'string' || ArrayBuffer.isView(data);
    if (isFirst && isData && isRedisCommand(Buffer.from(/** @type {string} */ (data)))) {
      socket.destroy(new Error(`flowsim keeps this client from the real Redis at ${address}.`));
    }
    isFirst = false;
  });
}

/** @param {string} python */
function guardRedis(python) {
  if (isGuarded) return;
  isGuarded = true;
  /** @type {string | undefined} */
  let standIn;
  watchForClients();
  patch(net.Socket.prototype, 'connect', (connect) => {
    /** @this {net.Socket} @param {unknown[]} args */
    return function (...args) {
      const { address, listener } = parse(args);
      if (isRedisAddress(address)) {
        standIn ??= startServer(python);
        return connect.call(this, { path: standIn }, listener);
      }
      if (!Object.hasOwn(this, 'write')) refuseIfRedis(this, written(address));
      return connect.apply(this, args);
    };
  });
  patch(tls, 'connect', (connect) => (/** @type {unknown[]} */ ...args) => {
    const { address, options, listener } = parse(args);
    if (options.socket || !isRedisAddress(address)) return connect(...args);
    const socket = new net.Socket().connect(options, () => socket.emit('secureConnect'));
    if (listener) socket.once('secureConnect', listener);
    return Object.assign(socket, { encrypted: true, authorized: true });
  });
}

module.exports = { guardRedis };
