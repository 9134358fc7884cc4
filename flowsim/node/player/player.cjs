// Makes the calls of a scenario on the BullMQ package that the first argument names. All the
// scenario's workers live in this process. Python gives each turn to one of them, so it can
// crash or freeze one by leaving it out.
const { attemptsMade } = require('../js/bullmq.cjs');
const { keepingAlive } = require('../js/real/handles.cjs');
const { SETTINGS } = require('../js/settings.cjs');
const { ask, on, state, tell } = require('../js/turns.cjs');

// Every socket is virtual. Nothing listens at this path either.
const CONNECTION = { path: `${SETTINGS.folder}/redis` };
// As in flowsim's own client, a scheduler with no `tz` is in UTC on every machine.
process.env.TZ = 'UTC';
// JSON has no `undefined`, so a null argument stands for it, except in these.
const TAKE_DATA = ['add', 'updateData', 'updateJobProgress', 'updateProgress'];

/** @type {any} */
let bullmq;
/** @type {Map<number, any>} What Python refers to by number: workers, producers, queues, jobs. */
const objects = new Map();
/** @type {Map<any, { resolve: Function, reject: Function }>} By job, its running processor. */
const processors = new Map();
/** @type {WeakMap<object, any>} By worker, the FlowProducer that its processors use. */
const producers = new WeakMap();
/** @type {WeakMap<object, number>} For a job whose processor has ended, which start that was. */
const starts = new WeakMap();
const thrown = new WeakSet(); // the errors that processors have thrown
const refusals = new WeakSet(); // errors from moveToFailed, which BullMQ may pass to it again
let jobCount = 0;

/** @param {any} emitter */
const quiet = (emitter) => emitter.on('error', () => {});
/** @param {any} producer */
const clientOf = (producer) => (producer.backend ?? producer).connection.client;
/** @param {any} error */
const messageOf = (error) => Buffer.from(String(error?.message ?? error)).toString();

/** @param {any} target @param {string} name @param {unknown[]} args */
function callMethod(target, name, args) {
  if (typeof target[name] !== 'function') {
    throw new Error(`this version of BullMQ has no ${target.constructor.name}.${name}`);
  }
  return target[name](...(TAKE_DATA.includes(name) ? args : args.map((arg) => arg ?? undefined)));
}

/**
 * Builds trees from their nodes, which come after their parents.
 * @param {[parent: number | null, id: string, node: string, data: string | null][]} rows
 */
function flowsOf(rows) {
  /** @type {any[]} */
  const roots = [];
  /** @type {any[]} */
  const nodes = [];
  for (const [parent, id, text, data] of rows) {
    const node = { opts: {}, ...JSON.parse(text), data: data === null ? {} : JSON.parse(data) };
    for (const name in node.opts) node.opts[name] ??= undefined;
    // This id replaces BullMQ's random UUID. It is not enumerable, so it stays out of stored
    // `opts`.
    if (!node.opts.jobId)
      Object.defineProperty(node.opts, 'jobId', { value: id, enumerable: false });
    nodes.push(node);
    if (parent !== null) nodes[parent].children ??= [];
    (parent === null ? roots : nodes[parent].children).push(node);
  }
  return roots;
}

/** @param {any} job */
function processJob(job) {
  objects.set(--jobCount, job);
  tell('ProcessorCalled', { job: jobCount, job_id: job.id, attempts_made: attemptsMade(job) });
  return new Promise((resolve, reject) => processors.set(job, { resolve, reject }));
}

/** @type {Record<string, (...args: any[]) => unknown>} Python gets the outcome of each. */
const requests = {
  async openProducer(number) {
    objects.set(number, quiet(new bullmq.FlowProducer({ connection: CONNECTION })));
  },
  async openQueue(number, producer, prefix, name) {
    const opened = clientOf(objects.get(producer)).then((/** @type {object} */ connection) => {
      return quiet(new bullmq.Queue(name, { prefix, connection }));
    });
    objects.set(number, opened);
  },
  async addFlow(producer, rows, queuesOptions) {
    await objects.get(producer).add(flowsOf(rows)[0], { queuesOptions: JSON.parse(queuesOptions) });
  },
  async callQueue(queue, name, args) {
    return callMethod(await objects.get(queue), name, JSON.parse(args));
  },
  async callJob(queue, id, name, args) {
    const job = await (await objects.get(queue)).getJob(id);
    return job ? [await callMethod(job, name, JSON.parse(args))] : [];
  },

  async openWorker(number, queue, options, addsChildren) {
    const { connection, backoffDelays: delays, ...opts } = JSON.parse(options);
    const backoffStrategy = (/** @type {number} */ made) => delays[made - 1] ?? delays.at(-1);
    const worker = new bullmq.Worker(queue, processJob, {
      ...opts,
      ...(delays && { settings: { backoffStrategy } }),
      connection: { ...connection, ...CONNECTION },
      autorun: false,
    });
    objects.set(number, quiet(worker));
    if (addsChildren) {
      producers.set(worker, quiet(new bullmq.FlowProducer({ connection: worker.opts.connection })));
    }
    await worker.waitUntilReady();
  },
  async callWorker(worker, name, args) {
    await objects.get(worker)[name](...args);
  },
  async setConcurrency(worker, concurrency) {
    objects.get(worker).concurrency = concurrency;
  },

  async callOwnJob(job, name) {
    return callMethod(objects.get(job), name, []);
  },
  async addChildren(worker, rows) {
    await producers.get(objects.get(worker)).addBulk(flowsOf(rows));
  },
  async waitForChildren(number) {
    const job = objects.get(number);
    return job.moveToWaitingChildren(job.token);
  },
};

on('Begin', ({ epoch }) => {
  state.epoch = epoch;
});

on('Request', ({ request, name, args }) => {
  Promise.resolve(requests[name](...args)).then(
    (value) => tell('Settled', { request, value: JSON.stringify(value ?? null), error: null }),
    (error) => tell('Settled', { request, value: 'null', error: messageOf(error) }),
  );
});

on('Finish', ({ job: number, start, text, error_class: kind }) => {
  const job = objects.get(number);
  starts.set(job, start);
  const processor = processors.get(job);
  objects.delete(number);
  processors.delete(job);
  if (!kind) return processor?.resolve(JSON.parse(text));
  const error = new (bullmq[kind] ?? Error)(text);
  thrown.add(error);
  // A real stack would put flowsim's own paths into the result.
  processor?.reject(Object.assign(error, { stack: `${error.name}: ${text}` }));
});

// The objects of a finished run get no more events, so they never run again.
on('Reset', () => {
  for (const each of /** @type {Set<any>} */ (keepingAlive)) each.close?.();
  for (const collection of [keepingAlive, objects, processors]) collection.clear();
  keepingAlive.add(objects);
});

/** Jitter uses flowsim's draw, so that one seed gives the same delays on every version. */
function drawJitterInPython() {
  const { calculate } = bullmq.Backoffs;
  bullmq.Backoffs.calculate = (/** @type {any[]} */ ...args) => {
    const { random } = Math;
    Math.random = () => ask('Jitter', { job_id: args[3].id });
    try {
      return calculate(...args);
    } finally {
      Math.random = random;
    }
  };
}

/** Reports the failures that a worker makes by itself, such as on losing a job's lock. */
function watchFailures() {
  const { moveToFailed } = bullmq.Job.prototype;
  /** @this {any} @param {any} error @param {unknown[]} rest */
  bullmq.Job.prototype.moveToFailed = function (error, ...rest) {
    const start = starts.get(this) ?? null;
    /** @param {unknown} reason @param {boolean} skips_processor */
    const report = (reason, skips_processor) => {
      const message = messageOf(reason);
      tell('WorkerFailedJob', { job_id: this.id, message, start, skips_processor });
    };
    if (!thrown.has(error) && !refusals.has(error)) report(error, start === null);
    const moved = moveToFailed.call(this, error, ...rest);
    moved.catch((/** @type {any} */ refusal) => {
      refusals.add(refusal);
      if (messageOf(refusal) !== messageOf(error)) report(refusal, false);
    });
    return moved;
  };
}

keepingAlive.add(objects);
process.on('unhandledRejection', (error) =>
  tell('UnhandledRejection', { message: messageOf(error) }),
);
try {
  bullmq = require(process.argv[2]);
  drawJitterInPython();
  watchFailures();
} catch (error) {
  tell('CannotLoad', { message: messageOf(error).split('\n')[0] });
}
