// Leaves a server with one of each kind of trouble among healthy queues, prints "ready", and goes
// on running. Usage: node production.cjs PACKAGE URL [CA_FILE, for a cluster with TLS]
const { readFileSync } = require('node:fs');
const { setTimeout: sleep } = require('node:timers/promises');

const [library, url, caFile] = process.argv.slice(2);
const { FlowProducer, Queue, Worker } = require(library);
const { hostname: host, port, password } = new URL(url);
let connection = { host, port: Number(port), password };
if (caFile) {
  const { Cluster } = require('ioredis');
  const redisOptions = { password, tls: { ca: readFileSync(caFile) }, maxRetriesPerRequest: null };
  connection = new Cluster([{ host, port: Number(port) }], { redisOptions });
}
// The two tags are on different nodes of the tests' cluster.
const [main, other] = ['{a}', '{b}'].map((prefix) => ({ connection, prefix }));
const HOUR = 3_600_000;

const producer = new FlowProducer(main);
const job = (id, queueName, opts, ...children) => ({
  name: id.replace(/-\d+$/, ''),
  queueName,
  data: { card: 'confidential' },
  opts: { jobId: id, ...opts },
  ...(children.length && { children }),
});
const flow = (id, ...children) => producer.add(job(id, 'roots', {}, ...children));
const never = () => new Promise(() => {});
const work = async ({ id, name }) => {
  if (name === 'bad') throw new Error(`order ${id} was refused`);
  if (name === 'worse') throw new Error('disk full');
};

async function setUp() {
  const queue = (name) => new Queue(name, main);
  await queue('paused').pause();
  await flow('fine', job('fine-1', 'steps'));
  for (const n of [1, 2, 3]) await flow(`failed-${n}`, job(`bad-${n}`, 'steps'));
  const leaf = job('worse-1', 'steps', { failParentOnFailure: true });
  await flow('climbed', job('middle', 'steps', {}, leaf));
  await flow('typo', job('mail-1', 'email'), job('mail-2', 'email'));
  await flow('held', job('held-1', 'paused'));
  await flow('lost', job('lost-1', 'steps', { delay: HOUR }));
  await flow('unlisted', job('unlisted-1', 'emptied'), job('soon-1', 'emptied', { delay: 2 * HOUR }));
  await flow('hung', job('hung-1', 'hanging'), job('hung-2', 'hanging'));
  await flow('orphaned', job('orphaned-1', 'dying'));
  await flow('limited', job('call-1', 'api'), job('call-2', 'api'), job('call-3', 'api'));
  await flow('retrying', job('bad-9', 'steps', { attempts: 3, backoff: HOUR }));
  await flow('later', job('later-1', 'steps', { delay: 2 * HOUR }));
  await new Queue('steps', other).addBulk([1, 2].map((n) => job(`stray-${n}`, 'steps')));

  for (const name of ['roots', 'steps', 'emails', 'paused']) new Worker(name, work, main);
  new Worker('hanging', never, main);
  new Worker('api', work, { ...main, limiter: { max: 1, duration: HOUR } });
  // It leaves a job as a killed process would: active, with a lock that soon expires.
  const dying = new Worker('dying', null, { ...main, lockDuration: 50, stalledInterval: 50 });
  await dying.getNextJob('token');
  await dying.close(true);

  const isSettled = async ([name, state, count]) =>
    (await queues[name].getJobCountByTypes(state)) === count;
  const queues = Object.fromEntries(['roots', 'steps', 'hanging', 'api'].map((n) => [n, queue(n)]));
  const settled = [
    ['roots', 'completed', 1],
    ['steps', 'failed', 5],
    ['steps', 'delayed', 3],
    ['hanging', 'active', 1],
    ['api', 'completed', 1],
  ];
  do await sleep(100);
  while (!(await Promise.all(settled.map(isSettled))).every(Boolean));
  console.log('ready');
}

setUp();
