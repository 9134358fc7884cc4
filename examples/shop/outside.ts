// What lies outside the shop, and outlives its crashes: a fake payment API, and the database.
import { createServer } from 'node:http';
import { afterAll, beforeAll } from 'vitest';
import { db } from './src/clients';

/** The idempotency key of each charge that the payment API has made. */
export const charges: unknown[] = [];

const paymentApi = createServer((request, response) => {
  const key = request.headers['idempotency-key'];
  if (!key || !charges.includes(key)) charges.push(key);
  response.end();
});

export async function orders() {
  return (await db.query('SELECT paid FROM shop_orders')).rows;
}

export async function reset() {
  charges.length = 0;
  await db.query('DELETE FROM shop_orders');
}

beforeAll(async () => {
  paymentApi.listen(4000);
  await db.query('DROP TABLE IF EXISTS shop_orders');
  await db.query('CREATE TABLE shop_orders (id serial, paid boolean DEFAULT false)');
});
afterAll(() => db.end());
