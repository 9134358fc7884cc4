import { Queue } from 'bullmq';
import express from 'express';
import { connection, db } from './clients';

const queue = new Queue('orders', { connection, defaultJobOptions: { attempts: 3 } });

// The id makes it safe to add a job again.
const enqueue = (order: number) => queue.add('charge', { order }, { jobId: `order-${order}` });

async function sweep() {
  const { rows } = await db.query('SELECT id FROM shop_orders WHERE NOT paid');
  for (const { id } of rows) await enqueue(id);
}
setInterval(() => sweep().catch(console.error), 30_000);

express()
  .post('/orders', async (_request, response) => {
    const { rows } = await db.query('INSERT INTO shop_orders DEFAULT VALUES RETURNING id');
    await enqueue(rows[0].id);
    response.status(201).json(rows[0]);
  })
  .listen(3000);
