// Tells Python what Redis never sees: workers, their processors, their own timers and the names
// of scripts. BullMQ's classes are recognised by their methods as they are constructed, which
// works for every version, and for bundled code too.
const { createHash } = require('node:crypto');
const EventEmitter = require('node:events');
const { readFileSync } = require('node:fs');
const { processName } = require('./faults/life.cjs');
const { onNewEmitter } = require('./network/redis-clients.cjs');
const { isOwn } = require('./own-code.cjs');
const { observe, observeProperty, override } = require('./patching.cjs');
const { runningAttempts } = require('./real/companion.cjs');
const { stackText } = require('./stacks.cjs');
const { pendingDelay, sleep, timersSet } = require('./timers.cjs');
const { ask, lastAction, state, tell } = require('./turns.cjs');
const { reportCall } = require('./unsettled.cjs');

// A worker stores each of its own timers, or the function that clears it, as soon as it is set.
const TIMER_PROPERTIES = /** @type {const} */ ({
  extendLocksTimer: 'renewal',
  lockRenewalTimer: 'renewal',
  stalledCheckTimer: 'stalled check',
  stalledCheckStopper: 'stalled check',
});
const WORKER_EVENTS = /** @type {const} */ (['paused', 'resumed', 'closed', 'error']);
const PACKAGE_FOLDER = /(\/[^\n(]*)\/(?:dist\/(?:cjs|esm)|src)\/classes\/redis-connection/;

/** @type {WeakMap<object, number>} */
const workerIds = new WeakMap();
const knownClasses = new WeakSet();
/** Other modules replace these two functions, to get between a worker and its processor. */
const processing = {
  /** Whether the scenario has behaviors. */
  injects: false,
  /** @type {(worker: any, process: () => unknown) => unknown} */
  around: (_worker, process) => process(),
  /** @type {(worker: any, job: any, process: () => unknown) => unknown} */
  watch: (_worker, _job, process) => process(),
  /** With an error of this name, a worker lets go of a job and leaves it as it is in Redis. */
  LET_GO: Object.assign(new Error('the attempt was lost'), { name: 'WaitingChildrenError' }),
};
let workerCount = 0;
let attemptCount = 0;

/** @param {any} error @param {boolean} [needsFrames] Even if it is no assertion. */
function describeError(error, needsFrames = false) {
  const isAssertion =
    error?.name === 'AssertionError' || error?.code === 'ERR_ASSERTION' || !!error?.matcherResult;
  const message = typeof error?.message === 'string' ? error.message : String(error);
  const text = (/** @type {unknown} */ value) => Buffer.from(String(value ?? '')).toString();
  return {
    name: text(error?.name),
    message: text(message),
    stack: text(error?.stack),
    is_assertion: isAssertion,
    own_frames: isAssertion || needsFrames ? framesOf(error).filter(isOwn) : [],
  };
}

/** Returns the lines of an error's stack that come after its message. @param {any} error */
function framesOf({ message, stack }) {
  const text = String(stack ?? '');
  const start = Math.max(text.indexOf(message), 0) + String(message).length;
  return text.slice(start).split('\n').slice(1);
}

/** @param {unknown} error */
function reportIfAssertion(error) {
  const description = describeError(error);
  if (description.is_assertion) tell('AssertionFailed', { error: description });
}

/** Tells Python of a worker, the first time. Returns its number. @param {any} worker */
function announce(worker) {
  const known = workerIds.get(worker);
  if (known) return known;
  const id = ++workerCount;
  workerIds.set(worker, id);
  const options = Object.entries(worker.opts).filter(([name, value]) => {
    return name === 'limiter' || ['string', 'number', 'boolean'].includes(typeof value);
  });
  const [slotsOwner, slots] =
    '_concurrency' in worker ? [worker, '_concurrency'] : [worker.opts, 'concurrency'];
  const all = { ...Object.fromEntries(options), concurrency: slotsOwner[slots] };
  tell('WorkerStarted', {
    worker: id,
    prefix: prefixOf(worker),
    queue: worker.name,
    opts: all,
    process: processName(),
  });
  observeProperty(slotsOwner, slots, (concurrency) => {
    tell('ConcurrencyChanged', { worker: id, concurrency });
  });
  for (const [name, kind] of Object.entries(TIMER_PROPERTIES)) {
    const owner = name === 'lockRenewalTimer' ? (worker.lockManager ?? {}) : worker;
    observeProperty(owner, name, (value) => value && labelTimer(kind, id));
  }
  // A worker waits out a long rate limit in steps, and looks at its queue after each.
  const { delay } = worker;
  override(worker, 'delay', (/** @type {number} */ time, /** @type {unknown} */ controller) => {
    const waiting = delay.call(worker, time, controller);
    if (controller && worker.limitUntil - state.epoch - state.now > time) labelTimer('poll', id);
    return waiting;
  });
  return id;
}

/**
 * Says that the timer that has just been set is housekeeping, unless a test has faked it.
 * @param {'renewal' | 'stalled check' | 'poll'} chore @param {number} worker
 */
function labelTimer(chore, worker) {
  const timer = lastAction('SetTimer');
  if (timer && !timer.repeats && !timer.chore) Object.assign(timer, { chore, worker });
}

/**
 * Runs a processor after what the scenario's behaviors put before it: a wait, or a failure.
 * @param {any} worker @param {any} job @param {() => unknown} process
 */
function afterBehavior(worker, job, process) {
  const behavior = ask('BehaviorFor', {
    job: keyOf(worker, job),
    attempts_made: attemptsMade(job),
  });
  const { duration, error: message, is_unrecoverable: isFinal } = behavior;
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
  /** @param {import('./messages').NodeError | null} error */
  function end(error) {
    runningAttempts.delete(id);
    tell('AttemptEnded', { attempt: id, error });
  }
  const [turn, timersBefore] = [state.turn, timersSet()];
  let timersAfter = timersBefore;
  function succeeded() {
    const delay = state.turn === turn ? pendingDelay(timersBefore, timersAfter) : null;
    if (delay !== null) tell('TimerLeft', { attempt: id, delay });
    end(null);
  }
  const failed = (/** @type {unknown} */ error) => {
    end(error === processing.LET_GO ? null : describeError(error));
  };
  tell('AttemptBegan', { attempt: id, worker: announce(worker), job_id: job.id });
  runningAttempts.add(id);
  try {
    // BullMQ gets the processor's own promise, so that it goes on no later than it would.
    const result = Promise.resolve(processing.around(worker, process));
    timersAfter = timersSet();
    result.then(succeeded, failed);
    return result;
  } catch (error) {
    failed(error);
    throw error;
  }
}

/** @param {any} worker */
function observeWorker(worker) {
  const prototype = Object.getPrototypeOf(worker);
  observe(worker, 'run', () => announce(worker));
  observe(worker, 'getNextJob', () => announce(worker));
  for (const event of /** @type {const} */ (['pause', 'resume', 'close'])) {
    override(worker, event, (/** @type {unknown[]} */ ...args) => {
      const id = workerIds.get(worker);
      if (id) tell('WorkerDid', { worker: id, event });
      const call = () => prototype[event].apply(worker, args);
      return reportCall(`Worker.${event}`, qualifiedName(worker), null, call);
    });
  }
  override(worker, 'callProcessJob', (/** @type {any[]} */ ...args) => {
    const call = () => prototype.callProcessJob.apply(worker, args);
    const process = () => processing.watch(worker, args[0], call);
    return attempt(
      worker,
      args[0],
      processing.injects ? () => afterBehavior(worker, args[0], process) : process,
    );
  });
}

/**
 * Sees the events of BullMQ's objects, by putting a class between theirs and EventEmitter. BullMQ
 * catches an error in a listener and emits it straight on EventEmitter, so no higher place would do.
 * @param {object} queueBase Its prototype.
 */
function observeEvents(queueBase) {
  const between = Object.create(EventEmitter.prototype);
  /** @this {EventEmitter} @param {string} event @param {unknown[]} args */
  between.emit = function (event, ...args) {
    const [worker, known] = [workerIds.get(this), WORKER_EVENTS.find((name) => name === event)];
    if (event === 'error') reportIfAssertion(args[0]);
    if (worker && known) {
      const error = event === 'error' ? describeError(args[0]).message : null;
      tell('WorkerDid', { worker, event: known, error });
    }
    return EventEmitter.prototype.emit.call(this, event, ...args);
  };
  Object.setPrototypeOf(queueBase, between);
}

/** @param {any} Job BullMQ's class. */
function observeWaitsForJobs(Job) {
  const waitUntilFinished = Job?.prototype.waitUntilFinished;
  if (!waitUntilFinished) return;
  /** @this {any} @param {unknown[]} args */
  Job.prototype.waitUntilFinished = function (...args) {
    const call = () => waitUntilFinished.apply(this, args);
    return reportCall('Job.waitUntilFinished', qualifiedName(this.queue), this.id ?? null, call);
  };
}

/** @param {any} emitter A Queue, Worker or QueueEvents. */
function observeQueueBase(emitter) {
  let base = emitter;
  while (!Object.hasOwn(base, 'checkConnectionError')) base = Object.getPrototypeOf(base);
  if (!knownClasses.has(base)) {
    observeEvents(base);
    observeWaitsForJobs(emitter.Job);
  }
  knownClasses.add(base);
  if (!('callProcessJob' in emitter)) {
    const method = 'consumeEvents' in emitter ? 'QueueEvents.close' : 'Queue.close';
    override(emitter, 'close', (/** @type {unknown[]} */ ...args) => {
      const call = () => Object.getPrototypeOf(emitter).close.apply(emitter, args);
      return reportCall(method, qualifiedName(emitter), null, call);
    });
  }
  // The object's own constructor has not run yet, so its options are read a moment later.
  queueMicrotask(() => {
    const defaults = emitter.opts?.defaultJobOptions ?? null;
    if (!emitter.keys) return;
    tell('QueueMade', { prefix: prefixOf(emitter), name: String(emitter.name), defaults });
  });
}

/** @param {any} queue @returns {string} */
function prefixOf(queue) {
  return queue.opts.prefix ?? 'bull';
}

/** @param {any} queue */
function qualifiedName(queue) {
  return queue?.opts ? `${prefixOf(queue)}:${queue.name}` : null;
}

/** @param {any} worker @param {any} job @returns {import('./messages').JobKey} */
function keyOf(worker, job) {
  return { prefix: prefixOf(worker), queue: worker.name, id: job.id };
}

/** Before version 5, BullMQ counted an attempt as made when it began. @param {any} job */
function attemptsMade(job) {
  return job.attemptsMade - ('attemptsStarted' in job ? 0 : 1);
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
  const folder = PACKAGE_FOLDER.exec(stackText(14))?.[1].replace(/^\/+/, '/');
  const version = folder && JSON.parse(readFileSync(`${folder}/package.json`, 'utf8')).version;
  // Bundled code has no folder, but later versions know their own number once constructed.
  const loaded = { names, version: version ?? null };
  tell('ScriptsLoaded', loaded);
  queueMicrotask(() => {
    loaded.version ??= connection.packageVersion ?? null;
  });
}

/** @param {boolean} injects Whether the scenario has behaviors. */
function install(injects) {
  processing.injects = injects;
  onNewEmitter((emitter) => {
    if ('loadCommands' in emitter && 'reconnect' in emitter) announceScripts(emitter);
    // This is ioredis's Cluster, which is refused before it looks up its nodes.
    if ('refreshSlotsCache' in emitter) ask('UsesCluster', {});
    if ('checkConnectionError' in emitter) observeQueueBase(emitter);
    if ('callProcessJob' in emitter) observeWorker(emitter);
  });
}

module.exports = {
  install,
  attemptsMade,
  describeError,
  keyOf,
  processing,
  reportIfAssertion,
  workerIds,
};
