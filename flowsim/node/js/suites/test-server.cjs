// Reaches the Python process that serves one test run, and starts it if it is not there yet.
const { spawnSync } = require('node:child_process');
const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');
const { Channel } = require('../channel.cjs');

const RUNNER_PID = 'FLOWSIM_RUNNER_PID';

/** A folder that only this user can write to. Its path is short, as a socket's must be. */
function privateFolder() {
  const user = process.getuid?.();
  const folder = path.join(os.tmpdir(), `flowsim-${user}`);
  fs.mkdirSync(folder, { recursive: true, mode: 0o700 });
  const { uid, mode } = fs.lstatSync(folder);
  if (uid !== user || mode & 0o077) throw new Error(`${folder} is not private. Delete it.`);
  return folder;
}

/** The pid of the runner's main process. */
function runnerPid() {
  const isWorker = process.send || process.env.NODE_TEST_CONTEXT;
  return process.env[RUNNER_PID] ?? String(isWorker ? process.ppid : process.pid);
}

/** Starts the server unless it runs already, and returns its socket. @param {string} python */
function startServer(python) {
  const address = path.join(privateFolder(), runnerPid());
  const args = ['-P', '-m', 'flowsim.node.suites', address, runnerPid()];
  const { status, error, stderr } = spawnSync(python, args, { encoding: 'utf8' });
  if (status === 0) return address;
  const reason = error?.message ?? stderr.trim().split('\n').at(-1);
  throw new Error(`flowsim's engine did not start (${reason}). Install flowsim again.`);
}

/**
 * Makes this process the runner's main one. The server then gets ready while the runner does.
 * @param {string} python
 */
function beginRun(python) {
  if (process.env[RUNNER_PID] === String(process.pid)) return;
  process.env[RUNNER_PID] = String(process.pid);
  startServer(python);
}

/** Whether the runner's main process has loaded flowsim. */
function hasBegunRun() {
  return RUNNER_PID in process.env;
}

/** @returns {never} */
function lost() {
  throw new Error("flowsim's engine has ended.");
}

/**
 * @param {string} python
 * @param {import('../messages').Questions['OpenFile']} file
 */
function connect(python, file) {
  /** @param {string} address */
  function open(address) {
    const channel = new Channel(address, lost);
    try {
      return { channel, welcome: channel.ask('OpenFile', file) };
    } catch (error) {
      channel.close();
      throw error;
    }
  }
  try {
    return open(path.join(privateFolder(), runnerPid()));
  } catch {
    return open(startServer(python));
  }
}

module.exports = { beginRun, hasBegunRun, connect, startServer };
