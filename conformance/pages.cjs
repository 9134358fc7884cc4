// Runs a flow whose queue `q` fails all but the jobs named done*, then prints each page of the
// root's dependencies. Usage: node pages.cjs REDIS_URL < flow.json
const { readFileSync } = require('node:fs');
const { FlowProducer, Worker } = require('bullmq');

async function main() {
  const options = { connection: { url: process.argv[2] }, prefix: 'bull' };
  const { job } = await new FlowProducer(options).add(JSON.parse(readFileSync(0, 'utf8')));
  const behave = async ({ name }) => {
    if (!name.startsWith('done')) throw new Error('broken');
  };
  const worker = new Worker('q', behave, options);
  await new Promise((resolve) => worker.on('drained', resolve));

  const pages = { processed: [], unprocessed: [], ignored: [], failed: [] };
  for (const [kind, found] of Object.entries(pages)) {
    let cursor = 0;
    do {
      const page = await job.getDependencies({ [kind]: { cursor, count: 20 } });
      found.push(Array.isArray(page[kind]) ? page[kind] : Object.keys(page[kind]));
      cursor = page[`next${kind[0].toUpperCase()}${kind.slice(1)}Cursor`];
    } while (cursor && (kind !== 'failed' || found.length < 3));
  }
  process.stdout.write(JSON.stringify(pages), () => process.exit(0));
}

main();
