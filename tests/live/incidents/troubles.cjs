// Leaves a server with schedulers and failed children of several versions of BullMQ, and a worker
// whose event loop is blocked. Prints "ready", and then freezes. Usage: node troubles.cjs URL
const { writeSync } = require('node:fs');
const { setTimeout: sleep } = require('node:timers/promises');
const Redis = require('ioredis');

const { hostname: host, port, password } = new URL(process.argv[2]);
const options = { connection: { host, port: Number(port), password } };
const redis = new Redis(options.connection);
const block = (time) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, time);

async function until(condition) {
  while (!(await condition())) await sleep(20);
}

async function schedulers(library) {
  const { Queue, Worker } = require(library);
  const schedule = (queue, id, repeat) =>
    queue.upsertJobScheduler?.(id, repeat) ?? queue.add(id, {}, { repeat });
  const [dead, ended, busy] = ['dead', 'ended', 'busy'].map(
    (name) => new Queue(`${library}-${name}`, options),
  );
  const yearly = { pattern: '0 0 1 1 *' };
  const { id } = await schedule(dead, 'nightly', yearly);
  await schedule(dead, 'healthy', yearly);
  await redis.zrem(`bull:${dead.name}:delayed`, id);

  const worker = new Worker(ended.name, async () => {}, options);
  await schedule(ended, 'twice', { every: 100, limit: 2 });
  await until(async () => (await ended.getCompletedCount()) === 2);
  await worker.close();

  // Its next job is not in `delayed`, and its worker is connected.
  await new Worker(busy.name, async () => {}, { ...options, autorun: false }).waitUntilReady();
  await (await schedule(busy, 'promoted', yearly)).promote();
}

async function failedChildren(library, option) {
  const { FlowProducer, Queue, Worker } = require(library);
  const queue = new Queue(library, options);
  const worker = new Worker(library, () => Promise.reject(new Error('no')), options);
  for (const opts of [{ [option]: true }, {}]) {
    const children = [{ name: 'child', queueName: library, opts }];
    await new FlowProducer(options).add({ name: 'parent', queueName: library, children });
  }
  await until(async () => (await queue.getFailedCount()) === 2);
  await worker.close();
}

async function setUp() {
  await Promise.all([
    ...['bullmq', 'bullmq5', 'bullmq5.34', 'bullmq4'].map(schedulers),
    failedChildren('bullmq4', 'ignoreDependencyOnFailure'),
    failedChildren('bullmq5.34', 'continueParentOnFailure'),
  ]);
  const { Queue, Worker } = require('bullmq');
  const freeze = async () => {
    await sleep(50);
    writeSync(1, 'ready\n');
    block(Infinity);
  };
  const locks = { lockDuration: 1000, stalledInterval: 1000 };
  await new Worker('frozen', freeze, { ...options, ...locks }).waitUntilReady();
  await new Queue('frozen', options).add('job', {});
}

setUp();
