// A process of a test's search: a function, and all the timers, sockets and servers that it starts.
const { ChildProcess } = require('node:child_process');
const EventEmitter = require('node:events');
const { Server, Socket } = require('node:net');
const { Worker: Thread } = require('node:worker_threads');
const { CRASHED } = require('../faults/file-waits.cjs');
const { current } = require('../faults/life.cjs');
const { sharedSockets } = require('../faults/request-waits.cjs');
const { Waiter } = require('../faults/waiter.cjs');
const { onNewEmitter } = require('../network/redis-clients.cjs');
const { override, patch } = require('../patching.cjs');
const timers = require('../timers.cjs');
const { tell } = require('../turns.cjs');

const OWN_EVENT = /^(SIG[A-Z\d]+|exit|beforeExit|uncaughtException|unhandledRejection)$/;
const LISTENING = [
  ...['on', 'addListener', 'once', 'prependListener', 'prependOnceListener', 'off'],
  ...['removeListener', 'removeAllListeners', 'listeners', 'listenerCount'],
];
const PRINTING = ['debug', 'dir', 'error', 'info', 'log', 'table', 'trace', 'warn'];

class Process extends Waiter {
  /** Stands in for the global `process`, as far as its signals and its end go. */
  signals = new EventEmitter();
  /** @type {Set<() => void>} Each ends one thing that it has open. */
  #open = new Set();
  #wasSignalled = false;
  /** Whether it has exited for good. */
  isDone = false;

  /** @param {string} name */
  constructor(name) {
    super();
    const self = this;
    this.name = name;
    this.process = this;
    this.quiet = {
      isQuiet: true,
      process: this,
      get isDead() {
        return self.isDead;
      },
      whenAwake: this.whenAwake.bind(this),
    };
  }

  crash() {
    if (this.isDead) return;
    this.isDead = true;
    for (const end of this.#open) current.run(this.quiet, end);
    super.crash();
    timers.dropThoseOfTheDead();
  }

  /** @param {string | null} problem */
  exit(problem) {
    if (this.isDead) return;
    this.isDone = problem === null && !this.#wasSignalled;
    tell('ProcessExited', { name: this.name, problem });
    this.crash();
  }

  /** Emits an event, or ends the process if nobody listens. @param {string} event
   * @param {unknown} detail @param {string} problem */
  raise(event, detail, problem) {
    this.whenAwake(() => {
      if (!current.run(this, () => this.signals.emit(event, detail))) this.exit(problem);
    });
  }

  /** @param {string} signal */
  signal(signal) {
    this.#wasSignalled = true;
    this.raise(signal, signal, `was ended by ${signal}`);
  }

  /** Takes charge of whatever its code has just begun to construct. @param {any} emitter */
  adopt(emitter) {
    if (emitter instanceof Socket) {
      this.#own(emitter, () => sharedSockets.has(emitter) || emitter.destroy());
    } else if (emitter instanceof Server) this.#ownServer(emitter);
    else if (emitter instanceof ChildProcess) this.onCrash(() => killChild(emitter));
    else if (emitter instanceof Thread) this.onCrash(() => emitter.terminate());
  }

  /** @param {any} server */
  #ownServer(server) {
    this.#own(server, () => server.close());
    const { emit, _listen2: listen } = server;
    override(server, 'emit', (/** @type {string} */ event, /** @type {any[]} */ ...args) => {
      if (event === 'connection') this.adopt(args[0]);
      return emit.call(server, event, ...args);
    });
    override(server, '_listen2', (/** @type {unknown[]} */ ...args) => {
      if (!this.isDead) listen.apply(server, args);
    });
  }

  /**
   * Makes an emitter's events part of this process: they run as its code, wait while it is frozen,
   * and are never heard once it has crashed.
   * @param {any} emitter @param {() => void} end
   */
  #own(emitter, end) {
    const { emit } = emitter;
    override(emitter, 'emit', (/** @type {string} */ event, /** @type {unknown[]} */ ...args) => {
      if (sharedSockets.has(emitter)) return emit.call(emitter, event, ...args);
      let isHeard = true;
      const owner = current.getStore()?.process === this ? current.getStore() : this;
      this.whenAwake(() => {
        isHeard = current.run(owner ?? this, () => emit.call(emitter, event, ...args));
      });
      return isHeard;
    });
    if (this.isDead) process.nextTick(end);
    else this.#open.add(end);
  }
}

/** @param {ChildProcess} child */
function killChild(child) {
  // The clock waits for the child's 'close', which Node emits only when it hears its pipes close.
  for (const pipe of child.stdio ?? []) if (pipe) sharedSockets.add(pipe);
  child.kill('SIGKILL');
}

/** @returns {Process | undefined} The process that the running code is part of. */
function currentProcess() {
  return current.getStore()?.process;
}

/**
 * Replaces a method, for the code of processes only.
 * @param {any} owner @param {string} name
 * @param {(process: Process, args: any[], original: () => unknown) => unknown} replacement
 */
function patchForProcesses(owner, name, replacement) {
  patch(owner, name, (original) => {
    /** @this {unknown} @param {unknown[]} args */
    return function (...args) {
      const [own, call] = [currentProcess(), () => original.apply(this, args)];
      return own ? replacement(own, args, call) : call();
    };
  });
}

/**
 * Gives each process its own signals and its own exit.
 * @param {any} global
 */
function install(global) {
  onNewEmitter((emitter) => currentProcess()?.adopt(emitter));
  for (const name of LISTENING) {
    patchForProcesses(global.process, name, (own, args, original) => {
      if (!OWN_EVENT.test(String(args[0]))) return original();
      const result = Reflect.get(own.signals, name).apply(own.signals, args);
      return result === own.signals ? global.process : result;
    });
  }
  patchForProcesses(global.process, 'exit', (own, [status]) => {
    if (!own.isDead) own.signals.emit('exit', status ?? 0);
    own.exit(status ? `exited with status ${status}` : null);
    throw CRASHED;
  });
  patchForProcesses(global.process, 'kill', (own, [pid, signal = 'SIGTERM'], original) => {
    if (pid !== process.pid || signal === 0) return original();
    timers.setTimeout(() => own.signal(signal));
    return true;
  });
}

/**
 * Drops what is printed in a search, which would otherwise appear once for each run.
 * @param {any} global @param {() => boolean} isQuiet True in a search, but not in a replay.
 */
function muteOutput(global, isQuiet) {
  const isMuted = () => isQuiet() || currentProcess()?.isDead;
  for (const name of PRINTING) {
    patch(global.console, name, (print) => (/** @type {unknown[]} */ ...args) => {
      if (!isMuted()) print.apply(global.console, args);
    });
  }
  // The test runner writes to these too.
  for (const stream of [process.stdout, process.stderr]) {
    patchForProcesses(stream, 'write', (_, args, original) => {
      if (!isMuted()) return original();
      if (typeof args.at(-1) === 'function') process.nextTick(args.at(-1));
      return true;
    });
  }
}

module.exports = { Process, currentProcess, install, muteOutput };
