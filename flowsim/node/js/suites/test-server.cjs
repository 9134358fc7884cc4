// Reaches the Python process that serves one test run, and starts it if it is not there yet.
const { spawn } = require('node:child_process');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { Channel } = require('../channel.cjs');

// In real milliseconds.
const RETRY_AFTER = 10;
const GIVE_UP_AFTER = 60_000;

/** A folder that only this user can write to. Its path is short, as a socket's must be. */
function privateFolder() {
  const user = process.getuid?.();
  const folder = path.join(os.tmpdir(), `flowsim-${user}`);
  fs.mkdirSync(folder, { recursive: true, mode: 0o700 });
  const { uid, mode } = fs.lstatSync(folder);
  if (uid !== user || mode & 0o077) throw new Error(`${folder} is not private. Delete it.`);
  return folder;
}

/** @returns {never} */
function lost() {
  throw new Error("flowsim's Python process has ended.");
}

/**
 * @param {string} python
 * @param {import('../messages').Questions['OpenFile']} file
 */
function connect(python, file) {
  const runner = process.send ? process.ppid : process.pid;
  const address = path.join(privateFolder(), String(runner));
  for (let waited = 0; waited < GIVE_UP_AFTER; waited += RETRY_AFTER) {
    const channel = new Channel(address, lost);
    try {
      return { channel, welcome: channel.ask('OpenFile', file) };
    } catch {
      channel.close();
    }
    if (waited === 0) start(python, address, runner);
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, RETRY_AFTER);
  }
  throw new Error(
    `flowsim's Python process did not start. Try \`${python} -m flowsim --version\`.`,
  );
}

/**
 * Starts the server. Several workers may do this at once, and all but one of the servers then exit.
 * @param {string} python @param {string} address @param {number} runner
 */
function start(python, address, runner) {
  if (!fs.existsSync(python)) {
    throw new Error(`${python} is gone. Install flowsim, and run \`flowsim node-setup\` again.`);
  }
  const args = ['-P', '-m', 'flowsim.node.suites', address, String(runner)];
  spawn(python, args, { stdio: 'ignore', detached: true }).unref();
}

module.exports = { connect };
