// Finds flowsim's engine: the Python package, with the JavaScript that it runs inside Node.
const { existsSync } = require('node:fs');
const path = require('node:path');

/** @type {{ name: string, optionalDependencies?: object }} A release adds the platforms. */
const manifest = require('../package.json');
const { name, optionalDependencies = {} } = manifest;

const ROOT = path.dirname(__dirname);
const PLATFORM = `${process.platform}-${process.arch}`;
const OPTIONS = ['allow', 'seed', 'start'];

/** @param {string} folder One that `building/freeze.py` has made. */
function built(folder) {
  const javascript = path.join(folder, '_internal/flowsim/node/js');
  return { python: path.join(folder, 'flowsim'), javascript };
}

function platformPackage() {
  try {
    return path.dirname(require.resolve(`${name}-${PLATFORM}/package.json`));
  } catch {
    return undefined;
  }
}

function whyThereIsNone() {
  if (process.platform === 'win32') return 'It runs on Linux and macOS. On Windows, use WSL.';
  if (`${name}-${PLATFORM}` in optionalDependencies) {
    return `Install it again without leaving out optional packages, such as ${name}-${PLATFORM}.`;
  }
  return "Build one on this platform, with `npm install && npm pack` in flowsim's repository.";
}

/** The engine may be in a clone's own source, in this package, or in one for the platform. */
function find() {
  const javascript = path.join(ROOT, 'flowsim/node/js');
  if (existsSync(javascript)) {
    return {
      python: process.env.FLOWSIM_PYTHON ?? path.join(ROOT, '.venv/bin/python'),
      javascript,
    };
  }
  const folders = [ROOT, platformPackage() ?? ROOT].map((root) => {
    return path.join(root, 'engine', PLATFORM);
  });
  const folder = folders.find(existsSync);
  if (!folder) throw new Error(`${name} has no engine for ${PLATFORM}. ${whyThereIsNone()}`);
  const report = /** @type {any} */ (process.report);
  if (process.platform === 'linux' && existsSync('/etc/alpine-release')) {
    if (!report.getReport().header.glibcVersionRuntime) {
      throw new Error(`${name} needs glibc, which Alpine lacks. Use an image such as node:slim.`);
    }
  }
  return built(folder);
}

/** Loads one of the engine's modules for test suites. @param {string} file */
function load(file) {
  return require(path.join(find().javascript, 'suites', file));
}

/**
 * Returns the settings of a suite. The environment overrides the options, and the engine checks
 * the values.
 * @param {Record<string, unknown>} options
 */
function settingsFrom(options = {}) {
  const unknown = Object.keys(options).find((key) => !OPTIONS.includes(key));
  if (unknown) {
    throw new TypeError(`flowsim has no option "${unknown}". It has ${OPTIONS.join(', ')}.`);
  }
  const { FLOWSIM_ALLOW: allow = '', FLOWSIM_SEED: seed, FLOWSIM_START: start } = process.env;
  const given = options.start instanceof Date ? options.start.toJSON() : options.start;
  return {
    python: find().python,
    allow: [options.allow ?? [], allow.split(/[\s,]+/).filter(Boolean)].flat(),
    seed: seed ? (/^-?\d+$/.test(seed) ? Number(seed) : seed) : (options.seed ?? 0),
    start: start || (given ?? null),
  };
}

/** Prepares a runner's main process, where its globalSetup runs. */
function beginRun() {
  const { python } = find();
  load('test-server.cjs').beginRun(python);
  load('setup.cjs').guardRedis(python);
}

module.exports = { beginRun, find, load, settingsFrom };
