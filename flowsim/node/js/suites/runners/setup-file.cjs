// The way in from the file that `flowsim node-setup` writes.
const jest = require('./jest.cjs');
const vitest = require('./vitest.cjs');

/**
 * @param {any} global
 * @param {import('../setup.cjs').Settings} settings
 * @param {import('./vitest.cjs').Import} load
 */
module.exports = (global, settings, load) => {
  if (global.__vitest_index__) vitest.attach(global, settings, global.__vitest_index__, load);
  else if (global.beforeAll && global.expect?.getState) jest.attach(global, settings);
  else {
    throw new Error(
      "flowsim's set-up file belongs in vitest's `setupFiles` or jest's `setupFilesAfterEnv`." +
        ' For node:test and mocha, use the npm package bullmq-flowsim.',
    );
  }
};
