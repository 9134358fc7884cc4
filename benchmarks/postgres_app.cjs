// The Node side of real_services.py: postgres_app.cjs URL [QUERIES PAUSE_MS]
const { Queue, Worker } = require('bullmq');
const { Pool } = require('pg');

const [connectionString, count, pause] = process.argv.slice(2);
const pool = new Pool({ connectionString });
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function queries() {
  const client = await pool.connect();
  for (let made = 0; made < Number(count); made++) {
    await client.query('select 1');
    if (Number(pause)) await sleep(Number(pause));
  }
  client.release();
}

async function backoff() {
  const connection = { host: 'redis.invalid' };
  const queue = new Queue('pay', { connection });
  const pay = async (job) => {
    if (job.attemptsMade < 3) throw new Error('the bank is down');
    await pool.query('insert into payments values (1)');
  };
  const worker = new Worker('pay', pay, { connection });
  await queue.add('order', {}, { attempts: 4, backoff: { type: 'exponential', delay: 60_000 } });
  while (!(await pool.query('delete from payments')).rowCount) await sleep(1000);
  await Promise.all([worker.close(), queue.close()]);
}

(count === undefined ? backoff() : queries()).then(() => pool.end());
