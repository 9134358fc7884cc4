// Reports each command that users' code sends to Redis, directly or through BullMQ, as a wait.
const { override } = require('../patching.cjs');
const { NEVER, current, quietly } = require('./life.cjs');
const { calledFromHere, backInOwnCode, waitHere } = require('./places.cjs');
const { promising, running } = require('./waiter.cjs');

const HANDSHAKE = /^(info|hello|auth|select|client|quit)$/i;
const ADDS = ['add', 'addBulk', 'upsertJobScheduler'];

/** @param {string} command @param {unknown} key */
function describeCommand(command, key) {
  // A Queue writes its settings as it connects.
  if (HANDSHAKE.test(command) || (/^hm?set$/i.test(command) && String(key).endsWith(':meta'))) {
    return undefined;
  }
  return waitHere('command', 'redis', /^eval/i.test(command) ? '' : command.toUpperCase());
}

/**
 * Makes a wait of each command. A pipeline is one wait, which ends with the reply to its first
 * command, or to its EXEC if it has one.
 * @param {any} client
 */
function watchIoredis(client) {
  const { sendCommand } = Object.getPrototypeOf(client);
  const seen = new WeakSet(); // ioredis sends a command again when it has connected
  /** @type {WeakMap<object, { wait: any, fault?: { error?: Error }, isMulti: boolean }>} */
  const calls = new WeakMap();
  override(client, 'sendCommand', (/** @type {any} */ command, /** @type {any[]} */ ...rest) => {
    const waiter = seen.has(command) ? undefined : running();
    seen.add(command);
    const send = () => quietly(() => sendCommand.call(client, command, ...rest));
    if (!waiter) return send();
    const pipeline = rest[0]?.isPipeline ? rest[0] : undefined;
    const isFirst = !calls.has(pipeline ?? command);
    if (isFirst) {
      const wait = pipeline
        ? waitHere('write', 'redis')
        : describeCommand(command.name, command.args[0]);
      const isMulti = !!pipeline && command.name === 'multi';
      calls.set(pipeline ?? command, { wait, fault: wait && waiter.begin(wait), isMulti });
    }
    const call = calls.get(pipeline ?? command);
    if (call?.fault?.error) process.nextTick(command.reject, call.fault.error);
    if (call?.fault) return command.promise;
    if (call?.wait && (call.isMulti ? command.name === 'exec' : isFirst)) {
      const { resolve, reject } = command;
      command.resolve = (/** @type {unknown} */ reply) => {
        waiter.pass('after-wait', call.wait, () => resolve(reply), reject);
      };
    }
    return send();
  });
}

/** @param {any} client */
function watchNodeRedis(client) {
  const { connect, sendCommand, _executeMulti, _executePipeline } = Object.getPrototypeOf(client);
  /** Its handshake is not a request of the user's. @this {unknown} */
  function connectQuietly() {
    return quietly(() => connect.call(this));
  }
  override(client, 'connect', connectQuietly);
  for (const [name, method] of Object.entries({ sendCommand, _executeMulti, _executePipeline })) {
    const describe = (/** @type {unknown} */ _waiter, /** @type {unknown[]} */ words) =>
      method === sendCommand
        ? describeCommand(String(words[0]), words[1])
        : waitHere('write', 'redis');
    if (method) override(client, name, promising(method, describe, quietly));
  }
}

/**
 * Keeps BullMQ's own loops from counting as effects, and names each add by its caller.
 * @param {any} object A Queue, Worker, QueueEvents or FlowProducer.
 */
function watchBullmq(object) {
  /** @param {string} name @param {(call: () => unknown) => unknown} around */
  function wrap(name, around) {
    if (typeof object[name] !== 'function') return;
    // An inherited method is looked up at each call, since a test may spy on it later.
    const own = Object.hasOwn(object, name) ? object[name] : undefined;
    /** @this {unknown} @param {unknown[]} args */
    function wrapped(...args) {
      return around(() => (own ?? Object.getPrototypeOf(object)[name]).apply(this, args));
    }
    override(object, name, wrapped);
  }
  const kind = 'getFlow' in object ? 'flow' : 'queue';
  for (const name of ADDS) {
    const details = /** @type {const} */ ({ medium: 'add', call: `${kind}.${name}` });
    wrap(name, (call) => (running() ? calledFromHere(details, call) : call()));
  }
  for (const name of ['run', 'close', 'pause', 'resume']) {
    if ('run' in object)
      wrap(name, (call) => (running()?.isDead ? NEVER : running() ? quietly(call) : call()));
  }
  // BullMQ calls the user's listeners from `emit`, and their effects do count.
  wrap('emit', (call) => {
    const owner = current.getStore();
    return backInOwnCode(() => (owner?.isQuiet ? current.run(owner.process, call) : call()));
  });
}

module.exports = { watchBullmq, watchIoredis, watchNodeRedis };
