// Puts a process under flowsim's clock, network and seed.
const { syncBuiltinESMExports } = require('node:module');
// These keep the real timers for their own housekeeping, if they are loaded first.
require('node:http');
require('node:child_process');
const bullmq = require('./bullmq.cjs');
const children = require('./children.cjs');
const clock = require('./clock.cjs');
const network = require('./network.cjs');
const random = require('./random.cjs');
const realWork = require('./real-work.cjs');
const timers = require('./timers.cjs');
const turns = require('./turns.cjs');

/**
 * @param {typeof globalThis} global The one that the application sees. jest makes its own.
 * @param {import('./channel.cjs').Channel} channel
 * @param {{ now: number, seed: string, injects: boolean, watches?: boolean }} welcome Python's answer.
 */
function takeOver(global, channel, { now, seed, injects, watches }) {
  turns.start(channel, now);
  realWork.install();
  clock.install(global);
  timers.install(global);
  random.install(global, seed);
  network.install();
  children.install();
  bullmq.install(injects);
  if (watches) require('./waits.cjs').install(global);
  syncBuiltinESMExports();
}

module.exports = { takeOver };
