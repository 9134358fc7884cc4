// One run of a processor, which reports its waits and takes the faults that are meant for it.
const { AsyncLocalStorage } = require('node:async_hooks');
const { callStack } = require('./patching.cjs');
const { setTimeout } = require('./timers.cjs');
const { ask, reportNow } = require('./turns.cjs');

const FRAMES = 40;
const USERS_LINE = /([^/\\(]+:\d+):\d+\)?$/;
const LIBRARY_FRAME = /node:|\/node_modules\//;
const ANY_ORDER = ['crash', 'freeze', 'fail'];

/** @typedef {[kindOrCommand: string, lines: string[], isOnSocket?: boolean]} Wait */

/** @type {AsyncLocalStorage<Attempt>} */
const current = new AsyncLocalStorage();

class Attempt {
  isOver = false;
  isDead = false;
  wasLetGo = false;
  /** @type {(() => void)[] | undefined} What has come due while it is frozen. */
  #held;
  #number;
  #letGo;

  /** @param {number} number @param {() => void} letGo Makes the worker forget the job. */
  constructor(number, letGo) {
    this.#number = number;
    this.#letGo = letGo;
  }

  /**
   * Reports a moment, and returns the error to fail with, if any.
   * @param {string} moment @param {Wait | null} wait
   * @param {string[]} orders The faults on this attempt alone that can be carried out here.
   */
  reach(moment, wait, orders) {
    if (this.isOver || this.isDead || this.#held) return undefined;
    let order = ask('reached', this.#number, moment, wait, orders);
    if (order === true) {
      reportNow();
      order = ask('order', this.#number, orders);
    }
    const [name, detail] = order ?? [];
    if (name === 'fail') return new Error(detail);
    if (name === 'crash') this.isDead = true;
    if (name === 'freeze' || name === 'hold') this.#freeze(detail);
    if (name === 'crash' || name === 'freeze') this.letGo();
    return undefined;
  }

  letGo() {
    this.wasLetGo = true;
    this.#letGo();
  }

  /**
   * Lets the code go on from a moment, unless a fault stops it.
   * @param {string} moment @param {Wait | null} wait
   * @param {() => void} proceed @param {(error: Error) => void} [fail]
   */
  pass(moment, wait, proceed, fail) {
    const error = this.reach(moment, wait, fail ? ANY_ORDER : ['crash', 'freeze']);
    if (error) fail?.(error);
    else this.whenAwake(proceed);
  }

  /** Runs it now, or when a freeze ends, or after a crash, never. @param {() => void} proceed */
  whenAwake(proceed) {
    if (this.#held) this.#held.push(proceed);
    else if (!this.isDead) proceed();
  }

  /** Whether a call may be made. @param {Wait} wait */
  begin(wait) {
    this.reach('before-wait', wait, ['crash']);
    return !this.isDead;
  }

  /** @param {number} duration */
  #freeze(duration) {
    /** @type {(() => void)[]} */
    const held = [];
    this.#held = held;
    setTimeout(() => {
      this.#held = undefined;
      for (const proceed of held) proceed();
    }, duration);
  }
}

/** FILE:LINE for each of the processor's own frames, innermost first. */
function usersLines() {
  const frames = callStack(FRAMES).split('\n').slice(1);
  const end = frames.findIndex((frame) => /\b(callP|p)rocessJob\b.*node_modules/.test(frame));
  return frames
    .slice(0, end < 0 ? undefined : end)
    .filter((frame) => !LIBRARY_FRAME.test(frame) && !frame.includes(__dirname))
    .flatMap((frame) => USERS_LINE.exec(frame)?.[1] ?? []);
}

function running() {
  const attempt = current.getStore();
  return attempt?.isOver ? undefined : attempt;
}

module.exports = { Attempt, current, running, usersLines };
