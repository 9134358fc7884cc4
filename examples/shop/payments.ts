import { createServer } from 'node:http';

/** The idempotency key of each charge that the fake payment API has made. */
export const charges: unknown[] = [];

export const paymentApi = createServer((request, response) => {
  const key = request.headers['idempotency-key'];
  if (!key || !charges.includes(key)) charges.push(key);
  response.end();
});
