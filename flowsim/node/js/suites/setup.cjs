// The way in from the file that `flowsim node-setup` writes. A test runner may use one process
// for many test files, and each gets modules of its own, with no state left from the last.
const path = require('node:path');

const FLOWSIM = path.dirname(__dirname);
let tearDown = () => {};

/** @param {object} global @param {Parameters<typeof import('./testing.cjs').setUp>[1]} settings */
module.exports = (global, settings) => {
  tearDown();
  for (const file of Object.keys(require.cache)) {
    if (file.startsWith(FLOWSIM) && file !== __filename) delete require.cache[file];
  }
  tearDown = require('./testing.cjs').setUp(global, settings);
};
