// What a process is told through its environment, and what it tells its children.
const path = require('node:path');

const VARIABLE = 'FLOWSIM_NODE';

/**
 * @typedef {object} Role
 * @property {boolean} [isOutside] It was started by the application, and does not join the run.
 * @property {number} [child] Its number, if it was started by the application and joins.
 * @property {boolean[]} [isPiped] Whether its parent reads its stdout, and its stderr.
 * @property {boolean} [isStructured] Whether its messages are cloned, instead of sent as JSON.
 */

/** @type {Role & { folder: string, preload: string }} `../program.py` makes the folder. */
const SETTINGS = {
  ...JSON.parse(process.env[VARIABLE] ?? '{}'),
  preload: path.join(__dirname, 'preload.cjs'),
};

function channelPath() {
  return path.join(SETTINGS.folder, 'channel');
}

/**
 * Returns an environment in which Node loads flowsim first. A shell command may replace
 * NODE_OPTIONS, so the first `node` on the PATH is a script that puts flowsim back.
 * @param {NodeJS.ProcessEnv} env
 * @param {Role} role
 */
function environmentFor(env, role) {
  const option = `--require ${JSON.stringify(SETTINGS.preload)}`;
  const bin = path.join(SETTINGS.folder, 'bin');
  const { NODE_OPTIONS = '', PATH = '/usr/bin:/bin' } = env;
  return {
    ...env,
    NODE_OPTIONS: NODE_OPTIONS.includes(option) ? NODE_OPTIONS : `${option} ${NODE_OPTIONS}`,
    PATH: [bin, ...PATH.split(':').filter((folder) => folder !== bin)].join(':'),
    [VARIABLE]: JSON.stringify({ folder: SETTINGS.folder, ...role }),
  };
}

module.exports = { SETTINGS, channelPath, environmentFor };
