// Prints what happens to a few jobs, and when. It runs unchanged on a real Redis and under
// flowsim's Node host. Each step follows from the one before, so no event can race with another.
// Arguments: a BullMQ package, and the URL of a Redis.
const { once } = require('node:events');
const { setTimeout: sleep } = require('node:timers/promises');
const { FlowProducer, Queue, QueueEvents, Worker } = require(process.argv[2]);

const { hostname, port, password } = new URL(process.argv[3]);
const options = { connection: { host: hostname, port: Number(port), password }, prefix: process.argv[2] };
const EVENTS = ['added', 'waiting', 'delayed', 'waiting-children', 'active', 'stalled', 'completed', 'failed'];

const cases = {
  // Timers, a backoff, and a worker that is woken from a blocking read.
  async flow(name, open) {
    open(new Worker(name, async (job) => {
      await sleep(100);
      if (job.name === 'child' && !job.failedReason) throw new Error('once');
    }, options));
    const child = { name: 'child', queueName: name, opts: { jobId: 'child', attempts: 2, backoff: 300 } };
    await open(new FlowProducer(options)).add({ name: 'last', queueName: name, opts: { jobId: 'last' }, children: [child] });
  },
  // A key that expires.
  async limiter(name, open) {
    const jobs = ['first', 'last'].map((jobId) => ({ name: jobId, opts: { jobId } }));
    await open(new Queue(name, options)).addBulk(jobs);
    open(new Worker(name, async () => {}, { ...options, limiter: { max: 1, duration: 400 } }));
  },
  // A lock that lapses, and the check that finds it.
  async stall(name, open) {
    await open(new Queue(name, options)).add('last', {}, { jobId: 'last' });
    const taker = open(new Worker(name, null, { ...options, lockDuration: 300 }));
    await taker.getNextJob('token', { block: false });
    open(new Worker(name, async () => {}, { ...options, stalledInterval: 200 }));
  },
};

async function play(name) {
  const start = Date.now();
  const opened = [];
  const open = (client) => opened[opened.push(client) - 1];
  const reader = open(new QueueEvents(name, { ...options, lastEventId: '0' }));
  const events = [];
  for (const event of EVENTS) {
    reader.on(event, ({ jobId }, id) => events.push([jobId, event, Number.parseInt(id) - start]));
  }
  await Promise.all([once(reader, 'completed:last'), cases[name](name, open)]);
  await Promise.all(opened.map((client) => client.close()));
  return [name, events];
}

Promise.all(Object.keys(cases).map(play)).then((results) => {
  console.log(JSON.stringify(Object.fromEntries(results)));
});
