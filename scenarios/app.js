// An ordinary BullMQ application. flowsim runs it as it is, with no Redis and in virtual time:
//
//   npm install
//   flowsim run scenarios/app.js
//
// The payment fails for a day before it succeeds. The stock check never succeeds, and it has no
// failure policy, so the order is never shipped.
const { setTimeout: sleep } = require('node:timers/promises');
const { FlowProducer, Worker } = require('bullmq');

const connection = { host: 'redis.example.com' };
const retries = { attempts: 6, backoff: { type: 'exponential', delay: 3_600_000 } };

async function prepare(job) {
  await sleep(2000);
  if (job.name === 'reserve-stock') throw new Error('warehouse API down');
  if (job.attemptsMade < 5) throw new Error('card declined');
  return 'paid';
}

new Worker('checks', prepare, { connection, concurrency: 2 });
new Worker('orders', async () => 'shipped', { connection });

new FlowProducer({ connection }).add({
  name: 'ship-order',
  queueName: 'orders',
  children: [
    { name: 'charge-card', queueName: 'checks', opts: retries },
    { name: 'reserve-stock', queueName: 'checks', opts: { attempts: 3, backoff: 60_000 } },
  ],
});
