// A test runner loads this through its own module system, perhaps once for each file. So it holds
// no state, and passes each call on to the simulation that the file has.
const METHODS = ['advance', 'allow', 'crash', 'explain', 'save', 'settle'];
const FAULTS = ['outage', 'restartRedis', 'failover', 'limitMemory'];

function current() {
  const { flowsim } = /** @type {any} */ (globalThis);
  if (flowsim) return flowsim;
  throw new Error(
    "This test does not run under flowsim. Add the plugin from 'bullmq-flowsim/vitest', or" +
      " withFlowsim from 'bullmq-flowsim/jest', or --import bullmq-flowsim/register.",
  );
}

/** @param {string} name */
function passingOn(name) {
  return async (/** @type {unknown[]} */ ...args) => await current()[name](...args);
}

const sim = Object.fromEntries([...METHODS, ...FAULTS].map((name) => [name, passingOn(name)]));

module.exports = { sim };
