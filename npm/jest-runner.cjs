// jest's `testRunner`. It runs each file with the one that the project had, under flowsim.
const { find, load } = require('./engine.cjs');

const { runFile } = load('runners/jest.cjs');

// A project's test environment is set up after this has loaded, and before it runs.
load('setup.cjs').guardRedis(find().python);

/** @param {any[]} args */
module.exports = (...args) => {
  const [, { globals, rootDir }, environment, , file] = args;
  const { settings, testRunner } = globals.__flowsim;
  const name = testRunner.replace('<rootDir>', rootDir);
  const loaded = require(require.resolve(name, { paths: [rootDir] }));
  return runFile(() => (loaded.default ?? loaded)(...args), environment, settings, file);
};
