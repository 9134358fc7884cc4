// Runs twice, as two files, in every runner and mode. It uses a queue of its own in case they share.
const name = require('node:path').basename(__filename);
let start;

beforeAll(async () => {
  start = Date.now();
  await sleep(60000);
});

test('a week passes', async () => {
  assert.strictEqual(Date.now() - start, 60000);
  const listener = await events(name).waitUntilReady().then(() => opened.at(-1));
  work(async () => 'done', name);
  const job = await queue(name).add('a', {}, { delay: 604800000 });
  assert.strictEqual(await job.waitUntilFinished(listener), 'done');
  assert.strictEqual(Math.floor((Date.now() - start) / 1000), 604860);
});

test('the options hold', () => {
  assert.strictEqual(new Date().getUTCFullYear(), 2031);
});

test('fetches from a server of its own', async () => {
  const server = require('node:http').createServer((_, reply) => reply.end(name));
  await new Promise((resolve) => server.listen(3000, '127.0.0.1', resolve));
  assert.strictEqual(await (await fetch('http://127.0.0.1:3000')).text(), name);
  server.closeAllConnections();
  await new Promise((resolve) => server.close(resolve));
});

test('fails: waits in vain', () => new Promise(() => {}));
