// Tells Python of each wait in users' code, and lets a fault hit there. It is loaded only for a
// run that asks for it, and for tests. `../../waits.py` is the other side.
const { ClientRequest } = require('node:http');
const timers = require('node:timers');
const timersPromises = require('node:timers/promises');
const { promisify } = require('node:util');
const { keyOf, processing, reportIfAssertion } = require('../bullmq.cjs');
const clients = require('../network/redis-clients.cjs');
const { patch } = require('../patching.cjs');
const { ask } = require('../turns.cjs');
const dropping = require('./dropping.cjs');
const files = require('./file-waits.cjs');
const life = require('./life.cjs');
const places = require('./places.cjs');
const { watchBullmq, watchIoredis, watchNodeRedis } = require('./redis-waits.cjs');
const { watchRequest, watchSockets, watchedFetch } = require('./request-waits.cjs');
const sandboxes = require('./sandbox-waits.cjs');
const { isPgPool, watchPgClient, watchPgPool } = require('./sql-waits.cjs');
const { Attempt, Waiter, promising, running, scene } = require('./waiter.cjs');

const { current, quietly } = life;
const { waitHere } = places;

/** @type {WeakMap<object, InstanceType<typeof Waiter>>} The process that made each Worker. */
const homes = new WeakMap();

/** @param {any} worker @param {any} job @param {() => unknown} process */
function watch(worker, job, process) {
  if (homes.get(worker)?.isDead) return Promise.reject(processing.LET_GO);
  const number = scene.isWatched ? ask('WatchAttempt', { job: keyOf(worker, job) }) : null;
  if (number === null) return process();
  return new Promise((resolve, reject) => {
    const attempt = new Attempt(number, () => reject(processing.LET_GO), homes.get(worker));
    if (worker.childPool) sandboxes.follow(attempt, keyOf(worker, job));
    /** @param {(outcome: unknown) => void} settle */
    const end = (settle) => (/** @type {unknown} */ outcome) => {
      attempt.isOver = true;
      settle(outcome);
    };
    new Promise((started) => started(current.run(attempt, process))).then(
      (value) => attempt.pass('returning', null, () => end(resolve)(value), end(reject)),
      (error) => {
        if (attempt.wasLetGo) reportIfAssertion(error); // since the worker will not hear of it
        end(reject)(error);
      },
    );
  });
}

/** Describes a sleep as a wait, but only in a processor, whose job can lose its lock meanwhile.
 * @param {unknown} waiter */
function describeSleep(waiter) {
  return waiter instanceof Attempt ? waitHere('timer') : undefined;
}

/** Makes a wait of each timer that the processor's own code sets. @param {Function} original */
function timing(original) {
  /** @param {any} callback @param {unknown} delay @param {unknown[]} args */
  function set(callback, delay, ...args) {
    const attempt = running();
    const wait = typeof callback === 'function' && describeSleep(attempt);
    if (!wait || wait.frames.length === 0) return original(callback, delay, ...args);
    // In `new Promise((resolve) => setTimeout(resolve))`, the promise can be made to reject.
    const isResolve = callback.name === '' && String(callback).includes('[native code]');
    const fail = (/** @type {Error} */ error) => callback(Promise.reject(error));
    if (!isResolve) wait.kind = 'other';
    attempt?.begin(wait);
    /** @this {unknown} */
    function fire() {
      const proceed = () => callback.apply(this, args);
      attempt?.pass('after-wait', wait || null, proceed, isResolve ? fail : undefined);
    }
    return original(fire, delay);
  }
  return Object.assign(set, { [promisify.custom]: timersPromises.setTimeout });
}

/**
 * @param {typeof globalThis} global
 * @param {boolean} [isTest] Then nothing is reported until the test begins a search.
 */
function install(global, isTest = false) {
  if (!isTest) Object.assign(scene, { isWatched: true, wholeProcess: new Waiter() });
  life.install(global);
  dropping.install();
  places.install();
  processing.watch = watch;
  patch(timersPromises, 'setTimeout', (sleep) => promising(sleep, describeSleep, quietly));
  patch(timersPromises.scheduler, 'wait', (wait) => promising(wait, describeSleep, quietly));
  for (const owner of [global, timers]) patch(owner, 'setTimeout', timing);
  if (!isTest) patch(global, 'fetch', watchedFetch);
  watchSockets();
  files.install();
  sandboxes.install();
  clients.onNewEmitter((emitter) => {
    if (emitter instanceof ClientRequest) watchRequest(emitter);
    else if (clients.isIoredis(emitter)) watchIoredis(emitter);
    else if (clients.isNodeRedis(emitter)) watchNodeRedis(emitter);
    else if (dropping.isPgClient(emitter)) watchPgClient(emitter);
    else if (isPgPool(emitter)) watchPgPool(emitter);
    else if (clients.isBullmqObject(emitter)) {
      homes.set(emitter, current.getStore()?.process);
      watchBullmq(emitter);
    }
  });
}

module.exports = { install };
