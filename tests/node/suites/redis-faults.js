const client = () => new (require('ioredis'))(connection).on('error', () => {});

test('a restart loses the last writes', async () => {
  const redis = client();
  await redis.set('old', 1);
  await sim.advance('10s');
  await redis.set('new', 1);
  await sim.restartRedis('2s', '1s');
  assert.deepStrictEqual(await redis.mget('old', 'new'), ['1', null]);
  await redis.quit();
});

test('after a failover, an open connection can only read', async () => {
  const redis = client();
  await redis.ping();
  await sim.failover('5s');
  await assert.rejects(redis.set('key', 1), /READONLY/);
  await sim.advance('6s');
  assert.strictEqual(await redis.set('key', 1), 'OK');
  await redis.quit();
});

test('a full Redis refuses writes', async () => {
  const redis = client();
  await sim.limitMemory(1);
  await assert.rejects(redis.set('key', 1), /OOM/);
  await sim.limitMemory(0);
  assert.strictEqual(await redis.set('key', 1), 'OK');
  await assert.rejects(sim.limitMemory('1mb', 'oldest'), /sim.limitMemory: .*oldest/);
  await redis.quit();
});
