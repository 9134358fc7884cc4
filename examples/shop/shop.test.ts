import { explore } from 'bullmq-flowsim';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { charges, paymentApi } from './payments';
import { db } from './src/clients';

beforeAll(async () => {
  paymentApi.listen(4000);
  await db.query('DROP TABLE IF EXISTS shop_orders');
  await db.query('CREATE TABLE shop_orders (id serial, paid boolean DEFAULT false)');
});
afterAll(() => db.end());

const everyOrderIsChargedOnce = (api: () => unknown, worker: () => unknown) =>
  explore({
    processes: { api, worker },
    async beforeRun() {
      charges.length = 0;
      await db.query('DELETE FROM shop_orders');
    },
    async run(sim) {
      await fetch('http://localhost:3000/orders', { method: 'POST' }).catch(() => {});
      await sim.settle();
      const { rows } = await db.query('SELECT paid FROM shop_orders');
      expect(rows, 'an order is unpaid').not.toContainEqual({ paid: false });
      expect(charges.length, 'the number of charges').toBe(rows.length);
    },
  });

test('the API loses no order', () =>
  everyOrderIsChargedOnce(
    () => import('./src/api'),
    () => import('./src/worker-mended'),
  ));

test('the worker charges no order twice', () =>
  everyOrderIsChargedOnce(
    () => import('./src/api-mended'),
    () => import('./src/worker'),
  ));

test('the mended shop does neither', async () => {
  const { coverage, exhaustive } = await everyOrderIsChargedOnce(
    () => import('./src/api-mended'),
    () => import('./src/worker-mended'),
  );
  console.log(coverage);
  expect(exhaustive).toBe(true);
});
