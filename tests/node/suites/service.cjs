// A process for a search. BUG says which bug it has, and `outside` is the test's world.
const assert = require('node:assert');
const { createServer } = require('node:http');
const { Queue, Worker } = require('bullmq');

const connection = { host: 'redis.invalid' };
const { BUG } = process.env;
const { outside } = globalThis;
const queue = new Queue('q', { connection }).on('error', () => {});
const add = () => queue.add('ship', {}, { jobId: 'order', attempts: 2 });
let requests = 0;

async function ship(job) {
  outside.shipped = BUG === 'twice' ? outside.shipped + 1 : 1;
  await job.updateProgress(100);
}

createServer(async (_request, response) => {
  try {
    assert.equal(++requests, BUG === 'assertion' ? 0 : 1, 'a second request');
    outside.isOrdered = true;
    await add(); // the order is lost here
  } catch {}
  response.end();
}).listen(3000);
new Worker('q', ship, { connection }).on('error', () => {});
if (BUG !== 'lost') setInterval(() => outside.isOrdered && add(), 5000);
if (BUG === 'exit') setTimeout(() => Promise.reject(new RangeError('by itself')), 200);
