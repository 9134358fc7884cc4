// A few seconds of known traffic under three prefixes that keep different amounts of history.
// It is run in virtual time, where any address leads to the simulated Redis.
const { setTimeout: sleep } = require('node:timers/promises');

const connection = { host: '127.0.0.1', port: 1 };
const times = (count, make) => Array.from({ length: count }, (_, n) => make(n));

// Every 100 ms: an order with 2 or 4 shipments of 2 picks each, or every fourth time with a refund.
// Every fifth charge fails once.
async function shop(library, prefix, retention, streams) {
  const { FlowProducer, Queue, Worker } = require(library);
  const options = { connection, prefix };
  const job = (name, queueName, children, opts, data) => ({
    name,
    queueName,
    children,
    data: { card: 'confidential', ...data },
    opts: { ...retention, ...opts },
  });
  const ship = () => job('ship', 'steps', times(2, () => job('pick', 'steps')));
  const charge = (n) => job('charge', 'bank', [], { attempts: 3, backoff: 200 }, { fails: n % 5 === 0 });
  const order = (n) =>
    job('order', 'orders', [charge(n), ...(n % 4 ? times(2 + 2 * (n % 2), ship) : [job('refund', 'bank')])]);
  for (const name of ['orders', 'steps', 'bank']) {
    await new Queue(name, { ...options, streams }).waitUntilReady();
  }
  const work = async ({ name, data, attemptsMade }) => {
    await sleep(name === 'charge' ? 150 : 20);
    const isFirst = attemptsMade === (library === 'bullmq4' ? 1 : 0);
    if (data.fails && isFirst) throw new Error('confidential was declined');
  };
  new Worker('orders', work, { ...options, concurrency: 4 });
  new Worker('bank', work, { ...options, concurrency: 6 });
  times(3, () => new Worker('steps', work, options));
  const producer = new FlowProducer(options);
  for (let n = 0; n < 40; n++) await Promise.all([producer.add(order(n)), sleep(100)]);
}

// A batch of jobs behind a limiter, and parents that add their own children.
async function other(prefix) {
  const { Queue, WaitingChildrenError, Worker } = require('bullmq');
  const options = { connection, prefix };
  const [mail, crawls, pages] = ['mail', 'crawls', 'pages'].map((name) => new Queue(name, options));
  new Worker('mail', () => sleep(10), { ...options, concurrency: 9, limiter: { max: 3, duration: 250 } });
  new Worker('pages', () => sleep(20), options);
  const crawl = async (job, token) => {
    if (job.data.hasAdded) return;
    const opts = { parent: { id: job.id, queue: job.queueQualifiedName } };
    await pages.addBulk(times(3, () => ({ name: 'page', opts })));
    await job.updateData({ hasAdded: true });
    if (await job.moveToWaitingChildren(token)) throw new WaitingChildrenError();
  };
  new Worker('crawls', crawl, options);
  await crawls.setGlobalConcurrency(7);
  await mail.addBulk(times(45, (n) => ({ name: `welcome user${n}@confidential.example` })));
  for (let n = 0; n < 10; n++) await Promise.all([crawls.add('crawl', {}), sleep(400)]);
}

shop('bullmq4', 'kept', {}, { events: { maxLen: 10 } });
shop('bullmq5', 'removed', { removeOnComplete: true });
other('other');
