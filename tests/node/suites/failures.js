test('fails: stuck', async () => {
  const listener = events();
  work(async () => {
    throw new Error('broken');
  });
  const children = [{ name: 'child', queueName: 'q' }];
  const { job } = await flows().add({ name: 'parent', queueName: 'q', children });
  await job.waitUntilFinished(listener);
});

test('fails: asserts', async () => {
  work(async () => {
    throw new Error('declined');
  });
  const children = [{ name: 'charge', queueName: 'q' }];
  const { job } = await flows().add({ name: 'order', queueName: 'q', children });
  await sim.settle();
  assert.strictEqual(await job.getState(), 'failed');
});

test('fails: polls', async () => {
  for (;;) await sleep(1000);
});

test('fails: network', () => fetch('http://api.invalid/'));

test('fails: bad argument', async function callsBadly() {
  await sim.advance('soon');
});

test('a crash and an outage', async () => {
  const ends = [];
  const first = work(() => sleep(1000).then(() => ends.push('first')));
  const jobs = queue();
  await jobs.add('b', {});
  await sim.advance(500);
  await sim.crash(first);
  work(() => sleep(1000).then(() => ends.push('second')));
  await sim.settle();
  assert.deepStrictEqual(ends, ['second']);
  const start = Date.now();
  await sim.outage('5s');
  await jobs.count();
  assert.ok(Date.now() - start > 5000);
  await flowsim.save('run.result.json');
});
