// Plays a flow whose jobs' data say what they do, prints each job's state once nothing has
// changed for a moment, and goes on running. Usage: node leave_flow.cjs PACKAGE URL PREFIX < flow
const { createInterface } = require('node:readline');
const { setTimeout: sleep } = require('node:timers/promises');

const [name, url, prefix] = process.argv.slice(2);
const { FlowProducer, Worker, UnrecoverableError } = require(name);
const { hostname: host, port, password } = new URL(url);
const options = { connection: { host, port: Number(port), password }, prefix };

async function processor(job) {
  await sleep((job.attemptsMade && job.data.retryMs) || (job.data.ms ?? 20));
  if (job.data.hopeless) throw new UnrecoverableError('no use');
  if (job.attemptsMade < (job.data.failures ?? 0)) throw new Error(`${job.name} is down`);
  return 'confidential result';
}

createInterface({ input: process.stdin }).once('line', async (line) => {
  const nodes = [await new FlowProducer(options).add(JSON.parse(line))];
  for (const node of nodes) nodes.push(...(node.children ?? []));
  for (const queue of ['top', 'q']) new Worker(queue, processor, { ...options, concurrency: 2 });
  let before, states;
  do {
    await sleep(600);
    before = states;
    states = JSON.stringify(
      await Promise.all(nodes.map(async ({ job }) => [job.id, await job.getState()])),
    );
  } while (states !== before);
  console.log(states);
});
