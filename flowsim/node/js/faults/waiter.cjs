// A Waiter reports the waits of some of the user's code to Python, and carries out the faults that
// Python puts there. There is one for each attempt of a job, and one for the rest of a process.
const { nativeCode } = require('../add-ons.cjs');
const { setTimeout } = require('../timers.cjs');
const { ask, report, state } = require('../turns.cjs');
const { Life, current, quietly } = require('./life.cjs');

/** @typedef {import('../messages').NodeWait} Wait */
/** @typedef {import('../messages').Questions['Reached']['orders']} Orders */
/** @typedef {{ error?: Error, hangs?: boolean }} Fault A fault with neither field is a crash. */

const scene = {
  /** @type {Waiter | undefined} For the code outside processors. A test has none. */
  wholeProcess: undefined,
  /** Whether attempts are followed. In a test they are only during a search. */
  isWatched: false,
  /** Called when Python has had its turn at a point, and may have hit a process of a test. */
  afterFault() {},
};

class Waiter extends Life {
  isOver = false;
  /** @type {any} The process of a test's search that it is part of, or is. */
  process;
  /** @type {number | null} */
  attempt = null;
  /** @type {(() => void)[] | undefined} What has come due while it is frozen. */
  #held;
  /** @type {Set<string>} The native code that it has told Python about. */
  #reportedNativeCode = new Set();

  /**
   * Reports a moment, and returns the fault on the call there, if any.
   * @param {string} moment @param {Wait | null} wait
   * @param {Orders} orders The faults on this attempt alone that can be carried out here.
   * @returns {Fault | undefined}
   */
  reach(moment, wait, orders) {
    if (this.isOver || this.isDead || this.#held) return undefined;
    if (state.isAhead) {
      ask('ResumeAfterReport', {});
      report(); // so that a fault here comes after the computation
    }
    this.#reportNativeCode();
    const { attempt } = this;
    const listeners = (this.process?.signals ?? process).listenerCount('SIGTERM');
    const where = { process: this.process?.name ?? null, handles_sigterm: listeners > 0 };
    let order = ask('Reached', { attempt, moment, wait, orders, ...where });
    if (order === 'report') {
      report(); // the whole process may be killed or frozen right here
      scene.afterFault();
      order = ask('TakeOrder', { attempt, orders });
    }
    if (order === null) return undefined;
    if (order.name === 'fail') return { error: new Error(order.detail) };
    if (order.name === 'hang') return { hangs: true };
    if (order.name === 'crash') this.crash();
    else {
      this.freeze();
      quietly(() => setTimeout(() => this.thaw(), order.detail));
    }
    if (order.name !== 'hold') this.letGo();
    return undefined;
  }

  #reportNativeCode() {
    for (const name of nativeCode()) {
      if (this.#reportedNativeCode.has(name)) continue;
      this.#reportedNativeCode.add(name);
      ask('BlindSpot', { what: `any effects of ${name}` });
    }
  }

  letGo() {}

  /**
   * Reports that a call is about to be made. It may be made if this returns nothing.
   * @param {Wait} wait @returns {Fault | undefined}
   */
  begin(wait) {
    const fault = this.reach('before-wait', wait, ['crash']);
    return this.isDead ? {} : fault;
  }

  /**
   * Lets the code go on from a moment, unless a fault stops it.
   * @param {string} moment @param {Wait | null} wait
   * @param {() => void} proceed @param {(error: Error) => void} [fail]
   */
  pass(moment, wait, proceed, fail) {
    const orders = /** @type {Orders} */ (['crash', 'freeze', ...(fail ? ['fail'] : [])]);
    const error = this.reach(moment, wait, orders)?.error;
    this.whenAwake(error && fail ? () => fail(error) : proceed);
  }

  /** Calls `proceed` now, or when a freeze ends. After a crash it is never called.
   * @param {() => void} proceed */
  whenAwake(proceed) {
    if (this.isDead) return;
    if (this.#held) this.#held.push(proceed);
    else if (this.process && this.process !== this) this.process.whenAwake(proceed);
    else proceed();
  }

  freeze() {
    this.#held ??= [];
  }

  thaw() {
    const held = this.#held ?? [];
    this.#held = undefined;
    for (const proceed of held) this.whenAwake(proceed);
  }
}

class Attempt extends Waiter {
  wasLetGo = false;
  #letGo;

  /**
   * @param {number} number @param {() => void} letGo Makes the worker forget the job.
   * @param {Waiter} [process]
   */
  constructor(number, letGo, process) {
    super();
    this.attempt = number;
    this.#letGo = letGo;
    this.process = process;
    process?.onCrash(() => {
      this.crash();
      letGo();
    });
  }

  letGo() {
    this.wasLetGo = true;
    this.#letGo();
  }
}

/** Returns the Waiter of the running code, if it has one. @returns {Waiter | undefined} */
function running() {
  const owner = current.getStore();
  if (owner instanceof Attempt && !owner.isOver) return owner;
  return owner?.isQuiet ? undefined : (owner?.process ?? scene.wholeProcess);
}

/**
 * Makes a wait of each call of a function that returns a promise.
 * @param {Function} original
 * @param {(waiter: Waiter, ...args: any[]) => Wait | undefined} describe
 * @param {(call: () => unknown) => unknown} within Gives the call its context.
 * @param {(...args: any[]) => Promise<never>} [hang] Stands in for a call that is never answered.
 */
function promising(original, describe, within, hang) {
  /** @this {unknown} @param {unknown[]} args */
  return function (...args) {
    const waiter = running();
    const wait = waiter && describe(waiter, ...args);
    if (!wait) return original.apply(this, args);
    return new Promise((resolve, reject) => {
      const fault = waiter.begin(wait);
      if (fault?.error) return reject(fault.error);
      if (waiter.isDead) return;
      const call = () => (fault?.hangs && hang ? hang(...args) : original.apply(this, args));
      Promise.resolve(within(call)).then(
        (value) => waiter.pass('after-wait', wait, () => resolve(value), reject),
        (error) => waiter.pass('after-wait', wait, () => reject(error)),
      );
    });
  };
}

module.exports = { Attempt, Waiter, promising, running, scene };
