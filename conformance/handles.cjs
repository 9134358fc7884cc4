// Runs one small case after another on Node BullMQ, and prints what each returned.
// tests/client/test_parity.py has the same cases in Python.
const { readFileSync } = require('node:fs');
const { FlowProducer, Queue, RateLimitError, Worker } = require('bullmq');
const { setTimeout: sleep } = require('node:timers/promises');

const { hostname, port, password } = new URL(process.argv[2]);
const connection = { host: hostname, port: Number(port), password };
const values = JSON.parse(readFileSync(0, 'utf8'));
const producer = new FlowProducer({ connection });
const ids = (jobs) => jobs.map((job) => job.id);
const refusal = (call) => call.then(() => null).catch((error) => error.message);
const fail = (message) => {
  throw new Error(message);
};

// Runs a worker until `done` holds, and then lets it finish what it has begun.
async function work(queue, processor, done, opts = {}) {
  const worker = new Worker(queue.name, processor, { connection, ...opts }).on('error', () => {});
  while (!(await done())) await sleep(5);
  await worker.close();
}

async function outcome(queue, jobOpts, processor, workerOpts) {
  const { id } = await queue.add('j', {}, jobOpts);
  const isOver = async () => ['completed', 'failed', 'unknown'].includes(await queue.getJobState(id));
  await work(queue, processor, isOver, workerOpts);
  const job = await queue.getJob(id);
  return job ? [await job.getState(), job.attemptsMade, job.failedReason, job.returnvalue] : null;
}

const cases = {
  rate_limit_error_with_a_message: (queue) =>
    outcome(queue, { attempts: 2 }, () => Promise.reject(new RateLimitError('429'))),

  async_strategy(queue) {
    const backoffStrategy = async (made, type, error, job) => (job.failedReason === 'try 2' ? -1 : 0.5);
    const opts = { attempts: 5, backoff: { type: 'own' } };
    return outcome(queue, opts, (job) => fail(`try ${job.attemptsMade}`), { settings: { backoffStrategy } });
  },

  changed_attempts: (queue) =>
    outcome(queue, { attempts: 5 }, (job) => {
      job.attemptsMade = 4;
      fail('once');
    }),

  changed_retention: (queue) =>
    outcome(queue, {}, (job) => {
      job.opts.removeOnComplete = true;
    }),

  move_to_failed: (queue) =>
    outcome(queue, { attempts: 2, backoff: 20 }, async (job, token) => {
      await job.moveToFailed(new Error('by hand'), token);
      return 'too late';
    }),

  async move_to_completed(queue) {
    await queue.addBulk([{ name: 'a' }, { name: 'b' }]);
    const seen = [];
    const processor = async (job, token) => {
      seen.push([job.id, job.stalledCounter]);
      if (job.id === '1') seen.push((await job.moveToCompleted('by hand', token))[1]);
      return 'returned';
    };
    const opts = { lockDuration: 300, stalledInterval: 100 };
    await work(queue, processor, async () => (await queue.getCompletedCount()) === 2, opts);
    return [seen, (await queue.getCompleted()).map((job) => job.returnvalue)];
  },

  half_an_emoji: (queue) =>
    outcome(queue, { attempts: 2 }, (job) => (job.attemptsMade ? fail('\ud83d!') : fail('first'))),

  largest_options(queue) {
    const most = Number.MAX_SAFE_INTEGER;
    const opts = { attempts: most, keepLogs: most, stackTraceLimit: most, removeOnComplete: most };
    return outcome(queue, opts, (job) => (job.attemptsMade ? job.log('row') : fail('first')));
  },

  refused_ids: (queue) =>
    Promise.all(
      ['NaN', '12345678901234567000', '12345678901234567168', '-0', '1e3'].map((jobId) =>
        refusal(queue.add('j', {}, { jobId })),
      ),
    ),

  async getters(queue) {
    const kinds = [{}, {}, {}, { priority: 2 }, { priority: 1 }, { delay: 9e6 }, { delay: 6e6 }];
    const [first] = await queue.addBulk(kinds.map((opts) => ({ name: 'j', opts })));
    for (const row of 'abc') await queue.addJobLog('1', row);
    await first.clearLogs(2);
    await queue.updateJobProgress('1', { done: 1 });
    await queue.setGlobalConcurrency(3);
    const { version, ...meta } = await queue.getMeta();
    return [
      ids(await queue.getWaiting()),
      ids(await queue.getWaiting(1, 5)),
      ids(await queue.getPrioritized()),
      ids(await queue.getDelayed()),
      ids(await queue.getJobs()),
      await queue.getRanges(['waiting', 'delayed'], 0, 1, true),
      await queue.getDelayedCount(first.timestamp + 7e6),
      await queue.getJobLogs('1'),
      (await queue.getJob('1')).progress,
      await refusal(queue.addJobLog('99', 'row')),
      meta,
    ];
  },

  async reschedule(queue) {
    const deduplication = { id: 'd', reschedule: true };
    for (const delay of [1e6, 5e6]) await queue.add('j', { delay }, { delay, deduplication });
    return (await queue.getDelayed()).map((job) => [job.id, job.data, job.delay]);
  },

  async drained_parent(queue) {
    const queueName = queue.name;
    const defaultJobOptions = { deduplication: { id: 'd', ttl: 1e6 } };
    const child = { name: 'c', queueName, opts: { deduplication: undefined } };
    const flow = { name: 'p', queueName, opts: { jobId: 'p' }, children: [child] };
    await producer.add(flow, { queuesOptions: { [queueName]: { defaultJobOptions } } });
    const before = await queue.getDeduplicationJobId('d');
    await queue.drain();
    return [before, await queue.getDeduplicationJobId('d')];
  },
};

async function main() {
  const results = { texts: values.map((value) => JSON.stringify(value)) };
  for (const [name, play] of Object.entries(cases)) {
    results[name] = await play(new Queue(name, { connection }));
  }
  process.stdout.write(JSON.stringify(results), () => process.exit(0));
}

main();
