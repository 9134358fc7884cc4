// Drives Node BullMQ with three workloads, for benchmarks/predictions.py. Each case has its own
// prefix. It prints "ready", and at the end one line of JSON with each case's results.
// Usage: node traffic.cjs URL SECONDS '[{"prefix", "workload", "load", "workers"}, ...]'
const { setTimeout: sleep } = require('node:timers/promises');

const [url, seconds, cases] = process.argv.slice(2);
const { hostname: host, port, password } = new URL(url);
const connection = { host, port: Number(port), password };

const uniform = (low, high) => low + Math.random() * (high - low);
const integer = (low, high) => Math.floor(uniform(low, high + 1));
const exponential = (mean) => -mean * Math.log(1 - Math.random());
const gauss = () => Math.sqrt(2 * exponential(1)) * Math.cos(uniform(0, 2 * Math.PI));
const lognormal = (mean, sigma) => mean * Math.exp(sigma * gauss() - sigma ** 2 / 2);
const times = (count, make) => Array.from({ length: count }, make);
const jobWith = (shared) => (name, queueName, children, opts) => ({
  name,
  queueName,
  children,
  opts: { ...shared, ...opts },
});

// `arrivals` is per second at load 1, and each arrival adds the flows that `flows` returns.
// A case sets the number of workers on the `scaled` queue.
const WORKLOADS = {
  // A fan-out of very uneven width. Every job is kept.
  images: {
    library: 'bullmq',
    arrivals: 2.4,
    scaled: 'resize',
    queues: { uploads: { concurrency: 10 }, resize: { concurrency: 3 } },
    durations: { upload: () => 100, resize: () => lognormal(200, 0.5) },
    flows(job = jobWith({})) {
      const width = 1 + Math.floor(exponential(4.5));
      return [job('upload', 'uploads', times(width, () => job('resize', 'resize')))];
    },
  },
  // A mix of two flows, one of them three deep, with retries. No finished job is kept.
  orders: {
    library: 'bullmq5',
    arrivals: 2.45,
    scaled: 'steps',
    queues: { orders: { concurrency: 10 }, steps: { concurrency: 2 } },
    durations: {
      checkout: () => 100,
      wholesale: () => 100,
      charge: () => uniform(100, 300),
      reserve: () => exponential(150),
      ship: () => 100,
      pick: () => (Math.random() < 0.15 ? 500 : 100),
    },
    failures: { charge: 0.1 },
    flows(job = jobWith({ removeOnComplete: true })) {
      const retries = { attempts: 8, backoff: { type: 'exponential', delay: 250 } };
      const ship = () => job('ship', 'steps', times(3, () => job('pick', 'steps')));
      const steps = [job('charge', 'steps', undefined, retries), job('reserve', 'steps')];
      return Math.random() < 0.8
        ? [job('checkout', 'orders', steps)]
        : [job('wholesale', 'orders', times(integer(2, 4), ship))];
    },
  },
  // Batches of pipelines behind a rate limiter. The last 3,000 jobs of each queue are kept.
  crawl: {
    library: 'bullmq4',
    arrivals: 0.8,
    scaled: 'parse',
    queues: {
      sites: { concurrency: 10 },
      parse: { concurrency: 1 },
      fetch: { concurrency: 6, limiter: { max: 10, duration: 1000 } },
    },
    durations: { site: () => 100, parse: () => uniform(100, 200), fetch: () => lognormal(300, 0.6) },
    flows(job = jobWith({ removeOnComplete: { count: 3000 } })) {
      const page = () => job('parse', 'parse', [job('fetch', 'fetch')]);
      return times(integer(1, 4), () => job('site', 'sites', times(2, page)));
    },
  },
};

async function play({ prefix, workload: name, load, workers: count }) {
  const workload = WORKLOADS[name];
  const { FlowProducer, Worker } = require(workload.library);
  const [latencies, busy, starts] = [[], {}, {}];
  const processor = async (job) => {
    const began = performance.now();
    await sleep(workload.durations[job.name]());
    busy[job.queueName] = (busy[job.queueName] ?? 0) + performance.now() - began;
    starts[job.queueName] = (starts[job.queueName] ?? 0) + 1;
    if (Math.random() < (workload.failures?.[job.name] ?? 0)) throw new Error('declined');
  };
  const copies = (queue) => (queue === workload.scaled ? count : 1);
  for (const [queue, opts] of Object.entries(workload.queues)) {
    for (let n = 0; n < copies(queue); n++) {
      new Worker(queue, processor, { connection, prefix, ...opts }).on('completed', (job) => {
        if (!job.parentKey) latencies.push(Date.now() - job.timestamp);
      });
    }
  }
  const producer = new FlowProducer({ connection, prefix });
  await sleep(2000);

  // A Poisson process with exactly its expected number of arrivals, so that `load` is exact.
  const span = seconds * 1000;
  const total = Math.round(workload.arrivals * load * seconds);
  const moments = times(total, () => uniform(0, span)).sort((a, b) => a - b);
  const start = performance.now();
  let added = 0;
  for (const moment of moments) {
    await sleep(start + moment - performance.now());
    const flows = workload.flows();
    added += flows.length;
    producer.addBulk(flows);
  }
  while (latencies.length < added) await sleep(200);

  // Of the busiest queue's slots, or of its rate limit.
  const utilisations = Object.entries(workload.queues).flatMap(([queue, opts]) => [
    busy[queue] / (span * opts.concurrency * copies(queue)),
    opts.limiter ? (starts[queue] * opts.limiter.duration) / (span * opts.limiter.max) : 0,
  ]);
  return [prefix, { latencies, utilisation: Math.max(...utilisations) }];
}

setTimeout(() => console.log('ready'), 5000);
Promise.all(JSON.parse(cases).map(play)).then((results) => {
  // The workers stay connected until the caller has fitted its models.
  console.log(JSON.stringify(Object.fromEntries(results)));
});
