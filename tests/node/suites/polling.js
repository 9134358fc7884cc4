const helpers = {
  'vi.waitFor': (isDone) => vi.waitFor(() => assert.ok(isDone())),
  'vi.waitUntil': (isDone) => vi.waitUntil(isDone),
  'expect.poll': (isDone) => expect.poll(isDone).toBe(true),
};

for (const [name, poll] of Object.entries(helpers)) {
  test(`no day passes between two polls of ${name}`, async () => {
    const [start, done] = [Date.now(), []];
    work(async (job) => void done.push(job.name), name);
    await queue(name).add('tomorrow', {}, { delay: 86400000 });
    await queue(name).add('soon', {}, { delay: 300 });
    await poll(() => done.length > 0);
    assert.deepStrictEqual(done, ['soon']);
    assert.ok(Date.now() - start < 500);
  });
}
