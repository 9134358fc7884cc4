// Keeps the list of real work that can outlast a turn: calls to servers, programs and threads.
// Short work, such as reading a file, needs no entry, since Node is not idle until it ends.
const realNow = performance.now.bind(performance);

// Real milliseconds. `timing/pacing.py` has the same two limits for Python code.
const GRACE = 500;
const LONGEST_SILENCE = 120_000;

/**
 * What is known of a piece of real work.
 * - working: it is expected to end soon, so the clock stands still.
 * - unknown: it may be working or waiting, so the clock runs no faster than the real one.
 * - dormant: it has been quiet for so long that time is skipped, but it may still act.
 * - idle: it owes nothing.
 * @typedef {'working' | 'unknown' | 'dormant' | 'idle'} State
 */

/**
 * @typedef {object} Work
 * @property {string} name What to call it in the result.
 * @property {() => State} state
 * @property {() => boolean} isOwed Whether the process waits for an answer from it.
 * @property {() => boolean} [isListening] Whether it may get a notification unasked.
 * @property {() => void} [askForNotifications]
 */

/** @type {Set<Work>} */
const works = new Set();
/** `turns.cjs` replaces these. */
const hooks = {
  changed() {},
  /** @param {string[]} _names */
  raced(_names) {},
};
/** @type {Set<string>} */
const namesThatRaced = new Set();
let holds = 0;

/** Keeps the clock still until the returned function is called. */
function hold() {
  let isHeld = true;
  holds++;
  return () => {
    if (isHeld) holds--;
    isHeld = false;
    hooks.changed();
  };
}

function holdsTheClock() {
  if (works.size > 1) noteRaces();
  return holds > 0 || namesIn('working').length > 0;
}

function isBusy() {
  return namesIn('working', 'unknown').length > 0;
}

function mayStillAct() {
  return namesIn('working', 'unknown', 'dormant').length > 0;
}

/** @returns {import('../messages').RealWorkStatus | null} */
function status() {
  if (works.size === 0) return null;
  const listens = [...works].some((work) => work.isListening?.());
  return { busy: namesIn('working', 'unknown'), dormant: namesIn('dormant'), listens };
}

function askForNotifications() {
  for (const work of works) work.askForNotifications?.();
}

/** @param {State[]} states */
function namesIn(...states) {
  const names = [];
  for (const work of works) if (states.includes(work.state())) names.push(work.name);
  return names;
}

function noteRaces() {
  const owed = [...works].filter((work) => work.isOwed()).map((work) => work.name);
  if (owed.length < 2 || owed.every((name) => namesThatRaced.has(name))) return;
  for (const name of owed) namesThatRaced.add(name);
  hooks.raced(owed);
}

module.exports = {
  GRACE,
  LONGEST_SILENCE,
  realNow,
  works,
  hooks,
  hold,
  holdsTheClock,
  isBusy,
  mayStillAct,
  status,
  askForNotifications,
};
