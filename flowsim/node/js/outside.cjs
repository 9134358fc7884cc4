// For a process or thread that stays on the real clock: it must still never reach a real Redis.
const net = require('node:net');
const { blockRedisCommands, caller, parse } = require('./connections.cjs');
const { patch } = require('./patching.cjs');

/** @param {(address: string) => Error} onRedis Gives the error that the connection fails with. */
function blockRedis(onRedis) {
  patch(net.Socket.prototype, 'connect', (connect) => {
    /** @this {net.Socket} @param {any[]} args */
    return function (...args) {
      const { address } = parse(args);
      const refuse = () => onRedis([address.host, address.port].filter(Boolean).join(':'));
      if (caller(address) === 'redis') return this.destroy(refuse());
      blockRedisCommands(this, refuse);
      return connect.apply(this, args);
    };
  });
}

module.exports = { blockRedis };
