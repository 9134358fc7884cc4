// One run of a processor, which reports its waits and takes the faults that are meant for it.
const { setTimeout } = require('../timers.cjs');
const { ask, report } = require('../turns.cjs');
const { Life, current } = require('./life.cjs');
const { ownLines } = require('../own-code.cjs');

/** @typedef {import('../messages').NodeWait} Wait */
/** @typedef {import('../messages').Questions['Reached']['orders']} Orders */

class Attempt extends Life {
  isOver = false;
  wasLetGo = false;
  /** @type {(() => void)[] | undefined} What has come due while it is frozen. */
  #held;
  #number;
  #letGo;

  /** @param {number} number @param {() => void} letGo Makes the worker forget the job. */
  constructor(number, letGo) {
    super();
    this.#number = number;
    this.#letGo = letGo;
  }

  /**
   * Reports a moment, and returns the error to fail with, if any.
   * @param {string} moment @param {Wait | null} wait
   * @param {Orders} orders The faults on this attempt alone that can be carried out here.
   */
  reach(moment, wait, orders) {
    if (this.isOver || this.isDead || this.#held) return undefined;
    const attempt = this.#number;
    let order = ask('Reached', { attempt, moment, wait, orders });
    if (order === 'report') {
      report(); // the whole process may be killed or frozen right here
      order = ask('TakeOrder', { attempt, orders });
    }
    if (order === null) return undefined;
    const { name, detail } = order;
    if (name === 'fail') return new Error(detail);
    if (name === 'crash') this.crash();
    else this.#freeze(detail);
    if (name !== 'hold') this.letGo();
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
    const error = this.reach(
      moment,
      wait,
      fail ? ['crash', 'freeze', 'fail'] : ['crash', 'freeze'],
    );
    if (error) fail?.(error);
    else this.whenAwake(proceed);
  }

  /** Runs it now, or when a freeze ends, or after a crash, never. @param {() => void} proceed */
  whenAwake(proceed) {
    if (this.#held) this.#held.push(proceed);
    else if (!this.isDead) proceed();
  }

  /** Reports that a call is about to be made, and returns whether it may be. @param {Wait} wait */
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

/**
 * Describes a wait that the running code is about to begin.
 * @param {Wait['kind']} kind @param {Partial<Wait>} [details] @returns {Wait}
 */
function waitHere(kind, details) {
  return { kind, command: '', lines: ownLines(), on_raw_socket: false, ...details };
}

/** Returns the attempt that the running code belongs to, unless it is over. */
function running() {
  const attempt = current.getStore();
  return attempt instanceof Attempt && !attempt.isOver ? attempt : undefined;
}

module.exports = { Attempt, running, waitHere };
