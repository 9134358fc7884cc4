// Adds and processes flows of zero-length jobs on Node BullMQ, and prints the seconds it took.
// Usage: node node_peer.cjs REDIS_URL CONCURRENCY < flows.json
const { readFileSync } = require('node:fs');
const { FlowProducer, Worker } = require('bullmq');
const Redis = require('ioredis');

async function main() {
  const [url, concurrency] = process.argv.slice(2);
  const { flows, jobs } = JSON.parse(readFileSync(0, 'utf8'));
  const connection = new Redis(url, { maxRetriesPerRequest: null });
  await connection.flushall();
  const producer = new FlowProducer({ connection });
  const worker = new Worker('work', async () => null, {
    connection,
    concurrency: Number(concurrency),
  });
  await Promise.all([producer.waitUntilReady(), worker.waitUntilReady()]);

  let left = jobs;
  const done = new Promise((resolve) => worker.on('completed', () => --left || resolve()));
  const start = performance.now();
  await producer.addBulk(flows);
  await done;
  console.log((performance.now() - start) / 1000);
  process.exit(0);
}

main();
