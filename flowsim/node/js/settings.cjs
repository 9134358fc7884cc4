// What a process is told through its environment, and what it tells its children.
const path = require('node:path');

const VARIABLE = 'FLOWSIM_NODE';

/**
 * @typedef {object} Role
 * @property {boolean} [isOutside] It was started by the application, and does not join the run.
 * @property {number | null} [child] Its number, if it was started by the application and joins.
 * @property {boolean[]} [isPiped] Whether its parent reads its stdout, and its stderr.
 * @property {boolean} [isStructured] Whether its messages are cloned, instead of sent as JSON.
 */

/** @type {Role & { socket: string, preload: string }} */
const SETTINGS = {
  ...JSON.parse(process.env[VARIABLE] ?? '{}'),
  preload: path.join(__dirname, 'preload.cjs'),
};

/**
 * An environment in which Node loads flowsim first.
 * @param {NodeJS.ProcessEnv} env
 * @param {Role} role
 */
function environmentFor(env, role) {
  const option = `--require ${JSON.stringify(SETTINGS.preload)}`;
  const { NODE_OPTIONS = '' } = env;
  return {
    ...env,
    NODE_OPTIONS: NODE_OPTIONS.includes(option) ? NODE_OPTIONS : `${option} ${NODE_OPTIONS}`,
    [VARIABLE]: JSON.stringify({ socket: SETTINGS.socket, ...role }),
  };
}

module.exports = { SETTINGS, environmentFor };
