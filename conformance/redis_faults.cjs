// Prints what BullMQ does around one fault of Redis. It runs unchanged on real servers and under
// flowsim. Arguments: the fault, the path of Redis's socket, its password, and `real` or `virtual`.
const { once } = require('node:events');
const { setTimeout: sleep } = require('node:timers/promises');
const { FlowProducer, Queue, Worker } = require('bullmq');
const Redis = require('ioredis');

const [fault, path, password, mode] = process.argv.slice(2);
const connection = { path, password };
const start = Date.now();
const seen = {};
const runs = [];
const errors = new Set();
let steps = 0;

// Waits for the next step of the fault. In virtual time, there is one every ten seconds.
async function step(name) {
  if (mode === 'virtual') return sleep(start + ++steps * 10_000 + 1 - Date.now());
  console.log(name);
  await once(process.stdin, 'data');
}

async function until(condition) {
  while (!(await condition())) await sleep(20);
}

// Redis ends a script's error with its digest and a line number, which flowsim leaves out.
const plain = (error) => error.message.replace(/ script: .*/s, '');
const outcome = (call) => call.then(() => 'ok', plain);
const quiet = (client) => client.on('error', () => {});
const hasError = (word) => [...errors].some((error) => error.includes(word));

// A worker whose jobs each run until `finish` is called for them.
const gates = new Map();
const finish = async (id) => {
  await until(() => gates.has(id));
  gates.get(id)();
  gates.delete(id);
};
function work(name, options) {
  const run = (job) => new Promise((resolve) => gates.set(runs[runs.push(job.id) - 1], resolve));
  const slow = { lockDuration: 600_000, stalledInterval: 600_000 };
  const worker = new Worker(name, run, { connection, drainDelay: 0.1, ...slow, ...options });
  return worker.on('error', (error) => {
    if (!/^connect E|ECONNRESET|EPIPE/.test(error.message)) errors.add(`${name}: ${plain(error)}`);
  });
}

const redis = quiet(new Redis(connection));
const queue = quiet(new Queue('q', { connection }));
const flows = quiet(new FlowProducer({ connection }));
const add = (id, data = {}) => queue.add(id, data, { jobId: id });
const flow = (id) => ({ name: id, queueName: 'q', opts: { jobId: id } });
const states = (...ids) => Promise.all(ids.map((id) => queue.getJobState(id)));

// After the step `save`, one job completes, one runs and completes, and one is added and started.
async function writeWhatWillBeLost() {
  await add('first');
  await add('second');
  const worker = work('q');
  await until(() => gates.has('first'));
  await step('save');
  await add('late');
  await finish('first');
  await finish('second');
  await until(() => gates.has('late'));
  return worker;
}

const cases = {
  async restart() {
    const digest = await redis.script('LOAD', 'return 1');
    await redis.config('SET', 'maxmemory', '1gb');
    await writeWhatWillBeLost();
    await step('kill');
    seen.states = await states('first', 'second', 'late');
    seen.script = await redis.script('EXISTS', digest);
    seen.limit = await redis.config('GET', 'maxmemory');
    await finish('late');
    await finish('second');
    await until(async () => (await states('second'))[0] === 'completed');
  },

  async failover() {
    work('idle', { drainDelay: 600 });
    const wary = quiet(new Redis({ ...connection, reconnectOnError: () => 2 }));
    await writeWhatWillBeLost();
    const isBlocked = new RegExp(`name=bull:${btoa('idle')} .*flags=b`);
    await until(async () => isBlocked.test(await redis.client('LIST')));
    await step('promote');
    seen.states = await states('first', 'second', 'late');
    seen.role = (await redis.role())[0];
    seen.add = await outcome(add('a'));
    seen.addFlow = await outcome(flows.add(flow('b')));
    seen.addFlows = await outcome(flows.addBulk([flow('c')]));
    seen.afterReconnecting = await outcome(wary.set('key', 1));
    await until(() => hasError('UNBLOCKED'));
    await finish('late');
    await until(() => hasError('q: READONLY'));
    await step('drop');
    await finish('second');
    await until(async () => (await states('second'))[0] === 'completed');
    seen.added = await states('a', 'b', 'c');
  },

  async memory() {
    await add('first');
    await add('second');
    work('q');
    await until(() => gates.has('first'));
    await redis.config('SET', 'maxmemory', '8mb');
    const heap = quiet(new Queue('heap', { connection }));
    seen.fitted = 0;
    while ((await outcome(heap.add('big', 'x'.repeat(7000)))) === 'ok') seen.fitted++;
    await redis.config('SET', 'maxmemory', '4mb');
    seen.add = await outcome(add('a'));
    seen.addFlow = await outcome(flows.add(flow('b')));
    // A finish begins with a DEL, so Redis lets all of it run, and its fetch of the next job too.
    await finish('first');
    await until(() => gates.has('second'));
    const starved = work('heap');
    await until(() => hasError('heap: OOM'));
    await starved.close(true);
    await redis.config('SET', 'maxmemory-policy', 'volatile-lru');
    await until(async () => !(await redis.exists('bull:q:second:lock')));
    await finish('second');
    await until(() => hasError('Missing lock') && hasError('q: OOM'));
    seen.states = await states('first', 'second');
  },
};

cases[fault]().then(() => {
  console.log(JSON.stringify({ ...seen, runs, errors: [...errors].sort() }));
  process.exit();
});
