// Drops the connections of a crashed worker or attempt, so that a database rolls its work back.
// A connection is the victim's if it used it last, and had opened it, taken it from a pool or begun
// a transaction on it.
const { Socket } = require('node:net');
const { onNewEmitter } = require('../network/redis-clients.cjs');
const { override, patch } = require('../patching.cjs');
const { connectionOf } = require('../real/connections.cjs');
const { currentLife } = require('./life.cjs');

/** @typedef {InstanceType<typeof import('./life.cjs').Life>} Life */

/** @type {WeakMap<object, Life | undefined>} */
const openers = new WeakMap();
/** @type {WeakMap<object, Life>} */
const lastUsers = new WeakMap();
/** @type {Set<any>} */
const pgClients = new Set();

/** @param {any} socket @param {Life | undefined} life */
function noteUse(socket, life) {
  if (!life || socket._isStdio || lastUsers.get(socket) === life) return;
  lastUsers.set(socket, life);
  life.onCrash(() => lastUsers.get(socket) === life && drop(socket, life));
}

/** @param {any} socket @param {Life} life */
function drop(socket, life) {
  // After an upgrade to TLS, a second socket lies on top of the one that was opened.
  const connection = connectionOf(socket);
  const top = connection?.socket ?? socket;
  if ((lastUsers.get(top) ?? life) !== life || top.destroyed) return;
  const client = [...pgClients].find((each) => each.connection?.stream === top);
  const isOwn = openers.get(top._parent ?? top) === life || top._httpMessage;
  if (client?.release) discardFromPool(client);
  else if (isOwn || connection?.protocol?.isInTransaction) destroyQuietly(top);
}

/** Frees the victim's slot in pg's pool, since the victim will never release it.
 * @param {any} client */
function discardFromPool(client) {
  try {
    client.release(true);
  } catch {
    return; // it had been released already, and so is not the victim's
  }
  client.release = () => {};
}

/** Destroys a socket, and swallows the errors that its client then throws with nobody to catch.
 * @param {Socket} socket */
function destroyQuietly(socket) {
  const { emit } = socket;
  override(socket, 'emit', (/** @type {unknown[]} */ ...args) => {
    try {
      return Reflect.apply(emit, socket, args);
    } catch {
      return false;
    }
  });
  socket.destroy();
}

function install() {
  /** @type {object | undefined} */
  let receiving;
  onNewEmitter((emitter) => {
    if (!isPgClient(emitter)) return;
    pgClients.add(emitter);
    process.nextTick(() => emitter.connection?.once('end', () => pgClients.delete(emitter)));
  });
  patch(Socket.prototype, 'connect', (connect) => {
    /** @this {Socket} @param {unknown[]} args */
    function connectAsOwner(...args) {
      openers.set(this, currentLife());
      noteUse(this, currentLife());
      return connect.apply(this, args);
    }
    return Object.assign(connectAsOwner, connect);
  });
  patch(Socket.prototype, 'write', (write) => {
    /** @this {Socket} @param {unknown[]} args */
    return function (...args) {
      // A driver's own answer to the server does not count as a use. It runs in the context
      // of whoever opened the socket.
      if (receiving !== this) noteUse(this, currentLife());
      return write.apply(this, args);
    };
  });
  patch(Socket.prototype, 'push', (push) => {
    /** @this {Socket} @param {unknown[]} args */
    return function (...args) {
      receiving = this;
      try {
        return push.apply(this, args);
      } finally {
        receiving = undefined;
      }
    };
  });
}

/** Whether pg uses this socket. @param {object} socket */
function isOfPg(socket) {
  for (const client of pgClients) {
    if (client.connection?.stream === socket) return true;
    if (client.connection?.stream?.destroyed) pgClients.delete(client);
  }
  return false;
}

/** @param {object} emitter @returns {boolean} */
function isPgClient(emitter) {
  return 'escapeIdentifier' in emitter && 'setTypeParser' in emitter;
}

module.exports = { install, isOfPg, isPgClient, noteUse };
