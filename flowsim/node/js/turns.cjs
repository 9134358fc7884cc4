// Takes turns with Python. In its turn the process handles the events that Python gave it, one
// at a time, each until nothing is left to do. Then it reports what it did and waits.
const { setImmediate, setInterval, setTimeout, clearTimeout } = require('node:timers');
const { AsyncResource } = require('node:async_hooks');
const realWork = require('./real-work.cjs');

// Code that waits by calling setImmediate again and again takes a millisecond for this many calls.
const IMMEDIATES_PER_MILLISECOND = 1000;
// Most real work is over within this many rounds of the event loop. After that, we sleep.
const ROUNDS_BEFORE_SLEEPING = 100;

/** @typedef {[name: string, ...details: any[]]} Message */

/** @type {Record<string, (...details: any[]) => void>} What to do for each kind of event. */
const handlers = { continue() {} };
/** @type {Set<unknown>} The virtual timers, sockets and servers that keep the process alive. */
const keepingAlive = new Set();
const state = {
  /** The time, in milliseconds since 1970. */
  now: 0,
  /** How many reports have been sent. */
  turn: 0,
  /** How often the clock has been read since the process last did anything else. */
  clockReads: 0,
};

// An event must not inherit the AsyncLocalStorage of whichever code happened to run last.
const noContext = new AsyncResource('flowsim');
/** @type {import('./channel.cjs').Channel | undefined} */
let channel;
/** @type {Message[]} */
let actions = [];
/** @type {Message[]} The next event is the last. */
let events = [];
/** @type {NodeJS.Timeout | undefined} */
let sleep;
let isScheduled = false;
let isResting = false;
let immediates = 0;
let roundsWaited = 0;

/**
 * @param {import('./channel.cjs').Channel} toPython
 * @param {number} now
 */
function start(toPython, now) {
  channel = toPython;
  state.now = now;
  schedule();
}

/** Sends the last report. */
function finish() {
  const last = channel;
  channel = undefined;
  last?.exchange(['exit', actions]);
  return last;
}

/**
 * Adds an action to this turn's report.
 * @param {Message} action
 */
function tell(...action) {
  actions.push(action);
  state.clockReads = 0;
  isResting = false;
  schedule();
  return action;
}

/** The latest action of this turn, which may still be changed. */
function lastAction() {
  return actions.at(-1);
}

/**
 * Asks Python something that cannot wait for the end of the turn.
 * @param {Message} question
 */
function ask(...question) {
  return channel?.exchange(question);
}

/**
 * Lets time pass without giving up the event loop, as a long computation does.
 * @param {number} duration
 */
function spend(duration) {
  state.now += duration;
  const last = lastAction();
  if (last?.[0] === 'busy') last[1] = state.now;
  else actions.push(['busy', state.now]);
  schedule();
}

/** Stops taking turns until there is something to report. Python has nothing more to give. */
function rest() {
  isResting = actions.length === 0;
}

function isAtRest() {
  return isResting && !realWork.pending();
}

function schedule() {
  if (!isScheduled && channel) {
    isScheduled = true;
    stopSleeping();
    setImmediate(step);
  }
}

/**
 * Nothing virtual keeps the process alive, so Node exits unless something real does. An
 * unreferenced timer may fire once more as the event loop ends, but an immediate after it cannot.
 */
function stepIfStillAlive() {
  const probe = () => sleep === waker && step(false);
  const waker = setInterval(() => setImmediate(probe).unref(), 1).unref();
  sleep = waker;
}

function stopSleeping() {
  clearTimeout(sleep);
  sleep = undefined;
}

/** Hands the turn to Python, and takes the events that it gives for the next. */
function report() {
  const done = actions;
  actions = [];
  state.turn++;
  const [now, news] = /** @type {NonNullable<typeof channel>} */ (channel).exchange([
    'report',
    done,
  ]);
  state.now = now;
  events = events.length > 0 ? [...news.reverse(), ...events] : news.reverse();
}

/** Reports in the middle of the application's code, which may be killed or frozen right there. */
function reportNow() {
  report();
  schedule();
}

function step(mayExit = true) {
  isScheduled = false;
  stopSleeping();
  if (!channel) return;
  const pending = realWork.pending();
  if (pending === 'work') {
    if (++roundsWaited < ROUNDS_BEFORE_SLEEPING) schedule();
    else sleep = setTimeout(step, 1);
    return;
  }
  roundsWaited = 0;
  if (pending === 'immediate' && ++immediates < IMMEDIATES_PER_MILLISECOND) return schedule();
  immediates = 0;
  if (events.length === 0) {
    if (pending) tell('continue');
    else if (isResting) return;
    else if (mayExit && keepingAlive.size === 0) return stepIfStillAlive();
    report();
  }
  const [name, ...details] = /** @type {Message} */ (events.pop());
  state.clockReads = 0;
  schedule(); // first, since the handler may throw
  noContext.runInAsyncScope(handlers[name], undefined, ...details);
}

module.exports = {
  handlers,
  keepingAlive,
  state,
  start,
  finish,
  tell,
  lastAction,
  ask,
  reportNow,
  spend,
  rest,
  isAtRest,
};
