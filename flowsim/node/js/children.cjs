// A child that is Node, and a thread that runs a sandboxed processor, join the run. Their
// messages, output and signals go through Python, so that they arrive in a fixed order.
// Any other program or thread stays outside it, on the real clock: see `real/programs.cjs`.
const { ChildProcess } = require('node:child_process');
const { basename } = require('node:path');
const v8 = require('node:v8');
const workerThreads = require('node:worker_threads');
const { passOnToBlockingCalls, spawnOptions, threadOptions } = require('./inheriting.cjs');
const { onRestore, patch } = require('./patching.cjs');
const { handlesOf, setAside } = require('./real/handles.cjs');
const programs = require('./real/programs.cjs');
const realWork = require('./real/work.cjs');
const { sleep } = require('./timers.cjs');
const { ask, on, spend, tell } = require('./turns.cjs');

const OUTSIDE = { isOutside: true };
const SANDBOX_THREAD = /main-worker\.js$/;

/** @type {Map<number, { child: any, isGone: boolean, onGone: () => void }>} */
const children = new Map();
let hasOutsideThreads = false;
/** Hooks that `faults/sandbox-waits.cjs` replaces in a child, to see its parent's messages. */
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
    tell('Post', { child: to, data: pack(message, isStructured) });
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
  const entry = { child, isGone: false, onGone() {} };
  children.set(id, entry);
  const releases = handlesOf(child).map((handle) => setAside(handle));
  programs.beforeEachEvent(child, (event) => {
    if (event !== lastEvent && event !== 'error') return;
    for (const release of releases.splice(0)) release();
    entry.isGone = true;
    entry.onGone();
  });
}

/** @param {any} child @param {any} options @param {Function} spawn */
function spawnNode(child, options, spawn) {
  const id = ask('NewChild', {});
  const { stdio = 'pipe' } = options;
  const isPiped = [1, 2].map(
    (fd) => ((Array.isArray(stdio) ? stdio[fd] : stdio) ?? 'pipe') === 'pipe',
  );
  const isStructured = options.serialization === 'advanced';
  const failure = spawn.call(child, spawnOptions(options, { child: id, isPiped, isStructured }));
  if (child.pid === undefined) return failure;
  adopt(child, id, 'close');
  tell('Spawned', { child: id, pid: child.pid });
  if (child.send) {
    child.send = sender(id, isStructured);
    const { disconnect } = child;
    child.disconnect = () => {
      disconnect.call(child);
      tell('Disconnect', { child: id });
    };
  }
  child.kill = (signal = 'SIGTERM') => {
    tell('Kill', { child: id, signal });
    child.killed = true;
    return true;
  };
  return failure;
}

/** @param {typeof workerThreads.Worker} Thread */
function joiningThreads(Thread) {
  return class Worker extends Thread {
    /** @param {string | URL} file @param {workerThreads.WorkerOptions} options */
    constructor(file, options = {}) {
      const id = SANDBOX_THREAD.test(String(file)) ? ask('NewChild', {}) : null;
      const role = id === null ? OUTSIDE : { child: id, isPiped: [true, true], isStructured: true };
      super(file, threadOptions(options, role));
      if (id === null) {
        hasOutsideThreads = true;
        programs.followThread(this);
        return;
      }
      adopt(this, id, 'exit');
      this.postMessage = sender(id, true);
      this.terminate = () => {
        tell('Kill', { child: id, signal: 'SIGKILL' });
        return new Promise((resolve) => this.once('exit', resolve));
      };
      tell('Spawned', { child: id, pid: null });
    }
  };
}

on('ChildPosted', ({ child, data }) => children.get(child)?.child.emit('message', unpack(data)));
on('ChildPrinted', ({ child, stream, data }) => {
  children.get(child)?.child[stream].push(Buffer.from(data, 'latin1'));
});
on('ChildExited', ({ child }) => {
  const entry = children.get(child);
  children.delete(child);
  if (entry && !entry.isGone) entry.onGone = realWork.hold();
});

function install() {
  patch(ChildProcess.prototype, 'spawn', (spawn) => {
    /** @this {ChildProcess} @param {any} options */
    return function (options) {
      const isNode = options.file === process.execPath || basename(options.file) === 'node';
      if (isNode) return spawnNode(this, options, spawn);
      const failure = spawn.call(this, spawnOptions(options, OUTSIDE));
      if (this.pid !== undefined) programs.followProgram(this);
      return failure;
    };
  });
  patch(workerThreads, 'Worker', joiningThreads);
  programs.watchBlockingCallsOfThreads();
  passOnToBlockingCalls(OUTSIDE);
  // The channel to the parent never closes, so it must not keep the process from being idle.
  for (const handle of [...handlesOf(process), workerThreads.parentPort ?? []].flat()) {
    const giveBack = setAside(handle);
    onRestore(() => giveBack(true));
  }
  // With no other thread to wake it, a wait with a timeout is a way to block the event loop.
  patch(Atomics, 'wait', (wait) => (/** @type {any[]} */ ...args) => {
    const [array, index, value, timeout] = args;
    if (hasOutsideThreads || !Number.isFinite(timeout)) return wait(...args);
    const result = wait(array, index, value, 0);
    if (result === 'timed-out' && timeout > 0) spend(Math.ceil(timeout));
    return result;
  });
  // Its timeout is V8's, which libuv does not count, so Node would seem idle meanwhile.
  patch(Atomics, 'waitAsync', (waitAsync) => (/** @type {any[]} */ ...args) => {
    const result = waitAsync(...args);
    if (!result.async || !Number.isFinite(args[3])) return result;
    const ended = new AbortController();
    const timeout = sleep(args[3], 'timed-out', { ref: false, signal: ended.signal });
    const value = Promise.race([result.value, timeout]).finally(() => ended.abort());
    return { async: true, value };
  });
}

/**
 * Sends a child's messages and output through Python. A real pipe could fill up for ever, since
 * the parent does not run while the child does.
 * @param {{ isPiped: boolean[], isStructured: boolean }} role
 */
function connectToParent({ isPiped, isStructured }) {
  /** @type {any} */
  const parent = workerThreads.parentPort ?? process;
  const name = workerThreads.parentPort ? 'postMessage' : 'send';
  const handles = handlesOf(process);
  if (parent[name]) parent[name] = sender(null, isStructured);
  on('ParentPosted', ({ data }) => {
    const message = unpack(data);
    withParent.receiving(message, () => parent.emit('message', message));
  });
  on('ParentDisconnected', () => process.connected && process.once('disconnect', realWork.hold()));
  // Node closes the channel without unreferencing it.
  process.once('disconnect', () => handles.forEach((handle) => void handle.unref()));
  for (const [index, stream] of /** @type {const} */ (['stdout', 'stderr']).entries()) {
    if (!isPiped[index]) continue;
    Object.assign(process[stream], {
      _writev: null,
      /** @param {any} chunk @param {BufferEncoding} encoding @param {() => void} done */
      _write(chunk, encoding, done) {
        tell('Print', { stream, data: Buffer.from(chunk, encoding).toString('latin1') });
        done();
      },
    });
  }
}

module.exports = { install, connectToParent, withParent };
