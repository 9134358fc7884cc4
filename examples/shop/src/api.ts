import { Queue } from 'bullmq';
import express from 'express';
import { connection, db } from './clients';

const queue = new Queue('orders', { connection, defaultJobOptions: { attempts: 3 } });

express()
  .post('/orders', async (_request, response) => {
    const { rows } = await db.query('INSERT INTO shop_orders DEFAULT VALUES RETURNING id');
    await queue.add('charge', { order: rows[0].id });
    response.status(201).json(rows[0]);
  })
  .listen(3000);
