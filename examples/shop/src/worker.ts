import { type Job, Worker } from 'bullmq';
import { connection, db, PAYMENT_API } from './clients';

async function charge({ data: { order } }: Job) {
  const reply = await fetch(`${PAYMENT_API}/charges`, { method: 'POST' });
  if (!reply.ok) throw new Error(`the payment API said ${reply.status}`);
  await db.query('UPDATE shop_orders SET paid = true WHERE id = $1', [order]);
}

new Worker('orders', charge, { connection });
