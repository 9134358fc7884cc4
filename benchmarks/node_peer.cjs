// Adds and processes flows of zero-length jobs on Node BullMQ, and prints the seconds it took.
// Usage: node node_peer.cjs REDIS_URL CONCURRENCY FLOWS_FILE
const { readFileSync } = require('node:fs');
const { FlowProducer, Worker } = require('bullmq');

async function main() {
  const [url, concurrency, file] = process.argv.slice(2);
  const { flows, jobs } = JSON.parse(readFileSync(file, 'utf8'));
  const connection = { url };
  const producer = new FlowProducer({ connection });
  await producer.waitUntilReady();

  const start = performance.now();
  await producer.addBulk(flows);
  const worker = new Worker('work', async () => null, {
    connection,
    concurrency: Number(concurrency),
  });
  let left = jobs;
  await new Promise((resolve) => worker.on('completed', () => --left || resolve()));
  console.log((performance.now() - start) / 1000);
  process.exit(0);
}

main();
