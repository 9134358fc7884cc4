// One BullMQ worker, in a thread of its own so that it can be killed or frozen.
const { parentPort, workerData } = require('node:worker_threads');
const bullmq = require('bullmq');
const { jobKey, recordCall, sleep, withIds } = require('./shared.cjs');

const { spec, number, connection, jobs, ids, starts, lastWorker, addedChildrenAt } = workerData;
const { backoffDelays, ...opts } = spec.opts;
const producer = new bullmq.FlowProducer({ connection });
const planFor = (job) => jobs[jobKey(job.prefix, job.queueName, job.id)];

// Jitter uses flowsim's draw.
const { calculate } = bullmq.Backoffs;
bullmq.Backoffs.calculate = (backoff, attemptsMade, error, job, custom) => {
  Math.random = () => job.draws?.backoff ?? 0;
  return calculate(backoff, attemptsMade, error, job, custom);
};

async function behave(job, token) {
  const plan = planFor(job);
  if (!plan) return null;
  const { behavior } = plan;
  for (const call of behavior.calls ?? []) {
    parentPort.postMessage(await recordCall(job.id, call, () => job[call]()));
  }
  if (job.draws.duration) await sleep(job.draws.duration);
  if (behavior.addChildren) {
    if (addedChildrenAt[plan.index] !== job.timestamp) {
      const parent = { id: job.id, queue: job.queueQualifiedName };
      const adopt = (node) => withIds({ ...node, opts: { ...node.opts, parent } }, ids);
      await producer.addBulk(behavior.addChildren.map(adopt));
      addedChildrenAt[plan.index] = job.timestamp;
    }
    if (await job.moveToWaitingChildren(token)) throw new bullmq.WaitingChildrenError();
  }
  const fails =
    'fail' in behavior &&
    job.attemptsMade < (behavior.failAttempts ?? Infinity) &&
    job.draws.failure < (behavior.failRate ?? 1);
  if (fails) throw new (behavior.unrecoverable ? bullmq.UnrecoverableError : Error)(behavior.fail);
  return behavior.returns ?? null;
}

const settings = backoffDelays && { backoffStrategy: (made) => backoffDelays[made - 1] ?? backoffDelays.at(-1) };
const worker = new bullmq.Worker(spec.queueName, behave, {
  ...opts,
  settings,
  connection,
  autorun: false,
});
worker.on('error', () => {});
worker.on('active', (job) => {
  const plan = planFor(job);
  if (!plan) return;
  job.draws = plan.starts[Math.min(Atomics.add(starts, plan.index, 1), plan.starts.length - 1)];
  lastWorker[plan.index] = number;
});

const block = (time) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, time);

parentPort.on('message', ({ call, args, sentAt }) => {
  if (call === 'freeze') block(sentAt + args[0] - Date.now());
  else worker[call](...args)?.catch?.(() => {});
});
Promise.all([worker.waitUntilReady(), producer.waitUntilReady()]).then(() =>
  parentPort.postMessage('ready'),
);
