// A child that is Node, and a thread that runs a sandboxed processor, join the run. Their
// messages, output and signals go through Python, so that they arrive in a fixed order.
// Any other program runs on the real clock, and virtual time stands still until it exits.
const { ChildProcess } = require('node:child_process');
const { basename } = require('node:path');
const v8 = require('node:v8');
const workerThreads = require('node:worker_threads');
const { patch } = require('./patching.cjs');
const realWork = require('./real-work.cjs');
const { SETTINGS, environmentFor } = require('./settings.cjs');
const { ask, handlers, keepingAlive, spend, tell } = require('./turns.cjs');

const BUILD_TOOL = /esbuild$/;
const SANDBOX_THREAD = /main-worker\.js$/;

/** @type {Map<number, { child: any, isGone: boolean }>} */
const children = new Map();
let hasOutsideThreads = false;
/** In a child, another module replaces these two functions, to see its messages. */
const withParent = {
  /** @type {(message: any, deliver: () => void) => void} */
  receiving: (_message, deliver) => deliver(),
  /** @type {(message: any) => void} */
  sending: () => {},
};

/** @param {unknown} message @param {boolean} isStructured As for threads, instead of JSON. */
function pack(message, isStructured) {
  const value = isStructured ? message : JSON.parse(JSON.stringify(message));
  return v8.serialize(value).toString('latin1');
}

/** @param {string} packed */
function unpack(packed) {
  return v8.deserialize(Buffer.from(packed, 'latin1'));
}

/**
 * Makes a replacement for `send` or `postMessage`.
 * @param {number | null} to A child, or else the parent.
 * @param {boolean} isStructured
 */
function sender(to, isStructured) {
  return (/** @type {unknown} */ message, /** @type {unknown[]} */ ...rest) => {
    if (to === null) withParent.sending(message);
    tell('message', to, pack(message, isStructured));
    const callback = rest.at(-1);
    if (typeof callback === 'function') process.nextTick(callback, null);
    return true;
  };
}

/**
 * @param {any} child
 * @param {number} id
 * @param {string} lastEvent What the child emits when it has really ended.
 */
function adopt(child, id, lastEvent) {
  const entry = { child, isGone: false };
  children.set(id, entry);
  keepingAlive.add(child);
  // BullMQ removes every listener of a child that exits, so this cannot be one.
  const { emit } = child;
  child.emit = (/** @type {string} */ event, /** @type {unknown[]} */ ...args) => {
    if (event === lastEvent || event === 'error') entry.isGone = true;
    if (entry.isGone) keepingAlive.delete(child);
    return emit.call(child, event, ...args);
  };
}

/** @param {any} child @param {any} options @param {Function} spawn */
function spawnNode(child, options, spawn) {
  const id = ask('child');
  const { stdio = 'pipe' } = options;
  const isPiped = [1, 2].map(
    (fd) => ((Array.isArray(stdio) ? stdio[fd] : stdio) ?? 'pipe') === 'pipe',
  );
  const isStructured = options.serialization === 'advanced';
  const env = Object.fromEntries(
    options.envPairs.map((/** @type {string} */ pair) => pair.split(/=(.*)/s, 2)),
  );
  const own = environmentFor(env, { child: id, isPiped, isStructured });
  const envPairs = Object.entries(own).map((pair) => pair.join('='));
  const failure = spawn.call(child, { ...options, envPairs, detached: false });
  if (child.pid === undefined) return failure;
  adopt(child, id, 'close');
  tell('spawned', id, child.pid);
  if (child.send) {
    child.send = sender(id, isStructured);
    const { disconnect } = child;
    child.disconnect = () => {
      disconnect.call(child);
      tell('disconnect', id);
    };
  }
  child.kill = (signal = 'SIGTERM') => {
    tell('kill', id, signal);
    child.killed = true;
    return true;
  };
  return failure;
}

/** @param {any} child @param {any} options @param {Function} spawn */
function spawnOther(child, options, spawn) {
  const failure = spawn.call(child, { ...options, detached: false });
  if (!BUILD_TOOL.test(options.file)) tell('program');
  // Nobody waits for a program that has no listener. A service such as esbuild's is referenced
  // only while it is working.
  const isRunning = () => {
    const isAwaited = child.listenerCount('exit') > 0 || child.listenerCount('close') > 1;
    return (isAwaited || child.stdout?.readableFlowing) && (child._handle?.hasRef() ?? true);
  };
  realWork.checks.add(isRunning);
  child.once('close', () => realWork.checks.delete(isRunning));
  return failure;
}

/** @param {typeof workerThreads.Worker} Thread */
function joiningThreads(Thread) {
  return class Worker extends Thread {
    /** @param {string | URL} file @param {workerThreads.WorkerOptions} options */
    constructor(file, options = {}) {
      const id = SANDBOX_THREAD.test(String(file)) ? ask('child') : null;
      const env = typeof options.env === 'object' ? options.env : process.env;
      const role = { child: id, isPiped: [true, true], isStructured: true };
      const execArgv = [...(options.execArgv ?? process.execArgv), '--require', SETTINGS.preload];
      super(file, id === null ? options : { ...options, execArgv, env: environmentFor(env, role) });
      if (id === null) {
        hasOutsideThreads = true;
        return;
      }
      adopt(this, id, 'exit');
      this.postMessage = sender(id, true);
      this.terminate = () => {
        tell('kill', id, 'SIGKILL');
        return new Promise((resolve) => this.once('exit', resolve));
      };
      realWork.ignorePortsOf(this);
      tell('spawned', id, null);
    }
  };
}

handlers['child-message'] = (id, packed) => children.get(id)?.child.emit('message', unpack(packed));
handlers['child-output'] = (id, name, bytes) => {
  children.get(id)?.child[name].push(Buffer.from(bytes, 'latin1'));
};
handlers['child-exit'] = (id) => {
  const entry = children.get(id);
  children.delete(id);
  const isEnding = () => entry?.isGone === false || !realWork.checks.delete(isEnding);
  realWork.checks.add(isEnding);
};

function install() {
  patch(ChildProcess.prototype, 'spawn', (spawn) => {
    /** @this {ChildProcess} @param {any} options */
    return function (options) {
      const isNode = options.file === process.execPath || basename(options.file) === 'node';
      return (isNode ? spawnNode : spawnOther)(this, options, spawn);
    };
  });
  patch(workerThreads, 'Worker', joiningThreads);
  // With no other thread to wake it, a wait with a timeout is a way to block the event loop.
  patch(Atomics, 'wait', (wait) => (/** @type {any[]} */ ...args) => {
    const [array, index, value, timeout] = args;
    if (hasOutsideThreads || !Number.isFinite(timeout)) return wait(...args);
    const result = wait(array, index, value, 0);
    if (result === 'timed-out' && timeout > 0) spend(Math.ceil(timeout));
    return result;
  });
}

/**
 * The child's side. Its parent is not running while it is, so a real pipe could fill up for ever.
 * @param {{ isPiped: boolean[], isStructured: boolean }} role
 */
function connectToParent({ isPiped, isStructured }) {
  /** @type {any} */
  const parent = workerThreads.parentPort ?? process;
  const name = workerThreads.parentPort ? 'postMessage' : 'send';
  if (parent[name]) parent[name] = sender(null, isStructured);
  handlers.message = (packed) => {
    const message = unpack(packed);
    withParent.receiving(message, () => parent.emit('message', message));
  };
  handlers.disconnect = () => process.connected && process.once('disconnect', realWork.hold());
  for (const [index, stream] of /** @type {const} */ (['stdout', 'stderr']).entries()) {
    if (!isPiped[index]) continue;
    Object.assign(process[stream], {
      _writev: null,
      /** @param {any} chunk @param {BufferEncoding} encoding @param {() => void} done */
      _write(chunk, encoding, done) {
        tell('output', stream, Buffer.from(chunk, encoding).toString('latin1'));
        done();
      },
    });
  }
}

module.exports = { install, connectToParent, withParent };
