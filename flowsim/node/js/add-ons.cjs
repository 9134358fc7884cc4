// Lists the native code that users' code may call. flowsim cannot see what that code does.
// This module lasts as long as its process, since an add-on is loaded only once.
const path = require('node:path');

const BULLMQS_OWN = /msgpackr-extract/; // it only decodes bytes

/** @type {Set<string>} */
const addOns = new Set();

// What a test runner has loaded before now is its own.
const { dlopen } = process;
process.dlopen = function (...args) {
  dlopen.apply(this, args);
  if (!BULLMQS_OWN.test(args[1])) addOns.add(`the native add-on ${path.basename(args[1])}`);
};

/** @returns {string[]} */
function nativeCode() {
  const builtIn = /** @type {any} */ (process).moduleLoadList;
  return [...addOns, ...(builtIn.includes('NativeModule sqlite') ? ['node:sqlite'] : [])];
}

module.exports = { nativeCode };
