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

/** @param {unknown} options */
async function explore(options) {
  const call = { stack: '' };
  Error.captureStackTrace(call, explore);
  try {
    // jest's own `require` is the only way to the modules that it has loaded.
    return await current().explore(options, require);
  } catch (error) {
    // The test's own line is of more use than flowsim's.
    const frames = call.stack.slice(call.stack.indexOf('\n'));
    throw Object.assign(/** @type {Error} */ (error), { stack: `${error}${frames}` });
  }
}

module.exports = { explore, sim };
