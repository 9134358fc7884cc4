// Reports each change that users' code makes to a file as a wait, so that a fault can hit there.
const fs = require('node:fs');
const { isOwnSite } = require('../own-code.cjs');
const { override, patch } = require('../patching.cjs');
const { callers, fileOf } = require('../stacks.cjs');
const { ask } = require('../turns.cjs');
const { current, quietly } = require('./life.cjs');
const { FRAMES, waitHere } = require('./places.cjs');
const { promising, running } = require('./waiter.cjs');

const CHANGES = [
  ...['appendFile', 'copyFile', 'cp', 'link', 'mkdir', 'rename', 'rm', 'rmdir', 'symlink'],
  ...['truncate', 'unlink', 'writeFile'],
];
const CHANGES_THROUGH_A_HANDLE = ['appendFile', 'truncate', 'write', 'writeFile', 'writev'];
const MODULE_LOADER = /^node:internal\/modules|\/node_modules\/jest-runtime\//;

/** Unwinds synchronous code whose process has crashed. */
const CRASHED = new Error('flowsim has crashed this process');

/**
 * Describes a change to a file, unless the user's code did not make it. That is so if one of Node's
 * file functions makes it for another, or if it is a module loader's, such as to a cache.
 * @param {string} name
 */
function describe(name) {
  const sites = callers(FRAMES).filter(fileOf);
  const inner = sites.slice(0, sites.findIndex(isOwnSite) + 1 || sites.length).map(fileOf);
  if (/^node:/.test(inner[0] ?? '') && /fs/.test(inner[0])) return undefined;
  if (inner.some((file) => MODULE_LOADER.test(file))) return undefined;
  const wait = waitHere('write', 'file', `fs.${name}`);
  return wait.frames.length > 0 ? wait : undefined;
}

/** @param {Function} original @param {string} name */
function blocking(original, name) {
  return (/** @type {unknown[]} */ ...args) => {
    const waiter = running();
    const wait = waiter && describe(name);
    if (!wait) return original(...args);
    const refusal = waiter.begin(wait);
    if (refusal) throw refusal.error ?? CRASHED;
    const result = quietly(() => original(...args));
    const error = waiter.reach('after-wait', wait, ['crash', 'fail'])?.error;
    if (error || waiter.isDead) throw error ?? CRASHED;
    return result;
  };
}

/** @param {Function} original @param {string} name */
function callingBack(original, name) {
  /** @param {unknown[]} args */
  const call = (...args) =>
    new Promise((resolve, reject) => {
      original(...args, (/** @type {any} */ e, /** @type {unknown} */ value) =>
        e ? reject(e) : resolve(value),
      );
    });
  return (/** @type {any[]} */ ...args) => {
    const wait = running() && typeof args.at(-1) === 'function' && describe(name);
    if (!wait) return original(...args);
    const callback = args.pop();
    const done = promising(call, () => wait, quietly)(...args);
    done.then((/** @type {unknown} */ value) => callback(null, value), callback);
  };
}

/** @param {string} how */
function noteUnseenWrites(how) {
  const wait = running() && describe(how);
  if (wait) ask('BlindSpot', { what: `the writes to a file after ${wait.call}` });
}

function install() {
  for (const name of CHANGES) {
    patch(fs, `${name}Sync`, (original) => blocking(original, `${name}Sync`));
    patch(fs, name, (original) => callingBack(original, name));
    patch(fs.promises, name, (original) => promising(original, () => describe(name), quietly));
  }
  patch(fs.promises, 'open', (open) => async (/** @type {unknown[]} */ ...args) => {
    const handle = await open(...args);
    // Node complains of a handle that is collected while it is open, and since 25 it throws.
    current.getStore()?.process?.onCrash(() => handle.close().catch(() => {}));
    for (const name of running() ? CHANGES_THROUGH_A_HANDLE : []) {
      override(
        handle,
        name,
        promising(handle[name], () => describe(name), quietly),
      );
    }
    return handle;
  });
  for (const name of ['createWriteStream', 'openSync']) {
    patch(fs, name, (original) => (/** @type {unknown[]} */ ...args) => {
      if (name !== 'openSync' || /[wa+]/.test(String(args[1] ?? ''))) noteUnseenWrites(name);
      return original(...args);
    });
  }
}

module.exports = { CRASHED, install };
