// Puts node:test or mocha under flowsim: `node --import bullmq-flowsim/register --test`.
const { isMainThread } = require('node:worker_threads');
const { load, settingsFrom } = require('./engine.cjs');

// The processes and threads that a test starts inherit this import, and flowsim has them already.
if (isMainThread && !process.env.FLOWSIM_NODE) {
  const mocha = load('runners/mocha.cjs');
  const found = mocha.findMocha();
  if (found) mocha.attach(settingsFrom(), found, `--import ${JSON.stringify(__filename)}`);
  else load('runners/node-test.cjs').attach(settingsFrom());
}
