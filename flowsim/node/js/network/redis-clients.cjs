// Recognises Redis clients and BullMQ's objects by their methods, which a bundler leaves as they
// are. This only decides who gets the simulated Redis. Keeping the real one out needs none of it.
const EventEmitter = require('node:events');
const { patch } = require('../patching.cjs');

const USUAL_PORTS = [6379, 6380];
const COMMAND = /^\*\d+\r\n\$/;

/** @type {any[]} Clients whose constructors had not run yet when they were seen. */
const newClients = [];
/** @type {Set<string>} */
const addresses = new Set();

/** @param {object} emitter */
function isIoredis(emitter) {
  return 'sendCommand' in emitter && 'defineCommand' in emitter;
}

/** @param {object} emitter */
function isNodeRedis(emitter) {
  return 'sendCommand' in emitter && 'isOpen' in emitter;
}

/** @param {object} emitter */
function isRedisClient(emitter) {
  return isIoredis(emitter) || isNodeRedis(emitter);
}

/** Whether it is a Queue, a Worker, a QueueEvents or a FlowProducer. @param {object} emitter */
function isBullmqObject(emitter) {
  return 'checkConnectionError' in emitter || 'getFlow' in emitter;
}

/** Calls `listener` with each EventEmitter, before its own constructor runs.
 * @param {(emitter: any) => void} listener */
function onNewEmitter(listener) {
  patch(EventEmitter, 'init', (init) => {
    /** @this {EventEmitter} @param {unknown[]} args */
    return function (...args) {
      init.apply(this, args);
      listener(this);
    };
  });
}

/** Whether a Redis client uses this address. @param {import('./addresses.cjs').Address} address */
function isRedisAddress({ host, port }) {
  for (const { options } of newClients.splice(0)) {
    const given = options?.socket ?? options ?? {};
    addresses.add(given.path ? `${given.path} null` : `${given.host ?? 'localhost'} ${given.port}`);
  }
  return USUAL_PORTS.includes(Number(port)) || addresses.has(`${host} ${port}`);
}

/** Whether a client's first bytes are a Redis command. @param {Buffer} bytes */
function isRedisCommand(bytes) {
  return COMMAND.test(bytes.toString('latin1', 0, 16));
}

function watchForClients() {
  onNewEmitter((emitter) => isRedisClient(emitter) && newClients.push(emitter));
}

module.exports = {
  isIoredis,
  isNodeRedis,
  isRedisClient,
  isBullmqObject,
  onNewEmitter,
  isRedisAddress,
  isRedisCommand,
  watchForClients,
};
