#!/usr/bin/env node
// The `flowsim` command, which the engine carries out.
const { spawn } = require('node:child_process');
const { find } = require('./engine.cjs');

/** @param {Error} error */
function fail(error) {
  console.error(`flowsim: ${error.message}`);
  process.exitCode = 2;
}

try {
  const args = ['-P', '-m', 'flowsim', ...process.argv.slice(2)];
  const engine = spawn(find().python, args, { stdio: 'inherit' }).on('error', fail);
  // A terminal sends Ctrl-C to the engine too, and a second one would cut its clean-up short.
  process.on('SIGINT', () => process.stdin.isTTY || engine.kill('SIGINT'));
  process.on('SIGTERM', () => engine.kill('SIGTERM'));
  process.on('SIGHUP', () => engine.kill('SIGHUP'));
  engine.on('exit', (status, signal) => {
    if (signal) process.removeAllListeners(signal).kill(process.pid, signal);
    else process.exitCode = status ?? 1;
  });
} catch (error) {
  fail(/** @type {Error} */ (error));
}
