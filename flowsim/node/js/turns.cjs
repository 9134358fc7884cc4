// Takes turns with Python. In its turn the process handles the events that Python gave it, one
// at a time, each until it is idle. Then it reports what it did, and waits.
//
// The process is idle when Node is about to exit, which it announces with 'beforeExit'. So work of
// any kind holds the clock, with no list of kinds. `real/work.cjs` deals with the things that
// would keep Node from ever getting there.
const { setImmediate, setInterval, setTimeout, clearTimeout } = require('node:timers');
const { AsyncResource } = require('node:async_hooks');
const { ownLines } = require('./own-code.cjs');
const { onRestore, patch } = require('./patching.cjs');
const { keepingAlive } = require('./real/handles.cjs');
const hidden = require('./real/hidden.cjs');
const realWork = require('./real/work.cjs');

// Code that waits by calling setImmediate again and again takes a millisecond for this many calls.
const IMMEDIATES_PER_MILLISECOND = 1000;

/** @typedef {import('./messages').Events} Events */
/** @typedef {import('./messages').Actions} Actions */
/** @typedef {{ [Name in keyof Actions]: [Name, Actions[Name]] }[keyof Actions]} Action */

const state = {
  /** The Unix time, in milliseconds, at which the run began. */
  epoch: 0,
  /** Milliseconds since then. */
  now: 0,
  /** Whether a computation has moved `now` past Python's clock in this turn. */
  isAhead: false,
  /** How many reports have been sent. */
  turn: 0,
  /** How often the clock has been read since the process last did anything else. */
  clockReads: 0,
};

// An event must not inherit the AsyncLocalStorage of whichever code happened to run last.
const noContext = new AsyncResource('flowsim');
/** @type {Map<string, (fields: any) => void>} */
const handlers = new Map();
/** @type {import('./channel.cjs').Channel | undefined} */
let channel;
/** @type {(Action | [])[]} This turn's actions. One that was cancelled is left empty. */
let actions = [];
/** @type {[keyof Events, object][]} The next event is the last. */
let events = [];
/** @type {NodeJS.Timeout | undefined} Keeps Node from exiting while it waits for real work. */
let nap;
let patientUntil = 0; // the real time until which Python waits for news of real work
let rounds = 0; // of the event loop, since the last step
let isDispatching = false;
let isExiting = false;
/** @type {((mayStillAct: boolean) => void) | undefined} Set while Python has nothing more to give. */
let whileResting;

/**
 * Says what to do with each event of one kind.
 * @template {keyof Events} Name
 * @param {Name} name @param {(fields: Events[Name]) => void} handler
 */
function on(name, handler) {
  handlers.set(name, handler);
}

on('Resume', () => {});
on('AwaitRealWork', ({ milliseconds }) => {
  patientUntil = realWork.realNow() + milliseconds;
  realWork.askForNotifications();
});

/**
 * @param {import('./channel.cjs').Channel} toPython
 * @param {import('./messages').Welcome} welcome
 */
function start(toPython, { epoch, now }) {
  channel = toPython;
  Object.assign(state, { epoch, now });
  realWork.hooks.changed = wake;
  realWork.hooks.raced = (names) => tell('Raced', { names });
  patch(process, 'emit', (emit) => (/** @type {string} */ event, /** @type {any[]} */ ...args) => {
    if (event !== 'beforeExit' || !channel) return emit.call(process, event, ...args);
    hidden.noteIdle();
    isExiting = step();
    return isExiting && emit.call(process, event, ...args);
  });
  keepEmitPatched();
  // Neither of these keeps Node from exiting, so they run only while something else does.
  const looks = setInterval(() => hidden.look() && step(), hidden.LOOK_EVERY).unref();
  onRestore(() => clearTimeout(looks));
  countRound();
}

/**
 * A library that was loaded earlier, such as signal-exit, may put back the `process.emit` that it
 * found. The process would then exit in the middle of the run, with status 0.
 */
function keepEmitPatched() {
  const { emit } = process;
  function patchAgain() {
    if (isExiting || !channel) return;
    process.emit = emit;
    setImmediate(() => {});
  }
  process.on('beforeExit', patchAgain);
  onRestore(() => process.off('beforeExit', patchAgain));
}

/** Sends the last report. */
function finish() {
  const last = channel;
  channel = undefined;
  clearTimeout(nap);
  last?.ask('LastReport', { actions });
  return last;
}

/**
 * Adds an action to this turn's report. It may be changed or emptied until the turn ends.
 * @template {keyof Actions} Name
 * @param {Name} name @param {Actions[Name]} fields
 */
function tell(name, fields) {
  const action = /** @type {Action} */ ([name, fields]);
  actions.push(action);
  state.clockReads = 0;
  whileResting = undefined;
  wake();
  return action;
}

/**
 * Returns the fields of this turn's latest action, if it is of this kind.
 * @template {keyof Actions} Name
 * @param {Name} name @returns {Actions[Name] | undefined}
 */
function lastAction(name) {
  const last = /** @type {any} */ (actions.at(-1));
  return last?.[0] === name ? last[1] : undefined;
}

/** @type {import('./channel.cjs').Ask} */
function ask(name, fields) {
  return /** @type {any} */ (channel?.ask(name, fields));
}

/**
 * Lets time pass without giving up the event loop, as a long computation does.
 * @param {number} duration
 */
function spend(duration) {
  state.now += duration;
  state.isAhead = true;
  const last = lastAction('Spend');
  if (last) last.until = state.now;
  else actions.push(['Spend', { until: state.now, place: ownLines()[0] ?? null }]);
  whileResting = undefined;
}

/**
 * Stops taking turns until there is something to report.
 * @param {(mayStillAct: boolean) => void} onIdle Called now and then meanwhile, when Node is idle.
 */
function rest(onIdle) {
  if (actions.length === 0) whileResting = onIdle;
}

/** Something has changed, so take the next step as soon as the process is idle again. */
function wake() {
  if (isExiting) {
    // The application's own 'beforeExit' listener may have found it more to do.
    isExiting = false;
    process.nextTick(() => keepingAlive.size > 0 && setImmediate(() => {}));
  } else if (nap) {
    clearTimeout(nap);
    nap = undefined;
    setImmediate(stepIfNeverIdle); // which also keeps Node from exiting, if 'beforeExit' is running
  }
}

function takeNap() {
  const left = patientUntil - realWork.realNow();
  nap = setTimeout(wake, left > 0 ? Math.min(left, hidden.LOOK_EVERY) : hidden.LOOK_EVERY);
  if (hidden.isHolding())
    nap.unref(); // so that 'beforeExit' tells when the hidden work ends
  else nap.ref(); // a test runner's timers are made unreferenced
}

function stepIfNeverIdle() {
  if (hidden.isHolding()) setImmediate(() => (hidden.isInMidStep() ? stepIfNeverIdle() : step()));
}

function countRound() {
  if (!channel) return;
  setImmediate(countRound).unref();
  if (++rounds < IMMEDIATES_PER_MILLISECOND) return;
  rounds = 0;
  if (!hidden.isSpinning() || realWork.holdsTheClock()) return;
  hidden.noteIdle();
  if (events.length === 0) tell('Spinning', {});
  step();
}

/** Hands the turn to Python, and takes the events that it gives for the next. */
function report() {
  const done = actions;
  actions = [];
  patientUntil = 0;
  state.turn++;
  state.isAhead = false;
  const turn = ask('TurnReport', { actions: done, real: realWork.status() });
  state.now = turn.now;
  events = events.length > 0 ? [...turn.events.reverse(), ...events] : turn.events.reverse();
}

/** Handles the next event, or reports, or waits. Returns true if the process may exit instead. */
function step() {
  if (!channel || isDispatching) return false;
  rounds = 0;
  clearTimeout(nap);
  nap = undefined;
  if (events.length === 0 && keepingAlive.size === 0 && !hidden.keepsNodeAlive()) return true;
  if (realWork.holdsTheClock() || (events.length === 0 && hasNothingToReport())) takeNap();
  else {
    if (events.length === 0) report();
    dispatch();
  }
  return false;
}

function hasNothingToReport() {
  if (whileResting) {
    whileResting(realWork.mayStillAct());
    return true;
  }
  return actions.length === 0 && realWork.realNow() < patientUntil && realWork.isBusy();
}

/** Timers that are due together all fire before any immediate that they set, as in Node. */
function dispatch() {
  const batch = events.splice(-1);
  while (batch[0][0] === 'Fire' && events.at(-1)?.[0] === 'Fire') batch.push(...events.splice(-1));
  isDispatching = true;
  for (const [index, [name, fields]] of batch.entries()) {
    noContext.runInAsyncScope(setImmediate, undefined, () => {
      state.clockReads = 0;
      isDispatching = index < batch.length - 1;
      if (!isDispatching) stepIfNeverIdle();
      handlers.get(name)?.(fields);
    });
  }
}

module.exports = { state, on, start, finish, tell, lastAction, ask, report, spend, rest };
