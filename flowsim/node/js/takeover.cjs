// Puts a process under flowsim's clock, network and seed.
const { syncBuiltinESMExports } = require('node:module');
// These keep the real timers for their own housekeeping, if they are loaded first.
require('node:http');
require('node:child_process');
const bullmq = require('./bullmq.cjs');
const children = require('./children.cjs');
const clock = require('./clock.cjs');
const routing = require('./network/routing.cjs');
const servers = require('./network/servers.cjs');
const random = require('./random.cjs');
const timers = require('./timers.cjs');
const turns = require('./turns.cjs');

/**
 * @param {typeof globalThis} global The one that the application sees. jest makes its own.
 * @param {import('./channel.cjs').Channel} channel
 * @param {import('./messages').Welcome} welcome
 */
function takeOver(global, channel, welcome) {
  turns.start(channel, welcome);
  clock.install(global);
  timers.install(global);
  random.install(global, welcome.seed);
  routing.install();
  servers.install();
  children.install();
  bullmq.install(welcome.injects ?? false);
  if (welcome.watches) require('./faults/waits.cjs').install(global);
  syncBuiltinESMExports();
}

module.exports = { takeOver };
