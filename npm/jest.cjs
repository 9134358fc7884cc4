// Adds flowsim to a configuration of jest.
const path = require('node:path');
const { beginRun, settingsFrom } = require('./engine.cjs');

const TEST_RUNNER = path.join(__dirname, 'jest-runner.cjs');

/** Finds the jest-circus of the jest that is running, which the project may not be able to see. */
function findCircus() {
  const loaded = Object.keys(require.cache).filter((file) => file.includes('/jest-config/'));
  return require.resolve('jest-circus/runner', { paths: [...loaded.slice(0, 1), process.cwd()] });
}

/** @param {any} config @param {object} settings @returns {object} */
function addTo(config, settings) {
  if (typeof config === 'string') {
    throw new TypeError(
      `jest reads the project "${config}" by itself. Use withFlowsim in its own configuration.`,
    );
  }
  if (config.testRunner === TEST_RUNNER) return config;
  if (config.projects) {
    const projects = config.projects.map((/** @type {unknown} */ each) => addTo(each, settings));
    return { ...config, projects };
  }
  const { setupFiles = [], setupFilesAfterEnv = [], testRunner = 'jest-circus' } = config;
  const inner = /^(jest-)?circus\b/.test(testRunner) ? findCircus() : testRunner;
  return {
    ...config,
    // jest would run these before its test runner, and so before the file has a simulation.
    setupFiles: [],
    setupFilesAfterEnv: [...setupFiles, ...setupFilesAfterEnv],
    testRunner: TEST_RUNNER,
    globals: { ...config.globals, __flowsim: { settings, testRunner: inner } },
  };
}

/** @param {any} config @param {Record<string, unknown>} [options] @returns {unknown} */
function withFlowsim(config = {}, options = {}) {
  if (typeof config === 'function') return async () => withFlowsim(await config(), options);
  if (typeof config.then === 'function') return withFlowsim(() => config, options);
  const withIt = addTo(config, settingsFrom(options));
  beginRun();
  return withIt;
}

module.exports = { withFlowsim };
