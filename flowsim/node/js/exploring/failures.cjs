// Sees what goes wrong in a process of a test's search, before the test runner does.
const { AssertionError } = require('node:assert');
const { describeError } = require('../bullmq.cjs');
const { CRASHED } = require('../faults/file-waits.cjs');
const { current } = require('../faults/life.cjs');
const { caller, isOwnSite } = require('../own-code.cjs');
const { onRestore, override, patch } = require('../patching.cjs');
const { currentProcess } = require('./process.cjs');

const ASSERTION_LIBRARY =
  /^(node:|$)|\/node_modules\/(chai|expect|assertion-error|@vitest|vitest)\//;

/**
 * Reports each failed assertion in a process as it is made. A web framework or a Worker would
 * catch it, and take it for an ordinary error.
 * @param {any} global @param {(error: unknown) => void} fail
 */
function seeAssertions(global, fail) {
  /** @param {object} error One that is still being constructed. */
  function consider(error) {
    const own = currentProcess();
    if (!own || own.isDead) return;
    queueMicrotask(() => {
      const { is_assertion: isAssertion, own_frames: frames } = describeError(error);
      if (isAssertion && frames.length > 0) fail(error);
    });
  }
  // node:assert sets this property, and other libraries take a stack trace.
  Object.defineProperty(AssertionError.prototype, 'operator', {
    configurable: true,
    set(value) {
      override(this, 'operator', value);
      Object.defineProperty(this, 'operator', { enumerable: true });
      // Only the user's assertions count, since a library may catch one of its own.
      if (isOwnSite(caller((file) => ASSERTION_LIBRARY.test(file)))) consider(this);
    },
  });
  onRestore(() => Reflect.deleteProperty(AssertionError.prototype, 'operator'));
  patch(global.Error, 'captureStackTrace', (capture) => {
    /** @param {any} error @param {Function} [above] */
    return function captureStackTrace(error, above) {
      capture(error, above ?? captureStackTrace);
      if (/Assertion/.test(error?.constructor?.name)) consider(error);
    };
  });
}

/**
 * Makes an uncaught error end its process, as it would a real one. An uncaught error outside the
 * processes ends the run.
 * @param {() => boolean} isSearching @param {(error: unknown) => void} fail
 */
function seeUncaughtErrors(isSearching, fail) {
  patch(process, 'emit', (emit) => (/** @type {string} */ event, /** @type {any[]} */ ...args) => {
    const isUncaught = event === 'uncaughtException' || event === 'unhandledRejection';
    if (!isUncaught || !isSearching()) return emit.call(process, event, ...args);
    if (args[0] !== CRASHED && !current.getStore()?.isDead) handleUncaught(event, args[0], fail);
    return true;
  });
}

/** @param {string} event @param {unknown} error @param {(error: unknown) => void} fail */
function handleUncaught(event, error, fail) {
  const own = currentProcess();
  const { name, message, is_assertion: isAssertion } = describeError(error);
  if (!own || isAssertion) return fail(error);
  const heardAs = own.signals.listenerCount(event) > 0 ? event : 'uncaughtException';
  own.raise(heardAs, error, `exited on an uncaught ${name || 'error'}: ${message}`);
}

module.exports = { handleUncaught, seeAssertions, seeUncaughtErrors };
