// Gives a process fresh copies of the project's own modules, in each test runner. Those in
// node_modules stay loaded, which is what makes a run fast.
const Module = require('node:module');
const path = require('node:path');
const { fileURLToPath, pathToFileURL } = require('node:url');
const { isOwn } = require('../own-code.cjs');
const { withLife } = require('./resolving.cjs');

/** The number of the process that is starting, or 0. Node's loader thread reads it too. */
const life = new Int32Array(new SharedArrayBuffer(4));
let lives = 0;
let hasHooks = false;

/** @param {string} file */
function isReloaded(file) {
  return isOwn(file) && !file.endsWith('.node');
}

/**
 * Finds the Map in which jest keeps its modules. Its own `resetModules` would drop them all.
 * @param {NodeJS.Require} jestRequire Its `cache` is a view of that Map.
 * @returns {Map<string, unknown> | undefined}
 */
function registryOfJest(jestRequire) {
  const { has } = Map.prototype;
  let registry;
  Map.prototype.has = function (/** @type {unknown} */ key) {
    registry = this;
    return has.call(this, key);
  };
  try {
    Reflect.has(jestRequire.cache, '');
  } finally {
    Map.prototype.has = has;
  }
  return registry;
}

/** Makes each start of a process import at a new URL, since Node never forgets an ES module. */
function hookIntoImports() {
  if (hasHooks) return;
  hasHooks = true;
  const { registerHooks, register } = /** @type {any} */ (Module);
  if (!registerHooks) {
    return register(pathToFileURL(path.join(__dirname, 'resolving.cjs')), { data: life });
  }
  registerHooks({
    /** @param {string} name @param {any} context @param {Function} next */
    resolve(name, context, next) {
      const resolved = next(name, context);
      return [...context.conditions].includes('import') ? withLife(resolved, life[0]) : resolved;
    },
  });
}

class OwnModules {
  #vitest;
  #modulesOfVitest;
  #registry;
  /** @type {[string, any][]} */
  #before;

  /** @param {any} global @param {NodeJS.Require} [testRequire] One that the test's runner made. */
  constructor(global, testRequire) {
    this.#vitest = global.__vitest_index__?.vi;
    this.#modulesOfVitest = global.__vitest_worker__?.evaluatedModules;
    this.#registry = !this.#vitest && testRequire ? registryOfJest(testRequire) : undefined;
    if (!this.isCompiledInMemory) hookIntoImports();
    this.#before = this.#loaded();
  }

  get isCompiledInMemory() {
    return Boolean(this.#vitest ?? this.#registry);
  }

  /** Returns the address of the source map of a file that the runner has compiled.
   * @param {string} file */
  addressOfMap(file) {
    // Since version 5, vitest keeps the map out of the code that V8 gets.
    const map = this.#modulesOfVitest?.getModuleSourceMapById?.(file)?.map;
    if (!map) return askV8ForMap(file);
    return `data:application/json;base64,${Buffer.from(JSON.stringify(map)).toString('base64')}`;
  }

  forget() {
    this.#vitest?.resetModules();
    for (const [file] of this.#loaded()) {
      if (this.#registry) this.#registry.delete(file);
      else delete require.cache[file];
    }
    life[0] = ++lives;
  }

  /** Puts back the modules from before the search, since the copies belong to dead processes. */
  restore() {
    this.forget();
    life[0] = 0;
    for (const [file, loaded] of this.#before) {
      if (this.#registry) this.#registry.set(file, loaded);
      else require.cache[file] = loaded;
    }
  }

  #loaded() {
    const all = this.#registry ? [...this.#registry] : Object.entries(require.cache);
    return all.filter(([file]) => isReloaded(file));
  }
}

/** @type {Map<string, string | undefined>} */
const mapAddresses = new Map();

/** Asks V8 for the source map of a file that was compiled in memory. @param {string} file */
function askV8ForMap(file) {
  if (mapAddresses.has(file)) return mapAddresses.get(file);
  const session = new (require('node:inspector').Session)();
  session.connect();
  session.on('Debugger.scriptParsed', ({ params: { url, sourceMapURL } }) => {
    if (!isOwn(url)) return;
    mapAddresses.set(url.startsWith('file:') ? fileURLToPath(url) : url, sourceMapURL || undefined);
  });
  session.post('Debugger.enable');
  session.disconnect();
  return mapAddresses.get(file);
}

module.exports = { OwnModules };
