// Makes servers listen inside the run only, so that they take no real port.
const net = require('node:net');
const { patch } = require('../patching.cjs');
const { keepingAlive } = require('../real/handles.cjs');
const { ask, on, tell } = require('../turns.cjs');
const { Link } = require('./virtual-socket.cjs');

/** @type {Map<string | number, any>} By port, or by path. */
const servers = new Map();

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
    ask('Unlisten', { place: this.place });
  }

  /** @param {object} into */
  #describe(into) {
    const family = this.host.includes(':') ? 'IPv6' : 'IPv4';
    Object.assign(into, { address: this.host, family, port: this.place });
    return 0;
  }
}

on('Accepted', ({ place, socket: id }) => {
  const server = servers.get(place);
  if (!server) return void tell('Close', { socket: id });
  const socket = new net.Socket({ allowHalfOpen: server.allowHalfOpen });
  new Link(socket, id, { host: '127.0.0.1', port: id });
  Object.assign(socket, { server, _server: server });
  server._connections++;
  server.emit('connection', socket);
});

function install() {
  // Every form of listen() ends up here, and uses a handle that the server has already.
  patch(net.Server.prototype, '_listen2', (listen) => {
    /** @this {any} @param {string | null} host @param {number} port @param {unknown[]} rest */
    return function (host, port, ...rest) {
      const place = ask('Listen', { place: port === -1 ? String(host) : (port ?? 0) });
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

module.exports = { install, servers };
