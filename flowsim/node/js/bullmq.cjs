// Tells Python what Redis never sees: workers, their processors, their own timers and the names
// of scripts. BullMQ's classes are recognised by their methods as they are constructed, which
// works for every version, and for bundled code too.
const { createHash } = require('node:crypto');
const EventEmitter = require('node:events');
const { readFileSync } = require('node:fs');
const { callStack, observe, observeProperty, override, patch } = require('./patching.cjs');
const { sleep } = require('./timers.cjs');
const { ask, lastAction, state, tell } = require('./turns.cjs');

// A worker stores each of its own timers, or the function that clears it, as soon as it is set.
const TIMER_PROPERTIES = {
  extendLocksTimer: 'renewal',
  lockRenewalTimer: 'renewal',
  stalledCheckTimer: 'stalled check',
  stalledCheckStopper: 'stalled check',
};
const WORKER_STATUSES = new Set(['paused', 'resumed', 'closed']);
const PACKAGE_FOLDER = /(\/[^\n(]*)\/(?:dist\/(?:cjs|esm)|src)\/classes\/redis-connection/;

/** @type {WeakMap<object, number>} */
const workerIds = new WeakMap();
const knownClasses = new WeakSet();
/** Other modules replace these two functions, to get between a worker and its processor. */
const processing = {
  /** @type {(worker: any, process: () => unknown) => unknown} */
  around: (_worker, process) => process(),
  /** @type {(worker: any, job: any, process: () => unknown) => unknown} */
  watch: (_worker, _job, process) => process(),
  /** With an error of this name, a worker lets go of a job and leaves it as it is in Redis. */
  LET_GO: Object.assign(new Error('the attempt was lost'), { name: 'WaitingChildrenError' }),
};
let workerCount = 0;
let attemptCount = 0;

/** @param {any} error */
function describeError(error) {
  const isAssertion =
    error?.name === 'AssertionError' || error?.code === 'ERR_ASSERTION' || !!error?.matcherResult;
  const message = typeof error?.message === 'string' ? error.message : String(error);
  const text = (/** @type {unknown} */ value) => Buffer.from(String(value ?? '')).toString();
  return {
    name: text(error?.name),
    message: text(message),
    stack: text(error?.stack),
    isAssertion,
  };
}

/** @param {unknown} error */
function reportIfAssertion(error) {
  const description = describeError(error);
  if (description.isAssertion) tell('assertion', description);
}

/** @param {any} worker */
function announce(worker) {
  if (workerIds.has(worker)) return;
  const id = ++workerCount;
  workerIds.set(worker, id);
  const options = Object.entries(worker.opts).filter(([name, value]) => {
    return name === 'limiter' || ['string', 'number', 'boolean'].includes(typeof value);
  });
  const [slotsOwner, slots] =
    '_concurrency' in worker ? [worker, '_concurrency'] : [worker.opts, 'concurrency'];
  const all = { ...Object.fromEntries(options), concurrency: slotsOwner[slots] };
  tell('worker', id, worker.name, prefixOf(worker), all);
  observeProperty(slotsOwner, slots, (concurrency) => tell('concurrency', id, concurrency));
  for (const [name, kind] of Object.entries(TIMER_PROPERTIES)) {
    const owner = name === 'lockRenewalTimer' ? (worker.lockManager ?? {}) : worker;
    observeProperty(owner, name, (value) => value && labelTimer(kind, id));
  }
  // A worker waits out a long rate limit in steps, and looks at its queue after each.
  const { delay } = worker;
  override(worker, 'delay', (/** @type {number} */ time, /** @type {unknown} */ controller) => {
    const waiting = delay.call(worker, time, controller);
    if (controller && worker.limitUntil - state.now > time) labelTimer('poll', id);
    return waiting;
  });
}

/**
 * Says that the timer that has just been set is housekeeping, unless a test has faked it.
 * @param {string} kind @param {number} worker
 */
function labelTimer(kind, worker) {
  const action = lastAction();
  if (action?.[0] === 'timer' && action.length === 3) action.push(kind, worker);
}

/**
 * Runs a processor after what the scenario's behaviors put before it: a wait, or a failure.
 * @param {any} worker @param {any} job @param {() => unknown} process
 */
function afterBehavior(worker, job, process) {
  // Before version 5, BullMQ counted an attempt as made when it began.
  const made = job.attemptsMade - ('attemptsStarted' in job ? 0 : 1);
  const [duration, message, isFinal] = ask('inject', prefixOf(worker), worker.name, job.id, made);
  if (duration === 0 && message === null) return process();
  return (duration > 0 ? sleep(duration) : Promise.resolve()).then(() => {
    if (message === null) return process();
    throw Object.assign(new Error(message), isFinal && { name: 'UnrecoverableError' });
  });
}

/**
 * Reports the start and the end of one attempt.
 * @param {any} worker @param {any} job @param {() => unknown} process
 */
function attempt(worker, job, process) {
  const id = ++attemptCount;
  const { repeat } = job.opts;
  const succeeded = () => tell('processed', id, null);
  const failed = (/** @type {unknown} */ error) => {
    tell('processed', id, error === processing.LET_GO ? null : describeError(error));
  };
  announce(worker);
  tell(
    'processing',
    id,
    workerIds.get(worker),
    job.id,
    !!repeat && !repeat.limit && !repeat.endDate,
  );
  try {
    // BullMQ gets the processor's own promise, so that it goes on no later than it would.
    const result = Promise.resolve(processing.around(worker, process));
    result.then(succeeded, failed);
    return result;
  } catch (error) {
    failed(error);
    throw error;
  }
}

/** @param {any} worker @param {boolean} injects Whether the scenario has behaviors. */
function observeWorker(worker, injects) {
  const prototype = Object.getPrototypeOf(worker);
  observe(worker, 'run', () => announce(worker));
  observe(worker, 'getNextJob', () => announce(worker));
  override(worker, 'callProcessJob', (/** @type {any[]} */ ...args) => {
    const call = () => prototype.callProcessJob.apply(worker, args);
    const process = () => processing.watch(worker, args[0], call);
    return attempt(
      worker,
      args[0],
      injects ? () => afterBehavior(worker, args[0], process) : process,
    );
  });
}

/**
 * BullMQ catches an error in a listener, and passes it straight to EventEmitter as an 'error'
 * event. To see that, we get between the two classes.
 * @param {object} queueBase Its prototype.
 */
function observeEvents(queueBase) {
  const between = Object.create(EventEmitter.prototype);
  /** @this {EventEmitter} @param {string} event @param {unknown[]} args */
  between.emit = function (event, ...args) {
    if (event === 'error') reportIfAssertion(args[0]);
    else if (WORKER_STATUSES.has(event) && workerIds.has(this)) {
      tell('status', workerIds.get(this), event);
    }
    return EventEmitter.prototype.emit.call(this, event, ...args);
  };
  Object.setPrototypeOf(queueBase, between);
}

/** @param {any} emitter A Queue, Worker or QueueEvents. */
function observeQueueBase(emitter) {
  let base = emitter;
  while (!Object.hasOwn(base, 'checkConnectionError')) base = Object.getPrototypeOf(base);
  if (!knownClasses.has(base)) observeEvents(base);
  knownClasses.add(base);
  // Its constructor has not run yet.
  queueMicrotask(() => {
    const defaults = emitter.opts?.defaultJobOptions ?? null;
    if (emitter.keys) tell('queue', String(emitter.name), prefixOf(emitter), defaults);
  });
}

/** @param {any} queue @returns {string} */
function prefixOf(queue) {
  return queue.opts.prefix ?? 'bull';
}

/** @param {any} connection One of BullMQ's RedisConnections. */
function announceScripts(connection) {
  if (knownClasses.has(connection.constructor)) return;
  knownClasses.add(connection.constructor);
  /** @type {Record<string, string>} */
  const names = {};
  /** @param {string} name @param {{ lua: string }} script */
  const defineCommand = (name, { lua }) => {
    names[createHash('sha1').update(lua).digest('hex')] = name.split(':')[0];
  };
  connection.loadCommands.call({ _client: { defineCommand }, opts: {} });
  const folder = PACKAGE_FOLDER.exec(callStack())?.[1].replace(/^\/+/, '/');
  const version = folder && JSON.parse(readFileSync(`${folder}/package.json`, 'utf8')).version;
  // Bundled code has no folder, but later versions know their own number once constructed.
  const action = tell('scripts', names, version ?? null);
  if (!version) queueMicrotask(() => action.splice(2, 1, connection.packageVersion ?? null));
}

/** @param {boolean} injects Whether the scenario has behaviors. */
function install(injects) {
  // The constructor of every EventEmitter calls this.
  patch(EventEmitter, 'init', (init) => {
    /** @this {any} @param {unknown[]} args */
    return function (...args) {
      init.apply(this, args);
      if ('loadCommands' in this && 'reconnect' in this) announceScripts(this);
      if ('refreshSlotsCache' in this) ask('cluster'); // ioredis's, before it looks up its nodes
      if ('checkConnectionError' in this) observeQueueBase(this);
      if ('callProcessJob' in this) observeWorker(this, injects);
    };
  });
}

module.exports = { install, prefixOf, processing, reportIfAssertion, workerIds };
