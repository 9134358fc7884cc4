// Follows the programs and threads that the application starts, and that stay on the real clock.
const { basename } = require('node:path');
const workerThreads = require('node:worker_threads');
const { observe, override, patch } = require('../patching.cjs');
const { ask, tell } = require('../turns.cjs');
const { Companion, activeTime, processCpuTime, runningAttempts } = require('./companion.cjs');
const { GRACE } = require('./work.cjs');

// A build tool only compiles the application, so a result does not depend on it.
const BUILD_TOOL = /esbuild$/;

/** @type {Companion | undefined} The thread that has just been sent a message, in this tick. */
let justAsked;

class Subprocess extends Companion {
  #child;
  #starters = [...runningAttempts];

  /** @param {any} child */
  constructor(child) {
    const words = /sh$/.test(child.spawnfile) ? child.spawnargs.at(-1) : child.spawnfile;
    const name = basename(words.trim().split(/\s/)[0]);
    super(`the program ${name}`, () => ask('CpuTime', { pid: child.pid }));
    this.#child = child;
  }

  /**
   * Whether the application is waiting for this program. A running processor that listens for its
   * exit waits to the end. Otherwise it is taken for a server, which has answered once it prints.
   */
  isOwed() {
    const child = this.#child;
    // Any listener is the application's, since `followProgram` adds none.
    const isEndAwaited = child.listenerCount('exit') + child.listenerCount('close') > 0;
    if (isEndAwaited && this.#starters.some((each) => runningAttempts.has(each))) return true;
    const isRead = [child.stdout, child.stderr].some((stream) => stream?.readableFlowing != null);
    return super.isOwed() && (isEndAwaited || isRead) && !BUILD_TOOL.test(child.spawnfile);
  }
}

/**
 * Calls `listener` before each event. The application may remove every ordinary listener.
 * @param {any} emitter @param {(event: string) => void} listener
 */
function beforeEachEvent(emitter, listener) {
  const { emit } = emitter;
  override(emitter, 'emit', (/** @type {string} */ event, /** @type {unknown[]} */ ...args) => {
    listener(event);
    return emit.call(emitter, event, ...args);
  });
}

/** @param {any} child A ChildProcess that has just been started. */
function followProgram(child) {
  if (!BUILD_TOOL.test(child.spawnfile)) tell('RanProgram', {});
  const program = new Subprocess(child).follow(child);
  program.asked();
  if (child.stdin) observe(child.stdin, 'write', () => program.asked());
  for (const stream of [child.stdout, child.stderr]) {
    if (stream) observe(stream, 'push', () => program.answered(GRACE));
  }
  beforeEachEvent(child, (event) => {
    if (event === 'close') program.end();
    else if (event === 'exit' || event === 'message') program.answered(GRACE);
  });
}

/** @param {import('node:worker_threads').Worker} worker One that has just been started. */
function followThread(worker) {
  // A thread that is blocked in Atomics.wait counts as active, but uses no CPU time.
  let [active, used, cpuTime] = [activeTime(worker.performance), processCpuTime(), 0];
  const thread = new Companion('a worker thread', () => {
    const now = [activeTime(worker.performance), processCpuTime()];
    cpuTime += Math.min(now[0] - active, now[1] - used);
    [active, used] = now;
    return cpuTime;
  }).follow(worker);
  thread.asked();
  observe(worker, 'postMessage', () => {
    thread.asked();
    justAsked = thread;
    queueMicrotask(() => {
      justAsked = undefined;
    });
  });
  beforeEachEvent(worker, (event) => {
    if (event === 'exit') thread.end();
    else if (event === 'message') thread.answered();
  });
}

/** Tools such as esbuild call a thread and block until they can take its answer from a port. */
function watchBlockingCallsOfThreads() {
  patch(workerThreads, 'receiveMessageOnPort', (receive) => (/** @type {unknown} */ port) => {
    const answer = receive(port);
    if (answer) justAsked?.answered(0);
    return answer;
  });
}

module.exports = { followProgram, followThread, beforeEachEvent, watchBlockingCallsOfThreads };
