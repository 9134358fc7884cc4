// Tells Python when a call that may wait for ever begins and ends, such as Worker#close.
const { ownLines } = require('./own-code.cjs');
const { tell } = require('./turns.cjs');

let calls = 0;

/**
 * Returns a promise that settles as the call's does. An unhandled rejection stays unhandled.
 * @param {string} method @param {string | null} queue Its qualified name.
 * @param {string | null} jobId @param {() => unknown} makeCall
 */
function reportCall(method, queue, jobId, makeCall) {
  const [place] = ownLines();
  const result = makeCall();
  // BullMQ's own calls are part of one of the application's.
  if (!place || typeof (/** @type {any} */ (result)?.finally) !== 'function') return result;
  const call = ++calls;
  tell('CallBegan', { call, method, queue_key: queue, job_id: jobId, place });
  return /** @type {Promise<unknown>} */ (result).finally(() => tell('CallEnded', { call }));
}

module.exports = { reportCall };
