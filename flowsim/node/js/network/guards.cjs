// Keeps a process from any real address that Python has not allowed.
const dgram = require('node:dgram');
const dns = require('node:dns');
const net = require('node:net');
const { patch } = require('../patching.cjs');
const { parse } = require('./addresses.cjs');
const { isRedisAddress, isRedisCommand, watchForClients } = require('./redis-clients.cjs');

/** @typedef {import('../messages').Questions['MayReach']} Use */
/** @typedef {(use: Use) => string | null} Judge Gives the reason for a refusal, or null. */

/**
 * Lets a function go ahead only if the address that it is about to reach is allowed.
 * @param {Judge} judge @param {object} owner @param {string} name
 * @param {(args: any[]) => Use | undefined} useOf
 */
function guard(judge, owner, name, useOf) {
  patch(owner, name, (original) => {
    return new Proxy(original, {
      apply(target, self, args) {
        const use = useOf(args);
        const refusal = use && judge(use);
        if (refusal) throw new Error(`flowsim: ${refusal}`);
        return Reflect.apply(target, self, args);
      },
    });
  });
}

/** @param {Judge} judge */
function guardDatagramsAndLookups(judge) {
  const resolvers = [dns.Resolver.prototype, dns.promises.Resolver.prototype];
  for (const owner of [dns, dns.promises, ...resolvers]) {
    for (const name of Object.getOwnPropertyNames(owner)) {
      if (!/^(lookup$|resolve|reverse)/.test(name)) continue;
      guard(judge, owner, name, ([host]) => ({
        host: hostOrLocal(host),
        port: null,
        use: 'look-up',
      }));
    }
  }
  /** @param {unknown} port @param {unknown} host @returns {Use} */
  const to = (port, host) => ({ host: hostOrLocal(host), port: Number(port), use: 'connect' });
  guard(judge, dgram.Socket.prototype, 'connect', ([port, host]) => to(port, host));
  guard(judge, dgram.Socket.prototype, 'send', ([, ...args]) => {
    // After the message come an optional offset and length, and then the port and the host.
    const at = typeof args[1] === 'number' ? 2 : 0;
    return /^\d+$/.test(args[at]) ? to(args[at], args[at + 1]) : undefined;
  });
}

/** @param {unknown} host */
function hostOrLocal(host) {
  return typeof host === 'string' && host ? host : 'localhost';
}

/** Guards a process that stays outside the run, and so has only real sockets. @param {Judge} judge */
function guardEverything(judge) {
  /** @type {WeakMap<object, import('./addresses.cjs').Address>} Those that have not written yet. */
  const fresh = new WeakMap();
  /** @param {net.Socket} socket @param {Use} use */
  function isRefused(socket, use) {
    const refusal = judge(use);
    if (refusal) process.nextTick(() => socket.destroy(new Error(`flowsim: ${refusal}`)));
    return refusal !== null;
  }
  watchForClients();
  guardDatagramsAndLookups(judge);
  patch(net.Socket.prototype, 'connect', (connect) => {
    /** @this {net.Socket} @param {any[]} args */
    return function (...args) {
      const { address } = parse(args);
      const use = isRedisAddress(address) ? 'redis' : 'connect';
      if (isRefused(this, { ...address, use })) return Object.assign(this, { connecting: true });
      fresh.set(this, address);
      return connect.apply(this, args);
    };
  });
  // An unknown Redis client on an allowed address shows itself by its first command.
  patch(net.Socket.prototype, '_writeGeneric', (write) => {
    /** @this {net.Socket} @param {boolean} isMany @param {any} data @param {unknown[]} rest */
    return function (isMany, data, ...rest) {
      const address = fresh.get(this);
      if (address && !this.connecting) {
        const pieces = isMany ? data.map((/** @type {any} */ each) => each.chunk) : [data];
        const bytes = Buffer.concat(pieces.map((/** @type {any} */ piece) => Buffer.from(piece)));
        if (isRedisCommand(bytes) && isRefused(this, { ...address, use: 'redis' })) return;
        if (bytes.length > 0) fresh.delete(this);
      }
      return write.call(this, isMany, data, ...rest);
    };
  });
}

/** Calls `listener` for each real server that the process opens.
 * @param {(place: string | number) => void} listener */
function observeServers(listener) {
  // Every form of listen() ends up here.
  patch(net.Server.prototype, '_listen2', (listen) => {
    /** @this {net.Server} @param {unknown[]} args */
    return function (...args) {
      listen.apply(this, args);
      const address = this.listening ? this.address() : null;
      if (address) listener(typeof address === 'string' ? address : address.port);
    };
  });
}

module.exports = { guardDatagramsAndLookups, guardEverything, observeServers };
