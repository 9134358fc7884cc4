// Plays the script that live.py sends on standard input, and prints what BullMQ did.
const { once } = require('node:events');
const { readFileSync } = require('node:fs');
const { Worker: Thread } = require('node:worker_threads');
const { FlowProducer, Queue } = require('bullmq');
const Redis = require('ioredis');
const { openLink } = require('./link.cjs');
const { jobKey, recordCall, sleep, withIds } = require('./shared.cjs');

const script = JSON.parse(readFileSync(0, 'utf8'));
const { hostname, port, password } = new URL(script.url);
const direct = { host: hostname, port: Number(port), password };
const shared = (Kind) => new Kind(new SharedArrayBuffer(8 * Object.keys(script.jobs).length));
const memory = {
  starts: shared(Int32Array),
  lastWorker: shared(Int32Array).fill(-1),
  addedChildrenAt: shared(Float64Array),
};
const calls = [];
const events = [];

async function startThreads(connection) {
  const { jobs, ids } = script;
  const workers = script.workers.map((spec, number) => {
    const workerData = { spec, number, connection, jobs, ids, ...memory };
    const thread = new Thread(require.resolve('./worker.cjs'), { workerData });
    thread.on('message', (row) => row === 'ready' || calls.push(row));
    const send = (call, args = []) => thread.postMessage({ call, args, sentAt: Date.now() });
    return { ...spec, thread, send };
  });
  await Promise.all(workers.map((worker) => once(worker.thread, 'message')));
  return workers;
}

function actOnWorkers(workers, action) {
  const { call, args, found } = action;
  const useSpare = (fits, name) => {
    const spare = workers.find((worker) => worker.spare && fits(worker));
    Object.assign(spare, { spare: false, name }).send('run');
  };
  let chosen = workers.filter(
    (w) => !w.spare && !w.replaced && [w.name, w.pool].includes(action.worker),
  );
  if (action.workerOf) {
    const plan = found && script.jobs[jobKey(found.prefix, found.queueName, found.id)];
    const last = workers[memory.lastWorker[plan?.index]];
    if (!last) calls.push({ time: Date.now(), target: action.workerOf, call, error: 'not started' });
    chosen = workers.filter((w) => !w.spare && !w.replaced && w.name === last?.name);
  }
  if (call === 'scale') {
    const running = chosen.filter((worker) => !worker.stopped);
    running.slice(args[0]).forEach((worker) => Object.assign(worker, { stopped: true }).send('close'));
    for (let made = 1; made <= args[0] - running.length; made++) {
      useSpare((w) => w.pool === action.worker, `${action.worker}-${chosen.length + made}`);
    }
    return;
  }
  for (const worker of chosen) {
    worker.stopped ||= ['crash', 'close'].includes(call);
    if (call === 'crash' || call === 'restart') worker.thread.terminate();
    else worker.send(call, args);
    if (call === 'restart') {
      worker.replaced = true;
      useSpare((w) => w.pool === worker.pool && (w.pool || w.name === worker.name), worker.name);
    }
  }
}

async function followEvents(prefix, queueName, onEvent) {
  const reader = new Redis(direct);
  for (let last = '0'; ; ) {
    const stream = jobKey(prefix, queueName, 'events');
    const [[, entries]] = await reader.xread('BLOCK', 0, 'STREAMS', stream, last);
    for (const [id, [, event, field, jobId]] of entries) {
      last = id;
      if (field !== 'jobId') continue;
      events.push({ time: parseInt(id), prefix, queueName, jobId, event });
      onEvent(jobKey(prefix, queueName, jobId), event);
    }
  }
}

async function finalJobs(queues) {
  const rows = new Map();
  for (const { prefix, queueName, jobId: id } of events) {
    if (rows.has(jobKey(prefix, queueName, id))) continue;
    const job = await queues.get(`${prefix}:${queueName}`).getJob(id);
    rows.set(jobKey(prefix, queueName, id), {
      id,
      queueName,
      state: job ? await job.getState() : 'removed',
      attemptsMade: job?.attemptsMade,
      failedReason: job?.failedReason ?? null,
      returnValue: job?.returnvalue ?? null,
    });
  }
  return [...rows.values()];
}

async function main() {
  const needsLinks = script.latency || script.actions.some(({ call }) => call === 'outage');
  const links = needsLinks ? [await openLink(direct, script.latency), await openLink(direct, 0)] : [];
  const connection = links[1]?.connection ?? direct;
  const workers = await startThreads(links[0]?.connection ?? direct);
  const producer = new FlowProducer({ connection });
  const queues = new Map(
    script.queues.map(([prefix, name]) => [
      `${prefix}:${name}`,
      new Queue(name, { prefix, connection }).on('error', () => {}),
    ]),
  );
  await Promise.all([producer, ...queues.values()].map((client) => client.waitUntilReady()));

  async function act(action) {
    const { call, args, found } = action;
    if (call === 'outage') return links.forEach((link) => link.cut(args[0]));
    if (action.worker || action.workerOf) return actOnWorkers(workers, action);
    const row = await recordCall(action.job ?? action.queue, call, async () => {
      if (!action.job) return queues.get(`${action.prefix ?? 'bull'}:${action.queue}`)[call](...args);
      const job = await queues.get(`${found.prefix}:${found.queueName}`).getJob(found.id);
      return job[call](...args);
    });
    calls.push(row);
  }

  async function add(flow) {
    const tree = withIds(flow, script.ids);
    const row = await recordCall(tree.opts.jobId, 'add', async () => {
      await producer.add(tree, { queuesOptions: flow.queuesOptions });
    });
    if (row.error) calls.push(row);
  }

  const triggers = script.actions.filter((action) => action.when);
  const onEvent = (key, event) => {
    for (const { when, ...action } of triggers) {
      if (when.becomes !== event || !when.keys.includes(key)) continue;
      when.seen = (when.seen ?? 0) + 1;
      if (when.seen === (when.nth ?? 1)) sleep(when.after ?? 0).then(() => act(action));
    }
  };
  script.queues.forEach(([prefix, name]) => followEvents(prefix, name, onEvent));
  await sleep(50);

  // Workers take longer to start than an action takes, so at one instant they come last.
  const steps = [
    ...script.flows.map(([at, flow]) => [at, () => add(flow)]),
    ...script.actions.filter((a) => !a.when).map((a) => [a.at ?? 0, () => act(a)]),
    ...workers.filter((w) => !w.spare && w.at !== null).map((w) => [w.at, () => w.send('run')]),
  ].sort(([a], [b]) => a - b);
  const start = Date.now();
  for (const [at, step] of steps.filter(([at]) => at <= script.end)) {
    if (start + at > Date.now()) await sleep(start + at - Date.now());
    await Promise.race([step(), sleep(100)]); // a step may have to wait out an outage
  }
  await sleep(start + script.end - Date.now());
  await Promise.all(workers.map((worker) => worker.thread.terminate()));

  const sinceStart = (rows) => rows.map((row) => ({ ...row, time: row.time - start }));
  const result = {
    jobs: await finalJobs(queues),
    events: sinceStart(events),
    calls: sinceStart(calls.sort((a, b) => a.time - b.time)),
  };
  process.stdout.write(JSON.stringify(result), () => process.exit(0));
}

main();
