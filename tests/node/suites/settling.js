test('advance lets exactly that much time pass', async () => {
  const [start, done] = [Date.now(), []];
  await sim.advance('1h');
  assert.strictEqual(Date.now() - start, 3600000);
  work(async (job) => void done.push(job.name), 'advance');
  await queue('advance').addBulk([59, 61].map((n) => ({ name: `${n}`, opts: { delay: n * 60000 } })));
  await sim.advance('1h');
  assert.deepStrictEqual(done, ['59']);
});

test('advance is never endless, however often a heartbeat has fired', async () => {
  const timer = setInterval(() => {}, 1000);
  for (const _ of [1, 2, 3]) await sim.advance('30m');
  clearInterval(timer);
});

/** Each starts something that never ends, and returns a function that stops it. */
const endless = {
  nothing: async () => () => {},
  'an interval': async () => {
    const timer = setInterval(() => {}, 5000);
    return () => clearInterval(timer);
  },
  "an interval that keeps a pool's idle timeout from firing": async () => {
    const idle = setTimeout(() => {}, 10000);
    const timer = setInterval(() => idle.refresh(), 5000);
    return () => [timer, idle].forEach(clearTimeout);
  },
  'a loop with jitter': async () => {
    let isStopped = false;
    (async () => {
      while (!isStopped) await sleep(5000 + Math.random() * 1000);
    })();
    return () => (isStopped = true);
  },
  'a scheduler whose jobs add jobs': async () => {
    const ticks = queue('ticks');
    work(async (job) => job.name === 'tick' && (await ticks.add('more', {})).id, 'ticks');
    await ticks.upsertJobScheduler('tick', { every: 60000 });
    return () => ticks.removeJobScheduler('tick');
  },
};

for (const [name, begin] of Object.entries(endless)) {
  test(`settle waits for retries and timers, beside ${name}`, async () => {
    const stop = await begin();
    const jobs = queue(name);
    work(async (job) => {
      await sleep(120000);
      if (job.attemptsMade < 1) throw new Error('again');
    }, name);
    await queue('unserved').add('never', {});
    let job;
    const opts = { attempts: 2, backoff: 1200000 };
    setTimeout(async () => (job = await jobs.add('late', {}, opts)), 1200000);
    await sim.settle();
    assert.strictEqual(await job.getState(), 'completed');
    await stop();
  });
}

test('settle lets a relay empty its outbox', async () => {
  const [outbox, sent, jobs] = [[1, 2, 3, 4, 5], [], queue('relay')];
  work(async (job) => void sent.push(job.data), 'relay');
  const relay = setInterval(() => outbox.length > 0 && jobs.add('row', outbox.shift()), 30000);
  await sim.settle();
  clearInterval(relay);
  assert.deepStrictEqual(sent, [1, 2, 3, 4, 5]);
});

test('settle says so when a timer adds jobs for ever', async () => {
  const jobs = queue('ever');
  work(async () => {}, 'ever');
  const timer = setInterval(() => jobs.add('more', {}), 5000);
  await assert.rejects(sim.settle(), /never settles/).finally(() => clearInterval(timer));
});
