// Says where the user's code is, as the files and lines that the user wrote.
const { AsyncLocalStorage } = require('node:async_hooks');
const { readFileSync } = require('node:fs');
const { SourceMap, findSourceMap } = require('node:module');
const { fileURLToPath, pathToFileURL } = require('node:url');
const { isOwnSite } = require('../own-code.cjs');
const { onRestore } = require('../patching.cjs');
const { callers, fileOf } = require('../stacks.cjs');
const { currentLife } = require('./life.cjs');

/** @typedef {import('../messages').NodeWait} Wait */

const FRAMES = 30;
const CALL_OF_PROCESSOR = /^(callP|p)rocessJob$/;
const MAP_COMMENT = /\/\/# sourceMappingURL=(\S+)\s*$/;

/** @type {AsyncLocalStorage<Partial<Wait>>} The call of a library that leads to the next wait. */
const outerCall = new AsyncLocalStorage();
/** @type {Map<string, { map: SourceMap, base: URL } | undefined>} By file. */
const maps = new Map();
const hooks = {
  /** Finds the source map of a file that a test runner has compiled in memory.
   * @type {(file: string) => string | undefined} */
  addressOfMap: () => undefined,
};

/** @param {string} file */
function loadMap(file) {
  const base = pathToFileURL(file);
  const known = findSourceMap(file);
  if (known) return { map: known, base };
  try {
    const address = hooks.addressOfMap(file) ?? MAP_COMMENT.exec(readFileSync(file, 'utf8'))?.[1];
    if (!address) return undefined;
    const url = new URL(address, base);
    const isInline = url.protocol === 'data:';
    const text = isInline ? Buffer.from(address.split(',')[1], 'base64') : readFileSync(url);
    return { map: new SourceMap(JSON.parse(String(text))), base: isInline ? base : url };
  } catch {
    return undefined; // the compiled file's own lines will have to do
  }
}

/** @param {NodeJS.CallSite} site @returns {[string, number]} */
function originOf(site) {
  const name = fileOf(site);
  const file = name.startsWith('file:') ? fileURLToPath(name) : name;
  const line = site.getLineNumber() ?? 1;
  if (!maps.has(file)) maps.set(file, loadMap(file));
  const found = maps.get(file);
  const entry = /** @type {any} */ (
    found?.map.findEntry(line - 1, (site.getColumnNumber() ?? 1) - 1)
  );
  if (!found || !entry?.originalSource) return [file, line];
  const source = new URL(entry.originalSource, found.base);
  return [
    source.protocol === 'file:' ? fileURLToPath(source) : source.pathname,
    entry.originalLine + 1,
  ];
}

/** Returns the user's own frames, innermost first. */
function ownFrames() {
  const newAwaits = currentLife()?.newAwaits ?? [];
  const frames = ownFramesAmong(callers(FRAMES));
  return frames.length === 0 && newAwaits.length === 1 ? ownFramesAmong(newAwaits[0]) : frames;
}

/** @param {NodeJS.CallSite[]} sites */
function ownFramesAmong(sites) {
  const end = sites.findIndex((site) => {
    return CALL_OF_PROCESSOR.test(site.getFunctionName() ?? '') && !isOwnSite(site);
  });
  return (end < 0 ? sites : sites.slice(0, end)).filter(isOwnSite).map(originOf);
}

/**
 * Describes a wait that the running code is about to begin.
 * @param {Wait['kind']} kind @param {Wait['medium']} medium @param {string} call @returns {Wait}
 */
function waitHere(kind, medium = '', call = '') {
  const outer = outerCall.getStore();
  return { kind, medium, call, frames: outer?.frames ?? ownFrames(), ...outer };
}

/**
 * Makes a call of a library, whose waits are then said to be here. By the time that they begin,
 * the user's frames may be gone from the stack.
 * @template T @param {Partial<Wait>} details @param {() => T} call
 */
function calledFromHere(details, call) {
  return outerCall.run({ frames: ownFrames(), ...details }, call);
}

/** Runs the user's own callback from inside such a call. @template T @param {() => T} callback */
function backInOwnCode(callback) {
  return outerCall.run(/** @type {any} */ (undefined), callback);
}

/** Leaves out the parts of a name that may be an id, since they change between runs.
 * @param {string} text */
function withoutIds(text) {
  return text.replace(/[\w-]*\d[\w-]*/g, (word) => (/^v\d$/.test(word) ? word : '*'));
}

function install() {
  onRestore(() => outerCall.disable());
}

module.exports = { FRAMES, backInOwnCode, calledFromHere, hooks, install, waitHere, withoutIds };
