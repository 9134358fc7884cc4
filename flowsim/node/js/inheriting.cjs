// Makes each program and thread that a process starts load flowsim, whatever environment and
// options it is given. Otherwise it could reach the network unseen.
const childProcess = require('node:child_process');
const workerThreads = require('node:worker_threads');
const { patch } = require('./patching.cjs');
const { SETTINGS, environmentFor } = require('./settings.cjs');

/** @typedef {import('./settings.cjs').Role} Role */

/**
 * Returns the options of ChildProcess#spawn for a child with this role.
 * @param {{ envPairs?: string[] }} options @param {Role} role
 */
function spawnOptions(options, role) {
  const env = Object.fromEntries((options.envPairs ?? []).map((pair) => pair.split(/=(.*)/s, 2)));
  const envPairs = Object.entries(environmentFor(env, role)).map((pair) => pair.join('='));
  // It stays in the command's process group, so that it ends with flowsim.
  return { ...options, envPairs, detached: false };
}

/**
 * Returns the options of a thread with this role.
 * @param {workerThreads.WorkerOptions} options @param {Role} role
 */
function threadOptions(options, role) {
  const { env = process.env, execArgv } = options;
  if (typeof env === 'object') return { ...options, env: environmentFor(env ?? process.env, role) };
  // The thread shares its parent's environment.
  Object.assign(process.env, environmentFor(process.env, role));
  return execArgv ? { ...options, execArgv: [...execArgv, '-r', SETTINGS.preload] } : options;
}

/** Gives this role to the programs that are run synchronously. @param {Role} role */
function passOnToBlockingCalls(role) {
  for (const name of ['spawnSync', 'execSync', 'execFileSync']) {
    patch(
      childProcess,
      name,
      (run) =>
        (/** @type {string} */ file, /** @type {any[]} */ ...rest) => {
          const takesArguments = name !== 'execSync' && (Array.isArray(rest[0]) || rest[0] == null);
          const [args, options] = takesArguments ? [[rest[0] ?? []], rest[1]] : [[], rest[0]];
          const env = environmentFor(options?.env ?? process.env, role);
          return run(file, ...args, { ...options, env });
        },
    );
  }
}

/** Gives this role to every program and thread. @param {Role} role */
function passOn(role) {
  passOnToBlockingCalls(role);
  patch(childProcess.ChildProcess.prototype, 'spawn', (spawn) => {
    /** @this {childProcess.ChildProcess} @param {object} options */
    return function (options) {
      return spawn.call(this, spawnOptions(options, role));
    };
  });
  patch(workerThreads, 'Worker', (/** @type {typeof workerThreads.Worker} */ Thread) => {
    return class Worker extends Thread {
      /** @param {string | URL} file */
      constructor(file, options = {}) {
        super(file, threadOptions(options, role));
      }
    };
  });
}

module.exports = { passOn, passOnToBlockingCalls, spawnOptions, threadOptions };
