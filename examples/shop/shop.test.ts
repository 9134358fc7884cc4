import { explore } from 'bullmq-flowsim';
import { expect, test } from 'vitest';
import { charges, orders, reset } from './outside';

const everyOrderIsChargedOnce = (api: () => unknown, worker: () => unknown) =>
  explore({
    processes: { api, worker },
    beforeRun: reset,
    async run(sim) {
      await fetch('http://localhost:3000/orders', { method: 'POST' }).catch(() => {});
      await sim.settle();
      const stored = await orders();
      expect(stored, 'an order is unpaid').not.toContainEqual({ paid: false });
      expect(charges.length, 'the number of charges').toBe(stored.length);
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
